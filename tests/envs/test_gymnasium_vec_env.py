"""GymnasiumVecEnv against SB3's DummyVecEnv on the same sub-environments."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as vector_wrappers
from hypothesis import example, given
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from sb3_safe.core.trees import copy_row
from sb3_safe.envs.gymnasium_infos import split_infos
from sb3_safe.envs.gymnasium_vec_env import GymnasiumVecEnv

SPACES = {
    "box": spaces.Box(-1, 1, (3,)),
    "discrete": spaces.Discrete(50),
    "dict": spaces.Dict({"image": spaces.Box(0, 255, (2, 2, 1), np.uint8), "state": spaces.Box(-1, 1, (2,))}),
}


class RandomEnv(gym.Env):
    """Every output depends on the seed and on all earlier actions."""

    action_space = spaces.Discrete(3)

    def __init__(self, space_name="box", end_probability=0.2):
        self.observation_space, self.end_probability = SPACES[space_name], end_probability
        self.step_count = 0

    def sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {"level": self.np_random.integers(9) if options is None else options["level"]}

    def step(self, action):
        self.step_count += 1
        reward = float(self.np_random.normal(size=int(action) + 1)[-1])
        terminated, truncated = (self.np_random.random(2) < self.end_probability).tolist()
        info = {"step_count": self.step_count, "nested": {"vector": self.np_random.random(2)}} if action else {}
        return self.sample_observation(), reward, terminated, truncated, info

    def action_masks(self):
        return np.array([False, True, False])

    def add_to_step_count(self, increment):
        self.step_count += increment
        return self.step_count


class UnknownWrapper(VectorWrapper):
    """A user's wrapper, which the adapter cannot assume to support reset_mask."""

    def reset(self, *, seed=None, options=None):
        assert "reset_mask" not in (options or {})
        return super().reset(seed=seed, options=options)


def remove_time(info):
    return {**info, "episode": {**info["episode"], "t": 0}} if "episode" in info else dict(info)


def assert_same_transitions(adapter, create_env, seed, step_count=20):
    """Step each env's reference alone, skipping the adapter's autoreset steps. Return how many those were."""
    references = [DummyVecEnv([lambda: Monitor(create_env())]) for _ in range(adapter.num_envs)]
    adapter.seed(seed)
    observations, expected_observations = adapter.reset(), []
    for index, reference in enumerate(references):
        reference.seed(seed + index)
        expected_observations.append(copy_row(reference.reset(), 0))
        np.testing.assert_equal(copy_row(observations, index), expected_observations[index])
    generator, autoreset_step_count, is_pending = np.random.default_rng(seed), 0, [False] * adapter.num_envs
    for _ in range(step_count):
        actions = generator.integers(3, size=adapter.num_envs)
        observations, rewards, dones, infos = adapter.step(actions)
        assert (rewards.dtype, dones.dtype) == (np.float32, bool)
        for index, reference in enumerate(references):
            assert infos[index].get("autoreset_step", False) == is_pending[index]
            if is_pending[index]:
                autoreset_step_count += 1
                assert dones[index] and rewards[index] == 0 and "episode" not in infos[index]
            else:
                batch, [reward], [done], [info] = reference.step(actions[index : index + 1])
                expected_observations[index] = copy_row(batch, 0)
                assert (rewards[index], dones[index]) == (reward, done)
                np.testing.assert_equal(remove_time(infos[index]), remove_time(info))
            is_pending[index] = index in adapter._pending_autoresets
            if not is_pending[index]:
                np.testing.assert_equal(copy_row(observations, index), expected_observations[index])
                assert adapter.reset_infos[index]["level"] == reference.reset_infos[0]["level"]
    return autoreset_step_count


