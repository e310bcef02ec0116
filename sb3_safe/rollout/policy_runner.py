"""The one place that runs a policy without gradients: through the engine, and with one transfer to the host."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from sb3_safe.compat import torch_internals
from sb3_safe.compat.patching import Patches
from sb3_safe.compat.supported_modules import RECURRENT, contains_only
from sb3_safe.core.health import Health
from sb3_safe.core.trees import map_leaves
from sb3_safe.engine.cache import GraphCache
from sb3_safe.engine.plan import GraphDependencies
from sb3_safe.engine.transfers import Download, prepare_download
from sb3_safe.guards.acting import PolicyOutput
from sb3_safe.speedups.modes import ModeSwitch
from sb3_safe.speedups.recurrent import process_sequence

T = TypeVar("T")
_UNUSED_BY_PREDICT = ("critic", "critic_target", "actor_target", "q_net_target", "quantile_net_target")
# Parts of the messages with which torch refuses to sample from NaN probabilities.
_SAMPLING_ERRORS = ("Expected parameter", "probability tensor contains", "p_in >= 0")


class PolicyRunner:
    """Runs one policy. Each method assumes that gradients are disabled.

    :param policy: The policy
    :param engine: Captures and launches graphs
    :param health: Has the ignored kinds of fault
    :ivar mode_switch: A faster ``set_training_mode``, or None if the policy does not allow one
    """

    def __init__(self, policy: BasePolicy, engine: GraphCache, health: Health) -> None:
        self.policy, self._engine, self._health = policy, engine, health
        self.is_sb3_policy = isinstance(policy, BasePolicy)
        self.mode_switch = ModeSwitch(policy) if self.is_sb3_policy and not torch_internals.MISSING else None
        self._act_dependencies = GraphDependencies((policy,), calls_policy=True)
        self._value_dependencies = GraphDependencies((policy,))
        self._predict_dependencies = GraphDependencies((policy,), unused=_UNUSED_BY_PREDICT)
        # Serializes threads, which would otherwise share the action distribution's state and our temporary patches.
        self._lock = threading.RLock()
        if not self.is_sb3_policy:
            engine.report_mode("the policy", "runs eagerly, because it is wrapped by torch.compile or the like")

    def act(self, *args: object, **kwargs: object) -> PolicyOutput | None:
        """Return ``policy(*args, **kwargs)``, or None if user-defined code could not sample from NaN probabilities.

        :param args: The first is the observations, as tensors or as arrays that are yet to be moved to the device
        """
        try:
            tensors, download, uploaded = self._run("acting", self._call_policy, self._act_dependencies, args, kwargs)
        except (RuntimeError, ValueError) as error:
            if is_sampling_error(error):
                return None
            raise
        return PolicyOutput(tensors, args[0] if uploaded is None else uploaded, *_finish_download(download))

    def predict_values(self, *args: object) -> Tensor:
        """Return ``policy.predict_values(*args)``."""
        return self._run("bootstrapping", self._predict_values, self._value_dependencies, args, {})

    def predict_actions(self, observation: object, **kwargs: object) -> tuple[list[np.ndarray], bool]:
        """Return the outputs of ``policy._predict`` as arrays, and whether the actions come from NaN scores.

        :param observation: A tensor, a dict of tensors, or an array that is yet to be moved to the policy's device
        :return: The actions, followed by the hidden and cell states of a recurrent policy
        """
        with self._lock:
            download, has_score = self._run(
                "predict", self._predict, self._predict_dependencies, (observation,), kwargs
            )
        arrays = _finish_download(download)
        return (arrays[:-1], math.isnan(arrays[-1])) if has_score else (arrays, False)

    def call_and_check_scores(self, function: Callable[[], T]) -> tuple[T, bool]:
        """Call user-defined code that chooses actions, and return its result and whether any score was NaN.

        :param function: Calls the policy
        """
        with torch_internals.distribution_validation_disabled, self._guard_scores() as scores:
            result = function()
        return result, any(bool(each.isnan().any()) for each in scores)

    def _run(
        self,
        name: str,
        function: Callable[..., T],
        dependencies: GraphDependencies,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> T:
        if not self.is_sb3_policy:
            with torch_internals.distribution_validation_disabled:
                return function(*args, **kwargs)
        # An env or a callback has run since the last call.
        self._engine.invalidate()
        return self._engine.run(name, function, dependencies, (args, kwargs), self._health.ignored)

    # The engine captures the next three methods, so they run only until it has done so.

    def _call_policy(self, observations: Any, *args: object, **kwargs: object) -> tuple[Any, Download, object]:
        """Return the policy's result, the download of its first three tensors, and on a GPU the observations."""
        uploaded = None
        if (device := self.policy.device).type == "cuda":
            uploaded = observations = map_leaves(partial(th.as_tensor, device=device), observations)
        # NaN scores show in the log-probabilities.
        with self._guard_scores():
            tensors = self.policy(observations, *args, **kwargs)
        actions, values, log_probs = tensors[:3]
        if values.dtype is th.bfloat16 or log_probs.dtype is th.bfloat16:
            values, log_probs = values.float(), log_probs.float()
        return tensors, prepare_download(actions, values, log_probs), uploaded

    def _predict_values(self, *args: object) -> Tensor:
        with self._guard_scores():
            return self.policy.predict_values(*args)  # type: ignore[operator]

    def _predict(self, observation: Any, **kwargs: Any) -> tuple[Download, bool]:
        if isinstance(observation, np.ndarray):
            observation = th.as_tensor(observation, device=self.policy.device)
        with self._guard_scores() as scores:
            result = self.policy._predict(observation, **kwargs)
        tensors = (result[0], *result[1]) if isinstance(self.policy, RecurrentActorCriticPolicy) else (result,)
        if not scores:
            return prepare_download(*tensors), False
        # The maximum is NaN if any score is. Minus infinity is a usual way to forbid an action.
        all_scores = scores[0] if len(scores) == 1 else th.cat([each.flatten() for each in scores])
        return prepare_download(*tensors, all_scores.max().float()), True

    @contextmanager
    def _guard_scores(self) -> Iterator[list[Tensor]]:
        """Keep NaN probabilities from the sampler, and collect the logits or Q-values of discrete actions.

        The best of NaN scores looks like any other action, so only the scores can show the fault.
        """
        policy, scores = self.policy, list[Tensor]()
        is_discrete = self.is_sb3_policy and not isinstance(policy.action_space, spaces.Box)
        if not (is_discrete or isinstance(policy, RecurrentActorCriticPolicy)):
            yield scores
            return
        distribution = vars(policy).get("action_dist") if is_discrete else None
        earlier_parts = _get_torch_distributions(distribution)
        with self._lock, Patches() as patches:
            if isinstance(distribution, Distribution):
                patches.wrap(distribution, "sample", partial(_sample_without_nan, distribution))
            elif isinstance(policy, (DQNPolicy, QRDQNPolicy)):
                network = policy.q_net if isinstance(policy, DQNPolicy) else policy.quantile_net
                patches.wrap(network, "forward", partial(_call_and_collect, scores))
            if "_process_sequence" not in vars(policy):
                self.patch_recurrence(patches)
            yield scores
        for part in _get_torch_distributions(distribution):
            if not any(part is earlier for earlier in earlier_parts) and th.is_tensor(getattr(part, "logits", None)):
                scores.append(part.logits)

    def patch_recurrence(self, patches: Patches) -> None:
        """Give a recurrent policy's LSTMs a form that the engine can capture.

        :param patches: Receives the patch
        """
        policy = self.policy
        if not (self._engine.enabled and isinstance(policy, RecurrentActorCriticPolicy)):
            return
        if all(isinstance(lstm, nn.LSTM | None) for lstm in (policy.lstm_actor, policy.lstm_critic)):
            wrapper = partial(process_sequence, partial(contains_only, classes=RECURRENT))
            patches.replace_unmodified(policy, "_process_sequence", wrapper)


