"""The fault records, counts, limits and messages that all guards share."""

from __future__ import annotations

import copy
import sys
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from sb3_safe.core.types import StateDict
from sb3_safe.core.values import InvalidValue

_LIBRARIES = ("sb3_safe", "stable_baselines3", "sb3_contrib", "contextlib")


class NumericalError(ValueError):
    """Training cannot continue. The message says which value is at fault, where, and what to try."""


class FaultWarning(RuntimeWarning):
    """Training recovered from a fault, or is diverging."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, and point at the user's own line, such as the call of ``learn``.

    :param message: The text
    :param category: The class of the warning
    """
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


ADVICE = {
    "observation": "Look for a division by zero or an unstable simulation in the env.",
    "reward": "Look for a division by zero, or the log or root of a negative number, in the env's reward.",
    "action": "Check the action noise, and the policy's own layers on this observation.",
    "action mask": "End the episode when no action is legal, or always allow one that does nothing.",
    "physics": "Use a smaller simulation timestep, weaker actuators or softer contacts.",
    "worker": "Run this env alone in a DummyVecEnv to debug it.",
    "gradient": "Lower learning_rate, normalize observations and rewards, and check custom layers and hooks.",
    "loss": "Lower learning_rate, normalize observations and rewards, and check custom layers.",
    "weights": "Lower learning_rate, and check any optimizer or callback that writes to the weights.",
    "advantage": "The env's outputs were valid, so look at callbacks, a custom buffer or the critic.",
}
# The condition under which each kind of fault may be ignored.
_IGNORE_CONDITIONS = {
    "observation": "your features extractor replaces such values",
    "reward": "a callback or your buffer replaces such values",
    "action mask": "the env accepts any action in that state",
    "physics": "it is intended",
}
ENV_KINDS = ("observation", "reward", "action", "action mask", "physics", "worker")
IGNORABLE = (*(kind for kind in ADVICE if kind not in ("advantage", "worker")), "spike", "divergence")

RECENT_FAULTS = 32
MAX_EXCESS_FAILURES = 100


@dataclass(frozen=True)
class Fault:
    """One fault.

    :param kind: The quantity at fault, such as ``"reward"``
    :param description: What was seen and where, as a sentence
    :param timestep: ``num_timesteps`` when it was seen
    :param env: Index of the env, for a fault that came from one
    :param observation: That env's last valid observation, as the env gave it
    :param action: The action that followed that observation
    :param spike: Whether the value was finite, and a fault only for being far out of scale
    """

    kind: str
    description: str
    timestep: int
    env: int | None = None
    observation: Any = field(default=None, repr=False)
    action: Any = field(default=None, repr=False)
    spike: bool = False


class FailureCounter:
    """Detects when most recent attempts have failed at one source, such as an env or an optimizer.

    :param max_excess_failures: The number by which failed attempts may exceed successful ones
    """

    def __init__(self, max_excess_failures: int = MAX_EXCESS_FAILURES) -> None:
        self._max_excess_failures = max_excess_failures
        self._excess_failures = self._last_attempt = 0

    def record_failure(self, attempt: int) -> bool:
        """Record a failed attempt, and return whether to abort.

        :param attempt: The number of the attempt. Those since the last failure have succeeded.
        """
        success_count = max(attempt - self._last_attempt - 1, 0)
        self._last_attempt, self._excess_failures = attempt, max(self._excess_failures - success_count, 0) + 1
        if self._excess_failures < self._max_excess_failures:
            return False
        self._excess_failures = 0
        return True


