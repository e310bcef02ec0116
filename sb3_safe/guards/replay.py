"""Keeps dropped steps out of a replay buffer, each of whose rows holds one step of every env."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3_safe.compat.patching import Patches
from sb3_safe.core.health import Health, NumericalError
from sb3_safe.core.trees import iterate_leaves, map_leaves
from sb3_safe.core.values import describe_invalid_value, find_invalid_index
from sb3_safe.guards.env_validator import EnvValidator
from sb3_safe.guards.normalized import NormalizedIntegerGuard

# The arrays that are checked, each with the kind of fault that exempts it when ignored.
_ARRAY_KINDS = {"observations": "observation", "next_observations": "observation", "actions": "", "rewards": "reward"}
_ELEMENTS_PER_CHECK = 1 << 22


class ReplayGuard:
    """Filters what is added to a replay buffer, and checks one that was loaded or assigned.

    :param health: The model's fault records and settings
    :param integer_guard: Has the raw terminal observations of a normalized integer space
    :ivar has_skipped_rows: Whether a step of all envs has ever been dropped, so that the buffer may still be empty
    """

    def __init__(self, health: Health, integer_guard: NormalizedIntegerGuard) -> None:
        self._health, self._integer_guard = health, integer_guard
        self.has_skipped_rows = False
        # Identifies the data that is known to be valid, so that each ``learn`` need not read it all again.
        self._valid_state: tuple[int, int, bool] | None = None

    def store_transition(
        self, store: Callable[..., None], validator: EnvValidator, buffer: BaseBuffer, *args: object, **kwargs: object
    ) -> None:
        """Call SB3's ``_store_transition``, and filter its call of ``buffer.add`` if the step needs that.

        :param store: SB3's method
        :param validator: Provides the mask of the envs whose step was dropped
        :param buffer: The replay buffer
        """
        if validator.recovery.unread_truncations or self._integer_guard.terminal_observations:
            with Patches() as patches:
                self.patch_add(buffer, validator, patches)
                return store(buffer, *args, **kwargs)
        _clear_stale_timeouts(buffer)
        return store(buffer, *args, **kwargs)

    def patch_add(self, buffer: BaseBuffer, validator: EnvValidator, patches: Patches) -> None:
        """Filter each call of ``buffer.add``, whichever code makes it.

        :param buffer: The replay buffer. It needs no other method than ``add``.
        :param validator: Provides the mask of the envs whose step was dropped
        :param patches: Receives the patch
        """
        patches.wrap(buffer, "add", partial(self._add, buffer, validator))

    def _add(
        self, buffer: BaseBuffer, validator: EnvValidator, add: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        _clear_stale_timeouts(buffer)
        dropped = validator.pop_dropped_mask()
        if dropped is None and not self._integer_guard.terminal_observations:
            return add(*args, **kwargs)
        bound = inspect.signature(add).bind(*args, **kwargs)
        transition, add = bound.args[:6], partial(_call_with_extra_arguments, add, bound.args[6:], bound.kwargs)
        self._integer_guard.restore_terminal_observations(transition[1], transition[4])
        if dropped is None:
            return add(*transition)
        truncate_episodes(buffer, np.flatnonzero(dropped).tolist())
        if dropped.all():
            self.has_skipped_rows = True
        else:
            _add_with_substitutes(buffer, dropped, add, transition)

    def check(self, buffer: object, again: bool = False) -> None:
        """Raise ``NumericalError`` if a buffer holds a value that cannot be trained on.

        :param buffer: The model's replay buffer. Anything but a ``BaseBuffer`` passes unchecked.
        :param again: Check it even if it has not changed since the last check
        """
        if not isinstance(buffer, BaseBuffer) or (self._valid_state == _get_state(buffer) and not again):
            return
        for name, kind in _ARRAY_KINDS.items():
            if kind not in self._health.ignored:
                for label, array in iterate_leaves(getattr(buffer, name, None), name):
                    _check_rows(label, array, buffer.size())
        self.mark_valid(buffer)

    def mark_valid(self, buffer: object) -> None:
        """Record that all of a buffer's content has been checked or validated.

        :param buffer: The model's replay buffer
        """
        self._valid_state = _get_state(buffer) if isinstance(buffer, BaseBuffer) else None


def _get_state(buffer: BaseBuffer) -> tuple[int, int, bool]:
    return id(buffer), buffer.pos, buffer.full


def _check_rows(label: str, array: Any, row_count: int) -> None:
    """Check an array in blocks, since ``FrameStackReplayBuffer`` assembles its rows on access."""
    if not isinstance(dtype := getattr(array, "dtype", None), np.dtype) or dtype.kind != "f" or len(array.shape) < 2:
        return
    block_size = max(_ELEMENTS_PER_CHECK // max(math.prod(array.shape[1:]), 1), 1)
    for start in range(0, row_count, block_size):
        block = np.asarray(array[start : min(start + block_size, row_count)])
        if (index := find_invalid_index(block)) is not None:
            position = [start + index[0], *index[1:]]
            raise NumericalError(
                f"The replay buffer's {label}{position} {describe_invalid_value('', '', block, index).state}, in row "
                f"{position[0]} of env {position[1]}. Use a buffer from before the fault, or start with an empty one."
            )


def _call_with_extra_arguments(
    add: Callable[..., None], extra_args: tuple[object, ...], extra_kwargs: dict[str, object], *transition: object
) -> None:
    add(*transition, *extra_args, **extra_kwargs)


def _clear_stale_timeouts(buffer: object) -> None:
    """Without ``handle_timeout_termination``, ``add`` would leave an earlier truncation's flag in the row."""
    if isinstance(buffer, ReplayBuffer) and not buffer.handle_timeout_termination:
        buffer.timeouts[buffer.pos] = 0


