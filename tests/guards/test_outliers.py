import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_safe import AutoResumeCallback, FaultWarning, Health, NumericalError
from sb3_safe.compat.patching import Patches
from sb3_safe.guards.env import EnvGuard
from sb3_safe.guards.env_recovery import FaultReporter
from tests.guards.helpers import ignore_warnings
from tests.helpers import (
    GOALS,
    INF,
    VECTOR,
    ThirdPartyVecEnv,
    Tracer,
    TransformWrapper,
    build_tiny_model,
    create_tracer_envs,
    get_messages,
    is_finite,
)


def attach_guard(env, ignore_faults=()):
    health = Health()
    health.configure("recover", ignore_faults)
    guard = EnvGuard(env, FaultReporter(health), int)
    guard.attach(Patches())
    return guard, health


def find_dropped_steps(env, step_count):
    env.reset()
    infos = (env.step(np.zeros((env.num_envs, 2), np.float32))[3] for _ in range(step_count))
    return [step for step, each in enumerate(infos, 1) if any("left_out" in info for info in each)]


class LateLargeValueEnv(Tracer):
    """From step 15 of each episode on, one value is 2e9."""

    def __init__(self, name=0, key="obs", **settings):
        super().__init__(name, lambda step: {key: 2e9} if self.age >= 15 else {}, length=30, **settings)
        self.max_age = 0

    def step(self, action):
        self.max_age = max(self.max_age, self.age + 1)
        return super().step(action)


