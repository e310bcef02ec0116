"""Conversion of a Gymnasium vector env's ``info`` into SB3's list with one dict per env."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from sb3_safe.core.episodes import IncompleteEpisodeInfo
from sb3_safe.core.types import Info


def split_infos(batched_info: Mapping[Any, Any] | Sequence[Info], env_count: int) -> list[Info]:
    """Return one new dict per env.

    :param batched_info: A dict of columns, in which ``"_key"`` masks the envs that have ``"key"``. A value that is
        not a column is given to every env. A list of dicts, as from ``DictInfoToList``, is copied.
    :param env_count: The length of a column
    """
    if not isinstance(batched_info, Mapping):
        return [dict(info) for info in batched_info]
    infos: list[Info] = [{} for _ in range(env_count)]
    for key, column in batched_info.items():
        if isinstance(key, str) and key.startswith("_") and _is_mask(key, batched_info):
            continue
        entries: Any = zip(infos, _split_column(column, env_count), strict=True)
        if (mask := batched_info.get(f"_{key}")) is not None:
            entries = compress(entries, mask)
        for info, value in entries:
            info[key] = value
    return infos


def _is_mask(key: str, batched_info: Mapping[Any, Any]) -> bool:
    # The mask of a key that is not a string, such as 0, is "_0".
    return key[1:] in batched_info or key[1:] in map(str, batched_info)


def _split_column(column: Any, env_count: int) -> Sequence[Any]:
    if isinstance(column, Mapping):
        return split_infos(column, env_count)
    if getattr(column, "shape", ())[:1] == (env_count,):
        # The env may reuse the array at its next step.
        return column.tolist() if column.ndim == 1 else list(copy.deepcopy(column))
    if isinstance(column, list) and len(column) == env_count:
        return column
    return [column] * env_count


class AutoresetStepInfo(IncompleteEpisodeInfo):
    """The ``info`` of a step that only resets an env. ``evaluate_policy`` must not count it as an episode."""

    def __missing__(self, key: str) -> None:
        """``VecMonitor`` reads its ``info_keywords`` at every ``done``."""
