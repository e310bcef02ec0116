import copy
import errno
import json
import os
import random
import shutil
import signal
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_safe import AdaptiveKLCallback, AutoResumeCallback, FaultWarning, FrameStackReplayBuffer
from sb3_safe.checkpoint.resume.migrations import FORMAT_VERSION
from tests.checkpoint.resume.helpers import (
    SimulatedKill,
    get_newest_timesteps,
    read_checkpoint_timesteps,
    simulate_kill,
    simulate_restart,
    train,
)
from tests.checkpoint.test_saving import limit_file_size, read_files
from tests.guards.test_replay import BUFFERS, get_observation_array
from tests.helpers import (
    ALL,
    IMAGE,
    NAN,
    ROOT,
    CallAt,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    get_origins,
)
from tests.processes import start_python


class StateRecorder(BaseCallback):
    """Passes the state of the run at the start of the rollout at timestep 64 to ``record``."""

    def __init__(self, record):
        super().__init__()
        self.record = record

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        model, normalizer = self.model, self.model.get_vec_normalize_env()
        if model.num_timesteps != 64:
            return
        names = ("_n_updates", "_episode_num", "_n_calls", "exploration_rate", "_current_progress_remaining", "kl_coef")
        state = {
            "tensors": [(state.get("state", state)) for state in model.get_parameters().values()],
            "alpha": getattr(model, "log_ent_coef", None),
            "counters": [getattr(model, name, None) for name in names],
            "normalization": [vars(normalizer.obs_rms), vars(normalizer.ret_rms)],
            "episodes": [episode["r"] for episode in model.ep_info_buffer],
            "health": [dict(model.health.counts), [fault.timestep for fault in model.health.recent]],
            "random": [th.get_rng_state(), np.random.get_state()[1].astype(int), list(random.getstate()[1])],
            "replay": getattr(getattr(model, "replay_buffer", None), "observations", None),
        }
        self.record(copy.deepcopy(state))


@pytest.mark.filterwarnings("error:Training had changed model")
@pytest.mark.parametrize("name", ALL)
def test_resume_restores_the_exact_state_and_reaches_the_original_total(name):
    def run_attempt(faults, kill_at):
        model = build_tiny_model(
            name,
            VecNormalize(create_tracer_envs(name, {"faults": faults}, {})),
            learning_rate=lambda progress: 1e-3 * (progress + 1),
        )
        callbacks = [AdaptiveKLCallback(1e-12)] if name == "PPO" else []
        return train(model, 96, kill_at, [*callbacks, StateRecorder(lambda state: states.append(state))])

    states = []
    with pytest.warns(FaultWarning):
        run_attempt({5: {"reward": NAN}}, 34)
    model = run_attempt({}, 0)
    before, after = states
    assert (model._num_timesteps_at_start, model.num_timesteps) == (64, 96)
    assert model.lr_schedule(model._current_progress_remaining) == 1e-3
    for key in before:
        np.testing.assert_equal(repr(after[key]), repr(before[key]), key)
    th.testing.assert_close(after["tensors"], before["tensors"], rtol=0, atol=0)


@pytest.mark.parametrize("kind", BUFFERS)
def test_unfinished_episodes_count_as_truncated(kind):
    space, settings = BUFFERS[kind]
    for kill_at in (40, 0):
        model = train(
            build_tiny_model(
                "DQN", create_tracer_envs("DQN", observation_space=space), **{"learning_starts": 30, **settings}
            ),
            128,
            kill_at,
        )
    batch = model.replay_buffer.sample(3000)
    steps = zip(
        get_origins(get_observation_array(batch.observations)),
        get_origins(get_observation_array(batch.next_observations)),
        batch.dones,
        strict=True,
    )
    assert model.replay_buffer.pos == 64 and all(done or 0 < end[1] - start[1] <= 3 for start, end, done in steps)


def test_evaluations_and_logs_continue_and_keep_the_best_model():
    def run_attempt(reward, kill_at):
        model = build_tiny_model("PPO")
        model.set_logger(configure("logs", ["csv", "json"]))
        eval_env = create_tracer_envs("PPO", {"faults": lambda step: {"reward": reward(step)}})
        evaluation = EvalCallback(
            eval_env, eval_freq=12, n_eval_episodes=1, log_path="logs", best_model_save_path="logs", verbose=0
        )
        train(model, 128, kill_at, [evaluation])
        return evaluation

    best = run_attempt(float, 40).best_mean_reward
    assert run_attempt(lambda step: 20.0, 0).best_mean_reward == best
    assert PPO.load("logs/best_model").num_timesteps == 72
    assert np.load("logs/evaluations.npz")["timesteps"].tolist() == [24, 48, 72, 96, 120]
    for log in (pd.read_csv("logs/progress.csv"), pd.read_json("logs/progress.json", lines=True)):
        assert log["time/total_timesteps"].tolist() == [24, 32, 48, 64, 72, 96, 96, 120, 128]


