"""SAC, TQC and CrossQ: an actor, critics, and an entropy coefficient that may be learned."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch as th
from sb3_contrib import TQC, CrossQ
from sb3_contrib.crossq import policies as crossq
from stable_baselines3 import SAC
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.sac.policies import Actor
from torch import Tensor

from sb3_safe.algorithms.updates.base import OffPolicyUpdate
from sb3_safe.algorithms.updates.metrics import Metrics, Step, StepMetrics
from sb3_safe.engine.cache import as_graph_input
from sb3_safe.engine.eager_nodes import call_on_weights
from sb3_safe.engine.plan import GraphDependencies
from sb3_safe.functional import losses
from sb3_safe.functional.kl import compute_kl_divergence, get_kl_parameters
from sb3_safe.functional.losses import Coef
from sb3_safe.guards.preflight import check_finite

T = TypeVar("T")


class Coefs(NamedTuple):
    """The numbers in a step. ``ent_coef`` is None while it is learned."""

    gamma: Coef
    target_entropy: Coef
    ent_coef: Tensor | None
    tau: float


class SoftUpdate(OffPolicyUpdate[Any]):
    """What the three have in common."""

    default_batch_size = 64

    def get_dependencies(self) -> GraphDependencies:
        model = self.model
        optimizers = (model.actor.optimizer, model.critic.optimizer, *filter(None, [model.ent_coef_optimizer]))
        learned = () if model.log_ent_coef is None else (model.log_ent_coef,)
        return GraphDependencies(
            (model.policy, model.actor, model.critic), optimizers, (model.actor, model.critic), learned
        )

    def get_coefs(self, learned: bool) -> Coefs:
        """Read the numbers off the model."""
        model = self.model
        ent_coef = None if learned else model.ent_coef_tensor
        return Coefs(as_graph_input(model.gamma), as_graph_input(model.target_entropy), ent_coef, model.tau)

    def get_ent_coef(self, coefs: Coefs) -> Tensor:
        """Return the entropy coefficient as it is now."""
        return self.model.log_ent_coef.detach().exp() if coefs.ent_coef is None else coefs.ent_coef

    def step_temperature(self, log_prob: Tensor, coefs: Coefs) -> dict[str, Step]:
        """Move the entropy coefficient toward the target entropy, if it is learned."""
        model = self.model
        if coefs.ent_coef is not None or model.ent_coef_optimizer is None:
            return {}
        loss = losses.compute_temperature_loss(model.log_ent_coef, log_prob, coefs.target_entropy)
        return {"ent_coef_loss": self.minimize(model.ent_coef_optimizer, loss)}

    def sample_actions(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Draw actions, and return them with their log-probabilities as a column."""
        actions, log_prob = self.model.actor.action_log_prob(observations)
        return actions, log_prob.reshape(-1, 1)


