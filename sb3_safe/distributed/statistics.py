"""Means and variances over the samples of all ranks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch as th
from torch import Tensor

from sb3_safe.core.health import NumericalError
from sb3_safe.distributed.ranks import Ranks

Moments = tuple[np.ndarray, np.ndarray, float]


def standardize_across_ranks(
    ranks: Ranks, batches: Sequence[Tensor], eps: float = 1e-8, min_std: float = 0.0
) -> list[Tensor]:
    """Normalize each batch of advantages together with the batch at the same index on every other rank.

    One all-reduce covers all batches. Each rank fills its own row of a table, so a NaN identifies its rank. Means and
    squared deviations are divided by the largest absolute value, which avoids cancellation and overflow.
    """
    table, sizes = np.zeros((ranks.size, 5, len(batches))), np.array([batch.numel() for batch in batches])
    concatenated = th.cat([batch.flatten() for batch in batches if batch.numel()] or [batches[0].flatten()])
    # Not every device has float64.
    host_values = concatenated.cpu().double()
    if (is_nonempty := sizes > 0).any():
        values, lengths = host_values.numpy(force=True), sizes[is_nonempty]
        starts = np.cumsum(lengths) - lengths
        with np.errstate(invalid="ignore"):
            low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
            values = values / np.maximum(np.maximum(-low, high), 1e-300).repeat(lengths)
            average = np.add.reduceat(values, starts) / lengths
            deviations = np.add.reduceat((values - average.repeat(lengths)) ** 2, starts)
        table[ranks.rank][:, is_nonempty] = lengths, low, high, average, deviations
    ranks.all_reduce(th.from_numpy(table))
    if invalid_ranks := np.flatnonzero(~np.isfinite(table).all(axis=(1, 2))).tolist():
        raise NumericalError(
            f"The advantages have no finite mean and std: those of rank {', rank '.join(map(str, invalid_ranks))} "
            "are not all finite. Check the rewards and values that they came from."
        )
    counts, lows, highs, means, squares = table.swapaxes(0, 1)
    magnitudes, total = np.maximum(-lows, highs), counts.sum(axis=0)
    unit = np.where(magnitudes.max(axis=0) > 0, magnitudes.max(axis=0), 1.0)
    means, squares = means * (magnitudes / unit), squares * (magnitudes / unit) ** 2
    mean = (counts * means).sum(axis=0) / np.maximum(total, 1)
    std = np.sqrt((squares + counts * (means - mean) ** 2).sum(axis=0) / np.maximum(total - 1, 1))
    constant = np.where(counts > 0, lows, np.inf).min(axis=0) == np.where(counts > 0, highs, -np.inf).max(axis=0)
    divisor = np.where(constant, np.inf, np.maximum(std, min_std / unit) + eps / unit)
    # A single sample has no std, and is returned unchanged.
    terms = np.where(total < 2, [[1], [0], [1]], [unit, mean, divisor]).repeat(sizes, axis=1)
    units, centers, divisors = th.as_tensor(terms, device=host_values.device)
    normalized = (
        ((host_values / units - centers) / divisors).to(th.result_type(batches[0], 1.0)).to(concatenated.device)
    )
    return [part.view(batch.shape) for part, batch in zip(normalized.split(sizes.tolist()), batches, strict=True)]


def merge_moments(base: Moments, branches: Sequence[Moments]) -> Moments:
    """Return the running ``(mean, var, count)`` of ``base`` plus the samples that each branch has added to it."""
    mean, var, count = base
    duplicate_count = len(branches) - 1
    total = sum(branch[2] for branch in branches) - duplicate_count * count
    shift = sum(n * (m - mean) for m, _, n in branches) / total
    square = (sum(n * (v + (m - mean) ** 2) for m, v, n in branches) - duplicate_count * count * var) / total
    return mean + shift, np.maximum(square - shift**2, 0), total
