"""Sample inputs for an exported policy, the outputs that ``predict`` gives for them, and the comparison."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.policies import BasePolicy

from sb3_safe.export.graph import STATE_NAMES, get_extra_input_names
from sb3_safe.export.preprocessing import ObservationInput, Standardization, Transposition

_RELATIVE_TOLERANCE = 1e-3
# A Box whose range is wider than this is sampled around 0, like one without bounds.
_MAX_UNIFORM_RANGE = 1e3


def create_sample_inputs(policy: BasePolicy, inputs: Iterable[ObservationInput], batch_size: int) -> list[np.ndarray]:
    """Return a value for each input of the graph. The global random generators are not used."""
    generator = np.random.default_rng(batch_size)
    samples = [_sample_observations(each, batch_size, generator) for each in inputs]
    for name in get_extra_input_names(policy):
        if name in STATE_NAMES:
            layer_count, _, hidden_size = policy.lstm_hidden_state_shape  # type: ignore[misc]
            samples.append(generator.uniform(-1, 1, (layer_count, batch_size, hidden_size)).astype(np.float32))
        elif name == "episode_start":
            samples.append(generator.random(batch_size) < 0.25)
        else:
            samples.append(_sample_action_masks(policy.action_space, batch_size, generator))
    return samples


def predict_outputs(
    predict: Callable[..., Any],
    policy: BasePolicy,
    inputs: dict[str | None, ObservationInput],
    samples: list[np.ndarray],
) -> list[np.ndarray]:
    """Preprocess ``samples`` with NumPy, as the wrappers do, and return the results of ``predict``."""
    parts = {key: _preprocess(each, sample) for (key, each), sample in zip(inputs.items(), samples, strict=False)}
    arguments: dict[str, Any] = dict(zip(get_extra_input_names(policy), samples[len(inputs) :], strict=True))
    if STATE_NAMES[0] in arguments:
        arguments["state"] = tuple(arguments.pop(name) for name in STATE_NAMES)
    actions, states = predict(parts.get(None, parts), deterministic=True, **arguments)
    return [np.asarray(actions), *(states if "state" in arguments else ())]


def find_difference(name: str, expected: np.ndarray, actual: np.ndarray, space: spaces.Space[Any] | None) -> str | None:
    """Describe how one output of ONNX Runtime differs from that of ``predict`` beyond rounding, if it does.

    :param space: The action space, or None for an LSTM state
    """
    if expected.shape != actual.shape:
        return f"{name} has shape {actual.shape}, but predict gives {expected.shape}"
    if space is None or isinstance(space, spaces.Box):
        scale = np.minimum(space.high.astype(np.float64) - space.low, 1) if isinstance(space, spaces.Box) else 1
        differs = ~(np.abs(actual - expected) <= _RELATIVE_TOLERANCE * (np.abs(expected) + scale))
        allowed_count = 0
    else:
        # Rounding can break a tie between two actions either way.
        differs, allowed_count = actual != expected, expected.size // 50
    if np.count_nonzero(differs) <= allowed_count:
        return None
    return (
        f"{np.count_nonzero(differs)} of {differs.size} values of {name} differ, such as {actual[differs][0]:.6g} "
        f"where predict gives {expected[differs][0]:.6g}"
    )


def _sample_observations(each: ObservationInput, batch_size: int, generator: np.random.Generator) -> np.ndarray:
    space, standardizations = each.policy_space, [step for step in each.steps if isinstance(step, Standardization)]
    if standardizations:
        mean, std, _ = standardizations[0]
        deviations = generator.normal(size=(batch_size, *mean.shape))
        # Some rows reach clip_obs.
        deviations[1::8] *= 10
        samples = mean + std * deviations
        if each.dtype.kind in "iu":
            samples = samples.round().clip(np.iinfo(each.dtype).min, np.iinfo(each.dtype).max)
    elif isinstance(space, spaces.Box):
        low, high, size = space.low.astype(np.float64), space.high.astype(np.float64), (batch_size, *space.shape)
        is_bounded = high / 2 - low / 2 <= _MAX_UNIFORM_RANGE / 2
        uniform = generator.uniform(np.where(is_bounded, low, 0), np.where(is_bounded, high, 0), size)
        samples = np.where(is_bounded, uniform, generator.normal(size=size).clip(low, high))
    else:
        batched_space = batch_space(copy.deepcopy(space), batch_size)
        batched_space.seed(batch_size)
        samples = batched_space.sample()
    if each.steps and isinstance(each.steps[0], Transposition):
        samples = samples.transpose(0, 2, 3, 1)
    return np.ascontiguousarray(samples, each.dtype)


def _sample_action_masks(space: spaces.Space[Any], batch_size: int, generator: np.random.Generator) -> np.ndarray:
    if isinstance(space, spaces.MultiDiscrete):
        sizes = space.nvec.ravel().tolist()
    else:
        sizes = [2] * spaces.flatdim(space) if isinstance(space, spaces.MultiBinary) else [spaces.flatdim(space)]
    scores = [generator.random((batch_size, size)) for size in sizes]
    # The highest score allows at least one action.
    return np.concatenate([part >= part.max(axis=1, keepdims=True) / 2 for part in scores], axis=1)


def _preprocess(observation_input: ObservationInput, values: np.ndarray) -> np.ndarray:
    for step in observation_input.steps:
        if isinstance(step, Standardization):
            values = ((values - step.mean) / step.std).clip(-step.clip, step.clip).astype(np.float32)
        else:
            values = values.transpose(0, 3, 1, 2)
    return values
