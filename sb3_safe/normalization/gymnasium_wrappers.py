"""Reading and writing the statistics of Gymnasium's ``NormalizeObservation`` and ``NormalizeReward``.

The wrappers may be around single envs, in this process or in workers, or around a vector env.
"""

from __future__ import annotations

import copy
import weakref
from contextlib import suppress
from typing import Any, TypedDict

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.wrappers import vector as vector_wrappers
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.core.env_calls import call_in_envs, has_workers, is_idle
from sb3_safe.core.wrappers import Layer, get_vector_env, iterate_layers, iterate_vector_layers

OBSERVATION_NORMALIZERS = (wrappers.NormalizeObservation, vector_wrappers.NormalizeObservation)
REWARD_NORMALIZERS = (wrappers.NormalizeReward, vector_wrappers.NormalizeReward)
_NORMALIZERS = (*OBSERVATION_NORMALIZERS, *REWARD_NORMALIZERS)
# A wrapper whose ``step`` and ``reset`` are those of one of these classes returns observations unchanged.
_OBSERVATION_PRESERVING = (
    *(gym.Wrapper, gym.ActionWrapper, gym.RewardWrapper, Monitor, ActionMasker, *REWARD_NORMALIZERS),
    *(gym.vector.VectorWrapper, gym.vector.VectorActionWrapper, gym.vector.VectorRewardWrapper),
    *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics),
    *(wrappers.RecordVideo, wrappers.RenderCollection, wrappers.HumanRendering),
    vector_wrappers.RecordEpisodeStatistics,
)


class NormalizerState(TypedDict):
    """One wrapper's statistics and settings. These keys are stored in zips and checkpoints.

    :ivar kind: ``"observation"`` or ``"reward"``
    :ivar dtype: The dtype of the wrapper's input observations
    :ivar outer_wrappers: The wrappers around it that may change observations, innermost first. A subclass that
        overrides the normalization is listed too.
    :ivar recent_return: The largest absolute discounted return of the episodes in progress
    """

    kind: str
    mean: Any
    var: Any
    count: float
    epsilon: float
    dtype: str
    outer_wrappers: list[str]
    recent_return: float


# One list for the vector env, if there is one, followed by one list for each env. Each is ordered innermost first.
NormalizerStates = list[list[NormalizerState]]

# A model may be saved while its workers are busy, or after they have exited.
_LAST_STATES: weakref.WeakKeyDictionary[VecEnv, NormalizerStates] = weakref.WeakKeyDictionary()


def get_normalizer_states(venv: VecEnv, query_workers: bool = True) -> NormalizerStates:
    """Return a copy of the state of each normalizer in ``venv``, or an empty list if there is none.

    Workers that are busy, closed or dead are represented by the states that they last returned.

    :param venv: A VecEnv, with or without wrappers
    :param query_workers: If False, the workers' last states are always used
    """
    if not has_workers(venv):
        return _query_states(venv)
    innermost = venv.unwrapped
    if query_workers and _LAST_STATES.get(innermost) != [] and is_idle(venv):
        # A dead worker raises whatever its pipe or its supervisor raises. The next step reports it.
        with suppress(Exception):
            _LAST_STATES[innermost] = _query_states(venv)
    return _LAST_STATES.get(innermost, [])


def set_normalizer_states(venv: VecEnv, states: NormalizerStates) -> None:
    """Assign statistics in place to the normalizers of the same kind, order and shape.

    :param venv: A VecEnv, with or without wrappers
    :param states: A result of :func:`get_normalizer_states`. If ``venv`` has more envs, the states are repeated.
    """
    if not states or not is_idle(venv):
        return
    vector_states, *env_states = states
    repeated = [env_states[index % len(env_states)] for index in range(venv.num_envs)] if env_states else []
    call_in_envs(venv, assign_statistics, [vector_states, *repeated])
    get_normalizer_states(venv)


def pool_states(venv: VecEnv, states: NormalizerStates) -> list[NormalizerState]:
    """Return the normalizers that an observation or reward passes, innermost first, pooled over the envs.

    :param venv: The VecEnv that ``states`` were read from
    :param states: A result of :func:`get_normalizer_states`
    """
    if not states:
        return []
    vector_states, *env_states = states
    vector_names = _get_observation_wrapper_names(get_gymnasium_layers(venv))
    groups: dict[tuple[str, int], list[NormalizerState]] = {}
    for one_env_states in env_states:
        for key, state in _index_by_kind(one_env_states).items():
            groups.setdefault(key, []).append(state)
    return [*(_pool_group(group, vector_names) for group in groups.values()), *vector_states]


def distribute_states(pooled: list[NormalizerState], current: NormalizerStates) -> NormalizerStates:
    """Return the states that give each env of a VecEnv the pooled statistics.

    :param pooled: A result of :func:`pool_states`, which may be from other kinds of VecEnv
    :param current: The VecEnv's own states
    """
    env_keys = {key for env_states in current[1:] for key in _index_by_kind(env_states)}
    indexed = _index_by_kind(pooled)
    return [
        [state for key, state in indexed.items() if key not in env_keys],
        [state for key, state in indexed.items() if key in env_keys],
    ]


def get_gymnasium_layers(env: Layer) -> list[Any]:
    """Return the wrappers and the env, innermost first. For a VecEnv they are those of its Gymnasium vector env."""
    if not isinstance(env, VecEnv):
        return list(iterate_layers(env))[::-1]
    vector_env = get_vector_env(env)
    return [] if vector_env is None else list(iterate_vector_layers(vector_env))[::-1]