def test_atari_run_resumes():
    gym.register_envs(pytest.importorskip("ale_py"))
    for kill_at in (40, 0):
        model = train(build_tiny_model("PPO", make_atari_env("BreakoutNoFrameskip-v4"), n_epochs=1), 64, kill_at)
    assert (model._num_timesteps_at_start, model.num_timesteps) == (32, 64)


def test_callback_state_dict_is_restored():
    class StatefulCallback(CallAt):
        def state_dict(self):
            return self.action

        def load_state_dict(self, state):
            self.action = state

    train(build_tiny_model("PPO"), 128, 40, [StatefulCallback(0, "first")])
    train(build_tiny_model("PPO"), 128, 0, [second := StatefulCallback(0, "second")])
    assert (second.action, second.n_calls) == ("first", 64)


@pytest.mark.parametrize("name", ["model.zip", "state.pkl", "replay_buffer.pkl", "manifest.json"])
def test_damaged_checkpoint_falls_back_to_the_previous_one(name):
    train(build_tiny_model("SAC"), 192, 75)
    assert sorted(path.name for path in Path("run").glob("check*")) == [f"checkpoint-00000{n}" for n in (2, 3, 4)]
    os.truncate(f"run/checkpoint-000004/{name}", 100)
    with pytest.warns(RuntimeWarning, match="checkpoint-000004 is damaged"):
        train(build_tiny_model("SAC"), 192, callbacks=[probe_callback := CallAt(0, None)])
    assert probe_callback.model._num_timesteps_at_start == 96 and probe_callback.model.num_timesteps == 192


def test_directory_without_an_intact_checkpoint_is_refused():
    train(build_tiny_model("PPO"), 32)
    manifest = Path("run/checkpoint-000001/manifest.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        train(build_tiny_model("PPO"))
    manifest.unlink()
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="Every checkpoint"):
        train(build_tiny_model("PPO"))


@pytest.mark.parametrize(
    ("build_other_model", "message"),
    [
        (lambda: build_tiny_model("A2C", "Pendulum-v1", policy="MlpPolicy"), "algorithm was PPO"),
        (lambda: build_tiny_model("PPO", "Pendulum-v1", policy_kwargs={"net_arch": [9]}), "network was"),
        (lambda: build_tiny_model("PPO", gym.make("MountainCarContinuous-v0")), "observation space was"),
        (lambda: build_tiny_model("PPO", "Pendulum-v1", seed=1), "seed was 0"),
        (lambda: build_tiny_model("PPO", "Pendulum-v1", gamma=0.5), "gamma was 0.99"),
    ],
)
def test_directory_of_another_run_is_refused_and_unchanged(build_other_model, message):
    train(build_tiny_model("PPO", "Pendulum-v1"))
    before = read_files()
    with pytest.raises(ValueError, match=message):
        train(build_other_model())
    assert read_files() == before


def test_unfinished_run_uses_changed_settings():
    train(build_tiny_model("PPO"), kill_at=40)
    with pytest.warns(UserWarning, match="learning_rate was 0.0003 and is now 1e-05"):
        assert train(build_tiny_model("PPO", learning_rate=1e-5)).policy.optimizer.param_groups[0]["lr"] == 1e-5


def test_locked_directory_is_refused(monkeypatch):
    monkeypatch.setattr("sb3_safe.checkpoint.store._LOCK_TIMEOUT_SECONDS", 0)
    with start_job() as first, pytest.raises(RuntimeError, match="in use by a live run"):
        wait_for_line(first, "started")
        train(build_tiny_model("PPO"))


@pytest.mark.posix
def test_second_writer_stops_on_a_file_system_without_flock():
    def run_second_job(_):
        simulate_restart()
        second_models.append(train(build_tiny_model("PPO")))

    second_models = []
    with (
        mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented")),
        pytest.raises(RuntimeError, match="in use by a live run, which has written checkpoint-000006"),
    ):
        train(build_tiny_model("PPO"), callbacks=[CallAt(20, run_second_job)])
    assert read_checkpoint_timesteps() == [128, 160, 192]
    assert th.equal(flatten_weights(PPO.load("run/checkpoint-000006/model.zip")), flatten_weights(second_models[0]))


