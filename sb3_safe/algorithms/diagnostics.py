"""Feeds a model's training data to the rules in ``sb3_safe.diagnostics``, and issues their warnings."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_safe.compat.library_code import SB3_PACKAGES
from sb3_safe.compat.patching import Patches
from sb3_safe.core.callbacks import walk_callbacks
from sb3_safe.core.health import Fault, FaultWarning, Health, warn
from sb3_safe.core.types import Info
from sb3_safe.core.wrappers import get_vec_layers
from sb3_safe.diagnostics.collapse import find_curve_failures, find_zero_rewards
from sb3_safe.diagnostics.curves import LearningCurve, append_sample
from sb3_safe.diagnostics.divergence import DivergenceDetector, TaskScale
from sb3_safe.diagnostics.saved_models import BEST_MODEL_NAME, SavedModel, describe_fallback, read_saved_models
from sb3_safe.diagnostics.setup_checks import table
from sb3_safe.diagnostics.setup_checks.context import LearnCall, ModelRecord
from sb3_safe.diagnostics.setup_checks.envs import ENV_SOURCE, POLICY_SOURCE, RAW_SOURCE, TERMINAL_SOURCE
from sb3_safe.diagnostics.setup_checks.network import find_erased_layers
from sb3_safe.diagnostics.setup_checks.records import (
    MAGNITUDE_LIMIT,
    MAX_SAMPLED_ENV_COUNT,
    InitialSamples,
    ScheduleHistory,
)
from sb3_safe.diagnostics.setup_checks.training import read_copied_settings
from sb3_safe.guards import preflight

T = TypeVar("T")
# Gets the result of a method.
Observer = Callable[[Any], None]
# The initial steps are checked at this step count, and whenever it has doubled.
_FIRST_CHECK_STEP_COUNT = 16
# The least number of timesteps between two checks of the learning curve within a call of learn.
_MIN_CURVE_INTERVAL = 10_000


class Diagnostics:
    """The hooks through which one model reaches the diagnostics. They change nothing that training uses.

    :param model: A weak proxy of the model
    :param health: It stores the trends and the learning curve, and which warnings have been issued
    :ivar is_sampling: Whether the initial steps are still being sampled
    """

    def __init__(self, model: Any, health: Health) -> None:
        self._model, self._health, self._record = model, health, ModelRecord()
        self._call: LearnCall | None = None
        self._env_reference: Callable[[], VecEnv | None] = lambda: None
        self._settings: dict[str, object] = {}
        self._env_patches, self._callback_patches = Patches(), Patches()
        self.is_sampling = self._is_pretrained = self._has_updated = False
        self._last_fault: Fault | None = None
        self._reward_scale: float | None = None
        self._first_start_time: float = math.inf
        self._next_update_timestep = self._next_curve_timestep = self._checked_timestep = 0.0

    def after_setup_model(self) -> None:
        """Record the state of a model that has just been built."""
        model, record = self._model, self._record
        record.assigned_settings = read_copied_settings(vars(model))
        record.erased_layers = find_erased_layers(model.policy)
        learning_rate = model.learning_rate
        if callable(learning_rate):
            # SB3 has passed the schedule's first value to the optimizers.
            optimizers = filter(None, (vars(module).get("optimizer") for module in model.policy.modules()))
            learning_rate = next(
                (group["lr"] for each in optimizers for group in getattr(each, "param_groups", ())), None
            )
        record.schedules = ScheduleHistory(getattr(model, "lr_schedule", None), learning_rate)

    def before_learn(self, end_timestep: int, callback: BaseCallback, reset_num_timesteps: bool) -> None:
        """Start a call of ``learn``, and check its set-up.

        :param end_timestep: The value of ``num_timesteps`` at which the call ends
        :param callback: The root of the callbacks
        :param reset_num_timesteps: The argument of ``learn``
        :raises ValueError: If ``gamma`` is outside [0, 1]
        """
        self.close()
        model, record, curve = self._model, self._record, self._health.learning_curve
        preflight.check_gamma(model.gamma)
        if self._env_reference() is not model.env:
            # Returns in another env are not comparable. Before the first call, the curve is a checkpoint's.
            if record.samples is not None:
                curve.clear()
            self._env_reference, record.samples = weakref.ref(model.env), InitialSamples(model.env.num_envs)
        if curve and curve[-1][0] > model.num_timesteps:
            curve.clear()
        if not curve:
            self._is_pretrained, self._checked_timestep = model._n_updates > 0, 0
        record.fault_steps.clear_episodes()
        self._call = call = LearnCall(
            vars(model), record, callback, model.num_timesteps, end_timestep, reset_num_timesteps
        )
        self._settings = preflight.get_constructor_settings(model.__class__, vars(model))
        self._first_start_time = min(self._first_start_time, model.start_time)
        self._has_updated, self._next_update_timestep = False, 0
        self._next_curve_timestep = max(
            (call.start_timestep + end_timestep) / 2, call.start_timestep + _MIN_CURVE_INTERVAL
        )
        self._run_checks(table.BEFORE_LEARN, call)
        record.erased_layers = {}
        self.is_sampling = call.samples.step_count < call.samples.max_step_count
        for patches, owner, method_name, observer in self._iterate_observers(call):
            patches.wrap(owner, method_name, partial(_call_and_observe, observer))

    def _iterate_observers(self, call: LearnCall) -> Iterator[tuple[Patches, object, str, Observer]]:
        """Yield the methods whose values SB3 does not keep: observations before a cast, and callbacks' results."""
        for callback in walk_callbacks(call.callback):
            is_user_class = type(callback).__module__.partition(".")[0] not in (*SB3_PACKAGES, "sb3_safe")
            has_function = isinstance(callback, ConvertCallback) and callback.callback is not None
            if isinstance(callback, BaseCallback) and (is_user_class or has_function):
                yield self._callback_patches, callback, "_on_step", partial(_observe_callback, call, callback)
        if not self.is_sampling:
            return
        innermost = get_vec_layers(call.env)[0]
        add_raw = partial(call.samples.add_observations, ENV_SOURCE, innermost.observation_space)
        if isinstance(innermost, DummyVecEnv):
            yield self._env_patches, innermost.envs[0], "step", partial(_observe_env_step, add_raw)
        else:
            yield self._env_patches, innermost, "step_wait", partial(_observe_vec_env_step, add_raw)

    def on_step(self, infos: list[Info], dones: np.ndarray | None) -> None:
        """Observe one step of the training env, before the model stores it."""
        call = self._call
        if call is None or dones is None:
            return
        call.last_infos = infos
        if self.is_sampling:
            self._sample_step(call, dones)
        if self._health.recent:
            self._count_fault_steps(call, dones)

    def _sample_step(self, call: LearnCall, dones: np.ndarray) -> None:
        model, samples = self._model, call.samples
        samples.add_observations(POLICY_SOURCE, model.observation_space, model._last_obs)
        if np.count_nonzero(dones):
            add_terminal = partial(samples.add_observations, TERMINAL_SOURCE, model.observation_space)
            # The terminal observations alone may all be equal, and then have no range to compare a cast with.
            add_terminal(model._last_obs)
            _add_terminal_observations(add_terminal, dones, call.last_infos)
        if (normalizer := model._vec_normalize_env) is not None:
            samples.add_observations(RAW_SOURCE, normalizer.venv.observation_space, vars(normalizer).get("old_obs"))
        # The buffer's last row holds the previous step.
        buffer = getattr(model.replay_buffer if call.is_off_policy else model.rollout_buffer, "__dict__", {})
        if samples.step_count and buffer.get("pos"):
            for name, rows in (("actions", samples.actions), ("rewards", samples.rewards)):
                if isinstance(buffer.get(name), np.ndarray):
                    rows.append(buffer[name][buffer["pos"] - 1, :MAX_SAMPLED_ENV_COUNT].copy())
        samples.step_count += 1
        samples.continued_step_count += not dones[0]
        is_due = samples.step_count >= _FIRST_CHECK_STEP_COUNT and samples.step_count.bit_count() == 1
        if is_due or samples.step_count == samples.max_step_count:
            self._run_checks(table.DURING_INITIAL_STEPS, call)
        if samples.step_count == samples.max_step_count:
            self.is_sampling = False
            self._env_patches.undo()

    def _count_fault_steps(self, call: LearnCall, dones: np.ndarray) -> None:
        recent = self._health.recent
        if recent[-1] is self._last_fault:
            call.record.fault_steps.add_step((), dones)
            return
        new_faults = list(takewhile(lambda fault: fault is not self._last_fault, reversed(recent)))
        self._last_fault = recent[-1]
        env_faults = [(fault.kind, fault.env) for fault in reversed(new_faults) if fault.env is not None]
        call.record.fault_steps.add_step(env_faults, dones)
        self._run_checks(table.AFTER_FAULT, call)

    def after_train(self, reward_scale: float | None) -> None:
        """Observe the values that an update has logged.

        :param reward_scale: An upper bound on the absolute rewards so far, or None if it is unknown
        """
        model, call = self._model, self._call
        if call is None:
            return
        logs, timestep = model.logger.name_to_value, model.num_timesteps
        call.record.schedules.add_update(logs)
        if timestep < self._next_update_timestep:
            return
        self._next_update_timestep = timestep + _get_update_interval(timestep)
        self._reward_scale = None if "reward" in self._health.ignored else reward_scale
        if call.is_off_policy and model.use_sde:
            model.logger.record("train/std", model.actor.get_std().mean().item())
        if not self._has_updated:
            self._has_updated = True
            self._run_checks(table.AFTER_FIRST_UPDATE, call)
        self._run_checks(table.AFTER_SAMPLED_UPDATE, call)
        # A setting and its copy may both have been changed since, which is valid.
        call.record.assigned_settings = read_copied_settings(call.attributes)
        if isinstance(model.policy, MaskableActorCriticPolicy) and not call.record.has_masked_actions:
            call.record.has_masked_actions = not np.all(getattr(model.rollout_buffer, "action_masks", False))
        self._record_curve_sample(logs)
        if "divergence" not in self._health.ignored:
            self._check_divergence(call, logs)
        # Until learn ends, a dip may still recover. So only a failure that has lasted for half of the call is reported.
        if timestep >= self._next_curve_timestep:
            call_length = call.end_timestep - call.start_timestep
            self._next_curve_timestep = timestep + max(call_length / 10, _MIN_CURVE_INTERVAL)
            self._check_curve(call, min_duration=call_length / 2)

    def _record_curve_sample(self, logs: Mapping[str, Any]) -> None:
        episodes = self._model.ep_info_buffer or ()
        means = [_compute_mean([episode.get(key) for episode in episodes]) for key in ("r", "l")]
        entropy_loss, std = (_compute_mean([logs.get(key)]) for key in ("train/entropy_loss", "train/std"))
        append_sample(self._health.learning_curve, (self._model.num_timesteps, *means, -entropy_loss, std))

    def _check_divergence(self, call: LearnCall, logs: Mapping[str, Any]) -> None:
        model, space, action_bound = self._model, self._model.action_space, 1.0
        if isinstance(space, spaces.Box) and not model.policy.squash_output:
            action_bound = max(-float(space.low.min()), float(space.high.max()))
        # Large inputs give large values in a new network. check_observation_scale reports that cause.
        all_statistics = call.samples.iterate_statistics(POLICY_SOURCE)
        has_large_inputs = any(statistics.large_counts[MAGNITUDE_LIMIT] for _, statistics in all_statistics)
        is_known = self._reward_scale is not None and not has_large_inputs
        scale = TaskScale(self._reward_scale or 0.0, model.gamma, action_bound, is_known)
        detector = DivergenceDetector(self._health.trends, self._settings)
        messages = detector.add_update(logs, model.num_timesteps, scale)
        self._health.divergence_summary = detector.describe_current()
        for message in messages:
            message_with_peak = f"{message} {self._build_curve().describe_peak()}".rstrip()
            warn(self._append_fallback(call, message_with_peak, detector.find_onset()), FaultWarning)

    def _check_curve(self, call: LearnCall, min_duration: float) -> None:
        samples, timestep = self._health.learning_curve, self._model.num_timesteps
        findings = find_curve_failures(self._build_curve(), self._settings, self._is_pretrained)
        if samples:
            findings = find_zero_rewards(self._reward_scale, int(timestep - samples[0][0]), self._settings) + findings
        for finding in findings:
            if timestep - finding.timestep >= min_duration and not self._health.has_reported(finding.kind):
                self._health.warn_once(finding.kind, self._append_fallback(call, finding.message, finding.timestep))

    def _build_curve(self) -> LearningCurve:
        return LearningCurve.from_samples(self._health.learning_curve, self._model._stats_window_size)

    def _append_fallback(self, call: LearnCall, message: str, failure_timestep: int) -> str:
        fallback = describe_fallback(self._find_saved_models(call), self._build_curve(), failure_timestep)
        return f"{message} {fallback}".rstrip()

    def _find_saved_models(self, call: LearnCall) -> Iterator[SavedModel]:
        for callback in walk_callbacks(call.callback):
            paths: Iterable[Path] = ()
            if isinstance(callback, EvalCallback) and callback.best_model_save_path is not None:
                paths = Path(callback.best_model_save_path).glob(BEST_MODEL_NAME)
            elif isinstance(callback, CheckpointCallback):
                paths = Path(callback.save_path).glob("*_steps.zip")
            elif hasattr(callback, "join_run") and hasattr(callback, "folder"):
                # The directory of AutoResumeCallback holds only this run, including that of earlier processes.
                yield from read_saved_models(Path(callback.folder).glob("checkpoint-*/model.zip"))
            # The other directories may hold files of earlier runs.
            yield from (model for model in read_saved_models(paths) if model.start_time >= self._first_start_time)

    def after_learn(self) -> None:
        """Check a call of ``learn`` that has returned normally."""
        model, call = self._model, self._call
        if call is None:
            return
        call.record.schedules.end_call(model.lr_schedule, model._current_progress_remaining <= 0)
        if self.is_sampling and call.samples.step_count >= _FIRST_CHECK_STEP_COUNT:
            self._run_checks(table.DURING_INITIAL_STEPS, call)
        self._run_checks(table.AFTER_LEARN, call)
        if self._has_updated:
            self._run_checks(table.AFTER_SAMPLED_UPDATE, call)
        # In a loop of short calls, the curve is checked once it has grown by a twentieth.
        if self._has_updated and not 0 <= model.num_timesteps - self._checked_timestep < self._checked_timestep / 20:
            self._checked_timestep = model.num_timesteps
            self._check_curve(call, min_duration=0)

    def explain_error(self, error: Exception) -> None:
        """Replace an obscure error that has ended ``learn``, if a set-up mistake explains it.

        :raises ValueError: From ``error``, with the cause and the remedy
        """
        for explain in table.ON_ERROR:
            if message := explain(self._call, error):
                raise ValueError(message) from error

    def close(self) -> None:
        """Remove the patches, and release the callbacks."""
        self._env_patches.undo()
        self._callback_patches.undo()
        self._call = None

    def on_predict(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Check a call of ``predict`` by the user's code.

        :param args: The positional arguments after ``observation``
        :param kwargs: The keyword arguments
        """
        policy, record = self._model.policy, self._record
        if not isinstance(policy, (MaskableActorCriticPolicy, RecurrentActorCriticPolicy)):
            return
        arguments = dict(zip(("state", "episode_start", "deterministic", "action_masks"), args, strict=False), **kwargs)
        if isinstance(policy, MaskableActorCriticPolicy):
            record.unmasked_call_count = record.unmasked_call_count + 1 if arguments.get("action_masks") is None else 0
        else:
            is_stateless = arguments.get("state") is None and not np.all(arguments.get("episode_start"))
            record.stateless_call_count = record.stateless_call_count + 1 if is_stateless else 0
        self._run_checks(table.ON_PREDICT, record)

    def _run_checks(self, checks: Iterable[Callable[[T], str | None]], context: T) -> None:
        for check in checks:
            if not self._health.has_reported(check.__name__) and (message := check(context)):
                self._health.warn_once(check.__name__, message)


def _get_update_interval(timestep: int) -> int:
    """Return the timesteps between two sampled updates: 32 at first, soon 512, and a thousandth of a long run."""
    return max(32, min(timestep // 16, 512), timestep // 1000)


def _compute_mean(values: list[Any]) -> float:
    """Return the mean of some numbers, or NaN if there are none or one is not a number."""
    try:
        return float(sum(values) / len(values))
    except (TypeError, ValueError, ZeroDivisionError):
        return math.nan


def _call_and_observe(observer: Observer, method: Callable[..., T], *args: object, **kwargs: object) -> T:
    result = method(*args, **kwargs)
    observer(result)
    return result


def _observe_callback(call: LearnCall, callback: BaseCallback, result: object) -> None:
    # A parent passes on the None of its child, which returns first.
    if result is None and (call.none_callback is None or call.none_callback.num_timesteps != callback.num_timesteps):
        call.none_callback = callback


def _observe_env_step(add_observations: Callable[..., None], result: object) -> None:
    if isinstance(result, tuple) and result:
        add_observations(result[0], is_batch=False)


def _observe_vec_env_step(add_observations: Callable[..., None], result: Any) -> None:
    """Workers may cast an observation before it arrives, but they send a terminal observation as it is."""
    observations, _, dones, infos = result
    add_observations(observations)
    _add_terminal_observations(add_observations, dones, infos)


def _add_terminal_observations(add_observations: Callable[..., None], dones: np.ndarray, infos: list[Info]) -> None:
    for env_index in np.asarray(dones)[:MAX_SAMPLED_ENV_COUNT].nonzero()[0]:
        add_observations(infos[env_index].get("terminal_observation"), is_batch=False)
