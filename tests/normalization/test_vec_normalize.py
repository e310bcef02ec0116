"""Saving and loading the statistics of VecNormalize with a model. Any warning that a test does not expect fails it."""

import contextlib
import copy
import io
import json
import pickle
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, sync_envs_normalization

import sb3_safe
from sb3_safe import NumericalError, SafePPO
from tests.guards.helpers import build_model_with_few_updates
from tests.helpers import (
    ALL,
    IMAGE,
    NAN,
    ROOT,
    VECTOR,
    Tracer,
    create_tracer_envs,
    get_sb3_class,
)
from tests.processes import run_forked_python

# These tests call predict without action masks or LSTM state.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:predict was called")

MIXED = spaces.Dict(vector=VECTOR, image=spaces.Box(0, 255, (1, 36, 36), np.uint8), choice=spaces.Discrete(3))
SETUPS = {
    "vector": (VECTOR, {}),
    "settings": (VECTOR, {"clip_obs": np.float32(1.5), "clip_reward": 2, "gamma": 0.5, "epsilon": 0.1}),
    "no clip": (VECTOR, {"clip_obs": np.inf, "norm_reward": False}),
    "dict": (spaces.Dict(vector=VECTOR, other=VECTOR), {}),
    "some keys": (MIXED, {"norm_obs_keys": ["vector"]}),
    "image": (IMAGE, {}),
    "image key": (MIXED, {"norm_obs_keys": ["image"]}),
    "rewards alone": (VECTOR, {"norm_obs": False}),
    "rewards alone, discrete": (spaces.Discrete(3), {"norm_obs": False}),
    "transposed image": (spaces.Dict(vector=VECTOR, image=IMAGE), {"norm_obs_keys": ["vector"]}),
}
# SB3's off-policy algorithms cannot train on the last two.
CASES = [*((name, "vector") for name in ALL), *(("PPO", setup) for setup in [*SETUPS][1:])]
CASES += [("DQN", setup) for setup in [*SETUPS][1:-2]]


def train_and_save(name="PPO", setup="vector"):
    space, settings = SETUPS[setup]
    extra = {"policy_kwargs": {"normalize_images": False}} if setup.startswith("image") else {}
    if setup == "image":
        extra["policy"] = "MlpPolicy"
    model = build_model_with_few_updates(
        name, VecNormalize(create_tracer_envs(name, observation_space=space), **settings), **extra
    ).learn(32)
    model.save("model")
    return model


def get_statistics(env):
    observations = env.obs_rms if env.norm_obs else {}
    moments = observations if isinstance(observations, dict) else {"": observations}
    return {key: (rms.mean.tolist(), rms.var.tolist(), rms.count) for key, rms in {**moments, 0: env.ret_rms}.items()}


def get_settings(env):
    return env.norm_obs, env.norm_reward, env.clip_obs, env.clip_reward, env.gamma, env.epsilon


@pytest.mark.parametrize(("name", "setup"), CASES)
def test_zip_restores_the_normalization_for_evaluation_and_for_training(name, setup):
    model = train_and_save(name, setup)
    assert_normalized_env_equals_training_env(model, name, setup)
    assert_load_fills_vec_normalize_and_training_continues(model, name, setup)


def assert_normalized_env_equals_training_env(model, name, setup):
    original, loaded = model.get_vec_normalize_env(), type(model).load("model")
    env = loaded.normalized(create_tracer_envs(name, observation_space=SETUPS[setup][0]))
    observation = env.reset()
    for _ in range(14):
        observation, rewards, *_ = env.step(loaded.predict(observation)[0])
        np.testing.assert_equal(observation, original.normalize_obs(env.get_original_obs()))
        np.testing.assert_equal(rewards, env.get_original_reward())
    assert get_statistics(env) == get_statistics(original) and env.observation_space == original.observation_space


def assert_load_fills_vec_normalize_and_training_continues(model, name, setup):
    space, settings = SETUPS[setup]
    required_settings = settings if "norm_obs_keys" in settings or isinstance(space, spaces.Discrete) else {}
    env = VecNormalize(create_tracer_envs(name, observation_space=space), **required_settings)
    original = model.get_vec_normalize_env()
    changes_settings = get_settings(env) != get_settings(original)
    with pytest.warns(UserWarning, match="which changed") if changes_settings else contextlib.nullcontext():
        loaded = type(model).load("model", env)
    assert get_statistics(env) == get_statistics(original) and get_settings(env) == get_settings(original)
    loaded.learn(32).save("later")
    later = type(model).load("later").normalized(create_tracer_envs(name, observation_space=space))
    assert get_statistics(later) == get_statistics(env) != get_statistics(original)


def test_filling_keeps_explicit_settings_and_reports_changed_defaults():
    space = SETUPS["dict"][0]
    original = VecNormalize(
        create_tracer_envs("PPO", observation_space=space), gamma=0.5, clip_obs=3, norm_obs_keys=["other"]
    )
    build_model_with_few_updates("PPO", original).learn(32).save("model")
    env = VecNormalize(create_tracer_envs("PPO", observation_space=space), training=False, norm_reward=False, gamma=0.7)
    with pytest.warns(UserWarning, match=r"changed clip_obs from 10.0 to 3, norm_obs_keys from .* to \['other'\]\. "):
        SafePPO.load("model", env)
    assert (env.training, env.norm_reward, env.gamma, env.clip_obs) == (False, False, 0.7, 3)
    assert env.norm_obs_keys == ["other"] and get_statistics(env) == get_statistics(original)


