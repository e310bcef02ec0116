"""A quicker step of ``VecNormalize``, with the same statistics and outputs bit for bit.

SB3 spends most of that step in the argument checks of NumPy's ``mean``, ``var`` and ``clip``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import attrgetter

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_safe.compat.patching import Replacement, get_unpatched_attributes, has_unmodified_methods
from sb3_safe.core.trees import iterate_leaves
from sb3_safe.core.values import iterate_running_statistics

_HELPERS = ("_update_reward", "normalize_obs", "_normalize_obs", "normalize_reward")
_UPDATES = ("update", "update_from_moments")
_get_helpers, _get_update_methods = attrgetter(*_HELPERS), attrgetter(*_UPDATES)


def iterate_normalizer_replacements(env: VecEnv) -> Iterator[Replacement]:
    """Yield a faster step for the ``VecNormalize`` in a stack of VecEnvs, if it has one.

    :param env: The outermost layer
    """
    normalizer = unwrap_vec_normalize(env)
    if normalizer is not None and has_unmodified_methods(normalizer, "__getstate__"):
        yield normalizer, "step_wait", _FastNormalizer(normalizer).step_wait
        yield normalizer, "__getstate__", _get_unpatched_state


def _get_unpatched_state(get_state: Callable[[], dict[str, object]]) -> dict[str, object]:
    """A callback may save or copy it at any moment."""
    return get_unpatched_attributes(get_state())


def _update_moments(moments: RunningMeanStd, batch: np.ndarray) -> None:
    """``moments.update``: the same operations in the same order, less those with 0 and 1."""
    size, count = len(batch), moments.count
    if size == 1:
        delta, total = batch[0] - moments.mean, count + 1
        moments.mean = moments.mean + delta / total
        moments.var = (moments.var * count + delta * delta * count / total) / total
        moments.count = total
    elif batch.dtype.char in "fd" and batch.ndim > (batch.dtype.char == "f"):
        mean = np.add.reduce(batch) / size
        centred = batch - mean
        moments.update_from_moments(mean, np.add.reduce(centred * centred) / size, size)
    else:
        moments.update(batch)


def _scale_and_clip(values: np.ndarray, moments: RunningMeanStd, epsilon: float, bound: float) -> np.ndarray:
    scaled: np.ndarray = np.minimum(np.maximum(values / np.sqrt(moments.var + epsilon), -bound), bound)
    return scaled.astype(np.float32)


class _FastNormalizer:
    def __init__(self, normalizer: VecNormalize) -> None:
        self._normalizer = normalizer
        self._methods: object = None
        self._is_applicable = False

    def _is_unmodified(self) -> bool:
        """The user may replace a method, or the statistics, at any time."""
        env = self._normalizer
        moments = vars(env).get("obs_rms", {})
        own = (
            [*map(_get_update_methods, moments.values())] if isinstance(moments, dict) else _get_update_methods(moments)
        )
        if (methods := (_get_helpers(env), _get_update_methods(env.ret_rms), own)) != self._methods:
            self._methods = methods
            self._is_applicable = has_unmodified_methods(env, *_HELPERS) and all(
                isinstance(each, RunningMeanStd) and has_unmodified_methods(each, *_UPDATES)
                for _, each in iterate_running_statistics(env)
            )
        return self._is_applicable

    def step_wait(self, original: Callable[[], VecEnvStepReturn]) -> VecEnvStepReturn:
        if not self._is_unmodified():
            return original()
        env = self._normalizer
        observations, rewards, dones, infos = env.venv.step_wait()
        assert not isinstance(observations, tuple)
        env.old_obs, env.old_reward = observations, rewards
        if env.norm_obs and isinstance(observations, np.ndarray) and isinstance(moments := env.obs_rms, RunningMeanStd):
            if env.training:
                _update_moments(moments, observations)
            observations = _scale_and_clip(observations - moments.mean, moments, env.epsilon, env.clip_obs)
        else:
            if env.norm_obs and env.training:
                batches = dict(iterate_leaves(observations, ""))
                for label, each in iterate_leaves(env.obs_rms, ""):
                    _update_moments(each, batches[label])
            observations = env.normalize_obs(observations)
        if env.training and "_update_reward" in vars(env):
            # The env validator is keeping an outlier from the statistics.
            env._update_reward(rewards)
        elif env.training:
            env.returns = env.returns * env.gamma + rewards
            _update_moments(env.ret_rms, env.returns)
        if env.norm_reward:
            rewards = _scale_and_clip(rewards, env.ret_rms, env.epsilon, env.clip_reward)
        else:
            rewards = rewards.astype(np.float32)
        for index in np.nonzero(dones)[0].tolist():
            if "terminal_observation" in infos[index]:
                infos[index]["terminal_observation"] = env.normalize_obs(infos[index]["terminal_observation"])
        env.returns[dones] = 0
        return observations, rewards, dones, infos
