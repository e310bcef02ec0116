"""Two envs under Gymnasium's normalizers, in each kind of container."""

from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_safe import SafeSubprocVecEnv
from sb3_safe.normalization.record import Normalization
from tests.helpers import Tracer

CONTAINERS = ["dummy", "subproc", "safe subproc", "async vector", "vector wrappers"]


def add_normalizers(env, wrappers=gym.wrappers):
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


def make_env(container, *tracer_arguments, wrap=add_normalizers):
    """Return one ``Tracer`` for each dict of arguments."""
    env_fns = [partial(Tracer, index, **arguments) for index, arguments in enumerate(tracer_arguments or [{}, {}])]
    if container == "vector wrappers":
        return wrap(gym.vector.SyncVectorEnv(env_fns), gym.wrappers.vector)
    env_fns = [lambda make=make: wrap(Monitor(make())) for make in env_fns]
    if container == "async vector":
        return gym.vector.AsyncVectorEnv(env_fns, context="fork")
    if container == "safe subproc":
        return SafeSubprocVecEnv(env_fns, "fork", n_workers=1)
    return SubprocVecEnv(env_fns, "fork") if container == "subproc" else DummyVecEnv(env_fns)


def get_pooled_statistics(venv):
    """Return the mean, variance and count of the observations, followed by those of the returns, in one list."""
    statistics = Normalization.from_env(venv).get_statistics().values()
    return np.hstack([value for rms in statistics for value in (rms.mean, rms.var, rms.count)]).tolist()
