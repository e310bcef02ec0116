"""Tells whether a function is the one that its library shipped.

A function of SB3's must have a known source fingerprint, and helpers that resolve to the expected objects. For the
other libraries the location of the code decides. ``__module__`` never does, since ``functools.wraps`` copies it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator
from functools import cache, lru_cache, partial, partialmethod
from operator import is_
from types import CodeType, FunctionType, MethodType, ModuleType

import gymnasium
import numpy
import sb3_contrib
import stable_baselines3
import torch

from sb3_safe.compat.source_fingerprints import Definition, find_definition
from sb3_safe.core.health import warn

SB3_PACKAGES = ("stable_baselines3", "sb3_contrib")
SB3_DIRECTORIES = tuple(each.__path__[0] + os.sep for each in (stable_baselines3, sb3_contrib))
PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_PREFIXES = (*(each.__path__[0] + os.sep for each in (torch, numpy, gymnasium)), "<frozen ")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# By identity, since hashing a code object walks its constants. The entry keeps the code alive.
_definitions: dict[int, tuple[CodeType, Definition | None]] = {}


def is_unmodified(value: object) -> bool:
    """Return whether an attribute of a class or module is free of user-defined code. Plain data is.

    :param value: A function, a method, a descriptor or any other object
    """
    while value is not None:
        if isinstance(value, FunctionType):
            if not is_library_code(value.__code__) or not _get_helper_check(value).is_valid():
                return False
            value = getattr(value, "__wrapped__", None)
        elif isinstance(value, (staticmethod, classmethod, MethodType)):
            value = value.__func__
        elif isinstance(value, property):
            value = value.fget
        else:
            return not isinstance(value, (partial, partialmethod)) and not _is_user_defined_callable(value)
    return True


def is_library_code(code: CodeType) -> bool:
    """Return whether a code object is from a supported release of SB3, or from one of the libraries beneath it.

    :param code: The code of a function or of a running frame
    """
    if code.co_filename.startswith(SB3_DIRECTORIES):
        return _get_definition(code) is not None
    return _is_library_file(code.co_filename)


def _get_definition(code: CodeType) -> Definition | None:
    if id(code) not in _definitions:
        definition = find_definition(code)
        is_first_unknown = definition is None and all(known for _, known in _definitions.values())
        _definitions[id(code)] = code, definition
        if is_first_unknown:
            warn(
                f"The source of {code.co_name} ({code.co_filename}, line {code.co_firstlineno}) differs from every "
                "SB3 release that sb3_safe supports. Such code runs as it is, under the guards but at SB3's speed. "
                "If you have not edited it, upgrade sb3_safe."
            )
    return _definitions[id(code)][1]


@cache
def _is_library_file(path: str) -> bool:
    # Without a venv, third-party packages are installed inside the standard library's directory.
    is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path.removeprefix(_STANDARD_LIBRARY)
    return is_standard or path.startswith(_LIBRARY_PREFIXES) or path.endswith(os.sep + "typing_extensions.py")


def _is_user_defined_callable(value: object) -> bool:
    call = None if isinstance(value, type) else getattr(type(value), "__call__", None)  # noqa: B004
    return isinstance(call, FunctionType) and not is_unmodified(call)


class _HelperCheck:
    """Checks the global names that a function of SB3's reads, and those that its helpers read in turn."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._resolve_names()

    def is_valid(self) -> bool:
        if not all(map(is_, map(dict.get, self._namespaces, self._names), self._values)):
            self._resolve_names()
        return self._is_valid

    def _resolve_names(self) -> None:
        references, functions = {}, [self._function]
        for function in functions:
            for namespace, name in _iterate_global_references(function):
                references[id(namespace), name] = namespace, name
                if isinstance(helper := namespace[name], FunctionType) and helper not in functions:
                    functions.append(helper)
        entries = references.values()
        self._is_valid = all(_is_expected_helper(name, namespace[name]) for namespace, name in entries)
        self._namespaces, self._names = [namespace for namespace, _ in entries], [name for _, name in entries]
        self._values = [namespace[name] for namespace, name in entries]


_get_helper_check = lru_cache(512)(_HelperCheck)


def _iterate_global_references(function: FunctionType) -> Iterator[tuple[dict[str, object], str]]:
    code = function.__code__
    definition = _get_definition(code) if code.co_filename.startswith(SB3_DIRECTORIES) else None
    if definition is None:
        return
    for dotted_name in definition.dotted_names:
        namespace = function.__globals__
        for name in dotted_name:
            if name not in namespace or name not in code.co_names:
                break
            yield namespace, name
            if not isinstance(namespace[name], ModuleType):
                break
            namespace = vars(namespace[name])


def _is_expected_helper(name: str, value: object) -> bool:
    """One library function under another's name, as in ``F.smooth_l1_loss = F.mse_loss``, is a modification too."""
    if isinstance(value, FunctionType):
        wrapped = getattr(value, "__wrapped__", None)
        has_library_code = is_library_code(value.__code__) and (wrapped is None or _is_expected_helper(name, wrapped))
        return has_library_code and value.__name__ == name
    if isinstance(value, type):
        return is_defined_in(value, {*SB3_PACKAGES, "torch", "numpy", "gymnasium", *sys.stdlib_module_names})
    return is_unmodified(value)


class ImplementationCheck:
    """Tells whether a function is SB3's own implementation of one method, which ours may then replace.

    :param cls: The SB3 class that defines or inherits the method
    :param method_name: The name of the method
    """

    def __init__(self, cls: type, method_name: str) -> None:
        owner = next(base for base in cls.__mro__ if method_name in vars(base))
        self._qualified_name = f"{owner.__qualname__}.{method_name}"
        # The last function that was recognized, since the check runs on every env step.
        self._recognized: tuple[FunctionType, CodeType, _HelperCheck] | None = None

    def __call__(self, function: object) -> bool:
        if (known := self._recognized) and function is known[0] and known[0].__code__ is known[1]:
            return known[2].is_valid()
        if not (isinstance(function, FunctionType) and function.__code__.co_filename.startswith(SB3_DIRECTORIES)):
            return False
        definition = _get_definition(function.__code__)
        if definition is None or definition.qualified_name != self._qualified_name:
            return False
        self._recognized = function, function.__code__, _get_helper_check(function)
        return self._recognized[2].is_valid()


def format_source_location(value: object) -> str:
    """Return where a function is defined, as `` (file, line 7)``, if that is outside the libraries.

    :param value: A function or a partial. Any other object gives an empty string.
    """
    code = None if is_unmodified(value) else getattr(getattr(value, "func", value), "__code__", None)
    return f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""


def is_defined_in(cls: type, packages: Collection[str]) -> bool:
    """Return whether one of some packages defines a class. A class that ``type()`` makes may claim any module.

    :param cls: The class
    :param packages: Names of top-level packages
    """
    module = sys.modules.get(cls.__module__)
    return cls.__module__.partition(".")[0] in packages and getattr(module, cls.__name__, None) is cls


def get_sb3_parent(cls: type) -> type:
    """Return the nearest base class that is from SB3 or sb3-contrib.

    :param cls: A class that derives from one of theirs
    """
    return next(filter(is_sb3_class, cls.__mro__))


def is_sb3_class(cls: type) -> bool:
    """Return whether a class is from SB3 or sb3-contrib.

    :param cls: Any class
    """
    return cls.__module__.partition(".")[0] in SB3_PACKAGES
