import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch as th
from stable_baselines3.common.logger import configure

from sb3_safe.cli.progress import RETURN, TIMESTEPS, read_csv, read_events
from tests.cli.report_helpers import train_with_log, write_file
from tests.helpers import build_tiny_model, get_sb3_class


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("log")
    train_with_log(
        build_tiny_model("PPO", cls=get_sb3_class("PPO"), n_epochs=1), 1024, directory, ["csv", "tensorboard"]
    )
    return directory


def read_cells(text):
    return pd.read_csv(io.StringIO(text), dtype=str)


def parse_text(text):
    write_file("progress.csv", text)
    return read_csv(Path("progress.csv"))


def concatenate_resumed_log(text):
    rows = read_cells(text)
    return rows[:20].to_csv(index=False) + rows[15:][rows.columns[::-1]].to_csv(index=False)


def append_truncated_timestep(text):
    rows = read_cells(text).iloc[[*range(32), 31]]
    return rows[sorted(rows, key=TIMESTEPS.__eq__)].to_csv(index=False, lineterminator="\n")[:-3]


EQUIVALENT_FORMS = {
    "excel": lambda text: "\ufeff" + text.replace("\n", "\r\n").replace("e-", "E-"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "pandas": lambda text: pd.read_csv(io.StringIO(text)).to_csv(),
    "title and blank rows": lambda text: "My run, 2027\n\n" + text.replace("\n", "\n\n") + ",,,\n",
    "no last line break": str.rstrip,
    "unfinished row": lambda text: text + text.splitlines()[-1][:25],
    "unfinished last cell": append_truncated_timestep,
    "spaces": lambda text: text.replace(",", ", "),
    "resumed": concatenate_resumed_log,
}


@pytest.mark.parametrize("form", EQUIVALENT_FORMS)
def test_equivalent_file_gives_the_same_values(form, log_directory):
    text = (log_directory / "progress.csv").read_text()
    expected = pd.read_csv(io.StringIO(text)).set_index(TIMESTEPS, drop=False).rename_axis(None).astype(float)
    actual = parse_text(EQUIVALENT_FORMS[form](text))
    assert {RETURN, "train/value_loss"} < set(actual.values) and not actual.is_non_finite.any(axis=None)
    pd.testing.assert_frame_equal(actual.values, expected[actual.values.columns])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text.partition("\n")[0] + "\n", "no rows yet"),
        (lambda text: text.encode("utf-16"), "UTF-8"),
        (lambda text: read_cells(text)[::-1].to_csv(), "Sort them"),
        (lambda text: text + "1," * 40 + "\n", "not a regular table"),
        (lambda text: read_cells(text).replace({TIMESTEPS: {"1024": "1.024"}}).to_csv(), "row 32: .* is '1.024'"),
        (lambda text: f'{TIMESTEPS},{RETURN}\n10,990\n20,"1,234"\n', "row 2: .* is '1,234'"),
    ],
)
def test_ambiguous_file_is_rejected_with_the_cause(transform, message, log_directory):
    with pytest.raises(ValueError, match=message):
        parse_text(transform((log_directory / "progress.csv").read_text()))


@pytest.mark.parametrize("key", ["train/aux_loss", "train/loss"])
@pytest.mark.parametrize(
    "value",
    [th.tensor(0.5), 2 * th.ones(1, requires_grad=True), [1, (2, 3)], np.eye(2), 'a "b", (c\nd', {"a": 1, "b": 2}],
    ids=["tensor", "tensor with grad_fn", "list", "array", "text", "dict"],
)
def test_non_numeric_column_is_ignored(key, value):
    logger = configure(".", ["csv"])
    for timestep in (10, 20, 30):
        logger.record(key, value)
        if timestep == 10:
            logger.dump()
        logger.record(TIMESTEPS, timestep)
        logger.record(RETURN, timestep / 4)
        logger.dump()
    logger.close()
    assert read_csv(Path("progress.csv")).get_series(RETURN).to_dict() == {10: 2.5, 20: 5, 30: 7.5}


@pytest.mark.parametrize(("name", "timestep_count"), [("PPO", 32), ("PPO", 96), ("DQN", 48), ("DQN", 96)])
def test_loop_that_resets_the_timesteps_is_one_continuous_log(name, timestep_count):
    model = build_tiny_model(name, cls=get_sb3_class(name))
    model.set_logger(configure(".", ["csv"]))
    for _ in range(4):
        model.learn(timestep_count)
    progress = read_csv(Path("progress.csv"))
    assert (progress.restart_count, progress.rewinds, progress.values.index[-1]) == (3, [], 4 * timestep_count)


@pytest.mark.parametrize("form", ["file", "directory", "truncated"])
def test_event_files_give_the_values_of_the_csv(form, log_directory):
    path = Path(shutil.copy(next(log_directory.glob("events.*")), "."))
    if form == "truncated":
        path.write_bytes(path.read_bytes() + path.read_bytes()[:30])
    actual, expected = read_events(path if form == "file" else Path()), read_csv(log_directory / "progress.csv")
    for key in (RETURN, "train/value_loss", "train/entropy_loss"):
        pd.testing.assert_series_equal(actual.get_series(key), expected.get_series(key), rtol=1e-6)
