"""Log files that receive each row atomically. Rows that cannot be written are buffered in memory."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from stable_baselines3.common.logger import CSVOutputFormat, HumanOutputFormat, JSONOutputFormat
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecMonitor

from sb3_safe.compat.patching import Patches
from sb3_safe.core.wrappers import Layer, iterate_layers

# Keyed by writer, since text can stay buffered across calls of learn.
_BACKLOGS: weakref.WeakKeyDictionary[object, Backlog] = weakref.WeakKeyDictionary()


def write_or_roll_back(file: io.RawIOBase, content: bytes, overwrite: bool = False) -> None:
    """Append to a file, or with ``overwrite`` replace its content. If the disk is full, the file is unchanged."""

    def write_all(part: bytes) -> None:
        while part:
            part = part[file.write(part) or 0 :]

    size = file.seek(0, os.SEEK_END)
    try:
        # Only the bytes past the current end need disk space, so they are written first.
        write_all(content[size:] if overwrite else content)
    except OSError:
        file.truncate(size)
        raise
    if overwrite:
        is_append_mode = "a" in getattr(file, "mode", "")
        file.truncate(0 if is_append_mode else len(content))
        file.seek(0)
        write_all(content if is_append_mode else content[:size])


class Backlog(io.StringIO):
    """Replaces a log file while a row is written, and buffers the text that has not reached the file."""

    def __init__(self, file: TextIO, newline: str) -> None:
        super().__init__(newline="\n")
        self.file, self._newline = file, newline
        self._overwrites_file, self._retry_size = False, 0.0
        self._file_copy: bytearray | None = None

    def enable_truncation_recovery(self) -> None:
        """Keep a copy of the file, and restore it if it is truncated, as by a second start of the same script."""
        self.write_to_file()
        if len(self._file_copy or b"") != (path := Path(self.file.name)).stat().st_size or self._file_copy is None:
            self._file_copy = bytearray(path.read_bytes())

    def _restore_if_truncated(self) -> None:
        if (
            self._file_copy
            and not self._overwrites_file
            and os.fstat(self.file.fileno()).st_size < len(self._file_copy)
        ):
            self.replace(self._file_copy.decode(self.file.encoding).replace(self._newline, "\n") + self.getvalue())

    def seek(self, position: int, whence: int = 0, /) -> int:
        """Load the whole file first: SB3 rewrites a CSV file from the start for each new column."""
        self._restore_if_truncated()
        if not self._overwrites_file:
            self.file.seek(0)
            self.replace(self.file.read() + self.getvalue())
        return super().seek(position, whence)

    def replace(self, text: str) -> None:
        """Make ``text`` the entire content of the file at the next write."""
        self.truncate(super().seek(0))
        self.write(text)
        self._overwrites_file, self._retry_size = True, 0

    def write_to_file(self, force: bool = True) -> None:
        """Write the buffered text to the file.

        :param force: Retry even if the text has grown by under 1% since a failure. Each attempt copies all the text.
        """
        self._restore_if_truncated()
        if not (self.tell() or self._overwrites_file) or (self.tell() < self._retry_size and not force):
            return
        self._retry_size = 1.01 * self.tell()
        self.file.flush()
        try:
            content = self.getvalue().replace("\n", self._newline).encode(self.file.encoding)
            write_or_roll_back(self.file.buffer.raw, content, self._overwrites_file)  # type: ignore[attr-defined]
        finally:
            self.file.seek(0, os.SEEK_END)
        if self._file_copy is not None:
            self._file_copy[0 if self._overwrites_file else len(self._file_copy) :] = content
        self.replace("")
        self._overwrites_file = False


def get_backlog(writer: object) -> Backlog | None:
    """Return the backlog of one of SB3's writers, if it owns a regular file."""
    if isinstance(writer, ResultsWriter):
        file, newline = vars(writer).get("file_handler"), "\n"
    elif isinstance(writer, (CSVOutputFormat, JSONOutputFormat, HumanOutputFormat)):
        file, newline = vars(writer).get("own_file", True) and vars(writer).get("file"), os.linesep
    else:
        return None
    existing = _BACKLOGS.get(writer)
    if existing and (file is existing.file or file is existing):
        return None if existing.file.closed else existing
    if not (isinstance(file, io.TextIOWrapper) and hasattr(file.buffer, "raw") and os.path.isfile(file.name)):
        return None
    _BACKLOGS[writer] = Backlog(file, newline)
    return get_backlog(writer)


@contextmanager
def redirect_to_backlog(writer: object) -> Iterator[None]:
    """Redirect one of the logger's writers to its backlog for the block, and then try to write that to the file."""
    if (backlog := get_backlog(writer)) is None:
        yield
        return
    with Patches() as patches:
        patches.set(writer, "file", backlog)
        yield
    backlog.write_to_file(force=False)


def get_file_monitors(env: Layer) -> list[Monitor | VecMonitor]:
    """Return the monitors among an env's wrappers that write a file."""
    return [
        each
        for each in iterate_layers(env)
        if isinstance(each, (Monitor, VecMonitor)) and get_backlog(each.results_writer)
    ]


def get_event_file(writer: object) -> tuple[Any, str] | None:
    """Return the ``GFile`` through which a TensorBoard writer's thread appends to a local file, and its path."""
    with suppress(AttributeError):
        file = writer.writer.file_writer.event_writer._general_file_writer  # type: ignore[attr-defined]
        if _is_tensorflow_file(file):
            return (file, file.name) if os.path.isfile(file.name) else None
        if file.fs_supports_append and file.write_started and os.path.isfile(file.filename):
            return file, file.filename
    return None


def _is_tensorflow_file(file: object) -> bool:
    """TensorBoard uses TensorFlow's ``GFile`` if that is installed, and otherwise its own, which has a ``filename``."""
    return not hasattr(file, "filename")


def reopen_for_append(file: Any) -> None:
    """Flush TensorFlow's ``GFile`` and put it in append mode. It would overwrite what ``EventBacklog`` appends."""
    if _is_tensorflow_file(file):
        try:
            file.close()
        finally:
            file.__init__(file.name, "ab")


class EventBacklog:
    """Wraps the ``write`` of an event file, where an error would permanently stop TensorBoard's thread.

    :ivar error: The last write error, while events are buffered
    """

    def __init__(self, path: str) -> None:
        self._path, self._events, self._retry_size = path, bytearray(), 0.0
        self.error: OSError | None = None

    def __call__(self, _: Callable[[bytes], None], event: bytes) -> None:
        self._events += event
        if len(self._events) >= self._retry_size:
            with suppress(OSError):
                self.write_to_file()

    def write_to_file(self) -> None:
        """Append the buffered events to the file."""
        if not self._events:
            return
        try:
            with open(self._path, "ab", buffering=0) as file:
                write_or_roll_back(file, bytes(self._events))
        except OSError as error:
            self.error, self._retry_size = error, 1.01 * len(self._events)
            raise
        self._events, self.error, self._retry_size = bytearray(), None, 0
