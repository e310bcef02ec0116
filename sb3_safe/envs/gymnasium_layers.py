"""What a Gymnasium vector env supports, and access to its wrappers and sub-environments."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorRewardWrapper
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.wrappers import vector as vector_wrappers

from sb3_safe.compat.patching import Patches
from sb3_safe.core.wrappers import iterate_layers
from sb3_safe.envs.gymnasium_atari import supports_atari_reset_mask

# The wrappers in these modules keep no state between steps. Gymnasium's other vector wrappers either reject a
# reset_mask or clear the state of every env.
_STATELESS_WRAPPER_MODULES = {
    wrapper_class.__module__
    for wrapper_class in (
        vector_wrappers.TransformObservation,
        vector_wrappers.TransformAction,
        vector_wrappers.TransformReward,
        vector_wrappers.DictInfoToList,
    )
}


def get_autoreset_mode(layers: Sequence[Any]) -> AutoresetMode:
    """Return the mode that the outermost layer declares, or Gymnasium's default if none does.

    :param layers: The result of :func:`iterate_vector_layers`
    """
    *wrappers, base_env = layers
    declared_modes = [
        wrapper.metadata.get("autoreset_mode") for wrapper in wrappers if wrapper.metadata is not wrapper.env.metadata
    ]
    # The attribute takes precedence, since some envs write their mode into a dict that other instances share.
    declared_modes.append(getattr(base_env, "autoreset_mode", None))
    if base_env.metadata is not VectorEnv.metadata:
        declared_modes.append(base_env.metadata.get("autoreset_mode"))
    return AutoresetMode(next(filter(None, declared_modes), AutoresetMode.NEXT_STEP))


def has_stale_autoreset_flags(base_env: VectorEnv) -> bool:
    """Return whether ``reset`` leaves a pending autoreset in place, as workers without shared memory do."""
    return isinstance(base_env, AsyncVectorEnv) and not base_env.shared_memory


def supports_reset_mask(layers: Sequence[Any]) -> bool:
    """Return whether every layer is known to implement ``reset(options={"reset_mask": mask})``.

    This cannot be probed: an env that ignores the option resets all of its sub-environments without an error.

    :param layers: The result of :func:`iterate_vector_layers`
    """
    autoreset_mode = get_autoreset_mode(layers)
    if autoreset_mode is AutoresetMode.DISABLED:
        # This mode has no other way to start an episode.
        return True
    *wrappers, base_env = layers
    if any(type(wrapper).__module__ not in _STATELESS_WRAPPER_MODULES for wrapper in wrappers):
        return False
    if autoreset_mode is AutoresetMode.NEXT_STEP and has_stale_autoreset_flags(base_env):
        return False
    return type(base_env) in (SyncVectorEnv, AsyncVectorEnv) or supports_atari_reset_mask(base_env)


class _OptionsForWorkers(dict[str, Any]):
    """``reset`` options that a worker of ``AsyncVectorEnv`` unpickles as None if they are empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (dict, (dict(self),)) if self else (type(None), ())


def reset_with_mask(vector_env: VectorEnv, indices: list[int]) -> tuple[Any, Any]:
    """Reset some of the envs with the option ``reset_mask``, and return the outputs of ``vector_env.reset``.

    Gymnasium would pass ``options={}`` to each sub-environment, which may distinguish that from an autoreset's None.

    :param vector_env: The outermost layer
    :param indices: The envs, at least one
    """
    base_env, options = vector_env.unwrapped, {"reset_mask": np.zeros(vector_env.num_envs, bool)}
    options["reset_mask"].put(indices, True)
    if isinstance(base_env, AsyncVectorEnv):
        options = _OptionsForWorkers(options)
    with Patches() as patches:
        if isinstance(base_env, SyncVectorEnv):
            for index in indices:
                env = base_env.envs[index]
                patches.set(env, "reset", partial(_reset_without_empty_options, env.reset))
        return vector_env.reset(options=options)


def _reset_without_empty_options(reset: Callable[..., Any], seed: int | None = None, options: Any = None) -> Any:
    return reset(seed=seed, options=options or None)


def find_raw_reward_layer(layers: Sequence[Any]) -> VectorEnv | None:
    """Return the layer beneath the innermost reward wrapper, or None if no wrapper transforms rewards.

    :param layers: The result of :func:`iterate_vector_layers`
    """
    for layer in reversed(layers):
        if isinstance(layer, (VectorRewardWrapper, vector_wrappers.NormalizeReward)):
            return layer.env if layer.num_envs == layers[0].num_envs else None
    return None


class SubEnvs:
    """The ``gymnasium.Env`` instances inside a ``SyncVectorEnv`` or an ``AsyncVectorEnv``.

    :param base_env: The vector env without its wrappers
    """

    def __init__(self, base_env: SyncVectorEnv | AsyncVectorEnv) -> None:
        self._base_env: Any = base_env
        self._known_names: set[str] = set()

    def has_attribute(self, name: str) -> bool:
        """Return whether every sub-environment has the attribute. Reading a missing one would end a worker."""
        if name not in self._known_names and all(self._base_env.call("has_wrapper_attr", name)):
            self._known_names.add(name)
        return name in self._known_names

    def call_method(self, indices: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of the sub-environments at ``indices``, and return the results.

        :param indices: The sub-environments to call
        :param name: A method for which :meth:`has_attribute` is True
        """
        base_env = self._base_env
        if isinstance(base_env, SyncVectorEnv):
            return [base_env.envs[index].get_wrapper_attr(name)(*args, **kwargs) for index in indices]
        if base_env.closed or base_env._state is not AsyncState.DEFAULT:
            raise RuntimeError(f"Cannot call {name!r}: {base_env} is closed, or its last call was interrupted.")
        # AsyncVectorEnv.call has no indices, so its command is sent to the selected workers directly.
        for index in indices:
            base_env.parent_pipes[index].send(("_call", (name, args, kwargs)))
        replies = [base_env.parent_pipes[index].recv() for index in indices]
        failed_indices = {index for index, (_, success) in zip(indices, replies, strict=True) if not success}
        base_env._raise_if_errors([index not in failed_indices for index in range(base_env.num_envs)])
        return [result for result, _ in replies]

    def has_wrapper(self, wrapper_class: type[gym.Wrapper], indices: Sequence[int]) -> list[bool]:
        """Return, for each index, whether that sub-environment has a wrapper of ``wrapper_class``."""
        if isinstance(self._base_env, SyncVectorEnv):
            envs = [self._base_env.envs[index] for index in indices]
            return [any(isinstance(layer, wrapper_class) for layer in iterate_layers(env)) for env in envs]
        class_names = set(_iterate_subclass_names(wrapper_class))
        # The string of a wrapped env has the form "<Monitor<TimeLimit<CartPoleEnv>>>".
        descriptions = self.call_method(indices, "__str__")
        return [not class_names.isdisjoint(re.findall(r"<(\w+)", description)) for description in descriptions]


def _iterate_subclass_names(cls: type[object]) -> Iterator[str]:
    yield cls.__name__
    for subclass in cls.__subclasses__():
        yield from _iterate_subclass_names(subclass)
