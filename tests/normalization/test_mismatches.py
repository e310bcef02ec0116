"""Reward scales after filling, and zips of plain SB3. Any warning that a test does not expect fails it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_safe
from sb3_safe import SafePPO
from sb3_safe.__main__ import main
from tests.guards.helpers import build_model_with_few_updates
from tests.helpers import ALL, ON_POLICY, Tracer, create_tracer_envs, get_messages, get_sb3_class

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WRAPPERS = {
    "VecNormalize": lambda env: VecNormalize(DummyVecEnv([lambda: Monitor(env)])),
    "NormalizeReward": gym.wrappers.NormalizeReward,
}


def make_env(wrapper, get_reward):
    return WRAPPERS[wrapper](Tracer(faults=lambda step: {"reward": get_reward(step)}, length=13))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("factor", "message"), [(0.01, "too small"), (100, "too large")])
def test_changed_reward_scale_is_reported_once(wrapper, factor, message):
    build_model_with_few_updates("PPO", make_env(wrapper, lambda step: 1.0)).learn(64).save("model")
    model = SafePPO.load("model", make_env(wrapper, lambda step: factor))
    with pytest.warns(UserWarning, match=f"{wrapper} was filled .*{message}") as caught:
        model.learn(96).learn(32)
    assert len(get_messages(caught, UserWarning)) == 1


@pytest.mark.parametrize(
    ("get_old_reward", "get_new_reward"),
    [
        (lambda step: 1.0, lambda step: 5.0),
        (lambda step: -(0.8**step), lambda step: -1e-5),
        (lambda step: float(step % 40 == 5), lambda step: float(step == 95)),
    ],
    ids=["improved", "converged cost", "sparse"],
)
def test_same_task_gives_no_warning(get_old_reward, get_new_reward):
    build_model_with_few_updates("PPO", make_env("VecNormalize", get_old_reward)).learn(64).save("model")
    SafePPO.load("model", make_env("VecNormalize", get_new_reward)).learn(96)


def test_remedy_for_a_changed_reward_scale_gives_no_warning():
    build_model_with_few_updates("PPO", make_env("VecNormalize", lambda step: 1000.0)).learn(64).save("model")
    model = SafePPO.load("model", make_env("VecNormalize", lambda step: 0.01))
    model.env.ret_rms = RunningMeanStd()
    model.learn(160)


@pytest.mark.parametrize("space", [None, spaces.Dict(position=spaces.Box(-9, 9, (4,)))])
def test_filling_keeps_statistics_shared_with_an_evaluation_env(space):
    def make_normalizer(**arguments):
        return VecNormalize(create_tracer_envs("PPO", **({"observation_space": space} if space else {})), **arguments)

    build_model_with_few_updates("PPO", make_normalizer()).learn(32).save("model")
    env, evaluation_env = make_normalizer(), make_normalizer(training=False)
    evaluation_env.obs_rms, evaluation_env.ret_rms = env.obs_rms, env.ret_rms
    SafePPO.load("model", env).learn(32)
    raw = env.get_original_obs()
    np.testing.assert_equal(evaluation_env.normalize_obs(raw), env.normalize_obs(raw))
    assert evaluation_env.ret_rms.count > 63


@pytest.mark.parametrize("name", ALL)
def test_plain_sb3_zip_is_reported_only_if_it_had_vec_normalize(name, capsys):
    cls, arguments = getattr(sb3_safe, name), {} if name in ON_POLICY else {"learning_starts": 99}
    build_model_with_few_updates(name, cls=get_sb3_class(name), **arguments).learn(32).save("raw")
    build_model_with_few_updates(
        name, env := VecNormalize(create_tracer_envs(name)), cls=get_sb3_class(name), **arguments
    ).learn(32).save("normalized")
    cls.load("raw", create_tracer_envs(name))
    cls.load("normalized")
    cls.load("normalized", env)
    for wrong_env, message in (
        (create_tracer_envs(name), "with no VecNormalize"),
        (VecNormalize(create_tracer_envs(name)), "no statistics"),
    ):
        with pytest.warns(UserWarning, match=rf"trained under VecNormalize.*{message}.*VecNormalize\.load"):
            cls.load("normalized", wrong_env)
    main(["check", "raw.zip", "normalized.zip"])
    assert capsys.readouterr().out.count("but it was trained under VecNormalize") == (name in ON_POLICY)


def test_off_policy_zip_with_float32_observations_is_recognized_by_the_bounds():
    env = VecNormalize(make_vec_env("Pendulum-v1", 8))
    build_model_with_few_updates("SAC", env, cls=get_sb3_class("SAC"), learning_starts=999).learn(160).save("model")
    with pytest.warns(UserWarning, match="trained under VecNormalize"):
        sb3_safe.SAC.load("model", make_vec_env("Pendulum-v1"))


def test_plain_sb3_zip_with_raw_observations_is_reported_only_by_learn():
    build_model_with_few_updates(
        "PPO", VecNormalize(create_tracer_envs("PPO"), norm_obs=False), cls=get_sb3_class("PPO")
    ).learn(32).save("model")
    loaded, initialized = SafePPO.load("model", create_tracer_envs("PPO")), build_model_with_few_updates("PPO")
    initialized.set_parameters("model")
    for model in (loaded, initialized):
        with pytest.warns(UserWarning, match="trained under VecNormalize"):
            model.learn(32)
