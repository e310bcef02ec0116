"""A faster way for ``VecFrameStack`` to shift its frames. It gives the same result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from sb3_safe.compat.patching import Replacement
from sb3_safe.core.wrappers import get_vec_layers

T = TypeVar("T")


def iterate_frame_stack_replacements(env: VecEnv) -> Iterator[Replacement]:
    """Yield a faster ``update`` for each ``VecFrameStack`` that stacks along the last axis.

    :param env: The outermost layer of a VecEnv
    """
    for layer in get_vec_layers(env):
        stack = layer.stacked_obs if type(layer) is VecFrameStack else None
        if type(stack) is StackedObservations and hasattr(stack, "stacked_obs") and not stack.channels_first:
            yield stack, "update", partial(_push_frames, stack)


def _push_frames(
    stack: StackedObservations[np.ndarray],
    update: Callable[..., T],
    observations: np.ndarray,
    dones: np.ndarray,
    infos: object,
) -> T | tuple[np.ndarray, object]:
    """``np.roll`` moves a short last axis byte by byte. Shifting the whole array does the same in one copy."""
    old = stack.stacked_obs
    if np.any(dones) or not old.flags.c_contiguous:
        return update(observations, dones, infos)
    depth, new = observations.shape[-1], np.empty_like(old)
    new.ravel()[:-depth] = old.ravel()[depth:]
    new[..., -depth:] = observations
    stack.stacked_obs = new
    return new, infos