@pytest.mark.parametrize("method_name", ["set_env", "set_parameters"])
def test_set_env_and_set_parameters_fill_an_unused_vec_normalize(method_name):
    original, env = train_and_save().env, VecNormalize(create_tracer_envs("PPO"))
    SafePPO.load("model").set_env(env) if method_name == "set_env" else build_model_with_few_updates(
        "PPO", env
    ).set_parameters("model")
    assert get_statistics(env) == get_statistics(original)


@pytest.mark.parametrize("timesteps", [32, 96])
def test_loaded_statistics_are_not_overwritten(timesteps):
    model = build_model_with_few_updates("PPO", VecNormalize(create_tracer_envs("PPO")))
    for _ in range(3):
        model.learn(32, reset_num_timesteps=False).save(f"model_{model.num_timesteps}")
        model.env.save(f"statistics_{model.num_timesteps}")
    env = VecNormalize.load(f"statistics_{timesteps}", create_tracer_envs("PPO"))
    before = get_statistics(env)
    loaded = SafePPO.load("model_64", env)
    assert get_statistics(env) == before
    evaluate_policy(loaded, env)
    loaded.learn(32)


def test_assigned_statistics_are_not_overwritten():
    original, env = train_and_save().env, VecNormalize(create_tracer_envs("PPO"), training=False)
    env.obs_rms.mean, env.obs_rms.var = original.obs_rms.mean, original.obs_rms.var
    SafePPO.load("model", env)
    assert env.obs_rms.count < 1


def make_used_env():
    env = VecNormalize(create_tracer_envs("PPO"))
    env.reset()
    return env


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: create_tracer_envs("PPO"), r"observation normalized, .* no VecNormalize.*model.normalized\(env\)"),
        (Tracer, "no VecNormalize"),
        (lambda: VecNormalize(create_tracer_envs("PPO"), norm_obs=False), "does not normalize it"),
        (make_used_env, "cover 34 steps.*cover 2"),
    ],
)
def test_load_warns_once_of_a_mismatch_and_keeps_the_statistics(make_env, message):
    original = train_and_save().env
    with pytest.warns(UserWarning, match=message) as caught:
        model = SafePPO.load("model", make_env())
    assert [warning.filename for warning in caught if warning.category is UserWarning] == [__file__]
    model.save("again")
    assert get_statistics(SafePPO.load("again").normalized(Tracer())) == get_statistics(original)
    model.learn(32)


def test_training_without_normalization_clears_the_record():
    train_and_save()
    with pytest.warns(UserWarning, match="no VecNormalize"):
        SafePPO.load("model", create_tracer_envs("PPO")).learn(32).save("raw")
    env = SafePPO.load("raw", create_tracer_envs("PPO")).normalized(Tracer())
    np.testing.assert_equal(env.reset(), env.get_original_obs())


def test_added_normalization_is_reported_unless_the_model_is_untrained():
    model = build_model_with_few_updates("PPO")
    model.save("untrained")
    SafePPO.load("untrained", VecNormalize(create_tracer_envs("PPO"))).learn(32)
    model.learn(32).save("model")
    with pytest.warns(UserWarning, match="observation raw"):
        SafePPO.load("model", VecNormalize(create_tracer_envs("PPO")))


def test_normalized_rewards_matter_only_to_training():
    train_and_save(setup="rewards alone")
    model = SafePPO.load("model", create_tracer_envs("PPO"))
    evaluate_policy(model, model.env)
    with pytest.warns(UserWarning, match="reward normalized"):
        model.learn(32)


def test_learn_reports_a_set_env_that_dropped_the_statistics():
    model = train_and_save()
    old, env = model.env, VecNormalize(create_tracer_envs("PPO"))
    model.set_env(env)
    sync_envs_normalization(old, env)
    model.learn(32).set_env(create_tracer_envs("PPO"))
    assert get_statistics(model.normalized(Tracer())) == get_statistics(env)
    with pytest.warns(UserWarning, match="no VecNormalize"):
        model.learn(32)


def test_loaded_model_is_saved_again_with_the_same_record():
    def read_record(path):
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("sb3_safe.json"))

    frozen = train_and_save(setup="settings").normalized(Tracer())
    for env in (None, frozen):
        SafePPO.load("model", env).save("again")
        assert read_record("again.zip") == read_record("model.zip")
    assert read_record("model.zip")["version"] == sb3_safe.__version__


def test_best_model_holds_the_statistics_of_its_timestep():
    model = build_model_with_few_updates("PPO", VecNormalize(create_tracer_envs("PPO")))
    evaluation = EvalCallback(model.normalized(Tracer()), eval_freq=20, best_model_save_path=".", verbose=0)
    model.learn(64, evaluation)
    best = SafePPO.load("best_model").normalized(Tracer())
    assert get_statistics(best) == get_statistics(evaluation.eval_env) and round(best.obs_rms.count) == 42


