"""Describes a model, its envs and its callbacks, so that a call of ``learn`` can be compared with a checkpoint."""

from __future__ import annotations

import dataclasses
import enum
import gc
import inspect
import math
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces, wrappers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import (
    BaseCallback,
    ConvertCallback,
    EveryNTimesteps,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnv,
    VecMonitor,
    VecVideoRecorder,
)

from sb3_safe.checkpoint.resume.checksums import (
    MAX_DEPTH,
    SCALAR_TYPES,
    UNKNOWN,
    ValueDescriber,
    get_data_types,
    get_digest,
)
from sb3_safe.compat.library_code import get_sb3_parent, is_sb3_class
from sb3_safe.core.env_calls import call_in_envs
from sb3_safe.core.trees import iterate_leaves
from sb3_safe.core.values import iterate_running_statistics
from sb3_safe.core.wrappers import Layer, iterate_layers

# Maps names to values that JSON can store.
Description = dict[str, Any]
Optimizers = Mapping[str, th.optim.Optimizer]

# Maps each schedule's attribute to the name of its setting.
SCHEDULES = {"lr_schedule": "learning_rate", "clip_range": "clip_range", "clip_range_vf": "clip_range_vf"}
_SCHEDULE_SAMPLE_POINTS = (1.0, 0.99, 0.9, 0.75, 0.6, 0.5, 0.4, 0.25, 0.1, 0.01)
# The only arguments that are assumed not to affect training.
_IGNORED_NAMES = {"render_mode", "verbose", "device", "tensorboard_log", "log_dir", "num_threads"}
# A callback's arguments with these suffixes locate its output, which may differ in each attempt.
_PATH_SUFFIXES = ("path", "dir", "directory", "folder", "file", "filename")
_MODEL_NON_SETTINGS = {"env", "policy", "seed", "distributed", "stats_window_size"}
_OPTIMIZER_NON_SETTINGS = {"params", "param_names", "lr", "initial_lr", "foreach", "fused", "capturable"}
# The wrapper stack and the spaces are described separately, and the seed stands for the random generator.
_ENV_STRUCTURE = {"env", "venv", "observation_space", "action_space", "spec", "np_random", "np_random_seed"}
_ENV_STRUCTURE |= {"metadata", "cached_spec", "saved_kwargs", "ezpickle_args", "ezpickle_kwargs"}
_PASSIVE_LAYERS = (
    *(Monitor, VecMonitor, VecVideoRecorder, VecCheckNan, DummyVecEnv, SubprocVecEnv),
    *(wrappers.RecordVideo, wrappers.RecordEpisodeStatistics, wrappers.HumanRendering, wrappers.RenderCollection),
    *(wrappers.PassiveEnvChecker, wrappers.OrderEnforcing, gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv),
)
_GOAL_CALLBACKS = (StopTrainingOnMaxEpisodes, StopTrainingOnNoModelImprovement, StopTrainingOnRewardThreshold)
_LIBRARIES = ("gymnasium", "ale_py", "stable_baselines3", "sb3_contrib", "sb3_safe")


def get_weights_checksum(model: BaseAlgorithm) -> str:
    """Return a checksum of the policy's parameters."""
    return get_digest([zlib.crc32(_convert_to_float64(each).data) for each in model.policy.parameters()])


def get_weights_projection(model: BaseAlgorithm) -> list[float]:
    """Return the parameters' norm and three fixed projections, which can be compared with a tolerance.

    The same seed gives initial weights that differ by rounding on another processor.
    """
    weights = np.concatenate([_convert_to_float64(each) for each in model.policy.parameters()])
    generator = np.random.RandomState(0)
    return [float(np.linalg.norm(weights)), *(float(weights @ generator.uniform(-1, 1, len(weights))) for _ in "xyz")]


