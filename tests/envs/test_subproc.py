import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_safe import FaultWarning, NumericalError, SafeSubprocVecEnv
from sb3_safe.algorithms.runtime import get_runtime
from sb3_safe.envs.worker import is_alive
from tests.guards.test_physics import make_unstable_cheetah
from tests.helpers import CallAt, Tracer, build_tiny_model, flatten_weights, get_messages, get_origins, is_finite
from tests.processes import start_python


def raise_error(error):
    raise error


FAILURES = {
    "raises": (lambda: 1 / 0, r"(?s)raised ZeroDivisionError.*Traceback.*1 / 0"),
    "raises EOFError": (lambda: raise_error(EOFError("socket")), r"raised EOFError\('socket'\)"),
    "exits": (lambda: os._exit(7), "exit code 7"),
    "is killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
    "hangs": (lambda: time.sleep(60), "hung for more than step_timeout=2 s"),
}


class FailingWrapper(gym.Wrapper):
    """Fails at call ``call_number`` of ``method``, in the first ``failure_count`` processes that reach it."""

    def __init__(self, fail, call_number=15, failure_count=1, method="step"):
        super().__init__(Monitor(Tracer(1), "episodes"))
        self.fail, self.call_number, self.failure_count, self.method = fail, call_number, failure_count, method

    def maybe_fail(self, method):
        self.call_number -= method == self.method
        if self.call_number == 0 and method == self.method and len(list(Path().glob("failed*"))) < self.failure_count:
            Path(f"failed{os.getpid()}").touch()
            self.fail()

    def step(self, action):
        self.maybe_fail("step")
        return self.env.step(action)

    def reset(self, **kwargs):
        self.maybe_fail("reset")
        return self.env.reset(**kwargs)


def make_two_envs(second_env_fn, start_method="fork", **kwargs):
    return SafeSubprocVecEnv([lambda: Monitor(Tracer(0)), second_env_fn], start_method, **kwargs)


@pytest.mark.parametrize("n_workers", [None, 2])
def test_training_and_queries_match_dummy_vec_env(n_workers):
    def train_and_query(env):
        env.set_attr("label", "x", indices=1)
        query_results = (
            env.get_attr("label", 1),
            env.has_attr("nothing"),
            env.has_attr("age"),
            env.env_is_wrapped(Monitor),
        )
        query_results += env.get_attr("name", [2, 0, -2, 0]), env.env_method("action_masks", indices=[])
        result = flatten_weights(build_tiny_model("PPO", env, n_epochs=1).learn(96))
        env.close()
        return result, query_results

    env_fns = [lambda name=name: Monitor(Tracer(name)) for name in range(3)]
    actual_weights, query_results = train_and_query(env := SafeSubprocVecEnv(env_fns, "fork", n_workers=n_workers))
    expected_weights, expected = train_and_query(DummyVecEnv(env_fns))
    assert th.equal(actual_weights, expected_weights) and query_results == expected
    assert isinstance(env, SubprocVecEnv) and len(env.processes) == (n_workers or 3)


@pytest.mark.parametrize(("failure", "start_method"), [*((name, "fork") for name in FAILURES), ("exits", None)])
def test_failed_worker_is_reported_and_restarted_and_its_step_is_dropped(failure, start_method):
    fail, message = FAILURES[failure]
    env = make_two_envs(lambda: FailingWrapper(fail), start_method, step_timeout=2)
    env.set_attr("level", 3)
    model, old_process = build_tiny_model("SAC", env, n_steps=2, train_freq=8), psutil.Process(env.processes[1].pid)
    with pytest.warns(FaultWarning, match=message) as caught:
        model.learn(64)
    assert len(get_messages(caught)) == 1 and get_messages(caught)[0].startswith("worker from env 1 ")
    assert model.health.counts == {"worker": 1} and not is_alive(old_process)
    assert env.get_attr("steps") == [32, 17] and env.get_attr("level") == [3, 3]
    assert env.get_attr("np_random_seed", 1) != [1]
    batch = model.replay_buffer.sample(2000)
    assert all(
        0 < end[1] - start[1] <= 2
        for start, end in zip(get_origins(batch.observations), get_origins(batch.next_observations), strict=True)
    )
    env.close()
    if start_method:
        assert len(load_results(".")) == 2


