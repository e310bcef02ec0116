"""Resolves a bound method to its function."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType


def get_bound_function(method: object, owner: object) -> Callable[..., object] | None:
    """Return the function of an ordinary bound method, or None for anything else, such as a patch.

    :param method: An attribute of ``owner``, or of ``super()`` in one of its methods
    :param owner: The object that the method must be bound to
    """
    return method.__func__ if type(method) is MethodType and method.__self__ is owner else None