@given(
    mode=st.sampled_from(AutoresetMode),
    space_name=st.sampled_from(list(SPACES)),
    env_count=st.integers(1, 4),
    end_probability=st.sampled_from([0.05, 0.3, 1.0]),
    has_monitor=st.booleans(),
    returns_copies=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_transitions_equal_those_of_dummy_vec_env(
    mode, space_name, env_count, end_probability, has_monitor, returns_copies, seed
):
    create_env = partial(RandomEnv, space_name, end_probability)
    env_functions = [(lambda: Monitor(create_env())) if has_monitor else create_env] * env_count
    adapter = GymnasiumVecEnv(SyncVectorEnv(env_functions, copy=returns_copies, autoreset_mode=mode))
    assert assert_same_transitions(adapter, create_env, seed) == 0


@example(space_name="box", env_count=3, end_probability=0.3, seed=0)
@given(
    space_name=st.sampled_from(list(SPACES)),
    env_count=st.integers(1, 4),
    end_probability=st.sampled_from([0.3, 1.0]),
    seed=st.integers(0, 2**32),
)
def test_transitions_without_reset_mask_differ_only_by_autoreset_steps(space_name, env_count, end_probability, seed):
    create_env = partial(RandomEnv, space_name, end_probability)
    adapter = GymnasiumVecEnv(UnknownWrapper(SyncVectorEnv([create_env] * env_count)))
    all_end_together = env_count == 1 or end_probability == 1
    assert (assert_same_transitions(adapter, create_env, seed) == 0) == all_end_together


@pytest.mark.posix
@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_async_transitions_equal_those_of_dummy_vec_env_after_any_reset(mode, shared_memory):
    vector_env = AsyncVectorEnv([RandomEnv] * 2, shared_memory=shared_memory, context="fork", autoreset_mode=mode)
    adapter = GymnasiumVecEnv(vector_env)
    for seed in range(6):
        assert_same_transitions(adapter, RandomEnv, seed, step_count=7)
    adapter.close()
    assert vector_env.closed


def test_list_infos_are_accepted():
    adapter = GymnasiumVecEnv(vector_wrappers.DictInfoToList(SyncVectorEnv([RandomEnv] * 3)))
    assert assert_same_transitions(adapter, RandomEnv, seed=0) == 0


def test_autoreset_mode_ignores_metadata_that_another_env_has_overwritten():
    vector_env = SyncVectorEnv([RandomEnv] * 3)
    vector_env.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    assert_same_transitions(GymnasiumVecEnv(vector_env), RandomEnv, seed=0)


def test_same_step_truncation_without_final_obs_raises():
    class DropFinalObservation(VectorWrapper):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    vector_env = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=1)
    adapter = GymnasiumVecEnv(DropFinalObservation(vector_env))
    adapter.reset()
    with pytest.raises(ValueError, match="final_obs"):
        adapter.step(np.zeros(2, int))


@pytest.mark.parametrize(
    "wrapper",
    [
        vector_wrappers.NormalizeReward,
        vector_wrappers.NormalizeObservation,
        vector_wrappers.RecordEpisodeStatistics,
        partial(vector_wrappers.ClipReward, max_reward=0.5),
    ],
)
@pytest.mark.parametrize("vectorization_mode", ["sync", "vector_entry_point"])
def test_episode_return_is_the_raw_return_under_vector_wrappers(wrapper, vectorization_mode):
    adapter = GymnasiumVecEnv(wrapper(gym.make_vec("CartPole-v1", 3, vectorization_mode)))
    adapter.seed(0)
    adapter.reset()
    infos = [info for _ in range(50) for info in adapter.step(np.zeros(3, int))[3]]
    episodes = [info["episode"] for info in infos if "episode" in info]
    assert len(episodes) >= 12 and all(8 <= episode["r"] == episode["l"] <= 11 for episode in episodes)


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("wrapper", [lambda env: env, VecMonitor])
def test_evaluate_policy_does_not_count_autoreset_steps(wrapper):
    env = wrapper(GymnasiumVecEnv(gym.make_vec("CartPole-v1", 3, "vector_entry_point")))
    returns, lengths = evaluate_policy(PPO("MlpPolicy", env, seed=0), env, 12, False, return_episode_rewards=True)
    assert returns == lengths and min(returns) >= 8


