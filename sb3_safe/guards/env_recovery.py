"""Repairs an invalid step of one layer of a VecEnv: drops the transition, resets the env, and reports the fault."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_safe.compat.patching import Patches
from sb3_safe.core.episodes import AUTORESET_KEY, DROPPED_INFO, IncompleteEpisodeInfo
from sb3_safe.core.health import MAX_EXCESS_FAILURES, FailureCounter, Fault, Health
from sb3_safe.core.trees import copy_row, iterate_leaves, map_leaves
from sb3_safe.core.types import Info
from sb3_safe.core.values import CLAMPED_REWARD, OUTLIER_FLOOR, InvalidValue, find_invalid
from sb3_safe.guards.outputs import EMPTY_MASK, OutputChecker, StepErrors, find_empty_masks, has_invalid_return
from sb3_safe.guards.reset import SingleResetUnsupportedError, reset_single_env
from sb3_safe.guards.reuse import remove_stale_ending

# With many envs each gets a share of this many excess failures, and at least the minimum.
_SHARED_EXCESS_FAILURES, _MIN_EXCESS_FAILURES = 1000, 16
# Restarting a worker takes seconds.
_MAX_EXCESS_WORKER_FAILURES = 10
_FAULTS_BEFORE_FULL_RESET = 3
_DROPPED_STEPS_BEFORE_ADVICE = 25
_PENALTY_ADVICE = (
    "The agent is not penalized for it: if its actions cause this, the env should terminate with a penalty."
)


class Truncation(NamedTuple):
    """Marks a step that is ``done``, but that does not complete a valid episode.

    :ivar is_dropped: Whether the step must not be trained on
    :ivar ends_episode: Whether the episode has really ended. An env that cannot be reset continues.
    :ivar is_fault: False for the step that a Gymnasium vector env spends on its automatic reset
    """

    is_dropped: bool
    ends_episode: bool
    is_fault: bool = True

    def merge(self, other: Truncation | None) -> Truncation:
        """Combine the truncations of two steps that reach the layer above as one."""
        return self if other is None else Truncation(*map(max, self, other))


@dataclass
class _PendingStep:
    """What is known about an env's next step that its outputs will not show.

    :ivar error: A fault that was found before the step, such as an invalid action
    :ivar cast_error: An invalid observation that a cast to integers has hidden
    :ivar placeholder_error: The invalid observation whose placeholder the step starts from
    :ivar inner_truncation: The truncation that the layer beneath has made
    :ivar needs_reset: Whether to drop the step and reset the env
    """

    error: InvalidValue | None = None
    cast_error: InvalidValue | None = None
    placeholder_error: InvalidValue | None = None
    inner_truncation: Truncation | None = None
    needs_reset: bool = False


class FaultReporter:
    """Reports the faults of a training env.

    :param health: The model's fault records and settings
    """

    def __init__(self, health: Health) -> None:
        self.health = health
        self._dropped_step_count = 0

    def report_dropped_step(self, fault: Fault, outcome: str, abort: bool, at_reset: bool = False) -> None:
        """Report a fault that has caused a dropped step or a repeated reset.

        :param fault: The fault
        :param outcome: What the recovery did, as a sentence
        :param abort: Whether the env has reached its limit of failures
        :param at_reset: Whether the value came from a reset, so that no action can have caused it
        """
        self.health.report(fault, outcome if at_reset else f"{outcome} {_PENALTY_ADVICE}", abort)
        self._dropped_step_count += not at_reset
        if self._dropped_step_count == _DROPPED_STEPS_BEFORE_ADVICE:
            self.health.warn_once(
                "penalty", f"Faults recur: {self._dropped_step_count} steps were dropped. {_PENALTY_ADVICE}"
            )

    def report_kept_step(self, fault: Fault, outcome: str, topic: str | None = None) -> None:
        """Report a fault in a step that is not dropped.

        :param fault: The fault
        :param outcome: What the recovery did, as a sentence
        :param topic: There is one warning per topic, which by default is the fault's kind
        """
        self.health.report(fault, outcome, topic=topic)


class EnvRecovery:
    """Repairs the outputs of one layer in place.

    :param checker: Checks that layer
    :param reporter: Reports its faults
    :param get_timestep: Returns the model's ``num_timesteps``
    :param innermost: The recovery of the innermost VecEnv, if this layer is a wrapper
    :ivar pending: The envs whose next step must be repaired even if its outputs are valid
    :ivar truncations: The truncations in the last step
    :ivar unread_truncations: Those that the layer above, or the rollout loop, has not yet read
    :ivar on_drop: Is called with the index of each env whose step is dropped, before the step returns
    :ivar last_observations: The last valid observations
    :ivar last_actions: The actions that followed them
    :ivar info_keywords: The keys that a ``VecMonitor`` above reads from the last ``info`` of an episode
    :ivar statistics_patches: Holds the patch that keeps the last step's reward outliers from ``VecNormalize``
    """

    def __init__(
        self,
        checker: OutputChecker,
        reporter: FaultReporter,
        get_timestep: Callable[[], int],
        innermost: EnvRecovery | None,
    ) -> None:
        self._checker, self._counters, self._venv = checker, checker.counters, checker.venv
        self._reporter, self._health = reporter, reporter.health
        self._get_timestep, self._innermost = get_timestep, innermost
        self.pending = defaultdict[int, _PendingStep](_PendingStep)
        self.truncations: dict[int, Truncation] = {}
        self.unread_truncations: dict[int, Truncation] = {}
        self.on_drop: Callable[[int], object] | None = None
        self.last_observations: VecEnvObs | None = None
        self.last_actions: object = None
        self.info_keywords: tuple[str, ...] = ()
        self.statistics_patches = Patches()
        self._can_reset = innermost is None
        limit = min(max(_SHARED_EXCESS_FAILURES // self._venv.num_envs, _MIN_EXCESS_FAILURES), MAX_EXCESS_FAILURES)
        self._failures = defaultdict[int, FailureCounter](partial(FailureCounter, limit))
        self._worker_failures = defaultdict[int, FailureCounter](partial(FailureCounter, _MAX_EXCESS_WORKER_FAILURES))
        self._episode_start_steps = [0] * self._venv.num_envs
        # For each env, the step of its last fault, and the number of consecutive steps up to it that had one.
        self._consecutive_faults: dict[int, tuple[int, int]] = {}
        # The envs that have lost steps of their current episode.
        self._incomplete_episodes: set[int] = set()

    def drop_next_step(self, index: int, error: InvalidValue) -> None:
        """Drop an env's next step, for a fault that was found before it.

        :param index: The env
        :param error: The fault
        """
        self.pending[index].error = self.pending[index].error or error

    def take_inner_truncations(self, inner: EnvRecovery) -> None:
        """Apply to the current step the truncations that the layer beneath has made during it.

        :param inner: The recovery of that layer
        """
        truncations, inner.unread_truncations = inner.unread_truncations, {}
        env_count = self._venv.num_envs
        for inner_index, truncation in truncations.items():
            # A wrapper that regroups the envs hides which of its own an inner env feeds.
            for index in [inner_index] if inner._venv.num_envs == env_count else range(env_count):
                self.pending[index].inner_truncation = truncation.merge(self.pending[index].inner_truncation)

    def clear_episodes(self) -> None:
        """Clear the state of the current episodes, before a reset of all envs."""
        self.last_observations = self.last_actions = None
        self.pending.clear()
        self._incomplete_episodes.clear()

    def repair_reset(self, observations: VecEnvObs) -> None:
        """Replace the invalid rows of the observations from a reset of all envs.

        :param observations: They are changed in place
        """
        cast_errors = {index: each.cast_error for index, each in self.pending.items() if each.cast_error}
        errors = self._checker.check_observations(observations) | cast_errors
        self.pending.clear()
        for index, error in errors.items():
            self._replace_observation(observations, index, self._recover_env(index, error, at_reset=True), error)
        self._episode_start_steps = [self._counters.step_count] * self._venv.num_envs

    def repair_step(self, step: VecEnvStepReturn, errors: dict[int, StepErrors], ended: list[int]) -> None:
        """Repair each env's part of a step that needs it.

        :param step: It is changed in place
        :param errors: The checker's validation errors, by env
        :param ended: The envs that are done
        """
        pending, self.pending, self.truncations = self.pending, defaultdict(_PendingStep), {}
        indices = {*errors, *pending, *self._incomplete_episodes.intersection(ended)}
        for index in sorted(indices):
            self._repair_env_step(step, index, pending[index], errors.get(index) or StepErrors())
        for index in ended:
            if index not in indices:
                self._episode_start_steps[index] = self._counters.step_count
        if outlier_indices := [index for index, each in errors.items() if each.reward_outlier]:
            self._exclude_from_statistics(outlier_indices)

    def _repair_env_step(self, step: VecEnvStepReturn, index: int, pending: _PendingStep, errors: StepErrors) -> None:
        observations, _, dones, infos = step
        is_done, inner = bool(dones[index]), pending.inner_truncation
        observation_error = pending.cast_error or errors.observation
        new_observation = None
        if not is_done:
            remove_stale_ending(infos[index], self._venv, index)
        if is_done and (not inner.is_fault if inner else infos[index].get(AUTORESET_KEY)):
            self._record_truncation(infos, index, Truncation(is_dropped=True, ends_episode=False, is_fault=False))
            self._episode_start_steps[index] = self._counters.step_count
        else:
            new_observation = self._repair_transition(step, index, pending, errors)
        if is_done and observation_error:
            new_observation = self._recover_env(index, observation_error, at_reset=True)
        self._replace_observation(observations, index, new_observation, observation_error)

    def _repair_transition(
        self, step: VecEnvStepReturn, index: int, pending: _PendingStep, errors: StepErrors
    ) -> object:
        """Keep or drop one env's transition, and return the observation from a reset, if that was needed."""
        observations, rewards, dones, infos = step
        info, is_done, inner = infos[index], bool(dones[index]), pending.inner_truncation
        is_dropped_beneath = inner is not None and inner.is_dropped
        is_lost = is_dropped_beneath or pending.placeholder_error is not None or (pending.needs_reset and not is_done)
        reported_error = self._resolve_reported_error(info, index, errors)
        hidden_error = pending.error or reported_error
        next_observation_error = pending.cast_error or errors.observation
        if is_done:
            terminal = None if is_dropped_beneath else info.get("terminal_observation")
            next_observation_error = (
                None if terminal is None else self._checker.check_single_observation(terminal, index)
            )
        error = hidden_error or next_observation_error or (None if is_dropped_beneath else errors.reward)
        # Dropping a termination would erase its penalty, and its last observation is never bootstrapped from.
        is_valid_termination = is_done and not (errors.reward or info.get("TimeLimit.truncated"))
        is_tolerated = is_valid_termination and (hidden_error is None or hidden_error.kind == "physics")
        is_dropped = is_lost or (error is not None and not is_tolerated)

        new_observation = None
        if error and is_dropped:
            new_observation = self._recover_env(index, error, has_ended=is_done)
            if error.kind == "observation" and (reward_error := errors.reward or errors.reward_outlier):
                self._reporter.report_kept_step(self._create_fault(index, reward_error), "The transition was dropped.")
        elif error:
            self._reporter.report_kept_step(
                self._create_fault(index, error), "The step ended its episode, so it was kept."
            )
        elif pending.placeholder_error and self._failures[index].record_failure(self._counters.step_count):
            self._reporter.report_dropped_step(self._create_fault(index, pending.placeholder_error), "", abort=True)
        elif is_dropped and not is_done:
            new_observation = self._reset_env(index)

        if is_dropped or next_observation_error:
            info = infos[index] = {
                **info,
                "terminal_observation": self._get_last_valid_observation(observations, index),
            }
        if is_dropped:
            rewards[index], dones[index] = 0, True
            info.update(DROPPED_INFO)
        else:
            self._report_kept_reward(info, index, float(np.ravel(rewards[index])[0]), errors, is_valid_termination)

        ends_episode = new_observation is not None or (is_done and (inner is None or inner.ends_episode))
        has_no_return = inner or index in self._incomplete_episodes or has_invalid_return(info.get("episode"))
        if is_dropped or (is_done and has_no_return):
            self._record_truncation(infos, index, Truncation(is_dropped, ends_episode))
            (self._incomplete_episodes.discard if ends_episode else self._incomplete_episodes.add)(index)
        if ends_episode:
            self._episode_start_steps[index] = self._counters.step_count
        return new_observation

    def _resolve_reported_error(self, info: Info, index: int, errors: StepErrors) -> InvalidValue | None:
        """Return the fault in an env's ``info``, unless it leaves the step valid."""
        error = None if self._innermost else self._checker.get_reported_error(info)
        if error and error.kind == "reward" and error.spike:
            errors.reward_outlier = error
            return None
        if error and error.kind == "worker" and info.get("stop_reason") != "fault":
            self._reporter.report_kept_step(
                self._create_fault(index, error),
                "The step had ended its episode and was kept. The env was restarted with a new seed.",
            )
            return None
        return error

    def _report_kept_reward(self, info: Info, index: int, reward: float, errors: StepErrors, is_terminal: bool) -> None:
        if errors.clamped_reward:
            self._reporter.report_kept_step(
                self._create_fault(index, errors.clamped_reward),
                f"The step ended its episode, so it was kept with a reward of {reward:.0e}.",
                topic="clamped reward",
            )
            if has_invalid_return(info.get("episode")) and not np.isnan(info["episode"]["r"]):
                info["episode"] = {**info["episode"], "r": math.copysign(CLAMPED_REWARD, reward)}
        elif errors.reward_outlier:
            fault = self._create_fault(index, errors.reward_outlier)
            outcome = "The reward is trained on, and stays out of running statistics unless such rewards recur."
            # A large terminal reward is the recommended penalty, so on_fault="raise" does not stop for it.
            report = self._health.warn_fault if is_terminal else self._reporter.report_kept_step
            report(fault, outcome, topic="reward outlier")

    def _exclude_from_statistics(self, indices: list[int]) -> None:
        """Make the ``VecNormalize`` above update ``ret_rms`` as if these envs had a reward of 0 in this step."""
        normalizer, patches = self._checker.normalizer, self.statistics_patches

        def update_reward(update: Callable[[np.ndarray], None], rewards: np.ndarray) -> None:
            patches.undo()
            rewards = rewards.copy()
            rewards[indices] = 0
            update(rewards)

        patches.undo()
        if normalizer is not None and normalizer.training and normalizer.num_envs == self._venv.num_envs:
            patches.wrap(normalizer, "_update_reward", update_reward)

    def _record_truncation(self, infos: list[Info], index: int, truncation: Truncation) -> None:
        infos[index] = IncompleteEpisodeInfo({**dict.fromkeys(self.info_keywords), **infos[index]})
        infos[index].pop("episode", None)
        self.truncations[index] = truncation
        self.unread_truncations[index] = truncation.merge(self.unread_truncations.get(index))
        if truncation.is_dropped and self.on_drop:
            self.on_drop(index)

    def _recover_env(self, index: int, error: InvalidValue, has_ended: bool = False, at_reset: bool = False) -> object:
        """Report a fault, reset its env if that is needed and possible, and return the observation from the reset."""
        fault, step_count = self._create_fault(index, error, at_reset), self._counters.step_count
        abort = self._failures[index].record_failure(step_count)
        abort |= error.kind == "worker" and self._worker_failures[index].record_failure(step_count)
        observation = None if has_ended or abort or self._health.strict else self._reset_env(index)
        if error.kind == "worker":
            outcome = "The transition was dropped, and the env was restarted with a new seed."
        elif has_ended:
            outcome = "The transition was dropped."
        elif observation is None:
            reason = "" if self._innermost else f", since {type(self._venv).__name__} cannot reset one env alone"
            outcome = f"The steps of env {index} are dropped until its values are valid again{reason}."
        elif at_reset:
            outcome = f"Env {index} was reset again."
        else:
            outcome = f"The transition was dropped and env {index} was reset."
        self._reporter.report_dropped_step(fault, outcome, abort, at_reset)
        last_step, fault_count = self._consecutive_faults.get(index, (0, 0))
        fault_count = fault_count + 1 if last_step == step_count - 1 else 1
        self._consecutive_faults[index] = step_count, fault_count
        if observation is None and not has_ended:
            self._request_reset(index, fault_count)
        return observation

    def _request_reset(self, index: int, fault_count: int) -> None:
        """For a persistent fault, have the innermost VecEnv reset within its next step, which wrappers can follow."""
        innermost = self._innermost or self
        if innermost._can_reset and innermost._venv.num_envs == self._venv.num_envs:
            if fault_count > 1:
                innermost.pending[index].needs_reset = True
        elif fault_count >= _FAULTS_BEFORE_FULL_RESET and hasattr(type(innermost._venv), "request_full_reset"):
            innermost._venv.request_full_reset()  # type: ignore[attr-defined]

    def _reset_env(self, index: int) -> object:
        """Return the first observation of a new episode, or None if one env cannot be reset alone."""
        try:
            observation = reset_single_env(self._venv, index) if self._can_reset else None
        except SingleResetUnsupportedError as error:
            self._can_reset, observation = False, None
            if error.may_have_reset_others:
                for other_index in range(self._venv.num_envs):
                    self.pending[other_index].needs_reset = True
        self._counters.episode_counts[index] += observation is not None
        return observation

    def _replace_observation(
        self, observations: VecEnvObs, index: int, new_observation: object, error: InvalidValue | None
    ) -> None:
        """Put a valid observation into the batch: the one from a reset, or a placeholder if there is an ``error``."""
        while new_observation is not None and (error := self._checker.check_single_observation(new_observation, index)):
            new_observation = self._recover_env(index, error, at_reset=True)
        if error:
            new_observation = self._get_last_valid_observation(observations, index)
            self.pending[index].placeholder_error = error
        if new_observation is not None:
            leaves = dict(iterate_leaves(new_observation, ""))
            for label, batch in iterate_leaves(observations, ""):
                batch[index] = leaves[label]

    def _get_last_valid_observation(self, observations: VecEnvObs, index: int) -> object:
        """Return an env's last valid observation. Before it has given one, return that of another env, or zeros."""
        if self.last_observations is not None:
            return copy_row(self.last_observations, index)
        rows = (copy_row(observations, other_index) for other_index in range(self._venv.num_envs))
        valid_rows = (row for row in rows if not find_invalid("observation", row, limit=OUTLIER_FLOOR))
        return next(valid_rows, map_leaves(np.zeros_like, copy_row(observations, index)))

    def repair_empty_mask(self, index: int, mask: Any, get_mask: Callable[[], Any]) -> Any:
        """Return a usable action mask for an env that has no legal action, and therefore may not be stepped as it is.

        The env is reset now. It then takes one legal step, which is dropped, and is reset once more in a way that
        the wrappers above can follow.

        :param index: The env
        :param mask: Its empty mask
        :param get_mask: Returns the env's current mask
        """
        self.drop_next_step(index, EMPTY_MASK)
        while True:
            attempt = self._counters.step_count + 1
            if self._health.strict or (self._can_reset and self._failures[index].record_failure(attempt)):
                self._reporter.report_dropped_step(self._create_fault(index, EMPTY_MASK), "", abort=True)
                return np.ones_like(mask)
            if self._reset_env(index) is None:
                # The env must be stepped with some action, as it would in SB3.
                return np.ones_like(mask)
            if not find_empty_masks(mask := get_mask(), self._venv.action_space):
                return mask

    def _create_fault(self, index: int, error: InvalidValue, at_reset: bool = False) -> Fault:
        timestep = self._get_timestep() + (self._venv.num_envs if self.last_actions is not None else 0)
        source = f"env {index}" + (f", as {type(self._venv).__name__} passes it on," if self._innermost else "")
        episode_step = self._counters.step_count - self._episode_start_steps[index]
        moment = "on reset" if at_reset else f"step {episode_step} of its episode"
        state, _, details = error.state.partition("\n")
        description = f"{error.label} from {source} {state} at timestep {timestep:,} ({moment}).\n{details}"
        observation, action = copy_row(self.last_observations, index), copy_row(self.last_actions, index)
        return Fault(error.kind, description.rstrip(), timestep, index, observation, action, error.spike)
