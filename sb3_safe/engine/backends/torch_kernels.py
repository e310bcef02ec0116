"""Lowers an operation to torch kernels that write to fixed memory, and checks any lowering against the operation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch as th
from torch import Tensor

from sb3_safe.compat import torch_internals
from sb3_safe.core.trees import find_instances, map_leaves
from sb3_safe.engine.backends.base import preserve_state
from sb3_safe.engine.graph import Kernel, Operation, View
from sb3_safe.engine.launch import run_kernels

# Takes an operation, and its args, kwargs and results as tensors.
Lowering = Callable[[Operation, Any, Any, list[Any]], list[Kernel]]
_FUNCTIONS_WITH_OUT = {"add", "addcmul", "addmm", "bmm", "cat", "clamp", "div", "mm", "mul", "sub", "tanh", "where"}
_METHODS = {"normal_", "exponential_", "uniform_", "copy_", "mul_", "add_", "sub_"}
_CPU_CHUNK_SIZE = 1 << 16
_MIN_BULK_BYTES = 1 << 22


def build_kernels(node: Operation, lower: Lowering, device: th.device) -> list[Kernel]:
    """Return the kernels of an operation, after running them once on what its memory holds now.

    :param node: The operation. If it is a bulk update, it is neither run nor checked.
    :param lower: Chooses the kernels
    :param device: The device of its memory
    :raises ArithmeticError: If the kernels do not give what the operation gives
    """
    if "empty" in node.name:
        return []
    args, kwargs, results = map_leaves(View.get_tensor, (node.args, node.kwargs, node.results), View)
    if is_bulk_update(node):
        return [partial(node.op, *args, **kwargs)]
    kernels = lower(node, args, kwargs, results)
    inputs, is_mutable = find_instances((args, kwargs), Tensor), torch_internals.get_schema(node.op).is_mutable
    copies = map_leaves(Tensor.clone, (args, kwargs), Tensor) if is_mutable else (args, kwargs)
    with preserve_state([], device) if node.is_random else nullcontext():
        expected = find_instances(node.op(*copies[0], **copies[1]), Tensor)
    run_kernels(kernels)
    actual = [read for read, result in zip(get_read_results(node, results), results, strict=True) if result is not None]
    pairs = [(left, right) for left, right in zip(actual, expected, strict=True) if left is not None]
    if is_mutable:
        pairs += zip(inputs, find_instances(copies, Tensor), strict=True)
    if not all(is_close(left, right, inputs) for left, right in pairs):
        raise ArithmeticError(f"the kernel for {node.op} differs from torch's")
    return kernels


def get_read_results(node: Operation, results: list[Tensor | None]) -> list[Tensor | None]:
    """Return the ``results`` of the operation ``node``, with None for each that nothing reads."""
    pairs = zip(node.results, results, strict=True)
    return [None if view is None or view.block in node.unread else result for view, result in pairs]


def is_bulk_update(node: Operation) -> bool:
    """Return whether ``node`` updates many weights in place. No kernel is faster, and a check would copy them all."""
    is_in_place = node.name.startswith(("_fused", "_foreach")) and node.name.endswith("_")
    return is_in_place and sum(block.nbytes for block in node.writes) >= _MIN_BULK_BYTES


def is_close(actual: Tensor, expected: Tensor, inputs: Sequence[Tensor] = ()) -> bool:
    """Return whether two results differ by rounding at most.

    :param actual: One result
    :param expected: The other
    :param inputs: What they were computed from. A sum that cancels is only as exact as its terms.
    """
    if th.equal(actual, expected):
        return True
    if not expected.is_floating_point() or actual.shape != expected.shape:
        return False
    tolerance = 1e-4 * max(map(_find_largest_magnitude, (expected, *inputs)))
    is_chunk_close = partial(th.allclose, rtol=1e-3, atol=tolerance, equal_nan=True)
    return all(map(is_chunk_close, _split_tensor(actual), _split_tensor(expected)))


def _find_largest_magnitude(tensor: Tensor) -> float:
    if not (tensor.is_floating_point() and tensor.numel()):
        return 0.0
    return max(float(chunk.nan_to_num(0, 0, 0).abs_().max()) for chunk in _split_tensor(tensor))


def _split_tensor(tensor: Tensor) -> Sequence[Tensor]:
    """A check of a large tensor at once needs several times its memory. On a device, each chunk costs a wait."""
    chunk_size = _CPU_CHUNK_SIZE if tensor.is_cpu else 256 * _CPU_CHUNK_SIZE
    return tensor.chunk(tensor.numel() // chunk_size + 1) if tensor.dim() else [tensor]


def lower_to_torch(node: Operation, args: Any, kwargs: Any, results: list[Any]) -> list[Kernel]:
    """Return torch's own kernels for an operation, writing into its results directly where torch can.

    :param node: The operation
    :param args: Its positional arguments, as tensors
    :param kwargs: Its keyword arguments, as tensors
    :param results: The memory of its results
    """
    op, name, result = node.op, node.name, results[0]
    if name in ("_to_copy", "clone"):
        return [partial(result.copy_, args[0])]
    if name == "relu":
        return [partial(th.clamp_min, args[0], 0, out=result)]
    # torch's own bindings take half as long to call as an ATen operation.
    if name in _FUNCTIONS_WITH_OUT and isinstance(args[0], (Tensor, list)):
        return [partial(getattr(th, name), *args, **kwargs, out=result)]
    if name in _METHODS:
        return [partial(getattr(args[0], name), *args[1:], **kwargs)]
    if torch_internals.get_schema(op).is_mutable and node.writes <= node.reads:
        return [partial(getattr(th, name) if name.startswith(("_fused", "_foreach")) else op, *args, **kwargs)]
    # The overload of a loss resizes its result to hold each sample's term first.
    overload = None if name.endswith("_loss") or None in node.results else _find_out_overload(op)
    if overload and len(overload[1]) == len(results):
        return [partial(overload[0], *args, **kwargs, **dict(zip(overload[1], results, strict=True)))]
    return [partial(_call_and_copy, partial(op, *args, **kwargs), find_instances(results, Tensor))]


@functools.cache
def _find_out_overload(op: torch_internals.Op) -> tuple[Callable[..., object], list[str]] | None:
    """Find the overload that writes the same results into given tensors, and the names of those arguments."""
    signature = [(each.name, str(each.type)) for each in torch_internals.get_schema(op).arguments]
    for overload in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        arguments = torch_internals.get_schema(overload).arguments
        out_names = [each.name for each in arguments if each.is_out and str(each.type) == "Tensor"]
        # A generated overload allocates and copies as well.
        is_direct = out_names and th.Tag.generated not in overload.tags
        if is_direct and [(each.name, str(each.type)) for each in arguments if not each.is_out] == signature:
            return overload, out_names
    return None


def _call_and_copy(call: Callable[[], object], results: list[Tensor]) -> None:
    values = find_instances(call(), Tensor)
    if len(results) > 1:
        torch_internals.foreach_copy(results, values)
    elif results:
        results[0].copy_(values[0])
