"""Protects all Gymnasium normalizers of a training env for the duration of one ``learn``."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_safe.compat.env_patches import EnvPatches
from sb3_safe.compat.patching import Patches
from sb3_safe.core.callbacks import walk_callbacks
from sb3_safe.core.env_calls import has_workers, is_idle
from sb3_safe.core.env_restart import set_restart_hook
from sb3_safe.core.wrappers import Layer, get_vec_layers
from sb3_safe.normalization.gymnasium_wrappers import assign_statistics, get_normalizer_states, get_normalizers
from sb3_safe.normalization.input_guards import guard_normalizer
from sb3_safe.normalization.record import Normalization, is_gymnasium_proxy
from sb3_safe.normalization.transfer import sync_gymnasium_proxy

_REFRESH_INTERVAL_SECONDS = 0.5


class NormalizerProtection:
    """A context manager. It does nothing for an env without ``NormalizeObservation`` and ``NormalizeReward``.

    :param env: The training env
    :param ignored_faults: The model's ``ignore_faults``
    """

    def __init__(self, env: VecEnv, ignored_faults: Collection[str]) -> None:
        self._env, self._ignored_faults = env, tuple(ignored_faults)
        self._env_patches, self._evaluation_patches = EnvPatches(env), Patches()
        self._is_active = self._has_workers = False
        self._refresh_time = 0.0

    def __enter__(self) -> NormalizerProtection:
        self._is_active = bool(get_normalizer_states(self._env)) and is_idle(self._env)
        if self._is_active:
            self._has_workers = has_workers(self._env)
            self._env_patches.apply(partial(_attach_guards, self._ignored_faults))
            self._store_restart_statistics()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_workers:
            self._store_restart_statistics()
        self._evaluation_patches.undo()
        self._env_patches.undo()

    def refresh_statistics(self) -> None:
        """Copy the workers' statistics, so that a recent copy exists when a worker dies."""
        if self._has_workers and time.monotonic() - self._refresh_time > _REFRESH_INTERVAL_SECONDS:
            self._store_restart_statistics()
            self._refresh_time = time.monotonic()

    def sync_evaluations(self, callback: BaseCallback | None) -> None:
        """Make each ``EvalCallback`` whose env is from ``model.normalized`` use the current training statistics.

        :param callback: The root callback
        """
        if not self._is_active:
            return
        for child in walk_callbacks(callback):
            if isinstance(child, EvalCallback) and isinstance(child.eval_env, VecEnv):
                for layer in filter(is_gymnasium_proxy, get_vec_layers(child.eval_env)):
                    if isinstance(layer, VecNormalize) and layer.unwrapped is not self._env.unwrapped:
                        self._evaluation_patches.wrap(layer, "reset", partial(self._sync_and_reset, layer))

    def _sync_and_reset(self, proxy: VecNormalize, reset: Callable[[], Any]) -> Any:
        sync_gymnasium_proxy(proxy, Normalization.from_env(self._env).gymnasium_observation_states)
        return reset()

    def _store_restart_statistics(self) -> None:
        set_restart_hook(self._env, "normalizers", assign_statistics, get_normalizer_states(self._env)[1:])


def _attach_guards(ignored_faults: Collection[str], env: Layer, patches: Patches) -> None:
    for normalizer in get_normalizers(env):
        guard_normalizer(normalizer, ignored_faults, patches)