def _finish_download(download: Download) -> list[np.ndarray]:
    """From an accelerator the arrays come in one transfer. On the CPU they share the memory of the tensors."""
    tensors, layouts = download
    if layouts is None:
        return [tensor.numpy(force=True) for tensor in tensors]
    host_bytes = tensors[0].cpu().numpy()
    return [np.ndarray(shape, dtype, host_bytes, offset) for shape, dtype, offset in layouts]


def clip_actions(actions: np.ndarray, space: spaces.Box) -> np.ndarray:
    """Return the actions clipped to the bounds of a space, in a third of the time that ``np.clip`` takes.

    :param actions: One row per env
    :param space: The action space
    """
    return np.minimum(np.maximum(actions, space.low), space.high)


def is_sampling_error(error: Exception) -> bool:
    """Return whether an error is torch's refusal to sample from NaN probabilities.

    :param error: What a policy has raised
    """
    return any(text in str(error) for text in _SAMPLING_ERRORS)


def _get_torch_distributions(distribution: object) -> list[Any]:
    attributes = getattr(distribution, "__dict__", {})
    inner = attributes.get("distributions") or attributes.get("distribution")
    return list(inner) if isinstance(inner, list) else [inner]


def _sample_without_nan(distribution: Distribution, sample: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Sampling from NaN probabilities raises on the CPU, and corrupts a CUDA context. The logits keep the NaN."""
    for part in _get_torch_distributions(distribution):
        if isinstance(part, (th.distributions.Categorical, th.distributions.Bernoulli)):
            part.probs = th.fmin(part.probs, part.probs.new_ones(()))
    return sample(*args, **kwargs)


def _call_and_collect(scores: list[Tensor], forward: Callable[..., T], *args: object, **kwargs: object) -> T:
    if isinstance(result := forward(*args, **kwargs), Tensor):
        scores.append(result)
    return result
