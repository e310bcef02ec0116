import errno
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from stable_baselines3.common.logger import configure

from sb3_safe import AutoResumeCallback
from sb3_safe.__main__ import main
from sb3_safe.cli.assessment import assess_run
from sb3_safe.cli.plots import plot_run
from sb3_safe.cli.runs import find_runs, load_run
from tests.cli.report_helpers import parse_row, train_with_log, write_progress
from tests.helpers import NAN, ROOT, CallAt, build_tiny_model, create_tracer_envs, get_sb3_class

COLLAPSING = [20, 490, 490, 25, 25]


@pytest.mark.parametrize(("name", "is_plain_sb3"), [("PPO", True), ("PPO", False), ("SAC", True), ("DQN", False)])
def test_short_run_has_no_failure_and_is_not_called_healthy(name, is_plain_sb3, run_report):
    train_with_log(build_tiny_model(name, cls=get_sb3_class(name) if is_plain_sb3 else None), 128)
    exit_status, output = run_report()
    assert exit_status == 0 and output.startswith("No failure found") and "cannot show whether the agent" in output
    assert "Not checked: return collapse, constant return, entropy collapse (the log has" in output
    assert ("Not checked: faults" in output) == is_plain_sb3


def test_rising_return_is_healthy_and_summarized(run_report):
    write_progress(".", [20, 490, 400, 480])
    exit_status, output = run_report()
    assert exit_status == 0 and output.startswith("Healthy")
    assert parse_row(output, "Mean return") == ["20", "490", "68,000", "480"]
    assert "Checked: non-finite values, return collapse, constant return." in output
    assert "Not checked: divergence (the log has no losses)." in output


def test_flat_return_is_not_called_healthy(run_report):
    write_progress(".", 20 + np.random.default_rng(0).normal(size=100))
    exit_status, output = run_report()
    assert exit_status == 0 and "has not risen by more than its noise" in output.splitlines()[0]


def test_collapse_names_the_peak_and_the_best_earlier_checkpoint(run_report):
    write_progress("run", [20, 300, 490, 25, 25])
    exit_status, output = run_report("run")
    assert exit_status == 1 and output.startswith("Not healthy: return collapse.") and "No checkpoint or best" in output
    assert "peak of 486.2 at timestep 100,000 to 25" in output
    model = build_tiny_model("PPO").learn(0)
    write_progress("run/other", [1, 2])
    for directory, timestep in [("models", 50_000), ("models", 96_000), ("models", 190_000), ("other", 100_000)]:
        model.num_timesteps = timestep
        model.save(f"run/{directory}/rl_model_{timestep}_steps")
    assert f"go back to is {Path('run/models/rl_model_96000_steps.zip')}" in run_report("run")[1]
    model.num_timesteps = 90_000
    model.save("run/best_model")
    assert "best_model.zip, from timestep 90,000" in run_report("run")[1]


def test_constant_return_is_a_failure(run_report):
    write_progress(".", [0, 0])
    exit_status, output = run_report()
    assert exit_status == 1 and "it was 0 from timestep 2,000 to 200,000" in output


@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_divergence_in_the_first_update_of_plain_sb3_is_found(name, run_report):
    model = build_tiny_model(
        name,
        create_tracer_envs(name, action_space=create_tracer_envs("DQN").action_space),
        cls=get_sb3_class(name),
        learning_rate=3e4,
    )
    model.set_logger(configure(".", ["csv"]))
    model.learn(256, log_interval=1)
    exit_status, output = run_report()
    assert exit_status == 1 and "critic's values" in output and "learning_rate=30000" in output


def test_findings_are_listed_in_order_and_plotted(capsys):
    env = create_tracer_envs("PPO", {"faults": {40: {"obs": NAN}, 70: {"obs": NAN}}}, {})
    train_with_log(build_tiny_model("PPO", env, ent_coef=1.0, learning_rate=0.1), 1024)
    assert main(["report", "."]) == 1 and imread("report.png").std() > 0.05
    verdict, first, second, *_ = capsys.readouterr().out.splitlines()
    assert verdict.startswith("Not healthy: observation faults, divergence.")
    assert first.startswith("First, by timestep 96: 2 observation faults")
    assert "The policy's std went from" in second and "lower ent_coef" in second
    run = load_run(find_runs(Path())[0])
    axes = {axis.get_ylabel(): axis for axis in plot_run(run, assess_run(run)).axes}
    assert list(axes) == ["return", "entropy", "exploration", "absolute loss", "KL", ""]
    assert np.allclose(axes["entropy"].lines[0].get_ydata(), -run.progress.get_series("train/entropy_loss"))


