"""Apple's MPS has no float64. A policy casts its observations to float32 anyway, so there the host does it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_safe.compat.patching import Patches
from sb3_safe.core.trees import map_leaves
from sb3_safe.guards.base import TrainingContext


def lacks_float64(device: th.device) -> bool:
    """Return whether a device cannot hold float64 tensors.

    :param device: Any device
    """
    if device.type in ("cpu", "cuda"):
        return False
    try:
        th.empty(1, dtype=th.float64, device=device)
    except (TypeError, RuntimeError):
        return True
    return False


def cast_to_float32(value: object) -> Any:
    """Cast each float64 array in an observation to float32.

    :param value: An array, something that converts to one, or a dict of those
    """
    arrays = map_leaves(np.asarray, value)
    return map_leaves(lambda array: array.astype(np.float32) if array.dtype == np.float64 else array, arrays)


def patch_buffer_precision(context: TrainingContext, patches: Patches) -> None:
    """Cast the buffer's samples to float32, if the policy's device needs that.

    :param context: Has the policy and the buffer
    :param patches: Receives the patch
    """
    if hasattr(context.buffer, "to_torch") and lacks_float64(context.policy.device):
        patches.wrap(context.buffer, "to_torch", _cast_and_convert)


def _cast_and_convert(to_torch: Callable[..., object], array: object, *args: object, **kwargs: object) -> object:
    return to_torch(cast_to_float32(array), *args, **kwargs)
