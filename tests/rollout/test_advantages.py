import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_safe.speedups.buffers import compute_returns_and_advantage


@pytest.mark.parametrize("env_count", [1, 3])
@pytest.mark.parametrize("gamma", [0.97, 1, np.float64(0.9)])
def test_advantages_and_returns_equal_sb3s_bit_for_bit(env_count, gamma):
    random = np.random.default_rng(0)
    expected = RolloutBuffer(50, spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)), "cpu", 0.95, gamma, env_count)
    expected.rewards[:], expected.values[:] = random.normal(size=(2, 50, env_count))
    expected.episode_starts[:] = random.random((50, env_count)) < 0.1
    actual = copy.deepcopy(expected)
    last_values, dones = th.tensor(random.normal(size=(env_count, 1))).float(), random.random(env_count) < 0.5
    expected.compute_returns_and_advantage(last_values, dones)
    compute_returns_and_advantage(actual, last_values, dones)
    np.testing.assert_equal((actual.advantages, actual.returns), (expected.advantages, expected.returns))
