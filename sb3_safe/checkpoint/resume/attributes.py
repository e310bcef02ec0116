"""Tracks the attributes that training changes on the model and its callbacks. All others keep the script's values."""

from __future__ import annotations

import inspect
import io
import pickle
import random
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th

from sb3_safe.checkpoint.resume.checksums import ChecksumWriter, get_object_checksum

# Maps each owner's name to the values of its attributes.
Values = dict[str, dict[str, Any]]
# An owner's name and an attribute's.
Key = tuple[str, str]

_CONTAINER_TYPES = (list, dict, set, deque, np.ndarray)
_PLAIN_MODULES = ("builtins", "collections", "numpy", "random")
_MAX_COPIED_LENGTH = 1000


@dataclass
class ChangedAttributes:
    """The attributes that training has changed, in this call of ``learn`` or an earlier one.

    :ivar keys: All of them
    :ivar rebound: Those that were assigned another object, and not modified in place
    """

    keys: set[Key] = field(default_factory=set)
    rebound: set[Key] = field(default_factory=set)


class _PlainPickler(pickle.Pickler):
    """Accepts built-in types, arrays, tensors and random generators, however nested."""

    def reducer_override(self, value: object) -> Any:
        if type(value) is th.Tensor and not value.requires_grad:
            return _convert_to_tensor, (value.numpy(force=True),)
        named = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
        if value is not _convert_to_tensor and str(named.__module__).partition(".")[0] not in _PLAIN_MODULES:
            raise TypeError
        return NotImplemented


def _convert_to_tensor(array: np.ndarray) -> th.Tensor:
    return th.from_numpy(array)


def _get_plain_checksum(value: object) -> int | None:
    pickler = _PlainPickler(writer := ChecksumWriter(), 5)
    # Without the memo, equal values give equal bytes.
    pickler.fast = True
    try:
        pickler.dump(value)
    except (TypeError, ValueError, AttributeError, RuntimeError, pickle.PicklingError):
        return None
    return writer.value


def _copy_to_cpu(values: Values) -> Values:
    _PlainPickler(file := io.BytesIO(), 5).dump(values)
    return pickle.loads(file.getvalue())  # type: ignore[no-any-return]


