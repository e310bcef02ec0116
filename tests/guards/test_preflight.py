import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

import sb3_safe
from sb3_safe import NumericalError
from tests.helpers import ALL, GOALS, INF, NAN, build_tiny_model, create_tracer_envs, flatten_weights, get_sb3_class

OVERFLOWING_BOX = spaces.Box(np.finfo("f").min, np.finfo("f").max, (2,))
ZERO_RANGE_BOX = spaces.Box(np.float32([-1, 0]), np.float32([1, 0]))
SQUASHED = {"use_sde": True, "policy_kwargs": {"squash_output": True}}


@pytest.mark.parametrize(
    ("name", "space", "settings", "message"),
    [
        ("SAC", OVERFLOWING_BOX, {}, "overflows"),
        ("PPO", OVERFLOWING_BOX, SQUASHED, "overflows"),
        ("TD3", ZERO_RANGE_BOX, {}, r"action\[1\].* is zero"),
    ],
)
def test_bounds_that_cannot_be_rescaled_are_rejected(name, space, settings, message):
    with pytest.raises(NumericalError, match=message):
        build_tiny_model(name, create_tracer_envs(name, action_space=space), **settings)


@pytest.mark.parametrize("space", [OVERFLOWING_BOX, ZERO_RANGE_BOX])
def test_same_bounds_are_accepted_where_actions_are_only_clipped(space):
    assert build_tiny_model("PPO", create_tracer_envs("PPO", action_space=space)).learn(32).health.total == 0


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("PPO", "learning_rate", NAN),
        ("PPO", "kl_coef", INF),
        ("PPO", "clip_range", NAN),
        ("PPO", "policy_kwargs", {"log_std_init": -INF}),
        ("A2C", "gamma", NAN),
        ("SAC", "ent_coef", INF),
        ("TQC", "target_entropy", NAN),
        ("TD3", "action_noise", NormalActionNoise(np.zeros(2), np.full(2, NAN))),
        ("DQN", "tau", np.float32("nan")),
        ("TRPO", "cg_damping", INF),
    ],
)
def test_non_finite_hyperparameter_is_rejected(name, key, value):
    with pytest.raises(NumericalError, match=key):
        build_tiny_model(name, **{key: value})


@pytest.mark.parametrize("key", ["learning_rate", "clip_range"])
def test_schedule_returning_nan_is_reported(key):
    with pytest.raises(NumericalError, match=key):
        build_tiny_model("PPO", **{key: lambda progress: 0.01 if progress > 0.5 else NAN}).learn(128)


def test_infinite_argument_of_an_extractor_is_accepted():
    class ClippingExtractor(FlattenExtractor):
        def __init__(self, observation_space, bounds):
            super().__init__(observation_space)
            self.bounds = bounds

        def forward(self, observations):
            return observations.clamp(*self.bounds)

    policy_kwargs = {
        "features_extractor_class": ClippingExtractor,
        "features_extractor_kwargs": {"bounds": (-INF, INF)},
    }
    build_tiny_model("PPO", policy_kwargs=policy_kwargs).save("model")
    assert sb3_safe.SafePPO.load("model", create_tracer_envs("PPO")).learn(32).health.total == 0


def test_infinite_limit_hyperparameters_are_accepted():
    model = build_tiny_model("PPO", max_grad_norm=INF, target_kl=INF, clip_range=INF)
    initial_weights = flatten_weights(model)
    assert model.learn(96).health.total == 0 and not th.equal(flatten_weights(model), initial_weights)


@pytest.mark.parametrize("name", ALL)
def test_loading_non_finite_weights_raises_and_leaves_the_model_unchanged(name):
    sb3_model, model = build_tiny_model(name, cls=get_sb3_class(name)), build_tiny_model(name)
    next(sb3_model.policy.parameters()).data.fill_(NAN)
    sb3_model.save("invalid")
    initial_weights = flatten_weights(model)
    for load in (type(model).load, model.set_parameters):
        with pytest.raises(NumericalError, match=r"weights are not finite: policy\."):
            load("invalid")
    assert th.equal(flatten_weights(model), initial_weights)
    assert flatten_weights(type(model).load("invalid", ignore_faults=("weights",))).isnan().any()


def test_non_finite_optimizer_state_or_temperature_is_rejected():
    for select_tensor in (
        lambda m: m.log_ent_coef.data,
        lambda m: next(iter(m.actor.optimizer.state.values()))["exp_avg_sq"],
    ):
        sb3_model = build_tiny_model("SAC", cls=get_sb3_class("SAC")).learn(16)
        select_tensor(sb3_model).fill_(INF)
        sb3_model.save("invalid")
        with pytest.raises(NumericalError, match=r"log_ent_coef|exp_avg_sq"):
            sb3_safe.SafeSAC.load("invalid")


class MaskBufferExtractor(FlattenExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.register_buffer("mask", th.full((2,), -INF))


def test_constant_infinite_module_buffer_is_not_a_fault():
    build_tiny_model("PPO", policy_kwargs={"features_extractor_class": MaskBufferExtractor}).learn(32).save("model")
    assert sb3_safe.SafePPO.load("model", create_tracer_envs("PPO")).learn(32).health.total == 0


def test_invalid_replay_data_is_rejected_and_the_old_buffer_kept():
    source, model = (
        build_tiny_model("SAC", create_tracer_envs("SAC", observation_space=GOALS)).learn(16) for _ in range(2)
    )
    source.replay_buffer.next_observations["observation"][3, 1, 2] = NAN
    source.save_replay_buffer("buffer")
    original_buffer = model.replay_buffer
    with pytest.raises(NumericalError, match="is nan, in row 3 of env 1"):
        model.load_replay_buffer("buffer")
    assert model.replay_buffer is original_buffer
    model.replay_buffer = source.replay_buffer
    with pytest.raises(NumericalError, match="next_observations"):
        model.learn(16)


def test_invalid_normalization_statistics_are_rejected():
    model = build_tiny_model("PPO", VecNormalize(create_tracer_envs("PPO")))
    model.env.obs_rms.var[1] = NAN
    with pytest.raises(NumericalError, match=r'obs_rms\["var"\]\[1\] is nan'):
        model.learn(32)
