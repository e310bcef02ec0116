"""sb3-contrib's quantile Huber loss, with a third of the passes over all pairs of quantiles."""

from __future__ import annotations

import torch as th
from torch import Tensor


def compute_quantile_huber_loss(current: Tensor, target: Tensor, sum_over_quantiles: bool = True) -> Tensor:
    """``E[|tau - (u < 0)| huber(u)]`` for ``u = target - current`` (Dabney et al., 2018, Distributional RL with QR).

    With ``c = clip(u, -1, 1)``, ``huber(u)`` is ``c (u - c / 2)`` and its slope is ``c``. So the gradient is known
    from the forward pass, and no pair has to be visited again.
    """
    count = current.shape[-1]
    with th.no_grad():
        taus = ((th.arange(count, device=current.device, dtype=current.dtype) + 0.5) / count)[:, None]
        errors = target.unsqueeze(-2) - current.unsqueeze(-1)
        slopes = errors.clamp(-1, 1)
        weighted = th.addcmul(0.5 * slopes, slopes.abs(), taus - 0.5)
        value = weighted.flatten() @ th.sub(errors, slopes, alpha=0.5).flatten()
        gradient = -weighted.sum(dim=-1)
    return (value + ((current - current.detach()) * gradient).sum()) / (
        errors.numel() / (count if sum_over_quantiles else 1)
    )
