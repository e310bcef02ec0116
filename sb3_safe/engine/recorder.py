"""Records the tensor operations of one call, backward pass and optimizer step included."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch as th
from torch import Tensor

from sb3_safe.compat import torch_internals
from sb3_safe.core.trees import find_instances, map_leaves
from sb3_safe.engine.backends.base import Backend
from sb3_safe.engine.graph import Block, EagerNode, Node, Operation, TensorFunction, View
from sb3_safe.engine.observer import CodeTracer, is_plain_tensor


class Recorder(torch_internals.DispatchMode):  # type: ignore[name-defined, misc]
    """Lets every operation run as usual, and appends it to a graph.

    :param backend: Decides which operations a graph can hold
    :param tracer: That of the same call
    :ivar nodes: The graph, in the order of execution
    :ivar external_storages: The memory that operations read, and that is neither an input nor computed
    :ivar veto: Why the graph cannot be launched, if so
    """

    def __init__(self, backend: Backend, tracer: CodeTracer) -> None:
        super().__init__()
        self._backend, self._tracer = backend, tracer
        self.nodes: list[Node] = []
        self.external_storages: set[th.UntypedStorage] = set()
        self.veto = ""
        self._blocks: WeakKeyDictionary[th.UntypedStorage, Block] = WeakKeyDictionary()
        self._originals: list[Tensor] = []
        self._original_indices: dict[View, int] = {}

    def add_input(self, tensor: Tensor, is_original: bool, leaves: list[Tensor] | None = None) -> Tensor:
        """Return the capturing call's copy of an input, or of the result of an eager node.

        :param tensor: The input
        :param is_original: Whether an eager node that is given the copy gets ``tensor`` itself
        :param leaves: If it is given, the copy requires a gradient, whose leaf is appended to it
        """
        source = tensor.detach()
        if leaves is not None:
            leaves.append(source.requires_grad_(source.is_floating_point()))
        copy = source.clone()
        view = self.get_view(copy, is_computed=True)
        # The capturing call may hand its copy to the user, so the graph gets another.
        view.block.storage, view.block.is_external = copy.untyped_storage().clone(), True
        if is_original:
            self._original_indices[view] = len(self._originals)
        self._originals.append(tensor)
        return copy

    def add_eager_node(
        self,
        function: TensorFunction,
        tensors: Sequence[Tensor],
        leaves: list[Tensor] | None = None,
        may_mutate: bool = False,
    ) -> list[Tensor]:
        """Run a function unrecorded, append it to the graph, and return copies of its results.

        :param function: It takes and returns a list of tensors
        :param tensors: Its arguments
        :param leaves: As in :meth:`add_input`, for each result
        :param may_mutate: Whether the function may write to its arguments
        """
        with self._tracer.run_unobserved():
            args = list(map(self.get_view, tensors))
            indices = list(map(self._original_indices.get, args))
            pairs = list(zip(tensors, indices, strict=True))
            if leaves is not None and any(tensor.requires_grad and index is None for tensor, index in pairs):
                self.veto = "a gradient has to pass through a user-defined module"
            outputs = function(
                [tensor.detach() if index is None else self._originals[index] for tensor, index in pairs]
            )
            for tensor, index in pairs:
                if may_mutate and index is not None and 0 not in tensor.stride():
                    tensor.data.copy_(self._originals[index].detach())
            copies = [self.add_input(output, True, leaves) for output in outputs]
            results = list(map(self.get_view, copies))
        reads, writes = ({view.block for view in views} for views in (args, results))
        self.nodes.append(EagerNode(function, args, indices, results, reads, writes, may_mutate))
        return copies

    def __torch_dispatch__(
        self, op: torch_internals.Op, types: object, args: tuple[object, ...] = (), kwargs: Any = None
    ) -> object:
        self._tracer.is_paused = True
        try:
            return self._run_operation(op, args, kwargs or {})
        finally:
            self._tracer.is_paused = False

    def _run_operation(self, op: torch_internals.Op, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
        if self.veto or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is th.ops.aten.lift_fresh.default:
            # A literal such as torch.tensor(0.0). Later operations may write to it, so they get a copy.
            op = th.ops.aten.clone.default
            self.external_storages.discard(self.get_view(args[0]).block.storage)
        arg_views, kwarg_views = map_leaves(self.get_view, (args, kwargs), Tensor)
        result = op(*args, **kwargs)
        try:
            self._add_operation(op, arg_views, kwarg_views, result)
        except Exception as error:
            self.veto = f"{op} could not be recorded ({error!r})"
        return result

    def _add_operation(
        self, op: torch_internals.Op, args: tuple[object, ...], kwargs: dict[str, object], result: object
    ) -> None:
        if th.Tag.inplace_view in op.tags:
            return
        reads = {view.block for view in find_instances((args, kwargs), View)}
        # Batch norm updates its running statistics without declaring so.
        writes = {block for block in reads if block.is_external} if "batch_norm" in op.name() else set()
        for index, argument in enumerate(torch_internals.get_schema(op).arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                writes |= {view.block for view in find_instances(value, View)}
        if any(view.block in writes for view in self._original_indices):
            self.veto = f"{op} writes to one of the function's inputs"
        outputs = result if isinstance(result, (list, tuple)) else [result]
        results = [self.get_view(each, is_computed=True) if isinstance(each, Tensor) else None for each in outputs]
        writes |= {view.block for view in results if view} - reads
        operation = Operation(op, args, kwargs, results, reads, writes)
        if not self._backend.supports(operation):
            self.veto = f"{op} cannot be captured on {self._backend.device.type}"
        # An operation that only returns another view of its input needs no kernel.
        if writes:
            self.nodes.append(operation)

    def get_view(self, tensor: Tensor, is_computed: bool = False) -> View:
        """Describe a tensor.

        :param tensor: The tensor
        :param is_computed: Whether memory that the recorder has not seen is scratch memory, or else external
        """
        if tensor.device != self._backend.device or not is_plain_tensor(tensor):
            self.veto = f"a tensor is not a dense one on {self._backend.device}"
            return View(Block(0, None, False), tensor.dtype, (), (), 0)
        storage = tensor.untyped_storage()
        block = self._blocks.get(storage)
        if block is None:
            block = self._blocks[storage] = Block(0, None if is_computed else storage, not is_computed)
            if not is_computed:
                self.external_storages.add(storage)
        block.nbytes = max(block.nbytes, storage.nbytes())
        return View(block, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
