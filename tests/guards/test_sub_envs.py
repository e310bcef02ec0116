"""The guards that must reach each env, in whichever process holds it."""

from functools import partial

import gymnasium as gym
import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_safe import FaultWarning, SafeSubprocVecEnv
from sb3_safe.core.env_calls import call_in_envs
from tests.helpers import NAN, CallAt, Tracer, build_tiny_model

CONTAINERS = {
    "dummy": DummyVecEnv,
    "subproc": partial(SubprocVecEnv, start_method="fork"),
    "safe subproc": partial(SafeSubprocVecEnv, start_method="fork"),
    "sync vector": gym.vector.SyncVectorEnv,
    "async vector": partial(gym.vector.AsyncVectorEnv, context="fork"),
    "no reset_mask": lambda env_fns: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv(env_fns)),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_recovery_resets_an_env_whose_inner_monitor_forbids_early_resets(container):
    def make_env():
        env = Tracer(length=99)
        env.faults = lambda step: {"obs": NAN} if step >= 5 and env.resets == 1 else {}
        return Monitor(Monitor(env, allow_early_resets=False))

    with pytest.warns(FaultWarning):
        model = build_tiny_model("A2C", CONTAINERS[container]([lambda: Monitor(Tracer()), make_env])).learn(32)
    assert model.env.get_attr("resets", 1) == [2]
    model.env.close()


def make_env_with_invalid_last_reward():
    return Monitor(Tracer(faults={12: {"reward": NAN}}), "episodes")


@pytest.mark.parametrize("container", CONTAINERS)
def test_monitor_file_gets_no_invalid_return(container):
    with pytest.warns(FaultWarning):
        model = build_tiny_model("A2C", CONTAINERS[container]([make_env_with_invalid_last_reward])).learn(32)
    model.env.close()
    assert load_results(".").r.tolist() == [pytest.approx(12, abs=2)]


def test_monitor_of_a_restarted_env_is_guarded():
    env = CONTAINERS["safe subproc"]([make_env_with_invalid_last_reward])
    with pytest.warns(FaultWarning):
        model = build_tiny_model("A2C", env).learn(32, CallAt(1, lambda _: env.processes[0].kill()))
    env.close()
    assert model.health.counts == {"worker": 1, "reward": 1} and load_results(".").r.notna().tolist() == [True]


def test_patches_in_workers_are_removed_after_learn():
    def is_patched(venv):
        return call_in_envs(venv, lambda env: "step" in vars(env))[1]

    envs, states = [CONTAINERS["subproc"]([lambda: Monitor(Tracer())]) for _ in range(2)], []
    callbacks = [
        EvalCallback(envs[1], eval_freq=16, verbose=0),
        CallAt(1, lambda _: states.extend(map(is_patched, envs))),
    ]
    build_tiny_model("A2C", envs[0]).learn(16, callbacks)
    assert states == [True, True] and not any(map(is_patched, envs))
    for env in envs:
        env.close()
