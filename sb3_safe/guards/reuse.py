"""An env or VecEnv may write each step into the same array or dict. These copies keep earlier outputs intact."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_safe.compat.patching import has_unmodified_methods
from sb3_safe.core.types import Info
from sb3_safe.core.values import IMMUTABLE_TYPES

T = TypeVar("T")
_CONTAINERS = (np.ndarray, dict, list, tuple)


def copy_containers(value: T) -> T:
    """Copy nested arrays, dicts, lists and tuples. Other objects, which may not support copying, are shared.

    :param value: An observation or an ``info``
    """
    if isinstance(value, np.ndarray):
        return value.copy("K")  # type: ignore[return-value]
    if isinstance(value, dict):
        result = value.copy() if type(value) is dict else copy.copy(value)
        for key, item in value.items():
            if isinstance(item, _CONTAINERS):
                result[key] = copy_containers(item)
        return result  # type: ignore[return-value]
    return type(value)(map(copy_containers, value)) if type(value) in (list, tuple) else value  # type: ignore[call-arg,call-overload]


def deep_copy(value: Any) -> Any:
    """Return a deep copy, quickly for a dict of numbers and numeric arrays.

    :param value: An ``info``, or a value in one
    """
    if type(value) is not dict:
        return value.copy("K") if type(value) is np.ndarray and not value.dtype.hasobject else copy.deepcopy(value)
    try:
        return {key: item if type(item) in IMMUTABLE_TYPES else deep_copy(item) for key, item in value.items()}
    except RecursionError:
        # The dict contains itself.
        return copy.deepcopy(value)


def copy_step(step: VecEnvStepReturn, copies_all_infos: bool) -> VecEnvStepReturn:
    """Return a writable copy of a step.

    :param step: What a VecEnv returned
    :param copies_all_infos: Copy the containers in every ``info``. Otherwise only the last ``info`` of an episode,
        which outlives the step, gets more than a shallow copy.
    """
    observations, rewards, dones, infos = step
    dones = np.array(dones)
    infos = list(map(dict if {dict}.issuperset(map(type, infos)) else copy.copy, infos))  # type: ignore[arg-type]
    for index in range(len(infos)) if copies_all_infos else np.flatnonzero(dones).tolist():
        infos[index] = copy_containers(infos[index])
    return copy_containers(observations), np.array(rewards), dones, infos


def returns_copies(venv: VecEnv) -> bool:
    """Return whether a VecEnv is known to return new arrays and dicts from every call.

    :param venv: Any VecEnv
    """
    if type(venv) in (DummyVecEnv, SubprocVecEnv):
        return has_unmodified_methods(venv, "reset", "step_wait", "_obs_from_buf")
    return type(venv).__module__.startswith("sb3_safe.")


def remove_stale_ending(info: Info, venv: VecEnv, index: int) -> None:
    """Remove an earlier episode's ending from an ``info`` in mid-episode, or it would be counted at every step.

    ``Monitor`` and the VecEnv write the ending into the env's own dict, which the env may return again.

    :param info: The ``info`` of a step that is not done
    :param venv: The VecEnv that returned it
    :param index: The env
    """
    if info.get("episode") is not None and info.get("terminal_observation") is not None:
        for each in [info, venv.buf_infos[index]] if isinstance(venv, DummyVecEnv) else [info]:
            each.pop("episode", None)
            each.pop("terminal_observation", None)
            each["TimeLimit.truncated"] = False
