"""FrameStackReplayBuffer and the memory check inside the off-policy algorithms."""

import warnings
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_safe import AutoResumeCallback, FrameStackReplayBuffer, NumericalError, SafeDQN
from tests.buffers.test_frame_stack import FrameEnv, assert_same_samples, create_stacked_env
from tests.helpers import run_python

SETTINGS = {"buffer_size": 60, "learning_starts": 10, "batch_size": 8, "seed": 0, "device": "cpu"}


def create_model(env=None, model_class=SafeDQN, **settings):
    env = env or create_stacked_env("gymnasium_reset", 2, 4)
    return model_class("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, **SETTINGS | settings)


def assert_same_weights(actual, expected):
    np.testing.assert_array_equal(actual.policy.parameters_to_vector(), expected.policy.parameters_to_vector())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n_steps", [1, 3])
def test_weights_equal_those_of_sb3(n_steps):
    actual = create_model(replay_buffer_class=FrameStackReplayBuffer, fast=False, n_steps=n_steps, gamma=0.5).learn(160)
    assert_same_weights(actual, create_model(model_class=sb3.DQN, n_steps=n_steps, gamma=0.5).learn(160))


def create_env_with_faults():
    def create_env():
        env = FrameEnv((5, 5))
        return gym.wrappers.TransformReward(env, lambda reward: np.nan if reward > 1.3 else reward)

    return VecFrameStack(DummyVecEnv([create_env] * 3), 4)


def create_env_with_autoreset_steps():
    def create_env():
        return gym.wrappers.FrameStackObservation(FrameEnv((5, 5)), 4)

    return gym.wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([create_env] * 3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("create_env", [create_env_with_faults, create_env_with_autoreset_steps])
def test_dropped_steps_are_stored_as_in_sb3s_buffer(create_env):
    actual = create_model(create_env(), replay_buffer_class=FrameStackReplayBuffer, n_steps=2).learn(210)
    expected = create_model(create_env(), n_steps=2).learn(210)
    assert (actual.health.total > 0) == (create_env is create_env_with_faults)
    assert_same_samples(actual.replay_buffer, expected.replay_buffer)
    assert_same_weights(actual, expected)


@pytest.mark.parametrize("first_timesteps", [16, 96])
def test_resumed_run_equals_one_with_sb3s_buffer(first_timesteps):
    models = []
    for buffer_class in (FrameStackReplayBuffer, ReplayBuffer):
        for total_timesteps in (first_timesteps, first_timesteps + 24):
            model = create_model(replay_buffer_class=buffer_class)
            model.learn(total_timesteps, AutoResumeCallback(buffer_class.__name__, 1000))
        models.append(model)
    assert_same_samples(models[0].replay_buffer, models[1].replay_buffer)
    assert_same_weights(*models)


def test_replay_buffer_is_saved_and_loaded():
    model = create_model(replay_buffer_class=FrameStackReplayBuffer).learn(80)
    model.save_replay_buffer("buffer")
    loaded_model = create_model(replay_buffer_class=FrameStackReplayBuffer)
    loaded_model.load_replay_buffer("buffer")
    assert_same_samples(loaded_model.replay_buffer, model.replay_buffer)
    assert loaded_model.learn(16).replay_buffer.pos == (40 + 8) % 30


def test_loading_a_buffer_with_nan_observations_raises():
    model = create_model(create_stacked_env("float_vector", 1, 2), replay_buffer_class=FrameStackReplayBuffer)
    observations = np.full((1, *model.observation_space.shape), np.nan)
    model.replay_buffer.add(observations, observations, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    model.save_replay_buffer("buffer")
    with pytest.raises(NumericalError, match="observations"):
        model.load_replay_buffer("buffer")


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_zip_specifies_our_buffer_for_this_package_and_sb3s_buffer_for_sb3():
    model = create_model(replay_buffer_class=FrameStackReplayBuffer, replay_buffer_kwargs={"n_steps": 3})
    model.save("model")
    assert (model.replay_buffer_class, model.replay_buffer_kwargs) == (FrameStackReplayBuffer, {"n_steps": 3})
    buffer = SafeDQN.load("model").replay_buffer
    assert (type(buffer), buffer.n_steps) == (FrameStackReplayBuffer, 3)
    assert type(SafeDQN.load("model", replay_buffer_class=NStepReplayBuffer).replay_buffer) is NStepReplayBuffer
    script = (
        "import sys; sys.modules['sb3_safe'] = None; from stable_baselines3 import DQN; "
        "import warnings; warnings.simplefilter('error', UserWarning); "
        "buffer = DQN.load('model').replay_buffer; print(type(buffer).__name__, buffer.n_steps)"
    )
    assert "NStepReplayBuffer 3" in run_python("-c", script)


@pytest.mark.parametrize(
    ("create_env", "size", "is_stack"),
    [
        (lambda: VecFrameStack(DummyVecEnv([lambda: FrameEnv((84, 84, 1))]), 4), "108.0 MiB", True),
        (lambda: gym.wrappers.FrameStackObservation(FrameEnv((84 * 84,)), 4), "108.0 MiB", True),
        (lambda: FrameEnv((4, 84, 84)), "108.0 MiB", True),
        (lambda: FrameEnv((84, 84, 3)), "81.0 MiB", False),
    ],
)
def test_buffer_that_exceeds_memory_warns_once(monkeypatch, create_env, size, is_stack):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=50 * 2**20))
    with pytest.warns(UserWarning, match=f"ReplayBuffer with buffer_size=2,006 needs {size}") as caught:
        create_model(create_env(), buffer_size=2006)
    [warning] = caught
    assert (
        "FrameStackReplayBuffer, which stores each frame once and needs about 13.5" in str(warning.message)
    ) == is_stack
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        create_model(create_env(), buffer_size=2006, replay_buffer_class=FrameStackReplayBuffer)


@pytest.mark.parametrize("buffer_class", [ReplayBuffer, FrameStackReplayBuffer])
@pytest.mark.parametrize("buffer_size", [10**15, 10**19])
def test_allocation_failure_names_buffer_size(buffer_class, buffer_size):
    with pytest.raises(MemoryError, match=f"{buffer_class.__name__} with buffer_size={buffer_size:,} cannot be"):
        create_model(replay_buffer_class=buffer_class, buffer_size=buffer_size)


@pytest.mark.parametrize(
    ("settings", "expected_gamma"),
    [
        ({"n_steps": 3}, 0.7),
        ({"n_steps": 3, "replay_buffer_kwargs": {"gamma": 0.5}}, 0.5),
        ({"replay_buffer_kwargs": {"n_steps": 3}}, 0.99),
    ],
)
def test_load_keeps_a_buffer_gamma_that_is_not_the_models(settings, expected_gamma):
    create_model(replay_buffer_class=FrameStackReplayBuffer, gamma=0.8, **settings).save("model")
    assert SafeDQN.load("model", gamma=0.7).replay_buffer.gamma == expected_gamma
