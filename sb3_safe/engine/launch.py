"""All that a compiled graph runs on each launch. The rest of the engine only builds these steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_safe.engine.gradients import EagerCall
from sb3_safe.engine.graph import Block, EagerNode, Input, Kernel

# It gets the inputs, followed by the results of the eager nodes so far.
Step = Callable[[list[Any]], object]
# It makes a value from a launch's outputs.
Builder = Callable[[list[Tensor]], object]
# The attributes of a distribution, the name of one, and the builder of its value.
StateWriter = tuple[dict[str, object], str, Builder]
# An input that a function finds on an object: a dict, and its key there.
Slot = tuple[dict[str, Any], str]
# Where an output is in a vector of bytes: the index of its dtype, and the arguments of as_strided.
Layout = tuple[int, th.Size, tuple[int, ...], int]


@dataclass
class CompiledGraph:
    """A function as a list of steps on fixed memory.

    :ivar slots: The inputs that are not among the function's arguments
    :ivar steps: They load the inputs, and then run the segments and the eager nodes in turn
    :ivar eager_calls: The functions of the eager nodes, which hold an autograd graph during a launch
    :ivar copy_outputs: Returns the outputs in memory that is not the graph's own
    :ivar state_writers: They leave on the action distributions what the function would
    :ivar gradients: Each weight that the graph steps, with the memory of its gradient
    :ivar build_result: Gives the outputs the structure of the function's result
    """

    slots: list[Slot]
    steps: list[Step]
    eager_calls: list[EagerCall]
    copy_outputs: Callable[[], list[Tensor]]
    state_writers: list[StateWriter]
    gradients: list[tuple[Tensor, Tensor | None]]
    build_result: Builder

    def launch(self, values: list[Input]) -> object:
        """Return what the function would.

        :param values: The inputs among its arguments, in the order of the capturing call's
        """
        if self.slots:
            values += read_slots(self.slots)
        try:
            for step in self.steps:
                step(values)
        finally:
            for call in self.eager_calls:
                call.release_tensors()
        outputs = self.copy_outputs()
        write_state(self.state_writers, outputs)
        for parameter, gradient in self.gradients:
            if parameter.grad is not gradient:
                parameter.grad = gradient
        return self.build_result(outputs)


def read_slots(slots: list[Slot]) -> list[Input]:
    """Return the tensor or the number in each of ``slots``."""
    values = [owner[name] for owner, name in slots]
    return [value.detach() if isinstance(value, Tensor) else float(value) for value in values]


def load_inputs(tensors: list[tuple[int, Tensor]], arrays: list[tuple[int, np.ndarray]], values: list[Any]) -> None:
    """Copy ``values``, by index, into ``tensors`` and ``arrays``."""
    for index, tensor in tensors:
        tensor.copy_(values[index])
    for index, array in arrays:
        array[...] = values[index]


def run_kernels(kernels: Sequence[Kernel], _: object = None) -> None:
    """Run ``kernels`` one by one. As a step, this ignores the inputs."""
    for kernel in kernels:
        kernel()


class EagerStep:
    """Runs an eager node, and copies what later nodes read into the graph's memory.

    :param node: The node
    :param live_blocks: Those of its blocks that later nodes read
    """

    def __init__(self, node: EagerNode, live_blocks: set[Block]) -> None:
        self._function, self._result_count = node.function, len(node.results)
        pairs = zip(node.args, node.original_indices, strict=True)
        self._sources = [view.get_tensor() if index is None else index for view, index in pairs]
        self._mutable_args = [
            (index, view.get_tensor())
            for index, view in enumerate(node.args)
            if node.may_mutate and view.block in live_blocks and 0 not in view.stride
        ]
        self._results = [
            (index, view.get_tensor()) for index, view in enumerate(node.results) if view.block in live_blocks
        ]

    def __call__(self, values: list[Tensor]) -> None:
        args = [values[source] if isinstance(source, int) else source.clone() for source in self._sources]
        results = self._function(args)
        if len(results) != self._result_count:
            raise _create_layout_error(f"{len(results)} tensors", self._result_count)
        for index, target in self._mutable_args:
            target.copy_(args[index].detach())
        for index, target in self._results:
            result = results[index]
            if result.shape != target.shape or result.dtype != target.dtype:
                raise _create_layout_error((result.shape, result.dtype), (target.shape, target.dtype))
            target.copy_(result.detach())
        values += results


def _create_layout_error(actual: object, expected: object) -> RuntimeError:
    return RuntimeError(
        f"A module in the policy now returns {actual}, and returned {expected} for an input of the same shape. "
        "If that is intended, pass fast=False."
    )


def copy_arrays(arrays: list[np.ndarray]) -> list[Tensor]:
    """Return a copy of each of ``arrays`` as a tensor. On small ones this takes half as long as ``clone``."""
    return list(map(th.from_numpy, map(np.ndarray.copy, arrays)))


def unpack_outputs(packed: Tensor, dtypes: list[th.dtype], layouts: list[Layout]) -> list[Tensor]:
    """Return the outputs as views of one copy of the bytes ``packed``, in ``dtypes`` and by ``layouts``."""
    typed = list(map(packed.clone().view, dtypes))
    return [typed[index].as_strided(shape, stride, offset) for index, shape, stride, offset in layouts]


def write_state(writers: list[StateWriter], tensors: list[Tensor]) -> list[Tensor]:
    """Set the attributes of distributions that ``writers`` build from ``tensors``, and return no results."""
    for attributes, name, build in writers:
        attributes[name] = build(tensors)
    return []


def build_container(
    create: Callable[[Any], object], constants: Any, builders: list[tuple[Any, Builder]], tensors: list[Tensor]
) -> object:
    """Return a tuple, a list, a dict or a distribution.

    :param create: Makes it from its items
    :param constants: The items, as a list or a dict
    :param builders: For each item that is not a constant, its index or key, and its builder
    :param tensors: What those builders take
    """
    items = constants.copy()
    for key, build in builders:
        items[key] = build(tensors)
    return create(items)


def build_instance(cls: type, attributes: dict[str, object]) -> object:
    """Return an instance of ``cls`` that has ``attributes``, without calling its constructor."""
    instance: object = object.__new__(cls)
    instance.__dict__ = attributes
    return instance


def get_constant(value: object, _: list[Tensor]) -> object:
    """Return ``value``. This is the builder of a result that holds no tensor."""
    return value
