"""Guards on the inputs of one Gymnasium normalizer. They run in the process that holds the env.

The validator of the VecEnv sees a value only after the normalizer has added it to its statistics. So these guards keep
invalid values and outliers out of the statistics, and leave recovery and reporting to the validator.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Collection
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_safe.compat.patching import Patches
from sb3_safe.core.outliers import EnvCounters, OutlierHistory, find_flagged_rows, find_outliers
from sb3_safe.core.physics import FAULT_REPORT
from sb3_safe.core.values import (
    OUTLIER_FLOOR,
    OVERFLOW_LIMIT,
    WARMUP_STEP_COUNT,
    InvalidValue,
    compute_magnitude,
    describe_invalid_value,
    find_first_index,
)
from sb3_safe.normalization.gymnasium_wrappers import get_discounted_returns, get_kind, get_running_statistics

Step = tuple[Any, Any, Any, Any, dict[str, Any]]

# During warm-up the statistics have no scale, so an outlier enters them. It is removed after this many steps, unless
# it has recurred.
_ROLLBACK_STEP_COUNT = 100


class _InputGuard:
    """Decides which inputs a normalizer may add to its statistics. Its history persists across ``learn`` calls."""

    def __init__(self, normalizer: Any) -> None:
        self.rejects_outliers = True
        self._normalizer = weakref.proxy(normalizer)
        self._is_vector = isinstance(normalizer, gym.vector.VectorWrapper)
        self._kind, self._class_name = get_kind(normalizer), type(normalizer).__name__
        self._counters = EnvCounters()
        self._history = OutlierHistory(self._counters)
        self._errors: dict[int, InvalidValue] = {}
        # The statistics before an outlier entered them during warm-up, and that outlier.
        self._rollback: tuple[Any, InvalidValue] | None = None
        self._steps_until_rollback = 0

    def attach(self, normalizer: Any, patches: Patches) -> None:
        patches.wrap(normalizer, "step", self._step)

    def _step(self, step: Callable[..., Step], *args: object, **kwargs: object) -> Step:
        # An error from a reset does not belong to this step.
        self._errors.clear()
        return self._finish_step(self._call_step(step, *args, **kwargs))

    def _call_step(self, step: Callable[..., Step], *args: object, **kwargs: object) -> Step:
        return step(*args, **kwargs)

    def _reject_rows(self, batch: np.ndarray, space: spaces.Space[Any] | None) -> np.ndarray:
        """Return which rows of ``batch`` must stay out of the statistics, and record an error for each."""
        self._counters.step_count += 1
        rejected = ~(np.abs(batch, dtype=np.float64) < OVERFLOW_LIMIT)
        statistics = self._rollback[0] if self._rollback else get_running_statistics(self._normalizer)
        scale = np.abs(statistics.mean, dtype=np.float64) + np.sqrt(statistics.var, dtype=np.float64)
        outliers = ~rejected & find_outliers(batch, scale, space)
        if self.rejects_outliers and outliers.any():
            if self._history.record_outliers(np.flatnonzero(find_flagged_rows(outliers)).tolist()):
                self._rollback = None
            elif statistics.count >= WARMUP_STEP_COUNT * len(batch):
                rejected |= outliers
            elif self._rollback is None:
                row = find_first_index(outliers)[0]
                self._rollback = copy.deepcopy(statistics), self._describe(batch[row], outliers[row])
                self._steps_until_rollback = _ROLLBACK_STEP_COUNT
        rows = find_flagged_rows(rejected)
        self._errors |= {row: self._describe(batch[row], rejected[row]) for row in np.flatnonzero(rows).tolist()}
        return rows

    def _describe(self, value: np.ndarray, flags: np.ndarray) -> InvalidValue:
        error = describe_invalid_value(self._kind, self._kind, value, find_first_index(flags))
        return error._replace(state=f"{error.state} beneath {self._class_name}")

    def _roll_back_statistics(self) -> None:
        assert self._rollback is not None
        (statistics, error), self._rollback = self._rollback, None
        vars(get_running_statistics(self._normalizer)).update(vars(statistics))
        if self._kind == "reward":
            get_discounted_returns(self._normalizer).fill(0)
        state = f"{error.state} in the first steps, so the statistics were reset"
        self._errors.setdefault(0, error._replace(state=state))

    def _finish_step(self, step: Step) -> Step:
        """Count episodes, and report the step's errors in its ``info``, since a wrapper above may clip the values."""
        observation, reward, terminated, truncated, info = step
        if self._is_vector:
            self._counters.episode_counts.update(np.flatnonzero(terminated | truncated).tolist())
        elif terminated or truncated:
            self._counters.episode_counts[0] += 1
        if self._rollback:
            self._steps_until_rollback -= 1
            if self._steps_until_rollback <= 0 and not np.ravel(terminated)[0]:
                self._roll_back_statistics()
        if not self._errors:
            return step
        errors, self._errors = self._errors, {}
        # A report drops the step, which would erase a terminal reward. That of a reward outlier drops nothing.
        errors = {
            row: error
            for row, error in errors.items()
            if not np.ravel(terminated)[row] or (error.spike and error.kind == "reward")
        }
        return observation, reward, terminated, truncated, self._add_reports(info, errors, np.size(terminated))

    def _add_reports(self, info: dict[str, Any], errors: dict[int, InvalidValue], env_count: int) -> dict[str, Any]:
        """Return a copy of ``info`` with the errors. A report from beneath has precedence."""
        if not errors:
            return info
        if not self._is_vector:
            return {FAULT_REPORT: errors[0], **info}
        reports = np.array(info.get(FAULT_REPORT, [None] * env_count), dtype=object)
        for row, error in errors.items():
            reports[row] = reports[row] or error
        return {**info, FAULT_REPORT: reports, f"_{FAULT_REPORT}": reports.astype(bool)}


