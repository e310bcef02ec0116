"""Env steps per second of SafeSubprocVecEnv, beside SB3's vector envs.

python benchmarks/vec_envs.py [--rounds 9] [--workers 2]
"""

import argparse
import multiprocessing
import statistics
import time
from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_safe import SafeSubprocVecEnv

TASKS = [("CartPole-v1", 2), ("CartPole-v1", 8), ("HalfCheetah-v5", 32), ("PongNoFrameskip-v4", 8)]


def create_env(name: str) -> gym.Env:
    """Make an env with its usual wrappers."""
    gym.register_envs(ale_py)
    env = Monitor(gym.make(name))
    return AtariWrapper(env) if "NoFrameskip" in name else env


def measure_steps_per_second(env: VecEnv, actions: np.ndarray) -> float:
    """Step for a quarter of a second."""
    start, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < 0.25:
        env.step(actions[steps % len(actions)])
        steps += 1
    return steps * env.num_envs / seconds


def format_ratio(rates: tuple[float, ...], baseline_rates: tuple[float, ...]) -> str:
    """Compare round by round, and give the median and the quartiles."""
    low, median, high = statistics.quantiles(np.divide(rates, baseline_rates))
    return f"{median:.1f}x ({low:.1f} to {high:.1f})"


def main() -> None:
    """Print a row per task. The vector envs are timed alternately."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    start = "fork" if "fork" in multiprocessing.get_all_start_methods() else None
    print(f"| Envs | `SubprocVecEnv`, steps/s | `DummyVecEnv` | Ours by default | Ours, `n_workers={args.workers}` |")
    print("|---|---|---|---|---|")
    for name, count in TASKS:
        env_fns = [partial(create_env, name)] * count
        envs = [SubprocVecEnv(env_fns, start), DummyVecEnv(env_fns)]
        envs += [SafeSubprocVecEnv(env_fns, start, n_workers=workers) for workers in (None, args.workers)]
        actions = np.array([[envs[0].action_space.sample() for _ in env_fns] for _ in range(100)])
        for env in envs:
            env.reset()
        baseline_rates, *others = zip(
            *([measure_steps_per_second(env, actions) for env in envs] for _ in range(args.rounds)), strict=True
        )
        for env in reversed(envs):
            env.close()
        row = [
            f"{count} {name}",
            f"{statistics.median(baseline_rates):,.0f}",
            *(format_ratio(rates, baseline_rates) for rates in others),
        ]
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