@pytest.mark.parametrize("log_format", ["csv", "tensorboard"])
def test_nan_in_a_log_of_plain_sb3_is_found(log_format, run_report):
    model = build_tiny_model(
        "TD3",
        create_tracer_envs("TD3", {"faults": {40: {"reward": NAN}}}),
        cls=get_sb3_class("TD3"),
        learning_starts=999,
    )
    train_with_log(model, 150, formats=[log_format])
    assert "First, by timestep 48: Not finite: rollout/ep_rew_mean." in run_report()[1]


def test_read_only_directory_keeps_the_verdict(run_report, monkeypatch):
    def raise_read_only_error(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", raise_read_only_error)
    write_progress("good", [20, 490])
    write_progress("failed", COLLAPSING)
    exit_status, output = run_report("good")
    assert exit_status == 0 and "The plot was not saved" in output and "--plot" in output
    assert run_report("failed")[0] == 1
    assert run_report("good", "--plot", "requested.png")[0] == 2


def test_missing_log_is_explained(run_report):
    assert "set_logger" in run_report()[1]
    assert run_report("absent") == (2, "error: absent does not exist.\n")


def raise_simulator_error(model):
    raise OSError("the simulator has exited")


@pytest.mark.parametrize("log", ["no log", "progress.csv", "TensorBoard"])
def test_checkpoint_directory_shows_faults_and_progress(log, run_report):
    env = create_tracer_envs("PPO", {"faults": {40: {"obs": NAN}}}, {})
    model = build_tiny_model("PPO", env, tensorboard_log="tb" if log == "TensorBoard" else None)
    if log == "progress.csv":
        model.set_logger(configure("logs", ["csv"]))
    with pytest.warns(RuntimeWarning), pytest.raises(OSError):
        model.learn(1024, [AutoResumeCallback("run", 64), CallAt(120, raise_simulator_error)])
    shutil.rmtree("logs", ignore_errors=True)
    exit_status, output = run_report("run")
    assert exit_status == 1 and "1 observation fault in all" in output and log in output and "Mean return" in output
    assert "The last fault: observation[" in output and "is at timestep 224 of 1,024." in output
    exit_status, output = run_report(max(Path("run").glob("checkpoint-*")))
    assert exit_status == 1 and f"Plot: {Path('run/report.png')}" in output


def test_checkpoints_without_a_log_keep_a_divergence(run_report):
    with pytest.warns(RuntimeWarning, match="diverging"):
        build_tiny_model("PPO", ent_coef=1.0, learning_rate=0.1).learn(1024, AutoResumeCallback("run", 9999))
    exit_status, output = run_report()
    assert exit_status == 1 and "std" in output and "where training ended" in output


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_damaged_checkpoint_is_named_and_no_pickled_code_runs(run_report):
    callback = CallAt(999, raise_simulator_error)
    callback.state_dict = lambda: {"value": CreatesFileWhenUnpickled()}
    build_tiny_model("PPO").learn(128, [AutoResumeCallback("run", 64), callback])
    assert run_report()[0] == 0 and not Path("unpickled").exists()
    pickle.loads(Path("run/checkpoint-000002/state.pkl").read_bytes())
    assert Path("unpickled").exists()
    Path("run/checkpoint-000002/model.zip").write_bytes(b"")
    exit_status, output = run_report()
    assert exit_status == 1 and "checkpoint-000002 is damaged" in output and "at timestep 64 of 128" in output
    Path("run/checkpoint-000001/state.pkl").unlink()
    assert run_report()[0] == 2


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_checkpoint_formats_are_read(version, run_report):
    shutil.copytree(ROOT / f"tests/data/checkpoints-v{version}", "run")
    exit_status, output = run_report()
    assert exit_status < 2 and "checkpoint-000001 is at timestep" in output and "Mean return" in output
