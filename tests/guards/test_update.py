import copy
import itertools
from functools import partial

import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_safe import FaultWarning, NumericalError, SafePPO
from sb3_safe.core.health import FailureCounter
from tests.algorithms.test_drop_in import BatchNormExtractor
from tests.guards.helpers import ignore_warnings
from tests.helpers import (
    ALL,
    DISCRETE,
    INF,
    NAN,
    CallAt,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    get_messages,
    get_sb3_class,
    is_finite,
)


def get_trained_parameters(model):
    return [(name, p) for name, p in model.policy.named_parameters() if "target" not in name]


def corrupt_gradient(parameter, value, is_selected_call):
    calls = itertools.count(1)
    parameter.register_hook(lambda gradient: gradient * 0 + value if is_selected_call(next(calls)) else gradient)


def train_once(model):
    model.train(*([1, 16] if hasattr(model, "replay_buffer") else []))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("value", [NAN, 1e21])
@pytest.mark.parametrize("fast", [False, True])
def test_invalid_gradient_is_reported_and_leaves_optimizer_unchanged(name, value, fast):
    model = build_tiny_model(name, fast=fast).learn(32 if fast else 12)
    label, parameter = get_trained_parameters(model)[-1]
    optimizer = getattr(model.policy, "optimizer", None) or model.critic.optimizer
    before = copy.deepcopy((parameter, optimizer.state_dict()["state"]))
    corrupt_gradient(parameter, value, lambda call: True)
    with pytest.warns(FaultWarning, match=f"gradient of policy.{label} is"):
        train_once(model)
    th.testing.assert_close((parameter, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


@ignore_warnings
@settings(max_examples=16)
@given(st.sampled_from(ALL), st.integers(0, 99), st.integers(1, 2), st.sampled_from([NAN, INF, -1e25]), st.booleans())
def test_single_invalid_gradient_skips_at_most_one_step(name, parameter_index, call, value, fast):
    model = build_tiny_model(name, fast=fast)
    corrupt_gradient(
        get_trained_parameters(model)[parameter_index % len(get_trained_parameters(model))][1],
        value,
        lambda count: count == call,
    )
    model.learn(64)
    before = flatten_weights(model)
    assert model.health.total <= 1 and is_finite(model)
    assert not th.equal(flatten_weights(model.learn(32)), before)


@ignore_warnings
@pytest.mark.parametrize("name", ALL)
def test_persistent_invalid_gradient_aborts_training(name):
    model = build_tiny_model(name)
    # test_failure_limit_spans_learn_calls reaches the default limit.
    model.health.failure_counters.default_factory = partial(FailureCounter, 10)
    corrupt_gradient(get_trained_parameters(model)[0][1], NAN, lambda call: True)
    with pytest.raises(NumericalError, match=r"(?s)gradient.*most recent"):
        model.learn(352)
    assert is_finite(model)


@pytest.mark.parametrize("name", ["PPO", "A2C", "SAC", "TD3"])
def test_raise_mode_takes_no_step_after_an_invalid_gradient(name):
    model = build_tiny_model(name, on_fault="raise", **({"gradient_steps": 5} if name in ("SAC", "TD3") else {}))
    parameter = get_trained_parameters(model)[-1][1]
    before = parameter.clone()
    corrupt_gradient(parameter, NAN, lambda call: call == 1)
    with pytest.raises(NumericalError, match="gradient"):
        model.learn(64)
    assert th.equal(parameter, before)


@pytest.mark.parametrize(
    ("name", "module"),
    [("DQN", "q_net_target"), ("TD3", "critic_target.qf0"), ("SAC", "critic.qf0"), ("PPO", "value_net")],
)
def test_infinite_loss_with_finite_gradient_is_skipped(name, module):
    model = build_tiny_model(name).learn(32)
    module = model.policy.get_submodule(module)
    module.register_forward_hook(lambda _, __, output: output - INF)
    critic = getattr(model, "critic", model.policy)
    before = copy.deepcopy(critic.state_dict())
    with pytest.warns(FaultWarning, match="loss is inf"):
        train_once(model)
    th.testing.assert_close(critic.state_dict(), before, rtol=0, atol=0)


@ignore_warnings
@settings(max_examples=18)
@given(
    st.sampled_from(ALL),
    st.integers(0, 99),
    st.integers(1, 48) | st.just("rollout_end"),
    st.sampled_from([NAN, INF]),
    st.booleans(),
)
def test_weights_corrupted_at_any_step_are_rolled_back(name, parameter_index, at, value, fast):
    model, call_counter = build_tiny_model(name, fast=fast), itertools.count()
    parameters = list(model.policy.parameters())
    model.learn(
        96, CallAt(at, lambda _: next(call_counter) or parameters[parameter_index % len(parameters)].data.fill_(value))
    )
    assert model.health.counts["weights"] >= 1 and is_finite(model)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_optimizer_that_corrupts_weights_is_rolled_back(name):
    class CorruptingAdam(th.optim.Adam):
        call_count = 0

        def step(self):
            super().step()
            self.call_count += 1
            if self.call_count == 12:
                parameter = self.param_groups[0]["params"][0]
                parameter.data[0] = self.state[parameter]["exp_avg"][0] = NAN

    model = build_tiny_model(name, policy_kwargs={"optimizer_class": CorruptingAdam})
    with pytest.warns(FaultWarning, match=r"(?s)weights became invalid: policy\..*rolled back"):
        model.learn(128)
    assert model.health.counts == {"weights": 1} and is_finite(model)


@pytest.mark.parametrize("name", ["SAC", "TD3", "CrossQ"])
def test_batch_norm_statistics_are_finite_after_a_skipped_step(name):
    model = build_tiny_model(
        name, policy_kwargs={} if name == "CrossQ" else {"features_extractor_class": BatchNormExtractor}
    )
    calls = itertools.count()
    model.critic.features_extractor.register_forward_pre_hook(
        lambda _, inputs: inputs[0] * (NAN if next(calls) == 6 else 1)
    )
    with pytest.warns(FaultWarning, match="loss"):
        model.learn(64, lambda *_: is_finite(model))
    assert model.num_timesteps == 64 and model.health.counts == {"loss": 1}


@pytest.mark.parametrize("calls_safe_train", [False, True])
def test_user_defined_train_is_guarded(calls_safe_train):
    class UserDefinedModel(SafePPO):
        def train(self):
            (SafePPO if calls_safe_train else PPO).train(self)

    model = build_tiny_model("PPO", cls=UserDefinedModel)
    corrupt_gradient(model.policy.log_std, NAN, lambda call: call == 2)
    with pytest.warns(FaultWarning, match="gradient of policy.log_std"):
        model.learn(64)
    assert model.health.total == 1 and is_finite(model)


@pytest.mark.parametrize("name", ["PPO", "A2C", "DQN", "TD3", "SAC"])
@pytest.mark.parametrize("fault", ["nan gradient", "overflow", "infinite loss"])
def test_user_defined_train_handles_a_fault_like_the_built_in_update(name, fault):
    def train_with_fault(cls):
        model = build_tiny_model(name, cls=cls, fast=False).learn(12)
        if fault == "infinite loss":
            layer = {"DQN": "q_net_target", "TD3": "critic.qf0", "SAC": "critic.qf0"}.get(name, "value_net")
            calls = itertools.count()
            model.policy.get_submodule(layer).register_forward_hook(
                lambda *args: args[-1] - (0 if next(calls) else INF)
            )
        else:
            corrupt_gradient(
                get_trained_parameters(model)[-1][1], NAN if fault == "nan gradient" else 1e21, lambda call: call == 1
            )
        with pytest.warns(FaultWarning) as caught:
            train_once(model)
        return flatten_weights(model), model.health.counts, get_messages(caught)

    actual, expected = (
        train_with_fault(None),
        train_with_fault(
            type("UserDefinedModel", (type(build_tiny_model(name)),), {"train": get_sb3_class(name).train})
        ),
    )
    assert th.equal(actual[0], expected[0]) and actual[1:] == expected[1:]


@ignore_warnings
def test_failure_limit_spans_learn_calls():
    model = build_tiny_model("DQN").learn(16)
    corrupt_gradient(get_trained_parameters(model)[0][1], NAN, lambda call: True)
    with pytest.raises(NumericalError, match="most recent"):
        for _ in range(50):
            model.learn(10, reset_num_timesteps=False)


@pytest.mark.parametrize("value", [-1e30, -INF])
def test_constant_masking_bias_is_not_a_fault(value):
    class MaskedPolicy(ActorCriticPolicy):
        def _build(self, lr_schedule):
            super()._build(lr_schedule)
            self.action_net.bias.data[0] = value

    env = create_tracer_envs("PPO", action_space=DISCRETE)
    model = build_tiny_model("PPO", env, policy=MaskedPolicy).learn(96)
    model.save("model")
    assert model.health.total == 0 and model.policy.action_net.bias[0] == value
    with pytest.warns(FaultWarning, match=r"action_net.bias\[1\]"):
        model.learn(32, CallAt("rollout_end", lambda model: model.policy.action_net.bias.data[1].fill_(1e30)))
    assert model.policy.action_net.bias[0] == value and model.policy.action_net.bias[1].abs() < 1


def test_rollback_restarts_optimizer_state_that_is_too_large_to_copy(monkeypatch):
    monkeypatch.setattr("sb3_safe.guards.weights._MAX_COPIED_STATE_BYTES", 0)
    model = build_tiny_model("PPO").learn(96)
    with pytest.warns(FaultWarning, match="rolled back"):
        model.learn(32, CallAt(3, lambda model: model.policy.value_net.weight.data.fill_(NAN)))
    # The one update since then has three epochs of two minibatches.
    assert is_finite(model) and {int(state["step"]) for state in model.policy.optimizer.state.values()} == {6}
