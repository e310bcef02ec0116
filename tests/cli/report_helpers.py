"""Writes logs and runs ``report`` on them."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.logger import configure

from sb3_safe.__main__ import main


@pytest.fixture
def run_report(capsys, monkeypatch):
    """A function that returns the exit status and the output. It builds the plot, but skips the slow rendering."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)

    def run_command(*paths):
        capsys.readouterr()
        exit_status = main(["report", *map(str, paths or ["."])])
        return exit_status, "".join(capsys.readouterr())

    return run_command


def train_with_log(model, timestep_count, directory=".", formats=("csv",)):
    """Train, and return the warning messages."""
    model.set_logger(configure(str(directory), list(formats)))
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        model.learn(timestep_count)
    return [str(record.message) for record in records]


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_progress(directory, returns):
    """Write 100 rows of 2,000 timesteps, whose mean return passes through ``returns`` at equal intervals."""
    values = np.interp(np.linspace(0, len(returns) - 1, 100), range(len(returns)), returns)
    rows = [f"{2000 * (index + 1)},{value},100" for index, value in enumerate(values)]
    header = "time/total_timesteps,rollout/ep_rew_mean,rollout/ep_len_mean"
    write_file(Path(directory, "progress.csv"), "\n".join([header, *rows, ""]))


def format_monitor(returns, start_time=1.7e9, env_id="Task-v0", interval=0.25):
    """Return a Monitor file with episodes of 50 steps."""
    rows = [f"{value},50,{interval * (index + 1)}" for index, value in enumerate(returns)]
    return "\n".join([f'#{{"t_start": {start_time}, "env_id": "{env_id}"}}', "r,l,t", *rows, ""])


def parse_row(output, label):
    """Return the cells that follow ``label`` in a table of the output."""
    (line,) = (line for line in output.splitlines() if line.startswith(f"{label}  "))
    return line.removeprefix(label).split()
