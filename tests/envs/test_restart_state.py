"""The terminal steps and the env state that survive a restart."""

import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from sb3_safe import AutoResumeCallback, FaultWarning, SafeSubprocVecEnv
from sb3_safe.core.env_restart import STATE_DICT_HOOK, set_restart_hook
from sb3_safe.core.physics import FAULT_REPORT
from tests.envs.test_subproc import FAILURES
from tests.helpers import CallAt, Tracer, build_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::sb3_safe.FaultWarning")
ACTIONS = np.zeros((2, 2))


def make_env_with_terminal_penalty(info, terminated=True):
    return Monitor(Tracer(length=2, faults={2: {"reward": -100.0, "terminated": terminated, "info": info}}))


class FailingReset(gym.Wrapper):
    """Calls ``fail`` in each reset that follows a step."""

    def __init__(self, env, fail):
        super().__init__(env)
        self.fail = fail

    def reset(self, **kwargs):
        if self.unwrapped.steps:
            self.fail()
        return self.env.reset(**kwargs)


@pytest.mark.parametrize(
    ("failure", "terminated"), [("raises", True), ("raises", False), ("is killed", False), ("hangs", True)]
)
def test_terminal_step_survives_a_failure_in_the_automatic_reset(failure, terminated):
    make_env = partial(make_env_with_terminal_penalty, {"trace": np.arange(3)}, terminated)
    env_fns = [make_env, lambda: FailingReset(make_env(), FAILURES[failure][0])]
    env, reference = SafeSubprocVecEnv(env_fns, "fork", n_workers=1, step_timeout=2), DummyVecEnv([make_env] * 2)
    for each in (env, reference):
        each.seed(0)
        each.reset()
        each.step(ACTIONS)
    (observations, rewards, dones, infos), expected_infos = env.step(ACTIONS), reference.step(ACTIONS)[3]
    assert rewards.tolist() == [-100, -100] and dones.all() and observations[1, 1] == 0
    assert [FAULT_REPORT in info for info in infos] == [failure != "raises", True]
    for info, expected in zip(infos, expected_infos, strict=True):
        assert info.keys() - {FAULT_REPORT} == expected.keys() and info["episode"]["r"] == -99
        for key in ("trace", "terminal_observation", "TimeLimit.truncated"):
            assert np.array_equal(info[key], expected[key])
    # The stored terminal step is not returned again for a later failure.
    env.processes[0].kill()
    _, rewards, _, infos = env.step(ACTIONS)
    assert rewards.tolist() == [0, 0] and [info["stop_reason"] for info in infos] == ["fault"] * 2
    env.close()


def test_terminal_reward_survives_with_an_info_that_exceeds_its_shared_memory():
    make_env = partial(make_env_with_terminal_penalty, {"video": np.zeros(10**5), "is_success": True})
    env = SafeSubprocVecEnv([lambda: FailingReset(make_env(), FAILURES["exits"][0]), make_env], "fork")
    env.reset()
    env.step(ACTIONS)
    _, rewards, _, infos = env.step(ACTIONS)
    assert rewards.tolist() == [-100, -100] and infos[0]["is_success"] and not infos[0]["TimeLimit.truncated"]
    assert "terminal_observation" in infos[0] and len(infos[1]["video"]) == 10**5
    env.close()


def test_terminal_penalty_is_trained_on_although_the_reset_fails():
    make_env = partial(make_env_with_terminal_penalty, {})
    env = SafeSubprocVecEnv([lambda: FailingReset(make_env(), FAILURES["raises"][0]), make_env], "fork", n_workers=1)
    with pytest.warns(FaultWarning, match="worker from env 0 raised ZeroDivisionError"):
        model = build_tiny_model("SAC", env, learning_starts=4).learn(8)
    env.close()
    assert model.health.counts == {"worker": 2} and sum(info["r"] < -90 for info in model.ep_info_buffer) == 3
    assert model.replay_buffer.rewards[[1, 3], 0].tolist() == [-100, -100]


class Curriculum(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.level = self.level_at_reset = 0

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]

    def reset(self, **kwargs):
        self.level_at_reset = self.level
        return self.env.reset(**kwargs)

    def step(self, action):
        self.level += 1
        return self.env.step(action)


@pytest.fixture
def env():
    env = SafeSubprocVecEnv([lambda: Curriculum(Tracer())] * 2, "fork", n_workers=1)
    env.reset()
    yield env
    env.close()


def restart_and_get_levels(env):
    env.processes[0].kill()
    env.step(ACTIONS)
    return env.get_attr("level_at_reset")


def test_restarted_env_gets_the_newest_state_dict_or_assignment(env):
    env.set_attr("level", 10, indices=1)
    env.step(ACTIONS)
    env.env_method("state_dict")[0]["level"] = "mutated by the caller"
    with pytest.warns(FaultWarning, match="The last state_dict of Curriculum was loaded"):
        assert restart_and_get_levels(env) == [1, 11]
    env.set_attr("level", 20, indices=0)
    env.env_method("load_state_dict", {"level": 30}, indices=1)
    assert restart_and_get_levels(env) == [20, 30]
    env.env_method("set_wrapper_attr", "level", 40, indices=1)
    assert restart_and_get_levels(env) == [20, 40]


def test_restarted_env_gets_the_state_that_auto_resume_saved_or_restored(env):
    build_tiny_model("PPO", env).learn(64, AutoResumeCallback("run", 32))
    with pytest.warns(FaultWarning, match="The last state_dict of Curriculum was loaded"):
        assert restart_and_get_levels(env) == [32, 32]
    resumed_env = SafeSubprocVecEnv([lambda: Curriculum(Tracer())] * 2, "fork", n_workers=1)
    kill_worker = CallAt(1, lambda _: resumed_env.processes[0].kill())
    model = build_tiny_model("PPO", resumed_env).learn(96, [AutoResumeCallback("run", 32), kill_worker])
    # Of the 16 steps, one precedes the kill and one is dropped.
    assert model.health.counts == {"worker": 2} and resumed_env.get_attr("level") == [32 + 14] * 2
    resumed_env.close()


def test_restart_hook_runs_until_it_is_removed(env):
    set_restart_hook(VecMonitor(env), STATE_DICT_HOOK, lambda env, level: setattr(env, "level", level), [5, 6])
    assert env.get_attr("level") == [0, 0] and restart_and_get_levels(env) == [5, 6]
    set_restart_hook(env, STATE_DICT_HOOK, None)
    with pytest.warns(FaultWarning, match="No state_dict of Curriculum had been taken"):
        assert restart_and_get_levels(env) == [0, 0]


@pytest.mark.posix
def test_workers_survive_the_signals_of_schedulers(env):
    env.step(ACTIONS)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
        os.kill(env.processes[0].pid, number)
    assert env.get_attr("level") == [1, 1]
