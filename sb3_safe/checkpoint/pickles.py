"""The pickled attributes of a saved model, which another Python, NumPy or SB3 may have written."""

from __future__ import annotations

import base64
import importlib.util
import io
import pickle
import pickletools
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import PathFinder
from typing import IO, Any, NoReturn

import numpy as np

from sb3_safe.checkpoint.gym_spaces import convert_gym_space, find_substitute, is_gym_space
from sb3_safe.core.health import warn

_CURRENT_VERSIONS = {"Python": platform.python_version(), "NumPy": np.__version__}
_SCHEDULE_NAMES = ("learning_rate", "clip_range", "clip_range_vf")
_SPACE_NAMES = ("observation_space", "action_space")
# SB3 recreates the attributes of each group if they are all None.
_RECREATED_GROUPS = (
    {"lr_schedule"},
    {"exploration_schedule"},
    {"_last_obs", "_last_original_obs", "_last_episode_starts"},
    {"ep_info_buffer", "ep_success_buffer"},
)
_IS_NUMPY_1 = np.__version__.startswith("1.")


class PickledAttributes:
    """Unpickles what is compatible, and never builds a function from another Python's bytecode, which can crash.

    :param file_name: The zip's name, for messages
    :param data: The zip's entry ``data``
    :param versions: The versions in the zip's ``system_info.txt``, which SB3 has written since 1.3
    """

    def __init__(self, file_name: str, data: Mapping[str, Any], versions: Mapping[str, str]) -> None:
        self._encoded = {
            key: item[":serialized:"] for key, item in data.items() if isinstance(item, dict) and ":serialized:" in item
        }
        self._different_libraries = [
            library
            for library, version in _CURRENT_VERSIONS.items()
            if versions.get(library, "").split(".")[:2] != version.split(".")[:2]
        ]
        saved, current = (
            " and ".join(f"{library} {each[library]}" for library in self._different_libraries if library in each)
            for each in (versions, _CURRENT_VERSIONS)
        )
        self._version_message = f"{file_name} was saved with {saved or 'unrecorded versions'}, and this is {current}."

    @contextmanager
    def prepare_custom_objects(
        self, custom_objects: Mapping[str, Any], keywords: Mapping[str, Any]
    ) -> Iterator[dict[str, Any]]:
        """Yield the ``custom_objects`` with which SB3 can load the zip within the block.

        :param custom_objects: The user's own
        :param keywords: The attributes that the user sets by keyword
        :raises ValueError: If an attribute that the model needs cannot be unpickled
        """
        objects, errors = dict(custom_objects), {}
        for key in self._encoded:
            if key not in objects and (self._different_libraries or self._is_gym_space(key)):
                try:
                    objects[key] = self.load_attribute(key)
                except Exception as error:
                    errors[key] = error
        objects |= {key: keywords[key] for key in errors.keys() & keywords.keys()}
        for group in _RECREATED_GROUPS:
            if group & errors.keys():
                objects |= dict.fromkeys(group - custom_objects.keys())
        errors = {key: error for key, error in errors.items() if key not in objects}
        message, schedule_names = self._format_errors(errors), errors.keys() & _SCHEDULE_NAMES
        for key in errors.keys() - schedule_names:
            # After these errors SB3 continues without the attribute, which the model may not need.
            if key in _SPACE_NAMES or not isinstance(errors[key], (RuntimeError, TypeError, AttributeError)):
                raise ValueError(message) from errors[key]
        if errors:
            warn(
                f"{message} Until then the model can predict, but not learn or be saved." if schedule_names else message
            )
        placeholder = _MissingSchedule(message)
        yield objects | dict.fromkeys(schedule_names, placeholder)
        placeholder.is_loading = False

    def iterate_problems(self) -> Iterator[str]:
        """Describe what would prevent the attributes from loading, without unpickling or importing anything."""
        errors: dict[str, Exception] = {}
        for key, encoded in self._encoded.items():
            if self._different_libraries and any(key in group for group in _RECREATED_GROUPS):
                continue
            try:
                global_names = set(_iterate_globals(base64.b64decode(encoded)))
            except (ValueError, TypeError, LookupError) as error:
                yield f"Its attribute {key} is damaged ({error})."
                continue
            if self._has_incompatible_bytecode(key):
                errors[key] = _IncompatibleBytecodeError()
                continue
            for module, name in sorted(global_names):
                if self._is_gym_space(key) and find_substitute(module, name):
                    continue
                if not _is_importable(_get_current_module_name(module) if self._different_libraries else module, name):
                    yield f"Its attribute {key} needs {module}.{name}, which cannot be imported here."
        if errors:
            yield self._format_errors(errors)

    def load_attribute(self, key: str) -> object:
        """Unpickle one attribute. This raises whatever its pickle raises."""
        if self._has_incompatible_bytecode(key):
            raise _IncompatibleBytecodeError
        file = io.BytesIO(base64.b64decode(self._encoded[key]))
        return convert_gym_space(unpickle_without_gym(file)) if self._is_gym_space(key) else unpickle(file)

    def _is_gym_space(self, key: str) -> bool:
        return key in _SPACE_NAMES and is_gym_space(base64.b64decode(self._encoded[key]))

    def _has_incompatible_bytecode(self, key: str) -> bool:
        # cloudpickle names this type wherever it stores a function or a class by value.
        return "Python" in self._different_libraries and b"CodeType" in base64.b64decode(self._encoded[key])

    def _format_errors(self, errors: Mapping[str, Exception]) -> str:
        reasons = "; ".join(f"{key} ({error})" for key, error in errors.items())
        objects = ", ".join(f'"{key}": ...' for key in errors)
        versions = f"{self._version_message} " if self._different_libraries else ""
        return (
            f"{versions}These attributes cannot be loaded: {reasons}. Pass them as in the training script, with "
            f"load(path, custom_objects={{{objects}}}), or use the versions that saved the zip."
        )


