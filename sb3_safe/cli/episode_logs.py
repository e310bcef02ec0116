"""Reads the files of ``Monitor`` and ``EvalCallback`` into the columns that SB3 would have logged."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_safe.cli.csv_tables import parse_table, read_text, split_tables
from sb3_safe.cli.progress import (
    EPISODE_LENGTH,
    EVALUATION_RETURN,
    EVALUATION_SUCCESS_RATE,
    RETURN,
    SUCCESS_RATE,
    Progress,
    unwrap_counter,
)
from sb3_safe.diagnostics.curves import DEFAULT_WINDOW_SIZE

MONITOR_FILES, EVALUATIONS_FILE = "*monitor.csv", "evaluations.npz"
_MONITOR_KEYS = {"r": RETURN, "l": EPISODE_LENGTH, "is_success": SUCCESS_RATE}
# The first mean covers this many episodes, so that one outlier episode is not the best return.
_MIN_WINDOW_SIZE = 10
# A spreadsheet quotes this line of JSON, or splits it into cells.
_COMMENT_LINE = re.compile(r"^\W*#\W*t_start.*\n?", re.MULTILINE)


def is_monitor_file(path: Path) -> bool:
    """Return whether a file has the name or the header of a Monitor file."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return path.match(MONITOR_FILES) or bool(split_tables("".join(islice(file, 20)), "l"))


def read_env_id(path: Path) -> str | None:
    """Return the ``env_id`` in the first line of a Monitor file, if it has one."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        match = re.search(r'env_id[":\s]+([^"}]+)', file.readline())
    return match[1] if match and match[1] not in ("None", "null") else None


def read_monitors(paths: Sequence[Path]) -> Progress:
    """Merge the episodes of a run's envs by their end times. A timestep is the sum of the episode lengths so far.

    :raises ValueError: If no episode has ended, or a value is ambiguous
    """
    frames = [frame for path in paths for frame in _iterate_episode_frames(path) if len(frame)]
    if not frames:
        raise ValueError(f"{paths[0]} holds no episode yet.")
    episodes = pd.concat(frames).sort_values("t", kind="stable").filter(list(_MONITOR_KEYS))
    episodes = episodes.set_axis(episodes["l"].cumsum().to_numpy(int)).rename(columns=_MONITOR_KEYS)
    min_window_size = int(np.clip(len(episodes) // 4, 1, _MIN_WINDOW_SIZE))
    is_finite = np.isfinite(episodes)
    means = episodes.where(is_finite).rolling(DEFAULT_WINDOW_SIZE, min_periods=min_window_size).mean()
    return Progress(means, ~is_finite[[RETURN]])


def _iterate_episode_frames(path: Path) -> Iterator[pd.DataFrame]:
    """Yield the episodes under each header of a file, with ``t`` as an absolute time."""
    # Concatenated files have a start time each.
    preamble, *sections = re.split(r"^(?=\W*#\W*t_start)", read_text(path), flags=re.MULTILINE)
    # Text above the first start time may be a title.
    if not sections or split_tables(preamble, "l"):
        sections.insert(0, preamble)
    for text in sections:
        match = re.search(r"t_start\W+(\d+(\.\d+)?)", text)
        start_time = float(match[1]) if match else 0.0
        text = _COMMENT_LINE.sub("", text)
        # Monitor(override_existing=False) writes no header to a new file.
        if re.match(r"[-\d.e+]+,\d+,[\d.e-]+", text):
            extra_count = text.partition("\n")[0].count(",") - 2
            text = f"r,l,t{',extra' * extra_count}\n{text}"
        table_texts = split_tables(text, "l")
        if not table_texts and text.strip():
            raise ValueError(f"{path} has no header r,l,t. It must be a Monitor file, saved as CSV in UTF-8.")
        for table_text in table_texts:
            episodes = _parse_episodes(path, table_text)
            if len(episodes):
                yield episodes.assign(t=_unwrap_times(episodes["t"].to_numpy()) + start_time)


def _parse_episodes(path: Path, table_text: str) -> pd.DataFrame:
    episodes, is_non_finite = parse_table(path, table_text, (*_MONITOR_KEYS, "t"), "l")
    if episodes.empty:
        return episodes
    for name in ("r", "t"):
        if name not in episodes:
            raise ValueError(f"{path} has no numeric column {name}. A Monitor file has the columns r, l and t.")
        if (is_empty := episodes[name].isna() & ~is_non_finite[name]).any():
            raise ValueError(f"{path}, data row {is_empty.idxmax() + 1}: {name} is empty.")
    return episodes


def _unwrap_times(times: np.ndarray) -> np.ndarray:
    """Continue the clock wherever a later process has appended to a file, and so has started at 0 again."""
    is_restart = np.diff(times) < 0
    if is_restart.sum() > max(len(times) // 10, 1):
        # A spreadsheet has sorted the rows by another column.
        return times
    return unwrap_counter(times, is_restart)


def read_evaluations(path: Path) -> Progress:
    """Read ``evaluations.npz``. A NaN in it marks a discarded evaluation, and counts as a missing value.

    :raises ValueError: If it is damaged, or is not from ``EvalCallback``
    """
    try:
        with np.load(path) as arrays:
            timesteps = arrays["timesteps"].astype(int)
            columns = {EVALUATION_RETURN: arrays["results"].mean(1)}
            if len(arrays.get("successes", ())) == len(timesteps):
                columns[EVALUATION_SUCCESS_RATE] = arrays["successes"].mean(1)
        values = pd.DataFrame(columns, timesteps, dtype=float)
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an intact {EVALUATIONS_FILE} of EvalCallback: {error}") from None
    if values.empty:
        raise ValueError(f"{path} holds no evaluation yet.")
    # A callback that is used for several calls of learn appends to its file.
    values = values.set_axis(unwrap_counter(timesteps, np.diff(timesteps) < 0))
    return Progress(values, np.isinf(values))
