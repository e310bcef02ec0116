"""Steps per second of SB3, sb3_safe and SBX on one GPU, at RL Zoo's settings.

    python benchmarks/gpu.py [--tasks NAME ...] [--rounds 3] [--sbx]

The models share one process, since processes take turns on a GPU. After a warm-up round they alternate at whole calls
of ``learn``, and a ratio is the median over the rounds. ``--sbx`` adds SBX on the off-policy tasks that it has.
"""

import argparse
import os
import statistics
import time
import warnings
from typing import Any

import torch as th
from tasks import ZOO, Task, create_model, get_algorithm, run_round


def measure_rate(library: str, task: Task, model: Any) -> float:
    """Return the steps per second of one round."""
    th.cuda.synchronize()
    start = time.perf_counter()
    step_count = run_round(library, task, model)
    th.cuda.synchronize()
    return step_count / (time.perf_counter() - start)


def compute_ratio(rates: list[float], reference_rates: list[float]) -> float:
    """Return the median ratio over the rounds."""
    return statistics.median(rate / reference for rate, reference in zip(rates, reference_rates, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="*", default=list(ZOO))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sbx", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    print(f"{th.cuda.get_device_name()}, torch {th.__version__}\n")
    print("| Task | SB3 steps/s | sb3_safe steps/s | Over SB3 | Over SBX |\n|---|---|---|---|---|")
    ratios: dict[str, list[float]] = {"sb3": [], "sbx": []}
    for name in args.tasks:
        task = ZOO[name]
        libraries = ["sb3", "safe"]
        if args.sbx and "learning_starts" in task.settings and get_algorithm("sbx", task.algorithm):
            libraries.append("sbx")
        models = {each: create_model(get_algorithm(each, task.algorithm), task, {}, "cuda") for each in libraries}
        rounds = [[measure_rate(each, task, models[each]) for each in libraries] for _ in range(1 + args.rounds)]
        rates = dict(zip(libraries, map(list, zip(*rounds[1:], strict=True)), strict=True))
        cells = [f"{statistics.median(rates[each]):,.0f}" for each in ("sb3", "safe")]
        for reference, values in ratios.items():
            if reference in rates:
                values.append(compute_ratio(rates["safe"], rates[reference]))
            cells.append(f"{values[-1]:.2f}x" if reference in rates else "")
        print("|", " | ".join([name, *cells]), "|", flush=True)
    for reference, values in ratios.items():
        if values:
            mean = statistics.geometric_mean(values)
            print(f"Over {reference}: geometric mean {mean:.2f}x, from {min(values):.2f}x to {max(values):.2f}x")


if __name__ == "__main__":
    main()
