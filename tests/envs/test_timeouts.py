"""``step_timeout`` and ``close_timeout``."""

import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_safe import FaultWarning, NumericalError, SafeSubprocVecEnv
from tests.envs.test_subproc import FAILURES, FailingWrapper
from tests.helpers import Tracer


class SlowEnv(gym.Wrapper):
    """Sleeps in ``step``, in the automatic reset and in ``sleep``."""

    def sleep(self):
        time.sleep(0.8)

    def step(self, action):
        self.sleep()
        return self.env.step(action)

    def reset(self, **kwargs):
        if self.unwrapped.steps:
            self.sleep()
        return self.env.reset(**kwargs)


class WritesOnClose(gym.Wrapper):
    def __init__(self, env, path, before_write=lambda: None):
        super().__init__(env)
        self.path, self.before_write = path, before_write

    def close(self):
        self.before_write()
        with open(self.path, "a") as file:
            file.write("closed\n")


def test_step_timeout_applies_to_each_step_reset_and_call_separately():
    env = SafeSubprocVecEnv([lambda: SlowEnv(Tracer(length=1))], "fork", step_timeout=1.5)
    env.reset()
    env.step_async(np.zeros((1, 2)))
    env.env_method("sleep", indices=[0, 0])
    assert env.step_wait()[1].tolist() == [1] and env.get_attr("steps") == [1]
    env.close()


def test_hung_env_method_is_repeated_in_a_new_worker():
    env = SafeSubprocVecEnv([lambda: FailingWrapper(FAILURES["hangs"][0], 1, method="query")], "fork", step_timeout=1)
    env.reset()
    assert env.env_method("maybe_fail", "query") == [None]
    with pytest.warns(FaultWarning, match="hung for more than step_timeout=1 s"):
        env.step(np.zeros((1, 2)))
    env.close()


def test_env_method_that_always_ends_its_worker_is_named():
    env = SafeSubprocVecEnv([lambda: FailingWrapper(FAILURES["exits"][0], 1, 99, "query")], "fork")
    with pytest.raises(NumericalError, match=r"exit code 7 in env_method\('maybe_fail'\)"):
        env.env_method("maybe_fail", "query")
    env.close()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_close_timeout_applies_to_each_env_separately():
    env_fns = [partial(WritesOnClose, Tracer(), f"{index}.out", partial(time.sleep, 0.5)) for index in range(4)]
    SafeSubprocVecEnv(env_fns, "fork", n_workers=1, close_timeout=1.5).close()
    assert len(list(Path().glob("*.out"))) == 4


def test_close_waits_for_a_writer_thread():
    def start_writer():
        threading.Timer(0.3, Path("video.out").touch).start()

    SafeSubprocVecEnv([lambda: WritesOnClose(Tracer(), "env.out", start_writer)], "fork").close()
    assert Path("video.out").exists()


def test_close_warns_of_each_env_that_raises_or_hangs():
    failures = [FAILURES["raises"][0], lambda: None, FAILURES["hangs"][0], lambda: None]
    env_fns = [partial(WritesOnClose, Tracer(), f"{index}.out", fail) for index, fail in enumerate(failures)]
    env = SafeSubprocVecEnv(env_fns, "fork", n_workers=1, close_timeout=1)
    message = r"(?s)env 0 raised ZeroDivisionError.*Envs \[2, 3\] were not closed.*close_timeout=1 s \(in env 2\)"
    with pytest.warns(RuntimeWarning, match=message):
        env.close()
    assert list(Path().glob("*.out")) == [Path("1.out")]


def test_close_waits_only_step_timeout_for_a_hung_step():
    env = SafeSubprocVecEnv([lambda: FailingWrapper(FAILURES["hangs"][0], 1)], "fork", step_timeout=1)
    env.reset()
    env.step_async(np.zeros((1, 2)))
    with pytest.warns(RuntimeWarning, match="step_timeout=1 s"):
        env.close()


def test_failed_env_is_closed_once_before_its_process_is_replaced():
    env = SafeSubprocVecEnv([lambda: WritesOnClose(FailingWrapper(FAILURES["raises"][0], 1), "env.out")], "fork")
    env.reset()
    with pytest.warns(FaultWarning):
        env.step(np.zeros((1, 2)))
    assert Path("env.out").read_text() == "closed\n"
    env.close()