def test_worker_exit_between_steps_or_in_reset_is_a_fault():
    env = make_two_envs(lambda: FailingWrapper(FAILURES["exits"][0], call_number=1, method="reset"))

    def kill_worker(model):
        env.processes[0].kill()
        assert env.get_attr("steps", 0) == [0]

    with pytest.warns(FaultWarning, match="worker"):
        model = build_tiny_model("PPO", env).learn(32, CallAt(5, kill_worker))
    assert np.argwhere(get_runtime(model).rollout.samples.left_out).tolist() == [[0, 1], [5, 0]]
    env.close()


@pytest.mark.filterwarnings("ignore::sb3_safe.FaultWarning")
@pytest.mark.parametrize(
    ("method", "call_number", "message"), [("step", 1, "most recent"), ("reset", 1, "after each of 5 restarts")]
)
def test_persistent_worker_failure_aborts_training(method, call_number, message):
    env = make_two_envs(lambda: FailingWrapper(FAILURES["raises"][0], call_number, failure_count=999, method=method))
    model = build_tiny_model("PPO", env)
    with pytest.raises(NumericalError, match=message):
        model.learn(1000)
    assert is_finite(model)
    env.close()


def test_fault_outside_learn_gives_a_warning():
    env = make_two_envs(lambda: FailingWrapper(FAILURES["exits"][0], call_number=1))
    env.reset()
    with pytest.warns(FaultWarning, match="worker from env 1 exited"):
        _, _, dones, infos = env.step(np.zeros((2, 2)))
    assert dones.tolist() == [False, True] and infos[1]["TimeLimit.truncated"]
    env.close()


def test_query_error_is_raised_in_the_caller_without_a_restart():
    env = make_two_envs(Tracer)
    pids = [process.pid for process in env.processes]
    with pytest.raises(AttributeError, match="nothing"):
        env.get_attr("nothing")
    assert env.get_attr("steps") == [0, 0] and [process.pid for process in env.processes] == pids
    env.close()


def test_construction_error_names_the_env():
    with pytest.raises(RuntimeError, match=r"(?s)Env 1 could not be built.*ZeroDivisionError"):
        make_two_envs(lambda: 1 / 0)


def test_mujoco_is_checked_without_a_wrapper():
    env = SafeSubprocVecEnv([make_unstable_cheetah] * 2, "fork", n_workers=1)
    with pytest.warns(FaultWarning, match="physics"):
        build_tiny_model("PPO", env).learn(16)
    env.close()


def test_close_warns_of_a_dead_and_a_hung_worker():
    env = make_two_envs(lambda: FailingWrapper(FAILURES["hangs"][0], call_number=1), close_timeout=0.5)
    workers = [psutil.Process(process.pid) for process in env.processes]
    env.reset()
    env.step_async(np.zeros((2, 2)))
    workers[0].kill()
    with pytest.warns(
        RuntimeWarning, match=r"(?s)Envs \[0\] were not.*SIGKILL.*Envs \[1\] were not.*close_timeout=0.5 s"
    ):
        env.close()
    env.close()
    assert not any(map(is_alive, workers))


@pytest.mark.parametrize(
    ("start_method", "exit_statement"),
    [("fork", "os.kill(os.getpid(), 9)"), ("forkserver", "os.kill(os.getpid(), 9)"), ("fork", "")],
)
@pytest.mark.posix
def test_no_worker_outlives_its_parent(start_method, exit_statement):
    script = f"""
import multiprocessing, os, time, gymnasium as gym, sb3_safe
multiprocessing.set_forkserver_preload(["sb3_safe.envs.worker"])
def make_env():
    env = gym.make("CartPole-v1")
    env.step = lambda action: sum(range(10**13))  # Never releases the GIL.
    return env
env = sb3_safe.SafeSubprocVecEnv([make_env, make_env], "{start_method}", close_timeout=0.5)
env.step_async([0, 0])
print(*(process.pid for process in env.processes), flush=True)
while not os.path.exists("exit"):
    time.sleep(0.01)
{exit_statement}
"""
    # A normal exit runs the interpreter's atexit handlers.
    with start_python("-c", script, new_interpreter=not exit_statement) as parent:
        workers = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        Path("exit").touch()
        parent.wait(60)
    deadline = time.monotonic() + 20
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = list(filter(is_alive, workers))
    for survivor in survivors:
        survivor.kill()
    assert len(workers) == 2 and not survivors
