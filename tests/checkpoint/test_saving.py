import errno
import io
import os
import re
import shutil
import threading
import warnings
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch as th
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe import NumericalError, SafeA2C, SafeDDPG, SafePPO, SafeSAC
from sb3_safe.checkpoint.atomic import write_atomically
from tests.helpers import (
    NAN,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    get_messages,
    get_sb3_class,
)
from tests.processes import run_forked_python


@contextmanager
def limit_file_size(size):
    """Python ignores SIGXFSZ, so a write past the limit fails as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("method", ["save", "save_replay_buffer"])
@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.9])
def test_full_disk_leaves_the_old_file_and_no_temporary_file(method, fraction):
    model = build_tiny_model("SAC").learn(32)
    getattr(model, method)("file")
    before = read_files()
    with (
        pytest.raises(OSError, match="earlier file is unchanged"),
        limit_file_size(int(fraction * len(*before.values()))),
    ):
        getattr(model, method)("file")
    assert read_files() == before


@pytest.mark.parametrize("kind", ["checkpoint", "statistics", "evaluation"])
def test_sb3_callbacks_save_atomically(kind):
    def train_with_limit(limit):
        model = build_tiny_model("PPO", VecNormalize(create_tracer_envs("PPO")))
        if kind == "statistics":
            model.save = lambda path: None
        callback = CheckpointCallback(16, ".", save_vecnormalize=True)
        if kind == "evaluation":
            callback = EvalCallback(
                VecNormalize(create_tracer_envs("PPO")), eval_freq=16, best_model_save_path=".", verbose=0
            )
        with limit_file_size(limit):
            model.learn(32, callback)

    train_with_limit(10**9)
    before = read_files()
    with pytest.warns(RuntimeWarning, match="too large"):
        train_with_limit(300)
    assert (
        before
        and read_files() == before
        and not any(
            re.search(rb"sb3_safe(?!\.json)", content) or b"partial" in content[:3000] for content in before.values()
        )
    )


def test_unpicklable_attribute_is_reported_and_the_old_file_is_unchanged():
    model = build_tiny_model("PPO")
    model.save("model")
    before, model.lock = read_files(), threading.Lock()
    with pytest.raises(TypeError, match="attribute 'lock' cannot be pickled"):
        model.save("model")
    model.policy.log_std.data[1] = NAN
    with pytest.raises(NumericalError, match=r"policy.log_std\[1\] is nan"):
        model.save("model", exclude=["lock"])
    assert read_files() == before


@pytest.mark.parametrize(
    "path", ["model", "lr0.001", "model.zip", "new/deep/model", "directory.d", Path("as path"), "link.zip"]
)
@pytest.mark.posix
def test_paths_follow_sb3_rules(path):
    def save_and_list_files(cls, root):
        (root / "directory.d").mkdir(parents=True)
        (root / "link.zip").symlink_to("real.zip")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            build_tiny_model("PPO", cls=cls).save(type(path)(root / path))
        return len(get_messages(caught, UserWarning)), {
            (item.relative_to(root), item.lstat().st_mode) for item in root.rglob("*")
        }

    assert save_and_list_files(None, Path("safe")) == save_and_list_files(get_sb3_class("PPO"), Path("sb3"))


def test_open_file_is_used_and_not_closed():
    model, file = build_tiny_model("PPO"), io.BytesIO()
    model.save(file)
    assert th.equal(flatten_weights(SafePPO.load(file)), flatten_weights(model)) and not file.closed


def test_next_save_removes_the_temporary_file_of_a_killed_save():
    script = """
import os, pathlib
from sb3_safe.checkpoint.atomic import replace_atomically
with replace_atomically(pathlib.Path("a.zip")) as temporary_path:
    temporary_path.touch()
    os._exit(0)
