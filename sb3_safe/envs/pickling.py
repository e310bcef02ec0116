"""Serialization of commands and results. Default pickling of NumPy values takes longer than a small env's step."""

from __future__ import annotations

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np

from sb3_safe.core.values import NUMPY_SCALAR_TYPES


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Omit the dtype object, which dominates the cost for scalars and small arrays."""
        if (value_type := type(value)) in NUMPY_SCALAR_TYPES:
            return value_type, (value.item(),)
        # Protocol 5 avoids a copy of a large array, but keeps the read-only flag, which DummyVecEnv clears.
        if _is_numeric_array(value) and (value.nbytes < 2**12 or not value.flags.writeable):
            return np.ndarray, _get_array_arguments(value)
        return NotImplemented


def _is_numeric_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "fiub"


def _get_array_arguments(array: np.ndarray) -> tuple[tuple[int, ...], str, bytearray]:
    return array.shape, array.dtype.str, bytearray(array.data)


def pack_result(result: object) -> bytes:
    """Pickle anything that ``DummyVecEnv`` could copy, including local classes and functions."""
    try:
        _Pickler(file := io.BytesIO(), 5).dump(result)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(result))
    return file.getvalue()


class Snapshot:
    """Pickles a value immediately, before its env can mutate it. A snapshot unpickles as that value."""

    def __init__(self, value: object) -> None:
        self.pickled = pack_result(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


def pack_arguments(arguments: Any) -> tuple[Any, ...] | bytes:
    """Convert the arguments of a command, such as a batch of actions, to built-in types."""
    return _get_array_arguments(arguments) if _is_numeric_array(arguments) else bytes(ForkingPickler.dumps(arguments))


def unpack_arguments(packed: tuple[Any, ...] | bytes) -> Any:
    """Invert ``pack_arguments``."""
    return pickle.loads(packed) if isinstance(packed, bytes) else np.ndarray(*packed)
