"""Steps per second of SB3, sb3_safe and SBX, side by side.

    python benchmarks/speed.py [--suite zoo|other-zoo|defaults|width] [--tasks NAME ...] [--rounds 5] [--sbx PYTHON]

Each library has a process of its own, warmed up first. They then take turns at the same task, and a ratio is the
median over the rounds. ``--sbx`` names the Python of a venv that has ``sbx-rl``; ``benchmarks/run`` makes one.
"""

import argparse
import statistics
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tasks import SUITES


class Worker:
    """One library on one task. If the library cannot do that task, ``rates`` stays empty."""

    def __init__(self, python: str, library: str, suite: str, task: str) -> None:
        command = [python, str(Path(__file__).with_name("tasks.py")), library, suite, task]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.rates: list[float] = []
        self.peak_mib = 0.0

    def run(self) -> None:
        """Time one round."""
        with suppress(BrokenPipeError):
            print(file=self.process.stdin, flush=True)
        if line := next((line for line in self.process.stdout if line.startswith("result ")), None):
            rate, self.peak_mib = map(float, line.split()[1:])
            self.rates.append(rate)

    def compute_ratio(self, other: "Worker") -> float:
        """Compare with another worker round by round, leaving out the first."""
        return statistics.median(a / b for a, b in zip(self.rates[1:], other.rates[1:], strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", choices=SUITES, default="zoo")
    parser.add_argument("--tasks", nargs="*")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sbx")
    args = parser.parse_args()
    columns = ["Task", "SB3 steps/s", "sb3_safe over SB3", "Peak memory over SB3", *["SBX over SB3"] * bool(args.sbx)]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    ratios = []
    for task in args.tasks or SUITES[args.suite]:
        libraries = [(sys.executable, "sb3"), (sys.executable, "safe"), *[(args.sbx, "sbx")] * bool(args.sbx)]
        stock, safe, *peers = workers = [Worker(python, library, args.suite, task) for python, library in libraries]
        for _ in range(1 + args.rounds):
            for worker in workers:
                worker.run()
        for worker in workers:
            worker.process.communicate()
        ratios.append(safe.compute_ratio(stock))
        row = [
            task,
            f"{statistics.median(stock.rates[1:]):,.0f}",
            f"{ratios[-1]:.2f}x",
            f"{safe.peak_mib / stock.peak_mib:.2f}x",
        ]
        print(
            "|",
            " | ".join(row + [f"{sbx.compute_ratio(stock):.2f}x" if sbx.rates else "" for sbx in peers]),
            "|",
            flush=True,
        )
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
