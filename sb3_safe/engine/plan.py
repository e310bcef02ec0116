"""Sorts a function's modules into those that its graph holds and those that are eager nodes."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_safe.compat import torch_internals
from sb3_safe.compat.library_code import format_source_location
from sb3_safe.compat.supported_modules import (
    CONTAINERS,
    CONVOLUTIONAL,
    LAYERS,
    RECURRENT,
    contains_only,
    is_unmodified_module,
)

# What SB3's distributions keep from their last use. To a graph, the noise is an input and all of them are outputs.
NOISE_ATTRIBUTES = ("exploration_mat", "exploration_matrices")
STATE_ATTRIBUTES = (
    *NOISE_ATTRIBUTES,
    *("distribution", "distributions", "gaussian_actions", "_latent_sde", "weights_dist"),
)


class GraphDependencies(NamedTuple):
    """What a captured function reads and writes, beside its arguments.

    :ivar modules: The policy, and any other modules that it runs
    :ivar optimizers: Those that it steps
    :ivar trained: The modules that it trains
    :ivar tensors: Any weights and statistics outside the modules
    :ivar unused: Names of the policy's children that it never runs
    :ivar calls_policy: Whether it calls the policy itself, which fires its hooks, and not one of its methods
    """

    modules: tuple[nn.Module, ...]
    optimizers: tuple[Optimizer, ...] = ()
    trained: tuple[nn.Module, ...] = ()
    tensors: tuple[Tensor, ...] = ()
    unused: tuple[str, ...] = ()
    calls_policy: bool = False


class CapturePlan:
    """Proposes the eager nodes of a graph. Whether that proposal is safe is decided by observing a warm-up call.

    :param dependencies: Those of the function
    :param eager_layers: Supported layers that are faster as eager nodes on this device
    :ivar captured: The modules whose code the graph may hold
    :ivar eager: The modules that are eager nodes, each with all that it contains
    :ivar user_defined: Those of them that are not made of supported layers
    :ivar distributions: The action distributions, which keep tensors between calls
    :ivar veto: Why the function cannot be captured at all, if so
    """

    def __init__(self, dependencies: GraphDependencies, eager_layers: frozenset[type]) -> None:
        self.dependencies = dependencies
        self.captured: list[nn.Module] = []
        self.eager: list[nn.Module] = []
        self.user_defined: list[nn.Module] = []
        self.distributions: list[object] = []
        self.veto = "a global hook has to fire" if any(torch_internals.GLOBAL_MODULE_HOOKS) else ""
        policy = dependencies.modules[0]
        is_plain_call = torch_internals.has_default_call(policy) and not any(torch_internals.get_module_hooks(policy))
        if dependencies.calls_policy and not is_plain_call:
            self.veto = "the policy has a hook or its own __call__"
        if dependencies.optimizers and any(type(module) in RECURRENT for module in policy.modules()):
            # No gradient passes through an eager LSTM into the graph, so a CNN in front of it is eager too.
            eager_layers |= CONVOLUTIONAL | RECURRENT
        self._eager_layers, self._visited = eager_layers, set[nn.Module]()
        for module in dependencies.modules:
            self._visit_module(module)

    def _visit_module(self, module: nn.Module) -> None:
        if module in self._visited:
            return
        self._visited.add(module)
        is_policy = module is self.dependencies.modules[0]
        if is_policy or (isinstance(module, CONTAINERS) and is_unmodified_module(module)):
            self.captured.append(module)
            distribution = vars(module).get("action_dist")
            self.distributions += filter(None, [distribution, getattr(distribution, "bijector", None)])
            for name, child in module.named_children():
                if not (is_policy and name in self.dependencies.unused):
                    self._visit_module(child)
        elif contains_only(module, LAYERS):
            self.captured += module.modules()
            if any(type(each) in self._eager_layers for each in module.modules()):
                self.eager.append(module)
        elif torch_internals.has_default_call(module):
            self.eager.append(module)
            self.user_defined.append(module)
        else:
            self.veto = f"{describe_class(type(module))} is compiled, or has a __call__ of its own"

    def get_noise_slots(self) -> list[tuple[dict[str, object], str]]:
        """Return the dict and the key of each of gSDE's noise matrices."""
        return [(vars(each), name) for each in self.distributions for name in NOISE_ATTRIBUTES if name in vars(each)]


def describe_class(cls: type) -> str:
    """Return the name of a module's class, with the source location of a user-defined ``forward``.

    :param cls: A subclass of ``nn.Module``
    """
    return cls.__name__ + format_source_location(getattr(cls, "forward", None))
