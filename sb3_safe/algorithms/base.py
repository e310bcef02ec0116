"""The mixin that all twelve algorithms share. It overrides only methods that SB3 has."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.algorithms.routing import (
    copy_sb3_signatures,
    register_entry_points,
    warn_of_explicit_super,
    wrap_overrides,
)
from sb3_safe.algorithms.runtime import get_runtime
from sb3_safe.core.episodes import DROPPED_INFO
from sb3_safe.core.health import Health
from sb3_safe.core.types import Info
from sb3_safe.envs.gymnasium_vec_env import GymnasiumVecEnv
from sb3_safe.guards import preflight
from sb3_safe.guards.acting import Prediction
from sb3_safe.guards.logs import complete_logs
from sb3_safe.guards.sampling import SampleFilter

SelfSafe = TypeVar("SelfSafe", bound="SafeAlgorithm")


class SafeAlgorithm(BaseAlgorithm):
    """Adds the guards and the fast path to an SB3 algorithm, whose own arguments all stay as they are.

    :param on_fault: ``"recover"`` drops what is invalid and continues. ``"raise"`` stops at the first fault.
    :param ignore_faults: Kinds of fault not to check for, such as ``("observation",)`` or ``("spike",)``
    :param fast: ``False`` keeps SB3's exact floating-point results
    :ivar health: The counts of faults, and the most recent ones
    """

    # For a subclass whose constructor goes straight to one of SB3's.
    on_fault, fast = "recover", True
    ignore_faults: Iterable[str] = ()
    health: Health

    def __init__(
        self, *args: Any, on_fault: str = "recover", ignore_faults: Iterable[str] = (), fast: bool = True, **kwargs: Any
    ) -> None:
        self.on_fault, self.ignore_faults, self.fast = on_fault, ignore_faults, fast
        runtime = get_runtime(self)
        runtime.adopt_settings()
        super().__init__(*args, **kwargs)
        if hasattr(self, "policy"):
            runtime.check_ready()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.__module__.startswith("sb3_safe."):
            warn_of_explicit_super(cls)
            wrap_overrides(cls, lambda model: get_runtime(model).get_session())
            return
        # A mixin has no policies.
        if cls.policy_aliases:
            copy_sb3_signatures(cls)
        register_entry_points(cls)

    def learn(self: SelfSafe, *args: Any, **kwargs: Any) -> SelfSafe:
        """Train the model as SB3 does, in a training session.

        :raises NumericalError: If training cannot continue. The model is then still finite.
        """
        with get_runtime(self).get_session() as session:
            return session.learn(super().learn, *args, **kwargs)  # type: ignore[safe-super]

    def train(self, *args: Any, **kwargs: Any) -> None:
        """Update the policy as SB3 does, and skip any gradient step that is not finite."""
        with get_runtime(self).get_session() as session:
            session.train(session.run_update, super().train, *args, **kwargs)  # type: ignore[misc]

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Prediction:
        """Return the policy's action and next state, as SB3 does.

        :param observation: One observation or a batch. The other arguments are SB3's too.
        :raises NumericalError: Outside of ``learn``: for an invalid observation or an empty action mask, and in place
            of an action that is not finite
        """
        runtime = get_runtime(self)
        is_training = runtime.session is not None
        if not is_training and (
            self.ignore_faults is not runtime.health.ignored or self.fast != runtime.engine.enabled
        ):
            runtime.adopt_settings()
        # An off-policy rollout acts through predict. The env validator checks its inputs and its actions.
        is_rollout = is_training and observation is self._last_obs
        if not is_rollout:
            masks = kwargs.get("action_masks", args[3] if len(args) > 3 else None)
            if masks is None and len(args) < 4 and isinstance(self, MaskablePPO):
                masks = kwargs["action_masks"] = runtime.evaluation.get_missing_action_masks()
            observation = runtime.acting.validate_input(observation, masks, self.action_space, is_training)
        predict = partial(runtime.get_predictor().predict, self, super().predict, observation, *args, **kwargs)
        prediction = runtime.acting.validate_prediction(predict, is_training, is_rollout)
        if not is_rollout:
            runtime.origin.check_input(observation, self.env, is_training)
            runtime.evaluation.record_prediction()
            if not runtime.evaluation.is_evaluating:
                runtime.diagnostics.on_predict(args, kwargs)
        return prediction

    @property
    def sample_filter(self) -> SampleFilter:
        """Which steps of an on-policy algorithm's current rollout faults and masks have removed."""
        return get_runtime(self).rollout.samples

    @classmethod
    def _wrap_env(cls, env: Any, *args: Any, **kwargs: Any) -> VecEnv:
        return super()._wrap_env(GymnasiumVecEnv(env) if isinstance(env, VectorEnv) else env, *args, **kwargs)

    def _setup_model(self) -> None:
        get_runtime(self).setup_model(super()._setup_model)  # type: ignore[safe-super]

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        runtime = get_runtime(self)
        if runtime.session and self.env is not None:
            runtime.session.attach(self.env)
        if reset_num_timesteps or not runtime.episodes.reasons:
            runtime.episodes.reasons = deque(maxlen=self._stats_window_size)
        setup = partial(super()._setup_learn, total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        try:
            end_timestep, root = setup()
        except Exception:
            # SB3 opens a new event file for each learn. Any other error than a full disk is raised again.
            with runtime.disk.tolerate_full_disk("TensorBoard file"):
                raise
            tensorboard_log, self.tensorboard_log = self.tensorboard_log, None
            try:
                end_timestep, root = setup()
            finally:
                self.tensorboard_log = tensorboard_log
        if runtime.session is None:
            return end_timestep, root
        if root is not callback:
            # SB3 has made this callback, and its locals hold itself and the model in a cycle.
            runtime.on_exit(lambda _: vars(root).update(locals={}))
        return runtime.session.start_learning(root, end_timestep, reset_num_timesteps), root

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout runs past the total, where a linear schedule would turn negative.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        super()._update_learning_rate(optimizers)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            for group in optimizer.param_groups[:1]:
                if not math.isfinite(group["lr"]):
                    preflight.check_finite(f"learning_rate at timestep {self.num_timesteps:,}", group["lr"])

    def _update_info_buffer(self, infos: list[Info], dones: np.ndarray | None = None) -> None:
        runtime = get_runtime(self)
        runtime.diagnostics.on_step(infos, dones)
        if dones is None or not np.count_nonzero(dones):
            return super()._update_info_buffer(infos, dones)
        truncations = runtime.env_guard.outermost.recovery.truncations if runtime.session and runtime.env_guard else {}
        if truncations:
            infos = list(infos)
            for index, truncation in truncations.items():
                infos[index] = DROPPED_INFO
                # SB3's off-policy loop is about to count an autoreset step as an episode.
                self._episode_num -= runtime.is_off_policy and not truncation.is_fault
        super()._update_info_buffer(infos, dones)
        for index in np.flatnonzero(dones).tolist():
            if index not in truncations or truncations[index].ends_episode:
                runtime.episodes.add(infos[index], self.env, bool(self.ep_info_buffer))
                runtime.strategy.record_episode(infos[index])
        runtime.episodes.evict_stale_entries(self.ep_info_buffer, self.ep_success_buffer)

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        """Write SB3's logs, and the stop reasons, time shares and fault counts."""
        runtime = get_runtime(self)
        runtime.episodes.record(self.logger)
        runtime.stopwatch.record(self.logger)
        complete_logs(self.logger, runtime.health)
        super().dump_logs(*args, **kwargs)
        runtime.disk.retry_writes()


register_entry_points(SafeAlgorithm)


class KLPenaltyMixin(SafeAlgorithm):
    """Keeps our ``kl_coef`` apart from an attribute of that name which a subclass has for a purpose of its own."""

    kl_coef = 0.0

    @property
    def kl_penalty_coef(self) -> float:
        """The weight of the KL penalty: ``kl_coef``, or 0 if that attribute belongs to a subclass."""
        return 0.0 if get_runtime(self).has_user_kl_coef else self.kl_coef


def set_kl_coef(model: KLPenaltyMixin, kl_coef: float | None) -> None:
    """Apply the constructor's argument. A subclass that passes it on means our penalty by that name.

    :param model: A model under construction
    :param kl_coef: The argument, or None if it was not given
    """
    runtime = get_runtime(model)
    runtime.has_user_kl_coef &= kl_coef is None
    if not runtime.has_user_kl_coef:
        model.kl_coef = 0.0 if kl_coef is None else kl_coef
