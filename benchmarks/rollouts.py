"""The CPU time of collecting one step of all envs, without updates, in SB3 and in the Safe classes.

    python benchmarks/rollouts.py

Both models live in one process, with one thread, and take turns.
"""

import statistics
import time
import warnings

import stable_baselines3
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_safe

STEP_COUNT, ROUND_COUNT = 256, 9
# The algorithm, the env, the number of envs, and whether they are normalized.
TASKS = [
    ("PPO", "CartPole-v1", 1, False),
    ("PPO", "CartPole-v1", 8, False),
    ("PPO", "Pendulum-v1", 1, True),
    ("DQN", "CartPole-v1", 1, False),
    ("SAC", "Pendulum-v1", 1, False),
]
SETTINGS = {
    "PPO": {"n_steps": STEP_COUNT, "n_epochs": 1, "batch_size": STEP_COUNT},
    "DQN": {"gradient_steps": 0, "exploration_initial_eps": 0.05, "train_freq": 1},
    "SAC": {"gradient_steps": 0},
}


def measure_step_microseconds(model: BaseAlgorithm) -> float:
    """Return the time per step of one call of ``learn``. For PPO it includes one gradient step per env."""
    start = time.process_time()
    model.learn(STEP_COUNT * model.n_envs, reset_num_timesteps=False)
    return (time.process_time() - start) / STEP_COUNT * 1e6


th.set_num_threads(1)
warnings.simplefilter("ignore")
print("| Task | SB3, µs per step | Safe | Speed over SB3's |\n|---|---|---|---|")
for name, env_id, env_count, is_normalized in TASKS:
    models = []
    for library in (stable_baselines3, sb3_safe):
        env = make_vec_env(env_id, env_count)
        env = VecNormalize(env) if is_normalized else env
        models.append(getattr(library, name)("MlpPolicy", env, seed=0, device="cpu", **SETTINGS[name]).learn(2304))
    rounds = [[measure_step_microseconds(model) for model in models] for _ in range(ROUND_COUNT)]
    baseline, ours = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"| {name}, {env_count} of {env_id} | {baseline:.0f} | {ours:.0f} | {baseline / ours:.2f}x |", flush=True)
