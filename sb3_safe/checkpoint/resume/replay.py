"""A replay buffer in a checkpoint. Its rows are written from and read into its own memory, without a copy."""

from __future__ import annotations

import copy
import enum
import pickle
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_safe.checkpoint.pickles import unpickle
from sb3_safe.checkpoint.resume.checksums import SCALAR_TYPES
from sb3_safe.compat.patching import suspend_patches
from sb3_safe.core.trees import iterate_leaves

_ROW_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
_PROCESS_ATTRIBUTES = {"env", "device", "observation_space", "action_space"}
_FILE_NAME = "replay_buffer.pkl"


def _iterate_arrays(buffer: ReplayBuffer, names: list[str]) -> Iterator[np.ndarray]:
    for name in names:
        yield from (array for _, array in sorted(iterate_leaves(getattr(buffer, name), ""), key=lambda leaf: leaf[0]))


def _iterate_used_memory(buffer: ReplayBuffer, names: list[str]) -> Iterator[memoryview]:
    # One more row is in use with optimize_memory_usage.
    return (array[: buffer.size() + 1].reshape(-1).view(np.uint8).data for array in _iterate_arrays(buffer, names))


def write_replay_buffer(directory: Path, buffer: ReplayBuffer) -> None:
    """Write a pickle of the buffer without its rows, and after it the bytes of the rows that are in use."""

    def has_rows(array: object) -> bool:
        shape = (buffer.buffer_size, buffer.n_envs)
        return isinstance(array, np.ndarray) and array.shape[:2] == shape and array.flags.carray and array.dtype != "O"

    names = [
        name for name in _ROW_ARRAYS if all(has_rows(leaf) for _, leaf in iterate_leaves(vars(buffer).get(name), ""))
    ]
    with suspend_patches(buffer):
        without_rows = copy.copy(buffer)
    without_rows.__dict__ = {key: value for key, value in vars(without_rows).items() if key not in names}
    with (directory / _FILE_NAME).open("wb") as file:
        # Protocol 5 writes an array straight from its own memory.
        pickle.dump((without_rows, names), file, protocol=5)
        file.writelines(_iterate_used_memory(buffer, names))


def read_replay_buffer(directory: Path, buffer: ReplayBuffer, keep_settings: bool) -> bool:
    """Fill a buffer of the same type and size, and return whether the directory had one.

    :param keep_settings: Whether the buffer's own scalar settings are kept, such as the ``gamma`` of n-step returns
    """
    if not (directory / _FILE_NAME).exists():
        return False
    with (directory / _FILE_NAME).open("rb") as file:
        saved, names = unpickle(file)
        for key, value in vars(saved).items():
            is_setting = isinstance(value, (*SCALAR_TYPES, enum.Enum)) and key not in ("pos", "full")
            if key not in {*names, *_PROCESS_ATTRIBUTES} and not (is_setting and keep_settings):
                setattr(buffer, key, value)
        if vars(saved).keys() & names:
            # Format 1 has the rows in the pickle.
            for array, rows in zip(_iterate_arrays(buffer, names), _iterate_arrays(saved, names), strict=True):
                array[: len(rows)] = rows
            return True
        is_filled = all(file.readinto(memory) == len(memory) for memory in _iterate_used_memory(buffer, names))
        if not is_filled or file.read(1):
            raise ValueError(f"The replay buffer in {directory} has other shapes or types than this model's.")
    return True
