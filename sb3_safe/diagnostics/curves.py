"""A run's learning curve, and the sampling noise of its mean return."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# SB3's default stats_window_size.
DEFAULT_WINDOW_SIZE = 100
MAX_SAMPLE_COUNT = 1000
MIN_SAMPLE_COUNT = 10
# The final part of a run, in which a collapse must persist.
_TAIL_FRACTION = 0.1
# The 80th percentile of |x| for a standard normal x. Unlike a variance, it ignores a few real jumps.
_NORMAL_80TH_PERCENTILE = 1.28
_SIGN_TEST_LEVEL = 1e-3


class LearningCurve(NamedTuple):
    """Arrays with one element per sample, which is NaN where a value is missing.

    :ivar returns: The mean return of the last ``window_size`` episodes
    :ivar episode_lengths: The mean length of those episodes
    :ivar entropies: The policy's entropy
    :ivar stds: The standard deviation of a continuous policy
    """

    timesteps: np.ndarray
    returns: np.ndarray
    episode_lengths: np.ndarray
    entropies: np.ndarray
    stds: np.ndarray
    window_size: int = DEFAULT_WINDOW_SIZE

    @classmethod
    def from_samples(cls, samples: Sequence[Sequence[float]], window_size: int = DEFAULT_WINDOW_SIZE) -> LearningCurve:
        """Build a curve from samples that each hold one element of the five arrays."""
        timesteps, returns, episode_lengths, entropies, stds = np.array(samples, float).reshape(-1, 5).T
        return cls(timesteps, returns, episode_lengths, entropies, stds, window_size)

    def describe_peak(self) -> str:
        """Return a sentence about the best mean return, or ``""`` if there is no return."""
        if not np.isfinite(self.returns).any():
            return ""
        index = np.nanargmax(self.returns)
        return f"The best mean return so far was {self.returns[index]:.4g}, at timestep {self.timesteps[index]:,.0f}."


def append_sample(samples: list[tuple[float, ...]], sample: tuple[float, ...]) -> None:
    """Append a sample, and thin the list evenly in time once it exceeds ``MAX_SAMPLE_COUNT``.

    :param samples: It is changed in place
    :param sample: Its first element is the timestep
    """
    samples.append(sample)
    if len(samples) > MAX_SAMPLE_COUNT:
        # With a power of two, each interval is a union of earlier ones, so repeated thinning leaves no gap.
        interval = 2 ** math.ceil(math.log2(max(2 * (sample[0] - samples[0][0]) / MAX_SAMPLE_COUNT, 1)))
        first_by_interval: dict[float, tuple[float, ...]] = {}
        for each in samples:
            first_by_interval.setdefault(each[0] // interval, each)
        samples[:] = first_by_interval.values()


def find_tail_start(timesteps: np.ndarray) -> int:
    """Return the index at which the last tenth of a run starts. That part has at least three samples.

    :param timesteps: In ascending order
    """
    start_timestep = timesteps[-1] - _TAIL_FRACTION * (timesteps[-1] - timesteps[0])
    return min(int(np.searchsorted(timesteps, start_timestep)), len(timesteps) - 3)


class ReturnSeries:
    """At most ``MAX_SAMPLE_COUNT`` samples of a curve's mean return, with their standard errors.

    :param curve: It must have at least ``MIN_SAMPLE_COUNT`` returns
    :ivar smoothed: The running median of three returns
    :ivar episode_counts: An estimate of the number of episodes that had ended at each sample
    :ivar window_counts: How many of those episodes each mean covers
    """

    def __init__(self, curve: LearningCurve) -> None:
        indices = np.flatnonzero(np.isfinite(curve.returns))
        indices = indices[np.linspace(0, len(indices) - 1, min(len(indices), MAX_SAMPLE_COUNT)).round().astype(int)]
        self.timesteps, self.returns = curve.timesteps[indices], curve.returns[indices]
        self.window_size = curve.window_size
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(self.returns, 1, mode="edge"), 3)
        self.smoothed = np.median(windows, axis=1)
        lengths = curve.episode_lengths[indices]
        self.has_episode_counts = bool((lengths > 0).all())
        if self.has_episode_counts:
            self.episode_counts = np.cumsum(np.diff(self.timesteps, prepend=0) / lengths)
        else:
            # Assume that a window spans 1/32 of the run, or one sample if that is more.
            self.episode_counts = np.arange(1, len(indices) + 1) * self.window_size * min(32 / len(indices), 1)
        self.window_counts = np.clip(self.episode_counts, 1, self.window_size)
        self.standard_errors = self._estimate_episode_std() / np.sqrt(self.window_counts)
        self.tail_start = find_tail_start(self.timesteps)
        self.tail_return = float(np.median(self.returns[self.tail_start :]))

    def has_improved(self) -> bool:
        """Return whether the final return exceeds the first by more than their noise."""
        margins = 3 * self.standard_errors
        # The first means cover few episodes, so a slightly later one may be the tighter bound.
        start_bound = (self.smoothed + margins)[: max(len(margins) // 5, 1)].min()
        exceeds_margins = self.tail_return - margins[-1] > start_bound + 1e-6 * abs(start_bound)
        return bool(exceeds_margins) or self._has_rising_trend()

    def _has_rising_trend(self) -> bool:
        """Apply a sign test. Where envs end their episodes together, the steps of a rise inflate the standard errors.

        Once the window is full, a mean without a trend is as likely to rise as to fall.
        """
        returns = self.returns[self.episode_counts >= self.window_size]
        changes = np.diff(returns)
        is_rise = changes[np.abs(changes) > 1e-6 * np.abs(returns[1:])] > 0
        change_count, rise_count = len(is_rise), int(is_rise.sum())
        p_value = sum(math.comb(change_count, k) for k in range(rise_count, change_count + 1)) / 2**change_count
        return bool(p_value < _SIGN_TEST_LEVEL and self.tail_return > returns[0])

    def _estimate_episode_std(self) -> float:
        """Estimate the standard deviation of one episode's return. Logs hold only the moving mean.

        If k episodes end between samples of a mean over n, a second difference has a variance of about
        4 min(k, n) std^2 / n^2, and no linear trend. Curvature only adds to it, so the smallest estimate is used.
        """
        estimates = []
        lag = 1
        while lag <= max(len(self.returns) // 16, 1):
            differences = self.returns[2 * lag :] - 2 * self.returns[lag:-lag] + self.returns[: -2 * lag]
            window_counts = self.window_counts[lag:-lag]
            new_counts = (self.episode_counts[2 * lag :] - self.episode_counts[: -2 * lag]) / 2
            # The mean does not change between samples that are less than an episode apart.
            if np.median(new_counts) >= 1 or 2 * lag > len(self.returns) // 16:
                scaled = np.abs(differences) * window_counts / np.sqrt(4 * np.clip(new_counts, 1, window_counts))
                estimates.append(np.percentile(scaled, 80) / _NORMAL_80TH_PERCENTILE)
            lag *= 2
        return float(min(estimates))