"""
    run_forked_python("-c", script)
    assert len(os.listdir()) == 1
    build_tiny_model("PPO").save("a")
    assert os.listdir() == ["a.zip"]


def fail_first_calls(function, failure_count, code=errno.EACCES):
    """Return ``function``, except that its first ``failure_count`` calls raise ``OSError``."""
    errors = [OSError(code, os.strerror(code))] * failure_count

    def fail_or_call(*args, **kwargs):
        if errors:
            raise errors.pop()
        return function(*args, **kwargs)

    return fail_or_call


@pytest.mark.parametrize(
    ("function", "failure_count", "code"),
    [
        ("chmod", 99, errno.EPERM),
        ("fsync", 99, errno.EINVAL),
        ("unlink", 99, errno.EACCES),
        ("replace", 2, errno.EACCES),
        ("replace", 99, errno.EACCES),
        ("replace", 99, errno.EBUSY),
    ],
)
def test_save_tolerates_unsupported_file_system_operations(function, failure_count, code):
    model = build_tiny_model("SAC")
    model.save("model")
    model.save_replay_buffer("buffer")
    model.learn(8)
    with (
        mock.patch(f"os.{function}", fail_first_calls(getattr(os, function), failure_count, code)),
        mock.patch("time.sleep"),
    ):
        model.save("model")
        model.save_replay_buffer("buffer")
    loaded = SafeSAC.load("model")
    loaded.load_replay_buffer("buffer")
    assert (loaded.num_timesteps, loaded.replay_buffer.pos) == (8, 4)


def test_file_in_a_read_only_directory_is_written_in_place(monkeypatch):
    model = build_tiny_model("PPO")
    model.save("model")
    inode = os.stat("model.zip").st_ino
    monkeypatch.setattr("os.access", lambda path, _: not os.path.isdir(path))
    model.learn(32).save("model")
    assert SafePPO.load("model").num_timesteps == 32 and os.stat("model.zip").st_ino == inode


def test_save_uses_full_fsync_on_macos():
    with mock.patch("sys.platform", "darwin"), mock.patch.dict("sys.modules", fcntl=(fcntl := mock.Mock())):
        fcntl.fcntl.side_effect = OSError(errno.ENOTSUP, "Not on this file system")
        write_atomically(Path("file"), b"content")
    assert fcntl.fcntl.call_args.args[1] is fcntl.F_FULLFSYNC and read_files() == {Path("file"): b"content"}


@pytest.mark.parametrize("name", ["x" * 251, "é" * 125])
def test_longest_file_name_can_be_saved(name):
    build_tiny_model("PPO").save(name)
    assert os.listdir() == [f"{name}.zip"]


def test_truncation_is_detected_at_any_offset():
    build_tiny_model("PPO").learn(32).save("model")
    content = Path("model.zip").read_bytes()
    for size in [*range(0, len(content), 499), len(content) - 1]:
        Path("truncated.zip").write_bytes(content[:size])
        with pytest.raises(ValueError, match="cut short" if size else "is empty"):
            SafePPO.load("truncated")


def test_damaged_zips_and_other_files_get_different_errors():
    build_tiny_model("PPO").save("model")
    content = bytearray(Path("model.zip").read_bytes())
    content[500] ^= 1
    Path("model.zip").write_bytes(content)
    Path("text.zip").write_text("hello")
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("notes.txt", "hello")
    for name, message in (("model", "damaged"), ("text", "not a model"), ("other", "not a model")):
        with pytest.raises(ValueError, match=message):
            SafePPO.load(name)


@pytest.mark.parametrize(
    ("saved", "cls"), [("SAC", SafePPO), ("RecurrentPPO", SafePPO), ("TQC", SafeSAC), ("DQN", SafeDDPG)]
)
def test_zip_of_another_algorithm_is_refused(saved, cls):
    build_tiny_model(saved).save("model")
    with pytest.raises(ValueError, match=f"holds a model of {saved}, which does not fit {cls.__name__}"):
        cls.load("model")


def test_zip_of_the_extracted_directory_names_the_cause():
    build_tiny_model("PPO").save("model")
    shutil.unpack_archive("model.zip", "model")
    shutil.make_archive("repacked", "zip", base_dir="model")
    with pytest.raises(ValueError, match="It has 'model/data': compress the files"):
        SafePPO.load("repacked")
    assert SafePPO.load(shutil.make_archive("repacked", "zip", "model")).num_timesteps == 0


def test_algorithms_with_the_same_policy_load_the_same_zips():
    build_tiny_model("PPO").save("model")
    assert SafeA2C.load("model", create_tracer_envs("PPO")).learn(32).num_timesteps == 32


def test_truncated_replay_buffer_is_detected():
    model = build_tiny_model("SAC").learn(16)
    model.save_replay_buffer("buffer")
    os.truncate("buffer.pkl", 5000)
    with pytest.raises(ValueError, match="cut short"):
        model.load_replay_buffer("buffer")
