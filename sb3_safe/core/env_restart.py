"""Functions that initialize the replacement of an env after ``SafeSubprocVecEnv`` has restarted it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.core.types import Env
from sb3_safe.core.wrappers import iterate_layers

RestartHook = Callable[[Env, Any], object]
# The key of the hook that loads the ``state_dict`` of every layer of an env.
STATE_DICT_HOOK = "state_dict"


def set_restart_hook(venv: VecEnv, key: str, function: RestartHook | None, arguments: Sequence[object] = ()) -> None:
    """Run ``function(env, arguments[index])`` in the worker after each restart of an env, before its first reset.

    This sends nothing to the workers, and does nothing for a VecEnv that never restarts its envs.

    :param venv: A VecEnv, with or without wrappers
    :param key: Identifies the hook. It replaces an earlier hook with the same key.
    :param function: The hook, or None to remove it
    :param arguments: One picklable value for each env
    """
    *_, innermost = iterate_layers(venv)
    if is_supervised(innermost):
        innermost._set_restart_hook(key, function, arguments)  # type: ignore[union-attr]


def is_supervised(venv: object) -> bool:
    """Return whether a VecEnv is a ``SafeSubprocVecEnv``, which lower layers cannot import.

    :param venv: The innermost VecEnv
    """
    return hasattr(type(venv), "_set_restart_hook")
