"""Envs and assertions for the tests of the diagnostics."""

import copy
import re
import warnings
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.helpers import ALL, BOX, DISCRETE, INF, OFF_POLICY, build_tiny_model

SCALAR_SPACE = spaces.Box(-INF, INF, (1,))
# CrossQ does not support Dict observations, and normalizes its inputs by itself.
DICT_ALGORITHMS = [name for name in ALL if name != "CrossQ"]


class ScriptedEnv(gym.Env):
    """Observes ``observe(step of the episode, generator)``, under each key of a Dict space.

    Its reward is ``reward(step of the run)``. Its mask excludes one action.
    """

    def __init__(
        self,
        name,
        observe=lambda step, _: [step / 10],
        space=SCALAR_SPACE,
        action_space=None,
        length=10,
        reward=lambda step: step % 3,
    ):
        if action_space is None:
            action_space = DISCRETE if name in ("DQN", "QRDQN", "MaskablePPO") else BOX
        self.observation_space, self.action_space = copy.deepcopy((space, action_space))
        self.observe, self.length, self.reward = observe, length, reward
        self.total_step_count = 0

    def get_observation(self):
        value = np.array(self.observe(self.step_count, self.np_random))
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return dict.fromkeys(self.observation_space, value) if is_dict else value

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.step_count, self.total_step_count = self.step_count + 1, self.total_step_count + 1
        return self.get_observation(), self.reward(self.total_step_count), False, self.step_count == self.length, {}

    def action_masks(self):
        return np.tile(np.arange(3) != self.step_count % 3, self.action_space.shape or 1)


def create_envs(*args, vec_env_class=DummyVecEnv, env_count=2, wrapper=lambda env: env, **kwargs):
    """Return a VecEnv of monitored ScriptedEnvs."""
    return vec_env_class([lambda: Monitor(wrapper(ScriptedEnv(*args, **kwargs)))] * env_count)


@contextmanager
def record_warnings():
    """Yield a list that holds the messages of the block's UserWarnings after it exits."""
    messages = []
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", UserWarning)
        yield messages
    messages += [str(record.message) for record in records if record.category is UserWarning]


def record_learn(model, *args, **kwargs):
    """Return the messages of one call of ``learn``."""
    with record_warnings() as messages:
        model.learn(*args, **kwargs)
    return messages


def record_initial_steps(name, env, timestep_count=32, **settings):
    """Return the messages of a short run, in which an off-policy model only collects data."""
    defaults = {"gradient_steps": 0} if name in OFF_POLICY else {}
    return record_learn(build_tiny_model(name, env, **defaults | settings), timestep_count)


def assert_one_message(messages, pattern):
    assert len(messages) == 1 and re.search(pattern, messages[0]), messages
