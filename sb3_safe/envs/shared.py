"""The shared memory into which the workers of a ``SafeSubprocVecEnv`` write their steps."""

from __future__ import annotations

import math
import mmap
import os
import pickle
import sys
import tempfile
import uuid
from collections import OrderedDict
from contextlib import suppress
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import Any, SupportsFloat

import numpy as np
from gymnasium import Space
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs
from stable_baselines3.common.vec_env.util import dict_to_obs, obs_space_info

from sb3_safe.core.types import Info

# The shape and dtype of each component of an observation.
Layout = dict[Any, tuple[tuple[int, ...], np.dtype[Any]]]
# The capacity for a terminal step's pickled info, besides its observation. Unused pages take no physical memory.
_TERMINAL_INFO_BYTES = 2**16


def get_layout(space: Space[object]) -> Layout:
    """Return the layout of a space. It is empty if the space is nested or has no fixed shape."""
    try:
        keys, shapes, dtypes = obs_space_info(space)
    except (NotImplementedError, AssertionError):
        return {}
    layout = {key: (shapes[key], np.dtype(dtypes[key])) for key in keys}
    return {} if any(shape is None or dtype.hasobject for shape, dtype in layout.values()) else layout


def _create_anonymous_memory() -> Connection | str:
    """Return a handle to unsized memory outside ``/dev/shm``, which is freed when its last process exits.

    A ``Connection`` is the only kind of file descriptor that every start method can pass to a child.
    """
    if sys.platform == "win32":
        return f"sb3_safe-{uuid.uuid4().hex}"
    with suppress(AttributeError, OSError):
        return Connection(os.memfd_create("sb3_safe"))  # type: ignore[attr-defined]
    with tempfile.TemporaryFile() as file:
        return Connection(os.dup(file.fileno()))


class SharedBatch:
    """One row for each env, in the dtypes of ``DummyVecEnv``. Each process calls ``open`` once the layout is known.

    :ivar is_running: Whether the worker is executing a command for the env
    :ivar call_start_times: The ``time.monotonic()`` at which the env's latest step, reset or other call started
    :ivar terminal_info_sizes: The size of the pickle from ``save_terminal_step``, or 0 if this step has saved none
    """

    def __init__(self, memory: Connection | str | None, env_count: int) -> None:
        self.memory, self.env_count, self.closed = memory or _create_anonymous_memory(), env_count, False
        self.layout: Layout = {}
        self._allocate_private_arrays()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedBatch, (self.memory, self.env_count)

    def _allocate_private_arrays(self) -> None:
        self.is_running, self.call_start_times, self.dones, self.rewards = np.zeros((4, self.env_count))
        self.terminal_info_sizes, self._terminal_rewards, self._terminal_infos = np.zeros((3, self.env_count))
        self._observations: dict[Any, np.ndarray] = {}

    def open(self, layout: Layout) -> None:
        """Map the shared memory."""
        self.layout = layout
        observation_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        rows: list[tuple[tuple[int, ...], np.dtype[Any]]] = [
            *(((), np.dtype(dtype)) for dtype in (bool, np.float64, bool, np.float32, np.int64, np.float32)),
            # The factor of 2 allows for a float64 observation in a float32 space.
            ((_TERMINAL_INFO_BYTES + 2 * observation_bytes,), np.dtype(np.uint8)),
            *layout.values(),
        ]
        sizes = (self.env_count * math.prod(shape) * dtype.itemsize for shape, dtype in rows)
        *offsets, total_size = accumulate((size + -size % 64 for size in sizes), initial=0)
        if isinstance(self.memory, str):
            buffer = mmap.mmap(-1, total_size, tagname=self.memory)  # type: ignore[call-arg]
        else:
            os.ftruncate(self.memory.fileno(), total_size)
            buffer = mmap.mmap(self.memory.fileno(), total_size)
        arrays = [
            np.ndarray((self.env_count, *shape), dtype, buffer, offset)
            for (shape, dtype), offset in zip(rows, offsets, strict=True)
        ]
        self.is_running, self.call_start_times, self.dones, self.rewards = arrays[:4]
        self.terminal_info_sizes, self._terminal_rewards, self._terminal_infos = arrays[4:7]
        self._observations = dict(zip(layout, arrays[7:], strict=True))

    def write_row(self, index: int, observation: Any, reward: SupportsFloat, done: bool) -> tuple[Any, Any] | None:
        """Write an env's row. If the observation or reward does not fit, return both, to be sent through the pipe."""
        self.dones[index] = done
        try:
            self.rewards[index] = reward
            for key, rows in self._observations.items():
                value = observation if key is None else observation[key]
                if rows.dtype.kind != "f" and _is_corrupted_by_integer_cast(np.asarray(value)):
                    return observation, reward
                rows[index] = value
        except (ValueError, TypeError, LookupError, OverflowError):
            return observation, reward
        return None if self._observations else (observation, reward)

    def save_terminal_step(self, index: int, reward: SupportsFloat, pickled_info: bytes) -> bool:
        """Store a terminal step where it survives the failure of the worker. Return whether it fits."""
        try:
            self._terminal_rewards[index] = reward
            self._terminal_infos[index].data[: len(pickled_info)] = pickled_info
        except (ValueError, TypeError, OverflowError):
            return False
        self.terminal_info_sizes[index] = len(pickled_info)
        return True

    def load_terminal_step(self, index: int) -> tuple[float, Info] | None:
        """Return the reward and info that ``save_terminal_step`` has stored in the current step, if any."""
        if not (size := self.terminal_info_sizes[index]):
            return None
        return self._terminal_rewards[index], pickle.loads(self._terminal_infos[index, :size].tobytes())

    def copy_observations(self, space: Space[object]) -> VecEnvObs | None:
        """Return a copy of all observations, or None if the layout is empty."""
        copies = OrderedDict((key, rows.copy()) for key, rows in self._observations.items())
        return dict_to_obs(space, copies) if copies else None

    def close(self) -> None:
        """Release the shared memory."""
        self._allocate_private_arrays()
        self.memory, self.closed = "", True


def _is_corrupted_by_integer_cast(value: np.ndarray) -> bool:
    """Return whether a cast would turn an invalid float, such as NaN, into a valid-looking integer."""
    return value.dtype.kind == "f" and not float(np.abs(value).max(initial=0)) < 2.0**64
