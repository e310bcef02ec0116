"""What all updates share: the way to take a step, and the loops over a rollout buffer and a replay buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_safe.algorithms.updates.metrics import Metrics, PackedMetrics, Step, StepMetrics, average_rows, pack_metrics
from sb3_safe.compat import torch_internals
from sb3_safe.compat.patching import Patches, has_unmodified_methods
from sb3_safe.core.health import Health
from sb3_safe.core.trees import map_leaves
from sb3_safe.core.types import Batch, Batches
from sb3_safe.distributed.strategy import Strategy
from sb3_safe.engine import eager_nodes
from sb3_safe.engine.cache import GraphCache
from sb3_safe.engine.plan import GraphDependencies
from sb3_safe.guards.optimizer import Clip, GuardedOptimizer
from sb3_safe.guards.rollout import RolloutGuard
from sb3_safe.guards.sampling import Sampler, iterate_kept_minibatches
from sb3_safe.speedups import batches, quantiles
from sb3_safe.speedups.buffers import compute_explained_variance

Model = TypeVar("Model", bound=BaseAlgorithm)
OnPolicy = TypeVar("OnPolicy", bound=OnPolicyAlgorithm)
OffPolicy = TypeVar("OffPolicy", bound=OffPolicyAlgorithm)


@dataclass
class Tools:
    """The objects that an update works with."""

    health: Health
    engine: GraphCache
    optimizer: GuardedOptimizer
    rollout: RolloutGuard
    strategy: Strategy


class Update(Generic[Model]):
    """Replaces the ``train`` of the class ``replaces``.

    :meth:`step` may be captured, so it reads only its arguments and what :meth:`get_dependencies` names.

    :param model: A weak proxy
    :ivar has_supported_buffer: Whether sampling may be optimized, and runs no user-defined code
    """

    replaces: ClassVar[type[BaseAlgorithm]]
    train: Callable[..., None]
    step: Callable[..., StepMetrics]
    # Whether the weights are copied after every ``train``, and not only now and then.
    has_long_updates = False
    # Whether each batch goes to run_step as it is, so that its graph can upload all its arrays at once.
    accepts_arrays = False

    def __init__(self, model: Model, tools: Tools) -> None:
        self.model, self.tools, self.has_supported_buffer = model, tools, False

    def run(self, buffer: BaseBuffer, *args: object, **kwargs: object) -> None:
        """Call :meth:`train`."""
        self.has_supported_buffer = self.tools.engine.enabled and batches.is_supported_buffer(buffer)
        with Patches() as patches:
            if self.has_supported_buffer:
                batches.skip_copies(buffer, patches, self.accepts_arrays)
            self.train(*args, **kwargs)

    def get_unsupported_reason(self) -> str:
        """Return why SB3's own ``train`` has to run instead, or an empty string."""
        for optimizer in self.get_dependencies().optimizers:
            if not isinstance(optimizer, Optimizer):
                return f"{type(optimizer).__name__} is not a torch.optim.Optimizer"
        return ""

    def get_dependencies(self) -> GraphDependencies:
        """Name the modules and optimizers that a step works on."""
        policy = self.model.policy
        return GraphDependencies((policy,), (policy.optimizer,), (policy,))

    def begin_update(self) -> Metrics:
        """Put the policy into training mode, and follow the learning-rate schedule."""
        self.model.policy.set_training_mode(True)
        optimizers = list(self.get_dependencies().optimizers)
        self.model._update_learning_rate(optimizers if len(optimizers) > 1 else optimizers[0])
        self.tools.engine.invalidate()
        return Metrics(self.tools.optimizer, self.tools.health.strict)

    def run_step(self, *args: object, may_capture: bool = True) -> PackedMetrics:
        """Call :meth:`step` through the engine."""
        if may_capture:
            return self.tools.engine.run(
                "the update", self._run_packed_step, self.get_dependencies(), (args, {}), self.tools.health.ignored
            )
        self.tools.engine.invalidate()
        return self._run_packed_step(*args)

    def _run_packed_step(self, batch: Batch, *args: object) -> PackedMetrics:
        upload = partial(batches.upload_array, device=self.model.device)
        is_on_host = self.accepts_arrays and isinstance(batch.actions, np.ndarray)
        return pack_metrics(self.step(map_leaves(upload, batch, np.ndarray) if is_on_host else batch, *args))

    def minimize(
        self, optimizer: Optimizer, loss: Tensor, clip: Clip | None = None, halt: Tensor | None = None
    ) -> Step:
        """Take one guarded step on a loss."""
        eager_nodes.run_backward(optimizer, loss, halt)
        step = partial(self.tools.optimizer.step, optimizer, clip=clip)
        return Step(eager_nodes.call_on_weights(step, loss.detach(), halt=halt), optimizer, clip)

    def log_metrics(self, metrics: Mapping[str, object]) -> None:
        """Record metrics under ``train/``."""
        record = self.model.logger.record
        record("train/n_updates", self.model._n_updates, exclude="tensorboard")
        for name, value in metrics.items():
            record(f"train/{name}", value)

    def state_dict(self) -> dict[str, object]:
        """Return what a zip has to hold of this update, as attributes that plain SB3 can carry along."""
        return {}

    def take_state(self, attributes: dict[str, Any]) -> None:
        """Take what :meth:`state_dict` gave out of a loaded model's attributes."""

    def on_weights_replaced(self) -> None:
        """Bring anything that follows the weights into line with them."""


