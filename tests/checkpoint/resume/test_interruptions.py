"""Checkpoints on exceptions and signals."""

import faulthandler
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_safe import AutoResumeCallback, FaultWarning, NumericalError, SafeSubprocVecEnv
from tests.checkpoint.resume.helpers import (
    StepCounter,
    get_newest_timesteps,
    raise_error,
    read_checkpoint_timesteps,
    train,
)
from tests.distributed.test_ranks import start_ranks
from tests.helpers import (
    NAN,
    CallAt,
    Tracer,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    get_messages,
    is_finite,
)
from tests.processes import read_output


@pytest.fixture
def _short_signal_timeouts(monkeypatch):
    monkeypatch.setattr("sb3_safe.checkpoint.signals._EMERGENCY_SAVE_DELAY_SECONDS", 0.05)
    monkeypatch.setattr("sb3_safe.checkpoint.signals._EXIT_TIMEOUT_SECONDS", 0.3)


def create_step_hook_kwargs(number, action):
    return {"faults": lambda step: action(None) if step == number else {}}


@pytest.mark.parametrize(("name", "saved"), [("A2C", 64), ("RecurrentPPO", 64), ("TQC", 78)])
def test_env_exception_saves_once_per_timestep(name, saved):
    for step in (40, 1):
        with pytest.raises(ConnectionError):
            build_tiny_model(name, create_tracer_envs(name, create_step_hook_kwargs(step, raise_error), {})).learn(
                128, AutoResumeCallback("run", 999)
            )
    assert get_newest_timesteps() == saved and len(list(Path("run").glob("check*"))) == 1
    assert (
        train(
            build_tiny_model(name, create_tracer_envs(name, create_step_hook_kwargs(0, raise_error), {})), 96
        ).num_timesteps
        == 96
    )


def test_dead_sb3_worker_saves_the_last_known_env_state():
    env = SubprocVecEnv([lambda: StepCounter(Tracer(**create_step_hook_kwargs(60, lambda _: os._exit(1))))], "fork")
    with pytest.raises(EOFError):
        build_tiny_model("PPO", env).learn(128, AutoResumeCallback("run", 32))
    assert get_newest_timesteps() == 48
    assert train(
        build_tiny_model("PPO", StepCounter(Tracer(**create_step_hook_kwargs(0, raise_error)))), 64
    ).env.get_attr("step_total") == [32 + 16]


def test_restart_warning_omits_internal_env_calls():
    def exit_once(_):
        if not Path("died").exists():
            Path("died").touch()
            os._exit(1)
        return {}

    env = SafeSubprocVecEnv(
        [lambda: Monitor(Tracer(length=4, **create_step_hook_kwargs(5, exit_once)), "logs/0")], "fork"
    )
    with pytest.warns(FaultWarning) as caught:
        train(build_tiny_model("PPO", env), 64)
    env.close()
    assert (
        "env_method" not in get_messages(caught)[0] and get_newest_timesteps() == 64 and len(load_results("logs")) == 15
    )


def test_fault_limit_saves_a_checkpoint():
    env = create_tracer_envs("SAC", {"faults": lambda step: {"reward": NAN} if step > 20 else {}})
    with pytest.warns(FaultWarning), pytest.raises(NumericalError):
        build_tiny_model("SAC", env, train_freq=16).learn(999, AutoResumeCallback("run", 999))
    assert get_newest_timesteps() >= 16


def test_incomplete_update_is_not_saved():
    model, before = build_tiny_model("PPO", fast=False), []
    model.policy.optimizer.register_step_post_hook(lambda *_: model._n_updates == 4 and raise_error(None))
    with pytest.raises(ConnectionError):
        model.learn(128, [AutoResumeCallback("run", 999), CallAt(20, lambda _: before.append(flatten_weights(model)))])
    saved = PPO.load("run/checkpoint-000001/model.zip")
    assert (saved.num_timesteps, saved._n_updates) == (32, 3) and th.equal(flatten_weights(saved), before[0])


@pytest.mark.filterwarnings("ignore::sb3_safe.FaultWarning", "ignore:invalid value")
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda model: model.env.ret_rms.__setattr__("var", NAN),
        lambda model: model.env.obs_rms.mean.fill(NAN),
        lambda model: model.replay_buffer.rewards[:2].fill(NAN),
    ],
)
def test_non_finite_state_never_replaces_a_checkpoint(corrupt):
    def run_attempt(corrupt_at):
        model = build_tiny_model(
            "DQN", VecNormalize(create_tracer_envs("DQN")), learning_starts=999 if corrupt_at else 0
        )
        return model.learn(
            96,
            [
                AutoResumeCallback("run", 32, keep=1),
                CallAt(corrupt_at, corrupt),
                CallAt(corrupt_at and 40, raise_error),
            ],
        )

    with pytest.warns(RuntimeWarning, match="No checkpoint"), pytest.raises((ConnectionError, NumericalError)):
        run_attempt(20)
    assert get_newest_timesteps() == 32
    with pytest.warns(UserWarning, match="learning_starts"):
        assert is_finite(model := run_attempt(0)) and not model.health.counts


