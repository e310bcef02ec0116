"""The plots of ``report``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from sb3_safe.cli.assessment import NON_FINITE, TRAINING_FAILURES, Assessment, count_new_faults
from sb3_safe.cli.progress import (
    ENTROPY_LOSS,
    EVALUATION_RETURN,
    EVALUATION_SUCCESS_RATE,
    RETURN,
    STD,
    SUCCESS_RATE,
)
from sb3_safe.cli.runs import Run

_LOSS_NAMES = ("value_loss", "critic_loss", "policy_gradient_loss", "policy_loss", "actor_loss", "loss")
# For each panel, the keys and their labels. The first two that the log has are drawn.
_SIGNED_PANELS = {
    "return": {RETURN: "training", EVALUATION_RETURN: "evaluation"},
    "success rate": {SUCCESS_RATE: "training", EVALUATION_SUCCESS_RATE: "evaluation"},
    "entropy": {ENTROPY_LOSS: "entropy"},
}
_MAGNITUDE_PANELS = {
    "exploration": {STD: "std", "train/ent_coef": "ent_coef", "rollout/exploration_rate": "exploration_rate"},
    "absolute loss": {f"train/{name}": name for name in _LOSS_NAMES},
    "KL": {f"train/{name}": name for name in ("approx_kl", "kl", "kl_divergence_loss")},
}
_MAX_POINT_COUNT, _MAX_MARKED_POINT_COUNT = 4000, 30
# The number of colours in matplotlib's default cycle.
_MAX_NAMED_RUN_COUNT = 10


def plot_run(run: Run, assessment: Assessment) -> Figure:
    """Draw each panel that the log has values for, above a strip that marks the faults."""
    progress = run.progress
    panels = {}
    for title, labels in (_SIGNED_PANELS | _MAGNITUDE_PANELS).items():
        lines = [(label, progress.get_series(key)) for key, label in labels.items()]
        if lines := [(label, -series if title == "entropy" else series) for label, series in lines if len(series)]:
            panels[title] = lines[:2]
    marks = {kind: counts.index for kind, counts in count_new_faults(progress).items()}
    if progress.is_non_finite.any(axis=None):
        marks[NON_FINITE] = progress.is_non_finite.index[progress.is_non_finite.any(axis=1)]
    heights = [1.5] * len(panels) + [0.3 + 0.2 * max(len(marks), 1)]
    figure = Figure(figsize=(9.5, sum(heights) + 0.9), layout="constrained")
    *axes, strip = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axis, (title, lines) in zip(axes, panels.items(), strict=True):
        _draw_panel(axis, title, lines)
    for row_index, timesteps in enumerate(marks.values()):
        strip.plot(timesteps, [row_index] * len(timesteps), "|", color="C3", markersize=10)
    no_mark_label = "none" if assessment.checks["faults"] is None else "not logged"
    strip.set_yticks(range(max(len(marks), 1)), list(marks) or [no_mark_label])
    strip.set(ylim=(max(len(marks), 1) - 0.4, -0.6), xlabel="timesteps")
    strip.set_title("faults", loc="left", fontsize="medium")
    strip.xaxis.set_major_formatter(EngFormatter(sep=""))
    failures = [finding for finding in assessment.findings if finding.kind in TRAINING_FAILURES]
    for axis in (*axes, strip):
        for finding in failures:
            axis.axvline(finding.timestep, color="C3", linestyle="--", linewidth=1)
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in failures))
    figure.suptitle(f"{run.files.path}   (dashed: {kinds})" if kinds else str(run.files.path), parse_math=False)
    return figure


def _draw_panel(axis: Axes, title: str, lines: list[tuple[str, pd.Series]]) -> None:
    if title in _MAGNITUDE_PANELS:
        lines = [(label, series.abs()) for label, series in lines]
        magnitudes = np.concatenate([series for _, series in lines])
        if magnitudes.max() > 20 * magnitudes[magnitudes > 0].min(initial=np.inf):
            axis.set_yscale("log", nonpositive="mask")
            axis.yaxis.set_minor_formatter(NullFormatter())
    for label, series in lines:
        axis.plot(_decimate_series(series), marker="." if len(series) < _MAX_MARKED_POINT_COUNT else "", label=label)
    axis.set_ylabel(title)
    axis.grid(alpha=0.25)
    axis.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _decimate_series(series: pd.Series) -> pd.Series:
    """Keep the minimum and the maximum of each bin of a long series, so that every spike stays visible."""
    if len(series) <= _MAX_POINT_COUNT:
        return series
    bins = series.reset_index(drop=True).groupby(np.arange(len(series)) * (_MAX_POINT_COUNT // 2) // len(series))
    return series.iloc[np.union1d(bins.idxmin(), bins.idxmax())]


class SweepCurve(NamedTuple):
    """One run in the overlay plot."""

    name: str
    returns: pd.Series
    has_failed: bool


def plot_sweep(curves: Sequence[SweepCurve], label: str, aggregate: Callable[..., np.ndarray] | None) -> Figure:
    """Draw all runs in one plot, with the failed ones dashed.

    :param curves: The runs that have a return
    :param label: The label of the y axis
    :param aggregate: Computes the interquartile mean, which is drawn where all runs have data. None omits it.
    """
    figure = Figure(figsize=(9.5, 4.5), layout="constrained")
    axis = figure.subplots()
    entries = {}
    for index, curve in enumerate(curves):
        if len(curves) <= _MAX_NAMED_RUN_COUNT:
            color, name = f"C{index}", f"{curve.name} (not healthy)" if curve.has_failed else curve.name
        else:
            color, name = ("C3", "not healthy") if curve.has_failed else ("C0", "no failure found")
        marker = "." if len(curve.returns) < _MAX_MARKED_POINT_COUNT else ""
        linestyle = "--" if curve.has_failed else "-"
        (entries[name],) = axis.plot(
            curve.returns, color=color, linestyle=linestyle, marker=marker, linewidth=1.2, alpha=0.85
        )
    if aggregate is not None and len(curves) > 1:
        start, end = max(curve.returns.index[0] for curve in curves), min(curve.returns.index[-1] for curve in curves)
        if start < end:
            timesteps = np.linspace(start, end, 400)
            returns = np.array([np.interp(timesteps, curve.returns.index, curve.returns) for curve in curves])
            (entries["interquartile mean"],) = axis.plot(
                timesteps, aggregate(returns, axis=0), color="black", linewidth=2.2
            )
    axis.set(xlabel="timesteps", ylabel=label)
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    axis.grid(alpha=0.25)
    # Labels are set afterwards, since matplotlib hides one that starts with an underscore.
    legend = axis.legend(
        entries.values(),
        ["run"] * len(entries),
        fontsize="small",
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
    )
    for text, name in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, parse_math=False)
    return figure
