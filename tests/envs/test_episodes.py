import gymnasium as gym
import numpy as np
import pytest
import torch as th
from pandas import read_csv
from stable_baselines3.common.logger import configure

from sb3_safe import LengthBudget
from tests.helpers import NAN, CallAt, Tracer, build_tiny_model


def run_episode(env):
    env.reset()
    steps = [env.step(np.zeros(2))]
    while not (steps[-1][2] or steps[-1][3]):
        steps.append(env.step(np.zeros(2)))
    return steps


@pytest.mark.parametrize(
    ("max_length", "length_fn", "steps"), [(3, None, 3), (7, lambda *_: 3, 3), (1.0, lambda *_: 0.1, 10)]
)
def test_episode_is_truncated_when_its_length_reaches_max_length(max_length, length_fn, steps):
    env = LengthBudget(Tracer(), max_length, length_fn)
    for _ in range(2):
        *before, last = run_episode(env)
        assert len(before) + 1 == steps and not any("stop_reason" in step[4] for step in before)
        assert last[1:] == (1.0, False, True, {"stop_reason": "length"})


def test_termination_takes_precedence_over_max_length():
    assert run_episode(LengthBudget(Tracer(faults={3: {"terminated": True}}), 3))[-1][4] == {"stop_reason": "stop"}


def test_length_fn_receives_the_info():
    env = LengthBudget(
        Tracer(faults={2: {"info": {"tokens": 50}}}), 50, lambda obs, action, info: info.get("tokens", 0)
    )
    assert len(run_episode(env)) == 2


def test_invalid_lengths_are_rejected():
    for max_length in (0, NAN, "5", None, True):
        with pytest.raises(ValueError, match="max_length must be a number > 0"):
            LengthBudget(Tracer(), max_length)
    with pytest.raises(ValueError, match="length_fn must be callable"):
        LengthBudget(Tracer(), 5, 0.1)
    with pytest.raises(ValueError, match="length_fn"):
        run_episode(LengthBudget(Tracer(), 5, lambda *_: NAN))


@pytest.mark.parametrize("fast", [False, True])
def test_only_length_truncation_is_bootstrapped(fast):
    faults = {4: {"reward": 1.0}, 8: {"reward": 1.0, "terminated": True}}
    model, rewards = build_tiny_model("PPO", LengthBudget(Tracer(faults=faults), 4), gamma=0.5, fast=fast), []
    th.nn.init.zeros_(model.policy.value_net.weight)
    th.nn.init.constant_(model.policy.value_net.bias, 10)
    model.learn(16, CallAt("rollout_end", lambda model: rewards.extend(model.rollout_buffer.rewards[[3, 7], 0])))
    assert rewards == [6, 1]


@pytest.mark.parametrize("limit", [LengthBudget, gym.wrappers.TimeLimit])
@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_stop_reason_fractions_are_logged(limit, name):
    model = build_tiny_model(name, limit(Tracer(faults={4: {"terminated": True}}), 4))
    model.set_logger(configure(".", ["csv"]))
    model.learn(16)
    row = read_csv("progress.csv").iloc[-1]
    assert (row["rollout/stop_reason_stop"], row["rollout/stop_reason_length"]) == (0.25, 0.75)
