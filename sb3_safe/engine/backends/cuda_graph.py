"""The CUDA back end: each segment is one CUDA graph, with independent kernels on parallel branches."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch as th
from torch import Tensor

from sb3_safe.compat import torch_internals
from sb3_safe.core.garbage_collection import suspend_garbage_collection
from sb3_safe.core.trees import find_instances
from sb3_safe.engine.backends.base import Buffers, preserve_state
from sb3_safe.engine.backends.device_io import DeviceBackend
from sb3_safe.engine.backends.streams import Assignment, assign_streams
from sb3_safe.engine.backends.torch_kernels import build_kernels, is_close, lower_to_torch
from sb3_safe.engine.graph import Block, Kernel, Operation, View
from sb3_safe.engine.launch import Step, run_kernels

STREAM_COUNT = 4
# Fewer kernels are launched as quickly one by one.
_MIN_OPERATION_COUNT = 3
_ELEMENTWISE_ON_LISTS = {"_fused_adam_", "_fused_adamw_", "_foreach_lerp_"}
_MIN_CHUNK_SIZE = 4096
# With its small tensors, a list should still fit the arguments of one kernel.
_MAX_CHUNK_COUNT = 20
# All captures share their streams.
_capture_lock = threading.Lock()
Lowered = list[tuple[Operation, list[Kernel]]]


class CudaGraphBackend(DeviceBackend):
    """Reusing a small block would order kernels that could run in parallel, so only large ones are reused."""

    min_reused_bytes = 1 << 22
    get_settings = staticmethod(torch_internals.get_cuda_precision_settings)

    def compile(self, segment: list[Operation], buffers: Buffers) -> Step:
        live_inputs = _find_overwritten_inputs(segment)
        with preserve_state(live_inputs, self.device):
            lowered = [(node, build_kernels(node, _lower_operation, self.device)) for node in segment]
        lowered = [(node, kernels) for node, kernels in lowered if kernels and not node.writes <= buffers.constants]
        run_one_by_one = partial(run_kernels, [kernel for _, kernels in lowered for kernel in kernels])
        results = _get_results(segment, buffers.results)
        with preserve_state(live_inputs, self.device):
            run_one_by_one()
            expected = [result.clone() for result in results]
        launch: Step = run_one_by_one
        if len(lowered) >= _MIN_OPERATION_COUNT:
            launch = self.capture_graph(lowered, live_inputs)
        # Otherwise the results above would still be there, for a graph that runs too few kernels or too early.
        input_addresses = _get_addresses(set(live_inputs))
        for block in {block for node, _ in lowered for block in node.writes}:
            if block.get_address() not in input_addresses:
                block.get_bytes().zero_()
        # The scratch memory keeps these results, on which the next segment is checked.
        with preserve_state([block for block in live_inputs if block.is_external], self.device):
            launch([])
            if not all(map(is_close, results, expected)):
                raise ArithmeticError("the CUDA graph differs from its kernels run one by one")
        return launch

    def capture_graph(self, lowered: Lowered, live_inputs: list[Block]) -> Step:
        """Return a step that launches kernels as one CUDA graph.

        :param lowered: Each operation with its kernels
        :param live_inputs: The blocks to restore after a trial run
        """
        with _capture_lock, th.cuda.device(self.device):
            streams, caller = _get_capture_streams(self.device), th.cuda.current_stream()
            launch_kernels = partial(_launch_on_streams, lowered, streams)
            # cuBLAS allocates its workspace for a stream on first use, which must not be in a graph's memory pool.
            with preserve_state(live_inputs, self.device):
                streams[0].wait_stream(caller)
                try:
                    launch_kernels()
                finally:
                    caller.wait_stream(streams[0])
            streams[0].wait_stream(caller)
            with th.cuda.stream(streams[0]):
                graph = _capture_kernels(launch_kernels, self.device)
            caller.wait_stream(streams[0])
        return partial(_replay_graph, graph, lowered)


def _replay_graph(graph: th.cuda.CUDAGraph, lowered: Lowered, _: object) -> None:
    """A graph holds addresses only, so ``lowered`` keeps its kernels' tensors alive."""
    graph.replay()


def are_cuda_graphs_enabled() -> bool:
    """Return whether the environment variable ``SB3_SAFE_CUDA_GRAPHS`` allows this back end."""
    return os.environ.get("SB3_SAFE_CUDA_GRAPHS") != "0"


@cache
def _get_capture_streams(device: th.device) -> list[th.cuda.Stream]:
    """cuBLAS keeps a workspace per stream for the life of the process, so the streams are created once."""
    return [th.cuda.Stream(device) for _ in range(STREAM_COUNT)]


