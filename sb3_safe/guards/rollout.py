"""Keeps dropped and masked steps from an on-policy update, and checks the rest before any weight changes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import explained_variance

from sb3_safe.compat.patching import Patches, has_unmodified_methods
from sb3_safe.core.health import Fault, Health, NumericalError
from sb3_safe.core.trees import iterate_leaves
from sb3_safe.core.values import compute_magnitude, find_invalid_index
from sb3_safe.guards.base import Guard, TrainingContext
from sb3_safe.guards.sampling import SampleFilter, draw_sample_order

# Inputs come before what is computed from them, so the first invalid one is the cause.
_INPUTS = ("observations", "actions", "rewards", "values", "log_probs")
_RESULTS = ("advantages", "returns")
# Both must be reached: A2C's rollouts are only a few steps long.
_MAX_EMPTY_ROLLOUTS = 10
_MAX_EMPTY_TIMESTEPS = 256


class RolloutGuard(Guard):
    """Guards a ``RolloutBuffer``, and does nothing for any other buffer.

    :param health: The model's fault records and settings
    :param get_timestep: Returns the model's ``num_timesteps``
    :ivar samples: Which steps of the current rollout are removed
    :ivar count_samples: Calls a function that counts this rank's samples, and returns the count of all ranks
    """

    def __init__(self, health: Health, get_timestep: Callable[[], int]) -> None:
        self._health, self._get_timestep = health, get_timestep
        self.samples = SampleFilter(0, 0)
        self.count_samples: Callable[[Callable[[], int]], int] = lambda count: count()
        self._buffer: RolloutBuffer | None = None
        self._logger: Logger | None = None
        self._empty_rollout_count = 0
        # Active only during a rollout that has a dropped step.
        self._patches = Patches()
        self._is_patched = False

    def attach(self, context: TrainingContext, patches: Patches) -> None:
        buffer = context.buffer if isinstance(context.buffer, RolloutBuffer) else None
        if buffer is not self._buffer:
            self.detach()
        self._buffer, self._logger = buffer, context.logger
        if buffer is not None and self.samples.left_out.shape != (buffer.buffer_size, buffer.n_envs):
            self.start_rollout()

    def detach(self) -> None:
        """Remove the patch, if there is one, and release the buffer."""
        self._patches.undo()
        self._buffer, self._logger, self._is_patched = None, None, False

    def start_rollout(self) -> None:
        """Clear the dropped and masked steps of the last rollout."""
        if self._buffer is not None:
            self.samples = SampleFilter(self._buffer.buffer_size, self._buffer.n_envs)
        if self._is_patched:
            self._patches.undo()
            self._is_patched = False

    def drop_current_step(self, envs: np.ndarray | int) -> bool:
        """Remove the step that is about to be added from the update, and return whether the buffer allows that.

        :param envs: The index of one env, or a boolean mask of the envs
        """
        buffer = self._buffer
        if buffer is None or buffer.pos >= len(self.samples.left_out):
            return False
        self.samples.left_out[buffer.pos, envs] = True
        if not self._is_patched:
            # A callback or a subclass may compute the advantages again.
            self._patches.wrap(buffer, "compute_returns_and_advantage", partial(self._compute_returns, buffer))
            self._is_patched = True
        return True

    def _compute_returns(
        self, buffer: RolloutBuffer, compute: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        # With reward = V(s) a dropped transition has a TD error of 0, so the step before it is bootstrapped from
        # the last valid observation, exactly as at a time limit.
        dropped = self.samples.left_out
        buffer.rewards[dropped] = buffer.values[dropped]
        compute(*args, **kwargs)
        buffer.rewards[dropped] = 0

    def before_train(self) -> bool:
        if self._buffer is None or self.count_samples(partial(self._check_and_count, self._buffer)):
            self._empty_rollout_count = 0
            return True
        self._skip_update()
        return False

    def _check_and_count(self, buffer: RolloutBuffer) -> int:
        samples = self.samples
        check_rollout(buffer, samples.left_out, self._health, self._get_timestep())
        if self._is_patched and not (has_unmodified_methods(buffer, "get") or samples.enforced.any()):
            self._keep_dropped_steps_if_unsupported(buffer)
        return samples.left_out.size - int(np.count_nonzero(samples.left_out | samples.enforced))

    def _keep_dropped_steps_if_unsupported(self, buffer: RolloutBuffer) -> None:
        if draw_sample_order(buffer, buffer.get) is None:
            self.samples.left_out[:] = False
            self._health.warn_once(
                "unfiltered buffer",
                f"Dropped steps stay in the minibatches of {type(buffer).__name__}, with an advantage of 0, because "
                "its get() does not call _get_samples().",
            )

    def _skip_update(self) -> None:
        assert self._logger is not None
        self._empty_rollout_count += 1
        self._logger.record("filter/skipped_updates_in_a_row", self._empty_rollout_count)
        reason = "masked" if self.samples.enforced.any() else "dropped for a fault"
        timesteps = self._empty_rollout_count * self.samples.left_out.size
        if (
            reason == "masked"
            and self._empty_rollout_count >= _MAX_EMPTY_ROLLOUTS
            and timesteps >= _MAX_EMPTY_TIMESTEPS
        ):
            count, self._empty_rollout_count = self._empty_rollout_count, 0
            raise NumericalError(
                f"Every sample was masked in {count} rollouts in a row, up to timestep {self._get_timestep():,}, so "
                "nothing is being learned. See which mask does this under filter/ in the log, and loosen it."
            )
        self._health.warn_once(
            "empty rollout",
            f"Every sample of the rollout up to timestep {self._get_timestep():,} was {reason}, so its update was "
            "skipped. Further ones are logged in filter/skipped_updates_in_a_row.",
        )

    def after_train(self) -> None:
        buffer, kept = self._buffer, self.samples.get_kept_mask()
        if buffer is not None and self._logger is not None and kept is not None and kept.any():
            values, returns = (
                _view_by_step_and_env(buffer, each).T.ravel()[kept] for each in (buffer.values, buffer.returns)
            )
            self._logger.record("train/explained_variance", explained_variance(values, returns))


def _view_by_step_and_env(buffer: RolloutBuffer, array: np.ndarray) -> np.ndarray:
    """View one of a buffer's arrays as ``(n_steps, n_envs, ...)``, whether or not sampling has flattened it."""
    if not buffer.generator_ready or array is buffer.rewards:
        return array
    tail = () if array.shape[1:] == (1,) else array.shape[1:]
    return array.reshape(buffer.n_envs, buffer.buffer_size, *tail).swapaxes(0, 1)


