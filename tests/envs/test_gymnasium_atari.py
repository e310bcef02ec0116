"""The episode statistics of ALE's AtariVectorEnv are those of whole games with unclipped rewards."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import AtariWrapper

from sb3_safe.envs.gymnasium_vec_env import GymnasiumVecEnv

ale_py = pytest.importorskip("ale_py", "0.12.1")
gym.register_envs(ale_py)
# It has three lives, and no reward below 5.
GAME = "ALE/SpaceInvaders-v5"
FIRE_ACTIONS = np.array([1, 4])


def play_first_games(adapter):
    """Return each env's first ``info["episode"]``, and the rewards and number of ``done`` steps that led to it."""
    adapter.seed(0)
    adapter.reset()
    episodes, rewards, done_counts = {}, [[], []], [0, 0]
    while len(episodes) < 2:
        _, step_rewards, dones, infos = adapter.step(FIRE_ACTIONS)
        for index in {0, 1} - episodes.keys():
            assert "final_obs" not in infos[index] and ("terminal_observation" in infos[index]) == dones[index]
            rewards[index].append(step_rewards[index])
            done_counts[index] += dones[index]
            if "episode" in infos[index]:
                episodes[index] = infos[index]["episode"]
    return [episodes[0], episodes[1]], rewards, done_counts


@pytest.fixture(scope="module")
def unclipped_rewards():
    """The rewards of each env's first game, from ALE alone."""
    vector_env = gym.make_vec(GAME, 2, reward_clipping=False, num_threads=1)
    vector_env.reset(seed=0)
    rewards, is_over = [[], []], np.zeros(2, bool)
    while not is_over.all():
        _, step_rewards, terminations, _, _ = vector_env.step(FIRE_ACTIONS)
        for index in np.flatnonzero(~is_over):
            rewards[index].append(step_rewards[index])
        is_over |= terminations
    return rewards


@pytest.mark.parametrize(
    ("arguments", "expected_done_count"),
    [({}, 1), ({"episodic_life": True}, 3), ({"life_loss_info": True, "autoreset_mode": "SameStep"}, 3)],
)
def test_episode_return_is_the_game_score(unclipped_rewards, arguments, expected_done_count):
    vector_env = gym.make_vec(GAME, 2, num_threads=1, **arguments)
    GymnasiumVecEnv(vector_env)
    episodes, rewards, done_counts = play_first_games(GymnasiumVecEnv(vector_env))
    assert done_counts == [expected_done_count] * 2
    for episode, actual, expected in zip(episodes, rewards, unclipped_rewards, strict=True):
        assert (episode["r"], episode["l"]) == (sum(expected), len(expected)) and episode["r"] > sum(actual)
        np.testing.assert_array_equal(actual, np.clip(expected, -1, 1))


def test_life_loss_at_the_frame_limit_is_followed_by_an_autoreset_step():
    """Without no-ops, Breakout's first life ends in the 97th frame, after the one that presses FIRE."""
    arguments = {"life_loss_info": True, "noop_max": 0, "repeat_action_probability": 0.0}
    adapter = GymnasiumVecEnv(gym.make_vec("ALE/Breakout-v5", 1, max_num_frames_per_episode=96, **arguments))
    adapter.seed(0)
    adapter.reset()
    infos = [adapter.step(np.zeros(1, int))[3][0] for _ in range(25)]
    assert infos[23]["lives"] == 4 and not infos[23]["TimeLimit.truncated"] and infos[24]["autoreset_step"]


def test_env_with_unknown_arguments_warns_about_its_scores():
    vector_env = ale_py.vector_env.AtariVectorEnv("space_invaders", 2, episodic_life=True, num_threads=1)
    with pytest.warns(UserWarning) as caught:
        play_first_games(GymnasiumVecEnv(vector_env))
    assert ["one life" in str(warning.message) for warning in caught] == [True, False]
    assert "reward_clipping" in str(caught[1].message)


def test_atari_wrapper_without_monitor_warns():
    with pytest.warns(UserWarning, match="no Monitor"):
        GymnasiumVecEnv(gym.make_vec("PongNoFrameskip-v4", 1, "sync", wrappers=[AtariWrapper]))


def test_any_sb3_seed_is_accepted():
    adapter = GymnasiumVecEnv(gym.make_vec("ALE/Pong-v5", 1))
    adapter.seed(np.uint32(2**32 - 2))
    assert adapter.reset().shape == (1, 4, 84, 84)


def test_asynchronous_batches_are_rejected():
    with pytest.raises(ValueError, match="batch_size=1"):
        GymnasiumVecEnv(gym.make_vec("ALE/Pong-v5", 2, batch_size=1))
