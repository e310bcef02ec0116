"""Steps per second of PPO on HalfCheetah with two ranks of one thread, over one such rank and over a plain process.

    python benchmarks/ranks.py [key=value ...]

One rank is launched, and then two. Each round alternates with a non-distributed model on rank 0, during
which the other ranks wait. To time two hosts, start this with torchrun on each.
"""

import os
import statistics
import subprocess
import sys
import time

import torch as th
import torch.distributed as dist

from sb3_safe import SafePPO, parse_overrides

ROUNDS, STEPS = 7, 8192


def measure_steps_per_second(model: SafePPO, steps: int) -> float:
    """Time one round."""
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return steps / (time.perf_counter() - start)


if "RANK" not in os.environ:
    ratios = []
    for count in (1, 2):
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={count}",
            "--master-addr=127.0.0.1",
        ]
        line = subprocess.check_output([*launcher, *sys.argv], text=True).splitlines()[-1]
        print(line)
        ratios.append(float(line.split()[-1].removesuffix("x.")))
    print(f"Two ranks over one: {ratios[1] / ratios[0]:.2f}x.")
    sys.exit()

th.set_num_threads(1)
settings = parse_overrides(sys.argv[1:])
plain_model, distributed_model = (
    SafePPO("MlpPolicy", "HalfCheetah-v5", seed=0, distributed=flag, **settings) for flag in (False, True)
)
rates = []
for _ in range(1 + ROUNDS):
    plain_round_rate = measure_steps_per_second(plain_model, STEPS) if dist.get_rank() == 0 else 0.0
    dist.barrier()
    rates.append((plain_round_rate, measure_steps_per_second(distributed_model, STEPS * dist.get_world_size())))
if dist.get_rank() == 0:
    plain_rate, distributed_rate = map(statistics.median, zip(*rates[1:], strict=True))
    ratio = statistics.median(b / a for a, b in rates[1:])
    print(
        f"Plain process: {plain_rate:,.0f} steps/s. "
        f"{dist.get_world_size()} rank(s): {distributed_rate:,.0f} steps/s. Ratio: {ratio:.2f}x."
    )
