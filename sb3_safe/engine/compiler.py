"""Compiles a captured graph into a list of steps on fixed memory: back-end segments and eager nodes in turn."""

from __future__ import annotations

from itertools import groupby
from typing import Any

import numpy as np
import torch as th

from sb3_safe.engine.backends.base import Backend, Buffers
from sb3_safe.engine.graph import Block, EagerNode, Input, Node, Operation, View
from sb3_safe.engine.launch import EagerStep, Step
from sb3_safe.engine.passes import ScratchPool, allocate_blocks, eliminate_dead_nodes, find_constant_blocks


def compile_graph(
    nodes: list[Node], inputs: list[tuple[View, Input]], outputs: list[View], backend: Backend, pool: ScratchPool
) -> list[Step]:
    """Return steps that run a graph with no autograd, no modules, no allocation and no views to create.

    They read and write the same weights, optimizer state and random generator as the captured function did.

    :param nodes: The graph, in the order of execution
    :param inputs: The view that each input was copied to, and its value in the capturing call
    :param outputs: The views that are read after a launch
    :param backend: Compiles each segment between two eager nodes
    :param pool: Memory to share with graphs that never run at the same time
    """
    output_blocks = {view.block for view in outputs}
    nodes = eliminate_dead_nodes(nodes, output_blocks)
    constants = find_constant_blocks(nodes, output_blocks)
    allocate_blocks(nodes, constants | output_blocks, backend.device, pool, backend.min_reused_bytes)
    last_read = {block: index for index, node in enumerate(nodes) for block in _get_graph_reads(node)}
    last_read |= dict.fromkeys(output_blocks, len(nodes))
    steps = backend.bind_inputs({index: pair for index, pair in enumerate(inputs) if pair[0].block in last_read})

    def find_live_blocks(blocks: set[Block], index: int) -> set[Block]:
        return {block for block in blocks if last_read.get(block, 0) > index}

    for node_type, group in groupby(enumerate(nodes), lambda item: type(item[1])):
        indexed: list[tuple[int, Any]] = list(group)
        if node_type is EagerNode:
            steps += [EagerStep(node, find_live_blocks(node.reads | node.writes, index)) for index, node in indexed]
            continue
        segment = [node for _, node in indexed]
        written = {block for node in segment for block in node.writes}
        results = find_live_blocks(written, indexed[-1][0]) | {block for block in written if block.is_external}
        with th.no_grad(), np.errstate(all="ignore"):
            steps.append(backend.compile(segment, Buffers(constants, results)))
    return steps


def _get_graph_reads(node: Node) -> set[Block]:
    """Return the blocks that a node reads in the graph's own memory."""
    if isinstance(node, Operation):
        return node.reads
    return {view.block for view, index in zip(node.args, node.original_indices, strict=True) if index is None}
