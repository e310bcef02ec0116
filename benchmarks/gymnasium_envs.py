"""Env steps per second of Gymnasium's vector envs under GymnasiumVecEnv, beside SB3's equivalents.

python benchmarks/gymnasium_envs.py [--rounds 7]
"""

import argparse
import multiprocessing
import statistics
from collections.abc import Callable
from functools import partial
from time import perf_counter

import ale_py
import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecTransposeImage

from sb3_safe import GymnasiumVecEnv

gym.register_envs(ale_py)
START_METHOD = "fork" if "fork" in multiprocessing.get_all_start_methods() else None
SUBPROCESS_SETTINGS = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": START_METHOD}}


def create_sb3_atari_env(game: str, env_count: int) -> VecEnv:
    """Return the env that an SB3 model steps for Atari."""
    env = make_atari_env(f"ale_py:{game}NoFrameskip-v4", env_count, **SUBPROCESS_SETTINGS)
    return VecTransposeImage(VecFrameStack(env, 4))


def create_native_atari_env(game: str, env_count: int) -> gym.vector.VectorEnv:
    """Return ALE's vector env with the same preprocessing."""
    return gym.make_vec(f"ALE/{game}-v5", env_count, repeat_action_probability=0.0, episodic_life=True)


# Each task is a label, SB3's env and Gymnasium's.
TASKS: list[tuple[str, Callable[[], VecEnv], Callable[[], gym.vector.VectorEnv]]] = [
    *(
        (
            f"{env_count:,} CartPole, {mode}; `DummyVecEnv`",
            partial(make_vec_env, "CartPole-v1", env_count),
            partial(gym.make_vec, "CartPole-v1", env_count, mode),
        )
        for env_count, mode in [(8, "sync"), (8, "vector_entry_point"), (1024, "vector_entry_point")]
    ),
    (
        "8 CartPole, async; `SubprocVecEnv`",
        partial(make_vec_env, "CartPole-v1", 8, **SUBPROCESS_SETTINGS),
        partial(gym.make_vec, "CartPole-v1", 8, "async", {"context": START_METHOD}),
    ),
    *(
        (
            f"8 {game}, `AtariVectorEnv`; `SubprocVecEnv` with SB3's wrappers",
            partial(create_sb3_atari_env, game, 8),
            partial(create_native_atari_env, game, 8),
        )
        for game in ("Pong", "Breakout")
    ),
]


def measure_step_rate(env: VecEnv, actions: np.ndarray, duration: float = 0.3) -> float:
    """Return the env steps per second over ``duration`` seconds, without autoreset steps."""
    start_time, call_count, step_count = perf_counter(), 0, 0
    while (elapsed_time := perf_counter() - start_time) < duration:
        _, _, dones, infos = env.step(actions[call_count % len(actions)])
        call_count += 1
        step_count += env.num_envs - sum("autoreset_step" in infos[index] for index in dones.nonzero()[0].tolist())
    return step_count / elapsed_time


def main() -> None:
    """Print one table row per task. The two envs alternate, and the ratio is the median over the rounds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    round_count = parser.parse_args().rounds
    print("| Gymnasium's env; SB3's env | SB3, steps/s | `GymnasiumVecEnv`, steps/s | Ratio |\n|---|---|---|---|")
    for label, create_sb3_env, create_vector_env in TASKS:
        envs = [create_sb3_env(), GymnasiumVecEnv(create_vector_env())]
        actions = np.random.default_rng(0).integers(envs[0].action_space.n, size=(500, envs[0].num_envs))
        for env in envs:
            env.reset()
        rates = np.array([[measure_step_rate(env, actions) for env in envs] for _ in range(round_count)])
        for env in reversed(envs):
            env.close()
        sb3_rate, adapter_rate = np.median(rates, axis=0)
        ratio = statistics.median(rates[:, 1] / rates[:, 0])
        print(f"| {label} | {sb3_rate:,.0f} | {adapter_rate:,.0f} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
