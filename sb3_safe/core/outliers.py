"""The rules that make a value an outlier, which the docs call a spike, and that make outliers an env's real scale."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

from sb3_safe.core.values import OUTLIER_FACTOR, OUTLIER_FLOOR, OVERFLOW_LIMIT, RECURRENCE_COUNT, RECURRENCE_WINDOW


def find_outliers(batch: np.ndarray, scale: np.ndarray, space: spaces.Space[object] | None) -> np.ndarray:
    """Return a boolean array that marks the outliers in ``batch``.

    :param batch: One row per env
    :param scale: The absolute value that each element of a row has had so far
    :param space: The space of one row. No value within its finite bounds is an outlier.
    """
    is_outlier = np.abs(batch, dtype=np.float64) >= np.maximum(OUTLIER_FLOOR, OUTLIER_FACTOR * scale)
    if isinstance(space, spaces.Box) and is_outlier.any():
        # Many envs declare the largest float as a bound, to mean that there is none.
        low, high = (
            np.where(np.abs(bound, dtype=np.float64) < OVERFLOW_LIMIT, bound, 0) for bound in (space.low, space.high)
        )
        is_outlier &= (batch < low) | (batch > high)
    return is_outlier


def find_flagged_rows(flags: np.ndarray) -> np.ndarray:
    """Return one boolean per row of ``flags``: whether any of its elements is True."""
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))


@dataclass
class EnvCounters:
    """The number of steps that a VecEnv has taken, and of episodes that each of its envs has ended."""

    step_count: int = 0
    episode_counts: Counter[int] = field(default_factory=Counter)


class OutlierHistory:
    """Records when each env had outliers, in any element of the arrays that share this history.

    :param counters: The counters of the VecEnv
    :ivar episode_numbers: For each env, the episode numbers of its latest outliers
    """

    def __init__(self, counters: EnvCounters) -> None:
        self._counters = counters
        self.episode_numbers: dict[int, list[int]] = {}
        self._last_recorded: dict[int, tuple[int, int]] = {}

    def record_outliers(self, env_indices: list[int]) -> bool:
        """Record an outlier in the current step of each env, and return whether outliers recur in any of them.

        Each env is counted separately, since one glitch may show in all agents of a game.

        :param env_indices: The envs
        """
        is_recurring = False
        for index in env_indices:
            episode = self._counters.episode_counts[index]
            recent = [each for each in self.episode_numbers.get(index, ()) if episode - each <= RECURRENCE_WINDOW]
            # Several keys of one Dict observation count as one outlier.
            if self._last_recorded.get(index) != (self._counters.step_count, episode):
                self._last_recorded[index] = self._counters.step_count, episode
                recent.append(episode)
            self.episode_numbers[index] = recent[-RECURRENCE_COUNT:]
            is_recurring |= len(recent) >= RECURRENCE_COUNT
        return is_recurring
