"""The guarded optimizer: the one way to take a gradient step. An invalid step is skipped, and recorded."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_safe.compat import torch_internals
from sb3_safe.compat.patching import has_unmodified_methods
from sb3_safe.core.health import Health
from sb3_safe.core.trees import get_parameters
from sb3_safe.core.values import OVERFLOW_LIMIT


class Clip(NamedTuple):
    """Scales the gradients of a module's weights down to a norm.

    :ivar pad: Count a missing gradient as zeros, as SB3 has for a term with a zero coefficient.
        That changes how the norm is rounded.
    """

    module: nn.Module
    max_norm: float
    pad: bool = False


class Outcome(NamedTuple):
    """The result of one step. ``largest`` is the index of the largest gradient, and NaN counts as largest."""

    loss: float
    norm: float
    largest: float
    halted: float


class Skipped(NamedTuple):
    """A step that was skipped for its loss, its gradient or both. The valid one of the two is None."""

    source: str
    attempt: int
    loss: float | None
    norm: float | None
    parameter: Tensor | None


def get_step_parameters(optimizer: Optimizer, clip: Clip | None) -> list[Tensor]:
    """Return the weights whose gradients bear on a step."""
    return list(dict.fromkeys([*get_parameters(optimizer), *(clip.module.parameters() if clip else ())]))


def compute_gradient_norm(gradients: Sequence[Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the norm of all gradients together and the index of the largest one, on the device of ``like``."""
    if not gradients:
        return like.new_zeros(()), like.new_zeros(())
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    norms = torch_internals.foreach_norm(dense)
    stacked = th.stack(norms if like.is_cpu and dense[0].is_cpu else [norm.to(like.device) for norm in norms])
    return th.linalg.vector_norm(stacked), stacked.argmax().float()


