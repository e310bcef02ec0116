"""Calls a function eagerly until it has proved frequent, then captures its graph and launches that instead.

When a graph is captured depends on call counts alone, never on time, so a seeded run repeats exactly.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch as th
from torch import Tensor

from sb3_safe.compat import torch_internals
from sb3_safe.core.constant import Constant
from sb3_safe.core.values import NUMPY_SCALAR_TYPES
from sb3_safe.engine.backends import BACKENDS
from sb3_safe.engine.backends.cuda_graph import are_cuda_graphs_enabled
from sb3_safe.engine.capture import CapturedGraph, Scalar, Stage
from sb3_safe.engine.graph import Input
from sb3_safe.engine.launch import Slot
from sb3_safe.engine.passes import ScratchPool
from sb3_safe.engine.plan import CapturePlan, GraphDependencies, describe_class

T = TypeVar("T")

# A capture costs about as much as this many eager calls. The last of them is observed.
_WARMUP_CALL_COUNT = 8
_MAX_WARMUP_CALL_COUNT = 4096
# A graph that is dropped before this many launches has cost more than it saved, and the next capture backs off.
_BREAK_EVEN_LAUNCH_COUNT = 32
# Arithmetic dominates such a batch, so its graph takes longer to break even.
_LARGE_BATCH_SIZE = 8192
_LARGE_BATCH_WARMUP_FACTOR = 8
_MAX_GRAPH_COUNT = 4
_MAX_KEY_COUNT = 64
_REMEDY = "Move that code into a features extractor, which leaves the rest free to be captured."
_CONSTANT_TYPES = frozenset({type(None), bool, int, float, str, bytes, *NUMPY_SCALAR_TYPES})


def as_graph_input(value: T) -> T:
    """Mark a number as one that may change between launches.

    :param value: Zero stays a plain zero, which a loss may branch on. So does anything that is not a float.
    """
    is_ordinary = isinstance(value, (float, np.floating)) and 0 < abs(float(value)) < 1e30
    return Scalar(value) if is_ordinary else value  # type: ignore[return-value, arg-type]


class FunctionCache:
    """The graphs of one function, for the shapes and settings that it has had.

    :ivar noise_slots: Where gSDE's noise matrices are, whose shapes are part of the key
    :ivar mode: How the function last ran, as the predicate of a sentence
    :ivar remedy: What the user could do to have it captured, if anything
    """

    def __init__(self) -> None:
        self.graphs: dict[Hashable, CapturedGraph] = {}
        self.noise_slots: list[Slot] = []
        self.mode = self.remedy = ""
        self._call_counts: Counter[Hashable] = Counter()
        self._warmup_call_count = _WARMUP_CALL_COUNT

    @property
    def launch_count(self) -> int:
        """How often the current graphs have been launched."""
        return sum(graph.launch_count for graph in self.graphs.values())

    @property
    def is_thrashing(self) -> bool:
        """Whether consecutive graphs were vetoed, or dropped before they broke even."""
        return self._warmup_call_count > 2 * _WARMUP_CALL_COUNT

    def count_call(self, key: Hashable, inputs: list[Input]) -> bool:
        """Count a call on ``inputs`` that has no graph under ``key``, and return whether to observe it."""
        is_large = any(
            isinstance(each, (Tensor, np.ndarray)) and each.shape[:1] >= (_LARGE_BATCH_SIZE,) for each in inputs
        )
        warmup_call_count = self._warmup_call_count * (_LARGE_BATCH_WARMUP_FACTOR if is_large else 1)
        if len(self._call_counts) > _MAX_KEY_COUNT:
            self._call_counts.clear()
        self._call_counts[key] += 1
        return self._call_counts[key] >= warmup_call_count and bool(self._call_counts.pop(key))

    def add_graph(self, key: Hashable, graph: CapturedGraph) -> None:
        """Store ``graph`` under ``key``, and evict the least used one if there are too many."""
        if len(self.graphs) >= _MAX_GRAPH_COUNT:
            self.drop_graph(min(self.graphs, key=lambda old_key: self.graphs[old_key].launch_count))
        self.graphs[key] = graph

    def drop_graph(self, key: Hashable) -> None:
        """Drop the graph under ``key``."""
        if self.graphs.pop(key).launch_count < _BREAK_EVEN_LAUNCH_COUNT:
            self.back_off(2)
        else:
            self._warmup_call_count = _WARMUP_CALL_COUNT

    def back_off(self, factor: int) -> None:
        """Multiply the number of calls before the next capture by ``factor``."""
        self._warmup_call_count = min(self._warmup_call_count * factor, _MAX_WARMUP_CALL_COUNT)


class GraphCache:
    """Holds the graphs of one model.

    :ivar enabled: While this is False, every function runs eagerly
    :ivar verbose: From 1 on, print how each function runs, and why
    :ivar functions: The graphs of each function, by its name
    """

    def __init__(self) -> None:
        self.enabled, self.verbose = True, 0
        self.functions: defaultdict[str, FunctionCache] = defaultdict(FunctionCache)
        # A graph's memory serves one call at a time. Any other, from a thread or from within a call, runs eagerly.
        self._lock = threading.Lock()
        self._pool = ScratchPool()
        self._epoch = 0

    def invalidate(self) -> None:
        """Validate each graph before its next launch. Call this whenever user-defined code may have run."""
        self._epoch += 1

    def clear(self) -> None:
        """Drop all graphs."""
        self.functions.clear()

    def run(
        self,
        name: str,
        function: Callable[..., T],
        dependencies: GraphDependencies,
        arguments: tuple[Any, dict[str, Any]],
        settings: Hashable,
    ) -> T:
        """Return the result of a function, from its graph if it has one.

        :param name: Names the function, in the cache and in messages
        :param function: It takes and returns tensors and constants, in tuples and dicts
        :param dependencies: The modules and optimizers that it works on
        :param arguments: Its ``(args, kwargs)``. In place of an array, a capturing call gets a tensor on the device.
        :param settings: All else that it reads
        """
        if self.enabled and _is_intercepted():
            if not self.functions[name].mode:
                self.report_mode(name, "runs eagerly under a debugger, or a mode such as autocast or a default device")
        elif self.enabled and self._lock.acquire(False):
            try:
                cache, values = self.functions[name], list[Input]()
                key = (
                    dependencies,
                    settings,
                    th.is_grad_enabled(),
                    _flatten_inputs(arguments[0], values),
                    _flatten_inputs(arguments[1].items(), values) if arguments[1] else (),
                    _get_noise_shapes(cache.noise_slots) if cache.noise_slots else (),
                )
                graph = cache.graphs.get(key)
                if graph is not None and graph.validated_epoch != self._epoch:
                    graph.validated_epoch = self._epoch
                    if not graph.validator.is_valid():
                        graph = None
                        self._drop_stale_graph(name, key)
                if graph is not None and graph.stage is Stage.CAPTURED:
                    graph = self._compile_graph(name, key, graph)
                if graph is not None and graph.stage is Stage.COMPILED:
                    self._epoch += graph.runs_user_code
                    if graph.launch_count <= _BREAK_EVEN_LAUNCH_COUNT:
                        self._report_launch(name, graph)
                    graph.launch_count += 1
                    return graph.compiled.launch(values)  # type: ignore[return-value]
                if graph is None and cache.count_call(key, values):
                    graph = self._create_graph(name, dependencies, values)
                if graph is not None:
                    return self._advance_graph(name, key, graph, function, arguments, values)  # type: ignore[return-value]
            finally:
                self._lock.release()
        self._epoch += 1
        with torch_internals.distribution_validation_disabled:
            return function(*arguments[0], **arguments[1])

    def _create_graph(self, name: str, dependencies: GraphDependencies, values: list[Input]) -> CapturedGraph | None:
        try:
            device = next(dependencies.modules[0].parameters()).device
            if unsupported := [value for value in values if isinstance(value, type)]:
                reason = f"it is given a {unsupported[0].__name__} that no graph can take"
            elif device.type not in BACKENDS:
                reason = f"there is no back end for {device.type}"
            elif device.type == "cuda" and not are_cuda_graphs_enabled():
                reason = "SB3_SAFE_CUDA_GRAPHS=0 is set"
            else:
                backend = BACKENDS[device.type](device)
                plan = CapturePlan(dependencies, backend.eager_layers)
                if not (reason := plan.veto):
                    return CapturedGraph(plan, backend)
        except Exception as error:
            reason = f"it could not be inspected ({error!r})"
        self._reject_function(name, reason)
        return None

    def _compile_graph(self, name: str, key: Hashable, graph: CapturedGraph) -> CapturedGraph | None:
        graphs = self.functions[name].graphs
        # If Ctrl-C interrupts the compilation, the graph is gone.
        graphs.pop(key).compile(self._pool)
        if graph.veto:
            self._reject_function(name, graph.veto)
            return None
        graphs[key] = graph
        return graph

    def _advance_graph(
        self,
        name: str,
        key: tuple[Hashable, ...],
        graph: CapturedGraph,
        function: Callable[..., object],
        arguments: tuple[Any, dict[str, Any]],
        values: list[Input],
    ) -> object:
        """Make the observed call of a new graph, or the capturing call of one that has been observed."""
        cache = self.functions[name]
        # If the function raises, its graph is gone.
        cache.graphs.pop(key, None)
        self._epoch += 1
        with torch_internals.distribution_validation_disabled:
            if graph.stage is Stage.OBSERVED:
                result = graph.capture_call(function, arguments, values)
            else:
                cache.noise_slots = graph.plan.get_noise_slots()
                key = (*key[:-1], _get_noise_shapes(cache.noise_slots))
                result = graph.observe_call(function, arguments)
        if graph.veto:
            self._reject_function(name, graph.veto, _REMEDY if graph.is_vetoed_by_user_code else "")
        else:
            cache.add_graph(key, graph)
        return result

    def _drop_stale_graph(self, name: str, key: Hashable) -> None:
        self.functions[name].drop_graph(key)
        if self.functions[name].is_thrashing:
            self.report_mode(
                name, "runs eagerly, because a module, an optimizer or the memory of a weight keeps changing"
            )

    def _reject_function(self, name: str, reason: str, remedy: str = "") -> None:
        self.functions[name].back_off(8)
        self.report_mode(name, f"runs eagerly, because {reason}", remedy)

    def _report_launch(self, name: str, graph: CapturedGraph) -> None:
        if graph.launch_count == (_BREAK_EVEN_LAUNCH_COUNT if self.functions[name].is_thrashing else 0):
            eager_nodes = ", ".join(dict.fromkeys(describe_class(type(module)) for module in graph.plan.eager))
            self.report_mode(
                name, "runs as a captured graph" + (f", with calls of {eager_nodes}" if eager_nodes else "")
            )

    def report_mode(self, name: str, mode: str, remedy: str = "") -> None:
        """Record how a function runs, and print it if it has changed.

        :param name: Names the function
        :param mode: The predicate of the sentence, such as ``"runs eagerly"``
        :param remedy: What the user could do to have it captured
        """
        cache = self.functions[name]
        if self.verbose >= 1 and mode != cache.mode:
            print(f"sb3_safe: {name} {mode}.")
        cache.mode, cache.remedy = mode, remedy

    def iterate_remedies(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each function that the user could have captured, with the cause and the remedy."""
        for name, cache in self.functions.items():
            if cache.remedy:
                yield name, f"It {cache.mode}. {cache.remedy}"


