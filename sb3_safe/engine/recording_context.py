"""Turns the eager calls and the backward passes of a capturing call into nodes of its graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch as th
from torch import Tensor
from torch.optim import Optimizer

from sb3_safe.core.trees import find_instances, get_parameters, replace_instances
from sb3_safe.engine.eager_nodes import Arguments
from sb3_safe.engine.gradients import EagerCall, GradientHandover, get_trainable_parameters, suspend_hooks
from sb3_safe.engine.launch import StateWriter, write_state
from sb3_safe.engine.outputs import create_builder
from sb3_safe.engine.plan import STATE_ATTRIBUTES
from sb3_safe.engine.recorder import Recorder


class GraphTraits(NamedTuple):
    """What decides how a graph takes its gradient steps.

    :ivar has_eager_steps: Whether the optimizers' steps are eager nodes
    :ivar runs_user_code: Whether any eager node, hook or optimizer is user-defined
    :ivar has_supported_optimizers: Whether the optimizers are torch's own, unmodified
    """

    has_eager_steps: bool
    runs_user_code: bool
    has_supported_optimizers: bool


class RecordingContext:
    """The capture context of one capturing call.

    :param recorder: That of the call
    :param distributions: The action distributions whose state the call may replace
    :param parameters: The weights of the captured modules
    :param traits: Those of the graph
    :ivar eager_calls: The functions of the eager nodes
    :ivar stepped_parameters: The weights whose ``grad`` the graph itself replaces
    """

    def __init__(
        self, recorder: Recorder, distributions: list[object], parameters: list[Tensor], traits: GraphTraits
    ) -> None:
        self._recorder, self._distributions, self._parameters = recorder, distributions, parameters
        self._traits, self.has_eager_steps = traits, traits.has_eager_steps
        self.eager_calls: list[EagerCall] = []
        self.stepped_parameters: list[Tensor] = []
        self._state = self._get_state()

    def run_eager_node(self, function: Callable[..., object], arguments: Arguments, is_differentiable: bool) -> object:
        """Call a function, and append it to the graph."""
        call = EagerCall(function, arguments)
        self.eager_calls.append(call)
        self._publish_state()
        leaves = call.leaves if is_differentiable and self.has_eager_steps and th.is_grad_enabled() else None
        outputs = self._recorder.add_eager_node(call, find_instances(arguments, Tensor), leaves, is_differentiable)
        # What the function itself has left on a distribution, it will leave there on every launch.
        self._state = self._get_state()
        return replace_instances(call.result, Tensor, outputs)

    def run_backward(self, optimizer: Optimizer, loss: Tensor, halt: Tensor | None) -> None:
        """Record the backward pass through the captured modules, and append the handover of its gradients."""
        if not self.has_eager_steps:
            optimizer.zero_grad()
            self.stepped_parameters += get_parameters(optimizer)
            if parameters := get_trainable_parameters(optimizer):
                loss.backward(inputs=parameters)
            return
        runs_user_code = self._traits.runs_user_code
        handover = GradientHandover(optimizer, not runs_user_code, self._traits.has_supported_optimizers)
        self._publish_state()
        self._recorder.add_eager_node(handover.zero_gradients, [] if halt is None else [halt])
        optimized = set(get_parameters(optimizer))
        parameters = [each for each in self._parameters if each.requires_grad and (runs_user_code or each in optimized)]
        results = {
            leaf: (call, index)
            for call in self.eager_calls
            for index, leaf in enumerate(call.leaves)
            if leaf.requires_grad
        }
        leaves = [*results, *parameters]
        with suspend_hooks(parameters):
            pairs = zip(leaves, th.autograd.grad(loss, leaves, allow_unused=True), strict=True)
        gradients = {leaf: gradient for leaf, gradient in pairs if gradient is not None}
        handover.results = [result for leaf, result in results.items() if leaf in gradients]
        handover.parameters = [parameter for parameter in parameters if parameter in gradients]
        self._recorder.add_eager_node(handover.accumulate_gradients, [each.contiguous() for each in gradients.values()])

    def take_state_changes(self, tensors: list[Tensor]) -> list[StateWriter]:
        """Return a writer for each attribute that captured code has set on a distribution since the last call.

        :param tensors: The tensors in those attributes are appended to it
        """
        previous, self._state = self._state, self._get_state()
        changed = [entry for entry in self._state if not any(entry[2] is value for *_, value in previous)]
        return [(attributes, name, create_builder(value, tensors)) for attributes, name, value in changed]

    def _publish_state(self) -> None:
        """User-defined code may read a distribution, so a launch brings them up to date before it runs any."""
        tensors: list[Tensor] = []
        if self._traits.runs_user_code and (writers := self.take_state_changes(tensors)):
            self._recorder.add_eager_node(partial(write_state, writers), tensors)
            # The node has just written detached tensors. The capturing call needs those with an autograd graph.
            for attributes, name, value in self._state:
                attributes[name] = value

    def _get_state(self) -> list[tuple[dict[str, object], str, object]]:
        dicts = map(vars, self._distributions)
        return [(each, name, each[name]) for each in dicts for name in STATE_ATTRIBUTES if name in each]
