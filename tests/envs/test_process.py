"""Starting workers and detecting their exit, as on macOS and Windows."""

import mmap
import os
import select
import signal
import socket
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_safe import FaultWarning, SafeSubprocVecEnv
from tests.envs.test_shared import assert_deep_equal
from tests.envs.test_supervisor import ACTIONS, make_four_envs, step_and_get_faults
from tests.helpers import Tracer


def test_spawned_workers_step_and_restart(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    env_fns, actions = [lambda: gym.make("CartPole-v1")] * 2, np.array([0, 1])
    safe_env, dummy_env = SafeSubprocVecEnv(env_fns, "spawn", n_workers=1), DummyVecEnv(env_fns)
    for env in (safe_env, dummy_env):
        env.seed(0)
        env.reset()
    assert_deep_equal(*([env.step(actions) for _ in range(30)] for env in (safe_env, dummy_env)))
    safe_env.processes[0].kill()
    with pytest.warns(FaultWarning, match="worker from env 0"):
        assert safe_env.step(actions)[2].all()
    assert safe_env.step(actions)[1].tolist() == [1, 1]
    safe_env.close()


@pytest.fixture
def windows_poll_errors(monkeypatch):
    """Give forked workers the pipes and named memory of Windows. The list holds errors for ``poll`` to raise."""
    errors, poll, real_mmap, parent = [], Connection.poll, mmap.mmap, os.getpid()

    def poll_like_windows(pipe, timeout=0.0):
        if errors and os.getpid() == parent:
            raise errors.pop()
        if not poll(pipe, timeout):
            return False
        with socket.socket(fileno=os.dup(pipe.fileno())) as peer:
            if not peer.recv(1, socket.MSG_PEEK):
                raise BrokenPipeError(109, "The pipe has been ended")
        return True

    def open_named_mmap(descriptor, size, tagname):
        assert descriptor == -1
        with Path(tagname).open("a+b") as file:
            file.truncate(size)
            return real_mmap(file.fileno(), size)

    monkeypatch.delattr(select, "poll")
    monkeypatch.setattr(Connection, "poll", poll_like_windows)
    monkeypatch.setattr("sb3_safe.envs.shared.mmap", SimpleNamespace(mmap=open_named_mmap))
    for module in ("shared", "worker"):
        monkeypatch.setattr(f"sb3_safe.envs.{module}.sys", SimpleNamespace(platform="win32"))
    return errors


def test_broken_pipe_on_windows_is_a_worker_failure(windows_poll_errors):
    env = make_four_envs(Tracer)
    env.step_async(ACTIONS)
    env.step_wait()
    env.env_method("__setattr__", "step", os._exit, indices=2)
    with pytest.warns(FaultWarning, match="worker from env 2 exited with exit code 9"):
        assert env.step([*ACTIONS[:2], 9, 9])[2].tolist() == [False, False, True, True]
    assert np.allclose(env.step(ACTIONS)[0][:, 1], [0.03, 0.03, 0.01, 0.01])
    env.processes[0].kill()
    with pytest.warns(RuntimeWarning, match=r"Envs \[0, 1\] were not closed"):
        env.close()


@pytest.mark.posix
def test_handled_ctrl_c_on_windows_is_not_a_worker_failure(windows_poll_errors):
    env = make_four_envs(Tracer)
    windows_poll_errors.append(InterruptedError())
    os.kill(env.processes[0].pid, signal.SIGINT)
    assert not step_and_get_faults(env) and not windows_poll_errors
    env.close()
