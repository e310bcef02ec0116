"""The backward pass of a graph with eager nodes: the graph computes its own part, and autograd the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch as th
from torch import Tensor
from torch.optim import Optimizer

from sb3_safe.compat import torch_internals
from sb3_safe.core.trees import find_instances, get_parameters, map_leaves, replace_instances
from sb3_safe.engine.eager_nodes import Arguments


class _TensorPlaceholder:
    pass


class EagerCall:
    """The function of one eager node. Between the two passes of a launch, it holds that function's autograd graph.

    :param function: What the node calls
    :param arguments: Those of the capturing call. Only their tensors change between launches.
    :ivar leaves: During the capture, the leaf that stands for each result in the graph's own backward pass
    """

    def __init__(self, function: Callable[..., object], arguments: Arguments) -> None:
        self._function, self._arguments = function, map_leaves(lambda _: _TensorPlaceholder(), arguments, Tensor)
        self._is_flat = not arguments[1] and all(isinstance(each, Tensor) for each in arguments[0])
        self._is_grad_enabled = th.is_grad_enabled()
        self.release_tensors()

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        if th.is_grad_enabled() != self._is_grad_enabled:
            with th.set_grad_enabled(self._is_grad_enabled):
                return self(tensors)
        args, kwargs = (
            (tensors, {}) if self._is_flat else replace_instances(self._arguments, _TensorPlaceholder, tensors)
        )
        self.result = result = self._function(*args, **kwargs)
        self.outputs = [result] if type(result) is Tensor else find_instances(result, Tensor)
        return self.outputs

    def release_tensors(self) -> None:
        """Drop the results, and with them the autograd graph."""
        self.result, self.outputs, self.leaves = None, [], list[Tensor]()


class GradientHandover:
    """The two eager nodes around one backward pass.

    :param optimizer: The one that will step on the gradients
    :param is_unobservable: Whether no user-defined code could see the gradients that the optimizer has no use for
    :param is_unmodified: Whether the optimizer is one of torch's own, with no hooks
    :ivar results: The eager call and the index of each result that the graph computes a gradient for
    :ivar parameters: The weights that it computes a gradient for
    """

    def __init__(self, optimizer: Optimizer, is_unobservable: bool, is_unmodified: bool) -> None:
        self._optimizer, self._is_unobservable, self._is_unmodified = optimizer, is_unobservable, is_unmodified
        self._is_halted = False
        self.results: list[tuple[EagerCall, int]] = []
        self.parameters: list[Tensor] = []

    def zero_gradients(self, halt: list[Tensor]) -> list[Tensor]:
        """Clear the optimizer's gradients, unless any flag in ``halt`` is set."""
        self._is_halted = any(halt)
        if not self._is_halted and self._is_unmodified:
            # The same as zero_grad, whose wrappers take longer than its work.
            for parameter in get_parameters(self._optimizer):
                parameter.grad = None
        elif not self._is_halted:
            self._optimizer.zero_grad()
        return []

    def accumulate_gradients(self, gradients: list[Tensor]) -> list[Tensor]:
        """Give ``gradients``, of the results and then of the weights, to autograd in one pass: each hook fires once."""
        if self._is_halted:
            return []
        roots = [call.outputs[index] for call, index in self.results] + self.parameters
        # A user-defined optimizer may have put hooks where they cannot be seen, on autograd's own nodes.
        if self._is_unmodified and not torch_internals.get_tensor_hooks(self.parameters):
            result_count = len(self.results)
            for parameter, gradient in zip(self.parameters, gradients[result_count:], strict=True):
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
            roots, gradients = roots[:result_count], gradients[:result_count]
        pairs = [pair for pair in zip(roots, gradients, strict=True) if pair[0].requires_grad]
        inputs = get_trainable_parameters(self._optimizer) if self._is_unobservable else None
        if pairs and inputs != []:
            th.autograd.backward(*zip(*pairs, strict=True), inputs=inputs)  # type: ignore[misc, arg-type]
        return []


def get_trainable_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Return the weights of an optimizer that require a gradient.

    :param optimizer: The optimizer
    """
    return [parameter for parameter in get_parameters(optimizer) if parameter.requires_grad]


@contextmanager
def suspend_hooks(parameters: list[Tensor]) -> Iterator[None]:
    """Remove gradient hooks for the graph's own backward pass. They fire when its gradients are handed over.

    :param parameters: The weights whose hooks to remove
    """
    registries = [(hooks, dict(hooks)) for hooks in torch_internals.get_tensor_hooks(parameters)]
    try:
        for hooks, _ in registries:
            hooks.clear()
        yield
    finally:
        for hooks, entries in registries:
            hooks.update(entries)