class OnPolicyUpdate(Update[OnPolicy]):
    """Learns from the samples of a rollout that no fault or mask has dropped."""

    has_long_updates = True
    _sampler: Sampler | None = None

    def run(self, buffer: BaseBuffer, *args: object, **kwargs: object) -> None:
        try:
            super().run(buffer, *args, **kwargs)
        finally:
            self._sampler = None

    def begin_update(self) -> Metrics:
        metrics = super().begin_update()
        self._sampler = self.create_sampler() if self.has_supported_buffer else None
        return metrics

    def create_sampler(self) -> Sampler | None:
        """Return a faster way to gather this update's minibatches from a supported buffer, if there is one."""
        return None if self.accepts_arrays else batches.create_device_sampler(self.model.rollout_buffer)

    def iterate_minibatches(self, size: int | None) -> Batches:
        """Yield one epoch's minibatches, each with its samples' indices."""
        buffer, engine = self.model.rollout_buffer, self.tools.engine
        kept = self.tools.rollout.samples.get_kept_mask()
        draw = partial(iterate_kept_minibatches, buffer, buffer.get, kept, sampler=self._sampler)
        if not self.has_supported_buffer:
            for batch in draw(size):
                engine.invalidate()
                yield batch
        else:
            yield from batches.iterate_in_few_gathers(buffer, draw, size)

    def is_frequent(self, count: int, size: int | None) -> bool:
        """With samples dropped, the last minibatch has a new size each time, which is not worth a graph."""
        return count == size or self.tools.rollout.samples.keeps_all_samples()

    def get_actions(self, batch: Batch) -> Tensor:
        """Return a batch's actions as the policy takes them."""
        return batch.actions.long().flatten() if isinstance(self.model.action_space, spaces.Discrete) else batch.actions

    def log_metrics(self, metrics: Mapping[str, object]) -> None:
        buffer, policy = self.model.rollout_buffer, self.model.policy
        extra = {"explained_variance": compute_explained_variance(buffer.values.ravel(), buffer.returns.ravel())}
        if hasattr(policy, "log_std"):
            extra["std"] = policy.log_std.exp().mean().item()
        super().log_metrics({**metrics, **extra})


class OffPolicyUpdate(Update[OffPolicy]):
    """Takes steps on samples from a replay buffer."""

    accepts_arrays = True
    default_batch_size = 100
    # Whether SB3 counts each step before it takes it, or all of them at the end.
    counts_first = False

    def get_step_settings(self, index: int) -> tuple[object, ...]:
        """Return what :meth:`step` needs to know of the model, for a call's step with this index."""
        raise NotImplementedError

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Take ``gradient_steps`` steps."""
        model, engine, metrics = self.model, self.tools.engine, self.begin_update()
        assert model.replay_buffer is not None
        is_unmodified = self.has_supported_buffer and _is_unmodified_normalizer(model._vec_normalize_env)
        for index in range(gradient_steps):
            model._n_updates += self.counts_first
            batch = model.replay_buffer.sample(batch_size or self.default_batch_size, env=model._vec_normalize_env)
            if not is_unmodified:
                engine.invalidate()
                batch = ReplayBufferSamples._make(getattr(batch, name) for name in ReplayBufferSamples._fields)
            if not metrics.add(self.run_step(batch, *self.get_step_settings(index))):
                break
        rows = metrics.read()
        model._n_updates += 0 if self.counts_first else len(rows)
        self.log_metrics(average_rows(rows))

    def compute_quantile_loss(self, current: Tensor, target: Tensor, sum_over_quantiles: bool) -> Tensor:
        """Return the quantile Huber loss."""
        compute_loss = quantiles.compute_quantile_huber_loss if self.tools.engine.enabled else quantile_huber_loss
        return compute_loss(current, target, sum_over_quantiles=sum_over_quantiles)

    def update_target(self, source: nn.Module, target: nn.Module, tau: float, *statistics: list[Tensor]) -> None:
        """Move a target network toward its source at the rate ``tau``, and copy one list of statistics to another."""
        average = _interpolate_weights if self.tools.engine.enabled else polyak_update

        def move_target() -> None:
            average(source.parameters(), target.parameters(), tau)
            polyak_update(*statistics, 1.0)  # type: ignore[call-arg, arg-type]

        eager_nodes.call_on_weights(move_target)


@th.no_grad()
def _interpolate_weights(sources: Iterable[Tensor], targets: Iterable[Tensor], tau: float) -> None:
    torch_internals.foreach_lerp(list(targets), list(sources), tau)


def _is_unmodified_normalizer(normalizer: VecNormalize | None) -> bool:
    return normalizer is None or has_unmodified_methods(
        normalizer, "normalize_obs", "_normalize_obs", "normalize_reward"
    )
