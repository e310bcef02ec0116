"""Checksums and JSON descriptions of arbitrary values, which are equal in every process and on every device."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import functools
import math
import os
import pickle
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

# Starts the description of a value that cannot be compared, such as a socket.
UNKNOWN = "<not comparable: "
SCALAR_TYPES = (bool, int, float, str, type(None), np.generic)
_PICKLED_DIRECTLY = {bool, int, float, str, bytes, bytearray, type(None), list, tuple, dict}
_MAX_LISTED_ITEMS = 16
_MAX_STRING_LENGTH = 1000
MAX_DEPTH = 6
_MAX_CHECKSUMMED_FILE_BYTES = 2**30


class ChecksumWriter:
    """A binary file that keeps only the CRC-32 of its content."""

    value = 0

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        """Add ``data`` to the checksum."""
        self.value = zlib.crc32(data if isinstance(data, bytes) else pickle.PickleBuffer(data).raw(), self.value)


def get_digest(value: object) -> str:
    """Return a checksum of ``repr(value)``."""
    return f"{zlib.crc32(repr(value).encode()):08x}"


def get_file_checksum(path: str | os.PathLike[str]) -> int:
    """Return the CRC-32 of a file's content."""
    writer = ChecksumWriter()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            writer.write(chunk)
    return writer.value


def get_object_checksum(value: object, excluded: Iterable[object] = ()) -> tuple[int, bool]:
    """Return a checksum of all that ``value`` refers to, and whether every part of it could be read.

    :param excluded: Objects of which only the type counts
    """
    pickler = _CanonicalPickler(writer := ChecksumWriter(), excluded)
    try:
        pickler.dump(value)
    except Exception:
        # Cyclic containers, and whatever a user-defined __getstate__ raises.
        return writer.value, False
    return writer.value, pickler.is_complete


class _CanonicalPickler(pickle.Pickler):
    """Replaces each object by built-in values that depend on no address, hash seed or device."""

    def __init__(self, file: ChecksumWriter, excluded: Iterable[object]) -> None:
        super().__init__(file, 4)
        # Without the memo, equal values give equal bytes.
        self.fast = self.is_complete = True
        self._excluded_ids = set(map(id, excluded))
        # The objects are kept alive, so that no id is reused.
        self._visited: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: Any) -> object:
        if type(value) in _PICKLED_DIRECTLY:
            return None
        if isinstance(value, (np.ndarray, np.generic)):
            array = np.asarray(value)
            content = array.tolist() if array.dtype.kind in "OT" else zlib.crc32(array.ravel().view(np.uint8).data)
            return [str(array.dtype), array.shape, content]
        if isinstance(value, (set, frozenset)):
            return sorted(repr(each) if type(each) is str else str(get_object_checksum(each)) for each in value)
        if isinstance(value, (type, ModuleType)):
            return value.__name__
        if id(value) in self._excluded_ids or isinstance(value, (VecEnv, BaseCallback, Logger)):
            return type(value).__name__
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        try:
            return _reduce(value)
        except Exception:
            self.is_complete = False
            return type(value).__name__


def get_data_types() -> tuple[type, ...]:
    """Return the types of arrays and tables. Importing pandas takes half a second, and no table exists before that."""
    pd = sys.modules.get("pandas")
    return (np.ndarray, th.Tensor, pd.DataFrame, pd.Series) if pd else (np.ndarray, th.Tensor)