class _ObservationGuard(_InputGuard):
    """A rejected observation is passed on raw, so that the validator sees the env's own value."""

    def attach(self, normalizer: Any, patches: Patches) -> None:
        super().attach(normalizer, patches)
        patches.wrap(normalizer, "observations" if self._is_vector else "observation", self._normalize)

    def _normalize(self, normalize: Callable[[Any], Any], observation: Any) -> Any:
        array = np.asarray(observation)
        if compute_magnitude(array) < OUTLIER_FLOOR:
            return normalize(observation)
        env = self._normalizer.env
        if self._is_vector:
            rejected = self._reject_rows(array, env.single_observation_space)
        else:
            rejected = self._reject_rows(array[None], env.observation_space)
        if not rejected.any():
            return normalize(observation)
        with np.errstate(over="ignore"):
            result = array.astype(np.float32)
        if not rejected.all():
            result[~rejected] = normalize(array[~rejected])
        return result


class _RewardGuard(_InputGuard):
    """The normalizer gets 0 for a rejected reward. An invalid one is passed on raw, and an outlier is scaled."""

    def __init__(self, normalizer: Any) -> None:
        super().__init__(normalizer)
        self._withheld: tuple[np.ndarray, np.ndarray] | None = None
        self._inner_patches = Patches()

    def _step_inner_env(self, step: Callable[..., Step], *args: object, **kwargs: object) -> Step:
        result = step(*args, **kwargs)
        if isinstance(result[1], float) and abs(result[1]) < OUTLIER_FLOOR:
            return result
        rewards = np.asarray(result[1], np.float64).ravel()
        if compute_magnitude(rewards) < OUTLIER_FLOOR or not (rejected := self._reject_rows(rewards, None)).any():
            return result
        self._withheld = rewards, rejected
        return result[0], np.where(rejected, 0.0, rewards) if self._is_vector else 0.0, *result[2:]

    def _call_step(self, step: Callable[..., Step], *args: object, **kwargs: object) -> Step:
        self._withheld = None
        # The patch lasts for one call, so that any other patch on that method, such as the one with which
        # GymnasiumVecEnv sums episode returns, is beneath it and sees the env's own reward.
        if not self._inner_patches.reapply():
            self._inner_patches.wrap(self._normalizer.env, "step", self._step_inner_env)
        try:
            result = step(*args, **kwargs)
        finally:
            self._inner_patches.suspend()
        if self._withheld is None:
            return result
        rewards = self._restore_rewards(np.ravel(result[1]), *self._withheld)
        return result[0], rewards if self._is_vector else rewards[0], *result[2:]

    def _restore_rewards(self, normalized: np.ndarray, raw: np.ndarray, rejected: np.ndarray) -> np.ndarray:
        statistics, is_finite = get_running_statistics(self._normalizer), np.abs(raw) < OVERFLOW_LIMIT
        outliers = np.where(is_finite, raw, 0.0)
        # An outlier gets the value that it would have after entering the statistics, which is at most sqrt(count).
        scaled = outliers / np.sqrt(statistics.var + outliers**2 / statistics.count + self._normalizer.epsilon)
        return np.where(rejected, np.where(is_finite, scaled, raw), normalized)


_GUARDS: weakref.WeakKeyDictionary[Any, _InputGuard] = weakref.WeakKeyDictionary()


def guard_normalizer(normalizer: Any, ignored_faults: Collection[str], patches: Patches) -> None:
    """Keep invalid values and outliers out of a normalizer's statistics until ``patches`` are undone.

    :param normalizer: A ``NormalizeObservation`` or ``NormalizeReward``, of a single env or a vector env
    :param ignored_faults: The model's ``ignore_faults``
    :param patches: Receives the patches
    """
    kind = get_kind(normalizer)
    if kind in ignored_faults:
        return
    if normalizer not in _GUARDS:
        _GUARDS[normalizer] = _ObservationGuard(normalizer) if kind == "observation" else _RewardGuard(normalizer)
    _GUARDS[normalizer].rejects_outliers = "spike" not in ignored_faults
    _GUARDS[normalizer].attach(normalizer, patches)
