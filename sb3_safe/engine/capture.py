"""The life of one graph: a warm-up call that is observed, a call that is captured, and its compilation."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum, auto
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sb3_safe.compat import torch_internals
from sb3_safe.compat.patching import Patches
from sb3_safe.core.trees import find_instances, get_parameters, iterate_leaves, replace_instances
from sb3_safe.engine.backends.base import Backend
from sb3_safe.engine.compiler import compile_graph
from sb3_safe.engine.eager_nodes import Arguments, call_eagerly, route_to_eager_nodes, use_context
from sb3_safe.engine.graph import Input
from sb3_safe.engine.launch import CompiledGraph, read_slots
from sb3_safe.engine.observer import CodeTracer, TensorObserver
from sb3_safe.engine.optimizers import is_supported_optimizer
from sb3_safe.engine.outputs import create_builder
from sb3_safe.engine.passes import ScratchPool
from sb3_safe.engine.plan import CapturePlan
from sb3_safe.engine.recorder import Recorder
from sb3_safe.engine.recording_context import GraphTraits, RecordingContext
from sb3_safe.engine.validation import CacheValidator


class Scalar(float):
    """A number among a function's arguments that may change between launches. The capturing call gets a tensor."""


class Stage(Enum):
    """How far a graph has come. Each stage takes one call of its function."""

    CREATED = auto()
    OBSERVED = auto()
    CAPTURED = auto()
    COMPILED = auto()


