"""The state of envs and wrappers that define ``state_dict`` and ``load_state_dict``."""

from __future__ import annotations

import pickle
from collections import Counter
from typing import Any

import cloudpickle
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.core.env_calls import call_in_envs
from sb3_safe.core.env_restart import STATE_DICT_HOOK, set_restart_hook
from sb3_safe.core.wrappers import Layer, iterate_layers

# For a VecEnv and then for each of its envs, the pickled state of each layer by its class name.
EnvStates = list[dict[str, bytes]]


def get_env_states(venv: VecEnv) -> EnvStates:
    """Return the envs' states. An env whose worker is restarted later gets its state from this call."""
    states = call_in_envs(venv, _get_layer_states)
    _set_restart_states(venv, states[1:])
    return states


def set_env_states(venv: VecEnv, states: EnvStates) -> list[str]:
    """Load ``states``, and return the names of the restored classes. Additional envs get those of the first ones."""
    if not any(states):
        return []
    outer_state, *stored_states = states
    env_states = [stored_states[index % len(stored_states)] for index in range(venv.num_envs)] if stored_states else []
    _set_restart_states(venv, env_states)
    restored_names = call_in_envs(venv, _set_layer_states, [outer_state, *env_states])
    return sorted({name for names in restored_names for name in names})


def _set_restart_states(venv: VecEnv, env_states: EnvStates) -> None:
    if any(env_states):
        set_restart_hook(venv, STATE_DICT_HOOK, _set_layer_states, env_states)


def _get_stateful_layers(env: Layer) -> dict[str, Any]:
    layers, counts = {}, Counter[str]()
    for layer in iterate_layers(env):
        # The class is checked, since a VecEnvWrapper forwards any attribute.
        if hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict"):
            name = type(layer).__name__
            layers[name + "'" * counts[name]] = layer
            counts[name] += 1
    return layers


def _get_layer_states(env: Layer) -> dict[str, bytes]:
    return {name: cloudpickle.dumps(layer.state_dict()) for name, layer in _get_stateful_layers(env).items()}


def _set_layer_states(env: Layer, states: dict[str, bytes]) -> list[str]:
    layers = {name: layer for name, layer in _get_stateful_layers(env).items() if name in states}
    for name, layer in layers.items():
        layer.load_state_dict(pickle.loads(states[name]))
    return list(layers)
