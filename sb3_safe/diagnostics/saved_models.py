"""Finds the saved model to restore after a run has failed."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sb3_safe.diagnostics.curves import LearningCurve

# The files of EvalCallback, CheckpointCallback and AutoResumeCallback.
BEST_MODEL_NAME = "best_model.zip"
MODEL_PATTERNS = (BEST_MODEL_NAME, "*_steps.zip", "checkpoint-*/model.zip")


class SavedModel(NamedTuple):
    """A model's zip, with its ``num_timesteps`` and the ``start_time`` of the ``learn`` call that saved it."""

    path: Path
    timestep: int
    start_time: int


def read_saved_models(paths: Iterable[Path]) -> list[SavedModel]:
    """Return the zips among ``paths`` that are readable SB3 models. Nothing is unpickled."""
    models = []
    for path in sorted(paths):
        try:
            with zipfile.ZipFile(path) as archive:
                data = json.loads(archive.read("data"))
            models.append(SavedModel(path, int(data["num_timesteps"]), int(data["start_time"])))
        except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
            continue
    return models


def describe_fallback(models: Iterable[SavedModel], curve: LearningCurve, failure_timestep: int) -> str:
    """Name the best model that was saved before a failure, or return ``""`` if there is none.

    :param models: The run's saved models
    :param curve: The run's curve, which ranks the checkpoints. A best model of ``EvalCallback`` is preferred.
    :param failure_timestep: When the failure started
    """
    has_return = np.isfinite(curve.returns)

    def rank_model(model: SavedModel) -> tuple[bool, float, int]:
        mean_return = 0.0
        if has_return.any():
            mean_return = float(np.interp(model.timestep, curve.timesteps[has_return], curve.returns[has_return]))
        return model.path.name == BEST_MODEL_NAME, mean_return, model.timestep

    best = max((model for model in models if model.timestep < failure_timestep), key=rank_model, default=None)
    return "" if best is None else f"The model to go back to is {best.path}, from timestep {best.timestep:,}."
