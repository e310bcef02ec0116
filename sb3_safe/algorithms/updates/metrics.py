"""The metrics of gradient steps, which stay on the device until the host needs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch as th
from torch import Tensor
from torch.optim import Optimizer

from sb3_safe.guards.optimizer import Clip, GuardedOptimizer, Outcome, get_step_parameters

Row = dict[str, float | None]


class Step(NamedTuple):
    """The metric for a loss that an optimizer has stepped on: the fields of an ``Outcome``, and whose they are."""

    outcome: Tensor
    optimizer: Optimizer
    clip: Clip | None


StepMetrics = Mapping[str, Tensor | Step]


class Layout:
    """Describes the vector of numbers from one gradient step."""

    def __init__(self, metrics: StepMetrics) -> None:
        self.value_names = [name for name, value in metrics.items() if not isinstance(value, Step)]
        self.steps = [
            (name, partial(get_step_parameters, *value[1:]))
            for name, value in metrics.items()
            if isinstance(value, Step)
        ]
        self.size = len(self.value_names) + len(Outcome._fields) * len(self.steps)

    def get_outcomes(self, numbers: list[float]) -> list[Outcome]:
        """Return the outcome of each optimizer's step."""
        size = len(Outcome._fields)
        return [Outcome(*numbers[start : start + size]) for start in range(len(self.value_names), len(numbers), size)]


PackedMetrics = tuple[Tensor, Layout]


def pack_metrics(metrics: StepMetrics) -> PackedMetrics:
    """Put the metrics of one gradient step into one tensor."""
    layout, outcomes = Layout(metrics), [value.outcome for value in metrics.values() if isinstance(value, Step)]
    values = [value.detach().reshape(()).float() for value in metrics.values() if isinstance(value, Tensor)]
    return th.cat([th.stack(values).to(outcomes[0].device), *outcomes] if values else outcomes), layout


class Metrics:
    """Collects the steps of one ``train``.

    :param strict: Whether an invalid step ends the update
    """

    def __init__(self, optimizer: GuardedOptimizer, strict: bool) -> None:
        self._optimizer, self._strict = optimizer, strict
        self._pending: list[PackedMetrics] = []
        self.rows: list[Row] = []

    def add(self, packed: PackedMetrics, may_halt: bool = False) -> bool:
        """Take one step's result, and return whether the update goes on. Only that decision waits for the device."""
        self._pending.append(packed)
        if not (may_halt or self._strict):
            return True
        outcomes = packed[1].get_outcomes(packed[0].tolist())
        return not any(each.halted or (self._strict and not self._optimizer.is_finite(*each[:2])) for each in outcomes)

    def read(self, average: Callable[[Tensor], Tensor] | None = None) -> list[Row]:
        """Bring the new steps to the host, and return their rows. The metrics of an invalid step are None.

        :param average: Makes the rows of steps with one layout those of all ranks
        """
        pending, self._pending, rows = self._pending, [], []
        tensors = [tensor for tensor, _ in pending]
        if average and pending:
            table, count = th.stack(tensors), len(pending[0][1].value_names)
            tensors = [th.cat([average(table[:, :count]), table[:, count:]], dim=1).flatten()]
        numbers, start = (tensors[0] if len(tensors) == 1 else th.cat(tensors)).tolist() if tensors else [], 0
        for _, layout in pending:
            step_numbers, start = numbers[start : start + layout.size], start + layout.size
            row: Row = {
                name: outcome.loss if self._optimizer.record_step(name, outcome, parameters) else None
                for (name, parameters), outcome in zip(layout.steps, layout.get_outcomes(step_numbers), strict=True)
            }
            rows.append(
                row
                | (
                    dict.fromkeys(layout.value_names)
                    if None in row.values()
                    else dict(zip(layout.value_names, step_numbers, strict=False))
                )
            )
        self.rows += rows
        return rows


def average_rows(rows: list[Row]) -> Row:
    """Return the mean of each metric over the valid steps, as the ``np.float64`` that SB3 logs."""
    means: Row = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [value for row in rows if (value := row.get(name)) is not None]
        means[name] = np.float64(sum(values) / len(values)) if values else None
    return means
