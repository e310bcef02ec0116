"""Reads a checkpoint directory for ``report``, without executing any code that its pickles refer to."""

from __future__ import annotations

import base64
import collections
import io
import json
import pickle
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sb3_safe.checkpoint.store import Checkpoint, CheckpointStore, is_checkpoint
from sb3_safe.cli.progress import EVENT_FILES, TIMESTEPS, USED_KEYS, Progress, read_csv, read_events
from sb3_safe.core.health import Health
from sb3_safe.core.types import StateDict


class CheckpointSummary(NamedTuple):
    """A run as its checkpoints show it.

    :ivar health: As it was at the newest intact checkpoint
    :ivar damage: An error message for each damaged checkpoint
    :ivar status: The run's timestep and total, and the source of its log
    """

    progress: Progress
    health: Health
    damage: list[str]
    status: str


def has_checkpoints(path: Path) -> bool:
    """Return whether ``path`` is a directory of ``AutoResumeCallback``, or one checkpoint in it."""
    return is_checkpoint(path) or (path.is_dir() and bool(CheckpointStore(path).list_paths()))


def read_checkpoints(path: Path) -> CheckpointSummary:
    """Read the log that the newest intact checkpoint holds or points to, or else create a row of each checkpoint.

    :raises ValueError: If no checkpoint is intact
    """
    is_single = is_checkpoint(path)
    store = CheckpointStore(path.parent if is_single else path)
    checkpoints, damage = store.verify_all([path] if is_single else store.list_paths())
    if not checkpoints:
        raise ValueError(" ".join(damage))
    rows, health = [], Health()
    for checkpoint in checkpoints:
        state = _read_state(checkpoint)
        rows.append(_create_log_row(checkpoint, state))
    health.load_state_dict(state["health"])
    newest, run = checkpoints[-1]
    progress, source = Progress.from_rows(rows), "It holds no log, so only the timesteps of its checkpoints are shown."
    csv, tensorboard_directory = newest / "log-progress.csv", Path(state["tensorboard"] or newest)
    if csv.exists() and csv.read_bytes().count(b"\n") > 1:
        progress, source = read_csv(csv), "The log is its copy of progress.csv."
    elif any(tensorboard_directory.glob(EVENT_FILES)):
        with suppress(ValueError):
            progress, source = (
                read_events(tensorboard_directory),
                f"The log is TensorBoard's, in {tensorboard_directory}.",
            )
    if progress.values.index[-1] < run["timesteps"]:
        progress = progress.concatenate(Progress.from_rows(rows[-1:]))
    status = f"{newest.name} is at timestep {run['timesteps']:,} of {run['total']:,.0f}"
    if run["goal_met"] or run["timesteps"] >= run["total"]:
        status += ", where training ended"
    return CheckpointSummary(progress, health, damage, f"{status}. {source}")


def _create_log_row(checkpoint: Checkpoint, state: StateDict) -> dict[str, float]:
    """Return what the log would have shown at a checkpoint."""
    health = Health()
    health.counts.update(state["health"]["counts"])
    logged = {key: value for key, (value, _) in state["pending_logs"].items() if key in USED_KEYS}
    row = {key: value for key, value in logged.items() if isinstance(value, (int, float))}
    with zipfile.ZipFile(checkpoint.path / "model.zip") as archive:
        pickled = json.loads(archive.read("data"))["ep_info_buffer"][":serialized:"]
    if episodes := _PlainDataUnpickler(io.BytesIO(base64.b64decode(pickled))).load():
        row |= {f"rollout/ep_{name}_mean": np.mean([each[name[0]] for each in episodes]) for name in ("rew", "len")}
    return {**row, **health.get_log_values(), TIMESTEPS: checkpoint.run["timesteps"]}


def _read_state(checkpoint: Checkpoint) -> StateDict:
    with (checkpoint.path / "state.pkl").open("rb") as file:
        return _PlainDataUnpickler(file).load()


class _Placeholder(dict[object, object]):
    """Replaces any object that is not plain data."""

    def __init__(self, *_: object, **__: object) -> None: ...

    __call__ = __setstate__ = append = extend = __init__
    __hash__ = object.__hash__  # type: ignore[assignment]


class _PlainDataUnpickler(pickle.Unpickler):
    """Reads built-in types and NumPy's scalars, and imports nothing."""

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if module.startswith("numpy") and name in ("scalar", "dtype"):
            return np.dtype if name == "dtype" else lambda dtype, data: np.frombuffer(data, dtype).item()
        return collections.deque if (module, name) == ("collections", "deque") else _Placeholder
