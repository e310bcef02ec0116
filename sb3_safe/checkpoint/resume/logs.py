"""Continues the log files from a checkpoint, after the script has truncated them or created new ones."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import CSVOutputFormat, Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.checkpoint.full_disk import FullDisk
from sb3_safe.checkpoint.log_files import get_backlog, get_file_monitors
from sb3_safe.checkpoint.resume.checksums import SCALAR_TYPES
from sb3_safe.checkpoint.resume.tensorboard import get_tensorboard_directory
from sb3_safe.checkpoint.store import Checkpoint
from sb3_safe.core.env_calls import call_in_envs
from sb3_safe.core.types import StateDict
from sb3_safe.core.wrappers import Layer

# SB3 counts these from the start of each call of learn.
_COUNTER_KEYS = ("time/iterations", "time/time_elapsed")


class LogFiles:
    """The files of the logger and the monitors, during one call of ``learn``.

    :param get_envs: Returns the training env and the evaluation envs, by names that can be part of a file name
    :ivar paths: The files, by the names of their copies in a checkpoint
    :ivar rollout_count: How many rollouts this call has completed
    """

    def __init__(self, logger: Logger, get_envs: Callable[[], Mapping[str, VecEnv]], disk: FullDisk) -> None:
        self._logger, self._get_envs, self._disk = logger, get_envs, disk
        self._monitor_copy_names: dict[str, list[list[str]]] = {}
        self._counter_offsets, self._started_at = [0, 0], time.monotonic()
        self.paths: dict[str, str] = {}
        self.rollout_count = 0
        self.refresh()
        self.mark()

    def dump(self, dump: Callable[..., None], *args: object, **kwargs: object) -> None:
        """Wrap ``logger.dump``."""
        for key, offset in zip(_COUNTER_KEYS, self._counter_offsets, strict=True):
            if offset and self._logger.name_to_value.get(key) is not None:
                self._logger.name_to_value[key] += offset
        dump(*args, **kwargs)
        self._rows_since_mark += 1

    def mark(self) -> None:
        """Record the point that the next checkpoint describes."""
        logger = self._logger
        self._rows_since_mark, self._rollout_count_at_mark = 0, self.rollout_count
        self._pending = logger.name_to_value.copy(), logger.name_to_excluded.copy(), logger.name_to_count.copy()

    def refresh(self) -> None:
        """Find the files, and repair any that another process has truncated. The envs must be idle."""
        for writer in self._logger.output_formats:
            if (path := _track_file(writer)) is not None:
                self.paths[f"log-{Path(path).name}"] = os.path.abspath(path)
        for name, env in self._get_envs().items():
            self._monitor_copy_names[name] = copy_names = []
            for index, paths in enumerate(call_in_envs(env, _track_monitor_files)):
                copy_names.append([f"log-monitor-{name}-{index}-{depth}.txt" for depth in range(len(paths))])
                self.paths.update(zip(copy_names[-1], paths, strict=True))

    def refill_truncated(self, checkpoint: Checkpoint) -> None:
        """Refill the files of another run that this script truncated when it opened them."""
        for name, path in checkpoint.run["logs"].items():
            with suppress(OSError):
                if path in self.paths.values() and os.path.getsize(path) < (checkpoint.path / name).stat().st_size:
                    shutil.copyfile(checkpoint.path / name, path)

    def write(self, directory: Path) -> StateDict:
        """Copy the files into a checkpoint, and return the logger's entries for ``state.pkl``."""
        for name, path in self.paths.items():
            with suppress(FileNotFoundError):
                shutil.copyfile(path, directory / name)
        (values, excluded, counts), (iterations, seconds) = self._pending, self._counter_offsets
        return {
            "pending_logs": {
                key: (value, excluded[key])
                for key, value in values.items()
                if isinstance(value, SCALAR_TYPES) and key in excluded
            },
            "pending_counts": dict(counts),
            "clocks": [iterations + self._rollout_count_at_mark, seconds + int(time.monotonic() - self._started_at)],
            "extra_log_rows": self._rows_since_mark,
            "tensorboard": get_tensorboard_directory(self._logger),
        }

    def restore(self, directory: Path, state: StateDict, is_finished: bool) -> bool:
        """Restore the files from a checkpoint, and return whether it had any.

        :param is_finished: If not, the rows after the checkpoint's timestep are dropped, since they will be repeated
        """
        for writer in self._logger.output_formats:
            if not (log := get_backlog(writer)) or not (copy := directory / f"log-{Path(log.file.name).name}").exists():
                continue
            lines = copy.read_text(log.file.encoding).splitlines(keepends=True)
            if not _can_replace(log.file, "".join(lines)):
                continue
            if not is_finished and copy.suffix in (".csv", ".json"):
                header_count = 1 if copy.suffix == ".csv" else 0
                del lines[max(len(lines) - state["extra_log_rows"], header_count) :]
            log.replace("".join(lines))
            if isinstance(writer, CSVOutputFormat):
                writer.keys = lines[0].rstrip("\n").split(",") if lines else []
            with self._disk.tolerate_full_disk("log"):
                log.write_to_file()
        for name, names_by_env in self._monitor_copy_names.items():
            copies = [[directory / copy_name for copy_name in names] for names in names_by_env]
            if any(copies):
                call_in_envs(self._get_envs()[name], _restore_monitor_files, copies)
        for key, (value, excluded) in state["pending_logs"].items():
            self._logger.record(key, value, excluded)
        self._logger.name_to_count.update(state["pending_counts"])
        self._counter_offsets = state["clocks"]
        return any(directory.glob("log-*"))


def _can_replace(file: Any, stored_text: str) -> bool:
    """Return whether ``stored_text`` can replace a file's content without deleting rows that others have written."""
    lines, stored_lines = Path(file.name).read_text(file.encoding).splitlines(), stored_text.splitlines()
    if "a" in file.mode:
        return lines == stored_lines[: len(lines)]
    # This process has truncated the file, and has since written only what it wrote in the stored run too.
    return len(lines) <= len(stored_lines)


def _track_file(writer: object) -> str | None:
    if (log := get_backlog(writer)) is None:
        return None
    with suppress(OSError):
        log.enable_truncation_recovery()
    return log.file.name


def _track_monitor_files(env: Layer) -> list[str]:
    return list(filter(None, (_track_file(monitor.results_writer) for monitor in get_file_monitors(env))))


def _restore_monitor_files(env: Layer, copies: list[Path]) -> None:
    for monitor, copy in zip(get_file_monitors(env), copies, strict=False):
        if not (copy.exists() and monitor.results_writer and (log := get_backlog(monitor.results_writer))):
            continue
        stored_text = copy.read_bytes().decode(log.file.encoding)
        if not _can_replace(log.file, stored_text):
            continue
        if stored_text.startswith("#"):
            header, columns, *_ = stored_text.splitlines()
            if columns.split(",") != list(monitor.results_writer.logger.fieldnames):
                continue
            monitor.t_start = json.loads(header[1:])["t_start"]
        log.replace(stored_text)
        # On a full disk, the next row retries.
        with suppress(OSError):
            log.write_to_file()