def _is_intercepted() -> bool:
    """Return whether one of torch's modes or a debugger is active, which a graph would bypass."""
    for is_enabled in torch_internals.MODE_PROBES:
        if is_enabled():
            return True
    # Coverage traces too, and loses nothing to a graph.
    if (trace := sys.gettrace()) is not None:
        return not type(getattr(trace, "__self__", trace)).__module__.startswith("coverage")
    return sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID) is not None


def _get_noise_shapes(slots: list[Slot]) -> Hashable:
    return tuple([getattr(attributes.get(name), "shape", None) for attributes, name in slots])


def _flatten_inputs(items: Iterable[object], inputs: list[Any]) -> Hashable:
    """Append the inputs among nested arguments to a list, and return what a graph assumes about the arguments.

    For an unsupported argument its type is appended, and that key never gets a graph.
    """
    assumptions: list[Hashable] = []
    for item in items:
        if type(item) is Tensor and not item.requires_grad and item.layout is th.strided:
            inputs.append(item)
            assumptions.append((item.shape, item.dtype, item.is_cpu, item.is_contiguous() or item.stride()))
        elif type(item) in _CONSTANT_TYPES or isinstance(item, Constant):
            assumptions.append(item)
        elif type(item) is Scalar:
            inputs.append(item)
            assumptions.append(Scalar)
        elif type(item) is np.ndarray and item.dtype.kind in "biuf":
            inputs.append(item)
            assumptions.append((item.shape, item.dtype, item.strides))
        elif isinstance(item, (tuple, dict)):
            assumptions.append(_flatten_inputs(item.items() if isinstance(item, dict) else item, inputs))
        else:
            inputs.append(type(item))
            assumptions.append(id(type(item)))
    return tuple(assumptions)
