"""Accumulates the evidence for the set-up checks. No method here judges it, or calls the user's code."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_safe.core.trees import iterate_leaves

# Only this many envs are sampled, so that the cost does not grow with n_envs.
MAX_SAMPLED_ENV_COUNT = 16
# An input of this magnitude saturates most tanh units of a new layer. The larger limit is for other activations.
TANH_INPUT_LIMIT, MAGNITUDE_LIMIT = 100, 1000
_SAMPLED_TIMESTEPS, _MIN_SAMPLED_STEP_COUNT = 2048, 64
# The number of elements from which pending batches are reduced.
_MAX_PENDING_SIZE = 2**18
_LOOP_CALL_COUNT = 3
LEARNING_RATE_KEY = "train/learning_rate"
_SCHEDULE_KEYS = (LEARNING_RATE_KEY, "train/clip_range", "train/clip_range_vf", "rollout/exploration_rate")


class ArrayStatistics:
    """Statistics of the finite rows of one array of an observation.

    :param space: The declared space of the array
    :ivar cast_error: The largest change that a cast to the declared dtype makes
    :ivar large_counts: For each limit, the number of rows whose root mean square exceeds it
    """

    def __init__(self, space: spaces.Space[object]) -> None:
        self.space, self.dtype, self._shape = space, np.dtype(space.dtype), space.shape or ()
        # One pixel may hardly vary, so the range of an image is taken over all its pixels.
        self._axis = None if len(self._shape) > 2 else 0
        self.low, self.high, self.cast_error = np.array(np.inf), np.array(-np.inf), np.array(0.0)
        self.row_count, self.has_varied = 0, False
        self.large_counts = {TANH_INPUT_LIMIT: 0, MAGNITUDE_LIMIT: 0}
        self._first_row: np.ndarray | None = None
        self._pending: list[np.ndarray] = []
        self._row_size, self._pending_size = max(math.prod(self._shape), 1), 0

    def add_batch(self, batch: np.ndarray) -> None:
        """Keep a copy of one step's values, with a row for each env, for the next :meth:`update`."""
        # NumPy would broadcast a value of another shape, or SB3 reject it.
        if batch.size == len(batch) * self._row_size and batch.dtype.kind in "biuf":
            self._pending.append(batch.flatten())
            self._pending_size += batch.size
            if self._pending_size > _MAX_PENDING_SIZE:
                self.update()

    def update(self) -> None:
        """Include the finite rows of all pending batches. One reduction of many steps is much faster than many."""
        pending, self._pending, self._pending_size = self._pending, [], 0
        for _, batches in groupby(pending, key=attrgetter("dtype")):
            rows = np.concatenate(list(batches)).reshape(-1, self._row_size)
            if rows.dtype.kind == "f":
                rows = rows[np.isfinite(rows).all(1)]
            if len(rows):
                with np.errstate(all="ignore"):
                    self._include_rows(rows.reshape(-1, *self._shape))

    def _include_rows(self, batch: np.ndarray) -> None:
        self.row_count += len(batch)
        self.low, self.high = np.minimum(self.low, batch.min(self._axis)), np.maximum(self.high, batch.max(self._axis))
        if self._first_row is None:
            self._first_row = batch[0].copy()
        self.has_varied = self.has_varied or bool((batch != self._first_row).any())
        if not np.can_cast(batch.dtype, self.dtype):
            error = np.abs(batch.astype(self.dtype) - batch.astype(np.float64))
            self.cast_error = np.maximum(self.cast_error, error.max(self._axis))
        if batch.dtype != np.uint8:
            magnitudes = np.sqrt(np.square(batch, dtype=np.float64).reshape(len(batch), -1).mean(1))
            for limit in self.large_counts:
                self.large_counts[limit] += int((magnitudes > limit).sum())


