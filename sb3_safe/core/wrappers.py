"""Walking the wrappers of an env or a VecEnv."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize

from sb3_safe.core.trees import iterate_leaves
from sb3_safe.core.types import Env

# An env or a VecEnv, with or without wrappers.
Layer = Env | VecEnv


def iterate_layers(env: Layer) -> Iterator[Layer]:
    """Yield an env's or a VecEnv's wrappers from the outside in, and then what they wrap."""
    yield env
    if isinstance(env, (gym.Wrapper, VecEnvWrapper)):
        yield from iterate_layers(env.env if isinstance(env, gym.Wrapper) else env.venv)


def get_vec_layers(env: VecEnv) -> list[VecEnv]:
    """Return a VecEnv and those that it wraps, innermost first. An adapter may wrap something that is no VecEnv."""
    return [each for each in iterate_layers(env) if isinstance(each, VecEnv)][::-1]


def iterate_vector_layers(vector_env: VectorEnv) -> Iterator[Any]:
    """Yield the wrappers of ``vector_env``, outermost first, and then the base env."""
    yield vector_env
    if isinstance(vector_env, VectorWrapper):
        yield from iterate_vector_layers(vector_env.env)


def get_vector_env(env: VecEnv) -> VectorEnv | None:
    """Return the Gymnasium vector env that the innermost layer of a VecEnv adapts, if there is one."""
    vector_env = vars(get_vec_layers(env)[0]).get("vector_env")
    return vector_env if isinstance(vector_env, VectorEnv) else None


def get_normalized_labels(env: VecEnv) -> set[str]:
    """Return the labels of the parts of an observation that a ``VecNormalize`` normalizes.

    :param env: The outermost layer of a VecEnv
    """
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None or not normalizer.norm_obs:
        return set()
    keys = normalizer.norm_obs_keys if isinstance(env.observation_space, spaces.Dict) else None
    return {label for label, _ in iterate_leaves(keys and dict.fromkeys(keys), "observation")}
