from itertools import product

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from tests.guards.helpers import create_scripted_envs
from tests.helpers import (
    GOALS,
    OFF_POLICY,
    ON_POLICY,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    get_sb3_class,
)

COUNTER = spaces.Box(0, 200, (1,), np.int32)
SPACES = {"box": COUNTER, "dict": spaces.Dict(count=COUNTER, raw=spaces.Box(0, 200, (1,), np.uint8))}


def make_counting_env(name, space, get_observation=lambda step, _: [step]):
    keys = ["count"] if space == "dict" else None
    return VecNormalize(create_scripted_envs(name, get_observation, SPACES[space], length=5), norm_obs_keys=keys)


def get_counter_array(observations):
    return observations["count"] if isinstance(observations, dict) else observations


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("name", ON_POLICY)
def test_rollout_buffer_stores_normalized_integer_observations_as_floats(name, space):
    model, policy_inputs, stored = build_tiny_model(name, make_counting_env(name, space)), [], []

    def record_observations(variables, _):
        policy_inputs.append(get_counter_array(variables["self"]._last_obs))
        stored[:] = get_counter_array(model.rollout_buffer.observations)[: model.rollout_buffer.pos].copy()
        return True

    model.learn(32, record_observations)
    assert len(stored) == 15 and np.array_equal(stored, policy_inputs[:15]) and len(np.unique(stored)) > 5
    assert model.rollout_buffer.observation_space == model.observation_space == SPACES[space]
    assert space == "box" or model.rollout_buffer.observations["raw"].dtype == np.uint8


@pytest.mark.parametrize(
    ("name", "space"), [pair for pair in product(OFF_POLICY, SPACES) if pair != ("CrossQ", "dict")]
)
def test_replay_buffer_stores_the_raw_integer_terminal_observation(name, space):
    # VecNormalize clips 200 to clip_obs, in addition to the rounding.
    env = make_counting_env(name, space, lambda step, _: [200 if step == 5 else step])
    buffer = build_tiny_model(name, env, learning_starts=18).learn(20).replay_buffer
    assert get_counter_array(buffer.next_observations)[:10, :, 0].T.tolist() == [[1, 2, 3, 4, 200] * 2] * 2


def test_her_buffer_stores_the_raw_integer_achieved_goal():
    env = create_scripted_envs("DQN", lambda step, _: [step], spaces.Dict(dict.fromkeys(GOALS, COUNTER)), length=5)
    model = build_tiny_model("DQN", VecNormalize(env), replay_buffer_class=HerReplayBuffer, learning_starts=12).learn(
        20
    )
    assert model.replay_buffer.next_observations["achieved_goal"][:10, 0, 0].tolist() == [1, 2, 3, 4, 5] * 2


def test_normalized_image_keeps_its_terminal_frame():
    env = create_scripted_envs(
        "DQN", lambda step, _: np.full((1, 36, 36), 7 * step), spaces.Box(0, 255, (1, 36, 36), np.uint8), length=5
    )
    model = build_tiny_model("DQN", VecNormalize(env), policy="MlpPolicy", buffer_size=20, learning_starts=99).learn(10)
    assert model.replay_buffer.next_observations[:5, 0].mean(axis=(1, 2, 3)).tolist() == [7, 14, 21, 28, 35]


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_normalized_floats_train_as_in_sb3(name):
    actual = build_tiny_model(name, VecNormalize(create_tracer_envs(name)), fast=False).learn(32)
    assert flatten_weights(actual).equal(
        flatten_weights(
            build_tiny_model(name, VecNormalize(create_tracer_envs(name)), cls=get_sb3_class(name)).learn(32)
        )
    )