class GuardedOptimizer:
    """Takes the steps of any number of optimizers.

    :ivar fused_step: ``(optimizer, skip, divisor)`` takes a step with no wait for the device, or returns False
    :ivar average: ``(parameters, loss)`` makes the gradients those of all ranks, and returns their loss
    :ivar skipped: The invalid steps since :meth:`begin_train`
    :ivar norms: The gradient norms of the others, before clipping
    :ivar unchecked: Whether user-defined code has written to the weights since
    :ivar stepping: Whether an optimizer's own ``step`` is being called from here
    """

    def __init__(self, health: Health) -> None:
        self._health = health
        self.fused_step: Callable[[Optimizer, Tensor, Tensor | None], bool] | None = None
        self.average: Callable[[list[Tensor], Tensor], Tensor] = lambda _, loss: loss
        self.skipped: list[Skipped] = []
        self.norms: list[float] = []
        self._module_parameters: dict[nn.Module, list[Tensor]] = {}
        self.unchecked = self.stepping = False

    def begin_train(self) -> None:
        """Start one call of ``train``."""
        self.skipped, self.norms, self._module_parameters = [], [], {}

    def step(self, optimizer: Optimizer, loss: Tensor, clip: Clip | None = None, halt: Tensor | None = None) -> Tensor:
        """Step on the current gradients, unless they or their loss are invalid. Return the fields of an ``Outcome``.

        :param optimizer: The optimizer to step
        :param loss: The loss that the gradients come from
        :param clip: How to clip them, if at all
        :param halt: Whether to skip this step for a reason other than a fault
        """
        optimized = get_parameters(optimizer)
        clipped = optimized if clip is None else self._get_module_parameters(clip.module)
        has_same_order = _are_identical(optimized, clipped)
        all_parameters = optimized if has_same_order else list(dict.fromkeys([*optimized, *clipped]))
        with th.no_grad():
            loss = self.average(all_parameters, loss.detach().reshape(()))
            gradients = get_gradients(all_parameters)
            norm, largest = total, _ = compute_gradient_norm(gradients, loss)
            # Usually the same gradients are clipped and stepped on, although parameter groups may reorder them.
            is_uniform = has_same_order or all(
                len(get_gradients(each)) == len(gradients) for each in (optimized, clipped)
            )
            # Without the fused step the norm has SB3's rounding, which depends on the order.
            if clip and (clip.pad or not (has_same_order or (is_uniform and self.fused_step))):
                total = compute_gradient_norm(
                    _get_padded_gradients(clipped) if clip.pad else get_gradients(clipped), loss
                )[0]
            halted = th.zeros_like(largest) if halt is None else halt.float()
            outcome = th.stack([loss.float(), norm.float(), largest, halted])
            if is_uniform and self.fused_step:
                skip = ~self.is_finite(loss, norm) if halt is None else ~self.is_finite(loss, norm) | halt
                # The kernel divides the gradients as it reads them, which is all that clipping is.
                divisor = None if clip is None else ((total + 1e-6) / clip.max_norm).clamp(min=1)
                if self.fused_step(optimizer, skip, divisor):
                    return outcome
        on_host = outcome.cpu()
        # A recorder sees item, and so knows that what follows cannot be captured. It would not see tolist.
        host_outcome = Outcome(*(number.item() for number in on_host))
        if self.is_finite(host_outcome.loss, host_outcome.norm) and not host_outcome.halted:
            if clip is not None:
                nn.utils.clip_grads_with_norm_(clipped, clip.max_norm, total)
            self._call_own_step(optimizer)
        elif not (is_uniform or host_outcome.halted):
            # No zero_grad would ever clear these.
            for gradient in gradients:
                gradient.detach().zero_()
        # Where every step comes this way, nothing need wait for the device a second time.
        return outcome if self.fused_step else on_host

    def _get_module_parameters(self, module: nn.Module) -> list[Tensor]:
        """Walking the modules takes as long as a small step, so it is done once per ``train``."""
        if module not in self._module_parameters:
            self._module_parameters[module] = list(module.parameters())
        return self._module_parameters[module]

    def _call_own_step(self, optimizer: Optimizer) -> None:
        # With a valid gradient, torch's optimizers fail only by an extreme learning rate, which the next step reveals.
        self.unchecked |= not has_unmodified_methods(optimizer, "step") or any(
            torch_internals.get_step_hooks(optimizer)
        )
        self.stepping = True
        try:
            optimizer.step()
        finally:
            self.stepping = False

    def is_finite(self, loss: Any, norm: Any) -> Any:
        """Return whether a step may be taken, for numbers and for tensors alike."""
        ignored, is_loss_valid, is_norm_valid = self._health.ignored, abs(loss) < math.inf, norm < OVERFLOW_LIMIT
        return (is_loss_valid | True if "loss" in ignored else is_loss_valid) & (
            is_norm_valid | True if "gradient" in ignored else is_norm_valid
        )

    def record_step(self, source: str, outcome: Outcome, parameters: Callable[[], Iterable[Tensor]]) -> bool:
        """Count one step, once its outcome has reached the host, and return whether it was valid.

        :param source: Names the optimizer
        :param outcome: The result of :meth:`step`
        :param parameters: Returns the weights, in the order of their gradients in that step
        """
        loss, norm = outcome.loss, 0.0 if outcome.halted else outcome.norm
        attempts = self._health.attempts
        attempts[source] += 1
        if self.is_finite(loss, norm):
            if not outcome.halted:
                self.norms.append(norm)
            return True
        suspects = [each for each in parameters() if each.grad is not None] or list(parameters())
        parameter = suspects[min(int(outcome.largest), len(suspects) - 1)]
        invalid_loss, invalid_norm = (
            None if self.is_finite(loss, 0.0) else loss,
            None if self.is_finite(0.0, norm) else norm,
        )
        self.skipped.append(Skipped(source, attempts[source], invalid_loss, invalid_norm, parameter))
        return False


def get_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the gradients of those ``parameters`` that have one."""
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def _get_padded_gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [th.zeros_like(each) if each.grad is None else each.grad for each in parameters if each.requires_grad]


def _are_identical(left: list[Tensor], right: list[Tensor]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))
