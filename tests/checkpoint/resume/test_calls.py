"""Scripts that call learn several times."""

import itertools
import os
import shutil
import signal
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe import AdaptiveKLCallback, AutoResumeCallback, SafePPO
from tests.checkpoint.resume.helpers import (
    SimulatedKill,
    raise_error,
    simulate_kill,
    simulate_restart,
    train,
)
from tests.helpers import ROOT, CallAt, Tracer, build_tiny_model, create_tracer_envs, flatten_weights, get_sb3_class


def create_kill_trigger(call_number):
    """Return a function that raises ``SimulatedKill`` on call ``call_number``. It is also a valid callback."""
    count = itertools.count(1)
    return lambda *_: next(count) != call_number or simulate_kill(None)


def run_stages(name, kill_after=0, reset=False, reload=False, length=6, **resume):
    """Three stages, each with its own env, log and files, and with decays between them."""
    model, kill_trigger = build_tiny_model(name, tensorboard_log="board"), create_kill_trigger(kill_after)
    with suppress(SimulatedKill):
        for stage in range(3):
            model.set_env(VecNormalize(create_tracer_envs(name, length=length + stage)))
            model.learn(
                50, [AutoResumeCallback("run", 32, **resume), ConvertCallback(kill_trigger)], reset_num_timesteps=reset
            )
            model.save(f"saved/{stage}-{model.num_timesteps}")
            if name != "PPO":
                model.save_replay_buffer(f"saved/{stage}")
            if reload:
                model = type(model).load(f"saved/{stage}-{model.num_timesteps}", model.env)
            model.gamma *= 0.9
            model.lr_schedule = FloatSchedule(model.lr_schedule(1) / 2)
            kill_trigger()
    return model


def read_results(name):
    models = {path.name: get_sb3_class(name).load(path) for path in Path("saved").glob("*.zip")}
    settings = {key: (m.num_timesteps, m._n_updates, m.gamma, m.lr_schedule(1)) for key, m in models.items()}
    rows = {path.name: load_from_pkl(path).pos for path in Path("saved").glob("*.pkl")}
    return settings, rows, sorted(os.listdir("board"))


@pytest.mark.filterwarnings(
    "ignore:Path .* does not exist", "ignore:This model was trained under", "ignore:.* was not overwritten"
)
@pytest.mark.parametrize(
    ("name", "options", "kill_points"),
    [
        ("PPO", {}, [33, 36, 20]),
        ("PPO", {"reload": True}, [90]),
        ("DQN", {"reset": True}, [30, 40]),
    ],
)
def test_killed_staged_script_ends_like_an_uninterrupted_one(name, options, kill_points, monkeypatch):
    # A resume waits for the next second if TensorBoard has a file from this one.
    monkeypatch.setattr("time.time", itertools.count(2 * 10**9).__next__)
    run_stages(name, **options)
    expected = read_results(name)
    for directory in ("run", "saved", "board"):
        shutil.rmtree(directory)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*other settings")
        for kill_after in (*kill_points, 0):
            run_stages(name, kill_after, **options)
        assert read_results(name) == expected and len(expected[0]) == 3
        first = flatten_weights(get_sb3_class(name).load(min(Path("saved").glob("0-*"))))
        assert run_stages(name, **options).env.get_attr("steps") == [0, 0]
    assert read_results(name) == expected and th.equal(
        flatten_weights(get_sb3_class(name).load(min(Path("saved").glob("0-*")))), first
    )
    assert not list(Path("run").glob("call-*/replay*"))


@pytest.mark.filterwarnings("ignore:Path .* does not exist", "ignore:This model was trained under")
def test_calls_beyond_keep_calls_mb_warn_and_overwrite_nothing():
    run_stages("PPO", 90, keep_calls_mb=0)
    before = {path: path.read_bytes() for path in Path("saved").iterdir()}
    with pytest.warns(UserWarning, match="raise keep_calls_mb|not overwritten") as caught:
        model = run_stages("PPO", keep_calls_mb=0)
    assert all(path.read_bytes() == content for path, content in before.items()) and len(before) == 2
    assert sorted(os.listdir("saved")) == ["0-64.zip", "1-128.zip", "2-192.zip"] and not list(
        Path("run").glob("*call*/*.zip")
    )
    assert model.gamma == pytest.approx(0.99 * 0.9**3) and sum("not overwritten" in str(w.message) for w in caught) == 2


@pytest.mark.filterwarnings("ignore:Path .* does not exist", "ignore:This model was trained under")
def test_env_may_change_only_while_the_run_is_unfinished():
    run_stages("PPO", 68)
    with pytest.warns(UserWarning, match="length was"):
        assert run_stages("PPO", length=20).num_timesteps == 192
    assert run_stages("PPO", length=20).env.get_attr("steps") == [0, 0]
    with pytest.raises(ValueError, match="length was"):
        run_stages("PPO", length=30)


