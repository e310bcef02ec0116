"""Continues the TensorBoard run of an earlier attempt."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat

_EVENT_FILES = "events.out.tfevents.*"
_EMPTY_EVENT_FILE_BYTES = 100


def get_tensorboard_directory(logger: Logger) -> str | None:
    """Return the absolute path or the URL that the logger's events go to."""
    return next((_normalize_location(writer.log_dir) for writer in _get_writers(logger)), None)


def continue_tensorboard(logger: Logger, previous: str | None, last_step: int | None, is_numbered: bool) -> None:
    """Write to an earlier attempt's directory if SB3 has merely numbered a new one, and otherwise copy its events.

    :param previous: That attempt's directory
    :param last_step: Its events after this timestep are discarded. None if nothing more will be trained.
    :param is_numbered: Whether SB3 chose the directory, as in PPO_1 and PPO_2
    """
    for writer in _get_writers(logger):
        current = _normalize_location(writer.log_dir)
        source = previous or current
        writer.close()
        for file in Path(current).glob(f"{_EVENT_FILES}.{os.getpid()}.*"):
            if file.stat().st_size < _EMPTY_EVENT_FILE_BYTES:
                file.unlink()
        if is_numbered and source.rpartition("_")[0] == current.rpartition("_")[0]:
            with suppress(OSError):
                os.rmdir(current)
            writer.log_dir = logger.dir = source
        elif not _is_url(current):
            for file in Path(source).glob(_EVENT_FILES):
                if not Path(current, file.name).exists():
                    shutil.copyfile(file, Path(current, file.name))
        if last_step is not None:
            _reopen_writer(writer, last_step + 1)


def _get_writers(logger: Logger) -> list[Any]:
    return [each.writer for each in logger.output_formats if isinstance(each, TensorBoardOutputFormat)]


def _is_url(location: object) -> bool:
    return "://" in str(location)


def _normalize_location(location: str) -> str:
    return location if _is_url(location) else os.path.realpath(location)


def _reopen_writer(writer: Any, first_step: int) -> None:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    # Event files are read in the order of their names, which start with the second of their creation.
    if _is_url(writer.log_dir):
        time.sleep(1 - time.time() % 1)
    while any(Path(writer.log_dir).glob(f"events.out.tfevents.{int(time.time()):010d}.*")):
        time.sleep(0.05)
    type(writer).__init__(writer, writer.log_dir)
    # A START event discards the events from its step on. One of TensorBoard's readers ignores the first one.
    for _ in range(2):
        writer.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), first_step)
