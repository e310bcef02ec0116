"""Measures where a run's time goes, and gives advice if a long run is slow for a reason that the user can fix."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import perf_counter

from stable_baselines3.common.logger import Logger

from sb3_safe.core.health import Health

_PHASES = ("env", "acting", "update")
_SECONDS_BEFORE_ADVICE = 120.0
_MIN_SHARE_FOR_ADVICE = 1 / 3


class Stopwatch:
    """Adds up the seconds of each phase. The remainder goes to callbacks, logging and bookkeeping.

    :param health: Gives each piece of advice once
    :param iterate_remedies: Yields the name of each function that runs eagerly but need not, and the remedy
    :ivar seconds: The code that runs a phase adds to its entry
    """

    def __init__(self, health: Health, iterate_remedies: Callable[[], Iterable[tuple[str, str]]]) -> None:
        self._health, self._iterate_remedies = health, iterate_remedies
        self.seconds = dict.fromkeys(_PHASES, 0.0)
        self._total_seconds = 0.0
        self.start()

    def start(self) -> None:
        """Begin a training session."""
        self._last_time = perf_counter()
        self._at_last_record = dict(self.seconds), self._total_seconds

    def add_update(self, start_time: float) -> None:
        """Count an update that has just ended, and give advice if that is due.

        :param start_time: The ``perf_counter`` at its start
        """
        self._update_total()
        self.seconds["update"] += self._last_time - start_time
        if self._total_seconds <= _SECONDS_BEFORE_ADVICE:
            return
        for name, remedy in self._iterate_remedies():
            phase, subject = ("update", "The update") if name == "the update" else ("acting", "Acting")
            if (share := self.seconds[phase] / self._total_seconds) > _MIN_SHARE_FOR_ADVICE:
                self._health.warn_once(
                    "speed", f"{subject} takes {share:.0%} of this run's time, and could be faster. {remedy}"
                )

    def _update_total(self) -> None:
        now = perf_counter()
        self._total_seconds, self._last_time = self._total_seconds + now - self._last_time, now

    def record(self, logger: Logger) -> None:
        """Log each phase's share of the time since the last call.

        :param logger: The model's logger
        """
        self._update_total()
        earlier_seconds, earlier_total = self._at_last_record
        self._at_last_record, elapsed = (dict(self.seconds), self._total_seconds), self._total_seconds - earlier_total
        for phase in _PHASES:
            share = (self.seconds[phase] - earlier_seconds[phase]) / elapsed if elapsed > 0 else None
            logger.record(f"time/{phase}_share", share)
