"""Copies between the host and a device, in as few transfers as possible."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch as th
from torch import Tensor

# The tensors to copy to the host. If they have been packed into one, also the shape, dtype and byte offset of each.
Download = tuple[tuple[Tensor, ...], tuple[tuple[th.Size, np.dtype, int], ...] | None]


def prepare_download(*tensors: Tensor) -> Download:
    """Pack tensors on an accelerator for one transfer. In a captured function this is part of the graph.

    :param tensors: Tensors of any shapes and dtypes
    """
    if len(tensors) == 1 or any(tensor.is_cpu for tensor in tensors):
        return tensors, None
    pairs = zip(tensors, get_packed_offsets(tensors), strict=True)
    layouts = tuple((tensor.shape, _get_numpy_dtype(tensor.dtype), offset) for tensor, offset in pairs)
    return (pack_tensors([tensor.detach() for tensor in tensors]),), layouts


@cache
def _get_numpy_dtype(dtype: th.dtype) -> np.dtype:
    return th.empty(0, dtype=dtype, device="cpu").numpy().dtype


def pack_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Return the bytes of tensors in one vector, at the offsets that :func:`get_packed_offsets` gives.

    :param tensors: Tensors on one device
    """
    return th.cat([tensors[index].contiguous().flatten().view(th.uint8) for index in _sort_by_item_size(tensors)])


def get_packed_offsets(tensors: Sequence[Tensor]) -> list[int]:
    """Return the byte offset of each tensor in the result of :func:`pack_tensors`.

    :param tensors: Tensors on one device
    """
    offsets, offset = [0] * len(tensors), 0
    for index in _sort_by_item_size(tensors):
        offsets[index], offset = offset, offset + tensors[index].nbytes
    return offsets


def _sort_by_item_size(tensors: Sequence[Tensor]) -> list[int]:
    """With the widest dtype first, every tensor is aligned without padding."""
    return sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)
