"""A directory of numbered checkpoints, each with a manifest that lists its files and their checksums."""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from sb3_safe.checkpoint.atomic import find_os_error, rename_with_retries, sync_to_disk
from sb3_safe.checkpoint.full_disk import is_disk_full_error
from sb3_safe.checkpoint.resume.checksums import get_file_checksum
from sb3_safe.checkpoint.resume.migrations import FORMAT_VERSION, migrate_run
from sb3_safe.core.health import warn

_MANIFEST = "manifest.json"
# The manifest's name while a checkpoint's files are moved in or deleted one by one.
_INCOMPLETE_MANIFEST = ".incomplete-manifest.json"
_TEMPORARY_PREFIX = ".checkpoint-draft-"
_CHECKPOINT_NAME = re.compile(r"checkpoint-(\d{6}|[1-9]\d{6,})")
# The workers of a process that has just been killed may hold its lock for a moment.
_LOCK_TIMEOUT_SECONDS = 2
_CORRUPTION_ERRORS = (OSError, ValueError, KeyError, TypeError)
# The ``run`` entry of a manifest.
Run = dict[str, Any]


class Checkpoint(NamedTuple):
    """A checkpoint's directory, and its manifest's ``run`` in the current format."""

    path: Path
    run: Run


class _UnsupportedFormatError(Exception):
    pass


