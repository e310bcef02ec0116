"""The CPU back end: a flat list of NumPy, oneDNN and torch kernels."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_safe.compat.onednn import is_onednn_faster, multiply_matrices
from sb3_safe.compat.supported_modules import CONVOLUTIONAL, RECURRENT
from sb3_safe.engine.backends.base import Backend, Buffers, OutputCopier, preserve_state
from sb3_safe.engine.backends.numpy_kernels import LOWERINGS, SMALL_PRODUCT, Unsupported
from sb3_safe.engine.backends.torch_kernels import (
    build_kernels,
    get_read_results,
    is_bulk_update,
    lower_to_torch,
)
from sb3_safe.engine.graph import Input, Kernel, Operation, View
from sb3_safe.engine.launch import Step, copy_arrays, load_inputs, run_kernels

# From this many multiplications or elements on, an operation gains from torch's threads.
_MIN_THREADED_WORK = 4 * SMALL_PRODUCT


class CpuBackend(Backend):
    """Large convolutions and LSTMs gain nothing from a graph here, and would keep their activations in memory."""

    eager_layers = CONVOLUTIONAL | RECURRENT

    def compile(self, segment: list[Operation], buffers: Buffers) -> Step:
        kernels: list[Kernel] = []
        written = {block for node in segment if not is_bulk_update(node) for block in node.writes}
        with preserve_state((block for block in written if block.is_external), self.device):
            for node in segment:
                node_kernels = build_kernels(node, _lower_operation, self.device)
                if not node.writes <= buffers.constants:
                    kernels += node_kernels
        launch = partial(np.errstate(all="ignore")(run_kernels), kernels)
        # Waking a second thread costs more than a small kernel takes. The fused optimizer wakes it regardless.
        is_small = all(node.estimate_work() < _MIN_THREADED_WORK for node in segment)
        if is_small and any(node.name.startswith("_fused") for node in segment):
            return partial(run_single_threaded, launch)
        return launch

    def bind_inputs(self, inputs: dict[int, tuple[View, Input]]) -> list[Step]:
        tensors, arrays = [], []
        for index, (view, value) in inputs.items():
            if isinstance(value, Tensor):
                tensors.append((index, view.get_tensor()))
            else:
                arrays.append((index, view.get_tensor().numpy()))
        return [partial(load_inputs, tensors, arrays)]

    def pack_outputs(self, outputs: list[Tensor]) -> tuple[list[Tensor], Callable[[list[Tensor]], OutputCopier]]:
        return outputs, lambda tensors: partial(copy_arrays, [tensor.numpy() for tensor in tensors])


def _lower_operation(node: Operation, args: Any, kwargs: Any, results: list[Any]) -> list[Kernel]:
    if lower := LOWERINGS.get(node.name.removesuffix("_")):
        has_list_result = len(results) > 1 or "foreach" in node.name
        # A TypeError means an overload with other arguments than the lowering takes.
        with suppress(Unsupported, TypeError):
            return lower(get_read_results(node, results) if has_list_result else results[0], *args, **kwargs)
    if node.name in ("mm", "addmm") and not kwargs and is_onednn_faster(*(operands := (*args[-2:], *args[:-2]))):
        return [lambda: results[0].copy_(multiply_matrices(*operands))]
    return lower_to_torch(node, args, kwargs, results)


def run_single_threaded(function: Callable[..., object], *args: object) -> None:
    """Call a function with torch's thread count at one, and then restore that.

    :param function: It must run no user-defined code
    :param args: Its arguments
    """
    thread_count = th.get_num_threads()
    try:
        if thread_count > 1:
            th.set_num_threads(1)
        function(*args)
    finally:
        if thread_count > 1:
            th.set_num_threads(thread_count)
