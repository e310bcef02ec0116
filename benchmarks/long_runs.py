"""The cost of checkpoints and of fault recovery, and whether a killed run resumes.

python benchmarks/long_runs.py kills|replay|faults ...
"""

import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil

from sb3_safe import AutoResumeCallback, SafePPO, SafeSAC

JOB = Path(__file__).parent.parent / "tests/callbacks/job.py"


def measure_kills(directory: str) -> None:
    """SIGKILL a job 100 times at random moments, half of them aimed at a save."""
    generator, saved, during_save, losses = random.Random(0), 0, 0, []
    for attempt in range(100):
        with subprocess.Popen(
            [sys.executable, JOB, directory], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as job:
            started = int(next(line for line in job.stdout if not line.startswith("Resumed")).split()[1])
            assert started >= saved, f"Resumed from {started}, although {saved} had been saved."
            lines = []
            while attempt % 2 and lines[-1:] != ["saving\n"]:
                lines.append(job.stdout.readline())
            time.sleep(generator.uniform(0, 0.03 if attempt % 2 else 0.5))
            job.kill()
            words = [line.split() for line in lines + job.stdout.readlines()]
        assert all(line[0] in ("rollout", "saving", "saved") for line in words), words
        saved = max([started] + [int(line[1]) for line in words if line[0] == "saved"])
        losses.append(max([saved] + [int(line[1]) for line in words if line[0] == "rollout"]) - saved)
        during_save += words[-1:] == [["saving"]]
    subprocess.run([sys.executable, JOB, directory, f"total={saved + 512}"], check=True, stdout=subprocess.DEVNULL)
    steps = pd.read_csv(f"{directory}/progress.csv")["time/total_timesteps"]
    assert steps.tolist() == list(range(128, saved + 513, 128)) and not any(losses)
    print(f"100 kills, {during_save} in a save. None lost a checkpoint. The log has {len(steps)} rows, no gap.")


def measure_replay_checkpoint(directory: str) -> None:
    """Checkpoint a full replay buffer of 1,000,000 HalfCheetah steps."""
    model = SafeSAC("MlpPolicy", "HalfCheetah-v5")
    buffer, callback = model.replay_buffer, AutoResumeCallback(directory, 10**9)
    for array in vars(buffer).values():
        if isinstance(array, np.ndarray):
            array.fill(0.5)
    buffer.full = True
    model.learn(1)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    Path("/proc/self/clear_refs").write_text("5")
    model.learn(1, callback)
    seconds = time.perf_counter() - start
    peak = next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    size = sum(path.stat().st_size for path in Path(directory).rglob("*"))
    print(f"{size / 2**20:.0f} MiB in {seconds:.2f} s. Peak memory rose by {(peak * 1024 - before) / 2**20:.0f} MiB.")


def measure_fault_memory(_: str) -> None:
    """Follow the memory of a run through 100,000 faults."""

    class Flaky(gym.RewardWrapper):
        def reward(self, reward: Any) -> Any:
            return np.nan if self.np_random.random() < 0.3 else reward

    model = SafePPO("MlpPolicy", Flaky(gym.make("Pendulum-v1")), n_epochs=1, seed=0)
    warnings.simplefilter("ignore")
    for count in (10_000, 110_000):
        model.learn(10**9, lambda *_, count=count: model.health.total < count)
        print(f"After {count:,} faults: {psutil.Process().memory_info().rss / 2**20:.1f} MiB.")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as directory:
            {"kills": measure_kills, "replay": measure_replay_checkpoint, "faults": measure_fault_memory}[name](
                directory
            )
