"""Validates the rewards that HER computes for new goals, which bypass the env validator."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.her import HerReplayBuffer
from torch import Tensor

from sb3_safe.compat.patching import Patches
from sb3_safe.core.health import Fault, Health
from sb3_safe.core.trees import find_instances
from sb3_safe.core.values import OVERFLOW_LIMIT, describe_invalid_value, find_first_index
from sb3_safe.guards.base import Guard, TrainingContext

_BATCHING_ADVICE = (
    "HER calls compute_reward with a batch of goals and a list of infos, and needs an array with one reward for each. "
    "Compute along the last axis, as in -np.linalg.norm(achieved_goal - desired_goal, axis=-1)."
)


class RelabellingGuard(Guard):
    """Restores the original goal and reward of each sample whose relabelled reward is invalid.

    :param health: The model's fault records and settings
    :param get_timestep: Returns the model's ``num_timesteps``
    """

    def __init__(self, health: Health, get_timestep: Callable[[], int]) -> None:
        self._health, self._get_timestep, self._batch_count = health, get_timestep, 0

    def attach(self, context: TrainingContext, patches: Patches) -> None:
        if isinstance(context.buffer, HerReplayBuffer):
            patches.wrap(context.buffer, "_get_virtual_samples", partial(self._relabel, context.buffer))

    def _relabel(
        self, buffer: HerReplayBuffer, relabel: Callable[..., DictReplayBufferSamples], *args: object, **kwargs: object
    ) -> DictReplayBufferSamples:
        calls: list[tuple[np.ndarray, ...]] = []
        with Patches() as patches:
            if buffer.env is not None:
                patches.wrap(buffer.env, "env_method", partial(_record_compute_reward, calls))
            samples = relabel(*args, **kwargs)
        self._batch_count += 1
        if len(calls) != 1 or "reward" in self._health.ignored:
            return samples
        achieved, desired, rewards = calls[0]
        if not (is_invalid := ~(np.abs(rewards, dtype=np.float64) < OVERFLOW_LIMIT)).any():
            return samples
        index, timestep = find_first_index(is_invalid), self._get_timestep()
        state = describe_invalid_value("reward", "", rewards, index).state
        description = (
            f"The reward from compute_reward {state} for {is_invalid.sum()} of {len(is_invalid)} goals that HER "
            f"relabelled at timestep {timestep:,}, such as achieved_goal={achieved[index]} "
            f"with desired_goal={desired[index]}."
        )
        counter = self._health.failure_counters["compute_reward"]
        abort = is_invalid.mean() > 0.5 and counter.record_failure(self._batch_count)
        outcome = "Those samples keep their real goals and rewards."
        self._health.report(Fault("reward", description, timestep), outcome, abort, topic="compute_reward")
        real, rows = buffer._get_real_samples(*args, **kwargs), np.flatnonzero(is_invalid)  # type: ignore[arg-type]
        for relabelled, original in zip(find_instances(samples, Tensor), find_instances(real, Tensor), strict=True):
            relabelled[rows] = original[rows]
        return samples


def _record_compute_reward(
    calls: list[tuple[np.ndarray, ...]],
    env_method: Callable[..., list[object]],
    name: str,
    *args: np.ndarray,
    **kwargs: object,
) -> list[object]:
    """Wrap ``env_method``: reject a result that is not a batch, and append goals and rewards to ``calls``."""
    if name != "compute_reward" or len(args) < 2:
        return env_method(name, *args, **kwargs)
    achieved, desired = args[:2]
    try:
        results = env_method(name, *args, **kwargs)
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        message = f"compute_reward raised {error!r} on goals of shape {achieved.shape}. {_BATCHING_ADVICE}"
        raise ValueError(message) from error
    rewards = results[0]
    if not isinstance(rewards, (np.ndarray, np.generic)) or rewards.size != len(achieved):
        actual = f"shape {rewards.shape}" if isinstance(rewards, np.ndarray) else f"one {type(rewards).__name__}"
        raise ValueError(f"compute_reward returned {actual} for goals of shape {achieved.shape}. {_BATCHING_ADVICE}")
    calls.append((achieved, desired, np.ravel(rewards).astype(np.float64)))
    return results
