"""Finds the runs in a directory, and combines the files of each into one log."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_safe.cli.checkpoints import CheckpointSummary, has_checkpoints, read_checkpoints
from sb3_safe.cli.episode_logs import (
    EVALUATIONS_FILE,
    MONITOR_FILES,
    is_monitor_file,
    read_env_id,
    read_evaluations,
    read_monitors,
)
from sb3_safe.cli.progress import (
    ENTROPY_LOSS,
    EPISODE_LENGTH,
    EVENT_FILES,
    RETURN,
    STD,
    Progress,
    read_csv,
    read_events,
)
from sb3_safe.diagnostics.curves import LearningCurve
from sb3_safe.diagnostics.saved_models import MODEL_PATTERNS, SavedModel, read_saved_models

# The kinds of source, in the order of preference.
_LOG, _CHECKPOINTS, _MONITORS, _EVALUATIONS = _KINDS = ("log", "checkpoints", "monitors", "evaluations")
# A directory with such a name holds part of its parent's run.
_AUXILIARY_NAME = re.compile(r"monitor|eval|best|^(logs?|results?|models?|train(ing)?)$", re.IGNORECASE)


class RunFiles(NamedTuple):
    """The files of one run.

    :ivar root: A file, or the highest directory that holds this run and no other
    :ivar sources: A file or directory for each kind of source that the run has
    """

    root: Path
    sources: dict[str, Path]

    @property
    def path(self) -> Path:
        """The lowest file or directory that contains all sources. It names the run."""
        return Path(os.path.commonpath(list(self.sources.values())))


class Run(NamedTuple):
    """One run's data.

    :ivar source_descriptions: Says where each part of ``progress`` is from
    :ivar source_errors: Says why a source could not be read, if another could
    :ivar saved: What the checkpoints of ``AutoResumeCallback`` hold, if the run has them
    """

    files: RunFiles
    progress: Progress
    source_descriptions: list[str]
    source_errors: list[str]
    saved: CheckpointSummary | None
    env_id: str | None


def find_runs(path: Path) -> list[RunFiles]:
    """Return the run that a file or directory is, or else all runs beneath it.

    :raises ValueError: If there is none
    """
    if path.is_file():
        if path.suffix == ".npz":
            return [RunFiles(path, {_EVALUATIONS: path})]
        is_monitor = not path.match(EVENT_FILES) and is_monitor_file(path)
        return [RunFiles(path, {_MONITORS if is_monitor else _LOG: path})]
    if not path.is_dir():
        raise ValueError(f"{path} does not exist.")
    if runs := _group_sources(path, list(_iterate_sources(path))):
        return runs
    raise ValueError(
        f"There is no progress.csv, event file, Monitor file, {EVALUATIONS_FILE} or checkpoint in {path}. To get a "
        "log, pass tensorboard_log to the model, or call "
        'model.set_logger(stable_baselines3.common.logger.configure(DIRECTORY, ["stdout", "csv"])).'
    )


def _iterate_sources(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the kind and the directory of each source in a tree."""
    for directory_name, subdirectory_names, file_names in os.walk(root):
        directory = Path(directory_name)
        if has_checkpoints(directory):
            yield _CHECKPOINTS, directory
            # The logs within a checkpoint are copies.
            subdirectory_names[:] = [name for name in subdirectory_names if not name.startswith("checkpoint-")]
            if directory.name.startswith("checkpoint-"):
                continue
        subdirectory_names[:] = [name for name in subdirectory_names if not name.startswith(".")]
        if any(name == "progress.csv" or fnmatch(name, EVENT_FILES) for name in file_names):
            yield _LOG, directory
        is_evaluation_env = directory != root and directory.name.lower().startswith("eval")
        if _list_monitor_files(directory) and not is_evaluation_env:
            yield _MONITORS, directory
        if EVALUATIONS_FILE in file_names:
            yield _EVALUATIONS, directory


def _list_monitor_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    return sorted(file for file in path.glob(MONITOR_FILES) if not file.name.lower().startswith(("eval", ".")))