@pytest.mark.parametrize("callbacks", [list, lambda: [StopTrainingOnMaxEpisodes(3)]], ids=["total", "goal"])
def test_finished_run_is_not_trained_again(callbacks):
    first = train(build_tiny_model("PPO"), callbacks=callbacks())
    before, second = read_files(), train(build_tiny_model("PPO"), callbacks=callbacks())
    assert th.equal(flatten_weights(second), flatten_weights(first)) and second.num_timesteps == first.num_timesteps
    assert second.env.get_attr("steps") == [0, 0] and read_files() == before


def test_learn_loop_ends_at_its_total():
    def run_script(kill_at):
        model = build_tiny_model("PPO")
        stop = ConvertCallback(lambda *_: model.num_timesteps != kill_at or simulate_kill(model))
        for _ in range(4):
            model.learn(50, [AutoResumeCallback("run", 32), stop], reset_num_timesteps=False)
        return model

    with pytest.raises(SimulatedKill):
        run_script(170)
    model = run_script(0)
    assert model.num_timesteps == 256 and model.env.get_attr("steps") == [48, 48]


def test_full_disk_skips_the_checkpoint_and_training_continues():
    train(build_tiny_model("PPO"), kill_at=20)
    before = read_files()
    with pytest.warns(RuntimeWarning, match="No checkpoint could be written"), limit_file_size(2000):
        model = train(build_tiny_model("PPO"))
    assert model.num_timesteps == 192 and read_files() == before


def test_resume_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(train, build_tiny_model("PPO"), kill_at=40).result()
        assert pool.submit(train, build_tiny_model("PPO")).result()._num_timesteps_at_start == 64


