"""The representation of a captured graph: memory blocks, views of them, and the nodes that read and write them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch as th
from torch import Tensor

from sb3_safe.compat import torch_internals

# What a graph is launched with: tensors, arrays that are still on the host, and numbers.
Input = Tensor | np.ndarray | float
TensorFunction = Callable[[list[Tensor]], list[Tensor]]
Kernel = Callable[[], object]


@dataclass(eq=False)
class Block:
    """One allocation.

    :ivar is_external: Whether it comes from outside the graph, as a weight or an input does.
        Any other block is scratch memory, and has no ``storage`` until the graph is compiled.
    :ivar offset: The index of its first byte in ``storage``
    """

    nbytes: int
    storage: th.UntypedStorage | None
    is_external: bool
    offset: int = 0

    def get_address(self) -> int:
        """Return the address of the first byte. Blocks that reuse the same memory have the same one."""
        assert self.storage is not None
        return self.storage.data_ptr() + self.offset

    def get_bytes(self) -> Tensor:
        """Return the memory as a vector of bytes."""
        return View(self, th.uint8, (self.nbytes,), (1,), 0).get_tensor()


@dataclass(frozen=True)
class View:
    """A tensor, as a layout over a block."""

    block: Block
    dtype: th.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def get_tensor(self) -> Tensor:
        """Return the tensor. Its block must have memory."""
        storage, offset = self.block.storage, self.offset + self.block.offset // self.dtype.itemsize
        assert storage is not None
        return th.empty(0, dtype=self.dtype, device=storage.device).set_(storage, offset, self.shape, self.stride)


class Operation(NamedTuple):
    """One ATen operation, with a :class:`View` in place of each tensor.

    :ivar unread: Results that a kernel need not compute, such as the indices of a maximum
    """

    op: torch_internals.Op
    args: tuple[object, ...]
    kwargs: dict[str, object]
    results: list[View | None]
    reads: set[Block]
    writes: set[Block]
    unread: frozenset[Block] = frozenset()

    @property
    def name(self) -> str:
        """The name without its overload, such as ``add_``."""
        return self.op.overloadpacket.__name__

    @property
    def is_random(self) -> bool:
        """Whether it draws from torch's generator."""
        return th.Tag.nondeterministic_seeded in self.op.tags

    def estimate_work(self) -> int:
        """Return the approximate number of multiplications or elements."""
        views = [arg for arg in self.args if isinstance(arg, View)]
        if self.name in ("mm", "addmm", "bmm", "baddbmm"):
            return math.prod(views[-2].shape) * views[-1].shape[-1]
        return max((math.prod(view.shape) for view in views), default=0)


class EagerNode(NamedTuple):
    """A Python function that runs on every launch, at its position in the graph.

    :ivar original_indices: For each argument, its index among the graph's inputs and the results of earlier eager
        nodes, if it is one of them. The function then gets that very tensor, and otherwise a copy.
    :ivar may_mutate: Whether the function may write to its arguments
    """

    function: TensorFunction
    args: list[View]
    original_indices: list[int | None]
    results: list[View]
    reads: set[Block]
    writes: set[Block]
    may_mutate: bool


Node = Operation | EagerNode
