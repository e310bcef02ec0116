"""Detects, from a few metrics per update, that training is diverging, before it overflows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from sb3_safe.diagnostics.remedies import LOWER_POLICY_LEARNING_RATE, format_remedies


class Rule(NamedTuple):
    """A metric diverges when it exceeds ``factor`` times both its first value and its expected scale.

    :ivar required_count: The number of consecutive values that must exceed the limit
    :ivar scale_factor: If the scale is known, the metric also diverges above this multiple of the scale alone. That
        detects a divergence that is already present in the first value.
    :ivar is_cause: A cause is always reported, and a symptom only if nothing else has been
    """

    name: str
    factor: float
    meaning: str
    remedies: tuple[str, ...]
    required_count: int = 1
    scale_factor: float | None = None
    is_relative_to_first: bool = True
    is_cause: bool = False


RULES = {
    "std": Rule(
        "The policy's std",
        50,
        "Most actions are now clipped to their bounds",
        ("lower ent_coef", "lower target_entropy", "lower target_kl", LOWER_POLICY_LEARNING_RATE),
        scale_factor=1e4,
        is_cause=True,
    ),
    "precision": Rule(
        "The inverse of the policy's std",
        1e5,
        "The std is collapsing, which makes log-probabilities explode",
        (LOWER_POLICY_LEARNING_RATE, "lower target_kl", "raise ent_coef", "raise target_entropy"),
        is_cause=True,
    ),
    "ent_coef": Rule(
        "The entropy coefficient",
        1e3,
        "The policy cannot reach target_entropy",
        ("lower target_entropy", "give ent_coef a fixed value"),
        is_cause=True,
    ),
    "value": Rule(
        "The scale of the critic's values (V or Q)",
        100,
        "No return can be that large",
        (
            "lower learning_rate",
            "lower gamma",
            "lower tau",
            "raise target_update_interval",
            "normalize observations and rewards",
        ),
        scale_factor=100,
    ),
    "kl": Rule(
        "The KL of one update",
        5,
        "Each update replaces the policy",
        ("lower learning_rate", "lower n_epochs", "lower target_kl", "set target_kl"),
        required_count=3,
        is_relative_to_first=False,
    ),
    "gradient": Rule(
        "The gradient norm",
        1e6,
        "The loss is far too steep",
        ("lower learning_rate", "normalize observations and rewards"),
        required_count=3,
    ),
}
LOG_KEYS = tuple(
    f"train/{name}"
    for name in ("std", "ent_coef", "approx_kl", "grad_norm", "value_loss", "critic_loss", "actor_loss", "loss")
)
_MAX_HORIZON = _MAX_ACTION_BOUND = 1e4
# A large initial value may be an effect of initialization, so it must persist for this many values.
_SCALE_REQUIRED_COUNT = 3


def read_metrics(logs: Mapping[str, Any]) -> dict[str, float]:
    """Compute the metrics named in ``RULES``.

    :param logs: One update's log values. None and NaN stand for a missing value.
    """
    values = {key.removeprefix("train/"): logs.get(key) for key in LOG_KEYS}
    train = {name: abs(float(value)) for name, value in values.items() if value is not None and value == value}
    names = {"std": "std", "ent_coef": "ent_coef", "kl": "approx_kl", "gradient": "grad_norm"}
    metrics = {metric: train[name] for metric, name in names.items() if name in train}
    if "std" in metrics:
        metrics["precision"] = 1 / max(metrics["std"], 1e-45)
    value_scales = [math.sqrt(train[name]) for name in ("value_loss", "critic_loss") if name in train]
    if "actor_loss" in train:
        value_scales.append(train["actor_loss"])
    elif "loss" in train and not value_scales:
        # DQN logs only its TD error, which is at most a tenth of Q while Q diverges.
        value_scales.append(10 * train["loss"])
    if value_scales:
        metrics["value"] = max(value_scales)
    return metrics


class TaskScale(NamedTuple):
    """The magnitudes that determine how large the metrics of a healthy run can be.

    :ivar reward: The largest absolute reward
    :ivar action_bound: The largest absolute action, if actions are clipped and not squashed
    :ivar is_known: Whether ``reward`` was measured, and nothing else explains a large initial value
    """

    reward: float
    gamma: float
    action_bound: float = 1.0
    is_known: bool = True

    def compute_expected_scales(self, ent_coef: float) -> dict[str, float]:
        """Return the scale of each metric whose scale is not 1.

        :param ent_coef: SAC's entropy coefficient, whose bonus is part of the return
        """
        reward = max(self.reward, 1.0)
        value = (reward + ent_coef) / max(1 - self.gamma, 1 / _MAX_HORIZON)
        std = min(max(self.action_bound, 1.0), _MAX_ACTION_BOUND)
        return {"std": std, "ent_coef": reward, "value": value, "gradient": value}


class DivergenceDetector:
    """Applies ``RULES`` to the successive updates of one run.

    :param trends: The state of each metric, which is updated in place. Checkpoints store it, keys included.
    :param settings: The algorithm's constructor arguments, which select the remedies
    """

    def __init__(self, trends: dict[str, dict[str, Any]], settings: Mapping[str, object]) -> None:
        self._trends, self._settings = trends, settings

    def add_update(self, logs: Mapping[str, Any], timestep: int, scale: TaskScale) -> list[str]:
        """Return a message for each metric that has just diverged, causes before symptoms.

        :param logs: The update's log values
        :param timestep: The timestep of the update
        :param scale: The task's magnitudes so far
        """
        metrics = read_metrics(logs)
        scales = scale.compute_expected_scales(metrics.get("ent_coef", 0.0))
        return [
            f"Training is diverging. {self._describe_trend(metric)}"
            for metric in RULES
            if metric in metrics
            and self._add_value(metric, metrics[metric], timestep, scales.get(metric, 1.0), scale.is_known)
        ]

    def describe_current(self) -> str:
        """Describe every metric whose last value exceeded its limit."""
        diverging = (metric for metric in RULES if self._trends.get(metric, {}).get("times_over"))
        return " ".join(map(self._describe_trend, diverging))

    def find_onset(self) -> int:
        """Return the earliest timestep since which a metric has exceeded its limit in every update."""
        diverging = [trend for trend in self._trends.values() if trend["times_over"]]
        return min(trend.get("onset", trend["last_timestep"]) for trend in diverging)

    def describe_reported(self) -> list[tuple[int, str]]:
        """Return the onset and a message for each metric that has been reported."""
        return [
            (trend.get("onset", trend["last_timestep"]), f"Training is diverging. {self._describe_trend(metric)}")
            for metric, trend in self._trends.items()
            if trend["told"]
        ]

    def _add_value(self, metric: str, value: float, timestep: int, scale: float, is_scale_known: bool) -> bool:
        """Update one trend, and return whether to report it now."""
        if not math.isfinite(value):
            return False
        rule, trend = RULES[metric], self._trends.get(metric)
        if trend is None:
            trend = {"first": value, "first_timestep": timestep, "last": 0.0, "last_timestep": 0}
            trend = self._trends[metric] = trend | {"times_over": 0, "told": False}
        if value > rule.factor * (max(scale, trend["first"]) if rule.is_relative_to_first else scale):
            required_count = rule.required_count
        elif is_scale_known and rule.scale_factor is not None and value > rule.scale_factor * scale:
            required_count = _SCALE_REQUIRED_COUNT
        else:
            trend["times_over"] = 0
            return False
        if not trend["times_over"]:
            trend["onset"] = timestep
        trend.update(last=value, last_timestep=timestep, times_over=trend["times_over"] + 1)
        is_reported = trend["told"] if rule.is_cause else any(other["told"] for other in self._trends.values())
        if is_reported or trend["times_over"] < required_count:
            return False
        trend["told"] = True
        return True

    def _describe_trend(self, metric: str) -> str:
        rule, trend = RULES[metric], self._trends[metric]
        return (
            f"{rule.name} went from {trend['first']:.3g} at timestep {trend['first_timestep']:,} "
            f"to {trend['last']:.3g} at timestep {trend['last_timestep']:,}. "
            f"{rule.meaning}: {format_remedies(rule.remedies, self._settings)}."
        )
