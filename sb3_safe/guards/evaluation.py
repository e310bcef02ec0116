"""Guards the evaluations of an ``EvalCallback``: an invalid episode is discarded, and another is run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_safe.compat.patching import Patches
from sb3_safe.core.callbacks import walk_callbacks
from sb3_safe.core.health import Fault, FaultWarning, Health, warn
from sb3_safe.core.outliers import EnvCounters
from sb3_safe.core.types import Info
from sb3_safe.core.wrappers import get_vec_layers
from sb3_safe.guards.env import EnvGuard
from sb3_safe.guards.env_recovery import FaultReporter, Truncation
from sb3_safe.guards.episodes import is_monitored

# An Atari episode has up to 27,000 steps.
LONG_EPISODE_STEP_COUNT = 30_000
# Consecutive endings that Monitor does not see. Each lost life in Atari is such a termination.
_MAX_UNMONITORED_TRUNCATIONS, _MAX_UNMONITORED_ENDINGS = 10, 200
# An evaluation may discard this many episodes, plus twice its n_eval_episodes.
_MAX_EXTRA_DISCARDS = 10


class _EvaluationReporter(FaultReporter):
    """Reports the faults of an evaluation env, whose failures end the evaluation and not the run."""

    def __init__(self, health: Health, get_timestep: Callable[[], int]) -> None:
        super().__init__(health)
        self._get_timestep = get_timestep
        self.has_reached_limit = False

    def report_dropped_step(self, fault: Fault, outcome: str, abort: bool, at_reset: bool = False) -> None:
        self.has_reached_limit |= abort
        self.report_kept_step(fault, outcome if at_reset else "That episode is not counted, and another is run.")

    def report_kept_step(self, fault: Fault, outcome: str, topic: str | None = None) -> None:
        timestep = self._get_timestep()
        description = "In an evaluation, " + fault.description.replace(f" {fault.timestep:,} (", f" {timestep:,} (", 1)
        # Fault.env is an index into the training envs.
        fault = dataclasses.replace(fault, description=description, timestep=timestep, env=None)
        self.health.report(fault, outcome, topic="evaluation")


class Evaluation:
    """Tracks one call of ``evaluate_policy``, and counts its episodes as that function does.

    :param callback: The callback that evaluates
    :param env_guard: Guards its ``eval_env``
    :param reporter: Reports that guard's faults
    :ivar is_stepping: Whether the env is in a step, from which it may ask the policy for an opponent's move
    :ivar has_failed: Whether the evaluation has been stopped
    """

    def __init__(self, callback: EvalCallback, env_guard: EnvGuard, reporter: _EvaluationReporter) -> None:
        self.callback, self._env_guard, self._reporter, self._health = callback, env_guard, reporter, reporter.health
        env_count = callback.eval_env.num_envs
        self.is_stepping = self.has_failed = reporter.has_reached_limit = False
        self._remaining_counts = (callback.n_eval_episodes + np.arange(env_count)) // env_count
        self._episode_lengths, self._unmonitored_counts = np.zeros((2, env_count), int)
        self._discard_count = 0
        self._discarded: dict[int, Truncation] = {}
        self._observations: Any = None

    @property
    def is_finished(self) -> bool:
        """Whether every env has completed its number of episodes."""
        return not self._remaining_counts.any()

    @cached_property
    def has_action_masks(self) -> bool:
        """Whether the env provides action masks."""
        return is_masking_supported(self.callback.eval_env)

    @cached_property
    def _is_monitored(self) -> bool:
        return is_monitored(self.callback.eval_env)

    def step(self, step: Callable[..., VecEnvStepReturn], *args: object, **kwargs: object) -> VecEnvStepReturn:
        """Step the evaluation env, or end the remaining episodes with a return of NaN if the evaluation has failed.

        :param step: The env's own method
        """
        env_count = len(self._remaining_counts)
        if self.has_failed:
            self._remaining_counts, self._discarded = np.maximum(self._remaining_counts - 1, 0), {}
            infos: list[Info] = [{"episode": {"r": math.nan, "l": 0, "t": 0.0}} for _ in range(env_count)]
            return self._observations, np.full(env_count, np.nan), np.ones(env_count, dtype=bool), infos
        self.is_stepping = True
        try:
            self._observations, rewards, dones, infos = step(*args, **kwargs)
        finally:
            self.is_stepping = False
        self._discarded = dict(self._env_guard.outermost.recovery.truncations)
        self._count_episodes(dones, infos)
        if self._discarded and not self._is_monitored:
            # Unless discard_episode runs, evaluate_policy counts the partial return, so make it NaN.
            rewards, dones = np.array(rewards, dtype=np.float64), np.array(dones)
            rewards[list(self._discarded)] = np.nan
        return self._observations, rewards, dones, infos

    def discard_episode(self, variables: dict[str, Any]) -> bool:
        """Keep ``evaluate_policy`` from counting an invalid episode, and return whether there was one.

        :param variables: The local variables that it passes to its ``callback``, for one env's step
        """
        index = variables.get("i")
        if index not in self._discarded or not {"dones", "current_rewards", "current_lengths"} <= variables.keys():
            return False
        del self._discarded[index]
        variables["dones"][index] = False
        variables["current_rewards"][index] = variables["current_lengths"][index] = 0
        return True

    def _count_episodes(self, dones: np.ndarray, infos: list[Info]) -> None:
        is_counted = self._remaining_counts > 0
        self._episode_lengths += is_counted
        for index in np.flatnonzero(np.logical_and(dones, is_counted)).tolist():
            self._episode_lengths[index] = 0
            if truncation := self._discarded.get(index):
                self._discard_count += truncation.ends_episode
            elif "episode" in infos[index] or not self._is_monitored:
                self._remaining_counts[index] -= 1
                self._unmonitored_counts[index] = 0
            else:
                self._count_unmonitored_ending(index, bool(infos[index].get("TimeLimit.truncated")))
        max_discard_count = _MAX_EXTRA_DISCARDS + 2 * self.callback.n_eval_episodes
        if self._reporter.has_reached_limit or self._discard_count >= max_discard_count:
            self._abort_evaluation()
            if self._health.mark_reported("failed evaluation"):
                warn(
                    f"An evaluation by {type(self.callback).__name__} was stopped, because most of its episodes or "
                    "steps had invalid values. Its score is NaN, so it saves no best model. Training continues.",
                    FaultWarning,
                )
        if self._episode_lengths.max() == LONG_EPISODE_STEP_COUNT and not _has_time_limit(self.callback.eval_env):
            self._health.warn_once(
                "endless episode",
                f"An evaluation episode of {type(self.callback).__name__} has not ended in "
                f"{LONG_EPISODE_STEP_COUNT:,} steps, and training waits for it. A deterministic policy can loop "
                "forever. Limit the evaluation env: Monitor(gymnasium.wrappers.TimeLimit(env, max_episode_steps)).",
            )

    def _count_unmonitored_ending(self, index: int, is_truncated: bool) -> None:
        self._unmonitored_counts[index] += 1
        limit = _MAX_UNMONITORED_TRUNCATIONS if is_truncated else _MAX_UNMONITORED_ENDINGS
        if is_truncated or self._unmonitored_counts[index] >= limit:
            self._health.warn_once(
                "unseen endings",
                f"{type(self.callback).__name__} counts only the episodes that Monitor sees end, and its env's "
                "Monitor lies beneath the wrapper that ends them, such as TimeLimit or LengthBudget. So they are "
                f"missing from the score, and an evaluation may never end: after {limit} consecutive ones it is "
                "stopped with a score of NaN. Put Monitor outermost: Monitor(TimeLimit(env, max_episode_steps)).",
            )
        if self._unmonitored_counts[index] >= limit:
            self._abort_evaluation()

    def _abort_evaluation(self) -> None:
        self.has_failed = True
        self._env_guard.abandon_episodes()


class EvaluationGuard:
    """Validates the env of each ``EvalCallback``, and detects a callback that evaluates on the training env.

    :param health: The model's fault records and settings
    :param get_timestep: Returns the model's ``num_timesteps``
    """

    def __init__(self, health: Health, get_timestep: Callable[[], int]) -> None:
        self._health, self._get_timestep = health, get_timestep
        self._evaluation: Evaluation | None = None
        self._root_callback: Any = None
        self._env_guards: list[EnvGuard] = []
        self.detach()

    def attach(self, root: BaseCallback, training_guard: EnvGuard, patches: Patches) -> None:
        """Guard each ``EvalCallback`` until ``patches`` are undone.

        :param root: The root callback
        :param training_guard: The guard of the training env
        :param patches: Receives the patches
        """
        self._root_callback = root
        self._detach_env_guards()
        guards = {id(training_guard.innermost.venv): (training_guard, self._create_reporter())}
        for callback in walk_callbacks(root):
            if not (isinstance(callback, EvalCallback) and isinstance(env := callback.eval_env, VecEnv)):
                continue
            if callback.eval_freq > 0 and _get_simulator_ids(env) & _get_simulator_ids(training_guard.env):
                self._warn_of_shared_env(type(callback).__name__)
            innermost = get_vec_layers(env)[0]
            if id(innermost) not in guards:
                reporter = self._create_reporter()
                env_guard = EnvGuard(env, reporter, self._get_timestep, detects_outliers=False)
                self._env_guards.append(env_guard)
                env_guard.attach(patches)
                guards[id(innermost)] = env_guard, reporter
            patches.wrap(callback, "_on_step", partial(self._run_callback, callback, *guards[id(innermost)]))
            patches.wrap(callback, "_log_success_callback", self._log_unless_discarded)

    def _create_reporter(self) -> _EvaluationReporter:
        return _EvaluationReporter(self._health, self._get_timestep)

    def _detach_env_guards(self) -> None:
        while self._env_guards:
            self._env_guards.pop().detach()

    def detach(self) -> None:
        """Release the callbacks, and clear the state of the last session."""
        self._root_callback = None
        self._detach_env_guards()
        # The timestep of the training env's last reset, its step count then, and its counters.
        self._last_training_reset = -1, 0, EnvCounters()
        self._has_evaluated_on_training_env = False

    def _run_callback(
        self, callback: EvalCallback, env_guard: EnvGuard, reporter: _EvaluationReporter, on_step: Callable[[], bool]
    ) -> bool:
        """Run a callback's ``_on_step``, in which each reset of the evaluation env starts an evaluation."""
        outer_evaluation, outer_listener, patches = self._evaluation, env_guard.outermost.on_reset, Patches()

        def start_evaluation() -> None:
            if self._evaluation is not None and self._evaluation.is_stepping:
                return
            self._evaluation = Evaluation(callback, env_guard, reporter)
            patches.undo()
            patches.wrap(callback.eval_env, "step", partial(self._step_evaluation, self._evaluation, patches))

        env_guard.outermost.on_reset = start_evaluation
        try:
            return on_step()
        finally:
            self._evaluation, env_guard.outermost.on_reset = outer_evaluation, outer_listener
            patches.undo()

    @staticmethod
    def _step_evaluation(evaluation: Evaluation, patches: Patches, *args: Any, **kwargs: Any) -> VecEnvStepReturn:
        step = evaluation.step(*args, **kwargs)
        if evaluation.is_finished and not evaluation.has_failed:
            # The callback may then save the env's VecNormalize.
            patches.undo()
        return step

    def _log_unless_discarded(
        self, log_success: Callable[..., None], locals_: dict[str, Any], globals_: object
    ) -> None:
        if self._evaluation is None or not self._evaluation.discard_episode(locals_):
            log_success(locals_, globals_)

    @property
    def is_evaluating(self) -> bool:
        """Whether a call of ``predict`` now comes from the ``evaluate_policy`` of an ``EvalCallback``."""
        return self._evaluation is not None and not (self._evaluation.is_stepping or self._evaluation.is_finished)

    def get_missing_action_masks(self) -> np.ndarray | None:
        """Return the action masks for an evaluation of a maskable policy by a plain ``EvalCallback``, or else None."""
        evaluation = self._evaluation
        if evaluation is None or not self.is_evaluating or isinstance(evaluation.callback, MaskableEvalCallback):
            return None
        if not self._root_callback.locals.get("use_masking", True):
            return None
        if evaluation.has_action_masks:
            return get_action_masks(evaluation.callback.eval_env)
        self._health.warn_once(
            "evaluation masks",
            "The policy is trained with action masks, but the evaluation env has no action_masks method, so it is "
            "evaluated without them. Wrap that env as the training env is: ActionMasker(env, mask_fn).",
        )
        return None

    def record_training_reset(self, counters: EnvCounters) -> None:
        """Record that the training env has been reset.

        :param counters: Its counters
        """
        self._last_training_reset = self._get_timestep(), counters.step_count, counters

    def record_prediction(self) -> None:
        """Record a call of ``predict``. After a reset and a step of the training env at this timestep, it evaluates."""
        reset_timestep, reset_step_count, counters = self._last_training_reset
        if counters.step_count > reset_step_count and reset_timestep == self._get_timestep():
            self._has_evaluated_on_training_env = True

    def warn_if_training_env_was_used(self) -> None:
        """Warn of an evaluation on the training env. It is harmless only if training has ended."""
        if self._has_evaluated_on_training_env:
            self._warn_of_shared_env("A callback")

    def _warn_of_shared_env(self, subject: str) -> None:
        self._health.warn_once(
            "shared env",
            f"{subject} evaluates on the training env. Each evaluation resets it in mid-episode, so training stores a "
            "transition that never happened. Make a separate env for evaluation, with a second call of gym.make or "
            "make_vec_env.",
        )


def _get_simulator_ids(env: VecEnv) -> set[int]:
    venv = env.unwrapped
    return {id(each.unwrapped) for each in venv.envs} if isinstance(venv, DummyVecEnv) else {id(venv)}


def _has_time_limit(env: VecEnv) -> bool:
    # A VecEnv may not implement env_is_wrapped.
    with suppress(NotImplementedError, AttributeError, TypeError):
        return all(env.env_is_wrapped(TimeLimit))
    return False
