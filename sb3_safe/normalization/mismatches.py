"""Detecting an env whose normalization differs from the one that a model was trained under."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_safe.core.trees import iterate_leaves
from sb3_safe.normalization.record import Normalization, Source

# Statistics with less than this fraction of the saved count are not a copy of the saved ones.
_MIN_COUNT_RATIO = 0.25
# Returns that are larger or smaller than the saved ones by this factor are from another reward function.
_MAX_REWARD_SCALE_RATIO = 30
_REWARD_SAMPLE_COUNT = 2048


def describe_mismatch(expected: Normalization, actual: Normalization, include_rewards: bool) -> str | None:
    """Return the predicate of a sentence on how ``actual`` differs from ``expected``, with the remedy.

    :param expected: The normalization that the model was trained under
    :param actual: That of its present env
    :param include_rewards: Whether rewards matter too, as they do to training
    """
    expected_statistics, actual_statistics = (each.get_statistics(include_rewards) for each in (expected, actual))
    for source, rms in expected_statistics.items():
        wrapper, actual_rms = source.wrapper, actual_statistics.get(source)
        if actual_rms is None or np.shape(actual_rms.mean) != np.shape(rms.mean):
            has_wrapper = bool(actual.wrappers) if wrapper == "VecNormalize" else actual_rms is not None
            state = f"whose {wrapper} does not normalize it in the same way" if has_wrapper else f"with no {wrapper}"
            return f"was trained with its {source.label} normalized, and now has an env {state}. {_get_remedy(wrapper)}"
        is_equal = np.allclose(rms.mean, actual_rms.mean) and np.allclose(rms.var, actual_rms.var)
        if actual_rms.count < _MIN_COUNT_RATIO * rms.count and not is_equal:
            return (
                f"was trained under a {wrapper} whose statistics cover {rms.count:,.0f} steps, and now has one whose "
                f"statistics cover {actual_rms.count:,.0f}. {_get_remedy(wrapper)}"
            )
    for wrapper, label in sorted(actual_statistics.keys() - expected_statistics.keys()):
        if wrapper == "VecNormalize" or expected.vec_wrappers is not None:
            remedy = "Set norm_obs, norm_obs_keys and norm_reward" if wrapper == "VecNormalize" else "Wrap the env"
            return (
                f"was trained with its {label} raw, and now has an env whose {wrapper} normalizes it. "
                f"{remedy} as in training, or train a new model."
            )
    return None


def _get_remedy(wrapper: str) -> str:
    remedy = (
        f"To evaluate it, use env = model.normalized(env). To continue training, give load an env with a new "
        f"{wrapper}, which it fills from the zip."
    )
    return (
        f"{remedy} After set_env, call sync_envs_normalization(old_env, env)." if wrapper == "VecNormalize" else remedy
    )


def infer_vec_normalize(model: BaseAlgorithm, last_observation: Any) -> str | None:
    """Infer from SB3's own attributes whether a model without a normalization record had a ``VecNormalize``.

    :param model: A model that has just been loaded
    :param last_observation: The ``_last_obs`` in its zip, or None
    :return: ``"observation"`` if it may have normalized observations, ``"reward"`` if it cannot have, or else None
    """
    if model._last_original_obs is None:
        return None
    last_parts, raw_parts = (dict(iterate_leaves(each, "")) for each in (last_observation, model._last_original_obs))
    may_be_normalized = is_normalized = False
    for label, space in iterate_leaves(model.observation_space, ""):
        last, raw = last_parts.get(label), raw_parts.get(label)
        # VecNormalize returns float32, and gives an image a float32 space.
        if not isinstance(space, spaces.Box) or is_image_space(space):
            continue
        if isinstance(last, np.ndarray) and last.dtype != np.float32:
            continue
        may_be_normalized = True
        if isinstance(last, np.ndarray) and isinstance(raw, np.ndarray) and last.shape == raw.shape:
            last_fits, raw_fits = (np.all((space.low <= each) & (each <= space.high)) for each in (last, raw))
            is_normalized |= last.dtype != raw.dtype == space.dtype or bool(raw_fits and not last_fits)
    # An off-policy algorithm sets _last_original_obs without VecNormalize too.
    if isinstance(model, OnPolicyAlgorithm):
        return "observation" if may_be_normalized else "reward"
    return "observation" if is_normalized else None


class RewardScaleCheck:
    """Compares the returns of a continued run with the statistics that a zip has put into its reward normalizers.

    :param saved: The zip's normalization
    :param sources: The statistics that were filled from it
    """

    def __init__(self, saved: Normalization, sources: Iterable[Source]) -> None:
        statistics = saved.get_statistics()
        self._baselines = {
            source: (copy.deepcopy(statistics[source]), _get_recent_return(saved, source))
            for source in sources
            if source.label == "reward" and source in statistics and statistics[source].count >= 1
        }

    @property
    def is_pending(self) -> bool:
        """Whether any statistics have yet to be compared."""
        return bool(self._baselines)

    def describe_change(self, actual: Normalization) -> str | None:
        """Compare each baseline once it has enough new samples, and return a message if the scale has changed."""
        statistics = actual.get_statistics()
        for source, (saved, saved_recent_return) in list(self._baselines.items()):
            rms, recent_return = statistics.get(source, saved), _get_recent_return(actual, source)
            new_count = rms.count - saved.count
            if new_count < 0:
                # The user has replaced the statistics.
                del self._baselines[source]
                continue
            # A sparse reward shows no scale until it occurs.
            if new_count < min(saved.count / 2, _REWARD_SAMPLE_COUNT) or not recent_return:
                continue
            del self._baselines[source]
            saved_scale = math.sqrt(_sum_squares(saved) / saved.count)
            new_scale = math.sqrt(max(_sum_squares(rms) - _sum_squares(saved), 0) / new_count)
            # A policy that has learned gets returns of another size than the mean over its training.
            has_shrunk = _MAX_REWARD_SCALE_RATIO * max(new_scale, recent_return) < min(
                saved_scale, saved_recent_return or math.inf
            )
            if has_shrunk or new_scale > _MAX_REWARD_SCALE_RATIO * max(saved_scale, saved_recent_return):
                attribute = "ret_rms" if source.wrapper == "VecNormalize" else "return_rms"
                return (
                    f"The env's {source.wrapper} was filled with the model's reward statistics, for discounted returns "
                    f"of about {saved_scale:.3g}, but this env's are about {new_scale or recent_return:.3g}. Its "
                    f"normalized rewards are therefore too {'small' if has_shrunk else 'large'}. If the reward "
                    f"function has changed, assign the wrapper's {attribute} a new RunningMeanStd() after loading."
                )
        return None


def _sum_squares(rms: RunningMeanStd) -> float:
    return float(rms.count * np.sum(rms.var + rms.mean**2))


def _get_recent_return(normalization: Normalization, source: Source) -> float:
    if source.wrapper == "VecNormalize":
        return normalization.recent_return
    return max((state["recent_return"] for state in normalization.gymnasium), default=0.0)