def test_learning_rate_set_by_a_callback_continues_across_calls():
    def run_script(kill_after):
        model, kill_trigger, rates = build_tiny_model("PPO"), create_kill_trigger(kill_after), []
        callbacks = [
            AdaptiveKLCallback(1e-12, "learning_rate"),
            AutoResumeCallback("run", 32),
            ConvertCallback(kill_trigger),
        ]
        with suppress(SimulatedKill):
            for _ in range(3):
                rates.append(model.learn(64, callbacks, reset_num_timesteps=False).lr_schedule(1))
        return rates

    run_script(55)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert run_script(0) == run_script(0) == pytest.approx([3e-4 / 1.5**updates for updates in (2, 4, 6)])


@pytest.mark.parametrize("reset", [True, False])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ConnectionError])
@pytest.mark.parametrize("error_step", [5, 20])
def test_repeated_learn_after_an_exception_continues_the_same_call(reset, error, error_step):
    def raise_error(_):
        raise error

    model = build_tiny_model("SAC").learn(16, AutoResumeCallback("run", 32))
    with pytest.raises(error):
        model.learn(64, [AutoResumeCallback("run", 32), CallAt(error_step, raise_error)], reset_num_timesteps=reset)
    model.learn(64, AutoResumeCallback("run", 32), reset_num_timesteps=reset)
    assert model.num_timesteps == (64 if reset else 80) and [path.name for path in Path("run").glob("call*")] == [
        "call-000001"
    ]


def test_stage_stopped_by_a_callback_stays_finished_and_keeps_its_log():
    def run_script(kill_after):
        model, ends = build_tiny_model("PPO"), []
        for stage, stop in enumerate([lambda *_: model.num_timesteps < 40, create_kill_trigger(kill_after)]):
            model.set_logger(configure(f"logs/{stage}", ["csv"]))
            model.learn(64, [AutoResumeCallback("run", 999), ConvertCallback(stop)], reset_num_timesteps=False)
            ends.append(model.num_timesteps)
        return ends

    with pytest.raises(SimulatedKill):
        run_script(3)
    log = Path("logs/0/progress.csv").read_text()
    assert run_script(0) == [40, 104] and Path("logs/0/progress.csv").read_text() == log != ""


def test_stage_stopped_in_its_first_rollout_keeps_its_log():
    def run_script():
        simulate_restart()
        model = build_tiny_model("PPO", Tracer())
        for stage, step_limit in enumerate([5, 5, 99]):
            model.set_env(Monitor(Tracer(length=2), f"{stage}"))
            stop = ConvertCallback(lambda *_, limit=step_limit: model.num_timesteps < limit)
            model.learn(16, [AutoResumeCallback("run", 999), stop])
        return [Path(f"{stage}.monitor.csv").read_text() for stage in range(3)]

    expected = run_script()
    assert [len(text.splitlines()) - 2 for text in expected] == [2, 2, 8] and run_script() == expected


def test_best_model_from_before_the_first_checkpoint_of_a_call_is_kept():
    def run_script(kill_after, reward):
        model, kill_trigger = build_tiny_model("PPO"), ConvertCallback(create_kill_trigger(kill_after))
        eval_env = create_tracer_envs("PPO", {"length": 1, "faults": lambda step: {"reward": reward(step)}})
        evaluation = EvalCallback(eval_env, None, None, 1, 10, best_model_save_path=".", verbose=0)
        for _ in range(2):
            model.learn(32, [AutoResumeCallback("run", 999), evaluation, kill_trigger], reset_num_timesteps=False)

    with pytest.raises(SimulatedKill):
        run_script(22, float)
    run_script(0, lambda _: 1.5)
    assert get_sb3_class("PPO").load("best_model").num_timesteps == 40


def test_finished_call_restores_its_own_best_model():
    for _ in range(2):
        model = build_tiny_model("PPO")
        for stage in range(2):
            evaluation = EvalCallback(create_tracer_envs("PPO"), None, None, 1, 10, best_model_save_path=".", verbose=0)
            model.learn(32, [AutoResumeCallback("run", 999), evaluation], reset_num_timesteps=False)
            os.replace("best_model.zip", f"best{stage}.zip")
        assert [get_sb3_class("PPO").load(f"best{stage}").num_timesteps for stage in range(2)] == [20, 52]


