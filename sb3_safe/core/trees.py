"""Walking nested dicts and tuples, such as an observation or an operation's arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from torch import Tensor
from torch.optim import Optimizer

T = TypeVar("T")
Leaf = TypeVar("Leaf")


def iterate_leaves(value: object, label: str, pattern: str = '{}["{}"]') -> Iterator[tuple[str, Any]]:
    """Yield each array in an observation, or each simple space in a space, with a label that points to it.

    :param pattern: Joins a label and a key
    """
    if isinstance(value, (dict, spaces.Dict)):
        for key, item in value.items():
            yield from iterate_leaves(item, pattern.format(label, key), pattern)
    elif isinstance(value, (tuple, spaces.Tuple)):
        for index, item in enumerate(value):
            yield from iterate_leaves(item, f"{label}[{index}]", pattern)
    else:
        yield label, value


def map_leaves(function: Callable[[Any], object], value: Any, kind: type | tuple[type, ...] | None = None) -> Any:
    """Apply a function to each array in an observation.

    :param kind: Apply it to the instances of this type instead, and look for them in lists too
    """
    if kind and isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: map_leaves(function, item, kind) for key, item in value.items()}
    if isinstance(value, tuple) or (kind and isinstance(value, list)):
        items = [map_leaves(function, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value if kind else function(value)


def find_instances(value: object, kind: type[Leaf] | tuple[type[Leaf], ...]) -> list[Leaf]:
    """Return the instances of a type in a nested value, in order."""
    instances: list[Leaf] = []
    map_leaves(instances.append, value, kind)
    return instances


def replace_instances(template: T, kind: type | tuple[type, ...], values: list[Leaf]) -> T:
    """Return a nested value with ``values`` in place of those that :func:`find_instances` finds."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), template, kind)


def copy_row(batch: object, index: int) -> Any:
    """Return a copy of one env's part of a batch of observations or actions."""
    return None if batch is None else map_leaves(lambda rows: np.array(rows[index])[()], batch)


def get_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Return the weights in all of an optimizer's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def iterate_named_leaves(state: Mapping[str, object], kind: type[Leaf]) -> Iterator[tuple[str, Leaf]]:
    """Yield the instances of a type in nested state dicts, with dotted names."""
    return ((name[1:], leaf) for name, leaf in iterate_leaves(dict(state), "", "{}.{}") if isinstance(leaf, kind))