def check_rollout(buffer: RolloutBuffer, dropped: np.ndarray, health: Health, timestep: int) -> None:
    """Raise ``NumericalError`` if anything that the update reads is not finite.

    :param buffer: A full rollout buffer
    :param dropped: The steps that the env validator has dropped, whose inputs are never read
    :param health: The model's fault records and settings
    :param timestep: The model's ``num_timesteps``
    """
    locations = {}
    for name in (*_INPUTS, *_RESULTS):
        if name == "observations" and "observation" in health.ignored:
            continue
        for label, array in iterate_leaves(getattr(buffer, name, None), name):
            if isinstance(array, np.ndarray) and not compute_magnitude(array) < math.inf:
                skipped = None if name in ("values", *_RESULTS) else dropped
                if location := _locate_non_finite_value(_view_by_step_and_env(buffer, array), skipped):
                    locations[label] = location
    if not locations:
        return
    # One invalid input corrupts every earlier advantage of its episode, so report that input as the cause.
    label, (env_index, description) = next(iter(locations.items()))
    cause = f"The rollout's {label} hold {description}"
    if label in _RESULTS:
        cause += (
            ", although the stored rewards and values are finite: either the value of the last observation was not, "
            "or something wrote to the buffer"
        )
    elif "advantages" in locations:
        cause += f", so the advantages hold {locations['advantages'][1]}"
    fault = Fault("advantage", f"The advantages are not finite at timestep {timestep:,}. {cause}.", timestep, env_index)
    raise health.create_error(fault, "No weight was changed.")


def _locate_non_finite_value(array: np.ndarray, skipped: np.ndarray | None) -> tuple[int, str] | None:
    visible = array
    if skipped is not None and skipped.shape == array.shape[:2]:
        visible = array.copy()
        visible[skipped] = 0
    if (index := find_invalid_index(visible, math.inf)) is None:
        return None
    step, env_index, *element = index
    return env_index, f"{array[index]} at step {step} of env {env_index}" + (f", index {element}" if element else "")
