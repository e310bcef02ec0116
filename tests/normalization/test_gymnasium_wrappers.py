"""Gymnasium's normalizers in zips. Any warning that a test does not expect fails it."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TransformObservation
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_safe import NumericalError, SafePPO
from sb3_safe.__main__ import main
from sb3_safe.normalization.gymnasium_wrappers import get_normalizer_states, set_normalizer_states
from tests.guards.helpers import build_model_with_few_updates
from tests.helpers import BOX, DISCRETE, NAN, Tracer, create_tracer_envs, rewrite_zip
from tests.normalization.envs import CONTAINERS, add_normalizers, get_pooled_statistics, make_env

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def get_raw_observation(seed):
    return Tracer().reset(seed=seed)[0]


def reset_with_seed(env, seed):
    env.seed(seed)
    return env.reset()[0]


@pytest.mark.parametrize("container", CONTAINERS)
def test_statistics_are_saved_after_the_env_is_closed_and_fill_a_new_env(container):
    model = build_model_with_few_updates("PPO", make_env(container)).learn(64)
    expected = get_pooled_statistics(model.env)
    model.env.close()
    model.save("model")
    loaded = SafePPO.load("model", make_env(container))
    np.testing.assert_allclose(get_pooled_statistics(loaded.env), expected)
    loaded.env.close()
    mean, var = np.reshape(expected[:8], (2, 4))
    for env in (Tracer(), add_normalizers(Tracer()), gym.vector.SyncVectorEnv([Tracer]), make_env(container)):
        env = SafePPO.load("model").normalized(env)
        for seed in range(2):
            observation = reset_with_seed(env, seed)
            np.testing.assert_allclose(observation[3], (get_raw_observation(seed) - mean)[3] / var[3] ** 0.5, rtol=1e-5)
            np.testing.assert_allclose(env.step(np.zeros((env.num_envs, 2)))[1], 1, rtol=1e-6)
        env.close()


def test_pooled_statistics_equal_those_of_all_observations():
    observations = []

    def make_recording_env(index):
        return NormalizeObservation(
            TransformObservation(Monitor(Tracer(50 * index)), lambda x: observations.append(x) or x, None)
        )

    model = build_model_with_few_updates(
        "PPO", DummyVecEnv([partial(make_recording_env, index) for index in range(3)])
    ).learn(48)
    statistics = model.normalized(Tracer()).obs_rms
    np.testing.assert_allclose(statistics.mean, np.mean(observations, axis=0), atol=1e-5)
    np.testing.assert_allclose(statistics.var, np.var(observations, axis=0), atol=1e-4)


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "SAC", "DQN"])
def test_normalized_env_is_accepted_by_load_and_saved_again(name):
    action_space = DISCRETE if name == "DQN" else BOX
    model = build_model_with_few_updates(name, NormalizeObservation(Tracer(action_space=action_space))).learn(16)
    env = model.normalized(Tracer(action_space=action_space))
    model.save("model")
    type(model).load("model", env).save("again")
    np.testing.assert_equal(vars(type(model).load("again").normalized(Tracer()).obs_rms), vars(env.obs_rms))


def test_vec_normalize_and_normalize_observation_are_both_applied():
    inner = NormalizeObservation(Tracer())
    model = build_model_with_few_updates("PPO", VecNormalize(DummyVecEnv([lambda: Monitor(inner)]))).learn(32)
    inner.update_running_mean = False
    expected = model.env.normalize_obs(inner.observation(get_raw_observation(5)))
    for env in (Tracer(), NormalizeObservation(Tracer()), model.normalized(Tracer())):
        np.testing.assert_allclose(reset_with_seed(model.normalized(env), 5), expected, rtol=1e-5)


def test_outer_observation_wrappers_need_the_same_env():
    def make_squashed_env():
        return TransformObservation(NormalizeObservation(Tracer()), np.tanh, None)

    model = build_model_with_few_updates("PPO", make_squashed_env()).learn(32)
    with pytest.warns(UserWarning, match="passed TransformObservation after"):
        expected = np.tanh(reset_with_seed(model.normalized(Tracer()), 0))
    np.testing.assert_allclose(reset_with_seed(model.normalized(make_squashed_env()), 0), expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"shape \(4,\), but this env has \(2, 4\)"):
        model.normalized(gym.wrappers.FrameStackObservation(Tracer(), 2))


def test_normalized_never_freezes_the_training_env():
    env = add_normalizers(Tracer())
    model = build_model_with_few_updates("PPO", env).learn(32)
    expected = get_pooled_statistics(model.env)
    for same_env in (env, model.env):
        model.normalized(same_env)
    assert env.update_running_mean and env.env.update_running_mean and get_pooled_statistics(model.env) == expected


def make_float32_env():
    return Tracer(observation_space=gym.spaces.Box(-np.inf, np.inf, (4,)))


def make_used_env():
    env = add_normalizers(Tracer())
    env.reset()
    return env


@pytest.mark.parametrize(
    ("make_other_env", "message"),
    [(make_float32_env, "with no NormalizeObservation"), (make_used_env, "NormalizeObservation whose stat")],
)
def test_load_warns_of_a_mismatch_and_keeps_the_statistics(make_other_env, message):
    model = build_model_with_few_updates("PPO", add_normalizers(Tracer())).learn(32)
    model.save("model")
    with pytest.warns(UserWarning, match=message):
        loaded = SafePPO.load("model", make_other_env())
    np.testing.assert_equal(*(vars(each.normalized(Tracer()).obs_rms) for each in (loaded, model)))


def test_normalizer_that_training_lacked_is_reported_unless_the_zip_could_not_record_it(capsys):
    def remove_newer_keys(content):
        record = json.loads(content)
        for key in ("gymnasium", "vec_wrappers", "raw_dtypes", "recent_return"):
            del record["normalization"][key]
        return json.dumps(record)

    build_model_with_few_updates("PPO", make_float32_env()).learn(32).save("model")
    with pytest.warns(UserWarning, match="observation raw.*NormalizeObservation"):
        SafePPO.load("model", NormalizeObservation(Tracer()))
    rewrite_zip("model.zip", {"sb3_safe.json": remove_newer_keys})
    SafePPO.load("model", NormalizeObservation(Tracer())).learn(16)
    assert main(["check", "model.zip"]) == 0 and "did not record Gymnasium's" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [(NormalizeObservation, "needed for observation (NormalizeObservation)"), (NormalizeReward, "of rewards alone")],
)
def test_check_reports_the_normalizer(wrapper, message, capsys):
    build_model_with_few_updates("PPO", wrapper(Tracer())).save("model")
    assert main(["check", "model.zip"]) == 0 and f"Normalization: {message}" in capsys.readouterr().out


def test_predict_warns_of_raw_observations():
    def make_offset_env():
        return TransformObservation(Tracer(), lambda observation: np.full(4, observation[3] + 50), None)

    model = build_model_with_few_updates("PPO", NormalizeObservation(make_offset_env())).learn(96)
    env, normalized_env = make_offset_env(), model.normalized(make_offset_env())
    model.save("model")
    for _ in range(32):
        model.predict(normalized_env.reset())
    model = SafePPO.load("model")
    with pytest.warns(UserWarning, match="trained under NormalizeObservation, but predict is getting raw"):
        for _ in range(32):
            model.predict(env.reset()[0])


def test_invalid_statistics_are_not_saved():
    env = NormalizeObservation(Tracer())
    env.obs_rms.var[1] = NAN
    with pytest.raises(NumericalError, match=r"NormalizeObservation's variance of observation\[1\] is nan"):
        build_model_with_few_updates("PPO", env).save("model")


def test_states_are_restored_per_env_and_repeated_for_more_envs():
    source, target = make_env("dummy"), make_env("dummy", {}, {}, {})
    source.reset()
    _, first, second = states = get_normalizer_states(source)
    set_normalizer_states(target, states)
    np.testing.assert_equal(get_normalizer_states(target), [[], first, second, first])
    assert get_normalizer_states(create_tracer_envs("PPO")) == []
