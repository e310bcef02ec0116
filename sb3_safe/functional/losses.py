"""The losses of all algorithms, as pure tensor functions.

The order of floating-point operations is SB3's, so that results can be equal bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor
from torch.nn.functional import mse_loss, smooth_l1_loss

Coef = float | Tensor

# exp(30) is 1e13, whose square still fits in float32.
MAX_LOG_RATIO = 30.0


def is_nonzero(coef: Coef) -> bool:
    """Return whether a term enters the loss. A coefficient that is disabled is the number 0, not a tensor."""
    return isinstance(coef, Tensor) or coef != 0


def compute_weighted_sum(base: Tensor, *terms: tuple[Coef, Callable[[], Tensor]]) -> Tensor:
    """Add each ``coef * term()`` to ``base``, never evaluating a term whose coefficient is zero: ``0 * inf`` is NaN."""
    for coef, term in terms:
        if is_nonzero(coef):
            base = base + coef * term()
    return base


def _clamp(tensor: Tensor, low: Coef, high: Coef) -> Tensor:
    """The bounds are both numbers or both tensors, which torch's overloads cannot express."""
    return tensor.clamp(low, high)  # type: ignore[arg-type]


def compute_bounded_log_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """``log r = log pi(a|s) - log pi_old(a|s)``, bounded before exp: an overflow there is NaN in the gradient."""
    return (log_prob - old_log_prob).clamp(max=MAX_LOG_RATIO)


def compute_policy_gradient_loss(advantages: Tensor, log_prob: Tensor) -> Tensor:
    """``-E[A log pi(a|s)]`` (Mnih et al., 2016, Asynchronous Methods for Deep Reinforcement Learning)."""
    return -(advantages * log_prob).mean()


def compute_surrogate(advantages: Tensor, log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """``E[r A]``, which is maximized (Schulman et al., 2015, Trust Region Policy Optimization)."""
    return (advantages * (log_prob - old_log_prob).exp()).mean()


def compute_clipped_surrogate(advantages: Tensor, ratio: Tensor, clip_range: Coef) -> Tensor:
    """``-E[min(r A, clip(r, 1 - c, 1 + c) A)]`` (Schulman et al., 2017, Proximal Policy Optimization Algorithms)."""
    return -th.min(advantages * ratio, advantages * _clamp(ratio, 1 - clip_range, 1 + clip_range)).mean()


def compute_clip_fraction(ratio: Tensor, clip_range: Coef) -> Tensor:
    """The fraction of samples with ``|r - 1| > c``."""
    return ((ratio - 1).abs() > clip_range).float().mean()


def compute_approx_kl(ratio: Tensor, log_ratio: Tensor) -> Tensor:
    """``E[r - 1 - log r]``, an estimate of KL(old || new) that is never negative."""
    return (ratio - 1 - log_ratio).mean()


def clip_values(values: Tensor, old_values: Tensor, clip_range: Coef | None) -> Tensor:
    """Clip values to within ``clip_range`` of those in the rollout."""
    return values if clip_range is None else old_values + _clamp(values - old_values, -clip_range, clip_range)


def compute_entropy_loss(entropy: Tensor | None, log_prob: Tensor) -> Tensor:
    """``-E[H]``, estimated as ``E[log pi]`` where the entropy has no closed form."""
    return log_prob.mean() if entropy is None else -entropy.mean()


def compute_min_q(q_values: Iterable[Tensor]) -> Tensor:
    """The minimum over the critics, as a column."""
    return th.cat(tuple(q_values), dim=1).min(dim=1, keepdim=True).values


def compute_soft_value(q: Tensor, log_prob: Tensor, ent_coef: Coef) -> Tensor:
    """``Q(s, a) - alpha log pi(a|s)`` (Haarnoja et al., 2018, Soft Actor-Critic Algorithms and Applications)."""
    return compute_weighted_sum(q, (ent_coef, lambda: -log_prob))


def compute_td_target(batch: ReplayBufferSamples, gamma: Coef, next_values: Tensor) -> Tensor:
    """``r + (1 - done) gamma V(s')``. An n-step batch has its own discounts."""
    return batch.rewards + (1 - batch.dones) * (gamma if batch.discounts is None else batch.discounts) * next_values


def compute_critic_loss(q_values: Sequence[Tensor], target: Tensor) -> Tensor:
    """The sum of each critic's mean squared error."""
    first, *others = (mse_loss(q, target) for q in q_values)
    return sum(others, start=first)


def compute_q_learning_loss(q_values: Tensor, actions: Tensor, target: Tensor) -> Tensor:
    """``E[huber(Q(s, a) - target)]`` (Mnih et al., 2015, Human-level control through deep reinforcement learning)."""
    return smooth_l1_loss(q_values.gather(1, actions.long()), target)


def gather_quantiles(quantiles: Tensor, actions: Tensor) -> Tensor:
    """Select one action's column from each sample's ``(n_quantiles, n_actions)``."""
    return quantiles.gather(2, actions.long().view(-1, 1, 1).expand(*quantiles.shape[:2], 1)).squeeze(2)


def select_lowest_quantiles(quantiles: Tensor, count: int | None) -> Tensor:
    """Pool all critics' quantiles, and keep the lowest (Kuznetsov et al., 2020, Controlling Overestimation Bias)."""
    return quantiles.flatten(1).sort().values[:, :count]


def smooth_actions(actions: Tensor, noise: Tensor, noise_clip: float) -> Tensor:
    """``clip(a + clip(noise, -c, c), -1, 1)`` (Fujimoto et al., 2018, Addressing Function Approximation Error)."""
    return (actions + noise.clamp(-noise_clip, noise_clip)).clamp(-1, 1)


def compute_temperature_loss(log_ent_coef: Tensor, log_prob: Tensor, target_entropy: Coef) -> Tensor:
    """``-E[log alpha (log pi + H_target)]``: increases alpha while the entropy is below its target."""
    return -(log_ent_coef * (log_prob.detach() + target_entropy)).mean()
