"""The time of export, and the latency of the exported policy against SB3's predict, on one thread.

python benchmarks/export.py
"""

import io
import time
import timeit

import gymnasium as gym
import numpy as np
import onnxruntime
import stable_baselines3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_safe import SafePPO

VECTOR, IMAGE = spaces.Box(-10, 10, (17,)), spaces.Box(0, 255, (84, 84, 4), np.uint8)
TASKS = {
    "MLP 64x64, VecNormalize": ("MlpPolicy", VECTOR, {}),
    "MLP 2048x2048, VecNormalize": ("MlpPolicy", VECTOR, {"net_arch": [2048, 2048], "ortho_init": False}),
    "NatureCNN": ("CnnPolicy", IMAGE, {}),
}


class SpacesOnly(gym.Env):
    def __init__(self, observation_space: spaces.Box) -> None:
        self.observation_space, self.action_space = observation_space, spaces.Box(-1, 1, (6,))


def measure_microseconds(timer: timeit.Timer) -> float:
    call_count, seconds = timer.autorange()
    return 1e6 * min(seconds, *timer.repeat(2, call_count)) / call_count


def benchmark_task(name: str, policy: str, space: spaces.Box, policy_kwargs: dict) -> None:
    env = VecNormalize(DummyVecEnv([lambda: SpacesOnly(space)]), norm_obs=space is VECTOR)
    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = SafePPO(policy, env, n_steps=64, policy_kwargs=policy_kwargs, device="cpu")
    start = time.process_time()
    model.export(file)
    export_seconds = time.process_time() - start
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    baseline = stable_baselines3.PPO(policy, env, n_steps=64, policy_kwargs=policy_kwargs, device="cpu")
    for batch_size in (1, 64):
        batch = np.stack([space.sample() for _ in range(batch_size)])
        calls = (
            lambda batch=batch: baseline.predict(env.normalize_obs(batch), deterministic=True),
            lambda batch=batch: session.run(None, {"observation": batch}),
        )
        sb3_time, onnx_time = (measure_microseconds(timeit.Timer(call, timer=time.process_time)) for call in calls)
        print(f"| {name} | {export_seconds:.1f} | {batch_size} | {sb3_time:,.0f} | {onnx_time:,.0f} |")


if __name__ == "__main__":
    th.set_num_threads(1)
    print("| Policy | Export (s) | Batch | SB3's predict (µs) | ONNX Runtime (µs) |\n|---|---|---|---|---|")
    for task_name, task in TASKS.items():
        benchmark_task(task_name, *task)
