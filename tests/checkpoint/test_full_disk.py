import errno
import os
import resource
import subprocess
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.logger import KVWriter, Logger, configure
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_safe import AutoResumeCallback, SafeSubprocVecEnv
from sb3_safe.checkpoint.full_disk import _MONITOR_BUFFERS
from tests.checkpoint.test_saving import limit_file_size
from tests.helpers import ROOT, CallAt, Tracer, build_tiny_model, create_tracer_envs, get_messages

LIMITS = resource.getrlimit(resource.RLIMIT_FSIZE)


def set_file_size_limit(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (LIMITS[0] if size is None else size, LIMITS[1]))


def train_through_full_disk(fill_disk, free_disk, resume):
    """Train with all writers. The disk is full from step 10 to 50 of 80, and the best evaluation is at step 32."""

    def create_env(file=None, **settings):
        return VecNormalize(VecMonitor(DummyVecEnv([lambda: Tracer(**settings)]), file))

    model = build_tiny_model("SAC", create_env("logs/0", length=2), learning_starts=20)
    model.set_logger(configure("logs", ["csv", "json", "log", "tensorboard"]))
    eval_env = create_env(length=1, faults=lambda step: {"reward": -abs(step - 4.0)})
    evaluation = EvalCallback(eval_env, None, None, 1, 8, "logs", "logs", verbose=0)

    def check_files_and_free_space(_):
        # The files are intact while the disk is full.
        assert len(np.load("logs/evaluations.npz")["timesteps"]) < 6 and SAC.load("logs/best_model").num_timesteps == 8
        assert not pd.read_csv("logs/progress.csv")["time/total_timesteps"].isna().any()
        free_disk()

    callbacks = [evaluation, CheckpointCallback(20, "saves", save_replay_buffer=True, save_vecnormalize=True)]
    callbacks += [
        CallAt(10, lambda _: fill_disk()),
        CallAt(50, check_files_and_free_space),
        *[AutoResumeCallback("run", 8)] * resume,
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(80, callbacks, log_interval=2)
    (warning,) = get_messages(caught, RuntimeWarning)
    assert "training continues" in warning and SAC.load("logs/best_model").num_timesteps == 32
    assert np.load("logs/evaluations.npz")["timesteps"].tolist() == list(range(8, 81, 8))
    steps = sorted([*range(4, 81, 4), *range(8, 81, 8)])
    for log in (pd.read_csv("logs/progress.csv"), pd.read_json("logs/progress.json", lines=True)):
        assert log["time/total_timesteps"].tolist() == steps and log["train/n_updates"].max() > 50
    assert Path("logs/log.txt").read_text().count("total_timesteps") == len(steps)
    assert [event.step for event in EventAccumulator("logs").Reload().Scalars("time/fps")] == list(range(4, 81, 4))
    assert load_results("logs")["l"].tolist() == [2] * 40
    assert {path.name.split("_")[-2] for path in Path("saves").iterdir()} == {"60", "80"}
    assert not list(Path().rglob("*.part"))
    assert model.env.venv.results_writer not in _MONITOR_BUFFERS and "on_step" not in vars(evaluation)


@pytest.mark.parametrize(("size", "resume"), [(0, False), (700, True)])
def test_no_output_is_lost_under_a_file_size_limit(size, resume):
    with limit_file_size(LIMITS[0]):
        train_through_full_disk(lambda: set_file_size_limit(size), lambda: set_file_size_limit(None), resume)


def check_full_tmpfs():
    def fill_disk():
        with open("filler", "wb", buffering=0) as filler, pytest.raises(OSError, match="No space"):
            while filler.write(bytes(4096)):
                pass

    train_through_full_disk(fill_disk, Path("filler").unlink, resume=True)
    # Then leave space for 2.6 checkpoints.
    os.mkdir("small")
    os.chdir("small")
    build_tiny_model("SAC").learn(16, AutoResumeCallback("run", 999))
    fill_disk()
    os.truncate("filler", os.path.getsize("filler") - int(1.6 * sum(p.stat().st_size for p in Path().glob("run/*/*"))))
    warnings.simplefilter("error", RuntimeWarning)
    build_tiny_model("SAC").learn(96, AutoResumeCallback("run", 16))
    assert sorted(path.name for path in Path("run").glob("check*")) == ["checkpoint-000005", "checkpoint-000006"]


def test_no_output_is_lost_on_a_full_tmpfs():
    mount = "mkdir -p disk && mount -t tmpfs -o size=4m tmpfs disk && cd disk"
    if subprocess.run(f"unshare -Urm sh -c '{mount}'", shell=True, capture_output=True).returncode:
        pytest.skip("A tmpfs cannot be mounted here.")
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import {__name__} as test; test.check_full_tmpfs()"
    command = ["unshare", "-Urm", "sh", "-c", f'{mount} && "$0" -c "$1"', sys.executable, script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("vec_env", [SubprocVecEnv, SafeSubprocVecEnv])
def test_monitors_in_workers_tolerate_a_full_disk(vec_env):
    def limit_disk(step):
        set_file_size_limit(100 if 4 < step < 24 else None)
        return {}

    env = vec_env([lambda i=i: Monitor(Tracer(faults=limit_disk, length=2), f"logs/{i}") for i in range(2)], "fork")
    try:
        with pytest.warns(RuntimeWarning, match="No Monitor file") as caught:
            build_tiny_model("A2C", env).learn(64)
    finally:
        env.close()
    assert len(get_messages(caught, RuntimeWarning)) == 1 and load_results("logs")["l"].tolist() == [2] * 32


@pytest.mark.filterwarnings("ignore::sb3_safe.FaultWarning")
def test_monitor_of_a_restarted_worker_tolerates_a_full_disk():
    def limit_disk(step):
        set_file_size_limit(10 if 8 < step < 16 else None)
        return {}

    env = SafeSubprocVecEnv([lambda: Monitor(Tracer(faults=limit_disk, length=2), "logs/0")], "fork")
    with pytest.warns(RuntimeWarning, match="No Monitor file"):
        model = build_tiny_model("A2C", env).learn(32, CallAt(4, lambda _: env.processes[0].kill()))
    env.close()
    assert model.health.counts == {"worker": 1} and len(load_results("logs")) == 15


@pytest.mark.filterwarnings("ignore:No .* could be written")
def test_rows_stay_buffered_across_learn_calls():
    model = build_tiny_model("PPO")
    model.set_logger(configure("logs", ["csv"]))
    model.learn(32)
    with limit_file_size(0):
        model.learn(32, reset_num_timesteps=False)
    model.learn(32, reset_num_timesteps=False)
    assert pd.read_csv("logs/progress.csv")["time/total_timesteps"].tolist() == [32, 64, 96]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_learn_that_starts_on_a_full_disk_skips_tensorboard():
    model = build_tiny_model("PPO", tensorboard_log="board").learn(32)
    with limit_file_size(0), pytest.warns(RuntimeWarning, match="No TensorBoard file"):
        model.learn(32, reset_num_timesteps=False)
    model.learn(32, reset_num_timesteps=False)
    assert sorted(event.step for event in EventAccumulator("board/PPO_1").Reload().Scalars("time/fps")) == [32, 96]


class TensorFlowError(Exception):
    __module__ = "tensorflow.python.framework.errors_impl"


class TensorFlowFile:
    """Like TensorFlow's ``GFile``, it opens lazily, buffers, keeps its own offset, and raises no ``OSError``."""

    def __init__(self, name, mode):
        self.name, self.mode, self.file, self.buffer = name, mode, None, b""

    def write(self, content):
        self.buffer += content

    def flush(self):
        content, self.buffer = self.buffer, b""
        try:
            self.file = self.file or open(self.name, self.mode, buffering=0)  # noqa: SIM115
            self.file.write(content)
        except OSError as error:
            raise TensorFlowError(f"{self.name}; {error.strerror}") from None

    def close(self):
        self.flush()
        self.file.close()


@pytest.fixture
def mock_tensorflow(monkeypatch):
    gfile = SimpleNamespace(GFile=TensorFlowFile, makedirs=lambda path: os.makedirs(path, exist_ok=True))
    monkeypatch.setattr(
        "tensorboard.summary.writer.event_file_writer.tf", SimpleNamespace(io=SimpleNamespace(gfile=gfile))
    )


def test_no_event_is_lost_or_overwritten_with_tensorflows_file(mock_tensorflow):
    model = build_tiny_model("PPO")
    model.set_logger(configure("board", ["tensorboard"]))
    callbacks = [CallAt(20, lambda _: set_file_size_limit(10)), CallAt(60, lambda _: set_file_size_limit(None))]
    with limit_file_size(LIMITS[0]), pytest.warns(RuntimeWarning, match="File too large"):
        model.learn(160, callbacks)
    # After learn, the file's own write is in use again.
    model.logger.record("time/fps", 1)
    model.logger.dump(999)
    model.logger.close()
    steps = [event.step for event in EventAccumulator("board").Reload().Scalars("time/fps")]
    assert steps == [32, 64, 96, 128, 160, 999]


def test_only_the_evaluations_file_is_redirected_and_log_path_is_unchanged():
    def save_arrays(_):
        assert evaluation.log_path is log_path and np.savez is savez
        np.savez(f"{log_path}-copy", values=[1])
        with limit_file_size(0), pytest.raises(OSError, match="too large"):
            np.savez(file="other", values=[1])

    evaluation = EvalCallback(create_tracer_envs("PPO"), eval_freq=4, n_eval_episodes=1, log_path="logs", verbose=0)
    log_path, savez = evaluation.log_path, np.savez
    build_tiny_model("PPO").learn(32, [evaluation, CallAt(6, save_arrays)])
    assert sorted(os.listdir("logs")) == ["evaluations-copy.npz", "evaluations.npz"] and np.savez is savez


def test_evaluation_completes_when_stdout_is_full():
    with open("/dev/full", "w", buffering=1) as output, redirect_stdout(output):
        stop = StopTrainingOnRewardThreshold(0)
        evaluation = EvalCallback(create_tracer_envs("PPO"), stop, eval_freq=20, best_model_save_path=".")
        model = build_tiny_model("PPO")
        model.set_logger(configure(None, ["stdout"]))
        with pytest.warns(RuntimeWarning, match="No space"):
            model.learn(128, evaluation)
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
    assert model.num_timesteps == 40 and Path("best_model.zip").exists()


def test_explicit_save_and_other_errors_still_raise():
    class FailingWriter(KVWriter):
        def write(self, *_):
            raise OSError(errno.EIO, "Input/output error")

    with limit_file_size(0), pytest.raises(OSError, match="too large"):
        build_tiny_model("PPO").learn(32, CallAt(3, lambda model: model.save("user_model")))
    model = build_tiny_model("PPO")
    model.set_logger(Logger(None, [FailingWriter()]))
    with pytest.raises(OSError, match="Input/output"):
        model.learn(32)
