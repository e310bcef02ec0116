"""The twelve classes on the mock device. ``test_accelerator.py`` gives this file a pytest process of its own."""

import numpy as np
import pytest
import torch as th

from sb3_safe import FaultWarning, NumericalError, normalize_advantages
from tests.accelerator.device import DEVICE_NAME, cast_observations, state
from tests.helpers import (
    ACTION_SPACES,
    ALL,
    NAN,
    ON_POLICY,
    CallAt,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    get_sb3_class,
    is_finite,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*run .* on the GPU", "ignore:.*precision lowered")
REPRESENTATIVES = ["RecurrentPPO", "TRPO", "SAC", "DQN"]
OBSERVATION = np.ones(4)


@pytest.fixture(autouse=True)
def _reset_device_state():
    vars(state).update(is_mps=False, nan_draw_count=0)
    yield
    th.set_default_device(None)
    th.distributions.Distribution.set_default_validate_args(True)


def get_timestep_count(name):
    return 32 if name in ON_POLICY else 16


def corrupt_weights(model):
    for parameter in model.policy.parameters():
        parameter.data.fill_(NAN)


def test_mock_device_enforces_gpu_rules():
    tensor, before = th.ones(2, device=DEVICE_NAME), state.sync_count
    assert (
        (tensor + th.tensor(1.0)).sum().item() == 4
        and tensor.cpu().tolist() == [1, 1]
        and state.sync_count == before + 2
    )
    state.is_mps = True
    for operation in (
        tensor.numpy,
        tensor.double,
        lambda: tensor + th.ones(2),
        lambda: th.multinomial(tensor * NAN, 1),
    ):
        with pytest.raises((TypeError, RuntimeError)):
            operation()
    assert state.nan_draw_count == 1


@pytest.mark.parametrize("name", ALL)
def test_weights_match_sb3_with_no_more_synchronizations(name):
    period = 4
    sizes = {"n_steps": period} if name in ON_POLICY else {"learning_starts": period}
    if "PPO" in name:
        sizes |= {"batch_size": 2 * period, "n_epochs": 2}

    def train(**settings):
        model, sync_counts = build_tiny_model(name, device=DEVICE_NAME, **sizes, **settings), []
        model.learn(10**4, lambda *_: sync_counts.append(state.sync_count) or len(sync_counts) <= 2 * period)
        # From one step in mid-run to another, so that the checks at the start and end of learn do not count.
        return flatten_weights(model), sync_counts[-1] - sync_counts[period]

    (expected, expected_sync_count), (fast, fast_sync_count), (exact, exact_sync_count) = (
        train(**settings) for settings in ({"cls": get_sb3_class(name)}, {}, {"fast": False})
    )
    assert th.equal(exact, expected) and th.allclose(fast, expected, atol=1e-3)
    assert 0 < fast_sync_count <= expected_sync_count and exact_sync_count <= expected_sync_count


@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_policy_can_change_device_during_learn(name):
    def predict_on_device(model):
        expected = [model.predict(OBSERVATION, deterministic=True)[0] for _ in range(12)][-1]
        model.policy.to(DEVICE_NAME)
        assert np.allclose(model.predict(OBSERVATION, deterministic=True)[0], expected, atol=1e-6)
        model.policy.to("cpu")

    model = build_tiny_model(name).learn(
        3 * get_timestep_count(name), CallAt(get_timestep_count(name) + 3, predict_on_device)
    )
    predict_on_device(model)
    assert th.allclose(
        flatten_weights(model), flatten_weights(build_tiny_model(name).learn(3 * get_timestep_count(name))), atol=1e-3
    )


@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_default_device_does_not_affect_cpu_model(name):
    th.set_default_device(DEVICE_NAME)
    model = build_tiny_model(name).learn(2 * get_timestep_count(name))
    model.save("model")
    assert th.equal(flatten_weights(type(model).load("model", device="cpu")), flatten_weights(model)) and is_finite(
        model
    )
    assert model.action_space.contains(model.predict(OBSERVATION)[0])


def test_action_masks_may_be_on_the_device():
    model = build_tiny_model("MaskablePPO", device=DEVICE_NAME)
    for legal_action, mask in enumerate(th.eye(3, dtype=th.bool).to(DEVICE_NAME)):
        assert model.predict(OBSERVATION, action_masks=mask)[0] == legal_action
    with pytest.raises(NumericalError, match="mask"):
        model.predict(OBSERVATION, action_masks=th.zeros(3, dtype=th.bool, device=DEVICE_NAME))


@pytest.mark.parametrize("name", ALL)
def test_training_recovering_saving_and_loading_need_no_float64(name):
    state.is_mps = True
    env = cast_observations(create_tracer_envs(name, {"faults": {3: {"reward": NAN}}}, {}))
    with pytest.warns(FaultWarning):
        model = build_tiny_model(name, env, device=DEVICE_NAME).learn(
            get_timestep_count(name), CallAt(6, corrupt_weights)
        )
    assert model.health.counts["reward"] and model.health.counts["weights"] and is_finite(model)
    model.save("model")
    assert th.equal(flatten_weights(type(model).load("model", device=DEVICE_NAME)), flatten_weights(model))


def test_normalizing_advantages_needs_no_float64():
    state.is_mps = True
    assert normalize_advantages(th.tensor([1.0, 2.0, 3.0], device=DEVICE_NAME)).cpu().tolist() == pytest.approx(
        [-1, 0, 1]
    )


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    ("name", "space"),
    [*((name, "discrete") for name in ON_POLICY), ("PPO", "multi-discrete"), ("PPO", "multi-binary")],
)
def test_nan_probabilities_never_reach_the_sampler(name, space, fast):
    # torch.compile has this side effect.
    th.distributions.Distribution.set_default_validate_args(False)
    model = build_tiny_model(
        name, create_tracer_envs(name, action_space=ACTION_SPACES[space]), device=DEVICE_NAME, fast=fast, n_steps=4
    )
    with pytest.warns(FaultWarning):
        model.learn(8, CallAt(3, corrupt_weights))
    corrupt_weights(model)
    with pytest.raises(NumericalError):
        model.predict(OBSERVATION)
    assert state.nan_draw_count == 0
