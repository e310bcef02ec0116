"""Failures in a worker that has several envs."""

import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor, load_results

from sb3_safe import FaultWarning, NumericalError, SafeSubprocVecEnv
from sb3_safe.core.physics import FAULT_REPORT
from tests.envs.test_subproc import FAILURES, FailingWrapper
from tests.helpers import NAN, Tracer, build_tiny_model

ACTIONS = np.zeros((4, 2))
RAISE, EXIT = FAILURES["raises"][0], FAILURES["exits"][0]
ignore_fault_warnings = pytest.mark.filterwarnings("ignore::sb3_safe.FaultWarning")


def make_four_envs(second_env_fn, **kwargs):
    """Envs 0 and 1 share a worker, and so do 2 and 3."""
    env = SafeSubprocVecEnv([lambda: Monitor(Tracer()), second_env_fn, Tracer, Tracer], "fork", n_workers=2, **kwargs)
    env.reset()
    return env


def step_and_get_faults(env):
    return {index: info[FAULT_REPORT][1] for index, info in enumerate(env.step(ACTIONS)[3]) if FAULT_REPORT in info}


@pytest.mark.parametrize(("method", "call_number", "step_count"), [("step", 15, 17), ("reset", 3, 20)])
def test_env_error_drops_only_that_envs_step(method, call_number, step_count):
    env = make_four_envs(lambda: FailingWrapper(RAISE, call_number, method=method))
    env.set_attr("level", 3)
    pids = [process.pid for process in env.processes]
    with pytest.warns(FaultWarning, match="worker from env 1 raised ZeroDivisionError"):
        model = build_tiny_model("PPO", env, n_steps=32).learn(128)
    assert model.health.counts == {"worker": 1} and [process.pid for process in env.processes] == pids
    assert env.get_attr("steps") == [32, step_count, 32, 32] and env.get_attr("level") == [3] * 4
    env.close()
    assert len(load_results(".")) == 2


@ignore_fault_warnings
@pytest.mark.parametrize("failure", ["exits", "is killed", "hangs"])
def test_worker_failure_drops_only_its_envs_steps_and_names_the_running_env(failure):
    env = make_four_envs(lambda: FailingWrapper(FAILURES[failure][0], call_number=2), step_timeout=1)
    before = env.step(ACTIONS)[0]
    observations, rewards, dones, infos = env.step(ACTIONS)
    assert dones.tolist() == [True, True, False, False] and rewards.tolist() == [0, 0, 1, 1]
    for index in (0, 1):
        assert infos[index][FAULT_REPORT][1].endswith("(in env 1)") and observations[index, 1] == 0
        assert np.array_equal(infos[index]["terminal_observation"], before[index])
    assert not step_and_get_faults(env) and env.get_attr("steps") == [1, 1, 3, 3]
    env.close()


def test_step_timeout_applies_to_each_env_separately():
    env = SafeSubprocVecEnv(
        [lambda: FailingWrapper(partial(time.sleep, 0.4), 1, failure_count=9)] * 4,
        "fork",
        n_workers=1,
        step_timeout=1.2,
    )
    env.reset()
    assert not step_and_get_faults(env)
    env.close()


@ignore_fault_warnings
def test_query_during_a_step_restarts_a_killed_worker():
    env = make_four_envs(Tracer)
    env.step_async(ACTIONS)
    assert env.get_attr("steps") == [1] * 4
    env.processes[1].kill()
    assert env.get_attr("steps") == [1, 1, 0, 0]
    assert env.step_wait()[2].tolist() == [False, False, True, True] and not step_and_get_faults(env)
    env.close()


def test_warning_names_the_env_method_calls_that_a_restart_loses():
    env = make_four_envs(lambda: FailingWrapper(RAISE, call_number=1))
    env.env_method("maybe_fail", "nothing", indices=1)
    env.env_method("observe", env.observation_space, 0, indices=3)
    env.env_method("action_masks")
    with pytest.warns(FaultWarning, match=r"(?s)env 1 raised.*calls of env_method.*: maybe_fail\.\n"):
        env.step(ACTIONS)
    env.processes[1].kill()
    with pytest.warns(FaultWarning, match=r"calls of env_method.*: observe\.$"):
        env.step(ACTIONS)
    env.processes[1].kill()
    assert "env_method" not in step_and_get_faults(env)[3]
    env.close()


