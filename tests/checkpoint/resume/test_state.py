"""Callbacks, envs and logs are restored."""

import copy
import os
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from sb3_safe import AutoResumeCallback, FaultWarning, SafeSubprocVecEnv
from tests.checkpoint.resume.helpers import (
    StepCounter,
    raise_error,
    simulate_kill,
    train,
)
from tests.helpers import CallAt, Tracer, build_tiny_model, create_tracer_envs, get_messages

VEC_ENVS = {
    "dummy": DummyVecEnv,
    "sb3": lambda env_fns: SubprocVecEnv(env_fns, "fork"),
    "safe": lambda env_fns: SafeSubprocVecEnv(env_fns, "fork"),
}


class Curriculum(BaseCallback):
    def __init__(self, history, rate):
        super().__init__()
        self.history, self.rate, self.rollouts = history, rate, 0
        self.recent, self.visits, self.hook = deque(maxlen=3), np.zeros(2), lambda: None

    def _on_training_start(self):
        self.level, self.process = 0, os.urandom(4)

    def _on_rollout_start(self):
        self.rollouts += 1

    def _on_step(self):
        self.level += 1
        self.history.append(self.n_calls)
        self.recent.append({"at": self.n_calls})
        self.visits[self.n_calls % 2] += 1
        if self.n_calls == 3:
            self.model.gamma, self.model.clip_range = 0.5, lambda _: 0.123
        return True


@pytest.mark.parametrize(("name", "rollouts"), [("PPO", 4), ("TD3", 16)])
@pytest.mark.parametrize("interrupt", [simulate_kill, raise_error])
@pytest.mark.parametrize("initial_length", [0, 2000])
def test_only_changed_callback_attributes_are_restored(name, rollouts, interrupt, initial_length):
    def run_attempt(rate, interrupt_at):
        curriculum = Curriculum(history := [0] * initial_length, rate)
        model = build_tiny_model(name, **({"train_freq": 4} if name == "TD3" else {}))
        with suppress(BaseException if interrupt_at else ()):
            model.learn(128, [curriculum, AutoResumeCallback("run", 32), CallAt(interrupt_at, interrupt)])
        return curriculum, history

    (first, _), (second, history) = run_attempt(1, 43), run_attempt(2, 0)
    assert second.model._num_timesteps_at_start >= 64 and second.model.num_timesteps == 128
    assert (second.level, second.rollouts, second.rate, second.visits.tolist()) == (64, rollouts, 2, [32, 32])
    assert history[initial_length:] == list(range(1, 65)) and second.process != first.process
    assert (second.model.gamma, second.model.clip_range(1)) == (0.5, 0.123)


def test_state_dict_is_loaded_after_on_training_start():
    class LateInitCallback(CallAt):
        def _on_training_start(self):
            self.memory = Tracer()

        def state_dict(self):
            return {"steps": self.n_calls}

        def load_state_dict(self, state):
            self.memory.steps = state["steps"]

    for kill_at in (40, 0):
        train(build_tiny_model("PPO"), 128, kill_at, [callback := LateInitCallback(0, None)])
    assert callback.memory.steps == 32


@pytest.mark.parametrize("kind", VEC_ENVS)
def test_env_state_and_monitor_files_continue_in_a_new_directory(kind, capsys):
    for directory, kill_at in (("first", 40), ("second", 0)):
        env_fns = [
            lambda i=i, directory=directory: Monitor(StepCounter(Tracer(i, length=4)), f"{directory}/{i}")
            for i in range(2)
        ]
        model = train(build_tiny_model("PPO", VEC_ENVS[kind](env_fns)), 128, kill_at)
        step_totals = model.env.get_attr("step_total")
        model.env.close()
    episodes = load_results("second")
    assert step_totals == [64, 128] and episodes["l"].tolist() == [4] * 32
    assert pd.read_csv("second/0.monitor.csv", skiprows=1)["t"].is_monotonic_increasing
    (line,) = capsys.readouterr().out.splitlines()
    assert (
        "Resumed" in line
        and "timestep 64" in line
        and "StepCounter, logs. Not restored: the episodes in flight" in line
    )


