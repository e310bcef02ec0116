"""Applies the rules of ``sb3_safe.diagnostics`` to a run's log, and records which of them it allowed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_safe.cli.progress import (
    ENTROPY_LOSS,
    EPISODE_LENGTH,
    EVALUATION_RETURN,
    LEARNING_RATE,
    RETURN,
    STD,
    Progress,
)
from sb3_safe.cli.runs import Run
from sb3_safe.core.health import ADVICE, get_log_key
from sb3_safe.diagnostics import collapse
from sb3_safe.diagnostics.collapse import Finding
from sb3_safe.diagnostics.curves import DEFAULT_WINDOW_SIZE, MIN_SAMPLE_COUNT, LearningCurve, ReturnSeries
from sb3_safe.diagnostics.divergence import LOG_KEYS, DivergenceDetector, TaskScale
from sb3_safe.diagnostics.remedies import infer_settings

DIVERGENCE, NON_FINITE = "divergence", "non-finite values"
# The findings after which an earlier model is the better one.
TRAINING_FAILURES = (DIVERGENCE, collapse.RETURN_COLLAPSE, collapse.ENTROPY_COLLAPSE)
# A log does not hold gamma, so this is SB3's default.
_GAMMA = 0.99


class Assessment(NamedTuple):
    """The result of all rules on one run.

    :ivar findings: What went wrong, in order
    :ivar checks: For each rule, None if it was applied, and else the reason why the log did not allow that
    :ivar has_improved: Whether the return has risen by more than its noise. None if the log cannot tell.
    """

    findings: list[Finding]
    checks: dict[str, str | None]
    has_improved: bool | None
    curve: LearningCurve


def assess_run(run: Run) -> Assessment:
    """Apply every rule that the run's log allows."""
    progress = run.progress
    keys = {key for key in progress.values if len(progress.get_series(key))}
    settings = infer_settings(keys, progress.get_series(LEARNING_RATE).max() if LEARNING_RATE in keys else None)
    curve = _build_curve(progress)
    findings = [*_find_faults(progress), *_find_non_finite_values(progress), *_find_divergence(run, settings)]
    findings += collapse.find_curve_failures(curve, settings, _is_continuation(curve))
    if run.saved:
        findings += [Finding(progress.values.index[-1], "damaged checkpoint", text) for text in run.saved.damage]
    has_improved = ReturnSeries(curve).has_improved() if collapse.has_enough_returns(curve) else None
    findings.sort(key=lambda finding: finding.timestep)
    return Assessment(findings, _list_checks(run, keys, curve), has_improved, curve)


def _build_curve(progress: Progress) -> LearningCurve:
    """Return the curve of the training return, or of the evaluations if there is none."""
    return_key, window_size = (RETURN, DEFAULT_WINDOW_SIZE)
    if progress.get_series(RETURN).empty:
        return_key, window_size = EVALUATION_RETURN, 1
    columns = progress.values.reindex(columns=[return_key, EPISODE_LENGTH, ENTROPY_LOSS, STD])
    returns, lengths, entropy_losses, stds = columns.where(np.isfinite(columns)).to_numpy(float).T
    return LearningCurve(progress.values.index.to_numpy(float), returns, lengths, -entropy_losses, stds, window_size)


def _is_continuation(curve: LearningCurve) -> bool:
    """Return whether a log starts so late that it must continue an earlier one."""
    return len(curve.timesteps) > 1 and curve.timesteps[0] > 10 * np.diff(curve.timesteps).max()


def _list_checks(run: Run, keys: set[str], curve: LearningCurve) -> dict[str, str | None]:
    return_count = np.count_nonzero(np.isfinite(curve.returns))
    return_reason = None
    if return_count == 0:
        return_reason = "the log has no return"
    elif return_count < MIN_SAMPLE_COUNT:
        return_reason = f"the log has {return_count} of the {MIN_SAMPLE_COUNT} returns that are needed"
    constant_reason, entropy_reason = return_reason, return_reason
    if return_reason is None and np.nanmin(curve.returns) == np.nanmax(curve.returns):
        constant_reason = None if collapse.is_long_run(ReturnSeries(curve)) else "the run is too short"
    if max(np.isfinite(curve.entropies).sum(), np.isfinite(curve.stds).sum()) < MIN_SAMPLE_COUNT:
        entropy_reason = return_reason or f"the log has fewer than {MIN_SAMPLE_COUNT} values of the entropy or std"
    return {
        "faults": None if "safety/faults" in keys else "only a log of sb3_safe counts them",
        NON_FINITE: None,
        DIVERGENCE: None if keys.intersection(LOG_KEYS) or run.saved else "the log has no losses",
        collapse.RETURN_COLLAPSE: return_reason,
        collapse.CONSTANT_RETURN: constant_reason,
        collapse.ENTROPY_COLLAPSE: entropy_reason,
    }


def count_new_faults(progress: Progress) -> dict[str, pd.Series]:
    """Return, for each kind of fault that has occurred, the number of new faults in each row that has any."""
    totals = {kind: progress.get_series(get_log_key(kind)) for kind in ADVICE}
    increments = {kind: total.diff().fillna(total) for kind, total in totals.items()}
    return {kind: counts[counts > 0] for kind, counts in increments.items() if (counts > 0).any()}


def _find_faults(progress: Progress) -> list[Finding]:
    findings = []
    for kind, counts in count_new_faults(progress).items():
        noun = "fault" if counts.sum() == 1 else "faults"
        message = f"{counts.sum():,.0f} {kind} {noun} in all, the last by timestep {counts.index[-1]:,}. {ADVICE[kind]}"
        findings.append(Finding(counts.index[0], f"{kind} {noun}", message))
    return findings


def _find_non_finite_values(progress: Progress) -> list[Finding]:
    rows = progress.is_non_finite[progress.is_non_finite.any(axis=1)]
    if rows.empty:
        return []
    keys = sorted(rows.columns[rows.iloc[0]])
    advice = ADVICE["reward" if RETURN in keys or EVALUATION_RETURN in keys else "loss"]
    message = f"Not finite: {', '.join(keys)}. {advice} The classes of sb3_safe name the invalid value, and continue."
    return [Finding(rows.index[0], NON_FINITE, message)]


def _find_divergence(run: Run, settings: dict[str, object]) -> list[Finding]:
    progress, findings = run.progress, []
    returns = progress.get_series(RETURN).abs()
    # A sparse reward is as large as the return.
    reward = returns.max() * (1 - _GAMMA) if len(returns) else 0.0
    if len(returns) and EPISODE_LENGTH in progress.values:
        rewards = progress.values[RETURN].abs() / progress.values[EPISODE_LENGTH]
        reward = max(reward, rewards[np.isfinite(rewards)].max())
    scale, detector = TaskScale(reward, _GAMMA, is_known=len(returns) > 0), DivergenceDetector({}, settings)
    metrics = progress.values.filter(LOG_KEYS).dropna(how="all")
    keys = list(metrics)
    for timestep, *row in metrics.itertuples(name=None):
        for message in detector.add_update(dict(zip(keys, row, strict=True)), timestep, scale):
            findings.append(Finding(detector.find_onset(), DIVERGENCE, message))
    if run.saved and not findings:
        # Training saw more updates than the log has.
        reported = DivergenceDetector(run.saved.health.trends, settings).describe_reported()
        findings = [Finding(timestep, DIVERGENCE, message) for timestep, message in reported]
    return findings
