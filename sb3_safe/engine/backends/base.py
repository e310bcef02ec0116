"""The interface of a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import torch as th
from torch import Tensor

from sb3_safe.core.trees import find_instances
from sb3_safe.engine.graph import Block, Input, Operation, View
from sb3_safe.engine.launch import Step

_VALUE_DEPENDENT_TAGS = {th.Tag.data_dependent_output, th.Tag.dynamic_output_shape}
OutputCopier = Callable[[], list[Tensor]]


class Buffers(NamedTuple):
    """The roles of a segment's blocks.

    :ivar constants: They are computed once, during compilation
    :ivar results: They are read after the segment has run
    """

    constants: set[Block]
    results: set[Block]


class Backend(ABC):
    """Compiles the segments of a graph for one device. A segment lies between two eager nodes.

    :param device: The policy's
    :cvar eager_layers: Supported layers that are faster as eager nodes
    :cvar min_reused_bytes: Smaller scratch blocks get memory of their own
    :cvar get_settings: Returns those global settings of torch that a compiled segment no longer follows
    """

    eager_layers: ClassVar[frozenset[type]] = frozenset()
    min_reused_bytes: ClassVar[int] = 0
    get_settings: ClassVar[Callable[[], Hashable]] = staticmethod(tuple)

    def __init__(self, device: th.device) -> None:
        self.device = device

    def supports(self, node: Operation) -> bool:
        """Return whether a graph can hold an operation: no shape and no Python value may depend on a tensor's values.

        :param node: The operation
        """
        if node.op is th.ops.aten.index.Tensor:
            return not any(index.dtype in (th.bool, th.uint8) for index in find_instances(node.args[1], View))
        return node.op.namespace == "aten" and _VALUE_DEPENDENT_TAGS.isdisjoint(node.op.tags)

    @abstractmethod
    def compile(self, segment: list[Operation], buffers: Buffers) -> Step:
        """Return a step that runs a segment. It is run here to be checked, and leaves only scratch memory changed.

        :param segment: The operations, whose blocks all have memory
        :param buffers: The roles of those blocks
        :raises ArithmeticError: If its results differ from torch's
        """

    @abstractmethod
    def bind_inputs(self, inputs: dict[int, tuple[View, Input]]) -> list[Step]:
        """Return steps that copy a launch's list of inputs into the graph's memory, which this may relocate.

        :param inputs: By index in that list, the view to copy to and the value in the capturing call
        """

    @abstractmethod
    def pack_outputs(self, outputs: list[Tensor]) -> tuple[list[Tensor], Callable[[list[Tensor]], OutputCopier]]:
        """Return the tensors for the graph to leave, and a function that makes a copier of the outputs from those.

        :param outputs: Those of the capturing call. Operations on them here become part of the graph.
        """


@contextmanager
def preserve_state(blocks: Iterable[Block], device: th.device) -> Iterator[None]:
    """Restore the contents of some blocks, and the state of torch's generators, on exit.

    :param blocks: The blocks
    :param device: The device that they are on
    """
    copies = [(memory := block.get_bytes(), memory.clone()) for block in blocks]
    try:
        with th.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for memory, copy in copies:
            memory.copy_(copy)
