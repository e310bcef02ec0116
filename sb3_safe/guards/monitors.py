"""Keeps values that are not an episode's true return out of the records of ``Monitor`` and ``VecMonitor``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecMonitor

from sb3_safe.compat.patching import Patches
from sb3_safe.core.monitors import get_monitors
from sb3_safe.core.types import Env
from sb3_safe.guards.env_validator import EnvValidator
from sb3_safe.guards.outputs import has_invalid_return

Row = dict[str, float]


def skip_truncated_episodes(monitor: VecMonitor, validator: EnvValidator, patches: Patches) -> None:
    """Make a ``VecMonitor`` write no row for an episode that a fault has truncated, as a ``Monitor`` does.

    :param monitor: The wrapper
    :param validator: The nearest validator beneath it
    :param patches: Receives the patches
    """
    recovery = validator.recovery

    def is_truncated(_: Row) -> bool:
        if not recovery.truncations:
            return False
        # VecMonitor goes through the envs in order, and zeroes an env's length just before it writes the row.
        return np.flatnonzero(monitor.episode_lengths == 0).max(initial=-1) in recovery.truncations

    recovery.info_keywords = tuple({*recovery.info_keywords, *monitor.info_keywords})
    _skip_rows(monitor.results_writer, is_truncated, patches)


def skip_invalid_returns(env: Env, patches: Patches) -> None:
    """Keep each ``Monitor`` of an env from writing the return that an invalid last reward gives.

    :param env: The outermost wrapper
    :param patches: Receives the patches
    """
    for monitor in get_monitors(env):
        _skip_rows(monitor.results_writer, has_invalid_return, patches)


def _skip_rows(writer: ResultsWriter | None, is_skipped: Callable[[Row], bool], patches: Patches) -> None:
    if writer is not None:
        patches.wrap(writer, "write_row", partial(_write_row_unless, is_skipped))


def _write_row_unless(is_skipped: Callable[[Row], bool], write_row: Callable[[Row], None], epinfo: Row) -> None:
    if not is_skipped(epinfo):
        write_row(epinfo)
