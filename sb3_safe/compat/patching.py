"""Temporary changes to objects that belong to the user or to SB3, all reverted afterwards."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import is_
from typing import Any

from sb3_safe.compat.library_code import is_unmodified

ABSENT = object()
# An object, the name of one of its methods, and the wrapper for :meth:`Patches.replace_unmodified`.
Replacement = tuple[object, str, Callable[..., object]]
_FORWARDED = ("__name__", "__qualname__", "__self__", "__func__", "__code__")


class Patch(partial[object]):
    """Wraps one method of one object, and forwards calls unchanged once it has been reverted.

    It follows the class, whose method the user may replace meanwhile. A copy of the object gets its own method.
    """

    previous: object
    target: tuple[object, str]
    switch: list[Callable[..., object]]
    is_reverted: bool

    @classmethod
    def create(cls, owner: object, name: str, wrapper: Callable[..., object], requires_unmodified: bool) -> Patch:
        """Create a patch. One lies on the path of each env step, so the call is a closure, which is fastest."""
        method, previous, kind = getattr(owner, name), vars(owner).get(name, ABSENT), type(owner)
        inherited, switch = (
            getattr(kind, name, None),
            [wrapper] if not requires_unmodified or has_unmodified_methods(owner, name) else [],
        )

        def call_method(*args: object, **kwargs: object) -> object:
            nonlocal inherited, method
            if getattr(kind, name, None) is not inherited:
                inherited, attribute = getattr(kind, name), inspect.getattr_static(kind, name)
                if previous is ABSENT:
                    method = attribute.__get__(owner, kind) if hasattr(attribute, "__get__") else attribute
                if requires_unmodified and not is_unmodified(inherited):
                    switch.clear()
            return switch[0](method, *args, **kwargs) if switch else method(*args, **kwargs)

        patch = cls(call_method)
        # Exporters and schedulers read these off a method.
        vars(patch).update({key: getattr(method, key) for key in _FORWARDED if hasattr(method, key)})
        vars(patch).update(
            __wrapped__=method, previous=previous, switch=switch, is_reverted=False, target=(owner, name)
        )
        return patch

    def __reduce__(self) -> tuple[object, ...]:
        previous = get_unpatched_value(self)
        return (getattr, self.target) if previous is ABSENT else (next, (iter([previous]),))


def get_unpatched_value(value: object) -> object:
    """Return what an instance's attribute would be without our patches, which may be ``ABSENT``."""
    while isinstance(value, Patch):
        value = value.previous
    return value


def get_unpatched_attributes(attributes: Mapping[Any, object]) -> dict[Any, object]:
    """Return a copy of an instance's ``attributes`` as they would be without our patches."""
    # Most have no patch, and this test runs in C.
    if Patch not in map(type, attributes.values()):
        return dict(attributes)
    return {name: own for name, value in attributes.items() if (own := get_unpatched_value(value)) is not ABSENT}


def is_overridden(owner: object, name: str) -> bool:
    """Return whether the user has assigned a method to this instance."""
    method = get_unpatched_value(vars(owner).get(name, ABSENT))
    # A copy that was made under a patch holds its class's method.
    own = inspect.ismethod(method) and method.__self__ is owner and method.__func__ is getattr(type(owner), name, None)
    return method is not ABSENT and not own


def has_unmodified_methods(owner: object, *names: str) -> bool:
    """Return whether those of these methods that an object has are still the library's own."""
    return not any(is_overridden(owner, name) or not is_unmodified(getattr(type(owner), name, None)) for name in names)


class Patches:
    """A context manager that sets attributes on instances, never on classes, and reverts them."""

    def __init__(self) -> None:
        self._entries: list[tuple[dict[str, Any], str, object, object]] = []

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Make ``owner.name(...)`` call ``wrapper(original, ...)``."""
        self.set(owner, name, Patch.create(owner, name, wrapper, requires_unmodified=False))

    def replace_unmodified(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """As :meth:`wrap`, but only while the method is the library's own, so that the wrapper need not call it."""
        self.set(owner, name, Patch.create(owner, name, wrapper, requires_unmodified=True))

    def set(self, owner: object, name: str, value: object) -> None:
        """Give ``owner.name``, or a dict's entry, another value."""
        table = owner if isinstance(owner, dict) else vars(owner)
        self._entries.append((table, name, value, table.get(name, ABSENT)))
        table[name] = value

    def mark(self) -> Callable[[], bool]:
        """Return a function that tells whether nobody has assigned to any of these attributes since now."""
        tables, names = [entry[0] for entry in self._entries], [entry[1] for entry in self._entries]
        values = list(map(dict.get, tables, names))
        return lambda: all(map(is_, map(dict.get, tables, names), values))

    def undo(self) -> None:
        """Revert every patch, except where the user has assigned something since."""
        self.suspend()
        for _, _, value, _ in self._entries:
            if type(value) is Patch:
                value.switch.clear()
                value.is_reverted = True
        self._entries = []

    def suspend(self) -> None:
        """As :meth:`undo`, but keep the patches for :meth:`reapply`."""
        for table, name, value, previous in reversed(self._entries):
            if table.get(name) is not value:
                continue
            while type(previous) is Patch and previous.is_reverted:
                previous = previous.previous
            if previous is ABSENT:
                del table[name]
            else:
                table[name] = previous

    def reapply(self) -> bool:
        """Apply suspended patches again, or revert them and return False if an attribute has changed meanwhile."""
        for table, name, value, previous in self._entries:
            if table.get(name, ABSENT) is not previous:
                self.undo()
                return False
            table[name] = value
        return bool(self._entries)


@contextmanager
def suspend_patches(owner: object) -> Iterator[None]:
    """Remove our patches from an object temporarily, so that a file holds no trace of them."""
    table = vars(owner)
    removed = {name: value for name, value in table.items() if isinstance(value, Patch)}
    for name in removed:
        del table[name]
    table.update(get_unpatched_attributes(removed))
    try:
        yield
    finally:
        table.update(removed)


class GlobalSwitch:
    """A context manager for one of torch's global switches. Entries are counted, since threads leave in any order.

    :param enable: Enables it, and returns a function that restores it
    """

    def __init__(self, enable: Callable[[], Callable[[], object]]) -> None:
        self._enable, self._lock, self._depth = enable, threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._restore = self._enable()
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._restore()