def get_normalizers(env: Layer) -> list[Any]:
    """Return the normalizers among :func:`get_gymnasium_layers`."""
    return [layer for layer in get_gymnasium_layers(env) if isinstance(layer, _NORMALIZERS)]


def get_kind(normalizer: object) -> str:
    """Return ``"observation"`` or ``"reward"``."""
    return "observation" if isinstance(normalizer, OBSERVATION_NORMALIZERS) else "reward"


def get_running_statistics(normalizer: Any) -> Any:
    """Return a normalizer's ``RunningMeanStd``."""
    return normalizer.obs_rms if isinstance(normalizer, OBSERVATION_NORMALIZERS) else normalizer.return_rms


def get_discounted_returns(normalizer: Any) -> np.ndarray:
    """Return the array in which a ``NormalizeReward`` accumulates the returns of the episodes in progress."""
    is_vector = isinstance(normalizer, gym.vector.VectorWrapper)
    return np.asarray(normalizer.accumulated_reward if is_vector else normalizer.discounted_reward)


def assign_statistics(env: Layer, states: list[NormalizerState]) -> None:
    """Assign ``states`` to the normalizers of one env, or of a VecEnv's vector env."""
    for normalizer, state in _match_normalizers(env, states):
        statistics = get_running_statistics(normalizer)
        statistics.mean, statistics.var, statistics.count = copy.deepcopy((state["mean"], state["var"], state["count"]))


def freeze_normalizers(env: Layer, states: list[NormalizerState]) -> None:
    """Make the normalizers of one env apply the observation statistics in ``states``, and return raw rewards."""
    assign_statistics(env, states)
    for normalizer, state in _match_normalizers(env, states):
        normalizer.epsilon = state["epsilon"]
    for normalizer in get_normalizers(env):
        normalizer.update_running_mean = False
        if isinstance(normalizer, REWARD_NORMALIZERS):
            # The wrapper divides by sqrt(var + epsilon).
            normalizer.return_rms.var = np.float64(1 - normalizer.epsilon)


def _query_states(venv: VecEnv) -> NormalizerStates:
    states = call_in_envs(venv, _read_states)
    return states if any(states) else []


def _read_states(env: Layer) -> list[NormalizerState]:
    layers, states = get_gymnasium_layers(env), []
    for index, layer in enumerate(layers):
        if not isinstance(layer, _NORMALIZERS):
            continue
        kind, statistics = get_kind(layer), get_running_statistics(layer)
        overrides = [] if _has_library_methods(layer) else [type(layer).__name__]
        state = NormalizerState(
            kind=kind,
            mean=copy.copy(statistics.mean),
            var=copy.copy(statistics.var),
            count=float(statistics.count),
            epsilon=float(layer.epsilon),
            dtype=np.dtype(layer.env.observation_space.dtype).name,
            outer_wrappers=overrides + _get_observation_wrapper_names(layers[index + 1 :]),
            recent_return=float(np.abs(get_discounted_returns(layer)).max()) if kind == "reward" else 0.0,
        )
        states.append(state)
    return states


def _has_library_methods(normalizer: object) -> bool:
    base = next(base for base in _NORMALIZERS if isinstance(normalizer, base))
    names = ("step", "reset", "observation", "observations")
    return all(getattr(type(normalizer), name, None) is getattr(base, name, None) for name in names)


def _get_observation_wrapper_names(layers: list[Any]) -> list[str]:
    def preserves_observations(wrapper_class: Any) -> bool:
        return any(
            wrapper_class.step is known.step and wrapper_class.reset is known.reset for known in _OBSERVATION_PRESERVING
        )

    classes = [type(layer) for layer in layers if isinstance(layer, (gym.Wrapper, gym.vector.VectorWrapper))]
    return [wrapper_class.__name__ for wrapper_class in classes if not preserves_observations(wrapper_class)]


def _index_by_kind(states: list[NormalizerState]) -> dict[tuple[str, int], NormalizerState]:
    kinds = [state["kind"] for state in states]
    return {(kind, kinds[:index].count(kind)): states[index] for index, kind in enumerate(kinds)}


def _match_normalizers(env: Layer, states: list[NormalizerState]) -> list[tuple[Any, NormalizerState]]:
    pairs: list[tuple[Any, NormalizerState]] = []
    for kind in ("observation", "reward"):
        normalizers = [normalizer for normalizer in get_normalizers(env) if get_kind(normalizer) == kind]
        pairs += zip(normalizers, (state for state in states if state["kind"] == kind), strict=False)
    return [
        (normalizer, state)
        for normalizer, state in pairs
        if np.size(get_running_statistics(normalizer).mean) == np.size(state["mean"])
    ]


def _pool_group(group: list[NormalizerState], vector_names: list[str]) -> NormalizerState:
    """Combine one normalizer's statistics over all envs. ``count`` is the mean count per env."""
    counts = [state["count"] for state in group]
    means, variances = (np.array([state[name] for state in group], np.float64) for name in ("mean", "var"))  # type: ignore[literal-required]
    weights = counts if sum(counts) else None
    mean = np.average(means, axis=0, weights=weights)
    return {
        **group[0],
        "mean": mean,
        "var": np.average(variances + (means - mean) ** 2, axis=0, weights=weights),
        "count": float(np.mean(counts)),
        "outer_wrappers": group[0]["outer_wrappers"] + vector_names,
        "recent_return": max(state["recent_return"] for state in group),
    }
