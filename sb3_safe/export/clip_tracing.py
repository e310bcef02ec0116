"""Recognizes a ``TransformObservation`` that only clips the output of ``NormalizeObservation``, as CleanRL's does."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import wrappers
from gymnasium.wrappers import vector as vector_wrappers
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.core.env_calls import call_in_envs, is_idle
from sb3_safe.core.wrappers import Layer
from sb3_safe.normalization.gymnasium_wrappers import OBSERVATION_NORMALIZERS, get_gymnasium_layers

_TRANSFORM_CLASSES = (wrappers.TransformObservation, vector_wrappers.TransformObservation)


class _SymbolicObservation:
    """Has no values, and supports only a clip to ``[-limit, limit]``. So any other use of it raises."""

    def __init__(self, limit: float = np.inf) -> None:
        self.limit = limit

    def clip(self, low: Any, high: Any) -> _SymbolicObservation:
        if not (isinstance(low, Real) and isinstance(high, Real) and -float(low) == float(high) > 0):
            raise TypeError(f"The bounds {low} and {high} are not symmetric scalars.")
        return _SymbolicObservation(min(self.limit, float(high)))

    def __array_function__(self, function: object, types: object, args: Any, kwargs: Any) -> Any:
        if function is not np.clip or args[0] is not self or kwargs.keys() - {"a_min", "a_max"}:
            return NotImplemented
        return self.clip(*args[1:], *(kwargs[name] for name in ("a_min", "a_max") if name in kwargs))


def find_clip_limit(venv: VecEnv | None) -> float | None:
    """Return ``limit`` if the one transform around ``NormalizeObservation`` clips to ``[-limit, limit]``, or None.

    :param venv: The model's env. All of its envs must have the same limit.
    """
    if venv is None or not is_idle(venv):
        return None
    distinct_limits = set(filter(None, call_in_envs(venv, _trace_transforms)))
    return distinct_limits.pop()[0] if list(map(len, distinct_limits)) == [1] else None


def _trace_transforms(env: Layer) -> tuple[float | None, ...]:
    """Return the clip limit of each ``TransformObservation`` outside a ``NormalizeObservation``."""
    limits, is_normalized = [], False
    for layer in get_gymnasium_layers(env):
        if is_normalized and type(layer) in _TRANSFORM_CLASSES:
            limits.append(_trace_clip(layer.func))
        is_normalized |= isinstance(layer, OBSERVATION_NORMALIZERS)
    return tuple(limits)


def _trace_clip(function: Callable[[Any], object]) -> float | None:
    try:
        result = function(_SymbolicObservation())
    except Exception:
        return None
    # A function that returns its argument may have clipped an array in place, after a test of its type.
    return result.limit if isinstance(result, _SymbolicObservation) and np.isfinite(result.limit) else None
