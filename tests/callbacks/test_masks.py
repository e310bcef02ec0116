import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO

from sb3_safe import NumericalError, OverlongEpisodeMaskCallback, SampleMaskCallback, ZeroAdvantageMaskCallback
from sb3_safe.algorithms.runtime import get_runtime
from tests.algorithms.test_drop_in import HalvedReturnBuffer
from tests.helpers import (
    ON_POLICY,
    CallAt,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    record_trained_samples,
)


class InfoFlagMask(SampleMaskCallback):
    def mask_step(self, info):
        return info.get("flag", False)


class RowMask(SampleMaskCallback):
    def __init__(self, rows, **kwargs):
        super().__init__(**kwargs)
        self.rows = rows

    def mask_rollout(self, buffer):
        mask = np.zeros((buffer.buffer_size, buffer.n_envs), bool)
        mask[self.rows] = True
        return mask


@pytest.mark.parametrize(
    ("name", "settings"), [*((name, {}) for name in ON_POLICY), ("PPO", {"rollout_buffer_class": HalvedReturnBuffer})]
)
def test_minibatches_contain_exactly_the_unmasked_samples(name, settings):
    env = create_tracer_envs(name, {}, {"faults": {step: {"info": {"flag": True}} for step in (1, 6, 7)}}, length=99)
    model = build_tiny_model(name, env, **settings)
    batches = record_trained_samples(model)
    model.learn(32, InfoFlagMask())
    all_samples = {(env, step, 1) for env in range(2) for step in range(16)}
    assert set().union(*batches) == all_samples - {(1, 0, 1), (1, 5, 1), (1, 6, 1)}
    assert {len(batch) for batch in batches} <= {16, 13, 29}


@pytest.mark.parametrize("name", ON_POLICY)
def test_masked_sample_does_not_affect_the_update(name):
    def corrupt_rows(model):
        buffer = model.rollout_buffer
        for array in (buffer.advantages, buffer.returns, buffer.observations, buffer.log_probs, buffer.values):
            array[3:6] = 1e6

    clean = build_tiny_model(name, normalize_advantage=True).learn(32, RowMask(slice(3, 6)))
    corrupted = build_tiny_model(name, normalize_advantage=True).learn(
        32, [RowMask(slice(3, 6)), CallAt("rollout_end", corrupt_rows)]
    )
    assert th.equal(flatten_weights(clean), flatten_weights(corrupted))
    assert clean.logger.name_to_value == corrupted.logger.name_to_value


def test_recurrent_sequence_restarts_from_its_stored_state_after_a_gap():
    model = build_tiny_model("RecurrentPPO", learning_rate=0.0)
    th.nn.init.normal_(model.policy.action_net.weight, std=10)
    assert model.learn(32, RowMask(slice(3, 9))).logger.name_to_value["train/approx_kl"] < 1e-6


def test_fast_and_exact_updates_match_under_a_mask():
    fast, exact = (
        flatten_weights(build_tiny_model("PPO", fast=fast).learn(320, ZeroAdvantageMaskCallback(rtol=0.3)))
        for fast in (True, False)
    )
    assert th.allclose(fast, exact, atol=1e-5)


def test_rates_are_logged_per_mask_and_for_the_union():
    masks = [RowMask(slice(0, 4)), RowMask(slice(2, 8)), RowMask(slice(4, 12), enforce=False, name="probe")]
    logs = build_tiny_model("PPO").learn(32, masks, log_interval=None).logger.name_to_value
    assert {key[7:]: value for key, value in logs.items() if key.startswith("filter/")} == {
        "row_rate": 0.25,
        "row_2_rate": 0.375,
        "probe_rate": 0.5,
        "total_detected_rate": 0.75,
        "total_enforced_rate": 0.5,
    }


def test_unenforced_mask_does_not_change_the_weights():
    detected = build_tiny_model("PPO", fast=False).learn(64, RowMask(slice(0, 9), enforce=False))
    assert th.equal(flatten_weights(detected), flatten_weights(build_tiny_model("PPO", fast=False).learn(64)))


@pytest.mark.parametrize("name", ON_POLICY)
def test_fully_masked_rollout_is_skipped_and_ten_raise(name):
    model = build_tiny_model(name)
    before = flatten_weights(model)
    with (
        pytest.warns(UserWarning, match="update was skipped"),
        pytest.raises(NumericalError, match="10 rollouts in a row"),
    ):
        model.learn(999, RowMask(slice(None)))
    assert th.equal(flatten_weights(model), before)


@pytest.mark.parametrize(("name", "cls"), [("SAC", None), ("PPO", PPO)])
def test_unsupported_algorithm_raises_before_the_first_step(name, cls):
    model = build_tiny_model(name, cls=cls)
    with pytest.raises(TypeError, match="does not support InfoFlagMask"):
        model.learn(32, InfoFlagMask())
    assert model.num_timesteps == 0


@pytest.mark.parametrize(
    ("settings", "masked"), [({}, 1), ({"atol": 2.0}, 5), ({"rtol": 0.25}, 9), ({"atol": 1, "rtol": 0.25}, 11)]
)
def test_zero_advantage_tolerances_set_the_mask_rate(settings, masked):
    set_advantages = CallAt(
        "rollout_end", lambda model: model.rollout_buffer.advantages.flat.__setitem__(..., np.arange(-16, 16))
    )
    model = build_tiny_model("PPO").learn(
        32, [set_advantages, ZeroAdvantageMaskCallback(**settings)], log_interval=None
    )
    assert model.logger.name_to_value["filter/zero_advantage_rate"] == masked / 32


@pytest.mark.parametrize("n_steps", [16, 32])
def test_only_truncated_episodes_are_overlong(n_steps):
    env = create_tracer_envs("PPO", {"faults": {15: {"terminated": True}, 29: {"terminated": True}}, "length": 10})
    model = build_tiny_model("PPO", env, n_steps=n_steps).learn(32, OverlongEpisodeMaskCallback())
    masked = np.flatnonzero(get_runtime(model).rollout.samples.enforced) + 32 - n_steps
    assert masked.tolist() == [step for step in [*range(10), *range(15, 25)] if step >= 32 - n_steps]


def test_wrong_mask_shape_error_gives_the_expected_shape():
    mask_class = type(
        "WrongShapeMask", (SampleMaskCallback,), {"mask_rollout": lambda self, buffer: np.zeros(16, bool)}
    )
    with pytest.raises(ValueError, match=r"shape \(16, 2\)"):
        build_tiny_model("PPO").learn(32, mask_class())


@pytest.mark.parametrize(("name", "value"), [("atol", -1), ("rtol", "0.1"), ("enforce", "false"), ("name", 3)])
def test_invalid_arguments_are_rejected_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        ZeroAdvantageMaskCallback(**{name: value})
