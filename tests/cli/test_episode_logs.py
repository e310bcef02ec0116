import csv
import io
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_safe.cli.episode_logs import read_monitors
from sb3_safe.cli.progress import RETURN
from tests.cli.report_helpers import format_monitor, parse_row, write_file
from tests.helpers import Tracer, build_tiny_model, get_sb3_class

RETURNS = np.linspace(-20.25, 300.5, 150).round(3)


def parse_monitors(*contents):
    paths = [Path(f"{index}.monitor.csv") for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        write_file(path, content)
    return read_monitors(paths)


def save_in_spreadsheet(text, delimiter=",", decimal="."):
    """Quote the first line's cells and pad every row, as a spreadsheet does."""
    comment, *rows = csv.reader(io.StringIO(text))
    output = io.StringIO()
    rows = [[*comment, ""], *([cell.replace(".", decimal) for cell in row] for row in rows)]
    csv.writer(output, delimiter=delimiter).writerows(rows)
    return "\ufeff" + output.getvalue()


def reverse_rows(text):
    comment, header, *rows = text.splitlines()
    return "\n".join([comment, header, *rows[::-1], ""])


EQUIVALENT_FORMS = {
    "unchanged": str,
    "windows": lambda text: text.replace("\n", "\r\r\n"),
    "spreadsheet": save_in_spreadsheet,
    "decimal commas": lambda text: save_in_spreadsheet(text, ";", ","),
    "title": lambda text: f"My run\n\n{text}",
    "no comment": lambda text: text.partition("\n")[2],
    "no header": lambda text: text.split("\n", 2)[2],
    "unfinished row": lambda text: text + "12.5,5",
    "sorted by return": reverse_rows,
    "appended by a second process": lambda _: (
        format_monitor(RETURNS[:90]) + format_monitor(RETURNS[90:]).split("\n", 2)[2]
    ),
    "concatenated": lambda _: format_monitor(RETURNS[90:], 1.8e9) + format_monitor(RETURNS[:90]),
}


@pytest.mark.parametrize("form", EQUIVALENT_FORMS)
def test_monitor_file_gives_the_mean_of_the_last_100_episodes(form):
    actual = parse_monitors(EQUIVALENT_FORMS[form](format_monitor(RETURNS))).get_series(RETURN)
    assert actual.index.tolist() == list(range(500, 7550, 50))
    assert np.allclose(actual, [RETURNS[max(end - 100, 0) : end].mean() for end in range(10, 151)])


def test_monitor_files_are_merged_by_absolute_time():
    first, second = format_monitor(RETURNS[::2], 100, interval=2), format_monitor(RETURNS[1::2], 101, interval=2)
    expected = parse_monitors(format_monitor(RETURNS)).get_series(RETURN)
    assert np.allclose(parse_monitors(second, first, format_monitor([])).get_series(RETURN), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_monitor([]), "no episode yet"),
        (format_monitor(RETURNS).encode("utf-16"), "UTF-8"),
        (format_monitor([1.5, '"1,234.5"']), "row 2: r is '1,234.5'"),
        (format_monitor([1.5, "#DIV/0!"]), "row 2: r is '#div/0!'"),
        (format_monitor(["(1.5)"]), r"row 1: r is '\(1.5\)'"),
        (format_monitor([1.5, ""]), "row 2: r is empty"),
        (format_monitor([1.5]).replace(",50,", ",1.000,"), "row 1: l is '1.000'"),
    ],
    ids=[
        "empty",
        "utf-16",
        "thousands separator",
        "error cell",
        "accounting format",
        "empty cell",
        "separator in a length",
    ],
)
def test_ambiguous_monitor_file_is_rejected_with_the_cause(content, message):
    with pytest.raises(ValueError, match=message):
        parse_monitors(content)


def test_collapse_and_nan_are_found_in_a_monitor_file(run_report):
    write_file("collapsed/monitor.csv", format_monitor(np.interp(range(1500), [0, 400, 900, 950], [20, 490, 490, 20])))
    write_file("renamed.csv", format_monitor([1.0, 2.0, np.nan, 3.0]))
    assert run_report("collapsed")[1].startswith("Not healthy: return collapse")
    assert "by timestep 150: Not finite: rollout/ep_rew_mean" in run_report("renamed.csv")[1]


def test_directory_of_rl_zoo_shows_training_evaluation_and_success(run_report):
    def create_env():
        return Tracer(faults=lambda step: {"reward": 2.0, "info": {"is_success": step % 24 == 0}})

    env = make_vec_env(create_env, 2, monitor_dir="run", monitor_kwargs={"info_keywords": ("is_success",)})
    callback = EvalCallback(make_vec_env(create_env), n_eval_episodes=2, eval_freq=48, log_path="run", verbose=0)
    build_tiny_model("PPO", env, cls=get_sb3_class("PPO")).learn(192, callback)
    env.close()
    exit_status, output = run_report("run")
    assert exit_status == 0 and "Read: 2 Monitor files in run, " in output
    assert parse_row(output, "Mean return")[-1] == parse_row(output, "Evaluation return")[-1] == "24"
    assert parse_row(output, "Success rate")[-1] == parse_row(output, "Evaluation success rate")[-1] == "0.5"
    Path("run/evaluations.npz").write_bytes(b"")
    exit_status, output = run_report("run")
    assert exit_status == 0 and "Not read: " in output and "Mean return" in output


def test_evaluations_alone_show_a_collapse_and_skip_a_discarded_evaluation(run_report):
    means = np.interp(range(30), [0, 8, 18, 20], [-1200, -150, -150, -1200])
    means[3] = np.nan
    np.savez("evaluations", timesteps=np.arange(1, 31) * 1000, results=means[:, None] + [-5, 5])
    exit_status, output = run_report("evaluations.npz")
    assert exit_status == 1 and output.startswith("Not healthy: return collapse.")
    assert parse_row(output, "Evaluation return") == ["-1,200", "-150", "9,000", "-1,200"]
