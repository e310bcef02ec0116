import numpy as np
import pytest
import torch as th

from sb3_safe import FaultWarning, NumericalError
from tests.helpers import ACTION_SPACES, ALL, GOALS, INF, NAN, CallAt, build_tiny_model, create_tracer_envs


@pytest.mark.parametrize("name", ALL)
def test_predict_rejects_an_invalid_observation(name):
    with pytest.raises(NumericalError, match=r"observation\[2\] is 1e\+39"):
        build_tiny_model(name).predict(np.array([0, 0, 1e39, 0]))


def test_predict_reports_a_key_and_an_empty_mask():
    model = build_tiny_model("MaskablePPO", create_tracer_envs("MaskablePPO", observation_space=GOALS))
    valid_observation = {key: np.zeros((2, 4)) for key in GOALS}
    with pytest.raises(NumericalError, match=r'observation\["desired_goal"\]\[0, 0\] is nan'):
        model.predict({**valid_observation, "desired_goal": np.full((2, 4), NAN)})
    with pytest.raises(NumericalError, match="action mask allows nothing"):
        model.predict(valid_observation, action_masks=np.array([[1, 0, 0], [0, 0, 0]]))


@pytest.mark.parametrize(
    ("name", "space"),
    [
        *((name, "box") for name in ("RecurrentPPO", "SAC", "TD3")),
        *(("PPO", space) for space in ACTION_SPACES),
        ("MaskablePPO", "multi-discrete"),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("warmup_call_count", [0, 8, 20])
def test_predict_raises_for_nan_weights(name, space, deterministic, warmup_call_count):
    model = build_tiny_model(name, create_tracer_envs(name, action_space=ACTION_SPACES[space]))
    for _ in range(warmup_call_count):
        model.predict(np.ones(4), deterministic=deterministic)
    for parameter in model.policy.parameters():
        parameter.data.fill_(NAN)
    with pytest.raises(NumericalError, match="weights are not finite"):
        model.predict(np.ones(4), deterministic=deterministic)


@pytest.mark.parametrize("name", ["DQN", "QRDQN"])
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("warmup_call_count", [0, 20])
def test_predict_rejects_nan_q_values(name, fast, warmup_call_count):
    model = build_tiny_model(name, fast=fast)
    for _ in range(warmup_call_count):
        model.predict(np.ones(4), deterministic=True)
    # One Q-value is enough: argmax treats NaN as the maximum.
    network = model.q_net if name == "DQN" else model.quantile_net
    list(network.parameters())[-1].data[-1] = NAN
    with pytest.raises(NumericalError, match="weights are not finite"):
        model.predict(np.ones(4), deterministic=True)


@pytest.mark.parametrize("name", ["DQN", "QRDQN"])
def test_predict_reports_nan_q_values_from_valid_weights_and_allows_minus_infinity(name):
    model = build_tiny_model(name)
    layers = model.q_net.q_net if name == "DQN" else model.quantile_net.quantile_net
    # The actions are the fastest axis of QR-DQN's output.
    hook = layers.register_forward_hook(lambda _, __, out: out.masked_fill(th.arange(out.shape[1]) % 3 < 2, -INF))
    assert model.predict(np.ones((2, 4)), deterministic=True)[0].tolist() == [2, 2]
    hook.remove()
    layers.register_forward_hook(lambda _, __, out: out * th.tensor([[1], [NAN]]))
    with pytest.raises(NumericalError, match="Q-values that are NaN"):
        model.predict(np.ones((2, 4)), deterministic=True)


@pytest.mark.parametrize("name", ["PPO", "DQN", "TD3"])
def test_invalid_input_in_a_callback_is_reported_and_the_callback_finishes(name):
    actions = []

    def predict_and_stop(variables, _):
        actions.extend(variables["self"].predict(np.array([0, 0, NAN, 1]), deterministic=True)[0] for _ in range(3))
        return False

    with pytest.warns(FaultWarning, match=r"observation\[2\] is nan in a call of predict at timestep 2"):
        model = build_tiny_model(name).learn(64, predict_and_stop)
    assert model.num_timesteps == 2 and model.health.total == 1
    assert np.array_equal(actions, [model.predict(np.array([0.0, 0, 0, 1]), deterministic=True)[0]] * 3)
    with pytest.raises(NumericalError, match="in a call of predict"):
        build_tiny_model(name, on_fault="raise").learn(64, predict_and_stop)


def test_infinite_loop_of_invalid_inputs_in_a_callback_aborts(monkeypatch):
    def predict_indefinitely(model):
        while True:
            model.predict(np.full(4, NAN))

    monkeypatch.setattr("sb3_safe.guards.acting._MAX_FAILED_PREDICTIONS", 20)
    with pytest.warns(FaultWarning), pytest.raises(NumericalError, match="most recent"):
        build_tiny_model("PPO").learn(64, CallAt(5, predict_indefinitely))


@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_overridden_policy_predict_is_called_and_checked(name):
    model, results = build_tiny_model(name, create_tracer_envs("DQN")), []
    original = model.policy.predict
    model.policy.predict = lambda *args, **kwargs: results.append(original(*args, **kwargs)) or results[-1]
    assert model.predict(np.ones(4), deterministic=True)[0] is results[0][0]
    for parameter in model.policy.parameters():
        parameter.data.fill_(NAN)
    with pytest.raises(NumericalError, match="weights are not finite"):
        model.predict(np.ones(4), deterministic=True)
    assert results[1][0] in range(3)
