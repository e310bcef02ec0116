import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe import FaultWarning, NumericalError
from tests.diagnostics.helpers import DICT_ALGORITHMS
from tests.helpers import (
    GOALS,
    INF,
    NAN,
    OFF_POLICY,
    CallAt,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    get_messages,
    get_sb3_class,
    is_finite,
)


def build_her_model(name, compute_reward, wrap=lambda env: env, **settings):
    env = create_tracer_envs(name, observation_space=GOALS, length=5)
    env.envs[0].unwrapped.compute_reward = compute_reward
    return build_tiny_model(name, wrap(env), replay_buffer_class=HerReplayBuffer, learning_starts=10, **settings)


def compute_invalid_reward_at_goal(value):
    return lambda achieved, desired, _: np.where((achieved == desired).all(axis=-1), value, -1.0)


@pytest.mark.parametrize("name", [name for name in OFF_POLICY if name in DICT_ALGORITHMS])
def test_invalid_relabelled_reward_is_attributed_to_compute_reward_and_skips_no_update(name):
    model = build_her_model(name, compute_invalid_reward_at_goal(INF))
    with pytest.warns(FaultWarning) as caught:
        model.learn(20)
    (text,) = get_messages(caught)
    assert "compute_reward is inf" in text and "learning_rate" not in text
    assert set(model.health.counts) == {"reward"} and is_finite(model)


def test_sample_with_an_invalid_relabelled_reward_keeps_its_original_goal_and_reward():
    batches = []
    model = build_her_model("DQN", compute_invalid_reward_at_goal(NAN))
    with pytest.warns(FaultWarning):
        model.learn(20, CallAt(10, lambda model: batches.append(model.replay_buffer.sample(200))))
    rewards, next_observations = batches[0].rewards.flatten(), batches[0].next_observations
    assert (rewards == -1).sum() > 20 and ((rewards == -1) | (rewards > 0.8)).all() and (rewards > 0.8).sum() > 60
    assert not (next_observations["achieved_goal"] == next_observations["desired_goal"]).all(dim=1).any()


def test_invalid_relabelled_reward_is_detected_under_vec_normalize():
    with pytest.raises(NumericalError, match="compute_reward is -inf"):
        build_her_model("DQN", compute_invalid_reward_at_goal(-INF), VecNormalize, on_fault="raise").learn(20)


def test_persistent_invalid_compute_reward_aborts_training():
    model = build_her_model("DQN", lambda achieved, *_: np.full(len(achieved), NAN), gradient_steps=50)
    with pytest.warns(FaultWarning), pytest.raises(NumericalError, match="compute_reward"):
        model.learn(20)
    assert is_finite(model)


@pytest.mark.parametrize(
    ("compute_reward", "message"),
    [
        (lambda a, b, _: -np.linalg.norm(a - b), "returned one float64"),
        (lambda a, b, _: float(np.allclose(a, b)), "returned one float "),
        (lambda a, b, _: [0.0] * len(a), "returned one list"),
        (lambda a, b, _: a - b, r"returned shape \(12, 4\)"),
        (lambda a, b, _: 0.0 if a[0] == b[0] else -1.0, "raised ValueError"),
        (lambda a, b, info: info["cost"], "raised TypeError"),
    ],
)
def test_unbatched_compute_reward_is_reported(compute_reward, message):
    with pytest.raises(ValueError, match=f"compute_reward {message}.*axis=-1"):
        build_her_model("SAC", compute_reward).learn(20)


def test_valid_compute_reward_runs_as_in_sb3():
    actual, expected = [], []
    safe_model = build_her_model("SAC", lambda a, b, _: actual.append(1) or (a - b)[:, :1], fast=False).learn(20)
    sb3_model = build_her_model(
        "SAC", lambda a, b, _: expected.append(1) or (a - b)[:, :1], cls=get_sb3_class("SAC")
    ).learn(20)
    assert len(actual) == len(expected) == 5 and flatten_weights(safe_model).equal(flatten_weights(sb3_model))
