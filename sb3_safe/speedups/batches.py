"""Faster ways to draw the same batches from unmodified buffers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch as th
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.buffers import BaseBuffer, RolloutBuffer
from torch import Tensor

from sb3_safe.buffers.frame_stack import FrameStackReplayBuffer
from sb3_safe.compat.patching import Patches, has_unmodified_methods, is_overridden
from sb3_safe.core.trees import find_instances, map_leaves, replace_instances
from sb3_safe.core.types import Batch, Batches

_RECURRENT = (RecurrentRolloutBuffer, RecurrentDictRolloutBuffer)
_SUPPORTED = (
    *_RECURRENT,
    *(buffers.RolloutBuffer, buffers.DictRolloutBuffer, MaskableRolloutBuffer, MaskableDictRolloutBuffer),
    *(buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer),
)
# One gather serves several minibatches. On the CPU its result should stay in the cache.
_CPU_GATHER_BYTES = 1 << 20
_DEVICE_GATHER_BYTES = 1 << 26
# The largest share of a device's free memory that a rollout may take.
_MAX_MEMORY_SHARE = 0.25


def is_supported_buffer(buffer: BaseBuffer) -> bool:
    """Return whether sampling runs no user-defined code, and gathers each array anew.

    :param buffer: A rollout buffer or a replay buffer
    """
    if type(buffer) is FrameStackReplayBuffer:
        return has_unmodified_methods(buffer, "sample", "to_torch") and not is_overridden(buffer, "_get_samples")
    return type(buffer) in _SUPPORTED and has_unmodified_methods(buffer, "get", "sample", "_get_samples", "to_torch")


def skip_copies(buffer: BaseBuffer, patches: Patches, accepts_arrays: bool) -> None:
    """Let a supported buffer's samples reach the device without a second copy, and without waiting for it.

    :param buffer: The buffer
    :param patches: Reverts the change
    :param accepts_arrays: Whether the caller uploads arrays itself, so that samples for a GPU may stay on the host
    """
    converter: Callable[[np.ndarray], object]
    if buffer.device.type == "cpu":
        converter = th.from_numpy
    elif buffer.device.type == "cuda":
        converter = np.asarray if accepts_arrays else partial(upload_array, device=buffer.device)
    else:
        return
    patches.set(buffer, "to_torch", converter)


def create_device_sampler(buffer: BaseBuffer) -> Callable[..., Batch] | None:
    """Return a function that gathers minibatches on the GPU, if the rollout fits there.

    :param buffer: A supported rollout buffer that is not recurrent
    """
    if buffer.device.type != "cuda" or not _fits_on_device(buffer):
        return None
    return _DeviceRollout(buffer.device).get_samples


def upload_array(array: np.ndarray, device: th.device) -> Tensor:
    """Copy an array to a CUDA device. The copy has read pageable memory when it returns, and waits for no kernel.

    :param array: The array
    :param device: The device
    """
    return th.from_numpy(array).to(device, non_blocking=True)


class _DeviceRollout:
    """Uploads a rollout once, and gathers each minibatch on the device."""

    def __init__(self, device: th.device) -> None:
        self._device = device
        self._samples: Batch = None

    def get_samples(self, get_host_samples: Callable[..., Batch], indices: np.ndarray) -> Batch:
        if self._samples is None:
            self._samples = get_host_samples(slice(None))
        device_indices = upload_array(indices, self._device)
        return map_leaves(lambda column: column.index_select(0, device_indices), self._samples, Tensor)


def _fits_on_device(buffer: BaseBuffer) -> bool:
    nbytes = _count_observation_bytes(buffer)
    return nbytes <= _DEVICE_GATHER_BYTES or nbytes <= _MAX_MEMORY_SHARE * th.cuda.mem_get_info(buffer.device)[0]


def _count_observation_bytes(buffer: BaseBuffer) -> int:
    return sum(array.nbytes for array in find_instances(vars(buffer)["observations"], np.ndarray))


def iterate_in_few_gathers(buffer: RolloutBuffer, draw: Callable[[int | None], Batches], size: int | None) -> Batches:
    """Yield what ``draw(size)`` does, as slices of larger minibatches in the same order.

    :param buffer: A supported buffer
    :param draw: Yields its minibatches of a given size
    :param size: The number of samples in a minibatch, or None for all
    """
    sample_count = buffer.buffer_size * buffer.n_envs
    if size is None or size >= sample_count or isinstance(buffer, _RECURRENT):
        yield from draw(size)
        return
    gather_bytes = _CPU_GATHER_BYTES if buffer.device.type == "cpu" else _DEVICE_GATHER_BYTES
    minibatch_bytes = size * (_count_observation_bytes(buffer) // sample_count)
    for samples, indices in draw(size * max(gather_bytes // minibatch_bytes, 1)):
        columns = [tensor.split(size) for tensor in find_instances(samples, Tensor)]
        is_flat = len(columns) == len(samples) and th.is_tensor(samples[0])
        for index, tensors in enumerate(zip(*columns, strict=True)):
            batch = samples._make(tensors) if is_flat else replace_instances(samples, Tensor, list(tensors))
            yield batch, indices[index * size : (index + 1) * size]
