"""Giving an env the statistics with which a model was trained."""

from __future__ import annotations

import copy
from itertools import chain
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_safe.core.env_calls import call_in_envs, has_workers
from sb3_safe.core.health import warn
from sb3_safe.core.trees import iterate_leaves
from sb3_safe.normalization.gymnasium_wrappers import (
    NormalizerState,
    distribute_states,
    freeze_normalizers,
    get_normalizer_states,
    get_normalizers,
    pool_states,
    set_normalizer_states,
)
from sb3_safe.normalization.record import (
    DEFAULT_SETTINGS,
    PROXY_ATTRIBUTE,
    Normalization,
    Source,
    has_initial_values,
    is_gymnasium_proxy,
)

Shapes = dict[str, tuple[int, ...] | None]


def wrap_for_evaluation(normalization: Normalization, env: VecEnv, training_env: VecEnv | None) -> VecNormalize:
    """Return ``env`` in a frozen ``VecNormalize`` that gives normalized observations and raw rewards.

    :param normalization: The statistics, which are copied
    :param env: An outermost ``VecNormalize`` is replaced. Gymnasium's normalizers are frozen in place.
    :param training_env: The model's env. Normalizers that ``env`` shares with it are left unchanged.
    :raises ValueError: If the statistics do not fit ``env``
    """
    env = env.venv if isinstance(env, VecNormalize) else env
    env = env.venv if isinstance(env, VecNormalize) and is_gymnasium_proxy(env) else env
    if unwrap_vec_normalize(env) is not None:
        raise ValueError("This env has a VecNormalize among its wrappers already. Pass the env without it.")
    if normalization.gymnasium:
        is_shared = training_env is not None and _shares_normalizers(env, training_env)
        env = _create_gymnasium_proxy(normalization, env, is_shared)
        if not normalization.wrappers:
            return env
    _check_shapes(_get_statistics_shapes(normalization), env, normalization.wrappers)
    if not normalization.plain:
        warn(
            "This model was trained under a subclass of VecNormalize, or under several, and normalized() gives a "
            f"single plain one with the statistics of the outermost, a {normalization.wrappers[0]}. If that is not "
            "equivalent, build the wrappers as in training and pass them to load(path, env=env), which fills it."
        )
    settings = {**normalization.settings, **_get_observation_settings(normalization), "norm_reward": False}
    normalizer = VecNormalize(env, training=False, **settings)
    _assign_statistics(normalization, normalizer)
    return normalizer


def sync_gymnasium_proxy(proxy: VecNormalize, states: list[NormalizerState]) -> None:
    """Give a result of :func:`wrap_for_evaluation` newer observation statistics.

    :param proxy: The layer for which ``is_gymnasium_proxy`` is true
    :param states: Those of the training env's ``NormalizeObservation`` wrappers
    """
    if not proxy.norm_obs:
        set_normalizer_states(proxy, distribute_states(states, get_normalizer_states(proxy)))
    elif states:
        vars(proxy.obs_rms).update({name: copy.copy(states[0][name]) for name in ("mean", "var", "count")})  # type: ignore[literal-required]


def fill_unused_normalizers(normalization: Normalization, env: VecEnv) -> list[Source]:
    """Assign the statistics in place to each unused normalizer of ``env``, and return the sources that were filled.

    A ``VecNormalize`` also gets each setting that it has at its default. A warning lists those that change.
    """
    if not normalization.has_normalizers:
        return []
    current = Normalization.from_env(env)
    filled = [source for source, rms in current.get_statistics().items() if has_initial_values(rms)]
    used_kinds = {state["kind"] for state in current.gymnasium if not has_initial_values(state)}
    if states := [state for state in normalization.gymnasium if state["kind"] not in used_kinds]:
        own_states = get_normalizer_states(env, query_workers=False)
        set_normalizer_states(env, distribute_states(states, own_states) if own_states else [])
    normalizer = unwrap_vec_normalize(env)
    is_unused = all(map(has_initial_values, (current.ret_rms, *current.vec_observation_statistics.values())))
    fits = _get_statistics_shapes(normalization).items() <= _get_statistics_shapes(current).items()
    if not (normalizer and current.wrappers and normalization.wrappers and is_unused and fits):
        return [source for source in filled if source.wrapper != "VecNormalize"]
    _adopt_settings(normalization, normalizer)
    _assign_statistics(normalization, normalizer)
    return filled


def _shares_normalizers(env: VecEnv, other: VecEnv) -> bool:
    if has_workers(env) or has_workers(other):
        return env.unwrapped is other.unwrapped or bool({*get_normalizers(env)} & {*get_normalizers(other)})
    own, others = ({*chain(*call_in_envs(each, get_normalizers))} for each in (env, other))
    return bool(own & others)


