"""Envs, models, marks and strategies for the tests of the guards."""

from functools import partial

import numpy as np
import pytest
from hypothesis import strategies as st
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from tests.diagnostics.helpers import ScriptedEnv
from tests.helpers import INF, NAN, OFF_POLICY, build_tiny_model

ignore_warnings = pytest.mark.filterwarnings("ignore::sb3_safe.FaultWarning", "ignore::UserWarning")
create_forked_vec_env = partial(SubprocVecEnv, start_method="fork")
FAULTS = st.builds(
    lambda key, value: {key: value}, st.sampled_from(["obs", "reward"]), st.sampled_from([NAN, INF, -INF, 1e30])
)


class SingleActionEnv(ScriptedEnv):
    """One action is legal in each step, and the reward is ``reward(step of the episode)``."""

    def __init__(self, *args, reward=lambda step: 1.0, **kwargs):
        super().__init__(*args, reward=lambda _: reward(self.step_count), **kwargs)
        self.illegal_action_count = self.mask_call_count = 0

    def step(self, action):
        self.illegal_action_count += bool(np.any(action != self.step_count % 3))
        return super().step(action)

    def action_masks(self):
        self.mask_call_count += 1
        return np.tile(np.arange(3) == self.step_count % 3, self.action_space.shape or 1)

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)


def create_scripted_envs(*args, vec_env=DummyVecEnv, **kwargs):
    """Return a VecEnv of two monitored SingleActionEnvs."""
    return vec_env([lambda: Monitor(SingleActionEnv(*args, **kwargs))] * 2)


def build_model_with_few_updates(name, env=None, **settings):
    """Return a tiny model that takes few gradient steps, for a test of what happens outside the update."""
    if name in OFF_POLICY:
        settings.setdefault("train_freq", 8)
    elif name.endswith("PPO"):
        settings.setdefault("n_epochs", 1)
    return build_tiny_model(name, env, **settings)