def test_deleted_directory_is_recreated_and_locked():
    def assert_lock_exists(_):
        assert Path("run/.lock").exists()

    def run_attempt():
        callbacks = [CallAt(20, lambda _: shutil.rmtree("run")), CallAt(40, assert_lock_exists)]
        return train(build_tiny_model("SAC"), 96, callbacks=callbacks)

    run_attempt()
    assert run_attempt().env.get_attr("steps") == [0, 0]


def signal_and_hang(number, blocks_signal=False):
    """Send this process a signal, and never return."""
    if blocks_signal:
        # The main thread then runs no handler, as while it waits for another rank.
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    os.kill(os.getpid(), number)
    time.sleep(60)


@pytest.mark.usefixtures("_short_signal_timeouts")
@pytest.mark.parametrize("phase", ["evaluation", "step", "update", "C code"])
def test_sigterm_saves_a_hung_run(phase):
    def run_job():
        hang_kwargs = create_step_hook_kwargs(
            20 if phase != "evaluation" else 1, lambda _: signal_and_hang(signal.SIGTERM, phase == "C code")
        )
        model = build_tiny_model(
            "PPO", create_tracer_envs("PPO", hang_kwargs if phase in ("step", "C code") else {}, {}), fast=False
        )
        if phase == "update":
            model.policy.optimizer.register_step_post_hook(
                lambda *_: model._n_updates == 4 and signal_and_hang(signal.SIGTERM)
            )
        evaluation = EvalCallback(create_tracer_envs("PPO", hang_kwargs), eval_freq=20 * (phase == "evaluation"))
        model.learn(999, [AutoResumeCallback("run", 999), evaluation])

    assert run_forked(run_job) == (143 if phase == "C code" else -signal.SIGTERM)
    assert get_newest_timesteps() == 32 and PPO.load("run/checkpoint-000001/model.zip")._n_updates == 3


@pytest.mark.usefixtures("_short_signal_timeouts")
def test_user_sigterm_handler_runs_after_the_save_and_training_continues():
    saved_timesteps = []

    def signal_and_wait(_):
        signal.raise_signal(signal.SIGTERM)
        while not saved_timesteps:
            time.sleep(0.01)

    previous = signal.signal(signal.SIGTERM, handler := lambda *_: saved_timesteps.append(get_newest_timesteps()))
    try:
        model = build_tiny_model("PPO").learn(96, [AutoResumeCallback("run", 999), CallAt(20, signal_and_wait)])
    finally:
        assert signal.signal(signal.SIGTERM, previous) is handler
    assert saved_timesteps == [32] and th.equal(
        flatten_weights(model), flatten_weights(build_tiny_model("PPO").learn(96, CallAt(0, None)))
    )


def run_forked(function):
    if th.cuda.is_available():
        pytest.skip("With a GPU, autograd starts threads and then refuses to run in a fork.")
    (process := multiprocessing.get_context("fork").Process(target=function, daemon=True)).start()
    process.join(60)
    process.kill()
    return process.exitcode


@pytest.mark.posix
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU"])
def test_scheduler_signal_saves_and_then_terminates(name):
    def run_job():
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(number, signal.SIG_DFL)
        build_tiny_model("PPO").learn(
            999, [AutoResumeCallback("run", 999), CallAt(20, lambda _: signal.raise_signal(number))]
        )

    number = getattr(signal, name)
    assert run_forked(run_job) == -number and get_newest_timesteps() == 64


@pytest.mark.posix
def test_scheduler_signal_with_a_handler_is_not_deferred():
    def run_job():
        def send_signals(model):
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR2)
            assert handled and os.path.getsize("traceback.txt")

        handled = []
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(True))
        with open("traceback.txt", "w") as file:
            faulthandler.register(signal.SIGUSR2, file)
            build_tiny_model("PPO").learn(64, [AutoResumeCallback("run", 999), CallAt(5, send_signals)])

    assert run_forked(run_job) == 0


def test_save_interval_seconds_counts_from_the_last_checkpoint(monkeypatch):
    model = build_tiny_model("PPO")
    monkeypatch.setattr("sb3_safe.callbacks.resume.call.time", SimpleNamespace(monotonic=lambda: model.num_timesteps))
    model.learn(224, AutoResumeCallback("run", save_interval_seconds=70, keep=9))
    assert read_checkpoint_timesteps() == [96, 192, 224]


@pytest.mark.posix
def test_interval_or_signal_on_one_rank_saves_without_a_deadlock():
    with start_ranks(2, "-m", "tests.checkpoint.resume.ranks_job") as (_, rank_1):
        read_output(rank_1, expected_exit_code=-signal.SIGUSR1)
    assert read_checkpoint_timesteps() == [64, 192]