class _IncompatibleBytecodeError(Exception):
    def __str__(self) -> str:
        return "it holds another Python's bytecode"


class _MissingSchedule:
    """Lets SB3 build its optimizers, and raises on any later use, so that training never uses an arbitrary value."""

    def __init__(self, message: str) -> None:
        self.message, self.is_loading = message, True

    def __call__(self, progress_remaining: float) -> float:
        return 0.0 if self.is_loading else self.__reduce__()

    def __reduce__(self) -> NoReturn:
        raise ValueError(self.message)


def unpickle(file: IO[bytes]) -> Any:
    """Read one pickle, whose arrays and random generators another NumPy may have written."""
    return _Unpickler(file).load()


def unpickle_without_gym(file: IO[bytes]) -> Any:
    """As :func:`unpickle`, but with substitutes for the spaces of ``gym`` and for all random generators."""
    return _GymSpaceUnpickler(file).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        value = super().find_class(_get_current_module_name(module), name)
        if _IS_NUMPY_1 and name == "__bit_generator_ctor":
            return lambda kind: value(kind) if isinstance(kind, str) else _BitGeneratorAdapter(kind())
        if _IS_NUMPY_1 and name == "__generator_ctor":
            return lambda source, *_: (
                np.random.Generator(source.bit_generator) if isinstance(source, _BitGeneratorAdapter) else value(source)
            )
        return value


class _GymSpaceUnpickler(_Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return find_substitute(module, name) or super().find_class(module, name)


class _BitGeneratorAdapter:
    """Accepts the state of a space's random generator in NumPy 2's format."""

    def __init__(self, bit_generator: np.random.BitGenerator) -> None:
        self.bit_generator = bit_generator

    def __setstate__(self, state: tuple[dict[str, Any], object]) -> None:
        self.bit_generator.state = state[0]


def _get_current_module_name(module: str) -> str:
    """Return the name that one of Python's or NumPy's private modules has in the installed version."""
    module = re.sub(r"^numpy\._?core\b", "numpy.core" if _IS_NUMPY_1 else "numpy._core", module)
    return "pathlib" if module == "pathlib._local" else module


def _iterate_globals(content: bytes) -> Iterator[tuple[str, str]]:
    """Yield the module and name of everything that a pickle imports."""
    pushed: list[Any] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name == "MEMOIZE" or opcode.name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = pushed[-1]
        elif opcode.name != "FRAME":
            if opcode.name.endswith("GLOBAL"):
                module, name = str(argument).split(" ") if argument else pushed[-2:]
                yield str(module), str(name)
            pushed.append(memo[argument] if opcode.name.endswith("GET") else argument)


def _is_importable(module: str, name: str) -> bool:
    if module in sys.modules:
        return hasattr(sys.modules[module], name.partition(".")[0])
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    for part in parts:
        spec = spec and PathFinder.find_spec(f"{spec.name}.{part}", spec.submodule_search_locations or [])
    return spec is not None
