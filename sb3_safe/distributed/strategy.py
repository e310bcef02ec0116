"""The points at which an update synchronizes with other ranks. For one process, each method is an identity."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch as th
from torch import Tensor

from sb3_safe.core.types import Batches, Info
from sb3_safe.distributed.ranks import Ranks
from sb3_safe.distributed.statistics import standardize_across_ranks
from sb3_safe.functional.advantages import standardize_advantages


class Strategy:
    """Training in a single process."""

    @property
    def ranks(self) -> Ranks | None:
        """The process group, or None in a single process."""
        return None

    def collect_rollout(self, collect: Callable[[], object]) -> object:
        """Collect a rollout."""
        return collect()

    def record_episode(self, info: Info) -> None:
        """Record the last ``info`` of an episode that has ended on this rank."""

    def count_samples(self, count: Callable[[], int]) -> int:
        """Check and count each rank's samples with ``count``, and return their sum."""
        return count()

    def check_schedule_values(self, values: dict[str, object]) -> None:
        """Check that the schedules have returned the same values on all ranks."""

    def iterate_epoch(self, batches: Batches, batch_size: int | None, normalize: bool) -> Batches:
        """Yield one minibatch for each gradient step of the job. It is None if this rank has no samples left."""
        return batches

    def standardize_advantages(self, advantages: Tensor) -> Tensor:
        """Normalize a minibatch's advantages, unless :meth:`iterate_epoch` has."""
        return standardize_advantages(advantages)

    def average_value(self, value: Tensor) -> Tensor:
        """Return the mean of a value over the ranks' samples in the current gradient step."""
        return value

    def average_step_rows(self, rows: Tensor) -> Tensor:
        """Average over the ranks one row of values for each gradient step of the epoch so far."""
        return rows

    def average_gradients(self, parameters: list[Tensor], loss: Tensor) -> Tensor:
        """Average the gradients over the ranks in place, and return the mean loss."""
        return loss

    def finish_update(self) -> None:
        """Finish an update, before its weights are validated and snapshotted."""


class DataParallel(Strategy):
    """Every rank has its own samples, and all take the same steps on the weighted mean of their gradients.

    :param call_eagerly: Calls a function as an eager node of a captured graph
    :ivar sample_counts: The number of samples on each rank in the current update
    """

    def __init__(self, call_eagerly: Callable[..., Tensor]) -> None:
        self._call_eagerly = call_eagerly
        self.sample_counts: list[int] = []
        # This rank's fraction of the samples in each gradient step of the epoch so far, which may be 0.
        self._sample_fractions: list[float] = []

    @property
    def ranks(self) -> Ranks:
        return Ranks.join()

    def iterate_epoch(self, batches: Batches, batch_size: int | None, normalize: bool) -> Batches:
        ranks, size = self.ranks, batch_size or max(self.sample_counts)
        # Masks give the ranks different sample counts.
        sizes = np.clip(np.array(self.sample_counts)[:, None] - np.arange(0, max(self.sample_counts), size), 0, size)
        fractions, self._sample_fractions = (sizes[ranks.rank] / sizes.sum(axis=0)).tolist(), []
        steps = list(batches) if self.sample_counts[ranks.rank] else []
        advantages = [batch.advantages for batch, _ in steps] + [th.empty(0, device="cpu")] * (
            len(fractions) - len(steps)
        )
        if normalize:
            advantages = standardize_across_ranks(ranks, advantages)
        for index, fraction in enumerate(fractions):
            self._sample_fractions.append(fraction)
            batch, indices = steps[index] if index < len(steps) else (None, np.arange(0))
            yield batch and batch._replace(advantages=advantages[index]), indices

    def standardize_advantages(self, advantages: Tensor) -> Tensor:
        return advantages

    def average_value(self, value: Tensor) -> Tensor:
        with th.no_grad():
            return self._call_eagerly(self._compute_weighted_sum, value.detach())

    def _compute_weighted_sum(self, value: Tensor) -> Tensor:
        return self.ranks.all_reduce(value * self._sample_fractions[-1])

    def average_step_rows(self, rows: Tensor) -> Tensor:
        return self.ranks.all_reduce(rows * rows.new_tensor(self._sample_fractions)[:, None])

    def average_gradients(self, parameters: list[Tensor], loss: Tensor) -> Tensor:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        gradients = [th.zeros_like(each) if each.grad is None else each.grad for each in trained]
        has_gradient = [parameter.grad is not None for parameter in trained]
        flat = self.average_value(
            th.cat([*(each.reshape(-1) for each in gradients), loss.view(1), loss.new_tensor(has_gradient)])
        )
        *means, loss, rank_fractions = flat.split([*(each.numel() for each in trained), 1, len(trained)])
        # A head with no gradient on any rank must get none, or weight decay would move it.
        for parameter, mean, exists in zip(
            trained, means, has_gradient if all(has_gradient) else rank_fractions.tolist(), strict=True
        ):
            if exists:
                parameter.grad = mean.view_as(parameter).clone()
        return loss.view(())

    @th.no_grad()
    def broadcast_tensors(self, tensors: list[Tensor]) -> None:
        """Copy rank 0's tensors bitwise to every rank. A tensor's device may differ between ranks."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            group = [tensor for tensor in tensors if tensor.dtype == dtype]
            flat = th.cat([tensor.reshape(-1).to(tensors[0].device) for tensor in group])
            flat = self.ranks.all_reduce(th.zeros_like(flat) if self.ranks.rank else flat)
            for tensor, values in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(values.view_as(tensor))