class SACUpdate(SoftUpdate):
    """With an optional KL penalty, from an average of the actor that follows it at the rate ``tau``."""

    replaces = SAC
    average: Actor | None = None
    # The average's weights as they came in a zip, where plain SB3 would refuse another ``.pth`` entry.
    _loaded: dict[str, np.ndarray] | None = None

    def get_dependencies(self) -> GraphDependencies:
        parts, model = super().get_dependencies(), self.model
        modules = (*parts.modules, model.critic_target, *filter(None, [self.average]))
        return parts._replace(
            modules=modules, tensors=(*parts.tensors, *model.batch_norm_stats, *model.batch_norm_stats_target)
        )

    def get_kl_coef(self) -> float:
        """Return the weight of the KL penalty."""
        return self.model.kl_penalty_coef

    def get_step_settings(self, index: int) -> tuple[object, ...]:
        model = self.model
        coefs = self.get_coefs(model.ent_coef_optimizer is not None and model.log_ent_coef is not None)
        # A coefficient of zero is switched off. Asking the tensor would wait for a GPU.
        soft = coefs.ent_coef is None or model.ent_coef not in (0, "0") or bool(coefs.ent_coef)
        kl_coef = as_graph_input(self.get_kl_coef() if self.average else 0.0)
        return (
            coefs,
            kl_coef,
            soft,
            model.use_sde,
            index % model.target_update_interval == 0,
            self.count_kept_quantiles(),
        )

    def count_kept_quantiles(self) -> int | None:
        """Return how many of the critics' quantiles make the target, if they have any."""
        return None

    def compute_next_values(self, outputs: Any, kept: int | None) -> Tensor:
        """Return what the target critics expect."""
        return losses.compute_min_q(outputs)

    def compute_critic_loss(self, outputs: Any, target: Tensor) -> Tensor:
        """Return the critics' loss."""
        return 0.5 * losses.compute_critic_loss(outputs, target)

    def compute_actor_values(self, outputs: Any) -> Tensor:
        """Return the value that the actor raises, as a column."""
        return losses.compute_min_q(outputs)

    def step(
        self,
        batch: ReplayBufferSamples,
        coefs: Coefs,
        kl_coef: Coef,
        soft: bool,
        use_sde: bool,
        with_targets: bool,
        kept: int | None,
    ) -> StepMetrics:
        """Take one step with each optimizer."""
        model, actor, critic = self.model, self.model.actor, self.model.critic
        if use_sde:
            actor.reset_noise()
        actions, log_prob = self.sample_actions(batch.observations)
        kl = {"kl": self._compute_kl(batch.observations)} if losses.is_nonzero(kl_coef) else {}
        ent_coef = self.get_ent_coef(coefs)
        steps, weight = self.step_temperature(log_prob, coefs), ent_coef if soft else 0.0

        with th.no_grad():
            next_actions, next_log_prob = self.sample_actions(batch.next_observations)
            next_q = self.compute_next_values(model.critic_target(batch.next_observations, next_actions), kept)
            target = losses.compute_td_target(
                batch, coefs.gamma, losses.compute_soft_value(next_q, next_log_prob, weight)
            )
        steps["critic_loss"] = self.minimize(
            critic.optimizer, self.compute_critic_loss(critic(batch.observations, batch.actions), target)
        )

        loss = (
            -losses.compute_soft_value(self.compute_actor_values(critic(batch.observations, actions)), log_prob, weight)
        ).mean()
        steps["actor_loss"] = self.minimize(
            actor.optimizer, losses.compute_weighted_sum(loss, (kl_coef, lambda: kl["kl"]))
        )

        if with_targets:
            self.update_target(
                critic, model.critic_target, coefs.tau, model.batch_norm_stats, model.batch_norm_stats_target
            )
        if self.average:
            self.update_target(actor, self.average, coefs.tau, list(actor.buffers()), list(self.average.buffers()))
        return {"ent_coef": ent_coef, **kl, **steps}

    def _compute_kl(self, observations: Tensor) -> Tensor:
        """Return the KL from the average actor to the distribution that the actor has just built."""
        assert self.average is not None
        with th.no_grad():
            mean_actions, log_std, kwargs = self.average.get_action_dist_params(observations)
            reference = get_kl_parameters(self.average.action_dist.proba_distribution(mean_actions, log_std, **kwargs))
        return compute_kl_divergence(reference, get_kl_parameters(self.model.actor.action_dist))

    def begin_update(self) -> Metrics:
        metrics, actor = super().begin_update(), self.model.actor
        check_finite("kl_coef", float(self.get_kl_coef()))
        if not self.get_kl_coef():
            self.average = self._loaded = None
        elif self.average is None:
            shared = {id(actor.optimizer): None, id(actor.action_dist): copy.copy(actor.action_dist)}
            self.average = copy.deepcopy(actor, shared).requires_grad_(False).eval()
            if self._loaded is not None:
                self.average.load_state_dict({key: th.as_tensor(value) for key, value in self._loaded.items()})
        return metrics

    def log_metrics(self, metrics: Mapping[str, object]) -> None:
        super().log_metrics({**metrics, "kl_coef": self.get_kl_coef()} if self.average else metrics)

    def state_dict(self) -> dict[str, object]:
        if self.average is not None:
            self._loaded = {key: value.numpy(force=True).copy() for key, value in self.average.state_dict().items()}
        return {"_average_weights": self._loaded} if self._loaded else {}

    def take_state(self, attributes: dict[str, Any]) -> None:
        self.average, self._loaded = None, attributes.pop("_average_weights", None)

    def on_weights_replaced(self) -> None:
        if self.average is not None:
            self.average.load_state_dict(self.model.actor.state_dict())


