"""Checks of the policy's modules."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_safe.diagnostics.setup_checks.context import LearnCall

# Identifiers and strings with which a constructor loads weights: torch's, Hugging Face's, timm's and torchvision's.
_LOADING_NAME = re.compile(r"load_state_dict|from_pretrained|create_model|load|copy_|\w+_Weights|DEFAULT|IMAGENET\w+")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_CRITIC_NAME = re.compile(r"value|critic|(?<![a-z])vf(?![a-z])")
_DROPOUT_CLASSES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def check_unregistered_layers(call: LearnCall) -> str | None:
    """A plain list, tuple or dict holds trainable layers, which torch does not see."""
    registered_ids = set(map(id, call.policy.parameters()))
    for owner in call.policy.modules():
        for name, container in vars(owner).items():
            if name in _MODULE_ATTRIBUTES or not isinstance(container, (list, tuple, dict)):
                continue
            # A list is also the usual way to hide a frozen network on purpose.
            layers = [layer for layer in _find_in_container(container, nn.Module) if layer.training]
            parameters = [parameter for layer in layers for parameter in layer.parameters()]
            parameters += _find_in_container(container, nn.Parameter)
            count = sum(each.numel() for each in parameters if each.requires_grad and id(each) not in registered_ids)
            if count:
                kind = "Dict" if isinstance(container, dict) else "List"
                return (
                    f"{type(owner).__name__}.{name} is a plain {type(container).__name__} with {count:,} trainable "
                    "weights, so torch does not register them: they are not trained, saved or moved to the device. "
                    f"Use torch.nn.{'Module' if layers else 'Parameter'}{kind}."
                )
    return None


def _find_in_container(container: object, kind: type[Any], max_depth: int = 3) -> list[Any]:
    """Return the instances in nested containers. The depth is limited, since a container may contain itself."""
    if isinstance(container, kind):
        return [container]
    if max_depth == 0 or not isinstance(container, (list, tuple, dict)):
        return []
    items = container.values() if isinstance(container, dict) else container
    return [instance for item in items for instance in _find_in_container(item, kind, max_depth - 1)]


def find_erased_layers(policy: BasePolicy) -> dict[str, float]:
    """Return a checksum, by name, of each pretrained layer of a features extractor that ``ortho_init`` overwrote.

    A layer counts as pretrained if it is frozen, or if it was written to once more than a new layer and comes from
    the extractor's arguments or from a constructor that loads weights.

    :param policy: A policy that has just been built
    """
    value_net = getattr(policy, "value_net", None)
    if not getattr(policy, "ortho_init", False) or not isinstance(value_net, nn.Linear):
        return {}
    extractor_modules = {name: module for name, module in policy.named_modules() if "features_extractor" in name}
    arguments = policy.features_extractor_kwargs
    may_load = bool(_find_in_container(arguments, nn.Module)) or any(
        _LOADING_NAME.fullmatch(name) for module in extractor_modules.values() for name in _iterate_code_names(module)
    )
    return {
        name: _compute_checksum(layer)
        for name, layer in extractor_modules.items()
        if isinstance(layer, (nn.Linear, nn.Conv2d))
        and isinstance(weight := dict(layer.named_parameters(recurse=False)).get("weight"), nn.Parameter)
        # value_net has had the default initialization and ortho_init, and no other write.
        and (not weight.requires_grad or (may_load and weight._version > value_net.weight._version))
    }


def _iterate_code_names(module: nn.Module) -> Iterator[str]:
    """Yield the identifiers and strings in the constructor of a module that is not torch's."""
    code = getattr(type(module).__init__, "__code__", None)
    if code is not None and not type(module).__module__.startswith("torch."):
        yield from (name for name in (*code.co_names, *code.co_consts) if isinstance(name, str))


def _compute_checksum(layer: nn.Module) -> float:
    return sum(parameter.detach().abs().sum().item() for parameter in layer.parameters())


def check_erased_weights(call: LearnCall) -> str | None:
    """``ortho_init`` has overwritten pretrained weights, and nothing has restored them since."""
    erased_layers: Mapping[str, float] = call.record.erased_layers
    layers = dict(call.policy.named_modules()) if erased_layers else {}
    names = [
        name for name in layers if name in erased_layers and _compute_checksum(layers[name]) == erased_layers[name]
    ]
    if not names:
        return None
    others = f" and of {len(names) - 1} more layer{'s' if len(names) > 2 else ''}" if len(names) > 1 else ""
    return (
        f"ortho_init=True, the default, has replaced the pretrained weights of {names[0]}{others} with random ones. "
        'Pass policy_kwargs={"ortho_init": False, ...}.'
    )


def check_dropout(call: LearnCall) -> str | None:
    """Dropout is active in the actor during an update that compares it with the rollout's policy."""
    if "clip_range" not in call.attributes and "cg_max_steps" not in call.attributes:
        return None
    for name, module in call.policy.named_modules():
        probability = 0.0
        if isinstance(module, _DROPOUT_CLASSES):
            probability = module.p
        elif isinstance(module, nn.MultiheadAttention) or (isinstance(module, nn.RNNBase) and module.num_layers > 1):
            probability = module.dropout
        if probability > 0 and module.training and not _CRITIC_NAME.search(name):
            return (
                f"policy.{name} applies dropout with p={probability:g} in the update, but not in the rollout. So the "
                "probability ratio differs from 1 before any weight has changed, and the clipping or the KL limit "
                "reacts to that noise. Remove the dropout from the actor."
            )
    return None
