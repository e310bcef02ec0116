"""PPO and its two variants: the clipped surrogate, for several epochs of minibatches."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from torch import Tensor

from sb3_safe.algorithms.updates.base import OnPolicyUpdate, Tools
from sb3_safe.algorithms.updates.metrics import Row, StepMetrics, average_rows
from sb3_safe.compat.patching import has_unmodified_methods
from sb3_safe.core.types import Batch
from sb3_safe.engine.cache import as_graph_input
from sb3_safe.engine.eager_nodes import call_eagerly
from sb3_safe.functional import losses
from sb3_safe.functional.kl import compute_kl_divergence, get_kl_parameters
from sb3_safe.functional.losses import Coef
from sb3_safe.guards.optimizer import Clip
from sb3_safe.guards.preflight import check_finite
from sb3_safe.guards.sampling import Sampler
from sb3_safe.speedups.recurrent import Sequences, can_omit_padding

# The batch of real samples, and their values, log-probabilities and entropies under the policy.
Evaluation = tuple[Batch, Tensor, Tensor, Tensor | None]
_TERMS = ("policy_gradient_loss", "value_loss", "entropy_loss", "clip_fraction", "approx_kl", "kl")


class Coefs(NamedTuple):
    """The numbers in the loss."""

    clip_range: Coef
    clip_range_vf: Coef | None
    ent_coef: Coef
    vf_coef: Coef
    kl_coef: Coef
    target_kl: Coef | None


class PPOUpdate(OnPolicyUpdate[Any]):
    """With an optional KL penalty."""

    replaces = PPO

    def evaluate_batch(self, batch: Batch) -> Evaluation:
        """Run the policy on a minibatch."""
        return batch, *self.model.policy.evaluate_actions(batch.observations, self.get_actions(batch))

    def compute_value_loss(self, returns: Tensor, values: Tensor) -> Tensor:
        """Return the critic's mean squared error."""
        return th.nn.functional.mse_loss(returns, values)

    def step(
        self, batch: Batch, reference: tuple[Tensor, ...], coefs: Coefs, normalize: bool, max_norm: float
    ) -> StepMetrics:
        """Descend the loss of one minibatch.

        :param batch: None on a rank that has run out of samples
        :param reference: The rollout policy at these samples, for the KL penalty
        """
        policy = self.model.policy
        if batch is None:
            loss = th.zeros((), device=policy.device, requires_grad=True)
            terms = dict.fromkeys(_TERMS, loss)
        else:
            loss, terms = self._compute_loss(batch, reference, coefs, normalize)
        halt = (
            None
            if coefs.target_kl is None
            else self.tools.strategy.average_value(terms["approx_kl"]) > 1.5 * coefs.target_kl
        )
        clip = Clip(policy, max_norm, pad=not losses.is_nonzero(coefs.vf_coef))
        return {**terms, "loss": self.minimize(policy.optimizer, loss, clip, halt)}

    def _compute_loss(
        self, batch: Batch, reference: tuple[Tensor, ...], coefs: Coefs, normalize: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        batch, values, log_prob, entropy = self.evaluate_batch(batch)
        advantages = self.tools.strategy.standardize_advantages(batch.advantages) if normalize else batch.advantages
        log_ratio = losses.compute_bounded_log_ratio(log_prob, batch.old_log_prob)
        ratio = log_ratio.exp()
        policy_loss = losses.compute_clipped_surrogate(advantages, ratio, coefs.clip_range)
        values = losses.clip_values(values.flatten(), batch.old_values, coefs.clip_range_vf)
        value_loss = self.compute_value_loss(batch.returns, values)
        entropy_loss = losses.compute_entropy_loss(entropy, log_prob)
        kl = self._compute_kl(batch, reference) if losses.is_nonzero(coefs.kl_coef) else th.zeros_like(policy_loss)
        loss = losses.compute_weighted_sum(
            policy_loss,
            (coefs.ent_coef, lambda: entropy_loss),
            (coefs.vf_coef, lambda: value_loss),
            (coefs.kl_coef, lambda: kl),
        )
        with th.no_grad():
            clip_fraction, approx_kl = (
                losses.compute_clip_fraction(ratio, coefs.clip_range),
                losses.compute_approx_kl(ratio, log_ratio),
            )
        return loss, dict(
            zip(_TERMS, (policy_loss, value_loss, entropy_loss, clip_fraction, approx_kl, kl), strict=True)
        )

    def _compute_kl(self, batch: Batch, reference: tuple[Tensor, ...]) -> Tensor:
        policy = self.model.policy
        # SB3's own evaluate_actions leaves the distribution behind, which saves a forward pass.
        keeps_distribution = has_unmodified_methods(policy, "evaluate_actions")
        return compute_kl_divergence(
            reference,
            get_kl_parameters(
                policy.action_dist if keeps_distribution else policy.get_distribution(batch.observations)
            ),
        )

    def train(self) -> None:
        """Update the policy on the rollout in the buffer."""
        model, strategy, metrics = self.model, self.tools.strategy, self.begin_update()
        progress = model._current_progress_remaining
        ranges = model.clip_range(progress), None if model.clip_range_vf is None else model.clip_range_vf(progress)
        coefs = self._get_coefs(*ranges)
        for name, value in zip(Coefs._fields[:-1], coefs, strict=False):
            check_finite(name, 0.0 if value is None else float(value))
        strategy.check_schedule_values(
            {"learning_rate": model.policy.optimizer.param_groups[0]["lr"], "clip_range": ranges[0]}
        )
        self.tools.engine.invalidate()
        references: list[Tensor] = []
        last_epoch: list[Row] = []
        should_continue = True
        for epoch in range(model.n_epochs):
            size, normalize = model.batch_size, model.normalize_advantage
            for batch, indices in strategy.iterate_epoch(self.iterate_minibatches(size), size, normalize):
                coefs = self._get_coefs(*ranges)
                if batch is not None and losses.is_nonzero(coefs.kl_coef) and not references:
                    references = self._compute_reference_distributions()
                reference = tuple([each[indices] for each in references])
                may_capture = batch is not None and self.is_frequent(len(indices), size)
                packed = self.run_step(batch, reference, coefs, normalize, model.max_grad_norm, may_capture=may_capture)
                if not (should_continue := metrics.add(packed, may_halt=coefs.target_kl is not None)):
                    break
            last_epoch = metrics.read(strategy.average_step_rows)
            model._n_updates += 1
            if not should_continue:
                if (
                    model.verbose >= 1
                    and not self.tools.health.rank
                    and (kl := last_epoch[-1]["approx_kl"]) is not None
                ):
                    print(f"Early stopping at step {epoch} due to reaching max kl: {kl:.2f}")
                break
        self._log_metrics(coefs, metrics.rows, last_epoch)

    def _get_coefs(self, clip_range: float, clip_range_vf: float | None) -> Coefs:
        model = self.model
        kl_coef = model.kl_penalty_coef if self.replaces is PPO else 0.0
        return Coefs._make(
            map(as_graph_input, (clip_range, clip_range_vf, model.ent_coef, model.vf_coef, kl_coef, model.target_kl))
        )

    @th.no_grad()
    def _compute_reference_distributions(self) -> list[Tensor]:
        """Describe the policy at each kept sample, before the first step changes it."""
        policy, buffer, kept = self.model.policy, self.model.rollout_buffer, self.tools.rollout.samples.get_kept_mask()
        count = buffer.buffer_size * buffer.n_envs
        indices = np.arange(count) if kept is None else np.flatnonzero(kept)
        policy.set_training_mode(False)
        chunks = [
            get_kl_parameters(policy.get_distribution(buffer._get_samples(chunk).observations))
            for chunk in np.array_split(indices, -(-len(indices) // max(self.model.batch_size or count, 256)))
        ]
        policy.set_training_mode(True)
        self.tools.engine.invalidate()
        known = [th.cat(parts) for parts in zip(*chunks, strict=True)]
        rows = th.as_tensor(indices, device=known[0].device)
        return [part.new_zeros((count, *part.shape[1:])).index_copy_(0, rows, part) for part in known]

    def _log_metrics(self, coefs: Coefs, rows: list[Row], last_epoch: list[Row]) -> None:
        last = average_rows(last_epoch)
        logs: dict[str, object] = {**average_rows(rows), "kl": last.get("kl")}
        logs["approx_kl"] = None if (approx_kl := last.get("approx_kl")) is None else np.float32(approx_kl)
        logs["loss"] = next((row["loss"] for row in reversed(rows) if row["loss"] is not None), None)
        ranges = {name: getattr(coefs, name) for name in ("clip_range", "clip_range_vf")}
        logs |= {name: float(value) for name, value in ranges.items() if value is not None}
        if losses.is_nonzero(coefs.kl_coef):
            logs["kl_coef"] = float(coefs.kl_coef)
        else:
            del logs["kl"]
        self.log_metrics(logs)


class MaskablePPOUpdate(PPOUpdate):
    """With action masks."""

    replaces = MaskablePPO  # type: ignore[assignment]

    def evaluate_batch(self, batch: Batch) -> Evaluation:
        actions = self.get_actions(batch)
        return batch, *self.model.policy.evaluate_actions(batch.observations, actions, action_masks=batch.action_masks)


class RecurrentPPOUpdate(PPOUpdate):
    """With LSTMs, over sequences that sb3-contrib pads to one length."""

    replaces = RecurrentPPO  # type: ignore[assignment]

    def __init__(self, model: RecurrentPPO, tools: Tools) -> None:
        super().__init__(model, tools)
        self._sequences, self._omits_padding = Sequences(call_eagerly), False

    def train(self) -> None:
        # Only layers that treat each sample by itself cannot tell whether the padding is there.
        self._omits_padding = self.has_supported_buffer and can_omit_padding(self.model.policy)
        if not self._omits_padding:
            self.tools.engine.report_mode(
                "the update", "runs eagerly, because user-defined code or dropout could see the padding"
            )
        super().train()

    def create_sampler(self) -> Sampler | None:
        return partial(self._sequences.get_samples, self.model.rollout_buffer) if self._omits_padding else None

    def is_frequent(self, count: int, size: int | None) -> bool:
        return self._omits_padding and super().is_frequent(count, size)

    def evaluate_batch(self, batch: Batch) -> Evaluation:
        values, log_prob, entropy = self.model.policy.evaluate_actions(
            batch.observations, self.get_actions(batch), batch.lstm_states, batch.episode_starts
        )
        if batch.mask is None:
            return batch, values, log_prob, entropy
        real = (batch.mask > 0).nonzero().flatten()
        columns = {name: getattr(batch, name)[real] for name in ("old_values", "old_log_prob", "advantages", "returns")}
        return (
            batch._replace(**columns),
            values.flatten()[real],
            log_prob[real],
            None if entropy is None else entropy[real],
        )

    def compute_value_loss(self, returns: Tensor, values: Tensor) -> Tensor:
        # The same quantity, whose gradient sb3-contrib rounds differently here.
        return ((returns - values) ** 2).mean()
