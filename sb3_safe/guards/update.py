"""After each ``train``: skipped steps are reported, and weights that became invalid in another way are rolled back."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import chain

from stable_baselines3.common.logger import Logger

from sb3_safe.compat.patching import Patches
from sb3_safe.core.health import Fault, Health, NumericalError
from sb3_safe.core.logs import compute_mean, replace_non_finite_values
from sb3_safe.core.values import OVERFLOW_LIMIT
from sb3_safe.guards.base import Guard, TrainingContext
from sb3_safe.guards.optimizer import GuardedOptimizer, Skipped
from sb3_safe.guards.weights import Named, Weights, are_all_below_limit, find_invalid_tensor

# A snapshot costs in proportion to the weights, so larger models take fewer.
_MIN_STEPS_PER_SNAPSHOT = 64
_WEIGHTS_PER_STEP_BETWEEN_SNAPSHOTS = 12_000
_NORM_KEY = "train/grad_norm"


class UpdateGuard(Guard):
    """Keeps a snapshot of the last valid weights.

    :param health: Receives the faults
    :param weights: Holds the snapshot
    :param optimizer: Has the skipped steps
    :param get_timestep: Returns the model's timestep
    :param on_roll_back: Updates whatever is derived from the weights, after a rollback
    :ivar snapshot_every_train: For algorithms whose updates are few and long
    :ivar has_new_snapshot: Whether the last ``train`` ended with a snapshot
    """

    def __init__(
        self,
        health: Health,
        weights: Weights,
        optimizer: GuardedOptimizer,
        get_timestep: Callable[[], int],
        on_roll_back: Callable[[], None],
    ) -> None:
        self._health, self._weights, self._optimizer = health, weights, optimizer
        self._get_timestep, self._on_roll_back = get_timestep, on_roll_back
        self.snapshot_every_train = self.has_new_snapshot = False
        self._logger: Logger | None = None
        self._logged_norm: float | None = None
        self._train_count = self._snapshot_step_count = self._snapshot_interval = 0

    def attach(self, context: TrainingContext, patches: Patches) -> None:
        self._logger = context.logger

    def refuse_invalid_weights(self, remedy: str, named: Named | None = None) -> None:
        """Raise ``NumericalError`` if the model's tensors, or the given ones, are not finite.

        :param remedy: A sentence for the message
        :param named: Tensors by name, to check in place of the model's
        """
        if "weights" in self._health.ignored:
            return
        named = (
            dict(chain.from_iterable(each.items() for each in self._weights.get_tensors())) if named is None else named
        )
        exempt = self._weights.exempt
        if invalid := find_invalid_tensor({name: each for name, each in named.items() if name not in exempt}):
            raise NumericalError(
                f"The weights are not finite: {invalid.label} {invalid.state}. {remedy} "
                'To continue regardless, pass ignore_faults=("weights",).'
            )

    def take_snapshot(self) -> None:
        """Make the current weights the ones to roll back to."""
        tensors = self._weights.get_tensors()
        self._weights.take_snapshot(self._get_timestep(), tensors)
        size = sum(each.numel() for each in tensors[0].values() if not hasattr(each, "materialize"))
        step_count = max(_MIN_STEPS_PER_SNAPSHOT, size // _WEIGHTS_PER_STEP_BETWEEN_SNAPSHOTS)
        self._snapshot_interval = step_count * max(len(self._weights.get_optimizers()), 1)

    def before_train(self) -> bool:
        self._train_count += 1
        self._optimizer.begin_train()
        return True

    def after_train(self) -> None:
        assert self._logger is not None
        # A value that a subclass has recorded under this key stays.
        if self._logger.name_to_value.get(_NORM_KEY, self._logged_norm) is self._logged_norm:
            self._logged_norm = compute_mean(self._optimizer.norms)
            self._logger.record(_NORM_KEY, self._logged_norm)
        replace_non_finite_values(self._logger, "train/")
        step_count, skipped = self._health.attempts.total(), self._optimizer.skipped
        is_due = (
            self.snapshot_every_train
            or self._train_count == 1
            or step_count - self._snapshot_step_count >= self._snapshot_interval
        )
        self.has_new_snapshot = False
        if not (is_due or skipped or self._optimizer.unchecked):
            return
        tensors = self._weights.get_tensors()
        if skipped and find_invalid_tensor(tensors[1]):
            # The first invalid forward pass corrupted batch-norm statistics, which caused the other failures.
            self._weights.restore(only_buffers=True)
            del skipped[1:]
        if self.roll_back_if_invalid(tensors):
            return
        for step in skipped:
            self._report_skipped_step(step)
        if is_due:
            self._snapshot_step_count, self.has_new_snapshot = step_count, True
            self._weights.take_snapshot(self._get_timestep(), tensors)

    def roll_back_if_invalid(self, tensors: tuple[Named, Named, Named] | None = None) -> bool:
        """Restore the snapshot if the weights, buffers or optimizer state are invalid, and return whether they were.

        :param tensors: The current tensors, if the caller has them
        """
        self._optimizer.unchecked = False
        if "weights" in self._health.ignored:
            return False
        parameters, buffers, state = tensors or self._weights.get_tensors()
        if are_all_below_limit(chain(parameters.values(), buffers.values(), state.values())):
            return False
        if invalid := find_invalid_tensor(
            self._weights.mask_large_constants(parameters), OVERFLOW_LIMIT
        ) or find_invalid_tensor(state):
            self._weights.restore()
            self._on_roll_back()
        elif invalid := find_invalid_tensor(self._weights.get_tensors()[1]):
            self._weights.restore(only_buffers=True)
        else:
            return False
        self.refuse_invalid_weights("There is no earlier copy of it to roll back to.")
        outcome = f"The model was rolled back to timestep {self._weights.timestep:,}."
        self._report_fault(
            "weights", f"weights became invalid: {invalid.label} {invalid.state}", outcome, "weights", self._train_count
        )
        return True

    def _report_skipped_step(self, step: Skipped) -> None:
        causes = [] if step.loss is None else [f"loss is {step.loss}"]
        if step.norm is not None:
            state = "is nan" if math.isnan(step.norm) else "is infinite, or so large that its square overflows float32"
            causes.append(f"gradient of {self._weights.get_name(step.parameter)} {state}")
        kind = "gradient" if step.loss is None else "loss"
        self._report_fault(kind, ", and the ".join(causes), "The step was skipped.", step.source, step.attempt)

    def _report_fault(self, kind: str, description: str, outcome: str, source: str, attempt: int) -> None:
        timestep = self._get_timestep()
        abort = self._health.failure_counters[source].record_failure(attempt)
        self._health.report(Fault(kind, f"The {description} at timestep {timestep:,}.", timestep), outcome, abort)
