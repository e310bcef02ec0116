"""Validation of constructor arguments. Each function raises a ``ValueError`` that names the argument and its value."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def require_number(name: str, value: Any, minimum: float = 0, *, inclusive: bool = False, finite: bool = True) -> None:
    """Require a real number above ``minimum``. A bool is not a number, and a 0-dimensional array or tensor is.

    :param name: The argument's name
    :param value: The argument's value
    :param minimum: The lower bound
    :param inclusive: Whether ``minimum`` itself is allowed
    :param finite: Whether infinity is rejected
    """
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, Real) and not isinstance(number, bool):
        number = float(number)
        if (number >= minimum if inclusive else number > minimum) and (number < math.inf or not finite):
            return
    kind = "a finite number" if finite else "a number"
    raise ValueError(f"{name} must be {kind} {'>=' if inclusive else '>'} {minimum:g}, not {value!r}.")


def require_positive_integer(name: str, value: object) -> None:
    """Require an integer of at least 1."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


def require_bool(name: str, value: object) -> None:
    """Require True, False, 1 or 0. A string such as ``"false"`` would otherwise count as True."""
    if not (isinstance(value, (Integral, np.bool_)) and value in (0, 1)):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def require_callable(name: str, value: object) -> None:
    """Require a function or another callable."""
    if not callable(value):
        raise ValueError(f"{name} must be callable, not {value!r}.")
