"""A run's log as one table, from ``progress.csv`` or from TensorBoard's event files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_safe.cli.csv_tables import Table, parse_table, read_text, split_tables
from sb3_safe.core.health import ADVICE, get_log_key
from sb3_safe.diagnostics.divergence import LOG_KEYS

TIMESTEPS = "time/total_timesteps"
RETURN, EPISODE_LENGTH, SUCCESS_RATE = "rollout/ep_rew_mean", "rollout/ep_len_mean", "rollout/success_rate"
EVALUATION_RETURN, EVALUATION_SUCCESS_RATE = "eval/mean_reward", "eval/success_rate"
ENTROPY_LOSS, STD, LEARNING_RATE = "train/entropy_loss", "train/std", "train/learning_rate"
EVENT_FILES = "*tfevents*"
_ITERATIONS, _EPISODES = "time/iterations", "time/episodes"
# A user's own keys are not read, whatever their values.
USED_KEYS = {
    *(TIMESTEPS, _ITERATIONS, _EPISODES, RETURN, EPISODE_LENGTH, SUCCESS_RATE, "rollout/exploration_rate"),
    *(EVALUATION_RETURN, EVALUATION_SUCCESS_RATE, ENTROPY_LOSS, LEARNING_RATE, *LOG_KEYS),
    *(f"train/{name}" for name in ("policy_gradient_loss", "policy_loss", "ent_coef_loss", "kl", "kl_divergence_loss")),
    *("safety/faults", *map(get_log_key, ADVICE)),
}


class Progress(NamedTuple):
    """A log, indexed by timestep.

    :ivar values: The numbers, with NaN for an empty cell too
    :ivar is_non_finite: Where the log itself says NaN or inf
    :ivar rewinds: The timesteps to which the run went back. The rows that it then wrote again are omitted.
    :ivar restart_count: How often ``learn`` reset the timestep counter. The index continues across a reset.
    """

    values: pd.DataFrame
    is_non_finite: pd.DataFrame
    rewinds: Sequence[int] = ()
    restart_count: int = 0

    @classmethod
    def from_rows(cls, rows: Sequence[dict[str, float]]) -> Progress:
        """Build a log from rows that each have a timestep, in the order in which they were logged."""
        values = pd.DataFrame(rows, dtype=float)
        is_logged = pd.DataFrame([dict.fromkeys(row, 1) for row in rows]).notna()
        return cls.from_tables([Table(values, is_logged & ~np.isfinite(values))])

    @classmethod
    def from_tables(cls, tables: Sequence[Table]) -> Progress:
        """Build a log from the tables of successive loggers."""
        unwrapped = [_unwrap_restarts(table.values) for table in tables]
        timesteps = np.concatenate([timesteps for timesteps, _ in unwrapped])
        rewind_indices = np.flatnonzero(np.diff(timesteps) < 0) + 1
        # A row is superseded if the run later goes back to its timestep, or to an earlier one.
        limits = np.full(len(timesteps), np.inf)
        limits[rewind_indices - 1] = timesteps[rewind_indices]
        is_current = timesteps < np.minimum.accumulate(limits[::-1])[::-1]
        values, is_non_finite = (
            pd.concat(frames).set_axis(timesteps)[is_current] for frames in zip(*tables, strict=True)
        )
        restart_count = sum(count for _, count in unwrapped)
        return cls(values, is_non_finite.eq(True), timesteps[rewind_indices].tolist(), restart_count)

    def concatenate(self, other: Progress) -> Progress:
        """Return this log with the rows of another, ordered by timestep."""
        values, is_non_finite = (
            pd.concat(pair).sort_index(kind="stable") for pair in zip(self[:2], other[:2], strict=True)
        )
        return self._replace(values=values, is_non_finite=is_non_finite.eq(True))

    def select_keys(self, keys: Sequence[str]) -> Progress:
        """Return this log with only those of ``keys`` that it has."""
        return self._replace(values=self.values.filter(keys), is_non_finite=self.is_non_finite.filter(keys))

    def get_series(self, key: str) -> pd.Series:
        """Return the finite values of one key, of which there may be none."""
        if key not in self.values:
            return pd.Series(dtype=float)
        return self.values[key][np.isfinite(self.values[key].to_numpy())]


def _unwrap_restarts(values: pd.DataFrame) -> tuple[np.ndarray, int]:
    """Return timesteps that continue where ``learn`` has reset the counter, and the number of such resets."""
    timesteps = values[TIMESTEPS].to_numpy(int)
    if len(timesteps) < 2:
        return timesteps, 0
    increments = np.diff(timesteps)
    # The first row of a call is one logging interval after 0. A resumed run's is later.
    is_first_row = (timesteps[1:] == timesteps.min()) | (timesteps[1:] <= 1.5 * np.append(increments[1:], 0))
    is_restart = (increments < 0) & is_first_row
    if _EPISODES in values:
        is_restart |= (increments <= 0) & (values[_EPISODES] == values[_EPISODES].min()).to_numpy()[1:]
    if _ITERATIONS in values:
        is_first_iteration = (values[_ITERATIONS] == 1).to_numpy()
        is_restart |= (increments == 0) & is_first_iteration[1:] & is_first_iteration[:-1]
    return unwrap_counter(timesteps, is_restart), int(is_restart.sum())


def unwrap_counter(values: np.ndarray, is_restart: np.ndarray) -> np.ndarray:
    """Return the values of a counter that continues wherever it was reset to 0.

    :param values: The counter's successive values
    :param is_restart: For each value after the first, whether the counter was reset before it
    """
    return values + np.append(0, np.cumsum(values[:-1] * is_restart))


def read_events(path: Path) -> Progress:
    """Read one event file, or all those in one run's directory.

    :raises ValueError: If they hold nothing that SB3 logs
    """
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    except ImportError:
        raise ValueError(f"Reading {path} needs TensorBoard: pip install tensorboard") from None
    rows: list[dict[str, float]] = []
    for file in sorted(path.glob(EVENT_FILES)) if path.is_dir() else [path]:
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value") and value.tag in USED_KEYS:
                    if not rows or rows[-1][TIMESTEPS] != event.step or value.tag in rows[-1]:
                        rows.append({TIMESTEPS: event.step})
                    rows[-1][value.tag] = value.simple_value
    if not rows:
        raise ValueError(f"{path} holds none of SB3's scalars. They come after the first rollout, or four episodes.")
    return Progress.from_rows(rows)


def read_csv(path: Path) -> Progress:
    """Read ``progress.csv``.

    :raises ValueError: If it is not a log, or a value in it is ambiguous
    """
    # Concatenated logs have a header each, and SB3 orders the columns differently in every run.
    table_texts = split_tables(read_text(path), TIMESTEPS)
    if not table_texts and not read_text(path).strip():
        raise ValueError(f"{path} is empty. SB3 writes its first row after the first rollout, or four episodes.")
    if not table_texts:
        raise ValueError(
            f"{path} has no column {TIMESTEPS}. It must be SB3's progress.csv or a Monitor file, saved as CSV in UTF-8."
        )
    tables = [parse_table(path, text, USED_KEYS, TIMESTEPS) for text in table_texts]
    row_count = sum(len(table.values) for table in tables)
    if not row_count:
        raise ValueError(f"{path} has a header but no rows yet.")
    progress = Progress.from_tables(tables)
    if len(progress.rewinds) > max(row_count // 4, 1):
        raise ValueError(f"The rows of {path} are not in the order of training. Sort them by {TIMESTEPS}.")
    return progress
