"""Lossless storage of the observations and next observations of a replay buffer, with shared frames stored once."""

from __future__ import annotations

from typing import Any

import numpy as np

from sb3_safe.buffers.stack_layout import StackLayout, compare_frames


class FrameStore:
    """Stores each stack as a list of frame IDs. Frames are shared only after their bytes have compared equal.

    Each ``write`` puts the newest frame of every next observation into a ring, which has ``stack_size`` more rows than
    the buffer, since a frame stays in use for that many steps. These have the IDs from 0 up. Any other frame that
    cannot be shared, as at the start of an episode, is an *extra frame*. It has a negative ID, and is deleted when the
    ring row that was written with it is overwritten.

    :param layout: How an observation divides into frames
    :param dtype: The type of its elements
    :param row_count: The number of rows of the buffer
    :param env_count: The number of transitions in a row
    """

    def __init__(self, layout: StackLayout, dtype: np.dtype[Any], row_count: int, env_count: int) -> None:
        self.layout, self.dtype, self.row_count, self.env_count = layout, dtype, row_count, env_count
        self._ring_row_count = row_count + layout.stack_size
        self._max_extra_frames_per_row = 2 * layout.stack_size * env_count
        id_dtype = np.int32 if self._ring_row_count * self._max_extra_frames_per_row < 2**31 else np.int64
        self._ring = np.zeros((self._ring_row_count * env_count, layout.frame_size), dtype)
        self._extra_frames: dict[int, list[np.ndarray]] = {}
        # Index 0 holds the observations and index 1 the next observations.
        self._frame_ids = np.zeros((2, row_count, env_count, layout.stack_size), id_dtype)
        self._write_count = 0
        self._previous_row = 0
        self._previous_stacks: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        """The bytes that a full store takes, with the extra frames that it has now."""
        extra_frame_count = sum(map(len, self._extra_frames.values()))
        return self._ring.nbytes + self._frame_ids.nbytes + extra_frame_count * self._ring[0].nbytes

    def write(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> None:
        """Store one transition per env. Rows must be written in cyclic order.

        :param next_observations: The caller must not modify this array afterwards
        """
        stacks, next_stacks = self.layout.split(observations), self.layout.split(next_observations)
        ring_row = self._write_count % self._ring_row_count
        self._extra_frames.pop(ring_row, None)

        ids = self._frame_ids[1, self._previous_row].copy()
        if self._previous_stacks is None:
            is_stored = np.zeros(ids.shape, bool)
        else:
            is_stored = compare_frames(stacks, self._previous_stacks)
        self._add_extra_frames(ring_row, stacks, ids, is_stored)

        next_ids, ring_start = np.empty_like(ids), ring_row * self.env_count
        next_ids[:, :-1] = ids[:, 1:]
        next_ids[:, -1] = np.arange(ring_start, ring_start + self.env_count)
        self._ring[ring_start : ring_start + self.env_count] = next_stacks[:, -1]
        self._add_extra_frames(ring_row, next_stacks, next_ids, compare_frames(next_stacks[:, :-1], stacks[:, 1:]))

        self._frame_ids[0, row], self._frame_ids[1, row] = ids, next_ids
        self._previous_row, self._previous_stacks = row, next_stacks
        self._write_count += 1

    def _add_extra_frames(self, ring_row: int, stacks: np.ndarray, ids: np.ndarray, is_stored: np.ndarray) -> None:
        """Store each frame for which ``is_stored`` is False, and write its ID into ``ids``."""
        if is_stored.all():
            return
        extra_frames = self._extra_frames.setdefault(ring_row, [])
        for env_index, position in np.argwhere(~is_stored).tolist():
            frame = stacks[env_index, position]
            # The padding at the start of an episode repeats one frame.
            if not (extra_frames and compare_frames(frame, extra_frames[-1])):
                extra_frames.append(frame.copy())
            ids[env_index, position] = ~(ring_row * self._max_extra_frames_per_row + len(extra_frames) - 1)

    def read(self, is_next: bool, key: tuple[Any, ...]) -> np.ndarray:
        """Return a new array of stacks.

        :param is_next: Whether to read the next observations
        :param key: A NumPy index into the two axes ``(row_count, env_count)``
        """
        ids = self._frame_ids[int(is_next)][key]
        flat_ids = ids.ravel()
        # "clip" reads frame 0 for the negative IDs, which are filled in below.
        frames = self._ring.take(flat_ids, axis=0, mode="clip")
        extra_indices = np.flatnonzero(flat_ids < 0)
        for index, extra_id in zip(extra_indices.tolist(), flat_ids[extra_indices].tolist(), strict=True):
            ring_row, position = divmod(~extra_id, self._max_extra_frames_per_row)
            frames[index] = self._extra_frames[ring_row][position]
        return self.layout.join(frames.reshape(*ids.shape, self.layout.frame_size))

    def clear_rows(self) -> None:
        """Discard all transitions."""
        self._frame_ids[:] = 0
        self._extra_frames.clear()
        self._write_count, self._previous_stacks = 0, None

    def __getstate__(self) -> dict[str, Any]:
        used_length = self._write_count * self.env_count
        # Unpickling copies a trimmed ring. Up to half of the ring, both copies together fit in its full size.
        return {**vars(self), "_ring": self._ring[:used_length] if 2 * used_length < len(self._ring) else self._ring}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if len(self._ring) < (full_length := self._ring_row_count * self.env_count):
            self._ring = np.zeros((full_length, self.layout.frame_size), self.dtype)
            self._ring[: len(state["_ring"])] = state["_ring"]
