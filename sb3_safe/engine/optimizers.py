"""Steps of SB3's two default optimizers that a graph can hold, since whether to skip one is a tensor.

Adam's is torch's fused kernel, called directly: ``fused=True`` would travel in the saved ``param_groups``.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch as th
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from sb3_safe.compat import torch_internals
from sb3_safe.compat.patching import has_unmodified_methods
from sb3_safe.engine.backends.cpu import run_single_threaded
from sb3_safe.engine.eager_nodes import current

Group = dict[str, Any]
States = list[dict[str, Tensor]]
_MIN_THREADED_WEIGHT_COUNT = 100_000
_ONE = th.ones((), dtype=th.float32, device="cpu")


def is_supported_optimizer(optimizer: Optimizer) -> bool:
    """Return whether an optimizer is an unmodified Adam, AdamW or RMSprop, with no hook or unsupported setting."""
    if type(optimizer) not in _STEPS or not has_unmodified_methods(optimizer, "step", "zero_grad"):
        return False
    unsupported = ["differentiable", "momentum", "centered"]
    if type(optimizer) is RMSprop:
        unsupported += ["weight_decay", "maximize"]
    return not any(torch_internals.get_step_hooks(optimizer)) and not any(
        any(map(group.get, unsupported)) or th.is_tensor(group.get("betas", [0])[0]) for group in optimizer.param_groups
    )


@th.no_grad()
def apply_fused_step(optimizer: Optimizer, skip: Tensor, divisor: Tensor | None) -> bool:
    """Step on the gradients over ``divisor`` unless ``skip`` is set, or return False if that cannot be done here."""
    if not (is_supported_optimizer(optimizer) and (skip.is_cpu or skip.is_cuda)):
        return False
    work, device = [], skip.device
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        # The optimizer's own first step makes its state.
        gradients, states = [each.grad for each in parameters], [optimizer.state.get(each, {}) for each in parameters]
        if not all(states) or any(
            each.is_sparse or each.dtype is not th.float32 or each.device != device for each in gradients
        ):
            return False
        # The kernels assume one memory layout throughout.
        averages = [state.get("exp_avg", state.get("square_avg")) for state in states]
        if not all(map(Tensor.is_contiguous, (*parameters, *gradients, *averages))):
            return False
        if parameters:
            work.append((group, parameters, gradients, states))
    # Outside a capture, the CPU can read the flag at no cost.
    is_skip_known = skip.is_cpu and current.context is None
    if is_skip_known and skip:
        return True
    skipped = skip.float()
    for group, parameters, gradients, states in work:
        for state in states:
            # A counter starts on the CPU, and the user may have reset it to any number.
            counter = state["step"]
            if not (type(counter) is Tensor and counter.dtype is th.float32 and counter.is_cpu == skip.is_cpu):
                state["step"] = th.as_tensor(counter, dtype=th.float32, device=device)
        counters = [state["step"] for state in states]
        torch_internals.foreach_add(counters, [_ONE] * len(counters) if is_skip_known else 1)
        step = partial(_STEPS[type(optimizer)], group, parameters, gradients, states, skipped, divisor)
        if is_skip_known and sum(map(Tensor.numel, parameters)) < _MIN_THREADED_WEIGHT_COUNT:
            run_single_threaded(step)
        else:
            step()
        if not is_skip_known:
            torch_internals.foreach_sub(counters, [skipped] * len(counters))
    return True


def _step_adam(
    group: Group,
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: States,
    skip: Tensor,
    divisor: Tensor | None,
) -> None:
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None, "step")
    (torch_internals.fused_adamw if group["decoupled_weight_decay"] else torch_internals.fused_adam)(
        parameters,
        gradients,
        *([state[name] for state in states if name] for name in names),
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        grad_scale=divisor,
        found_inf=skip,
        **{key: group[key] for key in ("lr", "amsgrad", "weight_decay", "eps", "maximize")},
    )


def _step_rmsprop(
    group: Group,
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: States,
    skip: Tensor,
    divisor: Tensor | None,
) -> None:
    """``v = alpha v + (1 - alpha) g^2`` and ``w -= lr g / (sqrt(v) + eps)``, on all the weights as one vector."""
    averages, taken = [state["square_avg"] for state in states], skip == 0
    weights, gradient, average = (
        th.cat([each.view(-1) for each in some]) for some in (parameters, gradients, averages)
    )
    gradient = th.where(taken, gradient if divisor is None else gradient / divisor, 0.0)
    average = average + (gradient * gradient - average) * ((1 - group["alpha"]) * (1 - skip))
    weights = weights - gradient / (average.sqrt() + max(group["eps"], 1e-38)) * group["lr"]
    sizes = [each.numel() for each in parameters]
    for targets, vector in ((parameters, weights), (gradients, gradient), (averages, average)):
        torch_internals.foreach_copy([each.view(-1) for each in targets], list(vector.split(sizes)))


_STEPS = {Adam: _step_adam, AdamW: _step_adam, RMSprop: _step_rmsprop}
