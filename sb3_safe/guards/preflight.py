"""Rejects, before training, the settings that can only result in NaN."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe.compat.library_code import get_sb3_parent, is_sb3_class
from sb3_safe.core.health import NumericalError
from sb3_safe.core.trees import iterate_leaves
from sb3_safe.core.values import find_first_index, find_invalid, iterate_running_statistics

# For these, infinity is the usual way to say "no limit".
_UNBOUNDED_SETTINGS = (
    "max_grad_norm",
    "target_kl",
    "clip_range",
    "clip_range_vf",
    "target_noise_clip",
    "learning_starts",
    "target_update_interval",
    "policy_delay",
)
# The other entries of policy_kwargs go to code that may be the user's, where infinity can be valid.
_FINITE_POLICY_KWARGS = ('policy_kwargs["log_std_init"]',)


@functools.cache
def list_hyperparameter_names(cls: type) -> list[str]:
    """Return the names of the constructor arguments of an algorithm and of its SB3 base classes."""
    constructors = (vars(base).get("__init__") for base in cls.__mro__ if is_sb3_class(base))
    names = {name for init in constructors if init for name in inspect.signature(init).parameters}
    return sorted(names | {"kl_coef"})


def get_constructor_settings(cls: type, attributes: Mapping[str, object]) -> dict[str, object]:
    """Return the settings that an algorithm's own constructor accepts. Its base classes have more, which are unused.

    :param cls: The model's class
    :param attributes: The model's attributes
    """
    return {name: attributes.get(name) for name in _list_constructor_parameters(get_sb3_parent(cls))}


@functools.cache
def _list_constructor_parameters(cls: type) -> list[str]:
    return list(inspect.signature(cls).parameters)


def check_hyperparameters(cls: type, attributes: Mapping[str, object]) -> None:
    """Reject a hyperparameter that is not finite.

    :param cls: The model's class
    :param attributes: The model's attributes
    """
    for name in list_hyperparameter_names(cls):
        value = attributes.get(name)
        if isinstance(value, FloatSchedule) and isinstance(value.value_schedule, ConstantSchedule):
            value = value.value_schedule.val
        elif name == "action_noise":
            value = getattr(getattr(value, "base_noise", value), "__dict__", None)
        for label, leaf in iterate_leaves(value, name):
            if name == "policy_kwargs" and label not in _FINITE_POLICY_KWARGS:
                continue
            if isinstance(leaf, (float, np.floating, np.ndarray)):
                check_finite(label, leaf)


def check_gamma(gamma: object) -> None:
    """Reject a discount factor outside [0, 1]."""
    if isinstance(gamma, (int, float, np.floating)) and not 0 <= gamma <= 1:
        raise ValueError(
            f"gamma={gamma:g} is outside [0, 1], so it is not a valid discount factor. The default is 0.99."
        )


def check_finite(name: str, value: object) -> None:
    """Reject one hyperparameter, or one value of a schedule, that is not finite."""
    if isinstance(value, float) and (math.isfinite(value) or (value == math.inf and name in _UNBOUNDED_SETTINGS)):
        return
    if invalid_value := find_invalid(name, value, limit=math.inf):
        raise NumericalError(
            f"{invalid_value.label} {invalid_value.state}. Training would only give NaN: set a finite value."
        )


def check_action_bounds(space: object, divides: bool, squashes: bool) -> None:
    """Reject bounds that actions cannot be rescaled to or from.

    :param divides: Whether actions are scaled from the bounds, as for a replay buffer
    :param squashes: Whether they are scaled to the bounds
    """
    if not isinstance(space, spaces.Box) or not (divides or squashes):
        return
    with np.errstate(over="ignore"):
        span = (space.high - space.low).astype(np.float32)
    for is_invalid, problem, advice in (
        (~np.isfinite(span), "overflows float32", "Use the real bounds, or [-1, 1] and rescale inside the env."),
        ((span == 0) & divides, "is zero", "Remove this constant from the action space."),
    ):
        if is_invalid.any():
            index = find_first_index(is_invalid)
            raise NumericalError(
                f"The range of action{list(index)}, from {space.low[index]:.3g} to {space.high[index]:.3g}, {problem}, "
                f"so rescaled actions would not be finite. {advice}"
            )


def check_normalization(normalizer: VecNormalize | None) -> None:
    """Reject ``VecNormalize`` statistics that are in use and not finite."""
    for label, moments in iterate_running_statistics(normalizer):
        in_use = getattr(normalizer, "norm_reward" if label == "ret_rms" else "norm_obs")
        if invalid_value := find_invalid("statistics", vars(moments) if in_use else {}, label, math.inf):
            raise NumericalError(
                f"VecNormalize's {invalid_value.label} {invalid_value.state}, which corrupts every normalized value. "
                "Load statistics from before the fault, or start with new ones."
            )