@ignore_fault_warnings
def test_last_restart_attempt_uses_a_new_process():
    def make_env_once_per_process():
        Path(f"built{os.getpid()}").touch(exist_ok=False)
        return FailingWrapper(RAISE, call_number=1)

    env = make_four_envs(make_env_once_per_process)
    descriptions = step_and_get_faults(env)
    assert (
        descriptions.keys() == {0, 1}
        and "env 1 failed repeatedly" in descriptions[0]
        and "ZeroDivisionError" in descriptions[1]
    )
    assert not step_and_get_faults(env)
    env.close()


@ignore_fault_warnings
def test_hung_close_of_a_failed_env_restarts_the_worker():
    def make_env():
        env = FailingWrapper(RAISE, call_number=1)
        if not list(Path().glob("failed*")):
            env.close = partial(time.sleep, 60)
        return env

    env = make_four_envs(make_env, close_timeout=1)
    assert step_and_get_faults(env)[0] == "hung for more than close_timeout=1 s (in env 1)" and not step_and_get_faults(
        env
    )
    env.close()


def test_monitor_file_survives_when_all_restarts_fail():
    def make_env():
        env = FailingWrapper(RAISE, call_number=15)
        assert not list(Path().glob("failed*")), "No licence."
        return env

    env = make_four_envs(make_env)
    with pytest.raises(NumericalError, match=r"env 1 failed again.*No licence"):
        for _ in range(15):
            env.step(ACTIONS)
    env.close()
    assert len(load_results(".")) == 1


@ignore_fault_warnings
@pytest.mark.parametrize("index", [0, 1])
def test_unpicklable_info_drops_only_that_envs_step(index):
    def make_env(is_unpicklable):
        return Tracer(faults={2: {"info": {"lock": threading.Lock()}}} if is_unpicklable else {})

    env = SafeSubprocVecEnv([partial(make_env, each == index) for each in range(4)], "fork", n_workers=2)
    env.reset()
    assert not step_and_get_faults(env)
    [(failed, description)] = step_and_get_faults(env).items()
    assert failed == index and "cannot pickle" in description
    env.close()


def test_replies_match_their_commands_after_ctrl_c():
    def interrupt_parent():
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(0.2)

    env = make_four_envs(lambda: FailingWrapper(interrupt_parent, call_number=1))
    with pytest.raises(KeyboardInterrupt):
        env.step(ACTIONS)
        time.sleep(10)
    assert np.allclose(env.step(ACTIONS)[0][:2, 1], 0.02) and env.get_attr("steps", [0, 1]) == [2, 2]
    env.close()


def test_close_reaches_every_env_and_later_calls_raise():
    def make_env(name):
        env = Monitor(Tracer())
        env.close = lambda: Path(name).touch()
        return env

    env = SafeSubprocVecEnv([partial(make_env, name) for name in "abc"], "fork", n_workers=2)
    env.close()
    assert all(Path(name).exists() for name in "abc")
    for call_method in (env.reset, partial(env.get_attr, "steps"), partial(env.step, ACTIONS[:3])):
        with pytest.raises(ValueError, match="closed"):
            call_method()


def test_invalid_input_is_rejected():
    for n_workers in (0, -1, 1.5, True, "2"):
        with pytest.raises(ValueError, match="n_workers must be a positive integer"):
            SafeSubprocVecEnv([Tracer], n_workers=n_workers)
    for name in ("step_timeout", "close_timeout"):
        for seconds in (0, -1, NAN, True, "60", [1]):
            with pytest.raises(ValueError, match=f"{name} must be a number > 0"):
                SafeSubprocVecEnv([Tracer], **{name: seconds})
    for env_fns in ([], Tracer, [Tracer, Tracer()]):
        with pytest.raises(ValueError, match=r"env_fns(\[1\])? must be"):
            SafeSubprocVecEnv(env_fns)
    shared = Tracer()
    with pytest.raises(RuntimeError, match=r"Env 1 could not be built.*a new env on every call"):
        SafeSubprocVecEnv([lambda: shared] * 2, "fork", n_workers=1)
    env = SafeSubprocVecEnv([Tracer] * 2, "fork", n_workers=8)
    with pytest.raises(ValueError, match="4 actions for 2 envs"):
        env.step(ACTIONS)
    assert len(env.processes) == 2
    env.close()
