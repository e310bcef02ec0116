"""What makes a value a fault, and how to point at it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe.core.trees import iterate_leaves

# The largest value whose square is finite in float32.
OVERFLOW_LIMIT = math.sqrt(float(np.finfo(np.float32).max))
# An outlier has at least this absolute value, and this ratio to the largest earlier value of its element.
OUTLIER_FLOOR, OUTLIER_FACTOR = 1e9, 1e6
# This many outliers, within this many episodes of one env, are the env's real scale.
RECURRENCE_COUNT, RECURRENCE_WINDOW = 3, 10
# During the first steps of a VecEnv there is no scale to compare with, so no value is an outlier.
WARMUP_STEP_COUNT = 10
# The absolute value that replaces an infinite or overflowing reward on a terminating step. It leaves room below
# OVERFLOW_LIMIT for the gradient.
CLAMPED_REWARD = 1e15

# Below this size, plain Python is quicker than any NumPy call.
_PYTHON_SIZE = 64
# From about this size on, BLAS starts threads that then compete with torch's.
_BLAS_SIZE = 8192
NUMPY_SCALAR_TYPES = (np.float64, np.float32, np.int64, np.int32, np.bool_)
IMMUTABLE_TYPES = frozenset((*NUMPY_SCALAR_TYPES, float, int, bool, str, type(None)))


class InvalidValue(NamedTuple):
    """A validation error: the kind of quantity, its label with an index, and its state, such as ``"is nan"``."""

    kind: str
    label: str
    state: str
    spike: bool = False


def compute_magnitude(array: np.ndarray) -> float:
    """Return, quickly, an upper bound on an array's absolute values. It is NaN or inf if any of them is.

    :param array: Any array. For one of booleans or small integers the result is 0.
    """
    dtype = array.dtype
    if dtype.kind == "f" and array.size < _PYTHON_SIZE:
        return math.hypot(*array.ravel().tolist())
    if dtype.kind == "f" and array.size < _BLAS_SIZE:
        return math.sqrt(np.vdot(array, array))
    if not array.size or not (dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize >= 4)):
        return 0.0
    return max(float(array.max()), -float(array.min()))


def holds_only_scalars(*infos: Any) -> bool:
    """Return whether a shallow copy of each ``info`` is a complete copy."""
    return {dict}.issuperset(map(type, infos)) and IMMUTABLE_TYPES.issuperset(
        map(type, chain(*map(dict.values, infos)))
    )


def iterate_running_statistics(normalizer: VecNormalize | None) -> Iterator[tuple[str, RunningMeanStd]]:
    """Yield each ``RunningMeanStd`` of a ``VecNormalize``, if there is one, with its label."""
    for name in ("obs_rms", "ret_rms") if normalizer else ():
        yield from iterate_leaves(vars(normalizer).get(name, {}), name)


def find_first_index(flags: np.ndarray) -> tuple[int, ...]:
    """Return the index of the first True."""
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))


def find_invalid_index(array: np.ndarray, limit: float = OVERFLOW_LIMIT) -> tuple[int, ...] | None:
    """Return the index of the first value that is NaN or too large, if there is one.

    :param array: Any array
    :param limit: The smallest absolute value that is too large
    """
    if compute_magnitude(array) < limit:
        return None
    flags = ~(np.abs(array, dtype=np.float64) < limit)
    return find_first_index(flags) if flags.any() else None


def describe_invalid_value(kind: str, label: str, array: np.ndarray, index: tuple[int, ...]) -> InvalidValue:
    """Describe the invalid value ``array[index]``.

    :param kind: The kind of fault
    :param label: Names the array
    :param array: The array
    :param index: The index of the value
    """
    value = float(array[index])
    spike = abs(value) < OVERFLOW_LIMIT
    remark = " (a spike)" if spike else " (its square overflows float32)" if math.isfinite(value) else ""
    return InvalidValue(kind, f"{label}{list(index) or ''}", f"is {value:.3g}{remark}", spike)


def find_invalid(
    kind: str, value: object, label: str | None = None, limit: float = OVERFLOW_LIMIT
) -> InvalidValue | None:
    """Find the first invalid number in an array, or in a dict of arrays.

    :param kind: The kind of fault
    :param value: The array or dict
    :param label: Names the value. By default it is ``kind``.
    :param limit: The smallest absolute value that is too large
    """
    if type(value) is np.ndarray and compute_magnitude(value) < limit:
        return None
    for leaf_label, leaf in iterate_leaves(value, label or kind):
        array = np.asarray(leaf)
        if (index := find_invalid_index(array, limit)) is not None:
            return describe_invalid_value(kind, leaf_label, array, index)
    return None
