"""The mixin that checks a replay buffer's size, and keeps ``FrameStackReplayBuffer`` out of a model's zip."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecFrameStack, is_vecenv_wrapped

from sb3_safe.algorithms.storage import SafeStorage
from sb3_safe.buffers.frame_stack import FrameStackReplayBuffer
from sb3_safe.buffers.memory import compute_buffer_bytes, describe_memory_shortage, format_bytes
from sb3_safe.core.trees import iterate_leaves

# In a zip, this attribute replaces replay_buffer_class=FrameStackReplayBuffer.
_ARCHIVE_KEY = "uses_frame_stack_buffer"
# This one holds the buffer's own gamma, or None if that is the model's.
_GAMMA_KEY = "frame_stack_buffer_gamma"
_SB3_MEMORY_WARNING = "This system does not have apparently enough memory"
_NUMPY_SIZE_ERRORS = ("array is too big", "Maximum allowed dimension exceeded")


class ReplayBufferMixin(SafeStorage, OffPolicyAlgorithm):
    """Reports a replay buffer that cannot fit in memory, and saves a zip that plain SB3 can load."""

    def _setup_model(self) -> None:
        buffer_gamma = vars(self).pop(_GAMMA_KEY, None)
        if vars(self).pop(_ARCHIVE_KEY, False) and self.replay_buffer_class is None:
            self.replay_buffer_class = FrameStackReplayBuffer
            if buffer_gamma is not None:
                self.replay_buffer_kwargs = {**self.replay_buffer_kwargs, "gamma": buffer_gamma}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _SB3_MEMORY_WARNING)
            if self.replay_buffer_class is FrameStackReplayBuffer and self.n_steps > 1:
                # SB3 passes these two only to its own n-step buffer.
                self.replay_buffer_kwargs = {"n_steps": self.n_steps, "gamma": self.gamma, **self.replay_buffer_kwargs}
                warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")
            try:
                super()._setup_model()
            except (MemoryError, ValueError) as error:
                is_allocation_error = isinstance(error, MemoryError) or str(error).startswith(_NUMPY_SIZE_ERRORS)
                if self.replay_buffer is not None or not is_allocation_error:
                    raise
                raise MemoryError(
                    f"{_describe_buffer(self)} cannot be allocated: its observations take about "
                    f"{format_bytes(_estimate_observation_bytes(self))}. {_get_memory_advice(self)}"
                ) from error
        if shortage := describe_memory_shortage(_describe_buffer(self), compute_buffer_bytes(self.replay_buffer)):
            warnings.warn(f"{shortage} {_get_memory_advice(self)}", stacklevel=2)

    def save(self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model. For plain SB3, the zip specifies SB3's equivalent of ``FrameStackReplayBuffer``."""
        if self.replay_buffer_class is not FrameStackReplayBuffer:
            return super().save(path, exclude, include)
        buffer_kwargs, n_steps = self.replay_buffer_kwargs, self.n_steps
        buffer_gamma = getattr(self.replay_buffer, "gamma", None) if buffer_kwargs.get("n_steps", 1) > 1 else None
        vars(self).update({_ARCHIVE_KEY: True, _GAMMA_KEY: None if buffer_gamma == self.gamma else buffer_gamma})
        self.replay_buffer_class, self.n_steps = None, buffer_kwargs.get("n_steps", n_steps)
        self.replay_buffer_kwargs = {
            name: value for name, value in buffer_kwargs.items() if name not in ("n_steps", "gamma")
        }
        try:
            super().save(path, exclude, include)
        finally:
            del vars(self)[_ARCHIVE_KEY], vars(self)[_GAMMA_KEY]
            self.replay_buffer_class, self.n_steps = FrameStackReplayBuffer, n_steps
            self.replay_buffer_kwargs = buffer_kwargs


def _describe_buffer(model: OffPolicyAlgorithm) -> str:
    class_name = getattr(model.replay_buffer_class, "__name__", "The replay buffer")
    return f"{class_name} with buffer_size={model.buffer_size:,}"


def _estimate_observation_bytes(model: OffPolicyAlgorithm) -> float:
    observation_bytes = sum(
        math.prod(space.shape) * np.dtype(space.dtype).itemsize
        for _, space in iterate_leaves(model.observation_space, "")
    )
    if model.replay_buffer_class is FrameStackReplayBuffer:
        return model.buffer_size * observation_bytes / (_get_stack_size(model) or 1)
    return model.buffer_size * observation_bytes * (1 if model.optimize_memory_usage else 2)


def _get_stack_size(model: OffPolicyAlgorithm) -> int | None:
    """Return the number of frames in an observation, if the model's wrappers or its shape show that it is a stack."""
    space = model.observation_space
    if not isinstance(space, spaces.Box):
        return None
    if model.env is not None and is_vecenv_wrapped(model.env, VecFrameStack):
        return int(model.env.stacked_obs.n_stack)  # type: ignore[attr-defined]
    # A third-party VecEnv may have no envs to query.
    with suppress(NotImplementedError, AttributeError, TypeError, IndexError):
        if model.env is not None and model.env.env_is_wrapped(FrameStackObservation)[0]:
            return int(model.env.get_attr("stack_size", 0)[0])
    # ALE stacks along a new first axis. An image with 1 or 3 channels is probably a single frame.
    if len(space.shape) >= 3 and space.shape[0] not in (1, 3) and space.shape[0] < space.shape[1]:
        return space.shape[0]
    return None


def _get_memory_advice(model: OffPolicyAlgorithm) -> str:
    stack_size = _get_stack_size(model)
    if stack_size is None or model.replay_buffer_class not in (ReplayBuffer, NStepReplayBuffer):
        return "Reduce buffer_size."
    copy_count = stack_size * (1 if model.optimize_memory_usage else 2)
    return (
        "Reduce buffer_size, or, for stacked frames, pass replay_buffer_class=sb3_safe.FrameStackReplayBuffer"
        f"{' in place of optimize_memory_usage' if model.optimize_memory_usage else ''}, which stores each frame once "
        f"and needs about {format_bytes(_estimate_observation_bytes(model) / copy_count)}."
    )
