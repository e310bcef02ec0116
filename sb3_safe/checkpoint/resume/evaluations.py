"""Restores an ``EvalCallback``'s history and best model, also into a new log directory."""

from __future__ import annotations

import io
import json
import pickle
from contextlib import suppress
from pathlib import Path

import numpy as np
from stable_baselines3.common.callbacks import EvalCallback

from sb3_safe.checkpoint.full_disk import FullDisk, get_best_model_path
from sb3_safe.core.health import warn


class EvaluationFiles:
    """Keeps a copy of the best model next to the checkpoints, since it may be newer than the newest one.

    :param name: The callback's name in a checkpoint
    :param call_index: Which call of ``learn`` this is
    """

    def __init__(self, name: str, callback: EvalCallback, directory: Path, call_index: int, disk: FullDisk) -> None:
        self._name, self._callback, self._call_index, self._disk = name, callback, call_index, disk
        self._file_name = f"best-{name.replace(' ', '-')}.pkl"
        self._latest_path = directory / f".{self._file_name}"

    def save_best(self) -> None:
        """Store the callback's best score and model."""
        model_path = get_best_model_path(self._callback)
        entry = self._call_index, self._callback.best_mean_reward, model_path and self._disk.read(model_path)
        self._disk.write(self._latest_path, pickle.dumps(entry))

    def delete_best(self) -> None:
        """Delete what an attempt without a checkpoint has stored."""
        with suppress(OSError):
            self._latest_path.unlink()

    def write(self, checkpoint_path: Path) -> None:
        """Copy the best model into a call's last checkpoint, since a later call may replace it."""
        if content := self._disk.read(self._latest_path):
            (checkpoint_path / self._file_name).write_bytes(content)

    def restore(self, checkpoint_path: Path | None, overwrite: bool) -> None:
        """Make the files agree with the callback, after that has been restored.

        :param overwrite: Whether files that exist are replaced
        """
        callback, model_path = self._callback, get_best_model_path(self._callback)
        for path in filter(None, (checkpoint_path and checkpoint_path / self._file_name, self._latest_path)):
            with suppress(OSError, ValueError, EOFError, pickle.UnpicklingError):
                call_index, score, model = pickle.loads(self._disk.read(path) or b"")
                is_restored_best = (
                    checkpoint_path and call_index <= self._call_index and score == callback.best_mean_reward
                )
                if is_restored_best or (call_index == self._call_index and score > callback.best_mean_reward):
                    callback.best_mean_reward = score
                    if model and model_path:
                        self._write_file(model_path, model, overwrite)
        if checkpoint_path is None:
            return
        if not self._latest_path.exists():
            # Format 1 has only the scores.
            with suppress(OSError, ValueError, KeyError):
                scores = json.loads(self._latest_path.with_name(".best.json").read_bytes())
                callback.best_mean_reward = max(callback.best_mean_reward, scores[self._name])
        if callback.log_path is not None and callback.evaluations_results:
            self._write_history(overwrite)

    def _write_history(self, overwrite: bool) -> None:
        callback = self._callback
        history = {
            "timesteps": callback.evaluations_timesteps,
            "results": callback.evaluations_results,
            "ep_lengths": callback.evaluations_length,
            "successes": callback.evaluations_successes,
        }
        np.savez(file := io.BytesIO(), **{key: rows for key, rows in history.items() if rows})  # type: ignore[arg-type]
        path = Path(f"{callback.log_path}.npz")
        if len(callback.evaluations_results[-1]) != callback.n_eval_episodes:
            path = Path(f"{callback.log_path}-up-to-{callback.evaluations_timesteps[-1]}.npz")
            warn(f"n_eval_episodes has changed, so the earlier evaluations have another shape. They are in {path}.")
            for rows in history.values():
                rows.clear()  # type: ignore[attr-defined]
        self._write_file(path, file.getvalue(), overwrite)

    def _write_file(self, path: Path, content: bytes, overwrite: bool) -> None:
        existing_content = self._disk.read(path)
        if existing_content is None or (overwrite and existing_content != content):
            self._disk.write(path, content)