@pytest.mark.parametrize(
    ("faults", "ignore_faults", "space"),
    [
        (lambda step: {"obs": 1e12, "reward": 1e10 * step}, (), VECTOR),
        (lambda step: {"obs": 1e12} if step >= 10 else {}, (), VECTOR),
        (lambda step: {"obs": 1e12} if step % 12 == 1 else {}, (), VECTOR),
        ({20: {"obs": 1e8}, 25: {"obs": 1e13}}, (), VECTOR),
        ({20: {"obs": 1e12}}, (), spaces.Box(-1e13, 1e13, (4,), np.float64)),
        ({20: {"obs": 1e12, "reward": 1e12}}, ("spike",), VECTOR),
    ],
    ids=["steady", "soon steady", "at each start", "gradual", "within bounds", "ignored"],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_large_values_are_not_reported_as_outliers(faults, ignore_faults, space):
    _, health = attach_guard(
        env := create_tracer_envs("DQN", {"faults": faults}, observation_space=space), ignore_faults
    )
    assert find_dropped_steps(env, 120) == [] and health.total == 0


@pytest.mark.parametrize("wrap", [lambda env: env, TransformWrapper], ids=["bare", "wrapped"])
@pytest.mark.parametrize("terminated", [False, True])
def test_rare_reward_outlier_is_trained_on_but_stays_out_of_the_statistics(wrap, terminated):
    env = create_tracer_envs(
        "DQN", {"faults": lambda step: {} if step % 140 else {"reward": -1e9, "terminated": terminated}}
    )
    with pytest.warns(FaultWarning, match=r"(?s)is -1e\+09 \(a spike\).*trained on"):
        model = build_tiny_model("DQN", env := VecNormalize(wrap(env)), learning_starts=999).learn(430)
    assert np.count_nonzero(model.replay_buffer.rewards == -1e9) == model.health.total == 3
    assert env.ret_rms.var < 1e3 and "_update_reward" not in vars(env)


@ignore_warnings
def test_reward_outlier_reaches_an_on_policy_update_clipped_by_vec_normalize():
    env = VecNormalize(create_tracer_envs("A2C", {"faults": {14: {"reward": -1e12}}}))
    assert build_tiny_model("A2C", env).learn(16).rollout_buffer.rewards[13, 0] == -env.clip_reward


def test_raise_mode_stops_for_a_reward_outlier_unless_it_is_terminal():
    def train_model(terminated):
        env = create_tracer_envs("A2C", {"faults": {14: {"reward": -1e9, "terminated": terminated}}})
        return build_tiny_model("A2C", env, on_fault="raise").learn(16)

    with pytest.raises(NumericalError, match="a spike"):
        train_model(terminated=False)
    with pytest.warns(FaultWarning, match="a spike"):
        assert train_model(terminated=True).num_timesteps == 16


@pytest.mark.parametrize("name", ["A2C", "DQN"])
@pytest.mark.parametrize("reward", [-1e20, -INF, INF])
@pytest.mark.parametrize("step", [3, 14])
def test_overflowing_terminal_reward_is_clamped_and_keeps_its_sign(name, reward, step):
    env = VecNormalize(
        create_tracer_envs(name, {"faults": {step: {"reward": reward, "terminated": True}}}), norm_reward=False
    )
    with pytest.warns(FaultWarning, match="kept with a reward of"):
        model = build_tiny_model(name, env).learn(16)
    buffer = model.replay_buffer if name == "DQN" else model.rollout_buffer
    assert buffer.rewards[step - 1, 0] == np.float32(np.sign(reward) * 1e15) and env.ret_rms.var < 1e3
    assert model.health.counts == {"reward": 1} and is_finite(model)
    assert np.sign(reward) * 1e15 in [episode["r"] for episode in model.ep_info_buffer]


@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize(("key", "space"), [("obs", VECTOR), ("obs", GOALS), ("reward", VECTOR)])
@pytest.mark.parametrize("vec_env", [DummyVecEnv, ThirdPartyVecEnv])
def test_recurring_outlier_becomes_the_real_scale(name, key, space, vec_env):
    envs = [LateLargeValueEnv(index, key, observation_space=space) for index in range(2)]
    env = VecNormalize(vec_env([lambda each=each: each for each in envs]))
    settings = {"learning_starts": 999} if name == "SAC" else {"n_epochs": 1}
    with pytest.warns(Warning) as caught:
        model = build_tiny_model(name, env, **settings).learn(192)
    assert [each.max_age for each in envs] == [30, 30] and model.health.total == 4
    assert len([text for text in get_messages(caught, UserWarning) if "real scale" in text]) == 1
    assert key == "obs" or env.ret_rms.var > 1e18


@ignore_warnings
def test_outliers_are_counted_over_all_elements_together():
    def add_large_features(observations, step):
        return observations + 2e9 * ((step or 0) > np.array([20, 30, 40, 50]))

    attach_guard(env := TransformWrapper(create_tracer_envs("PPO", {}, length=999), add_large_features))
    assert find_dropped_steps(env, 60) == [21, 22, 23]


@ignore_warnings
@pytest.mark.parametrize("env_count", [1, 4])
def test_rare_observation_outliers_are_dropped_throughout_a_long_run(env_count):
    attach_guard(
        env := create_tracer_envs("PPO", *[{"faults": lambda step: {} if step % 85 else {"obs": 1e12}}] * env_count)
    )
    assert find_dropped_steps(env, 850) == list(range(85, 851, 85))


@ignore_warnings
def test_outliers_are_dropped_again_once_they_have_become_rare():
    env = TransformWrapper(
        DummyVecEnv([LateLargeValueEnv]), lambda array, step: array + np.array([1e12 * (step == 400), 0, 0, 0])
    )
    attach_guard(env)
    assert find_dropped_steps(env, 410)[-2:] == [400, 401]


@ignore_warnings
def test_state_dict_includes_the_outlier_history():
    old_guard, _ = attach_guard(env := DummyVecEnv([LateLargeValueEnv]))
    assert find_dropped_steps(env, 40) == [15, 30]
    content = pickle.dumps(old_guard.state_dict())
    assert b"sb3_safe" not in content and b"Counter" not in content
    # The third outlier of env 0 is the real scale. One in env 1 is dropped in its very first step.
    new_guard, _ = attach_guard(env := DummyVecEnv([LateLargeValueEnv, lambda: Tracer(faults={1: {"obs": 1e16}})]))
    new_guard.load_state_dict(pickle.loads(content))
    assert find_dropped_steps(env, 60) == [1]


def test_evaluation_treats_finite_outliers_as_data():
    penalty = create_tracer_envs("PPO", {"faults": {15: {"reward": -1e9, "terminated": True}}}, length=99)
    callbacks = [
        EvalCallback(env, eval_freq=16, n_eval_episodes=1, verbose=0) for env in (penalty, LateLargeValueEnv())
    ]
    build_tiny_model("PPO", n_epochs=1).learn(32, callbacks)
    assert -2e9 < callbacks[0].last_mean_reward < -9e8 and callbacks[1].last_mean_reward > 25


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_outlier_just_after_a_resume_is_dropped():
    def train_model(total_timesteps, faults):
        env = VecNormalize(create_tracer_envs("A2C", {"faults": faults}))
        return build_tiny_model("A2C", env).learn(total_timesteps, AutoResumeCallback("run", 32))

    train_model(32, {})
    with pytest.warns(FaultWarning, match="a spike"):
        model = train_model(48, {2: {"obs": 1e12}})
    assert model.health.total == 1 and model.env.obs_rms.var.max() < 10