class CapturedGraph:
    """One function, for one set of shapes and settings. The warm-up call and the capturing call both count as calls.

    :param plan: Names the eager nodes
    :param backend: That of the policy's device
    :ivar validator: Tells whether a launch would still do what a call of the function does
    :ivar compiled: What a launch runs, from the last stage on
    :ivar veto: Why the function has to run eagerly, if it has to
    :ivar is_vetoed_by_user_code: Whether moving user-defined code would lift that veto
    :ivar runs_user_code: Whether a launch may change anything that a validator watches
    :ivar validated_epoch: The cache's epoch at the last validation
    :ivar launch_count: How often the cache has launched it
    """

    def __init__(self, plan: CapturePlan, backend: Backend) -> None:
        self.plan, self._backend, dependencies = plan, backend, plan.dependencies
        has_supported_optimizers = all(map(is_supported_optimizer, dependencies.optimizers))
        self.validator = CacheValidator(plan, has_supported_optimizers, type(backend).get_settings)
        parameters = self.validator.parameters
        trained = {each for module in dependencies.trained for each in module.parameters() if each.requires_grad}
        optimized = {each for optimizer in dependencies.optimizers for each in get_parameters(optimizer)}
        # Only while each optimizer has just its own network's weights is it known who could use which gradient.
        has_standard_steps = has_supported_optimizers and trained <= optimized <= set(parameters)
        has_hooks = torch_internals.get_tensor_hooks(parameters)
        self.runs_user_code = bool(plan.user_defined or has_hooks or not has_standard_steps)
        has_eager_steps = self.runs_user_code or bool(plan.eager)
        self._traits = GraphTraits(has_eager_steps, self.runs_user_code, has_supported_optimizers)
        self.stage, self.veto, self.is_vetoed_by_user_code = Stage.CREATED, "", False
        self.validated_epoch, self.launch_count = -1, 0
        # Inputs that the function finds on objects: gSDE's noise, and the learning rates that a captured step reads.
        self._slots = plan.get_noise_slots()
        if not has_eager_steps:
            self._slots += [(group, "lr") for each in dependencies.optimizers for group in each.param_groups]

    def observe_call(self, function: Callable[..., object], arguments: Arguments) -> object:
        """Call the function as usual, return its result, and set ``veto`` if a graph could differ from it.

        :param function: The function
        :param arguments: Its ``(args, kwargs)``
        """
        tracer, inputs = CodeTracer(), find_instances((arguments, read_slots(self._slots)), Tensor)
        observer = TensorObserver(tracer, inputs, is_training=bool(self.plan.dependencies.optimizers))
        with Patches() as patches, use_context(observer):
            route_to_eager_nodes(self.plan.eager, patches)
            result = tracer.trace_call(function, arguments, observer)
        self.stage, self.is_vetoed_by_user_code = Stage.OBSERVED, bool(tracer.veto or observer.veto)
        self.veto = tracer.veto or observer.veto or self.validator.add_observation(tracer, observer.external_storages)
        return result

    def capture_call(self, function: Callable[..., object], arguments: Arguments, values: list[Input]) -> object:
        """Call the function under a recorder, return its result, and set ``veto`` if the recording is unusable.

        :param function: The function
        :param arguments: Its ``(args, kwargs)``
        :param values: The tensors, arrays and instances of ``Scalar`` in the arguments
        """
        tracer, all_values = CodeTracer(), [*values, *read_slots(self._slots)]
        recorder = Recorder(self._backend, tracer)
        inputs = [recorder.add_input(self._to_tensor(value), isinstance(value, Tensor)) for value in all_values]
        input_views = list(zip(map(recorder.get_view, inputs), all_values, strict=True))
        arguments = replace_instances(arguments, (Tensor, np.ndarray, Scalar), inputs)
        with Patches() as patches:
            for (owner, name), tensor in zip(self._slots, inputs[len(values) :], strict=True):
                patches.set(owner, name, tensor)
            route_to_eager_nodes(self.plan.eager, patches)
            context = RecordingContext(recorder, self.plan.distributions, self.validator.parameters, self._traits)
            self._eager_calls = context.eager_calls
            try:
                with use_context(context), _EagerOneHot() if self._uses_one_hot() else nullcontext(), recorder:
                    result = tracer.trace_call(function, arguments)
            finally:
                for call in context.eager_calls:
                    call.release_tensors()
            outputs: list[Tensor] = []
            self._build_result = create_builder(result, outputs)
            self._state_writers = context.take_state_changes(outputs)
        try:
            with recorder, th.no_grad():
                packed, self._create_copier = self._backend.pack_outputs(outputs)
            self._output_views = list(map(recorder.get_view, packed))
            self.veto = tracer.veto or recorder.veto
            self.veto = self.veto or self.validator.add_observation(tracer, recorder.external_storages)
            self._nodes, self._input_views = recorder.nodes, input_views
            self._gradient_views = [
                (each, None if each.grad is None else recorder.get_view(each.grad))
                for each in context.stepped_parameters
            ]
            self.stage = Stage.CAPTURED
        except Exception as error:
            self.veto = f"it could not be captured ({error!r})"
        return result

    def compile(self, pool: ScratchPool) -> None:
        """Compile the graph, or else set ``veto``. A launch or an eager call of the function has to follow.

        :param pool: Memory to share with graphs that never run at the same time
        """
        # Either replaces these gradients, so their memory can be freed before the graph allocates its own.
        for parameter, _ in self._gradient_views:
            parameter.grad = None
        retained = [*self._output_views, *(view for _, view in self._gradient_views if view)]
        try:
            steps = compile_graph(self._nodes, self._input_views, retained, self._backend, pool)
            self.compiled = CompiledGraph(
                slots=self._slots,
                steps=steps,
                eager_calls=self._eager_calls,
                copy_outputs=self._create_copier([view.get_tensor() for view in self._output_views]),
                state_writers=self._state_writers,
                gradients=[(each, view.get_tensor() if view else None) for each, view in self._gradient_views],
                build_result=self._build_result,
            )
            self.stage = Stage.COMPILED
        except Exception as error:
            self.veto = f"its graph could not be compiled ({error})"
        self._nodes, self._input_views = [], []

    def _to_tensor(self, value: Input) -> Tensor:
        if isinstance(value, float):
            return th.full((), value, dtype=th.float32, device=self._backend.device)
        return th.as_tensor(value, device=self._backend.device)

    def _uses_one_hot(self) -> bool:
        parts = iterate_leaves(vars(self.plan.captured[0]).get("observation_space"), "")
        is_encoded = any(isinstance(part, (spaces.Discrete, spaces.MultiDiscrete)) for _, part in parts)
        return is_encoded and self._backend.device.type == "cpu"


class _EagerOneHot(TorchFunctionMode):
    """On the CPU, ``one_hot`` reads its input to check the range, so it has to be an eager node."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function is nn.functional.one_hot:
            return call_eagerly(function, *args, **kwargs or {})
        return function(*args, **kwargs or {})