def _convert_to_float64(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy().ravel()


def describe_architecture(model: BaseAlgorithm, optimizers: Optimizers) -> Description:
    """Describe what must be equal for a checkpoint to fit the model, and the model's seed."""
    shapes = [(name, tuple(tensor.shape)) for name, tensor in model.policy.state_dict().items()]
    parameter_count = sum(parameter.numel() for parameter in model.policy.parameters())
    layer_types = [type(layer).__name__ for layer in _get_leaf_modules(model)]
    layer_counts = ", ".join(f"{count} {name}" for name, count in Counter(layer_types).items())
    normalizer, buffer = model.get_vec_normalize_env(), getattr(model, "replay_buffer", None)
    if buffer is not None:
        buffer = f"{type(buffer).__name__} of {buffer.buffer_size:,} rows for {buffer.n_envs} envs"
    return {
        "algorithm": get_sb3_parent(type(model)).__name__,
        "observation space": _describe_space(model.observation_space),
        "action space": _describe_space(model.action_space),
        "network": f"{parameter_count:,} weights in layout {get_digest(shapes)}",
        "layers": f"{layer_counts} in order {get_digest(layer_types)}",
        "optimizers": [type(optimizer).__name__ for optimizer in optimizers.values()],
        "VecNormalize": normalizer and f"norm_obs={normalizer.norm_obs}",
        "replay buffer": buffer,
        "optimize_memory_usage": bool(getattr(model, "optimize_memory_usage", False)),
        "seed": None if model.seed is None else int(model.seed),
    }


def describe_hyperparameters(model: BaseAlgorithm, optimizers: Optimizers) -> Description:
    """Describe the model's arguments, schedules and optimizer settings."""
    describer, arguments = ValueDescriber(), _get_arguments(model)
    if "action_noise" in arguments:
        arguments["action_noise"] = describe_action_noise(model)
    for attribute, name in SCHEDULES.items():
        if callable(schedule := getattr(model, attribute, None)):
            arguments[name] = _sample_schedule(schedule, model._current_progress_remaining)
    entries = [(name, value) for name, value in arguments.items() if name not in _MODEL_NON_SETTINGS]
    for name, optimizer in optimizers.items():
        for group in optimizer.param_groups:
            entries += [(f"{name}'s {key}", group[key]) for key in group if key not in _OPTIMIZER_NON_SETTINGS]
    for layer in _get_leaf_modules(model):
        # The arguments of a layer with parameters show in their shapes.
        if not list(layer.parameters()):
            entries += [(f"{type(layer).__name__}'s {name}", value) for name, value in _get_arguments(layer).items()]
    return _merge_entries((name, describer.describe(value)) for name, value in entries) | {
        "model class": type(model).__name__,
        "modules": sorted({type(module).__name__ for module in model.policy.modules()}),
        "frozen weights": sum(each.numel() for each in model.policy.parameters() if not each.requires_grad),
    }


def describe_action_noise(model: BaseAlgorithm) -> object:
    """Describe the arguments of the model's action noise, without its state."""
    noise: Any = getattr(model.action_noise, "base_noise", model.action_noise)
    if isinstance(noise, ActionNoise):
        noise = {"type": type(noise), "mean": getattr(noise, "_mu", None), **_get_arguments(noise)}
    return ValueDescriber().describe(noise)


def is_goal_callback(callback: BaseCallback) -> bool:
    """Return whether a stop by this callback finishes the run. Any other callback may stop it for a time limit."""
    return any(type(callback)._on_step is cls._on_step for cls in _GOAL_CALLBACKS)


def describe_callbacks(model: BaseAlgorithm, callbacks: Mapping[str, BaseCallback]) -> tuple[Description, list[str]]:
    """Describe the arguments of the callbacks that can affect training, and list those callbacks' names."""
    describer = ValueDescriber([model, *model.policy.modules()])
    names = [name for name, each in callbacks.items() if _can_affect_training(each)]
    arguments = {
        f"{callback_name}'s {name}": _describe_callback_argument(value, describer)
        for callback_name in names
        for name, value in _get_arguments(callbacks[callback_name]).items()
        if not name.endswith(_PATH_SUFFIXES)
    }
    return arguments, sorted(names)


def _describe_callback_argument(value: object, describer: ValueDescriber) -> object:
    """Describe plain data by value. An env or a writer differs in each attempt, so only its type is described."""
    if _is_plain_data(value) and UNKNOWN not in str(description := describer.describe(value)):
        return description
    return type(value).__name__


def _can_affect_training(callback: BaseCallback) -> bool:
    """Return whether a callback is a goal, or runs code that is not SB3's, directly or at an interval."""
    code: object = callback
    while type(code) in (ConvertCallback, EveryNTimesteps):
        code = vars(code)["callback"]
    # SB3's LogEveryNTimesteps passes a method of its own to ConvertCallback.
    return is_goal_callback(callback) or not is_sb3_class(type(getattr(code, "__self__", code)))


def _is_plain_data(value: Any, depth: int = 0) -> bool:
    """Return whether a value is a scalar, an array, a table, a class or a network, or refers only to such values."""
    if isinstance(value, (*SCALAR_TYPES, enum.Enum, type, th.nn.Module, BaseAlgorithm, *get_data_types())):
        return True
    if isinstance(value, (Mapping, list, tuple, set, frozenset)):
        items = value.values() if isinstance(value, Mapping) else value
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif inspect.isfunction(value):
        # A closure's cell may be empty, and then has no referent.
        items = [value.__defaults__, value.__kwdefaults__, *gc.get_referents(*value.__closure__ or ())]
    elif inspect.ismethod(value):
        items = [value.__self__]
    elif isinstance(value, partial):
        items = [value.func, value.args, value.keywords]
    elif hasattr(value, "__dict__"):
        items = vars(value).values()
    else:
        return inspect.isroutine(value) or isinstance(value, (np.ufunc, os.PathLike))
    return depth < MAX_DEPTH and all(_is_plain_data(item, depth + 1) for item in items)


def describe_initial_state(model: BaseAlgorithm) -> Description:
    """Describe what a script can set between the constructor and its first ``learn``, apart from the weights."""
    values: dict[str, object] = {"torch's seed": th.initial_seed()}
    buffer, normalizer = getattr(model, "replay_buffer", None), model.get_vec_normalize_env()
    arrays: list[Any] = [getattr(buffer, name, None) for name in ("actions", "rewards")]
    if buffer is not None and all(isinstance(array, np.ndarray) for array in arrays) and buffer.size():
        values["the replay buffer's data"] = [array[: buffer.size()] for array in arrays]
    if normalizer is not None and not normalizer.training:
        values |= {label: vars(moments) for label, moments in iterate_running_statistics(normalizer)}
    return {name: ValueDescriber().describe(value) for name, value in values.items()}


def describe_envs(venv: VecEnv, include_seeds: bool) -> tuple[Description, Description]:
    """Describe the arguments of the envs and their wrappers, and then the attributes and files that depend on them.

    :param include_seeds: Whether the envs' seeds are among the attributes
    """
    results = call_in_envs(venv, partial(_describe_env, cache={}, include_seed=include_seeds))
    outer_arguments, *env_arguments = (arguments for arguments, _ in results)
    if env_arguments:
        outer_arguments.pop("env")
    outer_arguments["VecEnv wrappers"] = outer_arguments.pop("env wrappers")
    arguments = outer_arguments | _merge_entries(entry for each in env_arguments for entry in each.items())
    attributes = _merge_entries(entry for _, each in results for entry in each.items())
    return {"n_envs": venv.num_envs} | arguments, attributes


def _describe_env(env: Layer, cache: dict[object, Any], include_seed: bool) -> tuple[Description, Description]:
    layers: list[Any] = list(iterate_layers(env))
    # A GymnasiumVecEnv stands for the layers of its vector env.
    layers[-1:] = vars(layers[-1]).get("vector_layers", layers[-1:])
    base, describer = layers[-1], ValueDescriber(layers, cache)
    arguments, attributes = [], []
    for layer in layers:
        if not isinstance(layer, _PASSIVE_LAYERS):
            prefix = type(layer).__name__
            layer_arguments, layer_attributes = _get_env_values(layer, layer is base)
            arguments += [(f"{prefix}'s {name}", value) for name, value in layer_arguments.items()]
            attributes += [(f"{prefix}'s {name}", value) for name, value in layer_attributes.items()]
    spec = getattr(base, "spec", None)
    arguments.append(("env", str(getattr(spec, "id", type(base).__name__))))
    arguments.append(("env wrappers", [type(each) for each in layers[:-1] if not isinstance(each, _PASSIVE_LAYERS)]))
    if include_seed and (seed := getattr(base, "_np_random_seed", None)) is not None:
        # Gymnasium draws 128 random bits for an env without a seed.
        attributes.append(("the env's seed", seed if seed < 2**64 else None))
    described_arguments = _merge_entries((name, describer.describe(value)) for name, value in arguments)
    if isinstance(getattr(spec, "kwargs", None), dict) and not isinstance(base, _PASSIVE_LAYERS):
        defaults = {name: describer.describe(each.default) for name, each in _get_parameters(type(base)).items()}
        given = {name: describer.describe(each) for name, each in spec.kwargs.items() if name not in _IGNORED_NAMES}  # type: ignore[union-attr]
        described_arguments["env arguments"] = {
            name: each for name, each in given.items() if each != defaults.get(name)
        }
    described_attributes = _merge_entries((name, describer.describe(value)) for name, value in attributes)
    return described_arguments, described_attributes | describer.files


def _get_env_values(layer: Any, is_base: bool) -> tuple[dict[str, object], dict[str, object]]:
    """Return the constructor arguments of an env or a wrapper, and the other attributes that have to be compared."""
    parameters = _get_parameters(type(layer))
    # Gymnasium's RecordConstructorArgs and EzPickle keep the arguments.
    recorded = dict(zip(parameters, vars(layer).get("_ezpickle_args", ()), strict=False))
    recorded |= vars(layer).get("_ezpickle_kwargs", {}) | vars(layer).get("_saved_kwargs", {})
    arguments = {name: value for name, value in recorded.items() if name in parameters} | _get_arguments(layer)
    skipped_names = _IGNORED_NAMES | _ENV_STRUCTURE
    has_spec = is_base and getattr(layer, "spec", None) is not None
    has_hidden_arguments = not has_spec and bool(parameters.keys() - arguments.keys() - skipped_names)
    if type(layer).__module__.partition(".")[0] in _LIBRARIES:
        compared_types: tuple[type, ...] = (object,) if is_base and has_hidden_arguments else ()
    else:
        # An argument may be stored under another name or in another form, and data may come from a global variable.
        compared_types = (object,) if has_hidden_arguments else get_data_types()
    attributes = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, compared_types)
        and name.lstrip("_") not in skipped_names | arguments.keys()
        and not name.startswith("_sb3_safe")
        and not inspect.isfunction(getattr(type(layer), name, None))
    }
    return {name: value for name, value in arguments.items() if name not in skipped_names}, attributes


