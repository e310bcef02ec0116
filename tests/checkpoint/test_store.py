import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from sb3_safe.checkpoint.resume.migrations import migrate_run
from sb3_safe.checkpoint.store import CheckpointStore
from tests.checkpoint.test_saving import fail_first_calls
from tests.helpers import ROOT


def add_checkpoint(store, number, keep=3, capacity=99, error_number=errno.ENOSPC):
    def write(directory):
        if len(read_numbers()) >= capacity:
            raise OSError(error_number, os.strerror(error_number))
        (directory / "file").write_text("content")

    store.add({"number": number}, write, keep)


def read_numbers():
    manifests = [json.loads(path.read_text()) for path in sorted(Path("run").glob("check*/manifest.json"))]
    return [manifest["run"]["number"] for manifest in manifests if "run" in manifest]


@pytest.fixture
def store():
    store = CheckpointStore(Path("run"))
    for number in range(3):
        add_checkpoint(store, number)
    yield store
    store.unlock()


@pytest.mark.parametrize(("capacity", "expected"), [(3, [1, 2, 3]), (2, [2, 3])])
def test_full_disk_deletes_old_checkpoints(store, capacity, expected):
    add_checkpoint(store, 3, capacity=capacity, error_number=errno.EDQUOT)
    assert read_numbers() == expected


@pytest.mark.parametrize(
    ("error_number", "expected"), [(errno.ENOSPC, [2]), (errno.EFBIG, [0, 1, 2]), (errno.EIO, [0, 1, 2])]
)
def test_last_checkpoint_is_kept_and_other_errors_delete_nothing(store, error_number, expected):
    with pytest.raises(OSError, match=os.strerror(error_number)):
        add_checkpoint(store, 3, capacity=0, error_number=error_number)
    assert read_numbers() == expected and not list(Path("run").glob(".check*"))


def test_full_disk_keeps_the_last_intact_checkpoint(store):
    Path("run/checkpoint-000003/file").write_text("damage")
    with pytest.warns(RuntimeWarning, match="damaged"), pytest.raises(OSError, match="No space"):
        add_checkpoint(store, 3, capacity=1)
    assert read_numbers() == [1]


def test_refused_rename_is_retried(store):
    with mock.patch("os.replace", fail_first_calls(os.replace, 2)):
        add_checkpoint(store, 3)
    assert read_numbers() == [1, 2, 3]


def test_checkpoint_with_an_open_file_on_windows_is_deleted_later(store):
    with mock.patch("pathlib.Path.unlink", side_effect=PermissionError):
        add_checkpoint(store, 3)
    assert read_numbers() == [1, 2, 3] and Path("run/checkpoint-000001/file").exists()
    add_checkpoint(store, 4)
    assert read_numbers() == [2, 3, 4] and not Path("run/checkpoint-000001").exists()


@pytest.mark.posix
@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_file_system_without_flock_leaves_no_marker_that_blocks_a_restart(error_number):
    with mock.patch("fcntl.flock", side_effect=OSError(error_number, "Not supported")):
        stores = [CheckpointStore(Path("run")) for _ in range(2)]
        for number, store in enumerate(stores):
            store.lock()
            add_checkpoint(store, number)
    assert read_numbers() == [0, 1]


def test_only_files_in_a_manifest_are_deleted(store):
    user_files = [Path("run", name) for name in ("checkpoint-000001/notes", "checkpoint-000005/file", "checkpoint-9/a")]
    user_files.append(Path("run/checkpoint-000004/manifest.json"))
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text('{"files": ["manifest.json"]}')
    for number in range(3, 7):
        add_checkpoint(store, number, keep=1)
    assert all(path.exists() for path in user_files) and not Path("run/checkpoint-000001/file").exists()
    assert store.list_paths() == [Path("run/checkpoint-000009")]


@pytest.mark.parametrize("can_rename_files", [True, False])
def test_store_works_without_directory_renames_and_survives_a_kill_at_any_move(can_rename_files, monkeypatch):
    def replace(source, target, replace=os.replace):
        if os.path.isdir(source) or not can_rename_files:
            raise OSError(errno.ENOTSUP, "Not supported")
        replace(source, target)

    def move(*args, move=shutil.move):
        snapshots.append(shutil.copytree("run", f"snapshot-{len(snapshots)}"))
        move(*args)

    snapshots, store = [], CheckpointStore(Path("run"))
    for name, function in (("os.replace", replace), ("os.rename", replace), ("shutil.move", move)):
        monkeypatch.setattr(name, function)
    for number in range(3):
        add_checkpoint(store, number, keep=1)
    assert read_numbers() == [2] and len(snapshots) == 6
    for snapshot in snapshots[4:6]:
        interrupted_store = CheckpointStore(Path(snapshot))
        assert interrupted_store.get_newest().run["number"] == 1
        add_checkpoint(interrupted_store, 9, keep=1)
        assert [path.name for path in Path(snapshot).glob("*check*")] == ["checkpoint-000003"]


def test_format_1_of_a_script_with_several_calls_is_migrated():
    path = ROOT / "tests/data/checkpoints-v1/checkpoint-000001"
    run = migrate_run(json.loads((path / "manifest.json").read_text())["run"] | {"starts": [0, 8, 24]}, 1, path)
    assert [(call["start"], call["end"]) for call in run["earlier_calls"]] == [(0, 8), (8, 24)]
    assert (run["call_index"], run["start"], run["timesteps"], run["settings"]) == (2, 24, 32, {"env": "Tracer"})
