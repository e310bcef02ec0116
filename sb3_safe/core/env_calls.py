"""Calling a function on each env of a VecEnv, in the process that holds the env."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector.async_vector_env import AsyncState
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_safe.core.types import Env
from sb3_safe.core.wrappers import get_vector_env, iterate_layers

T = TypeVar("T")
_METHOD_NAME = "_sb3_safe_call"
_REQUEST_ATTRIBUTE = "_sb3_safe_request"


def has_workers(venv: VecEnv) -> bool:
    """Return whether the envs of ``venv`` run in other processes."""
    return isinstance(_get_env_container(venv), (SubprocVecEnv, AsyncVectorEnv))


def is_idle(venv: VecEnv) -> bool:
    """Return whether the workers of ``venv``, if it has any, are open and have no step in progress."""
    container = _get_env_container(venv)
    if isinstance(container, AsyncVectorEnv):
        return not container.closed and container._state == AsyncState.DEFAULT
    return not (isinstance(container, SubprocVecEnv) and (container.waiting or container.closed))


def call_in_envs(venv: VecEnv, function: Callable[..., T], arguments: Sequence[object] | None = None) -> list[T]:
    """Return ``function(venv)``, followed by ``function(env)`` for each of its envs that is reachable.

    :param venv: A VecEnv, with or without wrappers
    :param function: A picklable function
    :param arguments: A second argument for each call. Envs beyond its length are not called.
    :raises RuntimeError: If ``function`` raised in a worker
    """
    calls: list[Callable[[Any], T]] = [function] * (1 + venv.num_envs)
    if arguments is not None:
        calls = [partial(_call_with_argument, function, argument) for argument in arguments]
    if not calls:
        return []
    return [calls[0](venv), *_run_calls(venv, dict(zip(range(venv.num_envs), calls[1:], strict=False)))]


def call_in_selected_envs(venv: VecEnv, function: Callable[[Env], T], indices: Iterable[int]) -> list[T]:
    """Return ``function(env)`` for each reachable env at ``indices``.

    :param venv: A VecEnv, with or without wrappers
    :param function: A picklable function
    :param indices: Distinct indices of its envs
    :raises RuntimeError: If ``function`` raised in a worker
    """
    return _run_calls(venv, dict.fromkeys(indices, function))


def _run_calls(venv: VecEnv, calls: dict[int, Callable[[Any], T]]) -> list[T]:
    container = _get_env_container(venv)
    if not isinstance(container, (DummyVecEnv, SyncVectorEnv, SubprocVecEnv, AsyncVectorEnv)):
        return []
    # A wrapper may have more envs than the container.
    calls = {index: call for index, call in calls.items() if index < container.num_envs}
    if isinstance(container, (DummyVecEnv, SyncVectorEnv)):
        return [call(container.envs[index]) for index, call in calls.items()]
    results = []
    for result, error in map(pickle.loads, _call_in_workers(container, calls) if calls else ()):
        if error is not None:
            raise RuntimeError(f"In the worker of an env: {error}")
        results.append(result)
    return results


def _get_env_container(venv: VecEnv) -> object:
    """Return the innermost VecEnv, or the innermost Gymnasium vector env if it adapts one."""
    if (vector_env := get_vector_env(venv)) is not None:
        return vector_env.unwrapped
    *_, innermost = iterate_layers(venv)
    return innermost


def _call_with_argument(function: Callable[..., T], argument: object, env: object) -> T:
    return function(env, argument)


def _call_in_workers(container: SubprocVecEnv | AsyncVectorEnv, calls: dict[int, Callable[[Any], T]]) -> list[bytes]:
    if isinstance(container, AsyncVectorEnv):
        # ``call`` gives all envs the same arguments, and ``set_attr`` gives each its own value.
        requests = [cloudpickle.dumps(calls.get(index, id)) for index in range(container.num_envs)]
        container.set_attr(_REQUEST_ATTRIBUTE, requests)
        replies = container.call(_METHOD_NAME, _Request(None))
        return [replies[index] for index in calls]
    first_call, *other_calls = calls.values()
    if all(call is first_call for call in other_calls):
        return container.env_method(_METHOD_NAME, _Request(cloudpickle.dumps(first_call)), indices=list(calls))
    return [
        container.env_method(_METHOD_NAME, _Request(cloudpickle.dumps(call)), indices=[index])[0]
        for index, call in calls.items()
    ]


class _Request:
    """A pickled call. No worker command passes the env to a function, so unpickling this defines a method that does."""

    def __init__(self, pickled_call: bytes | None) -> None:
        self._pickled_call = pickled_call

    def __reduce__(self) -> tuple[object, ...]:
        return _define_env_method, (self._pickled_call,)


def _define_env_method(pickled_call: bytes | None) -> bytes | None:
    setattr(gym.Env, _METHOD_NAME, _run_request)
    return pickled_call


def _run_request(env: Env, pickled_call: bytes | None) -> bytes:
    # An exception, or a result that cannot be pickled, would terminate SB3's or Gymnasium's worker.
    try:
        call = pickle.loads(pickled_call or vars(env).pop(_REQUEST_ATTRIBUTE))
        return bytes(cloudpickle.dumps((call(env), None)))
    except Exception as error:
        return pickle.dumps((None, repr(error)))