def test_full_replay_buffer_is_saved_without_a_copy():
    model = build_tiny_model("SAC", buffer_size=1_000_000)
    model.replay_buffer.full, model.learning_starts = True, 999
    tracemalloc.start()
    train(model, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert Path("run/checkpoint-000001/replay_buffer.pkl").stat().st_size > 80e6 and peak < 8e6


@pytest.mark.parametrize("filled", [0.5, 1])
def test_replay_buffer_is_restored_in_place(filled):
    first, second = (build_tiny_model("SAC", buffer_size=1_000_000, learning_starts=999) for _ in range(2))
    first.replay_buffer.pos, first.replay_buffer.full = int(499_000 * filled), filled == 1
    first.replay_buffer.rewards[: first.replay_buffer.size()] = 0.5
    train(first, 2)
    buffer = second.replay_buffer
    tracemalloc.start()
    train(second, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert second.replay_buffer is buffer and peak < 8e6
    assert np.array_equal(buffer.rewards, first.replay_buffer.rewards)


def build_stored_model(**settings):
    return build_tiny_model(
        "SAC",
        VecNormalize(create_tracer_envs("SAC", {"faults": {5: {"reward": NAN}}})),
        policy_kwargs={"net_arch": []},
        kl_coef=0.1,
        **settings,
    )


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_directory_of_each_format_is_restored_completely(version):
    shutil.copytree(ROOT / f"tests/data/checkpoints-v{version}", "run")
    with pytest.raises(ValueError, match="gamma was"):
        train(build_stored_model(gamma=0.5), 32)
    model = train(build_stored_model(), 32)
    # Under NumPy 1, SB3 can read only the weights of this zip.
    saved = load_from_zip_file("run/checkpoint-000001/model.zip", load_data=False, device="cpu")[1]["policy"]
    th.testing.assert_close(model.policy.state_dict(), saved, rtol=0, atol=0)
    assert (model.num_timesteps, model.replay_buffer.pos, model.health.counts) == (32, 31, {"reward": 1})
    assert model.env.obs_rms.count == pytest.approx(33, abs=0.01) and model.health.recent[0].timestep == 5
    stored = model.replay_buffer.observations[:31, 0]
    assert [step for _, step, _ in get_origins(stored)] == [step for step in range(32) if step != 4]
    assert model._n_updates == 24 and len(model.ep_info_buffer) == 2
    assert train(build_stored_model(), 64).num_timesteps == 64


def test_format_1_keeps_its_best_score():
    shutil.copytree(ROOT / "tests/data/checkpoints-v1", "run")
    Path("run/.best.json").write_text('{"EvalCallback 1": 99.0}')
    train(build_stored_model(), 32, callbacks=[evaluation := EvalCallback(VecNormalize(create_tracer_envs("SAC")))])
    assert evaluation.best_mean_reward == 99


def start_job(*overrides):
    return start_python(ROOT / "tests/callbacks/job.py", "run", *overrides)


def wait_for_line(process, event, min_timesteps=0):
    """Return the numbers in the job's next line for ``event`` whose first number is at least ``min_timesteps``."""
    output = ""
    for line in process.stdout:
        output += line
        first_word, *numbers = line.split() or [""]
        if first_word == event and float((*numbers, 0)[0]) >= min_timesteps:
            return list(map(float, numbers))
    raise AssertionError(f"The job exited with {process.wait()} before it printed {event}:\n{output}")


def test_run_killed_three_times_while_saving_reaches_its_total():
    saved = 0
    for kill_after in (1024, 3072, 5120):
        with start_job("total=8000") as process:
            assert wait_for_line(process, "started")[0] >= saved
            saved = wait_for_line(process, "saved", kill_after)[0]
            wait_for_line(process, "saving")
    with start_job("total=8000") as process:
        assert wait_for_line(process, "started")[0] >= saved
        *counters, score = wait_for_line(process, "ended")
    assert pd.read_csv("run/progress.csv")["time/total_timesteps"].tolist() == list(range(128, 8065, 128))
    assert counters == [8064, 630, pytest.approx(1e-4)] and score > 100
    assert sorted(os.listdir("run")) in (
        [*lock, *(f"checkpoint-0000{n}" for n in (61, 62, 63)), "progress.csv"] for lock in ([], [".lock"])
    )


@pytest.mark.parametrize(
    ("number", "vec_env", "pause"),
    [(signal.SIGTERM, "safe", 0.002), (signal.SIGTERM, "stock", 0.002), (signal.SIGINT, "dummy", 0.002)],
)
@pytest.mark.posix
def test_signal_to_the_process_group_saves_and_then_terminates(number, vec_env, pause):
    with start_job(f"vec_env={vec_env}", f"pause={pause}", "save_freq=1e9") as process:
        reached = wait_for_line(process, "rollout", 256)[0]
        os.killpg(process.pid, number)
        assert process.wait(60) == -number
    assert get_newest_timesteps() >= reached and get_newest_timesteps() % 128 == 0


def test_slow_rollout_is_aborted_after_a_signal(monkeypatch):
    monkeypatch.setattr("sb3_safe.callbacks.resume.call._ROLLOUT_GRACE_SECONDS", 0)
    model = build_tiny_model("PPO")
    with pytest.raises(KeyboardInterrupt):
        model.learn(999, [AutoResumeCallback("run", 999), CallAt(20, lambda _: signal.raise_signal(signal.SIGINT))])
    assert (model.num_timesteps, get_newest_timesteps()) == (42, 32)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_second_sigint_interrupts_without_saving():
    interrupt_twice = CallAt(20, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        build_tiny_model("PPO").learn(999, [AutoResumeCallback("run", 999), interrupt_twice])
    assert not list(Path("run").glob("check*"))


@pytest.mark.parametrize(
    "arguments",
    [
        *({"keep": value} for value in (2.0, 0, True, "3")),
        *({"save_freq": value} for value in (0, NAN, "64", None)),
        *({"save_interval_seconds": value} for value in (0, -1, "60")),
        *({"run_id": value} for value in ("", 1.5)),
        *({"folder": value} for value in (None, "s3://bucket/run")),
        {"keep_calls_mb": -1},
    ],
    ids=str,
)
def test_invalid_argument_is_refused_by_the_constructor(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        AutoResumeCallback(**{"folder": "run", "save_freq": 32, **arguments})


def test_frame_stack_buffer_is_restored():
    def train_stacked(total):
        env = VecFrameStack(create_tracer_envs("DQN", {}, observation_space=IMAGE), 2)
        return train(
            build_tiny_model("DQN", env, learning_starts=999, replay_buffer_class=FrameStackReplayBuffer), total
        )

    def sample_frames(model):
        return model.replay_buffer._get_samples(np.arange(32)).next_observations

    first, second = train_stacked(32), train_stacked(64)
    assert second.replay_buffer.pos == 64 and th.equal(sample_frames(second), sample_frames(first))


@pytest.mark.filterwarnings("ignore::sb3_safe.FaultWarning")
def test_finished_unseeded_run_of_format_2_opens_with_a_run_id():
    shutil.copytree(ROOT / "tests/data/checkpoints-v2", "run")
    path = Path("run/checkpoint-000001/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["run"]["identity"]["seed"] = None
    manifest["run"]["settings"]["Tracer's bad_resets"] = "..."
    manifest["checksum"] = zlib.crc32(json.dumps(manifest["run"], sort_keys=True).encode())
    path.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"bad_resets.*no seed.*or a run_id"):
        train(build_stored_model(seed=None), 32)
    with pytest.raises(ValueError, match="gamma was"):
        train(build_stored_model(seed=None, gamma=0.5), 32, run_id="a")
    assert train(build_stored_model(seed=None), 32, run_id="a").replay_buffer.pos == 31
