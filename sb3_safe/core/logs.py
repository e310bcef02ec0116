"""Represents undefined log values as None instead of NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.logger import Logger

_FLOATS = (float, np.floating)


def compute_mean(values: Sequence[float]) -> float | None:
    """Return the mean, or None if ``values`` is empty.

    :param values: The numbers
    """
    return sum(values) / len(values) if values else None


def replace_non_finite_values(logger: Logger, prefix: str = "", final: bool = False) -> None:
    """Replace by None each recorded number under ``prefix`` that is not finite.

    :param logger: The logger
    :param prefix: The start of the keys to check
    :param final: Whether they are about to be written. Until then ``record_mean`` needs its entries to be numbers.
    """
    values: dict[str, object] = logger.name_to_value  # type: ignore[assignment]
    for key, value in values.items():
        is_undefined = isinstance(value, _FLOATS) and not math.isfinite(value)
        if is_undefined and key.startswith(prefix) and (final or key not in logger.name_to_count):
            values[key] = None
