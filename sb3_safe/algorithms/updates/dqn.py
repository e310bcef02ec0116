"""DQN and QR-DQN."""

from __future__ import annotations

from typing import Any

import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor, nn

from sb3_safe.algorithms.updates.base import OffPolicyUpdate
from sb3_safe.algorithms.updates.metrics import StepMetrics
from sb3_safe.engine.cache import as_graph_input
from sb3_safe.engine.plan import GraphDependencies
from sb3_safe.functional import losses
from sb3_safe.functional.losses import Coef
from sb3_safe.guards.optimizer import Clip


class DQNUpdate(OffPolicyUpdate[Any]):
    """SB3 itself moves the target network, between env steps."""

    replaces = DQN

    def get_networks(self) -> tuple[nn.Module, nn.Module]:
        """Return the trained network and its target."""
        return self.model.q_net, self.model.q_net_target

    def get_dependencies(self) -> GraphDependencies:
        policy, (network, target) = self.model.policy, self.get_networks()
        return GraphDependencies((policy, network, target), (policy.optimizer,), (network,))

    def get_step_settings(self, index: int) -> tuple[object, ...]:
        return as_graph_input(self.model.gamma), self.model.max_grad_norm

    def step(self, batch: ReplayBufferSamples, gamma: Coef, max_norm: float | None) -> StepMetrics:
        """Descend the loss of one batch."""
        policy = self.model.policy
        clip = None if max_norm is None else Clip(policy, max_norm)
        return {"loss": self.minimize(policy.optimizer, self.compute_loss(batch, gamma, *self.get_networks()), clip)}

    def compute_loss(
        self, batch: ReplayBufferSamples, gamma: Coef, network: nn.Module, target_network: nn.Module
    ) -> Tensor:
        """Return the Huber loss of the TD error."""
        with th.no_grad():
            target = losses.compute_td_target(
                batch, gamma, target_network(batch.next_observations).max(dim=1).values.reshape(-1, 1)
            )
        return losses.compute_q_learning_loss(network(batch.observations), batch.actions, target)


class QRDQNUpdate(DQNUpdate):
    """Learns quantiles of the return."""

    replaces = QRDQN  # type: ignore[assignment]

    def get_networks(self) -> tuple[nn.Module, nn.Module]:
        return self.model.quantile_net, self.model.quantile_net_target

    def compute_loss(
        self, batch: ReplayBufferSamples, gamma: Coef, network: nn.Module, target_network: nn.Module
    ) -> Tensor:
        with th.no_grad():
            following = target_network(batch.next_observations)
            target = losses.compute_td_target(
                batch, gamma, losses.gather_quantiles(following, following.mean(dim=1).argmax(dim=1))
            )
        return self.compute_quantile_loss(
            losses.gather_quantiles(network(batch.observations), batch.actions), target, True
        )