class TQCUpdate(SACUpdate):
    """Its critics learn quantiles, and the highest are dropped from the target."""

    replaces = TQC  # type: ignore[assignment]

    def get_kl_coef(self) -> float:
        return 0.0

    def count_kept_quantiles(self) -> int:
        critic = self.model.critic
        return critic.quantiles_total - self.model.top_quantiles_to_drop_per_net * critic.n_critics

    def compute_next_values(self, outputs: Tensor, kept: int | None) -> Tensor:
        return losses.select_lowest_quantiles(outputs, kept)

    def compute_critic_loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self.compute_quantile_loss(outputs, target[:, None], sum_over_quantiles=False)

    def compute_actor_values(self, outputs: Tensor) -> Tensor:
        return outputs.mean(dim=2).mean(dim=1, keepdim=True)


class CrossQUpdate(SoftUpdate):
    """It has no target networks. Batch renormalization sees the present and the next step as one batch instead."""

    replaces = CrossQ
    counts_first = True

    def get_step_settings(self, index: int) -> tuple[object, ...]:
        model = self.model
        if index == 0:
            # As each step leaves them.
            for module in (model.actor, model.critic):
                module.set_bn_training_mode(False)
        return self.get_coefs(model.log_ent_coef is not None), model.use_sde, model._n_updates % model.policy_delay == 0

    def step(self, batch: ReplayBufferSamples, coefs: Coefs, use_sde: bool, with_actor: bool) -> StepMetrics:
        """Step the critics, and every ``policy_delay`` times the actor."""
        actor, critic, count = self.model.actor, self.model.critic, len(batch.actions)
        if use_sde:
            actor.reset_noise()
        ent_coef = self.get_ent_coef(coefs)
        with th.no_grad():
            next_actions, next_log_prob = self.sample_actions(batch.next_observations)
        both = th.cat([batch.observations, batch.next_observations]), th.cat([batch.actions, next_actions])
        q_values, next_q = th.cat(_call_in_training_mode(critic, critic, *both), dim=1).split(count)
        with th.no_grad():
            target = losses.compute_td_target(
                batch, coefs.gamma, losses.compute_soft_value(losses.compute_min_q([next_q]), next_log_prob, ent_coef)
            )
        steps = {
            "critic_loss": self.minimize(
                critic.optimizer, 0.5 * losses.compute_critic_loss(q_values.T[..., None].unbind(), target)
            )
        }
        if with_actor:
            actions, log_prob = _call_in_training_mode(actor, self.sample_actions, batch.observations)
            steps |= self.step_temperature(log_prob, coefs)
            loss = (
                -losses.compute_soft_value(
                    losses.compute_min_q(critic(batch.observations, actions)), log_prob, ent_coef
                )
            ).mean()
            steps["actor_loss"] = self.minimize(actor.optimizer, loss)
        return {"ent_coef": ent_coef, **steps}


def _call_in_training_mode(module: crossq.Actor | crossq.CrossQCritic, function: Callable[..., T], *args: Tensor) -> T:
    """Call a function while a module's batch renormalization is in training mode."""
    call_on_weights(partial(_set_training_mode, module, True))
    result = function(*args)
    call_on_weights(partial(_set_training_mode, module, False))
    return result


def _set_training_mode(module: crossq.Actor | crossq.CrossQCritic, mode: bool) -> None:
    module.set_bn_training_mode(mode)
