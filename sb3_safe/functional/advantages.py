"""Advantage normalization that neither overflows nor amplifies rounding."""

from __future__ import annotations

import torch as th
from torch import Tensor

# Below this magnitude, no sum or square of advantages overflows float32.
_MAX_UNSCALED_MAGNITUDE = 1e15


def standardize_advantages(advantages: Tensor, eps: float = 1e-8, min_std: float = 0.0) -> Tensor:
    """Normalize advantages that are known to be finite, with no branch on their values.

    :param advantages: Fewer than two are returned unchanged
    :param eps: Added to the std
    :param min_std: A lower bound on the std
    """
    if advantages.numel() < 2:
        return advantages
    low, high = advantages.detach().min(), advantages.detach().max()
    peak = th.maximum(-low, high)
    # Division by 1 is exact, so ordinary input gives SB3's result bit for bit.
    scale = th.where(peak > _MAX_UNSCALED_MAGNITUDE, peak, 1.0)
    scaled = advantages / scale
    if advantages.dim() == 1 and advantages.stride(0) > 1:
        # TRPO's subsample is strided, and torch sums strided values in another order.
        scaled = scaled.repeat_interleave(advantages.stride(0))[:: advantages.stride(0)]
    std = scaled.std().clamp(min=min_std / scale) if min_std else scaled.std()
    return th.where(low == high, 0.0, (scaled - scaled.mean()) / (std + eps / scale))
