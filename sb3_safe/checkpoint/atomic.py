"""Atomic file replacement: the old file stays intact until the new one is on the disk."""

from __future__ import annotations

import errno
import io
import os
import platform
import re
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from sb3_safe.compat.patching import suspend_patches
from sb3_safe.core.health import warn

# Windows refuses a rename while a virus scanner or an indexer has the file open, or any file in the directory.
_RENAME_RETRY_DELAYS = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0, 1.0)
_SYNC_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
# The checksum of the target's name and the host's, the writer's process id, and a random suffix.
_TEMPORARY_NAME = re.compile(r"\.([0-9a-f]{8})\.(\d+)\.[0-9a-f]{8}\.part")
# A process on another host cannot be looked up, so its temporary file is stale after this long without a write.
_STALE_AFTER_SECONDS = 3600

# A path, and the function that receives the content instead when open_destination is given that path.
write_redirection: ContextVar[tuple[Path, Callable[[Path, bytes], None]] | None] = ContextVar(
    "write_redirection", default=None
)


def find_os_error(error: BaseException | None) -> OSError | None:
    """Return the ``OSError`` that caused ``error``, if any. torch reports a failed write as a ``RuntimeError``."""
    while error is not None and not (isinstance(error, OSError) and error.errno):
        error = error.__context__
    return error


def sync_to_disk(path: Path) -> None:
    """Flush a file, or a directory's entries, to the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
            if sys.platform == "darwin":
                import fcntl

                # There, fsync leaves the data in the drive's cache.
                with suppress(OSError):
                    fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a directory, and some network file systems cannot sync.
        if not path.is_dir() and error.errno not in _SYNC_UNSUPPORTED:
            raise


def rename_with_retries(source: Path, target: Path) -> None:
    """Rename a file or a directory, and retry on ``PermissionError`` for three seconds."""
    for delay in _RENAME_RETRY_DELAYS:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(delay)
    os.replace(source, target)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``path`` if the block succeeds and is deleted otherwise."""
    target = path.resolve()
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK) and os.access(target.parent, os.W_OK)):
        # A device or a pipe cannot be replaced, nor a file in a read-only directory. A read-only file must not be.
        yield path
        return
    # The target's own name may be as long as the file system allows.
    prefix = f"{zlib.crc32(os.fsencode(target.name + platform.node())):08x}"
    _delete_stale_files(target.parent, prefix)
    temporary_path = target.with_name(f".{prefix}.{os.getpid()}.{uuid.uuid4().hex[:8]}.part")
    try:
        try:
            yield temporary_path
            sync_to_disk(temporary_path)
        except Exception as error:
            if (cause := find_os_error(error)) is None:
                raise
            outcome = f"{cause.strerror}. Nothing was saved, and any earlier file is unchanged"
            raise OSError(cause.errno, outcome, str(path), getattr(cause, "winerror", None)) from error
        _replace_file(temporary_path, target)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _delete_stale_files(directory: Path, local_prefix: str) -> None:
    """Delete the temporary files that killed processes have left in ``directory``."""
    for path in directory.glob(".*.part"):
        if not (match := _TEMPORARY_NAME.fullmatch(path.name)):
            continue
        writer_has_exited = match[1] == local_prefix and not psutil.pid_exists(int(match[2]))
        with suppress(OSError):
            if writer_has_exited or time.time() - path.stat().st_mtime > _STALE_AFTER_SECONDS:
                path.unlink()


def _replace_file(temporary_path: Path, target: Path) -> None:
    # CIFS and WSL refuse chmod.
    with suppress(OSError):
        shutil.copymode(target, temporary_path)
    try:
        rename_with_retries(temporary_path, target)
    except OSError as error:
        cannot_rename = error.errno in (errno.EBUSY, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV)
        if not (cannot_rename or isinstance(error, PermissionError)):
            raise
        # A bind-mounted file, an object in a mounted store, or an open file on Windows can only be overwritten.
        shutil.copyfile(temporary_path, target)
        sync_to_disk(target)
    sync_to_disk(target.parent)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the content of ``path`` atomically, and create its directory if necessary."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def open_destination(path: Any, suffix: str, overwrite: bool = True) -> Iterator[Any]:
    """Yield an open file for one of SB3's savers. A path follows SB3's rules, and an open file is used as it is.

    :param overwrite: Whether a file that exists is replaced. If not, the content is discarded.
    """
    if not isinstance(path, (str, os.PathLike)):
        yield path
        return
    target = Path(path)
    while True:
        target = target if target.suffix else Path(f"{target}.{suffix}")
        if not target.is_dir():
            break
        warn(f"Path '{target}' is a folder. Will save instead to {target}_2")
        target = Path(f"{target}_2")
    if not target.parent.exists():
        warn(f"Path '{target.parent}' does not exist. Will create it.")
        target.parent.mkdir(parents=True, exist_ok=True)
    if (redirection := write_redirection.get()) and redirection[0] == target:
        yield (memory := io.BytesIO())
        redirection[1](target, memory.getvalue())
    elif target.exists() and not overwrite:
        warn_not_overwritten(target)
        yield io.BytesIO()
    else:
        with replace_atomically(target) as temporary_path, temporary_path.open("wb") as file:
            yield file


def warn_not_overwritten(path: object) -> None:
    """Warn that a save was skipped, because the model is not the one that the file at ``path`` was saved from."""
    warn(f"{path} was not overwritten: the last learn call was skipped, and this file's content was not restored.")


def save_atomically(owner: object, save: Callable[[str], None], path: str) -> None:
    """Wrap the ``save`` of an object that pickles itself directly over the old file, as ``VecNormalize`` does."""
    with replace_atomically(Path(path)) as temporary_path, suspend_patches(owner):
        save(str(temporary_path))
