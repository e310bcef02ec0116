"""The ``info`` entries that mark how an episode has ended."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

STOP_REASONS = ("stop", "length", "fault")
# The ``info`` key of a step that a Gymnasium vector env has spent on its automatic reset.
AUTORESET_KEY = "autoreset_step"
# What wrappers and callbacks find in the ``info`` of a step that a fault has dropped.
DROPPED_INFO = {"left_out": True, "TimeLimit.truncated": True, "stop_reason": "fault"}


class IncompleteEpisodeInfo(dict[str, Any]):
    """The ``info`` of a ``done`` step that completes no valid episode. It ignores the entry that ``VecMonitor`` adds.

    It is pickled as a plain dict, since a replay buffer may store it.
    """

    def copy(self) -> IncompleteEpisodeInfo:
        return type(self)(self)

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "episode":
            super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def get_stop_reason(info: Mapping[str, object]) -> str:
    """Return which of ``STOP_REASONS`` ended an episode.

    :param info: Its last ``info`` from a VecEnv
    """
    # An env may have a reason of its own by that name.
    if info.get("stop_reason") == "fault" and info.get("left_out") is True:
        return "fault"
    return "length" if info.get("TimeLimit.truncated") else "stop"
