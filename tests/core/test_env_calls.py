import os
import threading

import gymnasium as gym
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecCheckNan

from sb3_safe import SafeSubprocVecEnv
from sb3_safe.core.env_calls import call_in_envs, has_workers, is_idle
from sb3_safe.envs.gymnasium_vec_env import GymnasiumVecEnv
from tests.helpers import Tracer

ENV_FNS = [lambda: Tracer(0), lambda: gym.Wrapper(Tracer(1))]
CONTAINERS = {
    "dummy": lambda: DummyVecEnv(ENV_FNS),
    "sync vector": lambda: GymnasiumVecEnv(gym.vector.SyncVectorEnv(ENV_FNS)),
    "subproc": lambda: SubprocVecEnv(ENV_FNS, "fork"),
    "safe subproc": lambda: SafeSubprocVecEnv(ENV_FNS, "fork", n_workers=1),
    "async vector": lambda: GymnasiumVecEnv(gym.vector.AsyncVectorEnv(ENV_FNS, context="fork")),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_function_runs_on_each_env_in_its_own_process(container):
    venv = VecCheckNan(CONTAINERS[container]())
    names, process_ids = zip(*call_in_envs(venv, lambda env: (type(env).__name__, os.getpid())), strict=True)
    assert names == ("VecCheckNan", "Tracer", "Wrapper") and has_workers(venv) == (process_ids[1] != os.getpid())
    assert call_in_envs(venv, lambda env, argument: argument, "abc") == ["a", "b", "c"]
    assert call_in_envs(venv, lambda env, argument: argument, "ab") == ["a", "b"]
    assert not hasattr(gym.Env, "_sb3_safe_call")
    if has_workers(venv):
        for function in (lambda env: isinstance(env, VecCheckNan) or 1 / 0, lambda env: threading.Lock()):
            with pytest.raises(RuntimeError, match="In the worker"):
                call_in_envs(venv, function)
    assert venv.reset().shape == (2, 4) and is_idle(venv)
    venv.close()
    assert is_idle(venv) != has_workers(venv)
