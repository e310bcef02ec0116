"""The log of how recent episodes ended."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from sb3_safe.core.episodes import STOP_REASONS, get_stop_reason
from sb3_safe.core.health import Health, warn

# The mean return is biased once faults have truncated this many of the recent episodes, and this fraction of them.
_MIN_BIASING_COUNT, _MIN_BIASING_FRACTION = 5, 0.1


class EpisodeLog:
    """Keeps the stop reason of each recent episode.

    :param health: Issues each warning once
    :param size: The number of episodes
    """

    def __init__(self, health: Health, size: int) -> None:
        self._health = health
        self.reasons: deque[str] = deque(maxlen=size)

    def add(self, info: Mapping[str, object], env: VecEnv | None, has_returns: bool) -> None:
        """Record the end of one episode.

        :param info: Its last ``info``
        :param env: The training env
        :param has_returns: Whether the model has the return of any episode
        """
        self.reasons.append(reason := get_stop_reason(info))
        if not has_returns and reason != "fault" and self._health.mark_reported("monitor") and not is_monitored(env):
            warn(
                "Episodes end but nothing records their returns, so rollout/ep_rew_mean stays None. "
                "Wrap each env in Monitor, as make_vec_env does, or the VecEnv in VecMonitor."
            )

    def evict_stale_entries(self, *buffers: deque[Any] | None) -> None:
        """Evict one old entry for each recent episode that a fault has truncated, or the means could freeze.

        :param buffers: SB3's buffers of recent returns and successes
        """
        if not (count := self.reasons.count("fault")):
            return
        size = self.reasons.maxlen or len(self.reasons)
        for buffer in buffers:
            while buffer and len(buffer) > size - count:
                buffer.popleft()
        min_count = max(min(_MIN_BIASING_COUNT, size), _MIN_BIASING_FRACTION * len(self.reasons))
        if self._health.total and count >= min_count:
            self._health.warn_once(
                "biased means",
                f"Faults have truncated {count} of the last {len(self.reasons)} episodes. rollout/ep_rew_mean and "
                "rollout/ep_len_mean cover only the others, so they are biased toward short episodes, and None if "
                "there are none. Judge the policy by an evaluation, and watch rollout/stop_reason_fault.",
            )

    def record(self, logger: Logger) -> None:
        """Log each stop reason's fraction, and None for the keys that SB3 omits until an episode has ended.

        :param logger: The model's logger
        """
        for key in {"rollout/ep_rew_mean", "rollout/ep_len_mean"} - logger.name_to_value.keys():
            logger.record(key, None)
        for reason in STOP_REASONS:
            fraction = self.reasons.count(reason) / len(self.reasons) if self.reasons else None
            logger.record(f"rollout/stop_reason_{reason}", fraction)


def is_monitored(env: VecEnv | None) -> bool:
    """Return whether a ``Monitor`` or ``VecMonitor`` records the episodes of a VecEnv.

    :param env: The VecEnv
    """
    try:
        return env is not None and (is_vecenv_wrapped(env, VecMonitor) or bool(env.env_is_wrapped(Monitor)[0]))
    except (NotImplementedError, AttributeError, TypeError, IndexError):
        # The VecEnv does not implement env_is_wrapped.
        return False
