"""How an observation divides into frames, and how that is inferred from transitions."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

_USUAL_STACK_SIZE = 4
_FRAME_ID_BYTES = 4
# The layout is final after this many transitions that distinguish between the candidates.
_REQUIRED_VOTE_COUNT = 32


@dataclass(frozen=True)
class StackLayout:
    """An observation of ``shape`` as ``stack_size`` frames, oldest first, along its first or its last axis."""

    shape: tuple[int, ...]
    stack_size: int
    is_last_axis: bool = False

    @property
    def frame_size(self) -> int:
        """The number of elements in one frame."""
        return math.prod(self.shape) // self.stack_size

    def split(self, observations: np.ndarray) -> np.ndarray:
        """Return a batch of observations as a contiguous array of shape ``(batch, stack_size, frame_size)``."""
        if self.is_last_axis:
            run_length = self.shape[-1] // self.stack_size
            observations = observations.reshape(len(observations), -1, self.stack_size, run_length).swapaxes(1, 2)
        return np.ascontiguousarray(observations).reshape(len(observations), self.stack_size, self.frame_size)

    def join(self, frames: np.ndarray) -> np.ndarray:
        """Invert :meth:`split`, for any number of leading axes."""
        batch_shape = frames.shape[:-2]
        if self.is_last_axis:
            runs = frames.reshape(*frames.shape[:-1], math.prod(self.shape[:-1]), self.shape[-1] // self.stack_size)
            frames = np.stack(list(np.moveaxis(runs, -3, 0)), axis=-2)
        return frames.reshape(*batch_shape, *self.shape)


def compare_frames(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, for each frame, whether its bytes are equal. Unlike ``==``, this distinguishes -0.0 and matches NaN."""
    return (first.view(np.uint8) == second.view(np.uint8)).all(axis=-1)


class LayoutDetector:
    """Finds the layout under which the first transitions take the least memory.

    The shape alone is ambiguous: 12 channels are 4 RGB frames or 12 gray ones. Any layout is lossless.

    :param shape: The shape of one observation
    :param item_size: The bytes per element
    :ivar best_layout: The best candidate so far. Before any transition, it is the one nearest to four frames.
    """

    def __init__(self, shape: tuple[int, ...], item_size: int) -> None:
        axes = {False: shape[0], True: shape[-1]} if len(shape) > 1 else {False: math.prod(shape)}
        stacks = [
            StackLayout(shape, stack_size, is_last_axis)
            for is_last_axis, length in axes.items()
            for stack_size in range(2, length + 1)
            if length % stack_size == 0
        ]
        stacks.sort(key=lambda layout: abs(layout.stack_size - _USUAL_STACK_SIZE))
        self._candidates = [*stacks, StackLayout(shape, 1)]
        self._item_size = item_size
        self._total_bytes = np.zeros(len(self._candidates))
        self._vote_count = 0
        self.best_layout = self._candidates[0]

    @property
    def is_final(self) -> bool:
        """Whether :attr:`best_layout` will no longer change."""
        return self._vote_count >= _REQUIRED_VOTE_COUNT or len(self._candidates) == 1

    def update(self, observations: np.ndarray, next_observations: np.ndarray) -> None:
        """Update :attr:`best_layout` with a batch of transitions.

        :param observations: A batch with one observation per env
        :param next_observations: Their successors
        """
        shifts = np.array([_is_shifted(layout, observations, next_observations) for layout in self._candidates])
        # Blank observations are shifted stacks under every layout.
        shifts = shifts[:, ~shifts.all(axis=0)]
        if not shifts.size:
            return
        self._vote_count += 1
        for index, layout in enumerate(self._candidates):
            frame_counts = np.where(shifts[index], 1, layout.stack_size)
            id_bytes = 2 * layout.stack_size * _FRAME_ID_BYTES
            self._total_bytes[index] += (frame_counts * layout.frame_size * self._item_size + id_bytes).sum()
        self.best_layout = self._candidates[self._total_bytes.argmin()]


def _is_shifted(layout: StackLayout, observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
    matches = compare_frames(layout.split(observations)[:, 1:], layout.split(next_observations)[:, :-1])
    return np.asarray(matches.all(axis=1))
