"""Puts a validator on each layer of a VecEnv at which a fault can enter."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecMonitor

from sb3_safe.compat.env_patches import EnvPatches
from sb3_safe.compat.patching import Patches
from sb3_safe.core.env_calls import has_workers
from sb3_safe.core.env_restart import is_supervised
from sb3_safe.core.health import NumericalError
from sb3_safe.core.monitors import allow_early_reset
from sb3_safe.core.types import StateDict
from sb3_safe.core.wrappers import Layer, get_vec_layers
from sb3_safe.guards.env_recovery import EnvRecovery, FaultReporter
from sb3_safe.guards.env_validator import EnvValidator
from sb3_safe.guards.local_envs import get_local_envs
from sb3_safe.guards.monitors import skip_invalid_returns, skip_truncated_episodes
from sb3_safe.guards.outputs import create_checkers
from sb3_safe.guards.sub_envs import patch_env_step


class EnvGuard:
    """Validates all values that pass between a VecEnv and the model, in either direction.

    :param env: The outermost layer
    :param reporter: Reports the faults
    :param get_timestep: Returns the model's ``num_timesteps``
    :param detects_outliers: Whether to look for finite outliers too
    :ivar innermost: The validator of the innermost VecEnv
    :ivar outermost: The validator that is nearest to the model, which records every dropped step
    """

    def __init__(
        self, env: VecEnv, reporter: FaultReporter, get_timestep: Callable[[], int], detects_outliers: bool = True
    ) -> None:
        self.env = env
        self._validators: list[EnvValidator] = []
        for checker in create_checkers(env, reporter.health, detects_outliers):
            inner = self._validators[-1] if self._validators else None
            recovery = EnvRecovery(checker, reporter, get_timestep, self._validators[0].recovery if inner else None)
            self._validators.append(EnvValidator(checker, recovery, reporter.health, inner))
        self.innermost, self.outermost = self._validators[0], self._validators[-1]
        self._worker_patches = EnvPatches(self.innermost.venv)

    @property
    def is_interrupted(self) -> bool:
        """Whether an error has left the envs in a state that the model has not seen."""
        return any(validator.is_interrupted for validator in self._validators)

    @property
    def reward_scale(self) -> float:
        """An upper bound on the absolute value of the rewards so far, excluding outliers."""
        return max([validator.checker.reward.scale for validator in self._validators])

    def attach(self, patches: Patches, copies_all_infos: bool = False) -> None:
        """Validate the env until ``patches`` are undone and :meth:`detach` is called.

        :param patches: Receives the patches
        :param copies_all_infos: Whether every ``info`` outlives its step, as in a buffer that stores them
        """
        validators, validator = {id(each.venv): each for each in self._validators}, self.innermost
        for venv in get_vec_layers(self.env):
            if isinstance(venv, VecMonitor) and venv is not validator.venv:
                skip_truncated_episodes(venv, validator, patches)
            if id(venv) in validators:
                validator = validators[id(venv)]
                validator.copies_all_infos = copies_all_infos
                validator.attach(patches)
        venv = self.innermost.venv
        for env in get_local_envs(venv):
            skip_invalid_returns(env, patches)
        if has_workers(venv):
            # A subclass may not support env_method, and a dead worker is reported by the next step.
            with suppress(Exception):
                self._worker_patches.apply(
                    partial(_guard_env_in_worker, is_supervised(venv), isinstance(venv, SubprocVecEnv))
                )

    def detach(self) -> None:
        """Remove the listeners, the patches in workers, and any patch that the last step has left."""
        self._worker_patches.undo()
        for validator in self._validators:
            validator.recovery.statistics_patches.undo()
            validator.recovery.on_drop = validator.on_reset = None

    def abandon_episodes(self) -> None:
        """Prepare the envs for a reset in mid-episode."""
        # A worker that fails after every restart cannot be called.
        with suppress(NumericalError):
            allow_early_reset(self.innermost.venv, range(self.innermost.venv.num_envs))

    def state_dict(self) -> StateDict:
        """Return the scales that have been observed, as built-in types and arrays."""
        return {"layers": [validator.checker.state_dict() for validator in self._validators]}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the scales, unless they are those of another stack of wrappers.

        :param state: A result of :meth:`state_dict`
        """
        if len(state["layers"]) == len(self._validators):
            for validator, layer_state in zip(self._validators, state["layers"], strict=True):
                validator.checker.load_state_dict(layer_state)


def _guard_env_in_worker(has_guarded_step: bool, copies_last_step: bool, env: Layer, patches: Patches) -> None:
    if isinstance(env, VecEnv):
        return
    skip_invalid_returns(env, patches)
    if not has_guarded_step:
        patch_env_step(env, copies_last_step, patches)
