"""The analytic KL divergence between two of SB3's action distributions, finite in value and gradient."""

from __future__ import annotations

import torch as th
from stable_baselines3.common.distributions import Distribution
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal
from torch.nn.functional import logsigmoid

# A probability of exactly zero counts as the smallest float32. One that merely underflows keeps its true log.
_LOG_OF_ZERO = -104.0
# With these bounds, every square and derivative below fits in float32.
_MIN_LOG_PROB = -1e15
_MIN_STD, _MAX_STD = 1e-10, 1e18
_MAX_DISTANCE_IN_STDS = 1e13


def get_kl_parameters(distribution: Distribution) -> tuple[Tensor, ...]:
    """Return what :func:`compute_kl_divergence` needs of a distribution, with one row per sample.

    That is ``(mean, std)`` for a Gaussian, squashed or not, since tanh changes no KL. For discrete actions it is
    ``(log_probs,)``, with the outcomes of independent parts concatenated.
    """
    inner = distribution.distribution
    if isinstance(inner, Normal):
        return inner.loc, inner.scale.clamp(_MIN_STD, _MAX_STD)
    if isinstance(inner, Bernoulli):
        logits = inner.logits.nan_to_num(th.nan, posinf=-_LOG_OF_ZERO, neginf=_LOG_OF_ZERO)
        parts = [logsigmoid(logits), logsigmoid(-logits)]
    else:
        categoricals = inner if isinstance(inner, list) else [inner]
        if not all(isinstance(part, Categorical) for part in categoricals):
            raise TypeError(f"kl_coef needs a Gaussian, categorical or Bernoulli policy, not {type(inner).__name__}.")
        parts = [part.logits for part in categoricals]  # type: ignore[attr-defined]
    return (th.cat(parts, dim=1).nan_to_num(th.nan, neginf=_LOG_OF_ZERO).clamp(min=_MIN_LOG_PROB),)


def compute_kl_divergence(old: tuple[Tensor, ...], new: tuple[Tensor, ...]) -> Tensor:
    """Return the mean over samples of KL(old || new), given the :func:`get_kl_parameters` of both."""
    terms = _compute_categorical_kl(*old, *new) if len(old) == 1 else _compute_gaussian_kl(*old, *new)
    return terms.sum(dim=1).mean()


def _compute_categorical_kl(old_log_probs: Tensor, log_probs: Tensor) -> Tensor:
    return old_log_probs.exp() * (old_log_probs - log_probs)


def _compute_gaussian_kl(old_mean: Tensor, old_std: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    # Bound before dividing: the derivative of an overflowing quotient is NaN even where it is clamped afterwards.
    max_distance = _MAX_DISTANCE_IN_STDS * std.detach()
    std_ratio = th.minimum(old_std, max_distance) / std
    distance = (old_mean - mean).clamp(-max_distance, max_distance) / std
    return std.log() - old_std.log() + 0.5 * (std_ratio * std_ratio + distance * distance - 1)
