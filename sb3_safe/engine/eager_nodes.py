"""How a function marks code that its graph does not hold, and calls on every launch instead.

Outside a warm-up call or a capture, each function here just runs that code.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol, TypeVar, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_safe.compat import torch_internals
from sb3_safe.compat.patching import Patches
from sb3_safe.compat.supported_modules import ENTRY_METHODS

T = TypeVar("T")
Arguments = tuple[tuple[object, ...], dict[str, object]]


class CaptureContext(Protocol):
    """The observer of a warm-up call, or the recorder of a capture.

    :ivar has_eager_steps: Whether the optimizers' steps are eager nodes. They are if any gradient comes from an eager
        node, or if hooks or optimizers have to run, since which weights get a gradient may then vary.
    """

    has_eager_steps: bool

    def run_eager_node(self, function: Callable[..., object], arguments: Arguments, is_differentiable: bool) -> object:
        """Call a function as an eager node."""

    def run_backward(self, optimizer: Optimizer, loss: Tensor, halt: Tensor | None) -> None:
        """Do what :func:`run_backward` describes."""


class _Current(threading.local):
    context: CaptureContext | None = None


current = _Current()


@contextmanager
def use_context(context: CaptureContext | None) -> Iterator[None]:
    """Make a context the current one of this thread.

    :param context: None inside an eager node
    """
    previous, current.context = current.context, context
    try:
        yield
    finally:
        current.context = previous


def call_eagerly(function: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Return ``function(*args, **kwargs)``, as an eager node whose own weights get their gradients.

    :param function: Its results must keep their shapes
    """
    if current.context is None:
        return function(*args, **kwargs)
    return cast(T, current.context.run_eager_node(function, (args, kwargs), is_differentiable=True))


def call_on_weights(function: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Return ``function(*args, **kwargs)``, as an eager node unless the graph computes every gradient itself.

    :param function: It works on the weights or on their gradients
    """
    if current.context is None or not current.context.has_eager_steps:
        return function(*args, **kwargs)
    return cast(T, current.context.run_eager_node(function, (args, kwargs), is_differentiable=False))


def run_backward(optimizer: Optimizer, loss: Tensor, halt: Tensor | None = None) -> None:
    """Do ``optimizer.zero_grad()`` and ``loss.backward()``.

    :param optimizer: The one that will step on the gradients
    :param loss: A scalar
    :param halt: If it is true, no user-defined code sees a backward pass
    """
    if current.context is not None:
        current.context.run_backward(optimizer, loss, halt)
    elif halt is None or not halt:
        optimizer.zero_grad()
        loss.backward()


def route_to_eager_nodes(modules: list[nn.Module], patches: Patches) -> None:
    """Make each call of some modules an eager node.

    :param modules: The modules
    :param patches: Reverts the change
    """
    for module in modules:
        for name in (torch_internals.MODULE_CALL, *ENTRY_METHODS):
            if hasattr(type(module), name):
                patches.wrap(module, name, partial(_call_module, module, name))


def _call_module(
    module: nn.Module, name: str, method: Callable[..., object], *args: object, **kwargs: object
) -> object:
    if current.context is None:
        return method(*args, **kwargs)
    function = module if name == torch_internals.MODULE_CALL else partial(_call_method, module, name)
    return call_eagerly(function, *args, **kwargs)


def _call_method(module: nn.Module, name: str, *args: object, **kwargs: object) -> object:
    """The method is looked up on each launch, since nothing in an eager module is watched."""
    return getattr(module, name)(*args, **kwargs)
