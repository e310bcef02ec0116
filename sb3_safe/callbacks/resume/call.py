"""One call of ``learn`` under ``AutoResumeCallback``: restore at its start, and save at each consistent point."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.algorithms.runtime import Runtime
from sb3_safe.callbacks.resume.history import create_record
from sb3_safe.callbacks.resume.restorer import CallRestorer, warn_on_write_error
from sb3_safe.callbacks.resume.state import get_named_callbacks, is_user_defined
from sb3_safe.checkpoint.resume import identity, planning
from sb3_safe.checkpoint.resume.env_state import get_env_states
from sb3_safe.checkpoint.resume.evaluations import EvaluationFiles
from sb3_safe.checkpoint.signals import DeferredSignals
from sb3_safe.checkpoint.store import Run
from sb3_safe.core.env_calls import is_idle

if TYPE_CHECKING:
    from sb3_safe.callbacks.resume.callback import AutoResumeCallback

T = TypeVar("T")
# Shorter than the delay of the signals' watchdog, which cannot choose a moment between two steps.
_ROLLOUT_GRACE_SECONDS = 4.0


class ResumableCall:
    """Hooks into the root callback's events, and writes a checkpoint when one is due or training is interrupted.

    :param options: The ``AutoResumeCallback``
    :param root: The callback that contains all others
    """

    def __init__(self, options: AutoResumeCallback, runtime: Runtime, root: BaseCallback) -> None:
        self._model, self._options, self._runtime, self._root = options.model, options, runtime, root
        self._callbacks = get_named_callbacks(root)
        restorer = self._restorer = CallRestorer(options, runtime, self._callbacks)
        self._history, self._state, self._logs = restorer.history, restorer.state, restorer.logs
        self._store, self._ranks, self._rank = self._history.store, restorer.ranks, restorer.rank
        self._signals = DeferredSignals(self._save_rollout_start)
        self._evaluations: dict[str, EvaluationFiles] = {}
        self._stopping_callbacks: set[str] = set()
        # "rollout", "evaluation" or "update" while there is something to save.
        self._phase: str | None = None
        self._marked_timesteps: int | None = None
        self._has_measured_drift = self._has_ended = False

    def open(self, total: int, reset_num_timesteps: bool) -> int:
        """Restore the call if the directory holds it, and return the timestep at which it ends."""
        model, runtime = self._model, self._runtime
        plan = self._plan = self._restorer.restore(total, reset_num_timesteps)
        self._saved_timesteps: int | None = model.num_timesteps
        hooks: list[tuple[object, str, Callable[..., object]]] = [
            (model.logger, "dump", self._logs.dump),
            (self._root, "on_training_start", self._on_training_start),
            (self._root, "on_rollout_start", self._on_rollout_start),
            (self._root, "on_rollout_end", self._on_rollout_end),
            (self._root, "on_training_end", self._on_training_end),
        ]
        for name, callback in self._callbacks.items():
            if isinstance(callback, EvalCallback) and not self._rank:
                index = plan.run["call_index"]
                self._evaluations[name] = EvaluationFiles(name, callback, self._store.directory, index, runtime.disk)
                hooks.append((callback, "on_step", partial(self._on_evaluation_step, name, callback)))
            if identity.is_goal_callback(callback) or is_user_defined(callback):
                hooks.append((callback, "on_step", partial(self._on_callback_step, name)))
        for owner, method_name, wrapper in hooks:
            runtime.patches.wrap(owner, method_name, wrapper)
        return model.num_timesteps if plan.finished else plan.run["total"]  # type: ignore[no-any-return]

    @property
    def _env(self) -> VecEnv:
        return self._options.training_env

    def _on_training_start(self, on_training_start: Callable[..., None], *args: object, **kwargs: object) -> None:
        on_training_start(*args, **kwargs)
        plan = self._plan
        self._state.start()
        # After the only call of a finished run, a different file is not from this run.
        overwrite = not plan.finished or plan.is_superseded or bool(self._history.calls)
        for evaluations in self._evaluations.values():
            if self._restorer.newest is None:
                evaluations.delete_best()
            evaluations.restore(plan.source.path if plan.source else None, overwrite)
        if not plan.finished:
            self._last_due_timesteps, self._last_due_time = self._model.num_timesteps, time.monotonic()
            self._collect_env_states()
            self._mark_resume_point()
            # Signals are deferred from here on, since a callback may install its own handler when it starts.
            self._signals.install()

    def _on_rollout_start(self, on_rollout_start: Callable[[], None]) -> None:
        self._mark_resume_point()
        # Each rank has its own clock and signals, and a rank that decided alone would wait for the others forever.
        if any(self._all_gather(self._signals.pending is not None or self._is_save_due())):
            self._save_when_due()
        on_rollout_start()

    def _is_save_due(self) -> bool:
        frequency, interval = self._options.save_freq, self._options.save_interval_seconds
        if interval is not None and time.monotonic() - self._last_due_time >= interval:
            return True
        return frequency is not None and self._model.num_timesteps // frequency > self._last_due_timesteps // frequency

    def _save_when_due(self) -> None:
        # The signal may have killed SB3's workers too, which _save_and_deliver_signal tolerates.
        if self._signals.pending is None or self._ranks:
            self._collect_env_states()
            if not self._has_measured_drift:
                self._restorer.measure_drift()
                self._has_measured_drift = True
            if self._marked_timesteps != self._saved_timesteps:
                self._save()
            # A launcher may kill all ranks as soon as one exits, so the others wait for the checkpoint.
            self._all_gather(None)
        if self._signals.pending is not None:
            self._save_and_deliver_signal()
        self._last_due_timesteps, self._last_due_time = self._model.num_timesteps, time.monotonic()

    def _save_and_deliver_signal(self) -> None:
        with self._signals.save_lock:
            self._save_rollout_start(is_final=False, can_query_envs=True)
            self._signals.deliver_pending()

    def on_step(self) -> None:
        """Abort a rollout that delays a signal for too long."""
        signals = self._signals
        if signals.pending is not None and time.monotonic() - signals.received_at > _ROLLOUT_GRACE_SECONDS:
            self._save_and_deliver_signal()

    def _on_evaluation_step(self, name: str, callback: EvalCallback, on_step: Callable[[], bool]) -> bool:
        best_mean_reward, phase = callback.best_mean_reward, self._phase
        self._phase = phase and ("rollout" if callback.eval_env is self._env else "evaluation")
        try:
            return on_step()
        finally:
            self._phase = phase
            if callback.best_mean_reward > best_mean_reward:
                self._evaluations[name].save_best()

    def _on_callback_step(self, name: str, on_step: Callable[[], bool]) -> bool:
        should_continue = on_step()
        if not should_continue:
            self._stopping_callbacks.add(name)
        return should_continue

    def _on_rollout_end(self, on_rollout_end: Callable[[], None]) -> None:
        self._phase = "update"
        self._logs.rollout_count += 1
        on_rollout_end()

    def _on_training_end(self, on_training_end: Callable[[], None]) -> None:
        """The checkpoint comes first, since a rerun calls the callbacks' ``on_training_end`` again."""
        plan, history = self._plan, self._history
        self._restorer.measure_drift()
        record = plan.finished
        if record is None:
            record = create_record({**plan.run, **self._describe_progress()})
            self._save_final()
        self._phase, self._has_ended = None, True
        history.calls = [*history.calls, record]
        on_training_end()

    def close(self, error: BaseException | None) -> None:
        """Save after an exception, unlock the directory, and deliver any pending signal."""
        try:
            if isinstance(error, Exception):
                self._save_rollout_start(is_final=True, can_query_envs=True)
            if self._marked_timesteps is not None and not self._has_ended:
                self._history.interrupted = {**self._plan.run, **self._describe_progress()}
        finally:
            self._phase = None
            with self._signals.save_lock:
                self._store.unlock()
            self._signals.release()

    def _all_gather(self, value: T) -> list[T]:
        return self._ranks.all_gather(value) if self._ranks else [value]

    def _mark_resume_point(self) -> None:
        """Record a point from which the run can continue, before any callback is notified of it."""
        with self._signals.save_lock:
            self._state.attributes.mark()
            self._logs.mark()
            self._phase, self._marked_timesteps = "rollout", int(self._model.num_timesteps)

    def _collect_env_states(self) -> None:
        self._logs.refresh()
        self._state.read_normalizers()
        self._state.env_states = self._all_gather(get_env_states(self._env))

    def _describe_progress(self) -> Run:
        model = self._model
        weights = identity.get_weights_checksum(model)
        return {"timesteps": int(model.num_timesteps), "weights": weights, "update_count": int(model._n_updates)}

    def _describe_run(self, **outcome: Any) -> Run:
        """Return the manifest's ``run`` for the last :meth:`_mark_resume_point`."""
        run = {**self._plan.run, **self._describe_progress(), "timesteps": self._marked_timesteps}
        run |= {"drifted": sorted(self._history.drifted), "logs": self._logs.paths}
        return run | {"goal_met": False, "stop": None, **outcome}

    def _save_final(self) -> None:
        plan, timesteps = self._plan, int(self._model.num_timesteps)
        stopping_callbacks = sorted(set().union(*self._all_gather(self._stopping_callbacks)))
        goal_met = any(
            identity.is_goal_callback(self._callbacks[name]) for name in stopping_callbacks if name in self._callbacks
        )
        self._collect_env_states()
        newest, stop = self._restorer.newest, {"timesteps": timesteps, "callbacks": stopping_callbacks}
        if goal_met or timesteps >= plan.run["total"]:
            self._mark_resume_point()
            self._save(goal_met=goal_met, is_last=True)
        elif newest and newest.run["stop"] and not plan.source and not self._logs.rollout_count:
            # What stopped the previous call, such as a time limit, stops this one too. A rerun continues that call.
            planning.delete_start_marker(self._store.directory)
            if not set(self._logs.paths.values()).issubset(newest.run["logs"].values()):
                self._archive_logs(stop)
        else:
            # A rerun repeats the incomplete rollout, so the checkpoint is of its start.
            self._save(stop=stop, is_last=True)

    def _archive_logs(self, stop: dict[str, object]) -> None:
        """Store the logs of a call without a checkpoint. If a later call trains, a rerun skips this one."""
        with (
            warn_on_write_error(self._runtime.disk, self._store.directory),
            self._store.create_archive(self._describe_run(stop=stop)) as directory,
        ):
            self._state.write(directory, is_stopped=True, log_state=self._logs.write(directory), include_model=False)

    def _save_rollout_start(self, is_final: bool, can_query_envs: bool = False) -> None:
        """Save the run as it was when the current rollout started. No other rank takes part.

        :param is_final: Whether training is certain to stop here
        :param can_query_envs: Whether the envs are known not to be in the middle of a step
        """
        if self._phase is None or self._rank:
            return
        if is_final and self._phase == "update" and self._runtime.updates.snapshot_every_train:
            # Undo any part of the update, since its rollout will be repeated.
            self._runtime.weights.restore()
        # An env that has failed may fail again.
        with suppress(Exception):
            if (can_query_envs or self._phase != "rollout") and is_idle(self._env):
                self._state.env_states[0] = get_env_states(self._env)
                self._state.read_normalizers()
        if self._marked_timesteps != self._saved_timesteps:
            # No error here may hide the exception or the signal.
            self._save(tolerated_error=Exception)

    def _save(self, is_last: bool = False, tolerated_error: type[Exception] = OSError, **outcome: Any) -> None:
        """Write a checkpoint of the last :meth:`_mark_resume_point`.

        :param is_last: Whether the call returns after it
        :param outcome: The manifest's ``goal_met`` or ``stop``
        """
        if self._rank:
            return
        run = self._describe_run(**outcome)

        def write_files(directory: Path) -> None:
            self._state.write(directory, bool(run["stop"]), self._logs.write(directory))
            if is_last:
                for evaluations in self._evaluations.values():
                    evaluations.write(directory)

        # Otherwise an error in state_dict or in pickling would be raised again by the save that follows an exception.
        phase, self._phase = self._phase, None
        with self._signals.save_lock, warn_on_write_error(self._runtime.disk, self._store.directory, tolerated_error):
            self._store.add(run, write_files, self._options.keep)
            self._saved_timesteps = run["timesteps"]
        self._phase = phase