@pytest.mark.parametrize("override_existing", [True, False])
def test_vec_monitor_and_evaluation_monitor_continue(override_existing):
    for kill_at in (40, 0):
        env = VecMonitor(DummyVecEnv([lambda: Tracer(length=4)]), "training")
        eval_env = Monitor(Tracer(length=2), "evaluation", override_existing=override_existing)
        train(build_tiny_model("SAC", env), 64, kill_at, [EvalCallback(eval_env, eval_freq=12, verbose=0)])
    assert len(pd.read_csv("training.monitor.csv", skiprows=1)) == 16
    # A file in append mode keeps the 5 rows after the checkpoint, since another run may have written them.
    assert len(Path("evaluation.monitor.csv").read_text().splitlines()) == 25 + (2 if override_existing else 5)


@pytest.mark.parametrize("setup", ["same", "moved", "custom logger"])
def test_tensorboard_has_each_step_once(setup):
    for attempt, kill_at in enumerate((60, 0)):
        model = build_tiny_model("PPO", tensorboard_log=f"board{attempt * (setup == 'moved')}")
        if setup == "custom logger":
            model.set_logger(configure("logs", ["tensorboard"]))
        with suppress(BaseException if kill_at else ()):
            model.learn(160, [AutoResumeCallback("run", 64), CallAt(kill_at, simulate_kill)])
        model.logger.close()
    directory = {"same": "board0/PPO_1", "moved": "board1/PPO_1", "custom logger": "logs"}[setup]
    for reader, read in ((event_accumulator, "Scalars"), (plugin_event_accumulator, "Tensors")):
        events = getattr(reader.EventAccumulator(directory).Reload(), read)("time/fps")
        assert [event.step for event in events] == [32, 64, 96, 128, 160]
    assert setup != "same" or os.listdir("board0") == ["PPO_1"]


def train_with_evaluation(directory, reward, interrupt, interrupt_at, episodes=1):
    model = build_tiny_model("PPO")
    model.set_logger(configure(directory, ["csv"]))
    eval_env = create_tracer_envs("PPO", {"faults": lambda _: {"reward": reward}})
    callback = EvalCallback(eval_env, None, None, episodes, 12, directory, directory, verbose=0)
    with suppress(BaseException if interrupt_at else ()):
        model.learn(128, [AutoResumeCallback("run", 32), callback, CallAt(interrupt_at, interrupt)])


@pytest.mark.parametrize("interrupt", [simulate_kill, raise_error])
def test_evaluations_continue_in_a_new_directory_after_the_old_one_is_deleted(interrupt):
    train_with_evaluation("first", 2.0, interrupt, 40)
    shutil.rmtree("first")
    train_with_evaluation("second", 1.0, None, 0)
    assert PPO.load("second/best_model").num_timesteps == 24
    assert np.load("second/evaluations.npz")["results"].ravel().tolist() == [24, 24, 12, 12, 12]
    log = pd.read_csv("second/progress.csv")
    assert log["time/total_timesteps"].tolist() == [24, 32, 48, 64, 72, 96, 96, 120, 128]
    assert log["time/iterations"].dropna().tolist() == [1, 2, 3, 4]


def test_evaluations_with_another_episode_count_get_a_separate_file():
    train_with_evaluation("logs", 2.0, simulate_kill, 40)
    with pytest.warns(UserWarning, match="n_eval_episodes has changed"):
        train_with_evaluation("logs", 1.0, None, 0, episodes=2)
    assert [np.load(f"logs/evaluations{part}.npz")["results"].shape for part in ("-up-to-48", "")] == [(2, 1), (3, 2)]


def build_with_logs(**settings):
    model = build_tiny_model("PPO", Monitor(Tracer(length=4), "logs/"), **settings)
    model.set_logger(configure("logs", ["csv"]))
    return model


def test_second_start_of_the_script_does_not_truncate_live_logs():
    os.mkdir("logs")
    train(build_with_logs(), 96, callbacks=[CallAt(40, lambda _: build_with_logs())])
    assert len(pd.read_csv("logs/progress.csv")) == 6 and len(load_results("logs")) == 24


def test_refused_experiment_refills_the_logs_that_it_truncated():
    os.mkdir("logs")
    train(build_with_logs(), 96)
    with pytest.raises(ValueError, match="another run"):
        train(build_with_logs(gamma=0.5), 96)
    assert len(pd.read_csv("logs/progress.csv")) == 6 and len(load_results("logs")) == 24


