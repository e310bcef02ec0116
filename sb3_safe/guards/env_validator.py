"""Validates the actions that enter one layer of a VecEnv, and the observations and rewards that leave it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_safe.compat.patching import Patches
from sb3_safe.core.health import Health
from sb3_safe.core.physics import FAULT_REPORT
from sb3_safe.core.values import compute_magnitude, find_invalid
from sb3_safe.guards.env_recovery import EnvRecovery
from sb3_safe.guards.local_envs import DummyStepper, patch_local_envs
from sb3_safe.guards.outliers import NEGLIGIBLE_MAGNITUDE
from sb3_safe.guards.outputs import OutputChecker, find_empty_masks
from sb3_safe.guards.reuse import copy_containers, copy_step, returns_copies

T = TypeVar("T")


class EnvValidator:
    """Patches the methods of one layer, since a ``VecEnvWrapper`` of ours would break ``EvalCallback``.

    :param checker: Finds the invalid values in the layer's outputs
    :param recovery: Repairs them
    :param health: The model's fault records and settings
    :param inner: The validator of the nearest validated layer beneath, if there is one
    :ivar is_interrupted: Whether an error has left the envs in a state that the model has not seen
    :ivar seconds: The time of each step is added to its entry ``"env"``
    :ivar on_reset: Is called after each reset of all envs
    :ivar copies_all_infos: Whether the containers in every ``info`` are copied, and not only at an episode's end
    """

    def __init__(
        self, checker: OutputChecker, recovery: EnvRecovery, health: Health, inner: EnvValidator | None
    ) -> None:
        self.checker, self.recovery, self.venv, self._health = checker, recovery, checker.venv, health
        self._inner_recovery = inner.recovery if inner else None
        self.is_interrupted = self.copies_all_infos = False
        self.seconds = {"env": 0.0}
        self.on_reset: Callable[[], None] | None = None
        self._stepper: DummyStepper | None = None
        self._returns_copies = False
        # A VecEnv's methods may call each other. Only the outermost call is validated.
        self._is_in_call = False

    def attach(self, patches: Patches) -> None:
        """Validate the layer until ``patches`` are undone.

        :param patches: Receives the patches
        """
        venv = self.venv
        self.is_interrupted, self._returns_copies = False, returns_copies(venv)
        self._stepper = DummyStepper(venv) if DummyStepper.supports(venv) else None  # type: ignore[arg-type]
        wrappers: dict[str, Callable[..., Any]] = {"reset": self._reset, "step_wait": self._step_wait}
        if self._stepper is None:
            wrappers["step_async"] = self._step_async
        if type(venv).step is not VecEnv.step:
            wrappers["step"] = self._step
        if type(venv) not in (DummyVecEnv, SubprocVecEnv):
            wrappers = {name: partial(self._call_outermost, wrapper) for name, wrapper in wrappers.items()}
        if self._inner_recovery is None and "action mask" not in self._health.ignored:
            wrappers["env_method"] = self._env_method
        if isinstance(venv, DummyVecEnv) and any(buffer.dtype.kind != "f" for buffer in venv.buf_obs.values()):
            wrappers["_save_obs"] = self._save_obs
        for name, wrapper in wrappers.items():
            patches.wrap(venv, name, wrapper)
        if self._inner_recovery is None and self._stepper is None:
            patch_local_envs(venv, patches)

    def pop_dropped_mask(self) -> np.ndarray | None:
        """Return a boolean mask of the envs that have had a step dropped since the last call, or None if none has."""
        if not (truncations := self.recovery.unread_truncations):
            return None
        dropped = np.zeros(self.venv.num_envs, dtype=bool)
        dropped[[index for index, truncation in truncations.items() if truncation.is_dropped]] = True
        truncations.clear()
        return dropped if dropped.any() else None

    def _step_wait(self, step_wait: Callable[[], VecEnvStepReturn]) -> VecEnvStepReturn:
        checker, recovery, start = self.checker, self.recovery, perf_counter()
        if (stepper := self._stepper) is not None:
            # DummyVecEnv.step_async only stores the actions.
            stepper.venv.actions = self._replace_invalid_actions(stepper.venv.actions)
            step = stepper.step_envs(step_wait)
        else:
            step = step_wait()
            if not self._returns_copies:
                if checker.has_custom_format(step):
                    return step
                step = copy_step(step, self.copies_all_infos)
        self.seconds["env"] += perf_counter() - start
        checker.counters.step_count += 1
        if self._inner_recovery is not None and self._inner_recovery.unread_truncations:
            recovery.take_inner_truncations(self._inner_recovery)

        # Nearly every step passes this test, which runs no Python code per env.
        observations, rewards, dones, infos = step
        info_keys: set[str] = set().union(*infos)
        if not (
            NEGLIGIBLE_MAGNITUDE > compute_magnitude(rewards) <= checker.reward.scale
            and _is_negligible(observations)
            and not (recovery.pending or recovery.truncations or FAULT_REPORT in info_keys or "episode" in info_keys)
            and not np.count_nonzero(dones)
        ):
            self.is_interrupted = True
            step, ended = (observations, rewards, dones, list(infos)), np.flatnonzero(dones).tolist()
            recovery.repair_step(step, checker.check_step(step, ended, info_keys), ended)
            self.is_interrupted = False
        is_array = type(observations) is np.ndarray
        recovery.last_observations = observations.copy() if is_array else copy_containers(observations)  # type: ignore[union-attr]
        return step

    def _replace_invalid_actions(self, actions: Any) -> Any:
        """A VecEnv steps all its envs or none, so an invalid action gets a placeholder, and its step is dropped."""
        self.recovery.last_actions = actions
        if not isinstance(actions, np.ndarray) or actions.dtype.kind != "f" or compute_magnitude(actions) < math.inf:
            return actions
        if "action" in self._health.ignored:
            return actions
        space, actions = self.venv.action_space, actions.copy()
        for index in np.flatnonzero(~np.isfinite(actions).reshape(len(actions), -1).all(axis=1)).tolist():
            if error := find_invalid("action", actions[index], limit=math.inf):
                self.recovery.drop_next_step(index, error)
            actions[index] = np.clip(0, space.low, space.high) if isinstance(space, spaces.Box) else 0
        return actions

    def _step_async(self, step_async: Callable[..., T], actions: object, *args: object, **kwargs: object) -> T:
        start = perf_counter()
        result = step_async(self._replace_invalid_actions(actions), *args, **kwargs)
        self.seconds["env"] += perf_counter() - start
        return result

    def _step(
        self, step: Callable[..., VecEnvStepReturn], actions: object, *args: object, **kwargs: object
    ) -> VecEnvStepReturn:
        return self._step_wait(partial(step, self._replace_invalid_actions(actions), *args, **kwargs))

    def _reset(self, reset: Callable[..., VecEnvObs], *args: object, **kwargs: object) -> VecEnvObs:
        self.is_interrupted = True
        self.recovery.clear_episodes()
        observations = copy_containers(reset(*args, **kwargs))
        if self._inner_recovery is not None:
            self._inner_recovery.unread_truncations.clear()
        self.recovery.repair_reset(observations)
        self.recovery.last_observations, self.is_interrupted = copy_containers(observations), False
        if self.on_reset:
            self.on_reset()
        return observations

    def _call_outermost(self, wrapper: Callable[..., T], method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        if self._is_in_call:
            return method(*args, **kwargs)
        self._is_in_call = True
        try:
            if wrapper == self._step_wait:
                return wrapper(partial(method, *args, **kwargs))  # type: ignore[arg-type]
            return wrapper(method, *args, **kwargs)
        finally:
            self._is_in_call = False

    def _env_method(self, env_method: Callable[..., list[Any]], *args: object, **kwargs: object) -> list[Any]:
        results = env_method(*args, **kwargs)
        if args != ("action_masks",) or kwargs.get("indices") is not None or self._is_in_call:
            return results
        if not (indices := find_empty_masks(results, self.venv.action_space)):
            return results
        masks, self.is_interrupted, self._is_in_call = list(results), True, True
        try:
            for index in indices:
                get_masks = partial(env_method, "action_masks", indices=[index])
                masks[index] = self.recovery.repair_empty_mask(index, masks[index], lambda get=get_masks: get()[0])  # type: ignore[misc]
        finally:
            self._is_in_call = False
        self.is_interrupted = False
        return masks

    def _save_obs(self, save_obs: Callable[..., None], env_idx: int, obs: object, *args: Any, **kwargs: Any) -> None:
        """``DummyVecEnv`` casts to the dtype of the space, which turns a NaN into a plausible integer."""
        if error := self.checker.check_before_cast(obs):
            self.recovery.pending[env_idx].cast_error = error
        else:
            save_obs(env_idx, obs, *args, **kwargs)


def _is_negligible(observations: object) -> bool:
    if type(observations) is np.ndarray:
        return compute_magnitude(observations) < NEGLIGIBLE_MAGNITUDE
    return isinstance(observations, dict) and all(map(_is_negligible, observations.values()))
