"""Calls of ``load`` that SB3 accepts, and that do not do what they appear to."""

from __future__ import annotations

import difflib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_safe.compat.library_code import SB3_PACKAGES, is_defined_in
from sb3_safe.core.health import warn

Method = TypeVar("Method")
_MIN_SIMILARITY = 0.8


class _LoadMethod(classmethod):  # type: ignore[type-arg]
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        load = super().__get__(instance, owner)
        if instance is None:
            return load

        @functools.wraps(load)
        def load_and_warn(*args: object, **kwargs: object) -> object:
            # ``model = model.load(path)`` is correct, so only the caller's next instruction shows the mistake.
            caller = sys._getframe(1)
            instructions = dis.get_instructions(caller.f_code)
            next_instruction = next(instruction for instruction in instructions if instruction.offset > caller.f_lasti)
            if next_instruction.opname in ("POP_TOP", "PRINT_EXPR") or next_instruction.argrepr == "INTRINSIC_PRINT":
                warn(
                    "model.load(path) returns a new model, which this line discards, and leaves model unchanged. "
                    f"Write model = {type(instance).__name__}.load(path, env), or model.set_parameters(path) to load "
                    "the weights in place."
                )
            return load(*args, **kwargs)

        return load_and_warn


def warn_if_discarded(method: Method) -> Method:
    """Make the class method ``load`` warn when it is called on an instance and its result is discarded."""
    return cast(Method, _LoadMethod(method.__func__))  # type: ignore[attr-defined]


def warn_of_unknown_arguments(
    model: BaseAlgorithm, saved_names: Iterable[str], keywords: Iterable[str], custom_object_names: Iterable[str]
) -> None:
    """Warn of each name given to ``load`` that the algorithm never reads.

    :param model: The loaded model
    :param saved_names: The attributes in its zip
    :param keywords: The extra keyword arguments, each of which SB3 assigns as an attribute
    :param custom_object_names: The keys of ``custom_objects``. SB3 ignores those that are not in the zip.
    """
    cls, keywords = type(model), list(keywords)
    known_names = {*saved_names, *dir(cls), *model._excluded_save_params(), *vars(model).keys() - set(keywords)}
    for function in (BaseAlgorithm.load, *(vars(base).get("__init__") for base in cls.__mro__)):
        if inspect.isfunction(function) or inspect.ismethod(function):
            known_names.update(inspect.signature(function).parameters)
    # A subclass may read any attribute, and scripts pass the same custom_objects to all algorithms.
    is_library_class = is_defined_in(cls, {*SB3_PACKAGES, "sb3_safe"})
    for name in (*keywords, *custom_object_names):
        if name in known_names or not isinstance(name, str) or name.startswith("_"):
            continue
        matches = difflib.get_close_matches(name, sorted(known_names), 1, _MIN_SIMILARITY)
        suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
        if name in keywords and (matches or is_library_class):
            warn(
                f"load got {name!r}, which is not a parameter of {cls.__name__} or an attribute in its zip. It was "
                f"assigned to the model, and has no effect on training.{suggestion}"
            )
        elif matches and not any(name.startswith(match) or match.startswith(f"{name}_") for match in matches):
            warn(f"load got {name!r} in custom_objects, which was ignored: the zip has no such attribute.{suggestion}")