class CheckpointStore:
    """Deletes only its own temporary directories, and files that one of its manifests lists."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # A marker file in place of flock would outlive a killed job, and block its restart on another host.
        self._lock = FileLock(directory / ".lock", thread_local=False, fallback_to_soft=False)
        self._damaged_paths: set[Path] = set()
        # The sizes and modification times of the last verified checkpoint, so that a loop of calls skips its checksums.
        self._verified_metadata: object = None
        self._archived_bytes: int | None = None
        self._can_rename_directories = True
        # The highest number that this process has read or written. None until it has read the directory.
        self._known_number: int | None = None

    def lock(self) -> None:
        """Lock the directory, if its file system has locks. The kernel releases the lock when the process ends.

        :raises RuntimeError: If another process holds the lock
        """
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise RuntimeError(
                f"folder='{self.directory}' is in use by a live run. Stop that run, or pass another folder."
            ) from None
        except OSError as error:
            # File systems without locks report that with many different error numbers.
            if not (is_disk_full_error(error) or (self.directory.is_dir() and os.access(self.directory, os.W_OK))):
                raise

    def unlock(self) -> None:
        """Release the lock."""
        self._lock.release(force=True)

    def list_paths(self) -> list[Path]:
        """Return the checkpoints, intact or damaged, oldest first. Users' directories may have similar names."""
        paths = (path for path in self.directory.glob("checkpoint-*") if _CHECKPOINT_NAME.fullmatch(path.name))
        return sorted(filter(is_checkpoint, paths), key=_get_number)

    def _verify(self, path: Path) -> Checkpoint:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise _UnsupportedFormatError(
                f"{path} has format version {version}, which is newer than this sb3_safe. Upgrade it."
            )
        if _get_json_checksum(manifest["run"]) != manifest["checksum"]:
            raise ValueError(f"the checksum of {_MANIFEST} is wrong")
        if (metadata := _get_file_metadata(path, manifest["files"])) != self._verified_metadata:
            for name, checksum in manifest["files"].items():
                if get_file_checksum(path / name) != checksum:
                    raise ValueError(f"the checksum of {name} is wrong")
        if path.name.startswith("checkpoint"):
            self._verified_metadata = metadata
        return Checkpoint(path, migrate_run(manifest["run"], version, path))

    def get_newest(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, with a warning for each damaged one after it.

        :raises ValueError: If all checkpoints are damaged, or one has a newer format
        """
        paths, self._damaged_paths = self.list_paths(), set()
        self._known_number = max(map(_get_number, paths), default=0)
        for path in reversed(paths):
            checkpoints, errors = self.verify_all([path])
            if checkpoints:
                return checkpoints[0]
            self._damaged_paths.add(path)
            warn(" ".join([*errors, "Trying the checkpoint before it."]), RuntimeWarning)
        if paths:
            raise ValueError(f"Every checkpoint in {self.directory} is damaged. To start again, pass another folder.")
        return None

    def verify_all(self, paths: list[Path]) -> tuple[list[Checkpoint], list[str]]:
        """Return the intact checkpoints among ``paths``, and an error message for each damaged one."""
        checkpoints, errors = [], []
        for path in paths:
            try:
                checkpoints.append(self._verify(path))
            except _UnsupportedFormatError as error:
                raise ValueError(str(error)) from None
            except _CORRUPTION_ERRORS as error:
                # A live run may have deleted it meanwhile.
                if is_checkpoint(path):
                    errors.append(f"{path} is damaged ({error}).")
        return checkpoints, errors

    def add(self, run: Run, write_files: Callable[[Path], None], keep: int) -> None:
        """Add a checkpoint, which becomes visible only when all of it is on the disk.

        If the disk is full, older checkpoints are deleted, but never the last intact one.

        :param write_files: Writes the checkpoint's files into the given directory
        :param keep: How many checkpoints to keep
        :raises RuntimeError: If another process has added a checkpoint since :meth:`get_newest`
        """
        if not (self.directory / ".lock").exists():
            # The directory has been deleted.
            self.unlock()
            self.lock()
        older_paths = self.list_paths()
        number = max(map(_get_number, older_paths), default=0)
        is_unknown = self._known_number is not None and number > self._known_number
        if is_unknown and _read_file_list(older_paths[-1] / _MANIFEST) is not None:
            # Not every file system has locks, and some enforce them only within one host.
            raise RuntimeError(
                f"folder='{self.directory}' is in use by a live run, which has written {older_paths[-1].name}. "
                "This run stops, so that it overwrites none of that run's checkpoints."
            )
        self._delete_incomplete("checkpoint-*")
        number += 1
        while os.path.lexists(path := self.directory / f"checkpoint-{number:06d}"):
            number += 1
        while True:
            self._known_number = number
            try:
                with self._create(path, run) as temporary_directory:
                    write_files(temporary_directory)
                break
            except OSError as error:
                # EFBIG limits the size of one file, so deleting others does not help.
                if not is_disk_full_error(error) or error.errno == errno.EFBIG or not self._free_space():
                    raise
        self._verified_metadata = _get_file_metadata(path, _read_file_list(path / _MANIFEST) or ())
        intact_paths = [each for each in older_paths if each not in self._damaged_paths and each.exists()]
        oldest_kept_number = _get_number([*intact_paths, path][-keep:][0])
        for older_path in older_paths:
            if _get_number(older_path) < oldest_kept_number:
                _delete_checkpoint(older_path)

    def _free_space(self) -> bool:
        if len(paths := self.list_paths()) < 2 or (newest := self.get_newest()) is None:
            return False
        return any(_delete_checkpoint(path) for path in (*self._damaged_paths, *paths) if path != newest.path)

    def _delete_incomplete(self, pattern: str) -> None:
        """Delete the files of interrupted writes and deletions."""
        for path in self.directory.glob(f"{_TEMPORARY_PREFIX}*"):
            shutil.rmtree(path, ignore_errors=True)
        for manifest_path in self.directory.glob(f"{pattern}/{_INCOMPLETE_MANIFEST}"):
            _delete_checkpoint(manifest_path.parent)

    @contextmanager
    def _create(self, path: Path, run: Run) -> Iterator[Path]:
        """Yield an empty directory, which gets a manifest and becomes ``path`` if the block succeeds."""
        temporary_directory = self.directory / f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}"
        try:
            temporary_directory.mkdir(parents=True)
            yield temporary_directory
            files = {file.name: get_file_checksum(file) for file in sorted(temporary_directory.iterdir())}
            manifest = {"format_version": FORMAT_VERSION, "run": run, "files": files}
            manifest["checksum"] = _get_json_checksum(run)
            (temporary_directory / _MANIFEST).write_text(json.dumps(manifest, indent=1))
            for item in (*temporary_directory.iterdir(), temporary_directory):
                sync_to_disk(item)
            self._publish(temporary_directory, path, files)
            sync_to_disk(self.directory)
        except RuntimeError as error:
            raise find_os_error(error) or error from None
        finally:
            self._delete_incomplete(path.name)

    def _publish(self, source: Path, target: Path, file_names: Collection[str]) -> None:
        if self._can_rename_directories and not target.exists():
            try:
                return rename_with_retries(source, target)
            except OSError as error:
                if is_disk_full_error(error):
                    raise
                self._can_rename_directories = False
        # Mounted object stores cannot rename a directory, and some cannot rename a file.
        if any(os.path.lexists(target / name) for name in (*file_names, _MANIFEST)):
            raise FileExistsError(errno.EEXIST, "The directory has files that no manifest lists", str(target))
        target.mkdir(exist_ok=True)
        shutil.copyfile(source / _MANIFEST, target / _INCOMPLETE_MANIFEST)
        for name in (*file_names, _MANIFEST):
            shutil.move(source / name, target / name, shutil.copyfile)
            sync_to_disk(target / name)
        (target / _INCOMPLETE_MANIFEST).unlink()
        sync_to_disk(target)

    def _get_archive_path(self, call_index: int) -> Path:
        return self.directory / f"call-{call_index + 1:06d}"

    def archive(self, checkpoint: Checkpoint, max_bytes: float, required_names: Collection[str]) -> None:
        """Permanently keep the checkpoint that ended a call of ``learn``, without its replay buffer.

        :param max_bytes: The limit for all archives together
        :param required_names: The files to keep even if the limit is exceeded
        """
        run, existing = checkpoint.run, self.get_archive(checkpoint.run["call_index"])
        if existing and {**existing.run, "earlier_calls": run["earlier_calls"]} == run:
            return
        self.delete_archive(run["call_index"])
        if self._archived_bytes is None:
            self._archived_bytes = sum(file.stat().st_size for file in self.directory.glob("call-*/*"))
        names = [name for name in _read_file_list(checkpoint.path / _MANIFEST) or () if not name.startswith("replay_")]
        sizes = {name: (checkpoint.path / name).stat().st_size for name in names}
        if self._archived_bytes + sum(sizes.values()) > max_bytes:
            sizes = {name: size for name, size in sizes.items() if name in required_names}
        with self.create_archive(run) as temporary_directory:
            for name in sizes:
                shutil.copyfile(checkpoint.path / name, temporary_directory / name)
        self._archived_bytes += sum(sizes.values())

    def create_archive(self, run: Run) -> AbstractContextManager[Path]:
        """Yield an empty directory, which becomes the archive of ``run``'s call if the block succeeds."""
        return self._create(self._get_archive_path(run["call_index"]), {**run, "earlier_calls": []})

    def delete_archive(self, call_index: int) -> None:
        """Delete the archive of a call of ``learn``, if there is one."""
        _delete_checkpoint(self._get_archive_path(call_index))

    def get_archive(self, call_index: int) -> Checkpoint | None:
        """Return the archive of a call of ``learn``, if it is intact."""
        with suppress(*_CORRUPTION_ERRORS, _UnsupportedFormatError):
            return self._verify(self._get_archive_path(call_index))
        return None


def is_checkpoint(path: Path) -> bool:
    """Return whether ``path`` is a complete checkpoint of this package, even if it has been damaged since."""
    if os.path.exists(path / _INCOMPLETE_MANIFEST):
        return False
    has_main_files = all(os.path.exists(path / name) for name in ("state.pkl", "model.zip"))
    return has_main_files or _read_file_list(path / _MANIFEST) is not None


def _read_file_list(manifest_path: Path) -> list[str] | None:
    """Return the file names in a manifest, or None if it is missing, unreadable or another program's."""
    with suppress(*_CORRUPTION_ERRORS, AttributeError):
        manifest = json.loads(manifest_path.read_bytes())
        if {"format_version", "run", "checksum"} <= manifest.keys():
            return [Path(name).name for name in manifest["files"]]
    return None


def _delete_checkpoint(path: Path) -> bool:
    """Delete the files that the manifest in ``path`` lists, and then the directory if it is empty.

    :return: Whether they are all deleted. If not, a later save tries again.
    """
    manifest_path, incomplete_path = path / _MANIFEST, path / _INCOMPLETE_MANIFEST
    names = _read_file_list(manifest_path) or _read_file_list(incomplete_path)
    if names is None and not incomplete_path.exists():
        return False
    # A kill between two deletions must not leave what looks like a damaged checkpoint.
    with suppress(OSError):
        if not incomplete_path.exists():
            os.replace(manifest_path, incomplete_path)
    try:
        for name in (*(names or ()), _MANIFEST, _INCOMPLETE_MANIFEST):
            (path / name).unlink(missing_ok=True)
    except OSError:
        return False
    with suppress(OSError):
        path.rmdir()
    return True


def _get_number(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _get_file_metadata(directory: Path, file_names: Collection[str]) -> object:
    statuses = {directory / name: (directory / name).stat() for name in file_names}
    return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses.items()}


def _get_json_checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
