import numpy as np
import pytest
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_safe import NumericalError
from tests.helpers import (
    ACTION_SPACES,
    INF,
    NAN,
    ON_POLICY,
    CallAt,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    is_finite,
)


def create_policy_with_infinite_output(output_index):
    class Policy(ActorCriticPolicy):
        def evaluate_actions(self, obs, actions):
            results = list(super().evaluate_actions(obs, actions))
            results[output_index] = results[output_index] * INF
            return results

    return Policy


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("output_index", "coef", "key"), [(2, "ent_coef", "entropy_loss"), (0, "vf_coef", "value_loss")]
)
def test_infinite_term_with_a_zero_coefficient_changes_nothing(fast, output_index, coef, key):
    model = build_tiny_model(
        "PPO", policy=create_policy_with_infinite_output(output_index), fast=fast, **{coef: 0.0}
    ).learn(96)
    assert th.allclose(
        flatten_weights(model), flatten_weights(build_tiny_model("PPO", fast=fast, **{coef: 0.0}).learn(96)), atol=1e-6
    )
    assert model.logger.name_to_value[f"train/{key}"] is None


def test_disabled_head_gets_no_weight_decay():
    model = build_tiny_model("PPO", vf_coef=0.0, policy_kwargs={"optimizer_kwargs": {"weight_decay": 0.1}})
    before = model.policy.value_net.weight.clone()
    assert th.equal(model.learn(96).policy.value_net.weight, before)


@pytest.mark.parametrize(("name", "module"), [("PPO", "ppo"), ("SAC", "sac")])
def test_kl_is_not_computed_at_zero(name, module, monkeypatch):
    monkeypatch.setattr(f"sb3_safe.algorithms.updates.{module}.get_kl_parameters", None)
    assert "train/kl" not in build_tiny_model(name).learn(32).logger.name_to_value


@pytest.mark.parametrize("space", [*ACTION_SPACES, "gSDE"])
def test_kl_penalty_limits_the_update_with_and_without_fast(space):
    def train_model(**settings):
        env = create_tracer_envs("PPO", action_space=ACTION_SPACES.get(space, ACTION_SPACES["box"]))
        return build_tiny_model("PPO", env, use_sde=space == "gSDE", n_epochs=10, learning_rate=3e-3, **settings).learn(
            32
        )

    unpenalized, exact, fast = (
        train_model(kl_coef=1e-9),
        train_model(kl_coef=100.0, fast=False),
        train_model(kl_coef=100.0),
    )
    assert 0 < fast.logger.name_to_value["train/kl"] < unpenalized.logger.name_to_value["train/kl"] / 4
    assert th.allclose(flatten_weights(fast), flatten_weights(exact), atol=2e-3)


def test_kl_is_taken_from_the_rollout_policy_at_the_same_sample():
    model = build_tiny_model("PPO", kl_coef=1.0, learning_rate=0.0)
    th.nn.init.normal_(model.policy.action_net.weight)
    assert model.learn(96).logger.name_to_value["train/kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", ON_POLICY)
@pytest.mark.parametrize("normalize", [False, True])
def test_invalid_advantage_raises_before_any_weight_changes(name, normalize):
    model = build_tiny_model(name, normalize_advantage=normalize)
    before = flatten_weights(model)
    with pytest.raises(NumericalError, match="advantages hold nan at step 14 of env 1"):
        model.learn(32, CallAt("rollout_end", lambda model: model.rollout_buffer.advantages.__setitem__((14, 1), NAN)))
    assert th.equal(flatten_weights(model), before)


@pytest.mark.parametrize("array", ["rewards", "values", "log_probs", "observations", "returns"])
def test_invalid_input_of_an_advantage_is_reported(array):
    def corrupt_buffer(model):
        buffer = model.rollout_buffer
        getattr(buffer, array)[5, 1] = INF
        if array != "returns":
            with np.errstate(invalid="ignore"):
                buffer.compute_returns_and_advantage(th.zeros(2), np.zeros(2))

    with pytest.raises(NumericalError, match=f"{array} hold inf at step 5 of env 1"):
        build_tiny_model("PPO").learn(32, CallAt("rollout_end", corrupt_buffer))


def test_train_checks_a_buffer_that_it_is_given_directly():
    model = build_tiny_model("PPO").learn(32)
    model.train()
    model.rollout_buffer.advantages[19] = NAN
    with pytest.raises(NumericalError, match="step 3 of env 1"):
        model.train()


@pytest.mark.parametrize("name", ON_POLICY)
def test_constant_advantages_do_not_move_the_actor(name):
    model = build_tiny_model(name, normalize_advantage=True)
    before = model.policy.action_net.bias.clone()
    model.learn(32, CallAt("rollout_end", lambda model: model.rollout_buffer.advantages.fill(1234.567)))
    assert th.equal(model.policy.action_net.bias, before)


@pytest.mark.parametrize("name", ["PPO", "MaskablePPO", "RecurrentPPO"])
@pytest.mark.parametrize("fast", [False, True])
def test_overflowing_ratio_is_no_fault(name, fast):
    model = build_tiny_model(name, fast=fast, ignore_faults=["divergence"])
    model.learn(160, CallAt("rollout_end", lambda model: model.rollout_buffer.log_probs[:4].fill(-1e4)))
    assert is_finite(model) and model.health.total == 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {"n_steps": 17, "n_epochs": 1}) for name in ("PPO", "MaskablePPO", "RecurrentPPO")),
        ("A2C", {"n_steps": 1, "normalize_advantage": True}),
        ("TRPO", {"n_steps": 17, "sub_sampling_factor": 17}),
    ],
)
def test_minibatch_of_one_trains_normally(name, settings):
    model = build_tiny_model(name, create_tracer_envs(name, {}), **settings)
    before = model.policy.action_net.weight.clone()
    model.learn(17)
    assert model.health.total == 0 and not th.equal(model.policy.action_net.weight, before)
