"""Keeps training running while the disk is full, and resumes writing when space is available."""

from __future__ import annotations

import csv
import errno
import io
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.checkpoint.atomic import write_atomically, write_redirection
from sb3_safe.checkpoint.log_files import (
    Backlog,
    EventBacklog,
    get_backlog,
    get_event_file,
    get_file_monitors,
    redirect_to_backlog,
    reopen_for_append,
)
from sb3_safe.compat.patching import Patches
from sb3_safe.core.env_calls import call_in_envs, is_idle
from sb3_safe.core.env_restart import set_restart_hook
from sb3_safe.core.health import warn
from sb3_safe.core.wrappers import Layer

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WINDOWS_QUOTA_EXCEEDED = 1295
_MONITOR_POLL_SECONDS = 10.0
_RESTART_HOOK = "full_disk"


def is_disk_full_error(error: OSError) -> bool:
    """Return whether a write failed for lack of disk space."""
    return error.errno in _DISK_FULL_ERRNOS or getattr(error, "winerror", None) == _WINDOWS_QUOTA_EXCEEDED


def _get_disk_full_reason(error: Exception) -> str | None:
    """Return the system's message if ``error`` means that the disk is full, and otherwise None."""
    if isinstance(error, OSError):
        return str(error.strerror).partition(". ")[0] if is_disk_full_error(error) else None
    if type(error).__module__.startswith("tensorflow."):
        # The errors of TensorFlow's GFile have no errno, but contain its text.
        return next((reason for reason in map(os.strerror, _DISK_FULL_ERRNOS) if reason in str(error)), None)
    return None


def get_best_model_path(callback: EvalCallback) -> Path | None:
    """Return the path to which a callback saves its best model, or None."""
    directory = callback.best_model_save_path
    return None if directory is None else Path(directory, "best_model.zip")


