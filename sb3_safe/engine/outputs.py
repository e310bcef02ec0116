"""Plans how a function's nested result is rebuilt from a flat list of tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from sb3_safe.core.trees import find_instances
from sb3_safe.engine.launch import Builder, build_container, build_instance, get_constant


def create_builder(value: object, tensors: list[Tensor]) -> Builder:
    """Return a function that builds a value anew from other tensors.

    :param value: Tensors and constants, in tuples, lists, dicts and torch's distributions
    :param tensors: The value's tensors are appended to it, each once. The builder takes a list in the same order.
    """
    if isinstance(value, Tensor):
        if not any(each is value for each in tensors):
            tensors.append(value)
        return itemgetter(next(index for index, each in enumerate(tensors) if each is value))
    if isinstance(value, Distribution):
        return _create_container_builder(partial(build_instance, type(value)), vars(value), tensors)
    if type(value) is dict:
        return _create_container_builder(dict, value, tensors)
    if isinstance(value, (tuple, list)):
        return _create_container_builder(getattr(value, "_make", type(value)), list(value), tensors)
    return partial(get_constant, value)


def _create_container_builder(create: Callable[[Any], object], items: Any, tensors: list[Tensor]) -> Builder:
    constants, builders = items.copy(), []
    for key, item in items.items() if isinstance(items, dict) else enumerate(items):
        if isinstance(item, (list, dict)) or find_instances(item, (Tensor, Distribution)):
            # The tensors of the capturing call must not be kept alive.
            constants[key] = None
            builders.append((key, create_builder(item, tensors)))
    return partial(build_container, create, constants, builders)