def _get_leaf_modules(model: BaseAlgorithm) -> list[th.nn.Module]:
    return [module for module in model.policy.modules() if not list(module.children())]


def _get_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Return the constructor parameters of a class and its bases, starting with those of the class."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        with suppress(KeyError, TypeError, ValueError):
            _, *own_parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            for parameter in own_parameters:
                # A variadic parameter of a base is usually passed on, but that of the class may be consumed.
                if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or base is cls:
                    parameters.setdefault(parameter.name, parameter)
    return parameters


def _get_arguments(owner: object) -> dict[str, Any]:
    """Return the constructor arguments that an object stores under their own names, or with a leading underscore."""
    attributes = {name.lstrip("_"): value for name, value in sorted(vars(owner).items(), key=lambda item: item[0])}
    names = [name for name in _get_parameters(type(owner)) if name in attributes and name not in _IGNORED_NAMES]
    return {name: attributes[name] for name in names}


def _merge_entries(entries: Iterable[tuple[str, object]]) -> Description:
    """Map each name to its value, or to the list of its distinct values."""
    values: defaultdict[str, dict[str, object]] = defaultdict(dict)
    for name, value in entries:
        values[name][repr(value)] = value
    return {name: next(iter(each.values())) if len(each) == 1 else [*each.values()] for name, each in values.items()}


def _sample_schedule(schedule: Callable[[float], float], current_progress: float) -> object:
    values: list[float] = []
    # The current progress comes last, for a schedule that has side effects.
    for progress in (*_SCHEDULE_SAMPLE_POINTS, current_progress):
        try:
            values.append(float(schedule(progress)))
        except Exception:
            values.append(math.nan)
    is_constant = len(set(values[:-1])) == 1
    return values[0] if is_constant else f"a schedule ({', '.join(f'{each:.6g}' for each in values[:-1])})"


def _describe_space(space: spaces.Space[object]) -> str:
    def describe_leaf(leaf: spaces.Space[object]) -> str:
        if isinstance(leaf, spaces.Box):
            return f"Box({leaf.low.min():g}, {leaf.high.max():g}, {leaf.shape}, {leaf.dtype})"
        return f"{type(leaf).__name__}({getattr(leaf, 'nvec', getattr(leaf, 'n', ''))})"

    return ", ".join(f"{label}{describe_leaf(leaf)}" for label, leaf in iterate_leaves(space, ""))