class InitialSamples:
    """Statistics of a model's first steps in one env.

    :param env_count: The env's ``num_envs``
    :ivar observations: For each source, such as ``"policy"``, the statistics of each array of the observation
    :ivar actions: One batch of unclipped actions per step
    :ivar rewards: One batch per step
    """

    def __init__(self, env_count: int) -> None:
        self.max_step_count = max(_SAMPLED_TIMESTEPS // env_count, _MIN_SAMPLED_STEP_COUNT)
        self.step_count = self.continued_step_count = 0
        self.observations: dict[str, dict[str, ArrayStatistics]] = {}
        self.actions: list[np.ndarray] = []
        self.rewards: list[np.ndarray] = []

    def add_observations(self, source: str, space: spaces.Space[object], value: object, is_batch: bool = True) -> None:
        """Include the numeric arrays of an observation, or of a batch of them.

        :param source: Where the value was seen
        :param space: The space that it should belong to
        """
        if source not in self.observations:
            subspaces = iterate_leaves(space, "observation")
            self.observations[source] = {label: ArrayStatistics(leaf) for label, leaf in subspaces if leaf.dtype}
        statistics = self.observations[source]
        leaves = [("observation", value)] if isinstance(value, np.ndarray) else iterate_leaves(value, "observation")
        for label, leaf in leaves:
            if label in statistics and isinstance(leaf, (np.ndarray, np.generic, list, int, float)):
                array = np.asarray(leaf)
                statistics[label].add_batch(array[:MAX_SAMPLED_ENV_COUNT] if is_batch and array.ndim else array[None])

    def iterate_statistics(self, source: str) -> Iterator[tuple[str, ArrayStatistics]]:
        """Yield the label and the current statistics of each array that ``source`` has given."""
        for label, statistics in self.observations.get(source, {}).items():
            statistics.update()
            if statistics.row_count:
                yield label, statistics


class FaultSteps:
    """Counts at which step of an episode its first fault occurs.

    :ivar counts: The number of episodes for each ``(kind of fault, step of the episode)``
    :ivar env_indices: The envs in which those episodes ran
    """

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, int]] = Counter()
        self.env_indices: set[int] = set()
        self.clear_episodes()

    def clear_episodes(self) -> None:
        """Treat the start of the running episodes as unknown."""
        # NaN for an episode whose start is unknown, or whose first fault has been counted.
        self._start_steps: np.ndarray | None = None
        self._step_count = 0

    def add_step(self, faults: Iterable[tuple[str, int]], dones: np.ndarray) -> None:
        """Include one step of all envs.

        :param faults: The kind and the env index of each new fault
        :param dones: Which envs have ended an episode
        """
        if self._start_steps is None or len(self._start_steps) != len(dones):
            self._start_steps = np.full(len(dones), np.nan)
        self._step_count += 1
        for kind, env_index in faults:
            if env_index < len(dones) and not np.isnan(self._start_steps[env_index]):
                self.counts[kind, self._step_count - int(self._start_steps[env_index])] += 1
                self.env_indices.add(env_index)
                self._start_steps[env_index] = np.nan
        self._start_steps[np.asarray(dones, bool)] = self._step_count


@dataclass
class ScheduleHistory:
    """The logged values of a model's schedules. A schedule is the user's code, so it is never called.

    :ivar lr_schedule: The object that the history belongs to
    :ivar initial_learning_rate: Its first value, if that is known
    :ivar calls: For each of the first calls of ``learn`` that ran to their end, the first and last value of each key
    """

    lr_schedule: object = None
    initial_learning_rate: float | None = None
    calls: list[dict[str, tuple[float, float]]] = field(default_factory=list)
    _current_call: dict[str, tuple[float, float]] = field(default_factory=dict)

    def add_update(self, logs: Mapping[str, Any]) -> None:
        """Include the log values of one update."""
        if len(self.calls) == _LOOP_CALL_COUNT:
            return
        for key in _SCHEDULE_KEYS:
            if isinstance(value := logs.get(key), float):
                self._current_call[key] = self._current_call.get(key, (value,))[0], value

    def end_call(self, lr_schedule: object, is_complete: bool) -> None:
        """End a call of ``learn``.

        :param lr_schedule: The model's current schedule. The history restarts if it has been replaced.
        :param is_complete: Whether the call reached ``total_timesteps``
        """
        call, self._current_call = self._current_call, {}
        if lr_schedule is not self.lr_schedule:
            self.lr_schedule, self.initial_learning_rate, self.calls = lr_schedule, None, []
        if call and is_complete:
            self.calls.append(call)

    @property
    def is_loop(self) -> bool:
        """Whether there have been enough calls for a loop. Continuing a run once is not a loop."""
        return len(self.calls) == _LOOP_CALL_COUNT
