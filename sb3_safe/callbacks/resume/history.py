"""What the current process has done with each checkpoint directory."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_safe.algorithms.runtime import get_runtime
from sb3_safe.checkpoint.resume.attributes import ChangedAttributes
from sb3_safe.checkpoint.resume.planning import CallRecord
from sb3_safe.checkpoint.store import CheckpointStore, Run
from sb3_safe.compat.patching import Patches


@dataclass
class ScriptHistory:
    """The calls of ``learn`` that one execution of a script has made with one directory.

    :ivar initial_progress: How far the model had been trained before the first call
    :ivar calls: The calls that have returned
    :ivar interrupted: The last call's manifest at the moment when it raised an exception, if it did
    :ivar is_placeholder: Whether the last call was skipped without restoring its weights
    :ivar save_guards: Keep the script from overwriting files with a placeholder's state
    :ivar drifted: The settings that training has changed
    :ivar accepted: The differences with which the run has continued
    """

    store: CheckpointStore
    initial_progress: tuple[int, ...]
    models: weakref.WeakSet[BaseAlgorithm] = field(default_factory=weakref.WeakSet)
    calls: list[CallRecord] = field(default_factory=list)
    interrupted: Run | None = None
    is_placeholder: bool = False
    save_guards: Patches = field(default_factory=Patches)
    changed_attributes: ChangedAttributes = field(default_factory=ChangedAttributes)
    drifted: set[str] = field(default_factory=set)
    accepted: set[str] = field(default_factory=set)

    def is_continued_by(self, model: BaseAlgorithm, weights: str) -> bool:
        """Return whether a new model object is the script's next stage, and not a second execution."""
        if not (self.calls and self.store.directory.exists()):
            return False
        has_last_weights = weights == self.calls[-1]["end_weights"] != self.calls[0]["start_weights"]
        return has_last_weights or _get_progress(model) > self.initial_progress

    def is_retry(self, weights: str, start: int, total: int, reset_num_timesteps: bool) -> bool:
        """Return whether a call repeats the interrupted one, by asking for all of its timesteps or for the rest.

        :param weights: The checksum of the model's weights
        :param start: The timestep at which the call would start
        :param total: The timestep at which it would end
        """
        interrupted = self.interrupted
        if interrupted is None or interrupted["weights"] != weights or (reset_num_timesteps and interrupted["start"]):
            return False
        return total in (interrupted["total"], start + interrupted["total"] - interrupted["start"])


def _get_progress(model: BaseAlgorithm) -> tuple[int, ...]:
    # learn may have reset num_timesteps, and a warm-up makes no updates.
    return model._n_updates, model.num_timesteps, get_runtime(model).origin.is_loaded_with_timesteps


def create_record(run: Run) -> CallRecord:
    """Return the record of a call that ends with this manifest."""
    return {
        "start": run["start"],
        "end": run["timesteps"],
        "start_weights": run["start_weights"],
        "end_weights": run["weights"],
    }


_HISTORIES: dict[Path, ScriptHistory] = {}


def get_history(directory: Path, model: BaseAlgorithm, weights: str) -> ScriptHistory:
    """Return the history that ``model`` continues, or start a new one.

    :param weights: The checksum of the model's weights
    """
    history = _HISTORIES.get(directory)
    if history is not None:
        history.save_guards.undo()
    if history is None or not (model in history.models or history.is_continued_by(model, weights)):
        history = ScriptHistory(CheckpointStore(directory), _get_progress(model))
        _HISTORIES[directory] = history
    if model not in history.models:
        history.interrupted = None
        history.models.add(model)
    return history
