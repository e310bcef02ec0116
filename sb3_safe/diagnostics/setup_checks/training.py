"""Checks for runs that hardly train, and for settings that have no effect."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
)
from torch import Tensor

from sb3_safe.compat.library_code import is_sb3_class
from sb3_safe.diagnostics.setup_checks.context import LearnCall
from sb3_safe.diagnostics.setup_checks.records import LEARNING_RATE_KEY

_MANY_ENVS = 16
# The ratio of one rollout to total_timesteps from which the rounding up is not what the user expects.
_MAX_ROLLOUT_RATIO = 10


def check_learning_starts(call: LearnCall) -> str | None:
    """``learning_starts`` is beyond the end of the run."""
    learning_starts = call.attributes.get("learning_starts", 0)
    # reset_num_timesteps=False may be one call of a loop, and infinity is a way to only fill the buffer.
    if not call.reset_num_timesteps or not call.start_timestep < call.end_timestep <= learning_starts < math.inf:
        return None
    return (
        f"learning_starts={learning_starts:,} is not below total_timesteps={call.end_timestep:,}, so this call of "
        "learn only takes random actions and trains nothing. Lower learning_starts, or raise total_timesteps."
    )


def check_gradient_steps(call: LearnCall) -> str | None:
    """Many envs share the default of one gradient step per rollout."""
    env_count = call.env.num_envs
    if not call.is_off_policy or call.attributes["gradient_steps"] != 1 or env_count < _MANY_ENVS:
        return None
    return (
        f"gradient_steps=1 with {env_count} envs makes {env_count} times fewer updates per timestep than with one env, "
        "so the agent hardly trains. Pass gradient_steps=-1 for one update per timestep, or a number above 1."
    )


def check_rollout_length(call: LearnCall) -> str | None:
    """One rollout is far longer than the requested run."""
    if call.is_off_policy:
        return None
    step_count, env_count = call.attributes["n_steps"], call.env.num_envs
    requested_count = call.end_timestep - call.start_timestep
    if call.start_timestep > 0 or not 0 < requested_count * _MAX_ROLLOUT_RATIO <= step_count * env_count:
        return None
    return (
        f"One rollout of n_steps={step_count:,} in {env_count:,} env{'s' if env_count > 1 else ''} has "
        f"{step_count * env_count:,} timesteps, but total_timesteps={requested_count:,}. learn collects the whole "
        "rollout, and then updates only once. Raise total_timesteps, or lower n_steps."
    )


def check_callback_frequency(call: LearnCall) -> str | None:
    """``save_freq`` or ``eval_freq`` is larger than the number of steps in the run."""
    env_count = call.env.num_envs
    rollout_step_count = call.attributes["train_freq"].frequency if call.is_off_policy else call.attributes["n_steps"]
    if not call.start_timestep < call.end_timestep < math.inf:
        return None
    step_count = math.ceil(call.end_timestep / env_count / rollout_step_count) * rollout_step_count
    for callback in _iterate_per_step_callbacks(call.callback):
        if not isinstance(callback, (CheckpointCallback, EvalCallback)) or not is_sb3_class(type(callback)):
            continue
        name, action = ("eval_freq", "evaluate") if isinstance(callback, EvalCallback) else ("save_freq", "save")
        frequency = getattr(callback, name)
        is_in_timesteps = frequency <= call.end_timestep
        # In a loop of calls, the callback's counter reaches the frequency in a later call.
        may_fire_later = callback.n_calls > 0 or not (call.reset_num_timesteps or is_in_timesteps)
        if frequency <= step_count or may_fire_later:
            continue
        remedy = f"Pass {name}={frequency} // {env_count}" if is_in_timesteps else f"Lower {name}"
        return (
            f"{type(callback).__name__} will never {action}: {name}={frequency:,} counts steps of the VecEnv, and with "
            f"n_envs={env_count} this call of learn takes only {step_count:,} of them. {remedy}."
        )
    return None


def _iterate_per_step_callbacks(callback: BaseCallback) -> Iterator[BaseCallback]:
    """Yield the callbacks that are called at every step, unlike the child of an ``EventCallback``."""
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _iterate_per_step_callbacks(child)
    else:
        yield callback


def check_callback_result(call: LearnCall) -> str | None:
    """A callback has stopped training by returning None."""
    callback, timestep = call.none_callback, call.attributes["num_timesteps"]
    if callback is None or timestep >= call.end_timestep or callback.num_timesteps != timestep:
        return None
    name = f"{type(callback).__name__}._on_step"
    if isinstance(callback, ConvertCallback):
        name = f"The callback {getattr(callback.callback, '__name__', 'function')}"
    return (
        f"{name} returned None, which stopped training at timestep {timestep:,} of {call.end_timestep:,}. "
        "Return True to continue, or False to stop."
    )


def check_schedule_loop(call: LearnCall) -> str | None:
    """``learn`` is called in a loop, and a schedule runs to its end in each call."""
    history = call.record.schedules
    for key, (_, end_value) in history.calls[-1].items() if history.calls else ():
        spans = [values[key] for values in history.calls if key in values]
        if len(spans) < 2 or any(last != end_value for _, last in spans):
            continue
        initial_value = history.initial_learning_rate if key == LEARNING_RATE_KEY else None
        if initial_value is None:
            is_decaying = end_value == 0 and key.startswith("train/")
        else:
            is_decaying = end_value != initial_value
        if is_decaying and all(first == end_value for first, _ in spans[-2:]):
            evidence = f"was {end_value:.3g} in every update of the last 2 calls of learn"
        elif history.is_loop and len(spans) == len(history.calls) and all(first != end_value for first, _ in spans):
            start_values = ", ".join(f"{first:.3g}" for first, _ in spans)
            evidence = f"ran to {end_value:.3g} in each of {len(spans)} calls of learn, starting from {start_values}"
        else:
            continue
        return (
            f"{key.partition('/')[2]} {evidence}. A schedule reaches its end in each call, so it cannot span a loop. "
            "Call learn once with the total, and save or evaluate in a callback such as CheckpointCallback or "
            "EvalCallback."
        )
    return None


# SB3 copies each of these settings once, when it builds the model. The value is the attribute that it then reads.
_COPIED_SETTINGS = {
    "learning_rate": ("lr_schedule",),
    "gamma": ("rollout_buffer.gamma", "replay_buffer.gamma"),
    "gae_lambda": ("rollout_buffer.gae_lambda",),
    "ent_coef": ("log_ent_coef", "ent_coef_tensor"),
    "buffer_size": ("replay_buffer.buffer_size",),
    "exploration_initial_eps": ("exploration_schedule",),
    "exploration_final_eps": ("exploration_schedule",),
    "exploration_fraction": ("exploration_schedule",),
}


def read_copied_settings(attributes: Mapping[str, Any]) -> dict[str, tuple[object, object]]:
    """Return the value of each setting that SB3 has copied, and the copy.

    :param attributes: A model's attributes
    """
    settings = {}
    for name in _COPIED_SETTINGS:
        if name in attributes and (path_and_copy := _find_copy(attributes, name)):
            settings[name] = attributes[name], path_and_copy[1]
    return settings


def _find_copy(attributes: Mapping[str, Any], name: str) -> tuple[str, object] | None:
    for path in _COPIED_SETTINGS[name]:
        owner_name, _, attribute_name = path.partition(".")
        copy = attributes.get(owner_name)
        if attribute_name:
            copy = getattr(copy, "__dict__", {}).get(attribute_name)
        if copy is not None:
            return path, copy
    return None


def _is_same(first: object, second: object) -> bool:
    return first is second or (
        isinstance(first, (int, float, str)) and isinstance(second, type(first)) and first == second
    )


def check_assigned_settings(call: LearnCall) -> str | None:
    """A setting was assigned after SB3 had copied it, and the copy is unchanged."""
    for name, (old_value, old_copy) in call.record.assigned_settings.items():
        value = call.attributes.get(name)
        if _is_same(value, old_value) or (path_and_copy := _find_copy(call.attributes, name)) is None:
            continue
        path, copy = path_and_copy
        if not _is_same(copy, old_copy) or _is_in_effect(call, name, value, copy):
            continue
        remedy = f"pass it to load: model = type(model).load(path, env, {name}=...)"
        if name == "learning_rate":
            remedy = "assign model.lr_schedule = stable_baselines3.common.utils.FloatSchedule(model.learning_rate) too"
        elif name in ("gamma", "gae_lambda"):
            remedy = f"assign model.{path} too"
        elif path == "ent_coef_tensor":
            remedy = "assign model.ent_coef_tensor = torch.tensor(model.ent_coef, device=model.device) too"
        return (
            f"Assigning model.{name} = {value!r} has no effect on training: SB3 reads model.{path}, which was set when "
            f"the model was built. To change {name}, {remedy}."
        )
    return None


def _is_in_effect(call: LearnCall, name: str, value: object, copy: object) -> bool:
    """Return whether training uses ``value`` after all, because the user's code applies it."""
    if not isinstance(value, (int, float)):
        return False
    if name == "learning_rate":
        optimizers = filter(None, (vars(module).get("optimizer") for module in call.policy.modules()))
        return any(group["lr"] == value for each in optimizers for group in getattr(each, "param_groups", ()))
    # A tensor may have been changed in place.
    return isinstance(copy, Tensor) and not copy.requires_grad and math.isclose(copy.item(), value, rel_tol=1e-6)
