"""Detects runs that fail with finite values: a collapsed return, a collapsed entropy and a constant return."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sb3_safe.diagnostics.curves import MIN_SAMPLE_COUNT, LearningCurve, ReturnSeries, find_tail_start
from sb3_safe.diagnostics.remedies import LOWER_POLICY_LEARNING_RATE, format_remedies

RETURN_COLLAPSE, ENTROPY_COLLAPSE, CONSTANT_RETURN = "return collapse", "entropy collapse", "constant return"
# A run is long once it has reached either count.
_LONG_RUN_TIMESTEPS, _LONG_RUN_EPISODES = 50_000, 300

# The smallest significant drop, in standard errors. The peak is the largest of many noisy means.
_MIN_DROP_STANDARD_ERRORS = 6
# The smallest relevant drop as a fraction of the return's absolute value: after a rise, and without one.
_MIN_RELATIVE_DROP, _MIN_RELATIVE_DROP_FROM_START = 0.15, 0.75
# Having regained the first fraction of its drop, a return is recovering, unless it lost the second of its gain.
_MIN_RECOVERED_FRACTION, _TOTAL_LOSS_FRACTION = 0.1, 0.8
# A peak that lasts for less than three windows must be the sum of this many rises.
_MIN_RISE_COUNT = 6
_MAX_COLLAPSED_ENTROPY, _MIN_INITIAL_ENTROPY = 0.01, 0.1
_MAX_COLLAPSED_STD_RATIO = 0.01
_MIN_COLLAPSED_FRACTION = 0.8

_STABILITY_REMEDIES = (
    LOWER_POLICY_LEARNING_RATE,
    "lower target_kl",
    "set target_kl",
    "raise n_steps",
    "raise buffer_size",
    "raise target_update_interval",
    "lower tau",
)
_EXPLORATION_REMEDIES = (
    "raise ent_coef",
    "raise target_entropy",
    "raise exploration_fraction",
    "set action_noise",
    "raise action_noise",
)


class Finding(NamedTuple):
    """One failure of a run.

    :ivar timestep: When it started
    :ivar message: The evidence and the remedies
    """

    timestep: int
    kind: str
    message: str


def find_curve_failures(curve: LearningCurve, settings: Mapping[str, object], is_pretrained: bool) -> list[Finding]:
    """Apply all rules to a curve. A failure is reported only if it lasts until the end of the curve.

    :param curve: The run so far
    :param settings: The algorithm's constructor arguments, which select the remedies
    :param is_pretrained: Whether the policy was trained before the curve starts, so that it may be optimal already
    """
    if not has_enough_returns(curve):
        return []
    series = ReturnSeries(curve)
    return_collapse = _find_return_collapse(series, settings)
    findings = (
        return_collapse,
        _find_entropy_collapse(curve, series, return_collapse is not None, settings),
        _find_constant_return(curve, series, is_pretrained, settings),
    )
    return [finding for finding in findings if finding is not None]


def has_enough_returns(curve: LearningCurve) -> bool:
    """Return whether the rules can be applied to ``curve``."""
    return int(np.count_nonzero(np.isfinite(curve.returns))) >= MIN_SAMPLE_COUNT


def is_long_run(series: ReturnSeries) -> bool:
    """Return whether a run has so many timesteps or episodes that its return should have changed."""
    has_many_episodes = series.has_episode_counts and np.ptp(series.episode_counts) >= _LONG_RUN_EPISODES
    return bool(has_many_episodes or np.ptp(series.timesteps) >= _LONG_RUN_TIMESTEPS)


def _find_return_collapse(series: ReturnSeries, settings: Mapping[str, object]) -> Finding | None:
    """The return has lost half of its gain, and has stayed that low for the whole tail."""
    smoothed, margins = series.smoothed, 2 * series.standard_errors
    peak_index = int(np.argmax(smoothed - margins))
    peak, until_peak = smoothed[peak_index], slice(peak_index + 1)
    gain, drop = peak - smoothed[until_peak].min(), peak - series.tail_return
    threshold = peak - max(gain, drop) / 2
    if smoothed[series.tail_start :].max() >= threshold or peak_index >= series.tail_start:
        return None
    magnitude = max(abs(peak), abs(series.tail_return))
    significant_gain = peak - margins[peak_index] - (smoothed + margins)[until_peak].min()
    has_risen = significant_gain >= _MIN_RELATIVE_DROP * magnitude
    if drop < (_MIN_RELATIVE_DROP if has_risen else _MIN_RELATIVE_DROP_FROM_START) * magnitude:
        return None
    if drop < _MIN_DROP_STANDARD_ERRORS * series.standard_errors[peak_index] or _is_outlier_peak(series, peak_index):
        return None
    onset_index = np.flatnonzero(smoothed >= threshold)[-1] + 1
    # A return that oscillates, as A2C's does, keeps part of its gain in a trough and then rises again.
    is_recovering = smoothed[-1] - smoothed[onset_index:].min() > _MIN_RECOVERED_FRACTION * drop
    if is_recovering and drop < _TOTAL_LOSS_FRACTION * gain:
        return None
    onset = int(series.timesteps[onset_index])
    # Earlier means may be higher only because they cover few episodes.
    best_index = max(peak_index - 1, 0) + int(series.returns[max(peak_index - 1, 0) :].argmax())
    return Finding(
        onset,
        RETURN_COLLAPSE,
        f"The mean return has collapsed: it fell from a peak of {series.returns[best_index]:.4g} at timestep "
        f"{series.timesteps[best_index]:,.0f} to {series.tail_return:.4g}, and has stayed below {threshold:.4g} since "
        f"timestep {onset:,}. To stabilize training, {format_remedies(_STABILITY_REMEDIES, settings)}.",
    )


def _is_outlier_peak(series: ReturnSeries, peak_index: int) -> bool:
    """Return whether a few outlier episodes explain a peak. Each raises the mean in one jump, for one window."""
    excess = series.smoothed - series.tail_return
    low_indices = np.flatnonzero(excess <= excess[peak_index] / 2)
    start = low_indices[low_indices < peak_index].max(initial=-1) + 1
    end = low_indices[low_indices > peak_index].min() - 1
    if series.episode_counts[end] - series.episode_counts[start] > 3 * series.window_size:
        return False
    # The sum of the excess returns in the window changes by one episode's excess when that episode enters it.
    sums = (series.returns - series.tail_return) * series.window_counts
    rises = np.diff(sums[: end + 1], prepend=0).clip(min=0)
    typical_rise = np.average(rises, weights=rises)
    return bool(sums[start : end + 1].max() < _MIN_RISE_COUNT * typical_rise)


def _find_entropy_collapse(
    curve: LearningCurve, series: ReturnSeries, has_return_collapsed: bool, settings: Mapping[str, object]
) -> Finding | None:
    """The policy has become deterministic, and its return has collapsed or is no better than at the start."""
    is_continuous = np.isfinite(curve.stds).any()
    name, values = ("std", curve.stds) if is_continuous else ("entropy", curve.entropies)
    timesteps, values = curve.timesteps[np.isfinite(values)], values[np.isfinite(values)]
    if len(values) < MIN_SAMPLE_COUNT:
        return None
    limit = _MAX_COLLAPSED_STD_RATIO * values[0] if is_continuous else _MAX_COLLAPSED_ENTROPY
    tail_start = find_tail_start(timesteps)
    tail, largest_index = values[tail_start:], int(values[:tail_start].argmax())
    # A small batch may hold one of the few states in which the policy is still uncertain.
    if np.mean(tail < limit) < _MIN_COLLAPSED_FRACTION:
        return None
    # A policy that was deterministic throughout may be optimal, so only a falling return shows that it is poor.
    has_explored = is_continuous or values[largest_index] >= _MIN_INITIAL_ENTROPY
    if not (has_return_collapsed or _has_fallen(series) or (has_explored and _is_unimproved(series))):
        return None
    onset = int(timesteps[np.flatnonzero(values[:tail_start] >= limit).max(initial=-1) + 1])
    best_index = int(series.returns.argmax())
    remedies = format_remedies((*_EXPLORATION_REMEDIES, LOWER_POLICY_LEARNING_RATE, "lower target_kl"), settings)
    return Finding(
        onset,
        ENTROPY_COLLAPSE,
        f"The policy's entropy has collapsed while its return is poor: its {name} went from "
        f"{values[largest_index]:.3g} at timestep {timesteps[largest_index]:,.0f} to {np.median(tail):.2g}, so it no "
        f"longer explores. The mean return is {series.tail_return:.4g}, after {series.returns[0]:.4g} at the start and "
        f"a peak of {series.returns[best_index]:.4g} at timestep {series.timesteps[best_index]:,.0f}. "
        f"To keep it exploring, {remedies}.",
    )


def _is_unimproved(series: ReturnSeries) -> bool:
    """Return whether the final return is no better than the first, and in the lower half of the range."""
    midpoint = (series.smoothed.min() + series.smoothed.max()) / 2
    return bool(series.tail_return <= min(series.smoothed[0], midpoint) + 2 * series.standard_errors[-1])


def _has_fallen(series: ReturnSeries) -> bool:
    """Return whether the final return is clearly below the first."""
    drop, margin = series.smoothed[0] - series.tail_return, _MIN_DROP_STANDARD_ERRORS * series.standard_errors[0]
    return _is_unimproved(series) and bool(drop > max(margin, _MIN_RELATIVE_DROP * abs(series.smoothed[0])))


def _find_constant_return(
    curve: LearningCurve, series: ReturnSeries, is_pretrained: bool, settings: Mapping[str, object]
) -> Finding | None:
    """The return has not changed at all in a long run."""
    value, end_timestep = series.returns[0], series.timesteps[-1]
    # TensorBoard stores float32.
    if np.nanmax(np.abs(curve.returns - value)) > 1e-6 * abs(value) or (is_pretrained and value != 0):
        return None
    if not is_long_run(series):
        return None
    start_timestep = int(series.timesteps[0])
    evidence = (
        f"The mean return is constant: it was {value:.4g} from timestep {start_timestep:,} to {end_timestep:,.0f}"
    )
    return Finding(start_timestep, CONSTANT_RETURN, _describe_missing_signal(evidence, settings))


def find_zero_rewards(reward_scale: float | None, timestep_count: int, settings: Mapping[str, object]) -> list[Finding]:
    """Report a long run without any reward. Unlike the rules for a curve, this needs no finished episode.

    :param reward_scale: An upper bound on the absolute rewards so far, or None if it is unknown
    :param timestep_count: The number of timesteps that ``reward_scale`` covers
    :param settings: The algorithm's constructor arguments, which select the remedies
    """
    if reward_scale != 0 or timestep_count < _LONG_RUN_TIMESTEPS:
        return []
    evidence = f"The reward is constant: it was zero in all {timestep_count:,} timesteps"
    return [Finding(0, CONSTANT_RETURN, _describe_missing_signal(evidence, settings))]


def _describe_missing_signal(evidence: str, settings: Mapping[str, object]) -> str:
    remedies = format_remedies(_EXPLORATION_REMEDIES, settings)
    return (
        f"{evidence}, so there was no signal to learn from. Check that the env's reward depends on the actions. If it "
        f"is sparse, add a shaped reward{', or ' if remedies else ''}{remedies}."
    )
