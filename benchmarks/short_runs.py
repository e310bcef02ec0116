"""Seconds for a whole script, from the start of Python to its end, with SB3 and with sb3_safe.

python benchmarks/short_runs.py
"""

import compileall
import importlib.util
import statistics
import subprocess
import sys
import time

IMPORTS = ("from stable_baselines3 import {0} as Model", "from sb3_safe import Safe{0} as Model")
SCRIPTS = {
    "PPO CartPole, 64 steps": ("PPO", "Model('MlpPolicy', 'CartPole-v1', n_steps=64).learn(64)"),
    "PPO CartPole, 2,048 steps": ("PPO", "Model('MlpPolicy', 'CartPole-v1').learn(2048)"),
    "PPO CartPole, 25,000 steps": ("PPO", "Model('MlpPolicy', 'CartPole-v1').learn(25_000)"),
    "SAC Pendulum, 300 calls of learn(1)": (
        "SAC",
        "model = Model('MlpPolicy', 'Pendulum-v1')\nfor _ in range(300): model.learn(1, reset_num_timesteps=False)",
    ),
}


def measure_seconds(code: str) -> float:
    """Time one script."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True)
    return time.perf_counter() - start


# pip does this for an installed package.
compileall.compile_dir(importlib.util.find_spec("sb3_safe").submodule_search_locations[0], quiet=1)
print("| Script | SB3 | sb3_safe | Ratio |\n|---|---|---|---|")
for name, (algorithm, body) in SCRIPTS.items():
    rounds = [[measure_seconds(f"{line.format(algorithm)}\n{body}") for line in IMPORTS] for _ in range(5)]
    stock, safe = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {name} | {stock:.1f} s | {safe:.1f} s | {stock / safe:.2f}x |", flush=True)