def truncate_episodes(buffer: object, env_indices: Sequence[int]) -> None:
    """Mark the last stored step of some envs as a truncation, so that no sample spans it and the next row.

    :param buffer: A replay buffer. Only SB3's and their subclasses are changed.
    :param env_indices: The envs
    """
    if not isinstance(buffer, ReplayBuffer) or not buffer.size():
        return
    row = buffer.pos - 1
    indices = np.asarray(env_indices, dtype=int)
    indices = indices[buffer.dones[row, indices] == 0]
    buffer.dones[row, indices] = True
    # With optimize_memory_usage the next observation is about to be overwritten, so it cannot be bootstrapped from.
    buffer.timeouts[row, indices] = not buffer.optimize_memory_usage
    if isinstance(buffer, HerReplayBuffer):
        for index in indices.tolist():
            buffer._compute_episode_length(index)


def _add_with_substitutes(
    buffer: BaseBuffer, dropped: np.ndarray, add: Callable[..., None], transition: tuple[Any, ...]
) -> None:
    """Add a row in which each dropped step is replaced by a copy of another env's, as an episode of its own.

    A row cannot have a gap. This way the buffer needs no filter when it is sampled, and still works in plain SB3.
    """
    *arrays, infos = transition
    arrays, infos = [map_leaves(np.array, array) for array in arrays], list(infos)
    dones, row = arrays[-1], getattr(buffer, "pos", 0)
    indices, valid_indices = np.flatnonzero(dropped), np.flatnonzero(~dropped)
    sources = valid_indices[(row + np.arange(len(indices))) % len(valid_indices)]
    for _, array in iterate_leaves(tuple(arrays), ""):
        array[indices] = array[sources]
    handles_timeouts, timeouts = getattr(buffer, "handle_timeout_termination", True), []
    for index, source in zip(indices.tolist(), sources.tolist(), strict=True):
        # A termination is stored as terminal. So is a truncation if handle_timeout_termination is False.
        timeouts.append(not dones[source] or (handles_timeouts and bool(infos[source].get("TimeLimit.truncated"))))
        infos[index] = {**infos[source], "TimeLimit.truncated": timeouts[-1]}
    dones[indices] = True
    add(*arrays, infos)
    if isinstance(buffer, ReplayBuffer):
        buffer.timeouts[row, indices] = np.logical_and(timeouts, not buffer.optimize_memory_usage)
    if isinstance(buffer, HerReplayBuffer):
        buffer.ep_length[row, indices] = 0
