"""Inputs and outputs of a graph on an accelerator, where each transfer costs as much as several kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_safe.compat import torch_internals
from sb3_safe.engine.backends.base import Backend, OutputCopier
from sb3_safe.engine.graph import Input, View
from sb3_safe.engine.launch import Step, load_inputs, unpack_outputs
from sb3_safe.engine.transfers import get_packed_offsets, pack_tensors

# A larger array takes longer to copy to the staging buffer than a transfer of its own does.
_MAX_STAGED_BYTES = 1 << 17
# cuBLAS chooses its kernel by the alignment of the operands.
_ALIGNMENT = 256


class DeviceBackend(Backend):
    """Brings small inputs from the host in one transfer, and copies all outputs in one kernel."""

    def bind_inputs(self, inputs: dict[int, tuple[View, Input]]) -> list[Step]:
        staged, large, resident = {}, {}, {}
        for index, (view, value) in inputs.items():
            if isinstance(value, Tensor):
                resident[index] = view.get_tensor()
            elif view.block.nbytes > _MAX_STAGED_BYTES:
                large[index] = view.get_tensor()
            else:
                staged[index] = view
        loaders: list[Step] = [partial(_upload_array, index, target) for index, target in large.items()]
        if staged:
            loaders.append(_StagingBuffer(staged, self.device))
        if resident:
            loaders.append(partial(_copy_tensors, list(resident), list(resident.values())))
        return loaders

    def pack_outputs(self, outputs: list[Tensor]) -> tuple[list[Tensor], Callable[[list[Tensor]], OutputCopier]]:
        if len(outputs) < 2:
            return outputs, lambda tensors: lambda: [tensor.clone() for tensor in tensors]
        dtypes = list(dict.fromkeys(output.dtype for output in outputs))
        layouts = [
            (dtypes.index(each.dtype), each.shape, _get_contiguous_stride(each.shape), offset // each.itemsize)
            for each, offset in zip(outputs, get_packed_offsets(outputs), strict=True)
        ]
        # The whole vector is viewed in each dtype, so its length is a multiple of the widest.
        padding_size = -sum(output.nbytes for output in outputs) % max(dtype.itemsize for dtype in dtypes)
        padding = [outputs[0].new_zeros(padding_size, dtype=th.uint8)] if padding_size else []
        packed = pack_tensors([*outputs, *padding])
        return [packed], lambda tensors: partial(unpack_outputs, tensors[0], dtypes, layouts)


class _StagingBuffer:
    """Moves the blocks of some inputs into one allocation, and fills that from one host buffer.

    The buffer is pageable. A copy from it does not wait for the stream, and has read it by the time that it returns.
    """

    def __init__(self, views: dict[int, View], device: th.device) -> None:
        offsets = np.cumsum(
            [0, *(-(-view.block.nbytes // _ALIGNMENT) * _ALIGNMENT for view in views.values())]
        ).tolist()
        self._host = th.zeros(offsets[-1], dtype=th.uint8, device="cpu")
        self._device = th.zeros(offsets[-1], dtype=th.uint8, device=device)
        self._arrays = []
        for (index, view), offset in zip(views.items(), offsets, strict=False):
            self._device[offset : offset + view.block.nbytes] = view.block.get_bytes()
            view.block.storage, view.block.offset = self._device.untyped_storage(), offset
            host_view = self._host.view(view.dtype).as_strided(view.shape, view.stride, offset // view.dtype.itemsize)
            self._arrays.append((index, host_view.numpy()))

    def __call__(self, values: list[Any]) -> None:
        load_inputs([], self._arrays, values)
        self._device.copy_(self._host, non_blocking=True)


def _get_contiguous_stride(shape: th.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _upload_array(index: int, target: Tensor, values: list[Any]) -> None:
    target.copy_(th.from_numpy(values[index]), non_blocking=True)


def _copy_tensors(indices: list[int], targets: list[Tensor], values: list[Any]) -> None:
    if len(indices) == 1:
        targets[0].copy_(values[indices[0]])
    else:
        torch_internals.foreach_copy(targets, [values[index] for index in indices])
