"""The classes of torch and SB3 whose instances a graph may hold. Any other module is an eager node."""

from __future__ import annotations

from sb3_contrib.common import torch_layers as contrib_layers
from stable_baselines3.common import policies, torch_layers
from torch import nn

from sb3_safe.compat import torch_internals
from sb3_safe.compat.patching import has_unmodified_methods

# These treat each sample by itself, and draw no random numbers.
ROWWISE = frozenset(
    {
        *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Flatten, nn.Linear, nn.LayerNorm),
        *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid, nn.Softplus),
        *(nn.Hardtanh, nn.ReLU6, torch_layers.FlattenExtractor, torch_layers.CombinedExtractor),
    }
)
CONVOLUTIONAL = frozenset({nn.Conv2d, torch_layers.NatureCNN})
RECURRENT = frozenset({nn.LSTM})
LAYERS = ROWWISE | CONVOLUTIONAL | RECURRENT | {nn.Dropout, nn.BatchNorm1d, contrib_layers.BatchRenorm1d}
# SB3's policies, actors, critics and Q-networks. A graph follows their code, and may call any child as an eager node.
CONTAINERS = (policies.BaseModel, torch_layers.MlpExtractor)
# The methods by which SB3 enters a user-defined module, beside ``forward``.
ENTRY_METHODS = ("forward_actor", "forward_critic")


def is_unmodified_module(module: nn.Module) -> bool:
    """Return whether a call of a module starts in the library's own code, with no hook.

    :param module: Its children are not inspected
    """
    return (
        has_unmodified_methods(module, "forward", *ENTRY_METHODS)
        and torch_internals.has_default_call(module)
        and not any(torch_internals.get_module_hooks(module))
    )


def contains_only(module: nn.Module, classes: frozenset[type]) -> bool:
    """Return whether a module and all its descendants are unmodified instances of some classes.

    :param module: The root
    :param classes: Subclasses of these do not count
    """
    return all(type(each) in classes and is_unmodified_module(each) for each in module.modules())