def _reduce(value: Any) -> object:
    if isinstance(value, th.Tensor):
        return [_convert_to_array(value)]
    if (pd := sys.modules.get("pandas")) and isinstance(value, (pd.DataFrame, pd.Series)):
        columns = list(value.columns) if isinstance(value, pd.DataFrame) else [value.name]
        with suppress(TypeError):
            return [columns, pd.util.hash_pandas_object(value).to_numpy()]
        return [columns, value.index.to_numpy(), value.to_numpy(object)]
    if isinstance(value, BaseAlgorithm):
        return [dict(value.policy.state_dict())]
    if isinstance(value, gym.Space):
        return repr(value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        global_values = {name: value.__globals__.get(name) for name in value.__code__.co_names}
        global_data = {
            name: each
            for name, each in global_values.items()
            if each is not None and isinstance(each, (*SCALAR_TYPES, *get_data_types()))
        }
        return [value.__code__, value.__defaults__, value.__kwdefaults__, closure, global_data]
    if isinstance(value, (BuiltinFunctionType, np.ufunc)):
        return value.__name__
    reducer = copyreg.dispatch_table.get(type(value))  # type: ignore[attr-defined]
    parts = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return parts
    constructor, *parts = parts
    name = getattr(constructor, "__name__", type(value).__name__)
    return [name, *(list(part) if isinstance(part, Iterator) else part for part in parts)]


def _convert_to_array(tensor: th.Tensor) -> np.ndarray:
    dense = tensor.detach().to_dense()
    return (dense.float() if dense.dtype == th.bfloat16 else dense).numpy(force=True)


class ValueDescriber:
    """Describes small values literally, so that an error message can show them, and all others by a checksum.

    :param excluded: Objects that are described separately. References to them are not followed.
    :param cache: The descriptions of data by its address, for envs that share it
    :ivar files: A description of the content of each file whose path was among the values
    """

    def __init__(self, excluded: Iterable[object] = (), cache: dict[object, Any] | None = None) -> None:
        self._excluded, self._cache = list(excluded), {} if cache is None else cache
        self.files: dict[str, str] = {}

    def describe(self, value: Any, depth: int = 0) -> Any:
        """Return a value that JSON can store."""
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, get_data_types()):
            # The entry keeps the data alive, so that its id is not reused.
            if (key := (os.getpid(), id(value))) not in self._cache:
                self._cache[key] = self._describe_data(value, depth), value
            return self._cache[key][0]
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        if isinstance(value, str) and len(value) <= _MAX_STRING_LENGTH:
            if os.path.isfile(value):
                self.files[f"the content of {value}"] = _describe_file(value)
            return value
        if value is None or isinstance(value, (bool, int, float)):
            return value
        if isinstance(value, type):
            return value.__name__
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if isinstance(value, (Mapping, list, tuple)) and depth < MAX_DEPTH:
            return self._describe_items(value, depth + 1)
        return self._describe_object(value)

    def _describe_items(self, container: Any, depth: int) -> object:
        items: dict[str, object] | list[object]
        if isinstance(container, Mapping):
            items = {str(self.describe(key, depth)): self.describe(item, depth) for key, item in container.items()}
        else:
            items = [self.describe(item, depth) for item in container]
        if len(items) <= _MAX_LISTED_ITEMS:
            return items
        text = repr(items)
        if UNKNOWN in text:
            return f"{UNKNOWN}{type(container).__name__}>"
        return f"{len(items)} items with checksum {zlib.crc32(text.encode()):08x}"

    def _describe_data(self, data: Any, depth: int) -> object:
        array = _convert_to_array(data) if isinstance(data, th.Tensor) else data
        if not (type(array) in (np.ndarray, np.memmap) and array.dtype.kind in "biuf"):
            return self._describe_object(data)
        if array.size <= _MAX_LISTED_ITEMS:
            return self.describe(array.tolist(), depth)
        return f"{array.shape} values with checksum {zlib.crc32(np.ascontiguousarray(array).data):08x}"

    def _describe_object(self, value: object) -> str:
        name = value.__name__ if isinstance(value, FunctionType) else type(value).__name__
        checksum, is_complete = get_object_checksum(value, self._excluded)
        return f"{name} with checksum {checksum:08x}" if is_complete else f"{UNKNOWN}{name}>"


def _describe_file(path: str) -> str:
    try:
        status = os.stat(path)
        if status.st_size > _MAX_CHECKSUMMED_FILE_BYTES:
            return f"{status.st_size:,} bytes modified at {status.st_mtime:.0f}"
        checksum = _get_cached_file_checksum(os.path.abspath(path), status.st_size, status.st_ctime_ns)
        return f"{status.st_size:,} bytes with checksum {checksum:08x}"
    except OSError:
        return f"{UNKNOWN}file>"


@functools.lru_cache(maxsize=4096)
def _get_cached_file_checksum(path: str, size: int, changed_at: int) -> int:
    return get_file_checksum(path)