def _group_sources(directory: Path, sources: list[tuple[str, Path]]) -> list[RunFiles]:
    """Assign the sources in a directory's tree to runs."""
    by_kind: dict[str, list[Path]] = defaultdict(list)
    for kind, path in sources:
        by_kind[kind].append(path)
    own_sources = {kind: path for kind, path in sources if path == directory}
    run_directories = {
        path
        for kind, path in sources
        if path != directory and (kind == _LOG or (kind != _CHECKPOINTS and not _AUXILIARY_NAME.search(path.name)))
    }
    unique_sources = {kind: paths[0] for kind, paths in by_kind.items() if len(paths) == 1}
    if len(run_directories) <= 1 and len(unique_sources) == len(by_kind):
        return [RunFiles(directory, unique_sources)] if sources else []
    if own_sources.keys() - {_EVALUATIONS}:
        auxiliary_sources = {kind: path for kind, path in unique_sources.items() if path not in run_directories}
        return [RunFiles(directory, auxiliary_sources | own_sources)]
    by_child: dict[str, list[tuple[str, Path]]] = defaultdict(list)
    for kind, path in sources:
        if path != directory:
            by_child[path.relative_to(directory).parts[0]].append((kind, path))
    children = sorted(by_child, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return [run for child in children for run in _group_sources(directory / child, by_child[child])]


def load_run(files: RunFiles) -> Run:
    """Read a run. Each source adds the keys that the preferred ones lack.

    :raises ValueError: If no source can be read
    """
    progress: Progress | None = None
    saved, descriptions, errors = None, [], []
    for kind in filter(files.sources.__contains__, _KINDS):
        path = files.sources[kind]
        if kind == _MONITORS and progress is not None and len(progress.get_series(RETURN)):
            continue
        try:
            if kind == _CHECKPOINTS:
                saved = read_checkpoints(path)
                part, description = _add_learning_curve(saved), str(path)
            else:
                reader, description = _select_reader(kind, path)
                part = reader()
        except ValueError as error:
            errors.append(str(error))
            continue
        new_keys = [key for key in part.values if progress is None or progress.get_series(key).empty]
        if progress is None:
            progress = part
        elif new_keys and kind != _CHECKPOINTS:
            progress = progress.concatenate(part.select_keys(new_keys))
        elif kind != _CHECKPOINTS:
            continue
        descriptions.append(description)
    if progress is None:
        raise ValueError(" ".join(errors))
    env_id = read_env_id(_list_monitor_files(files.sources[_MONITORS])[0]) if _MONITORS in files.sources else None
    return Run(files, progress, descriptions, errors, saved, env_id)


def find_saved_models(files: RunFiles) -> list[SavedModel]:
    """Return the models in a run's directory and in its subdirectories, except in those that hold another run."""
    roots = {path.parent if path.is_file() else path for path in (files.root, files.path)}
    other_runs = {
        path for root in roots for pattern in ("progress.csv", EVENT_FILES) for path in root.glob(f"*/{pattern}")
    }
    subdirectories = {path for root in roots for path in root.iterdir() if path.is_dir()}
    directories = (subdirectories - {path.parent for path in other_runs}) | roots | set(files.sources.values())
    return read_saved_models(
        {path for each in directories for pattern in MODEL_PATTERNS for path in each.glob(pattern)}
    )


def _select_reader(kind: str, path: Path) -> tuple[Callable[[], Progress], str]:
    """Return a function that reads one source, and a description of that source."""
    if kind == _MONITORS:
        paths = _list_monitor_files(path)
        description = str(paths[0]) if len(paths) == 1 else f"{len(paths)} Monitor files in {path}"
        return partial(read_monitors, paths), description
    if kind == _EVALUATIONS:
        path = path / EVALUATIONS_FILE if path.is_dir() else path
        return partial(read_evaluations, path), str(path)
    if (path / "progress.csv").is_file():
        path = path / "progress.csv"
    if path.is_dir() or path.match(EVENT_FILES):
        return partial(read_events, path), f"the event files in {path}" if path.is_dir() else str(path)
    return partial(read_csv, path), str(path)


def _add_learning_curve(saved: CheckpointSummary) -> Progress:
    """Return the checkpoints' log, with the curve that ``learn`` has recorded if that has more returns."""
    timesteps, returns, lengths, entropies, stds, _ = LearningCurve.from_samples(saved.health.learning_curve)
    columns = {RETURN: returns, EPISODE_LENGTH: lengths, ENTROPY_LOSS: -entropies, STD: stds}
    curve = pd.DataFrame(columns, timesteps.astype(int))
    if curve[RETURN].count() <= len(saved.progress.get_series(RETURN)) or saved.progress.is_non_finite.any(axis=None):
        return saved.progress
    other_keys = [key for key in saved.progress.values if key not in curve]
    return saved.progress.select_keys(other_keys).concatenate(Progress(curve, np.isinf(curve)))
