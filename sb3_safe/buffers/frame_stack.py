"""A replay buffer that stores each frame of stacked observations once."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe.buffers.frame_store import FrameStore
from sb3_safe.buffers.memory import describe_memory_shortage, format_bytes
from sb3_safe.buffers.stack_layout import LayoutDetector, StackLayout

_NEGLIGIBLE_BYTES = 100 * 2**20


class ObservationStorage:
    """A :class:`FrameStore` whose layout follows the first transitions.

    :ivar store: The current store
    :ivar next_row: The row that the next ``append`` must write
    """

    def __init__(self, space: spaces.Box, row_count: int, env_count: int) -> None:
        dtype = np.dtype(space.dtype)
        self._detector = LayoutDetector(space.shape, dtype.itemsize)
        self.store = FrameStore(self._detector.best_layout, dtype, row_count, env_count)
        self._initial_layout = self.store.layout
        self.next_row = self._used_row_count = 0

    @property
    def nbytes(self) -> int:
        """The bytes that the store takes when it is full."""
        return self.store.nbytes

    def append(self, observations: np.ndarray, next_observations: np.ndarray) -> None:
        """Store one row. The arguments are cast and broadcast as in an assignment to SB3's arrays."""
        observations, next_observations = self._convert(observations), self._convert(next_observations)
        if not self._detector.is_final:
            self._detector.update(observations, next_observations)
            if self._detector.best_layout != self.store.layout:
                self._change_layout(self._detector.best_layout)
            if self._detector.is_final and self.store.layout.stack_size < self._initial_layout.stack_size:
                self._warn_if_inefficient()
        self.store.write(self.next_row, observations, next_observations)
        self.next_row = (self.next_row + 1) % self.store.row_count
        self._used_row_count = min(self._used_row_count + 1, self.store.row_count)

    def clear(self) -> None:
        """Discard all rows."""
        self.store.clear_rows()
        self.next_row = self._used_row_count = 0

    def _convert(self, observations: np.ndarray) -> np.ndarray:
        batch = np.empty((self.store.env_count, *self.store.layout.shape), self.store.dtype)
        batch[:] = observations
        return batch

    def _change_layout(self, layout: StackLayout) -> None:
        old_store = self.store
        new_store = FrameStore(layout, old_store.dtype, old_store.row_count, old_store.env_count)
        for offset in range(-self._used_row_count, 0):
            row = (self.next_row + offset) % old_store.row_count
            new_store.write(row, old_store.read(False, (row,)), old_store.read(True, (row,)))
        self.store = new_store

    def _warn_if_inefficient(self) -> None:
        """Warn if the detected layout takes much more memory than the one that the shape suggested."""
        store = self.store
        subject = f"FrameStackReplayBuffer with buffer_size={store.row_count * store.env_count:,}"
        if shortage := describe_memory_shortage(subject, store.nbytes):
            warnings.warn(f"{shortage} Reduce buffer_size.", stacklevel=2)
        elif store.layout.stack_size == 1 and store.nbytes > _NEGLIGIBLE_BYTES:
            warnings.warn(
                f"{subject} found no frames to share in observations of shape {store.layout.shape}. It stores them "
                f"whole, in {format_bytes(store.nbytes)}. Make frame stacking the last wrapper that changes them.",
                stacklevel=2,
            )


class StackedObservationArray:
    """A read-only replacement for SB3's ``observations`` or ``next_observations`` array. Indexing returns a copy."""

    def __init__(self, storage: ObservationStorage, is_next: bool) -> None:
        self._storage, self._is_next = storage, is_next
        store = storage.store
        self.shape, self.dtype = (store.row_count, store.env_count, *store.layout.shape), store.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        key = key if isinstance(key, tuple) else (key,)
        if key[-1] is Ellipsis:
            key = key[:-1]
        # A boolean mask may cover the row axis and the env axis at once.
        is_joint_mask = bool(key) and np.ndim(key[0]) == 2 and np.asarray(key[0]).dtype == bool
        row_key, element_key = (key[:1], key[1:]) if is_joint_mask else (key[:2], key[2:])
        if any(part is Ellipsis or part is None for part in row_key) or not all(
            isinstance(part, slice) for part in element_key
        ):
            raise IndexError("Index the rows and envs first, and the result afterwards: array[rows, envs][..., 0].")
        stacks = self._storage.store.read(self._is_next, row_key)
        return stacks[(..., *element_key, *[slice(None)] * (self.ndim - 2 - len(element_key)))]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class FrameStackReplayBuffer(ReplayBuffer):
    """A ``replay_buffer_class`` that stores each frame of stacked observations once.

    Its samples and its use of the random generator are those of SB3's buffer, bit for bit, for any observations. The
    stacking axis and the number of frames are inferred from the first transitions. Its other parameters are
    ``ReplayBuffer``'s.

    :param n_steps: Above 1, sample n-step returns as ``NStepReplayBuffer`` does
    :param gamma: The discount factor of those returns
    :raises ValueError: If ``observation_space`` is not a ``Box``, or with ``optimize_memory_usage=True``
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        if not isinstance(observation_space, spaces.Box):
            raise ValueError(
                f"FrameStackReplayBuffer needs a Box observation space, not {type(observation_space).__name__}. "
                "Omit replay_buffer_class."
            )
        if optimize_memory_usage:
            raise ValueError(
                "FrameStackReplayBuffer already shares frames between consecutive transitions. Omit "
                "optimize_memory_usage=True."
            )
        # With an empty space, SB3 allocates every array except the two that are replaced below.
        empty_space = spaces.Box(0, 1, (0,))
        super().__init__(buffer_size, empty_space, action_space, device, n_envs, False, handle_timeout_termination)
        self.observation_space, self.obs_shape = observation_space, observation_space.shape
        self.n_steps, self.gamma = n_steps, gamma
        self.observation_storage = ObservationStorage(observation_space, self.buffer_size, n_envs)
        self.observations = StackedObservationArray(self.observation_storage, False)  # type: ignore[assignment]
        self.next_observations = StackedObservationArray(self.observation_storage, True)  # type: ignore[assignment]

    def add(
        self,
        obs: np.ndarray,
        next_obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        row = self.pos
        if row != self.observation_storage.next_row:
            raise RuntimeError(
                f"pos was changed from {self.observation_storage.next_row} to {row}, but FrameStackReplayBuffer "
                "must be filled in order. Call reset() to empty it."
            )
        self.actions[row] = np.reshape(action, self.actions.shape[1:])
        self.rewards[row], self.dones[row] = reward, done
        if self.handle_timeout_termination:
            self.timeouts[row] = [info.get("TimeLimit.truncated", False) for info in infos]
        self.observation_storage.append(obs, next_obs)
        self.pos = self.observation_storage.next_row
        self.full = self.full or self.pos == 0

    def reset(self) -> None:
        super().reset()
        self.observation_storage.clear()

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> ReplayBufferSamples:
        sb3_class: Any = NStepReplayBuffer if self.n_steps > 1 else ReplayBuffer
        return sb3_class._get_samples(self, batch_inds, env)
