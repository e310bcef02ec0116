"""What is done to a subclass when it is defined, and what is read from a user's subclass."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

from sb3_safe.algorithms.session import ENTRY_POINTS, TrainingSession
from sb3_safe.compat.library_code import (
    SB3_PACKAGES,
    format_source_location,
    get_sb3_parent,
    is_defined_in,
    is_sb3_class,
)
from sb3_safe.core.health import warn

# For each method of an algorithm, the method of the session that guards an override of it.
_SESSION_METHODS: dict[str, Callable[..., Any]] = {
    "learn": TrainingSession.learn,
    "collect_rollouts": TrainingSession.collect_rollouts,
    "train": TrainingSession.train_with_override,
}


def register_entry_points(cls: type) -> None:
    """Record that the methods of one of our classes enter the training session themselves.

    :param cls: A class of this package
    """
    ENTRY_POINTS.update(vars(cls)[name] for name in _SESSION_METHODS if name in vars(cls))


def wrap_overrides(cls: type, get_session: Callable[[Any], TrainingSession]) -> None:
    """Make a user's ``learn``, ``collect_rollouts`` and ``train`` enter the session, since they need not call ours.

    :param cls: A user-defined subclass
    :param get_session: Returns the session of a model
    """
    for name in _SESSION_METHODS:
        if hasattr(cls, name) and getattr(cls, name) not in ENTRY_POINTS:
            setattr(cls, name, _create_wrapper(cls, name, get_session))


def _create_wrapper(cls: type, name: str, get_session: Callable[[Any], TrainingSession]) -> Callable[..., object]:
    own_method = vars(cls).get(name)

    @functools.wraps(getattr(cls, name))
    def wrapper(self: Any, *args: object, **kwargs: object) -> object:
        # An inherited method is looked up on each call: it may be patched, and a second parent may come between.
        method = functools.partial(own_method, self) if own_method else getattr(super(cls, self), name)
        with get_session(self) as session:
            return _SESSION_METHODS[name](session, method, *args, **kwargs)

    ENTRY_POINTS.add(wrapper)
    return wrapper


def warn_of_explicit_super(cls: type) -> None:
    """Warn of ``super(PPO, self).method``, which skips PPO's method only while ``PPO`` names SB3's class.

    :param cls: A user-defined subclass
    """
    for function in vars(cls).values():
        if not (isinstance(function, FunctionType) and "super" in function.__code__.co_names):
            continue
        with suppress(OSError):
            for name, method in re.findall(r"super\((\w+), *self\)\.(\w+)", inspect.getsource(function.__code__)):
                named = function.__globals__.get(name)
                if any(named is base for base in cls.__mro__[1:] if base.__module__.startswith("sb3_safe.")) and (
                    method in vars(parent := get_sb3_parent(named))  # type: ignore[arg-type]
                ):
                    warn(
                        f"{function.__qualname__}{format_source_location(function)} calls "
                        f"super({name}, self).{method}, which no longer skips {parent.__name__}'s own, since {name} "
                        f"is a subclass of it here. Call {parent.__mro__[1].__name__}.{method}(self, ...) instead."
                    )


def is_attribute_user_defined(cls: type, name: str) -> bool:
    """Return whether a user-defined class declares an attribute, or mentions it while it builds a model.

    :param cls: The class of a model
    :param name: The name of the attribute
    """
    for base in cls.__mro__:
        if not is_defined_in(base, ("sb3_safe", *SB3_PACKAGES)):
            methods = (inspect.unwrap(vars(base)[each]) for each in ("__init__", "_setup_model") if each in vars(base))
            codes = [method.__code__ for method in methods if isinstance(method, FunctionType)]
            if name in vars(base) or any(name in (*code.co_names, *code.co_varnames) for code in codes):
                return True
    return False


def copy_sb3_signatures(cls: Any) -> None:
    """Give ``learn`` SB3's signature, and the constructor SB3's and then ours, for code that uses ``inspect``.

    :param cls: One of the twelve algorithms
    """
    parent = get_sb3_parent(cls)
    signature = inspect.signature(vars(parent)["__init__"])
    inits = (vars(base)["__init__"] for base in cls.__mro__[:-1] if not is_sb3_class(base) and "__init__" in vars(base))
    ours = {name: each for init in inits for name, each in inspect.signature(init).parameters.items()}
    parameters = [*signature.parameters.values(), *(each for each in ours.values() if each.kind is each.KEYWORD_ONLY)]
    cls.__init__ = _copy_function(cls.__init__, signature.replace(parameters=parameters))
    cls.learn = _copy_function(cls.learn, inspect.signature(parent.learn))  # type: ignore[attr-defined]


def _copy_function(function: Any, signature: inspect.Signature) -> FunctionType:
    copy: Any = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    functools.update_wrapper(copy, function)
    copy.__kwdefaults__, copy.__signature__ = function.__kwdefaults__, signature
    return copy