def test_rows_that_another_run_appended_are_kept():
    def run_script(directory):
        env = Monitor(Tracer(length=4), "all", override_existing=not Path("all.monitor.csv").exists())
        build_tiny_model("PPO", env).learn(32, AutoResumeCallback(directory, 32))
        return Path("all.monitor.csv").read_text()

    run_script("first")
    assert run_script("second") == run_script("first") and len(load_results(".")) == 16


def test_finished_run_keeps_a_best_model_that_was_replaced_since():
    train_with_evaluation("logs", 1.0, None, 0)
    Path("logs/best_model.zip").write_text("a later model")
    train_with_evaluation("logs", 1.0, None, 0)
    assert Path("logs/best_model.zip").read_text() == "a later model"


def test_shared_objects_are_restored_in_place_and_constants_are_not_modified():
    def run_attempt(kill_at):
        array, tensor, generator, initial_position = np.zeros(2), th.zeros(1), np.random.default_rng(0), np.zeros(1)
        inner, row = {"level": 0}, [0]

        def advance(_):
            array[0], tensor[0], inner["level"] = np.ceil(generator.random()), 2, 3
            callback.position, callback.rows[:] = np.ones(1), [[4], [5]]

        callback = CallAt(3, advance)
        callback.shared, callback.position, callback.rows = (
            {"a": (array, tensor), "b": [inner]},
            initial_position,
            [row, row],
        )
        callback.generator = generator
        train(build_tiny_model("PPO"), 64, kill_at, [callback])
        return (
            array[0],
            tensor.item(),
            inner,
            generator.random(),
            initial_position[0],
            callback.position[0],
            callback.rows,
        )

    expected = run_attempt(20)
    assert run_attempt(0) == expected and expected[:3] == (1, 2, {"level": 3}) and expected[4:] == (0, 1, [[4], [5]])


def test_changed_attribute_that_cannot_be_restored_is_named(capsys):
    class SelfPlay(CallAt):
        def __init__(self):
            super().__init__(3, None)
            self.pool, self.opponent = [], th.nn.Linear(1, 1)

        def _on_training_start(self):
            self.policy, self.env = self.model.policy, self.training_env.envs[0]

        def _on_step(self):
            self.pool[:] = [copy.deepcopy(self.model.policy)]
            self.opponent.bias.data += 1
            return True

    train(build_tiny_model("PPO"), 64, 20, [SelfPlay()])
    with pytest.warns(UserWarning) as caught:
        train(build_tiny_model("PPO"), 64, 0, [SelfPlay()])
    assert "Training had changed SelfPlay.pool, SelfPlay.opponent, which" in get_messages(caught, UserWarning)[0]
    assert "Not restored: the envs, SelfPlay.pool, SelfPlay.opponent." in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["dummy", "safe"])
def test_gymnasium_normalizers_are_restored(kind):
    for kill_at in (40, 0):
        env = VEC_ENVS[kind]([lambda: gym.wrappers.NormalizeObservation(Tracer(length=999))])
        train(build_tiny_model("PPO", env), 64, kill_at)
        [statistics] = env.get_attr("obs_rms")
        env.close()
    assert 65 <= statistics.count < 67


def test_restarted_worker_gets_the_state_of_the_last_checkpoint():
    env = VEC_ENVS["safe"]([lambda: StepCounter(Tracer())])
    with pytest.warns(FaultWarning):
        train(build_tiny_model("PPO", env), 64, callbacks=[CallAt(40, lambda _: env.processes[0].kill())])
    [step_total] = env.get_attr("step_total")
    env.close()
    assert step_total == 32 + 23


@pytest.mark.posix
def test_tensorboard_url_stays_a_url(tmp_path):
    for total in (32, 64):
        train(build_tiny_model("PPO", tensorboard_log=(tmp_path / "board").as_uri()), total).logger.close()
    events = event_accumulator.EventAccumulator("board/PPO_1").Reload().Scalars("time/fps")
    assert [event.step for event in events] == [32, 64] and not list(Path("file:").rglob("events.*"))


def test_action_noise_that_a_callback_changed_is_named():
    def run_attempt(kill_at):
        model = build_tiny_model(
            "TD3", Tracer(), action_noise=NormalActionNoise(np.zeros(2), np.ones(2)), learning_starts=999
        )
        train(model, 64, kill_at, [CallAt(3, lambda model: model.action_noise._sigma.fill(0.5))])

    run_attempt(40)
    with pytest.warns(UserWarning, match=r"Training had changed model\.action_noise"):
        run_attempt(0)