def _create_gymnasium_proxy(normalization: Normalization, env: VecEnv, is_shared: bool) -> VecNormalize:
    """Freeze the env's own ``NormalizeObservation``, or reproduce it with a ``VecNormalize`` if the env has none."""
    expected, own_states = normalization.gymnasium_observation_states, get_normalizer_states(env)
    actual = [state for state in pool_states(env, own_states) if state["kind"] == "observation"]
    expected_shapes, actual_shapes = ([np.shape(state["mean"]) for state in states] for states in (expected, actual))
    if (actual or len(expected) > 1) and actual_shapes != expected_shapes:
        raise ValueError(
            f"The model was trained under NormalizeObservation wrappers of shapes {expected_shapes}, but those of this "
            f"env have shapes {actual_shapes}. Pass an env with the same wrappers as in training."
        )
    if own_states and not is_shared:
        vector_states, env_states = distribute_states(expected, own_states)
        call_in_envs(env, freeze_normalizers, [vector_states, *[env_states] * env.num_envs])
    if actual or not expected:
        proxy = VecNormalize(env, training=False, norm_obs=False, norm_reward=False)
    else:
        [state] = expected
        remedy = "Pass an env with the same wrappers as in training, including NormalizeObservation."
        if (shape := env.observation_space.shape) != expected_shapes[0]:
            raise ValueError(
                f"The model's statistics have shape {expected_shapes[0]}, but this env has {shape}. {remedy}"
            )
        if state["outer_wrappers"]:
            warn(
                f"In training, observations passed {', '.join(state['outer_wrappers'])} after they were normalized. "
                f"normalized() does not reproduce that for an env without NormalizeObservation. {remedy}"
            )
        proxy = VecNormalize(env, training=False, norm_reward=False, clip_obs=np.inf, epsilon=state["epsilon"])
        proxy.observation_space = spaces.Box(-np.inf, np.inf, shape, np.float32)
        sync_gymnasium_proxy(proxy, expected)
    setattr(proxy, PROXY_ATTRIBUTE, True)
    return proxy


def _get_observation_settings(normalization: Normalization) -> dict[str, Any]:
    obs_rms = normalization.obs_rms
    return {
        "norm_obs": bool(obs_rms),
        "norm_obs_keys": list(obs_rms) if obs_rms and isinstance(obs_rms, dict) else None,
    }


def _adopt_settings(normalization: Normalization, normalizer: VecNormalize) -> None:
    settings = {
        name: value
        for name, value in normalization.settings.items()
        if getattr(normalizer, name) == DEFAULT_SETTINGS[name]
    }
    settings["norm_obs"] = bool(normalization.obs_rms)
    keys = _get_observation_settings(normalization)["norm_obs_keys"]
    if keys and set(keys) != set(normalizer.norm_obs_keys or ()):
        settings["norm_obs_keys"] = keys
    changes = [
        f"{name} from {getattr(normalizer, name)!r} to {value!r}"
        for name, value in settings.items()
        if getattr(normalizer, name) != value
    ]
    vars(normalizer).update(settings)
    if changes:
        warn(
            f"The env's VecNormalize was filled with the model's statistics and settings, which changed "
            f"{', '.join(changes)}. To use other values, assign them to the VecNormalize after loading."
        )


def _assign_statistics(normalization: Normalization, normalizer: VecNormalize) -> None:
    """Assign in place, since an evaluation env may share the ``RunningMeanStd`` objects."""
    vars(normalizer.ret_rms).update(copy.deepcopy(vars(normalization.ret_rms)))
    if not normalization.obs_rms:
        return
    if isinstance(normalization.obs_rms, dict) and isinstance(normalizer.obs_rms, dict):
        normalizer.obs_rms = {key: normalizer.obs_rms[key] for key in normalization.obs_rms}
    targets = dict(iterate_leaves(normalizer.obs_rms, "observation"))
    for label, rms in normalization.vec_observation_statistics.items():
        vars(targets[label]).update(copy.deepcopy(vars(rms)))


def _get_statistics_shapes(normalization: Normalization) -> Shapes:
    return {label: np.shape(rms.mean) for label, rms in normalization.vec_observation_statistics.items()}


def _check_shapes(expected: Shapes, env: VecEnv, wrapper_names: list[str]) -> None:
    def format_shapes(shapes: Shapes) -> str:
        return ", ".join(f"{label} of shape {shape}" for label, shape in shapes.items())

    actual = {label: space.shape for label, space in iterate_leaves(env.observation_space, "observation")}
    if not expected.items() <= actual.items():
        raise ValueError(
            f"The model's statistics are for {format_shapes(expected)}, but this env has {format_shapes(actual)}. Pass "
            f"the env as it was beneath {', '.join(wrapper_names)}, and add any later wrappers to the result."
        )