class Health:
    """The faults that one model has encountered so far.

    :ivar counts: Number of faults of each kind
    :ivar recent: The last few :class:`Fault` records, oldest first
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.recent: deque[Fault] = deque(maxlen=RECENT_FAULTS)
        # The diagnostics write these three: the trend of each divergence metric, samples of the learning curve,
        # and a description of the metrics that are out of bounds.
        self.trends: dict[str, dict[str, Any]] = {}
        self.learning_curve: list[tuple[float, ...]] = []
        self.divergence_summary = ""
        # By source, such as an optimizer. They persist across calls of learn, which a script may make in a loop.
        self.attempts: Counter[str] = Counter()
        self.failure_counters: defaultdict[str, FailureCounter] = defaultdict(FailureCounter)
        # In a distributed run: this process's rank, and the faults in the other ranks' envs.
        self.rank: int | None = None
        self.remote_counts: Counter[str] = Counter()
        self.strict = False
        self.ignored: tuple[str, ...] = ()
        # The first invalid observation or reward that ignore_faults has let through.
        self.ignored_value: InvalidValue | None = None
        self._reported_topics: set[str] = set()

    def __repr__(self) -> str:
        return f"Health(counts={dict(self.counts)})"

    @property
    def total(self) -> int:
        """Number of faults of all kinds."""
        return self.counts.total()

    def configure(self, on_fault: str, ignore_faults: Iterable[str]) -> None:
        """Validate and apply the model's settings.

        :param on_fault: ``"recover"`` or ``"raise"``
        :param ignore_faults: The kinds of fault not to check for
        """
        if on_fault not in ("recover", "raise"):
            raise ValueError(f'on_fault must be "recover" or "raise", not {on_fault!r}.')
        ignored = (ignore_faults,) if isinstance(ignore_faults, str) else tuple(ignore_faults)
        for kind in ignored:
            if kind not in IGNORABLE:
                raise ValueError(f"ignore_faults cannot hold {kind!r}. Choose from {IGNORABLE}.")
        self.strict, self.ignored = on_fault == "raise", ignored

    def report(self, fault: Fault, outcome: str, abort: bool = False, topic: str | None = None) -> None:
        """Record a fault, and warn or raise.

        :param fault: The fault
        :param outcome: What recovery did, as a sentence
        :param abort: Whether most recent attempts have failed where this one came from
        :param topic: There is one warning per topic, which by default is the fault's kind
        """
        if self.strict:
            raise self.create_error(fault)
        if abort:
            raise self.create_error(
                fault, "Training stopped, as most recent steps failed too. The model is still finite."
            )
        self.warn_fault(fault, outcome, topic, 'To stop here instead, pass on_fault="raise".')

    def warn_fault(self, fault: Fault, outcome: str, topic: str | None = None, suffix: str = "") -> None:
        """Record a fault and warn, even with ``on_fault="raise"``.

        :param fault: The fault
        :param outcome: What recovery did, as a sentence
        :param topic: There is one warning per topic, which by default is the fault's kind
        :param suffix: The last sentence of the warning
        """
        self._record(fault)
        if self.mark_reported(topic or fault.kind):
            counter = f"Further ones are counted in {get_log_key(fault.kind)}."
            warn(f"{self._describe_fault(fault)}\n{outcome} {counter} {suffix}".rstrip(), FaultWarning)

    def create_error(self, fault: Fault, outcome: str = "") -> NumericalError:
        """Record a fault that ends the run, and return the error to raise.

        :param fault: The fault
        :param outcome: The state that the model is left in, as a sentence
        """
        self._record(fault)
        return NumericalError(f"{self._describe_fault(fault)}\n{outcome}".rstrip())

    def warn_once(self, topic: str, message: str) -> None:
        """Issue a ``UserWarning``, unless its topic has been reported.

        :param topic: Identifies the warning
        :param message: Its text
        """
        if self.mark_reported(topic):
            warn(message, UserWarning)

    def mark_reported(self, topic: str) -> bool:
        """Return True only on the first call with a topic.

        :param topic: Identifies a warning or a message
        """
        is_first = not self.has_reported(topic)
        self._reported_topics.add(topic)
        return is_first

    def has_reported(self, topic: str) -> bool:
        """Return whether a topic has been reported.

        :param topic: Identifies a warning or a message
        """
        return topic in self._reported_topics

    def get_log_values(self) -> dict[str, int]:
        """Return the counts under their log keys."""
        counts = self.counts + self.remote_counts
        return {"safety/faults": counts.total(), **{get_log_key(kind): count for kind, count in counts.items()}}

    def state_dict(self) -> StateDict:
        """Return the history as built-in types and arrays."""
        recent, trends = [dict(vars(fault)) for fault in self.recent], copy.deepcopy(self.trends)
        return {
            "counts": dict(self.counts + self.remote_counts),
            "recent": recent,
            "told": sorted(self._reported_topics),
            "trends": trends,
            "learning_curve": list(self.learning_curve),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the history.

        :param state: A result of :meth:`state_dict`
        """
        self.counts, self._reported_topics = Counter(state["counts"]), set(state["told"])
        self.recent = deque((Fault(**fields) for fields in state["recent"]), RECENT_FAULTS)
        self.trends, self.learning_curve = copy.deepcopy(state["trends"]), list(state.get("learning_curve", ()))

    def _record(self, fault: Fault) -> None:
        self.counts[fault.kind] += 1
        self.recent.append(fault)

    def _describe_fault(self, fault: Fault) -> str:
        rank = "" if self.rank is None else f"On rank {self.rank}: "
        return f"{rank}{fault.description}\n{self.get_advice(fault.kind, fault.spike)}"

    def get_advice(self, kind: str, is_outlier: bool = False) -> str:
        """Return the remedy for a fault, given what else is known about the run.

        :param kind: The kind of the fault
        :param is_outlier: Whether its value is finite, and only far out of scale
        """
        if is_outlier:
            return f'{ADVICE[kind]} If the value is intended, pass ignore_faults=("spike",).'
        if kind in _IGNORE_CONDITIONS:
            return f'{ADVICE[kind]} If {_IGNORE_CONDITIONS[kind]}, pass ignore_faults=("{kind}",).'
        if kind != "worker" and (value := self.ignored_value) and value.kind in self.ignored:
            return (
                f"The likely cause is that ignore_faults lets invalid values through: {value.label} from the env "
                f'{value.state}. Replace such values yourself, or remove "{value.kind}" from ignore_faults.'
            )
        if kind != "worker" and (summary := self.divergence_summary):
            return f"Training had been diverging. {summary}"
        return ADVICE[kind]


def get_log_key(kind: str) -> str:
    """Return the log key that counts the faults of one kind.

    :param kind: The kind, such as ``"reward"``
    """
    return f"safety/{kind.replace(' ', '_')}_faults"
