"""Measures the CPU time and peak memory of ``report`` on synthetic logs of PPO and of Monitor. Needs POSIX.

python benchmarks/report.py [ROW_COUNT ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

METRIC_NAMES = ("approx_kl", "clip_fraction", "entropy_loss", "loss", "policy_gradient_loss", "std", "value_loss")


def write_logs(directory: Path, row_count: int) -> list[Path]:
    """Write a ``progress.csv`` and a ``monitor.csv`` with a rising return."""
    rng = np.random.default_rng(0)
    returns = np.linspace(20, 500, row_count) + rng.normal(0, 5, row_count)
    columns = {"time/total_timesteps": 2048 * np.arange(1, row_count + 1), "time/fps": 5000}
    columns |= {"rollout/ep_rew_mean": returns, "rollout/ep_len_mean": returns}
    columns |= {f"train/{name}": rng.uniform(0.5, 1, row_count) for name in METRIC_NAMES}
    pd.DataFrame(columns).to_csv(directory / "progress.csv", index=False)
    episodes = pd.DataFrame({"r": returns.round(6), "l": 200, "t": np.arange(row_count) / 8})
    (directory / "monitor.csv").write_text('#{"t_start": 0.0}\n' + episodes.to_csv(index=False))
    return [directory / "progress.csv", directory / "monitor.csv"]


def main() -> None:
    print("| File | Rows | Exit status | CPU seconds | Peak MiB |\n" + "|---" * 5 + "|")
    for row_count in map(int, sys.argv[1:] or ["200", "200000"]):
        with tempfile.TemporaryDirectory() as directory:
            for path in write_logs(Path(directory), row_count):
                command = [sys.executable, "-m", "sb3_safe", "report", str(path)]
                _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
                peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
                cells = f"{os.waitstatus_to_exitcode(status)} | {usage.ru_utime + usage.ru_stime:.1f} | {peak_mib:.0f}"
                print(f"| {path.name} | {row_count:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
