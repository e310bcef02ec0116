from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from sb3_safe.__main__ import main
from sb3_safe.cli.runs import find_runs
from sb3_safe.cli.sweep import report_sweep
from tests.cli.report_helpers import format_monitor, parse_row, write_file, write_progress


def test_sweep_has_one_row_per_run_and_bootstrap_intervals(capsys):
    for seed, last_return in enumerate([400, 420, 440, 460, 480, 500, 520]):
        write_progress(f"sweep/seed_{seed}", [20, last_return])
    write_progress("sweep/seed_10", [20, 490, 490, 20, 20])
    assert main(["report", "sweep"]) == 1 and imread("sweep/report.png").std() > 0.05
    output = capsys.readouterr().out
    assert parse_row(output, str(Path("sweep/seed_0"))) == ["200,000", "20", "400", "400", "healthy"]
    assert output.splitlines()[8].endswith("return collapse") and "1 of 8 runs are not healthy" in output
    run_count, *numbers = (float(cell.strip("[],")) for cell in parse_row(output, "last return"))
    assert run_count == 8 and numbers[0] == 405 and numbers[3] == 450
    assert 250 < numbers[1] < 320 and 460 < numbers[2] < 500 and numbers[4] < 450 < numbers[5]


def test_plot_has_every_run_and_dashes_the_failed_one():
    write_progress("_first", [20, 400])
    write_progress("$second^$", [20, 490, 490, 20, 20])
    (axis,) = report_sweep(find_runs(Path()))[1].axes
    labels = [text.get_text() for text in axis.get_legend().get_texts()]
    assert labels == ["$second^$ (not healthy)", "_first", "interquartile mean"]
    assert [line.get_linestyle() for line in axis.lines] == ["--", "-", "-"]
    assert [line.get_ydata()[-1] for line in axis.lines] == [20, 400, 210]


def test_runs_given_by_name_are_counted_once(run_report):
    for name in "ab":
        write_progress(f"sweep/{name}", [20, 400])
    assert run_report("sweep/a", "sweep/b", "sweep")[1].splitlines()[:-1] == run_report("sweep")[1].splitlines()[:-1]


def test_unreadable_run_does_not_hide_the_others(run_report):
    write_progress("a", [20, 400])
    write_file("b/progress.csv", "")
    exit_status, output = run_report()
    assert exit_status == 2 and parse_row(output, "a")[-1] == "healthy" and "is empty" in output


def test_different_envs_are_not_averaged_together(run_report):
    for index, (env_id, value) in enumerate([("A-v0", 1.0), ("A-v0", 3.0), ("B-v0", 100.0), ("B-v0", 300.0)]):
        write_file(f"ppo/{env_id}_{index}/0.monitor.csv", format_monitor([value] * 5, env_id=env_id))
    output = run_report()[1]
    assert parse_row(output, "A-v0 last return")[:2] == ["2", "2"] and parse_row(output, "B-v0 last return")[1] == "200"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["logs/tb/PPO_1/events.out.tfevents.1"], {"logs/tb/PPO_1": 1}),
        (["progress.csv", "old/progress.csv", "eval/evaluations.npz"], {".": 2}),
        (["tb/PPO_1/events.out.tfevents.1", "monitor/0.monitor.csv", "eval/evaluations.npz"], {".": 3}),
        (["a/progress.csv", "b/0.monitor.csv", "c/evaluations.npz"], {"a": 1, "b": 1, "c": 1}),
        ([f"{run}/{file}" for run in "ab" for file in ("0.monitor.csv", "eval/monitor.csv")], {"a": 1, "b": 1}),
        ([f"{run}/{file}" for run in "ab" for file in ("log/progress.csv", "eval/evaluations.npz")], {"a": 2, "b": 2}),
    ],
)
def test_files_are_grouped_into_runs(files, expected):
    for path in files:
        write_file(path, "")
    assert {run.path.as_posix(): len(run.sources) for run in find_runs(Path())} == expected


def test_long_curve_is_thinned_and_keeps_its_last_value():
    for name in "ab":
        write_file(f"{name}/monitor.csv", format_monitor(np.arange(5000.0)))
    line = report_sweep(find_runs(Path()))[1].axes[0].lines[0]
    assert len(line.get_xdata()) <= 1000 and line.get_xydata()[-1].tolist() == [250_000, 4949.5]
