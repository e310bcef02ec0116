"""The passes over a captured graph: dead-code elimination, constant folding and memory allocation."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from weakref import WeakValueDictionary

import torch as th

from sb3_safe.engine.backends.numpy_kernels import SMALL_ARRAY
from sb3_safe.engine.graph import Block, EagerNode, Node, Operation, View

# Memory by device, size and serial number. Each entry lives as long as a graph uses it.
ScratchPool = WeakValueDictionary[tuple[th.device, int, int], th.UntypedStorage]
# These may write their result over their first argument.
_IN_PLACE = {"relu", "tanh", "tanh_backward", "threshold_backward"}
# These too, but NumPy is slower in place on a few numbers.
_IN_PLACE_IF_LARGE = {"add", "addcmul", "clamp", "div", "exp", "mul", "neg", "sub"}


def eliminate_dead_nodes(nodes: list[Node], outputs: set[Block]) -> list[Node]:
    """Return the nodes that have a side effect, or whose results are used.

    :param nodes: The graph, in the order of execution
    :param outputs: The blocks that are read after a launch
    """
    used, kept = set(outputs), []
    for node in reversed(nodes):
        if _has_side_effect(node) or any(block.is_external or block in used for block in node.writes):
            unread = frozenset(block for block in node.writes - used if not block.is_external)
            kept.append(node._replace(unread=unread) if isinstance(node, Operation) else node)
            if not _reads_only_layout(node):
                used |= node.reads
    return kept[::-1]


def find_constant_blocks(nodes: list[Node], outputs: set[Block]) -> set[Block]:
    """Return the scratch blocks that hold the same values on every launch.

    :param nodes: The graph, in the order of execution
    :param outputs: These are never constant, since the user may write to a gradient
    """
    writer_counts = Counter(block for node in nodes for block in node.writes)
    writer_counts.update(block for node in nodes if isinstance(node, EagerNode) for block in node.reads)
    constants: set[Block] = set()
    for node in nodes:
        is_constant = not _has_side_effect(node) and (_reads_only_layout(node) or node.reads <= constants)
        if is_constant and all(not block.is_external and writer_counts[block] == 1 for block in node.writes):
            constants |= node.writes - outputs
    return constants


def allocate_blocks(
    nodes: list[Node], retained: set[Block], device: th.device, pool: ScratchPool, min_reused_bytes: int
) -> None:
    """Give memory to the scratch blocks. It is reused as soon as it is free, so that it stays in the cache.

    :param nodes: The graph, in the order of execution
    :param retained: The blocks whose contents must outlast a launch
    :param device: Where to allocate
    :param pool: Memory to share with graphs that never run at the same time
    :param min_reused_bytes: Smaller blocks get memory of their own
    """
    last_use = {block: index for index, node in enumerate(nodes) for block in node.reads | node.writes}
    free: defaultdict[int, list[th.UntypedStorage]] = defaultdict(list)
    pooled: set[Block] = set()
    taken_counts: Counter[int] = Counter()

    def allocate_storage(nbytes: int) -> th.UntypedStorage:
        return th.zeros(nbytes, dtype=th.uint8, device=device).untyped_storage()

    def take_from_pool(nbytes: int) -> th.UntypedStorage:
        taken_counts[nbytes] += 1
        key = device, nbytes, taken_counts[nbytes]
        return pool[key] if key in pool else pool.setdefault(key, allocate_storage(nbytes))

    for index, node in enumerate(nodes):
        if isinstance(node, Operation) and (pair := _find_in_place_blocks(node)):
            source, result = pair
            if source in pooled and last_use[source] == index and result not in retained:
                result.storage = source.storage
                pooled ^= {source, result}
        blocks = node.reads | node.writes
        for block in blocks:
            if block.storage is None and (block in retained or block.nbytes < min_reused_bytes):
                block.storage = allocate_storage(block.nbytes)
            elif block.storage is None:
                block.storage = free[block.nbytes].pop() if free[block.nbytes] else take_from_pool(block.nbytes)
                pooled.add(block)
        for block in blocks & pooled:
            if last_use[block] == index and block.storage is not None:
                free[block.nbytes].append(block.storage)


def _has_side_effect(node: Node) -> bool:
    return isinstance(node, EagerNode) or node.is_random


def _reads_only_layout(node: Node) -> bool:
    return isinstance(node, Operation) and (node.name.endswith("_like") or node.name.startswith("new_"))


def _find_in_place_blocks(operation: Operation) -> tuple[Block, Block] | None:
    """Return the blocks of the first argument and of the result, if the kernel may write one over the other."""
    is_large = operation.estimate_work() > SMALL_ARRAY
    if not (operation.name in _IN_PLACE or (operation.name in _IN_PLACE_IF_LARGE and is_large)):
        return None
    source, result = operation.args[0], operation.results[0]
    if not isinstance(source, View) or result is None:
        return None
    is_read_once = sum(isinstance(arg, View) and arg.block is source.block for arg in operation.args) == 1
    has_same_layout = replace(source, block=result.block) == result and source.block.nbytes == result.block.nbytes
    return (source.block, result.block) if is_read_once and has_same_layout else None
