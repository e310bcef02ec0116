"""The time that protecting Gymnasium's normalizers adds to an env step.

python benchmarks/normalizers.py
"""

import time

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe import GymnasiumVecEnv
from sb3_safe.normalization.protection import NormalizerProtection


def create_single_envs(env_count: int) -> VecEnv:
    def add_normalizers(env: gym.Env) -> gym.Env:
        return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))

    return make_vec_env("CartPole-v1", env_count, wrapper_class=add_normalizers)


def create_vector_env(env_count: int) -> VecEnv:
    env = gym.make_vec("CartPole-v1", env_count, vectorization_mode="vector_entry_point")
    return GymnasiumVecEnv(gym.wrappers.vector.NormalizeReward(gym.wrappers.vector.NormalizeObservation(env)))


def measure_microseconds(env: VecEnv) -> float:
    actions, step_count = np.zeros(env.num_envs, np.int64), max(2000 // env.num_envs, 20)
    start = time.process_time()
    for _ in range(step_count):
        env.step(actions)
    return 1e6 * (time.process_time() - start) / step_count


if __name__ == "__main__":
    print("| Normalizers around | Envs | Unprotected step (µs) | Protected step (µs) |\n|---|---|---|---|")
    for name, create_env, env_counts in (
        ("Each env", create_single_envs, (1, 64)),
        ("A vector env", create_vector_env, (8, 4096)),
    ):
        for count in env_counts:
            venv, unprotected, protected = create_env(count), [], []
            venv.reset()
            for _ in range(5):
                unprotected.append(measure_microseconds(venv))
                with NormalizerProtection(venv, ()):
                    protected.append(measure_microseconds(venv))
            print(f"| {name} | {count:,} | {min(unprotected):,.0f} | {min(protected):,.0f} |")