@pytest.mark.parametrize("copy_model", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_of_a_loaded_model_has_the_statistics(copy_model):
    original = train_and_save().env
    assert get_statistics(copy_model(SafePPO.load("model")).normalized(Tracer())) == get_statistics(original)


def test_statistics_are_saved_to_file_objects():
    model, memory = train_and_save(), io.BytesIO()
    model.save(memory)
    with open("written.zip", "wb") as file:
        model.save(file)
        assert Path("written.zip").stat().st_size == len(memory.getvalue())
    with open("written.zip", "rb") as file:
        for source in (memory, file):
            assert get_statistics(SafePPO.load(source).normalized(Tracer())) == get_statistics(model.env)


def test_plain_sb3_continues_training_and_saves_no_stale_statistics():
    train_and_save()
    script = """
import sys
sys.modules.update(dict.fromkeys(["sb3_safe", *(name for name in sys.modules if name.startswith("sb3_safe."))]))
from gymnasium import Env, spaces
from stable_baselines3 import PPO
model = PPO.load("model")
class Zeros(Env):
    observation_space, action_space = model.observation_space, model.action_space
    reset = lambda self, seed=None: ([0] * 4, {})
    step = lambda self, action: ([0] * 4, 0, False, False, {})
PPO.load("model", Zeros()).learn(16).save("model")
"""
    run_forked_python("-c", script)
    with pytest.raises(ValueError, match="does not say"):
        SafePPO.load("model", create_tracer_envs("PPO")).normalized(Tracer())


def test_zip_without_a_record_stays_unrecorded_until_it_gets_statistics():
    original = VecNormalize(create_tracer_envs("PPO"))
    build_model_with_few_updates("PPO", original, cls=get_sb3_class("PPO")).learn(32).save("model")
    original.save("statistics")
    for env in (None, create_tracer_envs("PPO"), VecNormalize(create_tracer_envs("PPO"))):
        with pytest.warns(UserWarning, match="VecNormalize") if env else contextlib.nullcontext():
            SafePPO.load("model", env).save("again")
        with pytest.raises(ValueError, match=r"VecNormalize\.load"):
            SafePPO.load("again").normalized(Tracer())
    SafePPO.load("model", VecNormalize.load("statistics", create_tracer_envs("PPO"))).save("again")
    assert get_statistics(SafePPO.load("again").normalized(Tracer())) == get_statistics(original)


def test_zip_of_the_first_release_loads_without_a_record():
    model = sb3_safe.SafeSAC.load(ROOT / "tests/data/checkpoints-v1/checkpoint-000001/model.zip")
    with pytest.raises(ValueError, match="earlier sb3_safe"):
        model.normalized(Tracer())


def test_normalized_never_normalizes_twice_nor_changes_the_training_env():
    model = train_and_save()
    env = model.normalized(model.env)
    env.obs_rms.mean += 1
    assert env.venv is model.env.venv and model.env.training and get_statistics(env) != get_statistics(model.env)
    with pytest.raises(ValueError, match="already"):
        model.normalized(VecFrameStack(model.env, 2))


def test_frame_stacking_must_wrap_the_normalized_env():
    model = build_model_with_few_updates("PPO", VecFrameStack(VecNormalize(create_tracer_envs("PPO")), 3)).learn(32)
    evaluate_policy(model, VecFrameStack(model.normalized(Tracer()), 3))
    with pytest.raises(ValueError, match=r"shape \(4,\).*shape \(12,\).*VecFrameStack"):
        model.normalized(VecFrameStack(create_tracer_envs("PPO"), 3))


class VecNormalizeSubclass(VecNormalize):
    pass


@pytest.mark.parametrize("wrap", [VecNormalizeSubclass, lambda env: VecNormalize(VecNormalize(env), norm_obs=False)])
def test_normalized_warns_for_a_subclass_or_nested_vec_normalize(wrap):
    model = build_model_with_few_updates("PPO", wrap(create_tracer_envs("PPO"))).learn(32)
    with pytest.warns(UserWarning, match="subclass of VecNormalize, or under several"):
        model.normalized(Tracer())


def test_invalid_statistics_never_replace_a_valid_zip():
    model, before = train_and_save(), Path("model.zip").read_bytes()
    model.env.obs_rms.var[2] = NAN
    with pytest.raises(NumericalError, match=r"variance of observation\[2\] is nan"):
        model.save("model")
    assert Path("model.zip").read_bytes() == before


def test_vec_normalize_around_a_duck_typed_vec_env_is_saved():
    inner = create_tracer_envs("PPO")
    names = [name for name in dir(inner) if not name.startswith("_") and name != "unwrapped"]
    model = build_model_with_few_updates(
        "PPO", VecNormalize(types.SimpleNamespace(**{name: getattr(inner, name) for name in names}))
    )
    model.env.reset()
    model.save("model")
    assert get_statistics(SafePPO.load("model").normalized(Tracer())) == get_statistics(model.env)