class FullDisk:
    """Makes SB3's logger, monitors and callbacks tolerate a full disk, with one warning.

    Log rows, evaluations and the best model are buffered in memory. A periodic checkpoint is skipped.
    """

    def __init__(self) -> None:
        self._has_warned = False
        self._pending_files: dict[Path, bytes] = {}
        self._event_backlogs: weakref.WeakKeyDictionary[object, EventBacklog] = weakref.WeakKeyDictionary()
        self._writers: list[object] = []
        self._envs: list[VecEnv] = []
        self._last_poll_time = 0.0

    @contextmanager
    def tolerate_full_disk(self, description: str) -> Iterator[None]:
        """Suppress a disk-full error in the block. The first one gives a warning that contains ``description``."""
        try:
            yield
        except Exception as error:
            if (reason := _get_disk_full_reason(error)) is None:
                raise
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"No {description} could be written: {reason}. Existing files are intact, and training continues. "
                    "Writing resumes when space is available.",
                    RuntimeWarning,
                )

    def write(self, path: Path, content: bytes) -> None:
        """Replace a file atomically, now or when space is available."""
        self._pending_files.pop(path, None)
        pending = {path: content}
        with self.tolerate_full_disk(str(path)):
            write_atomically(path, content)
            pending = {}
        self._pending_files |= pending

    def read(self, path: Path) -> bytes | None:
        """Return a file's buffered or stored content, or None."""
        return self._pending_files.get(path) or (path.read_bytes() if path.is_file() else None)

    def attach(self, patches: Patches, logger: Logger, callbacks: Iterable[BaseCallback], env: VecEnv | None) -> None:
        """Protect the files of these objects until ``patches`` is undone and :meth:`detach` is called."""
        envs = [env] if env is not None else []
        self._writers = list(logger.output_formats)
        for writer in self._writers:
            for name in ("write", "write_sequence"):
                if hasattr(writer, name) and hasattr(writer, "__dict__"):
                    patches.wrap(writer, name, partial(self._write_log, patches, writer))
            self._buffer_events(patches, writer)
        for callback in callbacks:
            if isinstance(callback, (EvalCallback, CheckpointCallback)):
                best_path = get_best_model_path(callback) if isinstance(callback, EvalCallback) else None
                patches.wrap(callback, "on_step", partial(self._run_callback_step, callback, best_path, Patches()))
            if isinstance(callback, EvalCallback) and isinstance(callback.eval_env, VecEnv):
                envs.append(callback.eval_env)
        self._envs = envs
        self._poll_monitors(_protect_monitors)
        for monitored_env in self._envs:
            set_restart_hook(monitored_env, _RESTART_HOOK, _protect_restarted_env, [None] * monitored_env.num_envs)

    def detach(self) -> None:
        """Try to write all buffered data, and remove the patches from the monitors."""
        for env in self._envs:
            set_restart_hook(env, _RESTART_HOOK, None)
        try:
            self._poll_monitors(_release_monitors)
            for buffered in filter(None, (*map(get_backlog, self._writers), *self._event_backlogs.values())):
                with suppress(FileNotFoundError), self.tolerate_full_disk("log"):
                    buffered.write_to_file()
            self._retry_files()
        finally:
            self._writers, self._envs = [], []

    def _retry_files(self) -> None:
        for path, content in list(self._pending_files.items()):
            self.write(path, content)

    def _poll_monitors(self, function: Callable[[Layer], list[OSError | None]]) -> None:
        """Collect the monitors' errors with ``function``, and stop polling the envs that have no monitor file."""
        self._last_poll_time = time.monotonic()
        for env in list(self._envs):
            reports: list[OSError | None] = []
            # A dead worker is reported by the next step.
            with suppress(Exception):
                if function is _protect_monitors or is_idle(env):
                    reports = [report for each in call_in_envs(env, function) for report in each]
                else:
                    reports = function(env)
            if not reports:
                self._envs.remove(env)
            for error in filter(None, reports):
                with self.tolerate_full_disk("Monitor file"):
                    raise error

    def retry_writes(self) -> None:
        """Try to write the buffered files, and periodically collect the errors of the monitors."""
        self._retry_files()
        if time.monotonic() - self._last_poll_time > _MONITOR_POLL_SECONDS and all(map(is_idle, self._envs)):
            self._poll_monitors(_protect_monitors)

    def _buffer_events(self, patches: Patches, writer: object) -> EventBacklog | None:
        if (event_file := get_event_file(writer)) is None:
            return None
        file, path = event_file
        events = self._event_backlogs.setdefault(file, EventBacklog(path))
        if "write" not in vars(file):
            with self.tolerate_full_disk("TensorBoard file"):
                reopen_for_append(file)
            patches.wrap(file, "write", events)
        return events

    def _write_log(
        self, patches: Patches, writer: object, write: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        # A resume opens another event file.
        events = self._buffer_events(patches, writer)
        with self.tolerate_full_disk("log"), redirect_to_backlog(writer):
            write(*args, **kwargs)
            if events and events.error:
                raise events.error.with_traceback(None)

    def _save_evaluations(
        self, callback: EvalCallback, savez: Callable[..., None], /, file: object, *args: object, **kwargs: object
    ) -> None:
        """Wrap ``np.savez``. A call for any other ``file`` than the callback's ``log_path`` is passed on unchanged."""
        if file is not callback.log_path or not isinstance(file, (str, os.PathLike)):
            savez(file, *args, **kwargs)
        else:
            savez(content := io.BytesIO(), *args, **kwargs)
            self.write(Path(f"{os.fspath(file).removesuffix('.npz')}.npz"), content.getvalue())
            self._retry_files()

    def _run_callback_step(
        self, callback: BaseCallback, best_path: Path | None, step_patches: Patches, on_step: Callable[[], bool]
    ) -> bool:
        # EvalCallback has no method that writes its file, and np.savez truncates a file before it writes.
        if isinstance(callback, EvalCallback) and callback.log_path is not None and not step_patches.reapply():
            step_patches.wrap(np, "savez", partial(self._save_evaluations, callback))
        token = write_redirection.set((best_path, self.write) if best_path else None)
        try:
            # A scheduler redirects stdout to a file, and a failed print would abort an evaluation.
            with redirect_stdout(_BestEffortStream(sys.stdout)) if self._has_warned and sys.stdout else nullcontext():  # type: ignore[type-var]
                return on_step()
        except OSError:
            with self.tolerate_full_disk(f"file of {type(callback).__name__}"):
                raise
            return True
        finally:
            step_patches.suspend()
            write_redirection.reset(token)


class _BestEffortStream:
    """A stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)


class _MonitorBuffer:
    """Receives a monitor's rows in its process. It records the error for the parent, which warns only once."""

    def __init__(self, writer: ResultsWriter, backlog: Backlog) -> None:
        self.patches, self._backlog = Patches(), backlog
        self.error: OSError | None = None
        self.patches.set(writer.logger, "writer", csv.writer(self, writer.logger.writer.dialect))

    def write(self, row: str) -> None:
        self._backlog.write(row)
        self.write_to_file(force=False)

    def write_to_file(self, force: bool = True) -> None:
        try:
            self._backlog.write_to_file(force)
        except OSError as error:
            if not is_disk_full_error(error):
                raise
            self.error = error.with_traceback(None)


_MONITOR_BUFFERS: dict[object, _MonitorBuffer] = {}


def _protect_monitors(env: Layer) -> list[OSError | None]:
    """Protect each monitor that is not yet protected, and return the last error of each."""
    writers = [monitor.results_writer for monitor in get_file_monitors(env) if monitor.results_writer]
    for writer in writers:
        if writer not in _MONITOR_BUFFERS and (backlog := get_backlog(writer)):
            _MONITOR_BUFFERS[writer] = _MonitorBuffer(writer, backlog)
    return [_MONITOR_BUFFERS[writer].error for writer in writers]


def _protect_restarted_env(env: Layer, _: None) -> None:
    _protect_monitors(env)


def _release_monitors(env: Layer) -> list[OSError | None]:
    """Remove the protection, try to write the buffered rows, and return the last error of each monitor."""
    errors = []
    for monitor in get_file_monitors(env):
        if monitor_buffer := _MONITOR_BUFFERS.pop(monitor.results_writer, None):
            monitor_buffer.patches.undo()
            monitor_buffer.write_to_file()
            errors.append(monitor_buffer.error)
    return errors
