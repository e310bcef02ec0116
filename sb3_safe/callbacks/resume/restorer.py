"""The start of a call of ``learn``: describe it, compare it with the directory, and restore it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.algorithms.runtime import Runtime
from sb3_safe.callbacks.resume.history import create_record, get_history
from sb3_safe.callbacks.resume.state import RunState
from sb3_safe.checkpoint.atomic import warn_not_overwritten
from sb3_safe.checkpoint.full_disk import FullDisk
from sb3_safe.checkpoint.resume import identity, planning
from sb3_safe.checkpoint.resume.logs import LogFiles
from sb3_safe.checkpoint.resume.tensorboard import continue_tensorboard, get_tensorboard_directory
from sb3_safe.checkpoint.store import Checkpoint, Run
from sb3_safe.compat.patching import suspend_patches
from sb3_safe.core.health import NumericalError, warn

if TYPE_CHECKING:
    from sb3_safe.callbacks.resume.callback import AutoResumeCallback


# What every rank needs of a checkpoint.
_BROADCAST_FILE_NAMES = ("model.zip", "state.pkl")


class CallRestorer:
    """Only rank 0 uses the directory, so the ranks need not share a file system.

    :param options: The ``AutoResumeCallback``
    :param callbacks: All callbacks of this call, by their names in a checkpoint
    :ivar newest: On rank 0, the newest checkpoint at the start of the call
    """

    def __init__(self, options: AutoResumeCallback, runtime: Runtime, callbacks: Mapping[str, BaseCallback]) -> None:
        model = self._model = options.model
        self._options, self._runtime, self._callbacks = options, runtime, callbacks
        self.ranks = runtime.strategy.ranks
        self.rank = self.ranks.rank if self.ranks else 0
        self._start_weights = identity.get_weights_checksum(model)
        self.history = get_history(options.folder, model, self._start_weights)
        self._store = self.history.store
        self.state = RunState(model, callbacks, self.history.changed_attributes)
        self.logs = LogFiles(model.logger, self._get_monitored_envs, runtime.disk)
        self.newest: Checkpoint | None = None

    def restore(self, total: int, reset_num_timesteps: bool) -> planning.Plan:
        """Lock the directory, and restore the call if the directory holds it.

        :param total: The timestep at which ``learn`` would end without a checkpoint
        :raises ValueError: If the directory holds another run
        """
        model, history = self._model, self.history
        request = self._create_request(total, reset_num_timesteps)
        plan = self._plan = self._broadcast_plan(request)
        history.calls, history.interrupted, history.is_placeholder = plan.run["earlier_calls"], None, False
        history.drifted.update(plan.run["drifted"])
        history.accepted.update(plan.run["accepted"])
        if plan.differences and not self.rank:
            warn(f"The run in {self._store.directory} continues with other settings: {'; '.join(plan.differences)}.")
        if plan.source or plan.finished:
            self._restore_stored_call()
        else:
            if request.retry_timesteps is not None:
                model.num_timesteps = request.retry_timesteps
            if not self.rank:
                self._record_start()
        model._total_timesteps, model._num_timesteps_at_start = plan.run["total"], model.num_timesteps
        return plan

    def measure_drift(self) -> None:
        """Find the settings and attributes that training changes. They cannot identify a later call."""
        for section, values in self._describe_settings().items():
            initial_values = self._initial_settings[section]
            self.history.drifted.update(name for name in values if values[name] != initial_values.get(name))

    def _get_monitored_envs(self) -> dict[str, VecEnv]:
        evaluation_envs = [each.eval_env for each in self._callbacks.values() if isinstance(each, EvalCallback)]
        envs = {"training": self._options.training_env} | {
            f"evaluation{index}": env for index, env in enumerate(evaluation_envs)
        }
        return {} if self.rank else envs

    def _describe_settings(self) -> dict[str, identity.Description]:
        is_first_call = not self.history.calls
        arguments, attributes = identity.describe_envs(self._options.training_env, is_first_call)
        hyperparameters = identity.describe_hyperparameters(self._model, self._runtime.weights.get_optimizers())
        other_callbacks = {name: each for name, each in self._callbacks.items() if each is not self._options}
        callback_arguments, callback_names = identity.describe_callbacks(self._model, other_callbacks)
        return {
            "settings": hyperparameters | callback_arguments | arguments,
            "attributes": attributes | {planning.CALLBACK_NAMES: callback_names},
        }

    def _create_request(self, total: int, reset_num_timesteps: bool) -> planning.Request:
        model, history, optimizers = self._model, self.history, self._runtime.weights.get_optimizers()
        start, interrupted = int(model.num_timesteps), history.interrupted
        step_count = float(total - start)
        is_retry = history.is_retry(self._start_weights, start, total, reset_num_timesteps)
        if interrupted is not None and not is_retry:
            history.calls = [*history.calls, create_record(interrupted)]
            history.interrupted = None
        self._initial_settings = self._describe_settings()
        is_trained = model._n_updates or any(optimizer.state for optimizer in optimizers.values())
        run: Run = {
            "run_id": self._options.run_id,
            "start": start,
            "total": start + step_count,
            "start_weights": self._start_weights,
            "initial_projection": None if is_trained else identity.get_weights_projection(model),
            "weights": self._start_weights,
            "update_count": int(model._n_updates),
            "drifted": sorted(history.drifted),
            "accepted": sorted(history.accepted),
            "identity": identity.describe_architecture(model, optimizers),
            **self._initial_settings,
        }
        if not history.calls:
            run["attributes"] = run["attributes"] | identity.describe_initial_state(model)
        if interrupted is None or not is_retry:
            return planning.Request(run, history.calls, history.is_placeholder, None)
        # The envs and callbacks are no longer as the script created them, nor is what training has changed.
        changed_names = {identity.SCHEDULES.get(name, name) for _, name in history.changed_attributes.keys}
        hyperparameters = identity.describe_hyperparameters(model, optimizers)
        settings = interrupted["settings"] | {
            key: each for key, each in hyperparameters.items() if key not in changed_names
        }
        run |= {
            key: interrupted[key] for key in ("start", "total", "start_weights", "initial_projection", "attributes")
        }
        return planning.Request(run | {"settings": settings}, history.calls, False, interrupted["timesteps"])

    def _broadcast_plan(self, request: planning.Request) -> planning.Plan:
        def create_plan() -> tuple[planning.Plan, dict[str, bytes]]:
            self._store.lock()
            newest = self.newest = self._store.get_newest()
            try:
                plan = planning.create_plan(self._store, newest, request)
            except ValueError:
                if newest is not None:
                    self.logs.refill_truncated(newest)
                raise
            paths = [plan.source.path / name for name in _BROADCAST_FILE_NAMES] if self.ranks and plan.source else []
            return plan, {path.name: path.read_bytes() for path in paths if path.exists()}

        plan, files = self.ranks.broadcast_result(create_plan) if self.ranks else create_plan()
        if plan.source is not None and self.rank:
            temporary_directory = tempfile.TemporaryDirectory()
            self._runtime.on_exit(lambda _: temporary_directory.cleanup())
            for name, content in files.items():
                Path(temporary_directory.name, name).write_bytes(content)
            plan.source = plan.source._replace(path=Path(temporary_directory.name))
        return plan

    def _record_start(self) -> None:
        """Start a call that has no checkpoint, and archive the call before it."""
        plan, newest = self._plan, self.newest
        if plan.tensorboard:
            self._continue_tensorboard(plan.tensorboard)
        with warn_on_write_error(self._runtime.disk, self._store.directory):
            self._store.delete_archive(plan.run["call_index"])
            if newest is not None and newest.run["call_index"] < plan.run["call_index"]:
                # A later checkpoint has the logs that this call continues.
                ended_logs = [name for name, path in newest.run["logs"].items() if path not in self.logs.paths.values()]
                self._store.archive(newest, self._options.keep_calls_mb * 2**20, ["state.pkl", *ended_logs])
        with warn_on_write_error(self._runtime.disk, self._store.directory):
            tensorboard = get_tensorboard_directory(self._model.logger)
            planning.write_start_marker(self._store.directory, plan.run["earlier_calls"], tensorboard)

    def _continue_tensorboard(self, previous_directory: str | None) -> None:
        model = self._model
        last_step = None if self._plan.finished else model.num_timesteps
        with self._runtime.disk.tolerate_full_disk("TensorBoard file"):
            continue_tensorboard(model.logger, previous_directory, last_step, not model._custom_logger)

    def _restore_stored_call(self) -> None:
        model, plan, state, source = self._model, self._plan, self.state, self._plan.source
        tensorboard = None
        if source is not None:
            stored = state.restore(source.path, plan, self.rank)
            tensorboard = stored["tensorboard"]
            if self.logs.restore(source.path, stored, bool(plan.finished)) or tensorboard:
                state.restored.append("logs")
        if plan.finished:
            model.num_timesteps = plan.finished["end"]
        self._continue_tensorboard(tensorboard)
        if plan.finished and plan.is_superseded:
            self._runtime.unrestored = ("pkl",)
            # Formats 1 and 2 have no checksums of the weights.
            checksum = plan.finished["end_weights"]
            if not (checksum == identity.get_weights_checksum(model) if checksum else "weights" in state.restored):
                self._prevent_overwrites()
        if not self.rank:
            self._report_restored()

    def _report_restored(self) -> None:
        model, plan, state, source = self._model, self._plan, self.state, self._plan.source
        unrestored = ["the episodes in flight" if any(map(any, state.env_states)) else "the envs"]
        if self.history.is_placeholder:
            unrestored.append("the weights")
        if self._runtime.unrestored and getattr(model, "replay_buffer", None) is not None:
            unrestored.append("the replay buffer (until the last call)")
        attribute_names = [f"{owner.split()[0]}.{name}" for owner, name in state.unrestored_keys]
        if attribute_names:
            warn(
                f"Training had changed {', '.join(attribute_names)}, which cannot be restored and now has the script's "
                "value. To keep such state, give the callback state_dict and load_state_dict methods."
            )
        subject = (
            f"Call {plan.run['call_index'] + 1} of learn" if plan.is_superseded or self.history.calls else "This run"
        )
        outcome = f"{subject} is finished, so nothing is trained. Loaded" if plan.finished else "Resumed from"
        with self._runtime.disk.tolerate_full_disk("output"):
            print(
                f"{outcome} {source.path if source else 'no checkpoint'} at timestep {model.num_timesteps:,}. "
                f"Restored: {', '.join(dict.fromkeys(state.restored)) or 'num_timesteps'}. "
                f"Not restored: {', '.join(unrestored + attribute_names)}.",
                flush=True,
            )

    def _prevent_overwrites(self) -> None:
        """Keep the script from overwriting a finished call's files with a model that was not restored."""
        self.history.is_placeholder, self._runtime.unrestored = True, ("zip", "pkl")
        for owner in filter(None, (self._model.policy, self._model.get_vec_normalize_env())):
            self.history.save_guards.wrap(owner, "save", partial(_save_unless_exists, owner))
        if not self.rank:
            warn(
                f"The weights of call {self._plan.run['call_index'] + 1} of learn are not in {self._store.directory}, "
                "so save will overwrite no file until the next learn. To keep more calls, raise keep_calls_mb."
            )


@contextmanager
def warn_on_write_error(disk: FullDisk, directory: Path, tolerated_error: type[Exception] = OSError) -> Iterator[None]:
    """Turn a failure to write to the checkpoint directory into a warning."""
    try:
        with disk.tolerate_full_disk("checkpoint"):
            yield
    except (tolerated_error, NumericalError) as error:
        warn(f"No checkpoint could be written to {directory}, and the earlier ones stay. {error}", RuntimeWarning)


def _save_unless_exists(owner: object, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    path = (*args, *kwargs.values())[0]
    if isinstance(path, (str, os.PathLike)) and os.path.exists(path):
        warn_not_overwritten(path)
        return
    with suspend_patches(owner):
        save(*args, **kwargs)
