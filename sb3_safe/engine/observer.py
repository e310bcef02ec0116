"""Decides whether a function may be captured, by observing one call of it.

Two rules apply. No user-defined code may run outside an eager node. And every tensor that the graph reads, and did not
compute, must be an input or be watched by the cache validator.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch as th
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_safe.compat import torch_internals
from sb3_safe.compat.library_code import PACKAGE_DIRECTORY, SB3_DIRECTORIES, is_library_code
from sb3_safe.core.garbage_collection import suspend_garbage_collection
from sb3_safe.core.trees import find_instances
from sb3_safe.engine.eager_nodes import Arguments, run_backward, use_context
from sb3_safe.engine.plan import describe_class

# The code that users replace. The rest of torch is dispatch and autograd.
_WATCHED_DIRECTORIES = (*SB3_DIRECTORIES, *(each.__path__[0] + os.sep for each in (nn, th.distributions)))
# The globals of methods that ``namedtuple`` and ``dataclass`` generate.
_GENERATED_CODE_MODULES = ("namedtuple_", "sb3_safe.", "torch.")


class CodeTracer:
    """Records which Python functions run outside eager nodes.

    :ivar functions: The code of each function that users might replace, with its globals
    :ivar owners: The objects whose methods those were, by ``id``
    :ivar veto: Names the first user-defined function, if one ran
    :ivar is_paused: Set inside an ATen operation, whose implementation is not part of the graph
    """

    def __init__(self) -> None:
        self.functions: dict[CodeType, dict[str, object]] = {}
        self.owners: dict[int, object] = {}
        self.veto, self.is_paused = "", False
        self._modes = ExitStack()

    def trace_call(self, function: Callable[..., object], arguments: Arguments, observer: Any = None) -> object:
        """Call a function, and return its result.

        :param function: The function
        :param arguments: Its ``(args, kwargs)``
        :param observer: A dispatch mode for the call. It ends before any user-defined code runs.
        """
        previous_tracer = sys.gettrace()
        # The collector would run finalizers at arbitrary points, and they may be user-defined code.
        with suspend_garbage_collection():
            try:
                with self._modes:
                    if observer is not None:
                        self._modes.enter_context(observer)
                    sys.settrace(self._on_call)
                    return function(*arguments[0], **arguments[1])
            finally:
                sys.settrace(previous_tracer)

    @contextmanager
    def run_unobserved(self) -> Iterator[None]:
        """Suspend the tracer, the dispatch modes and the capture context, for an eager node."""
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            with torch_internals.no_dispatch_modes(), use_context(None):
                yield
        finally:
            sys.settrace(tracer)

    def _on_call(self, frame: FrameType, *_: object) -> None:
        code = frame.f_code
        if self.is_paused or code.co_filename.startswith(PACKAGE_DIRECTORY):
            return
        if not (is_library_code(code) or _is_generated_code(frame)):
            name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
            self.veto = f"{name} ({code.co_filename}, line {code.co_firstlineno}) is not SB3's own"
            sys.settrace(None)
            self._modes.close()
        elif code.co_filename.startswith(_WATCHED_DIRECTORIES):
            # nn.Module's own methods also run for an eager module, and read only its children and hooks.
            is_module_method = frame.f_globals is vars(nn.modules.module)
            self.functions[code] = {} if is_module_method else frame.f_globals
            if code.co_argcount and code.co_varnames[0] == "self" and not is_module_method:
                owner = frame.f_locals["self"]
                self.owners[id(owner)] = owner


def _is_generated_code(frame: FrameType) -> bool:
    module_name = frame.f_globals.get("__name__", "")
    return frame.f_code.co_filename.startswith("<") and module_name.startswith(_GENERATED_CODE_MODULES)


class TensorObserver(torch_internals.DispatchMode):  # type: ignore[name-defined, misc]
    """Follows the data flow of a warm-up call, which runs with ordinary autograd on the caller's own tensors.

    :param tracer: That of the same call
    :param inputs: The tensors among the function's inputs
    :param is_training: Whether the function takes gradients
    :ivar external_storages: The memory that operations read, and that is neither an input nor computed
    :ivar veto: Names an eager node that lies behind a captured layer, if a function that trains has one
    """

    has_eager_steps = True

    def __init__(self, tracer: CodeTracer, inputs: list[Tensor], is_training: bool) -> None:
        super().__init__()
        self._tracer, self._is_training = tracer, is_training
        self.external_storages: set[th.UntypedStorage] = set()
        self.veto = ""
        # For each input and each computed tensor, whether it depends on a weight.
        self._depends_on_weights = WeakKeyDictionary(dict.fromkeys(_get_storages(inputs), False))
        self._eager_results: list[Tensor] = []

    def __torch_dispatch__(
        self, op: torch_internals.Op, types: object, args: tuple[object, ...] = (), kwargs: Any = None
    ) -> object:
        self._tracer.is_paused = True
        try:
            result = op(*args, **kwargs or {})
            # A literal, such as torch.tensor(0.0), enters through this operation.
            reads = [] if op is th.ops.aten.lift_fresh.default else _get_storages((args, kwargs))
            self.external_storages.update(each for each in reads if each not in self._depends_on_weights)
            depends_on_weights = any(self._depends_on_weights.get(each, True) for each in reads)
            for storage in _get_storages(result):
                if storage not in self.external_storages:
                    self._depends_on_weights[storage] = depends_on_weights
            return result
        finally:
            self._tracer.is_paused = False

    def run_eager_node(self, function: Callable[..., object], arguments: Arguments, is_differentiable: bool) -> object:
        """Call a function unobserved, and check that a gradient never has to pass through it into the graph."""
        with self._tracer.run_unobserved():
            tensors = find_instances(arguments, Tensor)
            copied = [tensor for tensor in tensors if not any(tensor is each for each in self._eager_results)]
            is_interior = any(self._depends_on_weights.get(each, True) for each in _get_storages(copied))
            if is_differentiable and self._is_training and is_interior:
                self.veto = self.veto or f"{_describe_function(function)} comes after layers that would be captured"
            result = function(*arguments[0], **arguments[1])
            self._eager_results += find_instances(result, Tensor)
            for storage in _get_storages(result):
                self._depends_on_weights.setdefault(storage, True)
        return result

    def run_backward(self, optimizer: Optimizer, loss: Tensor, halt: Tensor | None) -> None:
        """Run an ordinary backward pass, so that no gradient is lost whatever the observation shows."""
        with self._tracer.run_unobserved():
            run_backward(optimizer, loss, halt)


def _get_storages(value: object) -> list[th.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in find_instances(value, Tensor) if is_plain_tensor(tensor)]


def is_plain_tensor(tensor: Tensor) -> bool:
    """Return whether a tensor is dense, real and of no subclass.

    :param tensor: Any tensor
    """
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == th.strided and not tensor.is_complex()


def _describe_function(function: object) -> str:
    return describe_class(type(function)) if isinstance(function, nn.Module) else "a user-defined module"