@pytest.mark.filterwarnings("ignore:This model was trained under")
@pytest.mark.parametrize("has_archives", [True, False])
def test_statistics_and_policy_files_survive_calls_beyond_keep_calls_mb(has_archives):
    def run_script():
        simulate_restart()
        model = build_tiny_model("PPO", VecNormalize(create_tracer_envs("PPO")))
        for stage in range(2):
            model.learn(32, AutoResumeCallback("run", 32, keep_calls_mb=0), reset_num_timesteps=False)
            model.env.save(f"statistics{stage}.pkl")
            model.policy.save(f"policy{stage}.pth")
        return [Path(name).read_bytes() for name in ("statistics0.pkl", "policy0.pth")]

    expected = run_script()
    if not has_archives:
        shutil.rmtree("run/call-000001")
    with pytest.warns(UserWarning, match="keep_calls_mb|not overwritten"):
        assert run_script() == expected


@pytest.mark.parametrize("kill_after", [20, 40, 70])
def test_loop_that_loads_its_own_output_continues_the_interrupted_call(kill_after):
    def run_script(kill_after):
        simulate_restart()
        kill_trigger, starts = ConvertCallback(create_kill_trigger(kill_after)), []
        while (model := SafePPO.load("model", create_tracer_envs("PPO"))).num_timesteps < 192:
            model.learn(64, [AutoResumeCallback("run", 32), kill_trigger], reset_num_timesteps=False).save("model")
            starts.append(model._num_timesteps_at_start)
        return starts[0], model.num_timesteps

    build_tiny_model("PPO").save("model")
    with pytest.raises(SimulatedKill):
        run_script(kill_after)
    assert run_script(0) == (kill_after * 2 // 32 * 32, 192)


def test_each_job_that_loads_the_previous_result_trains():
    build_tiny_model("PPO").save("model")
    for expected in (32, 64, 96):
        simulate_restart()
        train(SafePPO.load("model", create_tracer_envs("PPO")), 32, reset_num_timesteps=False).save("model")
        assert SafePPO.load("model").num_timesteps == expected


@pytest.mark.parametrize("reset", [True, False])
def test_other_request_after_an_interrupt_trains_all_its_timesteps(reset):
    model, interrupt = build_tiny_model("PPO"), CallAt(40, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(model, 10**6, callbacks=[interrupt])
    assert train(model, 64, reset_num_timesteps=reset).num_timesteps == (64 if reset else 96 + 64)
    assert model._n_updates == 15


class StopTrainingOnTimeLimit(BaseCallback):
    """Sets its flag between two rollouts, as a signal handler would."""

    def __init__(self):
        super().__init__()
        self.remaining_rollouts, self.must_stop = 2, False

    def _on_rollout_end(self):
        self.remaining_rollouts -= 1
        self.must_stop = self.remaining_rollouts <= 0

    def _on_step(self):
        return not self.must_stop


@pytest.mark.filterwarnings("ignore:Training had changed")
@pytest.mark.parametrize("stage_count", [1, 3])
def test_time_limited_jobs_complete_every_stage(stage_count):
    for _ in range(2 + 3 * (stage_count - 1) // 2):
        simulate_restart()
        model, time_limit, update_counts = build_tiny_model("PPO"), StopTrainingOnTimeLimit(), []
        for _ in range(stage_count):
            model.learn(96, [AutoResumeCallback("run", 32), time_limit], reset_num_timesteps=False)
            update_counts.append(model._n_updates)
    assert update_counts == [9, 18, 27][:stage_count] and model.num_timesteps == 96 * stage_count


@pytest.mark.parametrize("restarts", [True, False])
def test_request_for_the_remaining_timesteps_continues_the_interrupted_call(restarts):
    model = build_tiny_model("DQN")
    with pytest.raises(ConnectionError):
        train(model, 64, callbacks=[CallAt(10, raise_error)])
    if restarts:
        model.save("model")
        simulate_restart()
        model = type(model).load("model", create_tracer_envs("DQN"))
    train(model, 64 - model.num_timesteps, reset_num_timesteps=False)
    assert model.num_timesteps == 64 and model.replay_buffer.pos == 32 and not list(Path("run").glob("call-*"))


def test_calls_of_format_2_are_restored_in_order():
    shutil.copytree(ROOT / "tests/data/checkpoints-v2-calls", "run")
    model = SafePPO(
        "MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8, n_epochs=1, seed=0, policy_kwargs={"net_arch": []}
    )
    assert [model.learn(8, AutoResumeCallback("run", 8, keep=1))._n_updates for _ in range(4)] == [1, 2, 3, 4]
    assert len(list(Path("run").glob("call-*/model.zip"))) == 3


@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_model_that_is_reloaded_before_its_first_update_starts_the_next_call(name):
    model = build_tiny_model(name, **({"learning_starts": 999} if name == "DQN" else {}))
    train(model, 32, callbacks=[ConvertCallback(lambda *_: model.num_timesteps < 8)]).save("model")
    assert train(type(model).load("model", create_tracer_envs(name)), 32).env.get_attr("steps") == [16, 16]
    assert Path("run/call-000001").exists()
