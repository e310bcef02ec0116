"""TD3, and so DDPG."""

from __future__ import annotations

from typing import NamedTuple

import torch as th
from stable_baselines3 import TD3
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_safe.algorithms.updates.base import OffPolicyUpdate
from sb3_safe.algorithms.updates.metrics import StepMetrics
from sb3_safe.engine.cache import as_graph_input
from sb3_safe.engine.plan import GraphDependencies
from sb3_safe.functional import losses
from sb3_safe.functional.losses import Coef


class Coefs(NamedTuple):
    """The numbers in a step."""

    gamma: Coef
    noise: float
    noise_clip: float
    tau: float


class TD3Update(OffPolicyUpdate[TD3]):
    """The critics step each time, and the actor and the targets every ``policy_delay`` times."""

    replaces = TD3
    counts_first = True

    def get_dependencies(self) -> GraphDependencies:
        model = self.model
        modules = (model.policy, model.actor, model.critic, model.actor_target, model.critic_target)
        statistics = (*model.critic_batch_norm_stats, *model.critic_batch_norm_stats_target)
        statistics += (*model.actor_batch_norm_stats, *model.actor_batch_norm_stats_target)
        return GraphDependencies(modules, (model.actor.optimizer, model.critic.optimizer), modules[1:3], statistics)

    def get_step_settings(self, index: int) -> tuple[object, ...]:
        model = self.model
        coefs = Coefs(as_graph_input(model.gamma), model.target_policy_noise, model.target_noise_clip, model.tau)
        return coefs, model._n_updates % model.policy_delay == 0

    def step(self, batch: ReplayBufferSamples, coefs: Coefs, with_actor: bool) -> StepMetrics:
        """Descend the losses of one batch."""
        model, actor, critic = self.model, self.model.actor, self.model.critic
        with th.no_grad():
            noise = th.empty_like(batch.actions).normal_(0, coefs.noise)
            next_actions = losses.smooth_actions(model.actor_target(batch.next_observations), noise, coefs.noise_clip)
            next_q = losses.compute_min_q(model.critic_target(batch.next_observations, next_actions))
            target = losses.compute_td_target(batch, coefs.gamma, next_q)
        loss = losses.compute_critic_loss(critic(batch.observations, batch.actions), target)
        metrics = {"critic_loss": self.minimize(critic.optimizer, loss)}
        if with_actor:
            loss = -critic.q1_forward(batch.observations, actor(batch.observations)).mean()
            metrics["actor_loss"] = self.minimize(actor.optimizer, loss)
            self.update_target(
                critic,
                model.critic_target,
                coefs.tau,
                model.critic_batch_norm_stats,
                model.critic_batch_norm_stats_target,
            )
            self.update_target(
                actor, model.actor_target, coefs.tau, model.actor_batch_norm_stats, model.actor_batch_norm_stats_target
            )
        return metrics
