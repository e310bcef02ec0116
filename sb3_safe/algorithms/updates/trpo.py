"""TRPO: one natural-gradient step of the actor within a KL bound, and then minibatch steps of the critic."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from sb3_contrib import TRPO
from sb3_contrib.common.utils import conjugate_gradient_solver
from stable_baselines3.common.distributions import kl_divergence
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.optim import Optimizer

from sb3_safe.algorithms.updates.base import OnPolicyUpdate
from sb3_safe.algorithms.updates.metrics import Row, Step, StepMetrics, average_rows
from sb3_safe.core.trees import get_parameters
from sb3_safe.engine import eager_nodes
from sb3_safe.functional import losses
from sb3_safe.functional.advantages import standardize_advantages
from sb3_safe.guards.optimizer import Outcome, compute_gradient_norm


class TRPOUpdate(OnPolicyUpdate[TRPO]):
    """Only the critic's steps are captured. The actor's takes second derivatives, and branches on values."""

    replaces = TRPO

    def train(self) -> None:
        """Update the policy on the rollout in the buffer."""
        model, metrics = self.model, self.begin_update()
        self.tools.engine.report_mode("the actor's step", "runs eagerly, as it always does in TRPO")
        rows, actor = [], set[Tensor]()
        for batch, _ in self.iterate_minibatches(None):
            row, actor = self._step_actor(batch)
            rows.append(row)
        self.tools.engine.invalidate()
        actor_mask = tuple(parameter in actor for parameter in get_parameters(model.policy.optimizer))
        steps = (each for _ in range(model.n_critic_updates) for each in self.iterate_minibatches(model.batch_size))
        for batch, indices in () if self.tools.health.strict and self.tools.optimizer.skipped else steps:
            may_capture = self.is_frequent(len(indices), model.batch_size)
            if not metrics.add(self.run_step(batch, bytes(actor_mask), may_capture=may_capture)):
                break
        model._n_updates += 1
        self.log_metrics({"value_loss": None, **average_rows(rows), **average_rows(metrics.read())})

    def step(self, batch: RolloutBufferSamples, actor_mask: bytes) -> StepMetrics:
        """Descend the critic's loss, and leave alone the weights that the actor shares."""
        optimizer = self.model.policy.optimizer
        loss = mse_loss(batch.returns, self.model.policy.predict_values(batch.observations).flatten())
        eager_nodes.run_backward(optimizer, loss)
        step = partial(_step_critic, self.tools.optimizer.step, optimizer, actor_mask)
        return {"value_loss": Step(eager_nodes.call_on_weights(step, loss.detach()), optimizer, None)}

    def _step_actor(self, batch: RolloutBufferSamples) -> tuple[Row, set[Tensor]]:
        """Return the step's metrics, and the actor's weights."""
        model, policy = self.model, self.model.policy
        if model.sub_sampling_factor > 1:
            batch = RolloutBufferSamples(*(column[:: model.sub_sampling_factor] for column in batch))
        actions = self.get_actions(batch)
        advantages = standardize_advantages(batch.advantages) if model.normalize_advantage else batch.advantages
        with th.no_grad():
            before = copy.copy(policy.get_distribution(batch.observations))

        def compute_objective_and_kl() -> tuple[Tensor, Tensor]:
            now = policy.get_distribution(batch.observations)
            return losses.compute_surrogate(advantages, now.log_prob(actions), batch.old_log_prob), kl_divergence(
                now, before
            ).mean()

        objective, kl = compute_objective_and_kl()
        policy.optimizer.zero_grad()
        actor, gradient, kl_gradient, _ = model._compute_actor_grad(kl, objective)
        sizes = [parameter.numel() for parameter in actor]
        numbers = th.stack(
            [objective.detach(), *compute_gradient_norm(gradient.detach().split(sizes), objective)]
        ).tolist()
        row: Row = {"policy_objective": None, "kl_divergence_loss": 0.0, "is_line_search_success": 0.0}
        # No optimizer sees this gradient, but it counts as any other step.
        if not self.tools.optimizer.record_step("actor", Outcome(*numbers, 0.0), lambda: actor):  # type: ignore[call-arg]
            return row, set(actor)
        curvature: Any = partial(model.hessian_vector_product, actor, kl_gradient)
        direction = conjugate_gradient_solver(curvature, gradient, max_iter=model.cg_max_steps)
        quadratic = float(direction @ curvature(direction, retain_graph=False))
        max_step_size = np.sqrt(2 * model.target_kl / quadratic) if quadratic > 0 else 0.0
        initial_weights, shrinkage = [parameter.detach().clone() for parameter in actor], 1.0
        with th.no_grad():
            for _ in range(model.line_search_max_iter if max_step_size else 0):
                # In place, since a graph reads this memory.
                for parameter, initial, part in zip(actor, initial_weights, direction.split(sizes), strict=True):
                    parameter.copy_(initial + shrinkage * max_step_size * part.view_as(initial))
                new_objective, kl = compute_objective_and_kl()
                if (kl < model.target_kl) & (new_objective > objective):
                    return dict(zip(row, (new_objective.item(), kl.item(), 1.0), strict=True)), set(actor)
                shrinkage *= model.line_search_shrinking_factor
            for parameter, initial in zip(actor, initial_weights, strict=True):
                parameter.copy_(initial)
        return {**row, "policy_objective": numbers[0]}, set(actor)


def _step_critic(
    step: Callable[[Optimizer, Tensor], Tensor], optimizer: Optimizer, actor_mask: bytes, loss: Tensor
) -> Tensor:
    for parameter, shared in zip(get_parameters(optimizer), actor_mask, strict=True):
        if shared:
            parameter.grad = None
    return step(optimizer, loss)
