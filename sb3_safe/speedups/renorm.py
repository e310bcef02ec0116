"""CrossQ's batch renormalization, with a third of the passes over the batch and no branch on a tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch as th
from sb3_contrib.common.torch_layers import BatchRenorm1d
from torch import Tensor, nn

from sb3_safe.compat.patching import Replacement


def iterate_renorm_replacements(policy: nn.Module) -> Iterator[Replacement]:
    """Yield a faster ``forward`` for each such layer of ``policy``."""
    for module in policy.modules():
        if type(module) is BatchRenorm1d and module.affine:
            yield module, "forward", partial(_renormalize_batch, module)


class _Centre(th.autograd.Function):
    """Gives a batch minus its mean, that mean, and the unbiased variance."""

    @staticmethod
    def forward(ctx: Any, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = batch.mean(dim=0)
        centred = batch - mean
        ctx.save_for_backward(centred)
        ctx.mark_non_differentiable(mean)
        return centred, mean, (centred * centred).sum(dim=0) / (len(batch) - 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (centred,), (of_centred, _, of_variance) = ctx.saved_tensors, gradients
        return th.addcmul(of_centred - of_centred.mean(dim=0), centred, of_variance * (2 / (len(centred) - 1)))


def _renormalize_batch(layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``scale (x - mean + d std / r) / sqrt(var / r^2 + eps) + bias`` (Ioffe, 2017, Batch Renormalization)."""
    if x.dim() != 2 or len(x) < 2:
        return forward(x)
    if not layer.training:
        return th.addcmul(layer.bias, x - layer.ra_mean, layer.scale / (layer.ra_var + layer.eps).sqrt())
    centred, mean, variance = _Centre.apply(x)
    with th.no_grad():
        # While it warms up it is plain batch normalization, with r = 1 and d = 0.
        is_warmed_up, running_std = layer.steps > layer.warmup_steps, (layer.ra_var + layer.eps).sqrt()
        r = th.where(is_warmed_up, ((variance + layer.eps).sqrt() / running_std).clamp(1 / layer.rmax, layer.rmax), 1.0)
        d = th.where(is_warmed_up, ((mean - layer.ra_mean) / running_std).clamp(-layer.dmax, layer.dmax), 0.0)
        layer.ra_mean += layer.momentum * (mean - layer.ra_mean)
        layer.ra_var += layer.momentum * (variance - layer.ra_var)
        layer.steps += 1
    gain = layer.scale / (variance / r**2 + layer.eps).sqrt()
    return th.addcmul(layer.bias + gain * d * th.where(is_warmed_up, variance, 1.0).sqrt() / r, centred, gain)