@pytest.mark.posix
@pytest.mark.parametrize("vector_env_class", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
def test_attributes_and_methods_of_selected_sub_envs(vector_env_class):
    adapter = GymnasiumVecEnv(vector_env_class([lambda: gym.wrappers.TimeLimit(RandomEnv(), 9)] * 3))
    adapter.reset()
    adapter.set_attr("step_count", 5, indices=[2])
    assert adapter.env_method("add_to_step_count", increment=1, indices=[2, 0]) == [6, 1]
    assert adapter.get_attr("step_count") == [1, 0, 6]
    assert adapter.has_attr("action_masks") and not adapter.has_attr("missing")
    with pytest.raises(AttributeError, match="missing"):
        adapter.get_attr("missing")
    assert adapter.env_is_wrapped(gym.wrappers.TimeLimit, [1]) == [True]
    assert adapter.env_is_wrapped(gym.wrappers.ClipAction) == [False] * 3
    [(observation, info)] = adapter.env_method("reset", indices=[2])
    assert observation.shape == (3,) and "level" in info and adapter.get_attr("step_count") == [1, 0, 0]
    adapter.close()


def test_attributes_of_a_native_env_are_shared():
    adapter = GymnasiumVecEnv(gym.make_vec("CartPole-v1", 2, "vector_entry_point"))
    adapter.set_attr("gravity", 1.0)
    assert adapter.get_attr("gravity") == [1.0, 1.0] and adapter.vector_env.gravity == 1.0
    with pytest.raises(NotImplementedError, match="indices"):
        adapter.set_attr("gravity", 2.0, indices=0)
    with pytest.raises(NotImplementedError, match="indices"):
        adapter.env_method("reset", indices=0)


def test_request_full_reset_truncates_every_episode():
    adapter = GymnasiumVecEnv(gym.make_vec("CartPole-v1", 2, "vector_entry_point"))
    adapter.reset()
    adapter.request_full_reset()
    observations, rewards, dones, infos = adapter.step(np.ones(2, int))
    assert dones.all() and (rewards == 1).all() and np.abs(observations).max() <= 0.05
    assert all(info["TimeLimit.truncated"] and info["terminal_observation"][1] > 0.1 for info in infos)
    assert not adapter.step(np.ones(2, int))[2].any()


def test_action_mask_allows_every_action_before_an_autoreset_step():
    env_functions = [partial(RandomEnv, end_probability=probability) for probability in (1, 0)]
    adapter = GymnasiumVecEnv(UnknownWrapper(SyncVectorEnv(env_functions)))
    adapter.reset()
    adapter.step(np.ones(2, int))
    np.testing.assert_array_equal(adapter.env_method("action_masks"), [[True] * 3, [False, True, False]])


def test_options_apply_to_the_next_reset_only():
    adapter = GymnasiumVecEnv(SyncVectorEnv([RandomEnv] * 2))
    adapter.set_options({"level": 99})
    adapter.reset()
    assert adapter.reset_infos == [{"level": 99}] * 2
    adapter.reset()
    assert {"level": 99} not in adapter.reset_infos
    adapter.set_options([{"level": 1}, {"level": 2}])
    with pytest.raises(ValueError, match="different options"):
        adapter.reset()


def test_constructor_rejects_a_single_env():
    with pytest.raises(TypeError, match="RandomEnv"):
        GymnasiumVecEnv(RandomEnv())


def test_split_infos_handles_masks_constants_and_private_keys():
    batched_info = {0: np.array([1, 2]), "_0": np.array([False, True]), "name": "ab", "_private": np.array([3, 4])}
    expected = [{"name": "ab", "_private": 3}, {0: 2, "name": "ab", "_private": 4}]
    assert data_equivalence(split_infos(batched_info, 2), expected, exact=True)