class AttributeTracker:
    """Follows the attributes of named objects through one call of ``learn``.

    :param ignored_names: For each owner, the attributes that are not tracked
    :param changed: Updated in place
    :param excluded: Objects whose changes do not count as changes of an attribute that refers to them
    """

    def __init__(
        self,
        owners: Mapping[str, object],
        ignored_names: Mapping[str, Collection[str]],
        changed: ChangedAttributes,
        excluded: list[object],
    ) -> None:
        self._tables = {name: vars(owner) for name, owner in owners.items()}
        self._ignored_names, self._changed, self._excluded = ignored_names, changed, excluded
        self._initial_values: dict[Key, object] = {}
        self._initial_checksums: dict[Key, tuple[bool, int]] = {}
        self._copied_keys: list[Key] = []
        self._marked_tables: Values = {}
        self._marked_lengths: dict[Key, int] = {}

    def _flatten(self, tables: Values) -> dict[Key, Any]:
        return {
            (owner, name): value
            for owner, table in tables.items()
            for name, value in list(table.items())
            if name not in self._ignored_names[owner]
        }

    def _get_checksum(self, value: object) -> tuple[bool, int]:
        """Return whether a value can be stored, and its checksum."""
        if inspect.isfunction(value):
            # What its closure refers to is not the owner's state.
            return False, id(value)
        if (checksum := _get_plain_checksum(value)) is not None:
            return True, checksum
        return False, get_object_checksum(value, self._excluded)[0]

    def start(self) -> None:
        """Take the current values as the script's."""
        self._initial_values = self._flatten(self._tables)
        self._initial_checksums = {key: self._get_checksum(value) for key, value in self._initial_values.items()}
        self._copied_keys = [
            key
            for key, value in self._initial_values.items()
            if isinstance(value, _CONTAINER_TYPES) and self._initial_checksums[key][0]
        ]

    def mark(self) -> None:
        """Record the current values. This may run at every step, so copies are shallow, and skip large containers."""
        tables, lengths = {owner: table.copy() for owner, table in self._tables.items()}, {}
        for owner, name in self._copied_keys:
            if isinstance(value := tables[owner].get(name), _CONTAINER_TYPES):
                if (value.size if isinstance(value, np.ndarray) else len(value)) <= _MAX_COPIED_LENGTH:
                    tables[owner][name] = value.copy()
                elif isinstance(value, list):
                    lengths[owner, name] = len(value)
        self._marked_tables, self._marked_lengths = tables, lengths

    def get_changed_values(self, at_mark: bool) -> tuple[Values, list[Key]]:
        """Return copies of the changed attributes that can be stored, and the keys of the other changed ones.

        :param at_mark: Whether to use the values of the last :meth:`mark` in place of the current ones
        """
        values: Values = {owner: {} for owner in self._tables}
        unrestorable_keys = []
        for key, value in self._flatten(self._marked_tables if at_mark else self._tables).items():
            owner, name = key
            if at_mark and key in self._marked_lengths:
                value = value[: self._marked_lengths[key]]
            is_plain, _ = checksum = self._get_checksum(value)
            if checksum != self._initial_checksums.get(key):
                self._changed.keys.add(key)
                if self._tables[owner].get(name) is not self._initial_values.get(key):
                    self._changed.rebound.add(key)
            if key in self._changed.keys and is_plain:
                values[owner][name] = value
            elif key in self._changed.keys:
                unrestorable_keys.append(key)
        return _copy_to_cpu(values), unrestorable_keys

    def restore(self, values: Values, skipped_keys: Collection[Key]) -> None:
        """Restore stored values. Arrays and containers are filled in place, since an env may share them."""
        tracked_values = _copy_to_cpu({owner: values[owner] for owner in self._tables if owner in values})
        restorer = _InPlaceRestorer()
        for key, value in self._flatten(tracked_values).items():
            owner, name = key
            self._changed.keys.add(key)
            if key not in skipped_keys:
                current = self._tables[owner].get(name)
                # An object that was replaced during training may be a constant that others still use.
                in_place = key not in self._changed.rebound
                self._tables[owner][name] = restorer.restore(current, value, in_place)


class _InPlaceRestorer:
    """Fills each object at most once, and keeps the aliasing among the stored values."""

    def __init__(self) -> None:
        self._results: dict[int, Any] = {}
        self._filled: dict[int, object] = {}

    def restore(self, current: Any, stored: Any, in_place: bool = True) -> Any:
        """Return ``current`` with the content of ``stored`` if it can take it, and otherwise ``stored``."""
        if isinstance(stored, th.Tensor) and isinstance(current, th.Tensor) and not in_place:
            return stored.to(current.device)
        if not in_place or type(current) is not type(stored) or isinstance(stored, (int, float, str)):
            return self._results.get(id(stored), stored)
        if id(stored) not in self._results:
            is_available = id(current) not in self._filled
            self._filled[id(current)] = current
            self._results[id(stored)] = self._fill(current, stored) if is_available else stored
        return self._results[id(stored)]

    def _fill(self, current: Any, stored: Any) -> Any:
        if isinstance(stored, (list, deque, tuple)):
            previous_items = iter(current)
            items = [self.restore(next(previous_items, None), item) for item in stored]
            if isinstance(stored, tuple):
                return tuple(items)
            current.clear()
            current.extend(items)
        elif isinstance(stored, (dict, set)):
            entries = stored
            if isinstance(stored, dict):
                entries = {key: self.restore(current.get(key), item) for key, item in stored.items()}
            current.clear()
            current.update(entries)
        elif isinstance(stored, np.ndarray):
            if (current.shape, current.dtype) != (stored.shape, stored.dtype) or not current.flags.writeable:
                return stored
            current[...] = stored
        elif isinstance(stored, th.Tensor):
            if (current.shape, current.dtype) != (stored.shape, stored.dtype):
                return stored.to(current.device)
            current.detach().copy_(stored)
        elif isinstance(stored, np.random.Generator) and type(current.bit_generator) is type(stored.bit_generator):
            current.bit_generator.state = stored.bit_generator.state
        elif isinstance(stored, (np.random.RandomState, random.Random)):
            current.__setstate__(stored.__getstate__())  # type: ignore[union-attr]
        else:
            return stored
        return current