def _capture_kernels(launch_kernels: Callable[[], object], device: th.device) -> th.cuda.CUDAGraph:
    """``torch.cuda.graph`` would also synchronize the device and empty the allocator's cache."""
    graph, pool = th.cuda.CUDAGraph(), th.cuda.graph_pool_handle()
    # The collector may destroy another graph at any allocation, which is illegal during a capture.
    with suspend_garbage_collection():
        # A simulator or a renderer may use the device from another thread meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            launch_kernels()
        finally:
            _end_capture(graph, pool, device)
    return graph


def _end_capture(graph: th.cuda.CUDAGraph, pool: Any, device: th.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # torch leaves the allocator and the generator in capture mode. A capture that succeeds resets the latter.
        with suppress(RuntimeError):
            torch_internals.release_capture_pool(device, pool)
        recovery = th.cuda.CUDAGraph()
        recovery.capture_begin(capture_error_mode="thread_local")
        th.zeros(1, device=device)
        recovery.capture_end()
        raise


def schedule_operations(lowered: Lowered, stream_count: int) -> list[Assignment]:
    """Assign operations to streams. Blocks may share memory, so their hazards are tracked by address.

    :param lowered: Each operation with its kernels
    :param stream_count: How many streams there are
    """
    accesses = [(_get_addresses(node.reads), _get_addresses(node.writes)) for node, _ in lowered]
    return assign_streams(accesses, stream_count)


def _launch_on_streams(lowered: Lowered, streams: list[th.cuda.Stream]) -> None:
    """Launch kernels between a fork from ``streams[0]`` and a join into it."""
    assignments = schedule_operations(lowered, len(streams))
    awaited = {index for assignment in assignments for index in assignment.awaited_indices}
    events: dict[int, th.cuda.Event] = {}
    for stream in streams[1:]:
        stream.wait_stream(streams[0])
    try:
        for index, ((_, kernels), assignment) in enumerate(zip(lowered, assignments, strict=True)):
            stream = streams[assignment.stream_index]
            for parent in assignment.awaited_indices:
                stream.wait_event(events[parent])
            with th.cuda.stream(stream):
                run_kernels(kernels)
            if index in awaited:
                events[index] = stream.record_event()
    finally:
        for stream in streams[1:]:
            streams[0].wait_stream(stream)


def _lower_operation(node: Operation, args: Any, kwargs: Any, results: list[Any]) -> list[Kernel]:
    if node.name == "multinomial" and args[1] == 1:
        # argmax(p / q) with q ~ Exp(1), as in torch, but without its ten kernels that check the probabilities.
        scores = th.empty_like(args[0])
        select_maximum = partial(th.argmax, scores, -1, keepdim=True, out=results[0])
        return [scores.exponential_, partial(th.div, args[0], scores, out=scores), select_maximum]
    if node.name in _ELEMENTWISE_ON_LISTS and all(map(Tensor.is_contiguous, find_instances(args, Tensor))):
        args = _split_tensor_lists(args)
    return lower_to_torch(node, args, kwargs, results)


def _split_tensor_lists(args: tuple[Any, ...]) -> list[Any]:
    """torch gives one thread block 65,536 elements of a list, so a small network leaves most of the device idle."""
    weights = args[0]
    chunk_size = _MIN_CHUNK_SIZE * math.ceil(sum(map(Tensor.numel, weights)) / (_MAX_CHUNK_COUNT * _MIN_CHUNK_SIZE))

    def split_list(tensors: list[Tensor]) -> list[Tensor]:
        chunks: list[Tensor] = []
        for tensor, weight in zip(tensors, weights, strict=True):
            # A step counter serves every chunk of its weight.
            is_counter = tensor.shape != weight.shape
            chunks += (
                [tensor] * math.ceil(weight.numel() / chunk_size) if is_counter else tensor.view(-1).split(chunk_size)
            )
        return chunks

    return [split_list(arg) if isinstance(arg, list) and arg else arg for arg in args]


def _get_addresses(blocks: set[Block]) -> set[int]:
    return {block.get_address() for block in blocks if block.nbytes}


def _find_overwritten_inputs(segment: list[Operation]) -> list[Block]:
    """Return the blocks that a segment reads before it writes them, and whose memory it does write."""
    written: set[Block] = set()
    inputs: set[Block] = set()
    for node in segment:
        inputs |= node.reads - written
        written |= node.writes
    written_addresses = _get_addresses(written)
    return [block for block in inputs if block.get_address() in written_addresses]


def _get_results(segment: list[Operation], blocks: set[Block]) -> list[Tensor]:
    """Return the tensors to compare. Packed outputs are bytes, which allow no tolerance, so their sources count."""
    sources = {block for node in segment if _is_packing(node) for block in node.reads}
    compared = [(node, node.writes & (blocks | sources)) for node in segment if not _is_packing(node)]
    views = {
        view
        for node, written in compared
        for view in find_instances((node.args, node.results), View)
        if view.block in written
    }
    return [view.get_tensor() for view in views]


def _is_packing(node: Operation) -> bool:
    return node.name == "cat" and all(view and view.dtype == th.uint8 for view in node.results)
