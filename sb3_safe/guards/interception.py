"""Routes the steps of a user-defined ``train`` through the guarded optimizer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from torch import Tensor
from torch.optim import Optimizer

from sb3_safe.compat.patching import GlobalSwitch, Patches
from sb3_safe.core.trees import get_parameters
from sb3_safe.core.values import OVERFLOW_LIMIT
from sb3_safe.guards.optimizer import GuardedOptimizer, Outcome, compute_gradient_norm, get_gradients
from sb3_safe.guards.sampling import iterate_kept_minibatches


class Interception:
    """Tracks one call of a ``train`` that calls ``backward`` and its optimizers itself.

    :param strict: Take no step after an invalid one
    :ivar has_stepped: Whether it has taken any step itself
    """

    def __init__(self, guard: GuardedOptimizer, optimizers: dict[str, Optimizer], strict: bool) -> None:
        self._guard, self._optimizers, self._strict = guard, optimizers, strict
        self._loss: Tensor | None = None
        self._unclipped: tuple[Tensor, Tensor] | None = None
        self._is_loss_used = self.has_stepped = False
        self._steps: list[tuple[str, Tensor]] = []

    def run(self, train: Callable[[], object], buffer: object, kept: np.ndarray | None) -> object:
        """Call ``train``, and let a rollout buffer give it only the samples that are kept."""
        if _thread_state.interception is not None and _thread_state.interception._guard is self._guard:
            return train()
        with Patches() as patches, _backward_patch, report_backward_passes(self):
            if isinstance(buffer, RolloutBuffer) and kept is not None:
                patches.wrap(buffer, "get", partial(self._get_minibatches, buffer, kept))
            for name, optimizer in self._optimizers.items():
                patches.wrap(optimizer, "step", partial(self._intercept_step, name))
            result = train()
        self._record_steps()
        return result

    def _get_minibatches(
        self,
        buffer: RolloutBuffer,
        kept: np.ndarray,
        get: Callable[..., Iterator[object]],
        batch_size: int | None = None,
    ) -> Iterator[object]:
        if _thread_state.interception is not self:
            return get(batch_size)
        return (batch for batch, _ in iterate_kept_minibatches(buffer, get, kept, batch_size))

    def after_backward(self, loss: Tensor) -> None:
        """Record a loss. The losses before a step are summed, and consecutive steps share the last sum."""
        loss = loss.detach().sum()
        self._loss, self._is_loss_used = loss if self._loss is None or self._is_loss_used else self._loss + loss, False
        # SB3 clips only where it has one optimizer.
        if len(self._optimizers) == 1:
            [optimizer] = self._optimizers.values()
            self._unclipped = compute_gradient_norm(get_gradients(get_parameters(optimizer)), loss)

    def _intercept_step(self, name: str, step: Callable[..., object], *args: object, **kwargs: object) -> object:
        if self._guard.stepping:
            return step()
        if args or kwargs:
            # With a closure there is no gradient to check yet. The weights are checked afterwards.
            self._guard.unchecked = True
            return step(*args, **kwargs)
        if not (self._strict and self._guard.skipped):
            self.has_stepped = True
            self._steps.append((name, self._take_guarded_step(self._optimizers[name])))
        if self._strict:
            self._record_steps()
        return None

    def _take_guarded_step(self, optimizer: Optimizer) -> Tensor:
        parameters = get_parameters(optimizer)
        loss = th.zeros((), device=parameters[0].device) if self._loss is None else self._loss
        unclipped, self._unclipped, self._is_loss_used = self._unclipped, None, True
        if unclipped is None:
            return self._guard.step(optimizer, loss)
        # Clipping spreads a NaN to every gradient, and turns an overflow into zeros.
        # Any other change to the gradients is the user's own fix.
        norm = compute_gradient_norm(get_gradients(parameters), loss)[0]
        is_hidden_by_clipping = ~(self._guard.is_finite(0.0, unclipped[0]) | (norm > 0))
        outcome = self._guard.step(optimizer, loss, halt=is_hidden_by_clipping).to(loss.device)
        outcome[1:3] = th.where(
            is_hidden_by_clipping | (th.maximum(unclipped[0], norm) < OVERFLOW_LIMIT), th.stack(unclipped), outcome[1:3]
        )
        outcome[3] = 0
        return outcome

    def _record_steps(self) -> None:
        steps, self._steps = self._steps, []
        outcomes = th.stack([outcome for _, outcome in steps]).tolist() if steps else []
        for (name, _), outcome in zip(steps, outcomes, strict=True):
            self._guard.record_step(name, Outcome(*outcome), partial(get_parameters, self._optimizers[name]))


class _ThreadState(threading.local):
    interception: Interception | None = None


_thread_state = _ThreadState()


@contextmanager
def report_backward_passes(interception: Interception | None) -> Iterator[None]:
    """Report this thread's backward passes to ``interception``, or disable reporting if it is None."""
    previous, _thread_state.interception = _thread_state.interception, interception
    try:
        yield
    finally:
        _thread_state.interception = previous


def _patch_backward() -> Callable[[], None]:
    """A loss belongs to no object that could be patched, and torch's function modes would slow every operation."""
    backward, patches = th.autograd.backward, Patches()

    def run_backward(tensors: object, *args: Any, **kwargs: Any) -> None:
        interception = _thread_state.interception
        # Reentrant checkpointing makes passes within a pass.
        with report_backward_passes(None):
            backward(tensors, *args, **kwargs)  # type: ignore[arg-type]
        if interception is not None and isinstance(tensors, Tensor):
            interception.after_backward(tensors)

    patches.set(th.autograd, "backward", run_backward)
    return patches.undo


_backward_patch = GlobalSwitch(_patch_backward)
