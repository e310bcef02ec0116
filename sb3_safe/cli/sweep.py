"""The report of several runs: one row each, and aggregates with bootstrap intervals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sb3_safe.cli.assessment import assess_run
from sb3_safe.cli.plots import SweepCurve, plot_sweep
from sb3_safe.cli.progress import EVALUATION_RETURN, EVALUATION_SUCCESS_RATE, RETURN, SUCCESS_RATE
from sb3_safe.cli.runs import RunFiles, load_run
from sb3_safe.cli.text_tables import format_number, format_table
from sb3_safe.diagnostics.curves import MAX_SAMPLE_COUNT

_LAST_VALUE_LABELS = {
    RETURN: "last return",
    SUCCESS_RATE: "success rate",
    EVALUATION_RETURN: "evaluation",
    EVALUATION_SUCCESS_RATE: "evaluation success",
}
# With fewer runs, a bootstrap interval covers the true value much less often than its confidence level says.
_RELIABLE_RUN_COUNT = 10


class _RunSummary(NamedTuple):
    """What a sweep keeps of a run, so that only one full log is in memory at a time."""

    name: str
    cells: dict[str, str]
    verdict: str
    last_values: dict[str, float]
    curves: dict[str, pd.Series]
    env_id: str | None
    exit_status: int


def report_sweep(all_files: Sequence[RunFiles]) -> tuple[int, Figure]:
    """Print the table and the aggregates, and return the worst run's exit status and the overlay plot."""
    summaries = [_summarize_run(files) for files in all_files]
    labels = ["timesteps", "first return", "best return", *_LAST_VALUE_LABELS.values()]
    labels = [label for label in labels if any(label in summary.cells for summary in summaries)]
    rows = [("run", *labels, "verdict")]
    rows += [(each.name, *(each.cells.get(label, "-") for label in labels), each.verdict) for each in summaries]
    print(format_table(rows, text_columns=(0, len(labels) + 1)), end="\n\n")
    groups: dict[str | None, list[_RunSummary]] = defaultdict(list)
    for summary in summaries:
        if summary.last_values:
            groups[summary.env_id].append(summary)
    has_several_envs = len(groups.keys() - {None}) > 1
    if not has_several_envs:
        groups = {None: [summary for group in groups.values() for summary in group]}
    print("\n".join(_iterate_aggregate_lines(groups)))
    if failed_names := [summary.name for summary in summaries if summary.exit_status == 1]:
        print(f"{len(failed_names)} of {len(summaries)} runs are not healthy. Report one alone for the details.")
    key = RETURN if any(len(summary.curves.get(RETURN, ())) for summary in summaries) else EVALUATION_RETURN
    curves = [
        SweepCurve(each.name, each.curves[key], each.exit_status == 1) for each in summaries if key in each.curves
    ]
    label = "mean return" if key == RETURN else "evaluation return"
    figure = plot_sweep(curves, label, None if has_several_envs else compute_interquartile_mean)
    return max(summary.exit_status for summary in summaries), figure


def _summarize_run(files: RunFiles) -> _RunSummary:
    try:
        run = load_run(files)
    except (OSError, ValueError) as error:
        return _RunSummary(str(files.path), {}, f"unreadable: {error}", {}, {}, None, 2)
    assessment = assess_run(run)
    all_series = {key: series for key in _LAST_VALUE_LABELS if len(series := run.progress.get_series(key))}
    last_values = {_LAST_VALUE_LABELS[key]: float(series.iloc[-1]) for key, series in all_series.items()}
    numbers = dict(last_values)
    if RETURN in all_series:
        numbers |= {"first return": all_series[RETURN].iloc[0], "best return": all_series[RETURN].max()}
    cells = {label: format_number(value) for label, value in numbers.items()}
    cells["timesteps"] = f"{run.progress.values.index[-1]:,}"
    verdict = ", ".join(dict.fromkeys(finding.kind for finding in assessment.findings))
    verdict = verdict or {True: "healthy", False: "no rise", None: "too short to tell"}[assessment.has_improved]
    # The copy releases the full log. The last sample is always kept.
    curves = {
        key: series.iloc[:: -(len(series) // MAX_SAMPLE_COUNT + 1)][::-1].copy() for key, series in all_series.items()
    }
    return _RunSummary(str(files.path), cells, verdict, last_values, curves, run.env_id, int(bool(assessment.findings)))


def compute_interquartile_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the mean without the lowest and the highest quarter of the values along ``axis``."""
    # Importing scipy.stats takes about a second, which the report of one run does not need.
    from scipy.stats import trim_mean

    return trim_mean(values, 0.25, axis=axis)


def _format_estimate(values: np.ndarray, statistic: Callable[..., np.ndarray]) -> str:
    """Return a statistic over runs, with its 95% percentile bootstrap interval."""
    from scipy.stats import bootstrap

    # A fixed seed makes the report repeatable.
    result = bootstrap((values,), statistic, method="percentile", batch=1000, random_state=np.random.default_rng(0))
    low, high = map(format_number, result.confidence_interval)
    return f"{format_number(float(statistic(values)))} [{low}, {high}]"


def _iterate_aggregate_lines(groups: dict[str | None, list[_RunSummary]]) -> Iterator[str]:
    rows: list[tuple[str, ...]] = [("", "runs", "mean", "interquartile mean")]
    run_counts = []
    for env_id, summaries in groups.items():
        for label in _LAST_VALUE_LABELS.values():
            values = np.array([summary.last_values[label] for summary in summaries if label in summary.last_values])
            if len(values) > 1:
                estimates = (_format_estimate(values, statistic) for statistic in (np.mean, compute_interquartile_mean))
                rows.append((f"{env_id} {label}" if env_id else label, str(len(values)), *estimates))
                run_counts.append(len(values))
    if not run_counts:
        yield "No two runs in the same env have a return, so there is no mean."
        return
    yield format_table(rows)
    caveat = (
        f" With fewer than {_RELIABLE_RUN_COUNT} runs they are too narrow."
        if min(run_counts) < _RELIABLE_RUN_COUNT
        else ""
    )
    yield f"Brackets are 95% bootstrap intervals over the runs.{caveat}"
