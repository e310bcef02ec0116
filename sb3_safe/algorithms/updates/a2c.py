"""A2C: one step on the whole rollout."""

from __future__ import annotations

from stable_baselines3 import A2C
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from torch.nn.functional import mse_loss

from sb3_safe.algorithms.updates.base import OnPolicyUpdate
from sb3_safe.algorithms.updates.metrics import StepMetrics
from sb3_safe.engine.cache import as_graph_input
from sb3_safe.functional import losses
from sb3_safe.functional.advantages import standardize_advantages
from sb3_safe.functional.losses import Coef
from sb3_safe.guards.optimizer import Clip


class A2CUpdate(OnPolicyUpdate[A2C]):
    """Its updates are single steps, a few timesteps apart."""

    replaces = A2C
    has_long_updates = False
    accepts_arrays = True

    def step(
        self, batch: RolloutBufferSamples, ent_coef: Coef, vf_coef: Coef, normalize: bool, max_norm: float
    ) -> StepMetrics:
        """Descend the loss of one batch."""
        policy = self.model.policy
        values, log_prob, entropy = policy.evaluate_actions(batch.observations, self.get_actions(batch))
        advantages = standardize_advantages(batch.advantages) if normalize else batch.advantages
        terms = {
            "policy_loss": losses.compute_policy_gradient_loss(advantages, log_prob),
            "value_loss": mse_loss(batch.returns, values.flatten()),
            "entropy_loss": losses.compute_entropy_loss(entropy, log_prob),
        }
        loss = losses.compute_weighted_sum(terms["policy_loss"], (ent_coef, lambda: terms["entropy_loss"]))
        loss = loss + vf_coef * terms["value_loss"]
        return {**terms, "loss": self.minimize(policy.optimizer, loss, Clip(policy, max_norm))}

    def train(self) -> None:
        """Update the policy on the rollout in the buffer."""
        model, metrics = self.model, self.begin_update()
        for batch, indices in self.iterate_minibatches(None):
            settings = as_graph_input(model.ent_coef), as_graph_input(model.vf_coef), model.normalize_advantage
            may_capture = self.is_frequent(len(indices), None)
            if not metrics.add(self.run_step(batch, *settings, model.max_grad_norm, may_capture=may_capture)):
                break
        model._n_updates += 1
        self.log_metrics({name: value for name, value in metrics.read()[-1].items() if name != "loss"})
