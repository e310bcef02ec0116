"""The steps between a raw observation and the policy's input, derived from the wrappers of the training env."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.export.clip_tracing import find_clip_limit
from sb3_safe.normalization.record import TRANSPARENT_VEC_WRAPPERS, Normalization

_INCLUDED_VEC_WRAPPERS = TRANSPARENT_VEC_WRAPPERS | {"VecNormalize", "VecTransposeImage", "VecFrameStack"}
_FRAME_STACKS = ("VecFrameStack", "FrameStackObservation")


class Standardization(NamedTuple):
    """``clip((observation - mean) / std, -clip, clip)``, with ``mean`` and ``std`` in the observation's shape."""

    mean: np.ndarray
    std: np.ndarray
    clip: float


class Transposition:
    """Moves an image's channels from the last axis to the first."""


@dataclass
class ObservationInput:
    """One input of the exported graph: the observation, or one key of a Dict.

    :ivar policy_space: The space in which the policy receives it
    :ivar shape: The shape of one raw observation
    :ivar dtype: The dtype of the raw observation
    :ivar steps: The steps that the graph applies, in order
    :ivar frame_padding: If frames were stacked after normalization, the raw frame that was normalized to zeros
    """

    policy_space: spaces.Space[Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    steps: list[Standardization | Transposition] = field(default_factory=list)
    frame_padding: np.ndarray | None = None

    def prepend_standardization(self, mean: Any, var: Any, epsilon: float, clip: float, raw_dtype: str | None) -> None:
        """Add a normalizer beneath the steps so far. Its statistics are repeated for each stacked frame."""
        frame_shape = np.shape(mean)
        stacked_shape = self.shape[len(self.shape) - len(frame_shape) :]
        if len(stacked_shape) != len(frame_shape) or np.any(np.remainder(stacked_shape, frame_shape)):
            raise ValueError(f"Statistics of shape {frame_shape} do not fit observations of shape {self.shape}.")
        repeats = [size // frame_size for size, frame_size in zip(stacked_shape, frame_shape, strict=True)]
        stacked_mean, stacked_var = (
            np.broadcast_to(np.tile(np.asarray(values, np.float64), repeats), self.shape) for values in (mean, var)
        )
        self.steps.insert(0, Standardization(stacked_mean, np.sqrt(stacked_var + epsilon), float(clip)))
        self.dtype = np.dtype(raw_dtype or self.dtype)
        self.frame_padding = np.asarray(mean) if frame_shape != self.shape else None

    def prepend_transposition(self) -> None:
        """Add ``VecTransposeImage`` beneath the steps so far, if this input is an image."""
        # A normalized image has a float32 space.
        if is_image_space(self.policy_space) or (self.steps and len(self.shape) == 3 and self.dtype == np.uint8):
            self.steps.insert(0, Transposition())
            self.shape = (*self.shape[1:], self.shape[0])


class Preprocessing(NamedTuple):
    """What the graph does to observations, and what it leaves to its caller.

    :ivar inputs: By Dict key, or under None for any other observation space
    :ivar notes: One message for each thing that the caller must still apply or verify
    """

    inputs: dict[str | None, ObservationInput]
    notes: list[str]


def plan_export(model: BaseAlgorithm, normalization: Normalization | None, inferred: str | None) -> Preprocessing:
    """Return the preprocessing that the export of a model includes.

    :param model: The model
    :param normalization: The record of its training env, or None if its zip had none
    :param inferred: The result of ``infer_vec_normalize`` for such a zip
    :raises ValueError: If the normalization of observations is unknown, or cannot be included
    """
    remedy = (
        "Load the model with env=VecNormalize.load(path, env), or pass that path to the command with --vec-normalize."
    )
    if normalization is None and inferred == "observation":
        raise ValueError(f"This model was trained under VecNormalize, whose statistics its zip does not hold. {remedy}")
    record = normalization or Normalization()
    if record.vec_wrappers is None and not record.wrappers and model.env is not None:
        record = replace(record, vec_wrappers=Normalization.from_env(model.env).vec_wrappers)
    inputs, notes = _plan_steps(model.observation_space, record, model.env)
    parts = (each.policy_space for each in inputs.values())
    may_be_normalized = any(isinstance(space, spaces.Box) and not is_image_space(space) for space in parts)
    # An on-policy model's zip always shows whether it had a VecNormalize.
    if normalization is None and may_be_normalized and isinstance(model, OffPolicyAlgorithm):
        notes.append(
            "The model's zip does not record its normalization, and the exported policy has none. That is wrong if it "
            f"was trained under VecNormalize. {remedy}"
        )
    return Preprocessing(inputs, notes)


def _plan_steps(
    observation_space: spaces.Space[Any], normalization: Normalization, env: VecEnv | None
) -> Preprocessing:
    """Follow the wrappers from the policy inwards, up to the first one that cannot be included."""
    if not normalization.plain:
        raise ValueError(
            "The model was trained under a subclass of VecNormalize, or under several, which cannot be exported. If "
            "one plain VecNormalize is equivalent, load the model with that around its env, and export it."
        )
    is_dict = isinstance(observation_space, spaces.Dict)
    parts: dict[str | None, Any] = dict(observation_space.items()) if is_dict else {None: observation_space}  # type: ignore[attr-defined]
    inputs = {key: ObservationInput(space, space.shape, np.dtype(space.dtype)) for key, space in parts.items()}
    names = normalization.wrappers if normalization.vec_wrappers is None else normalization.vec_wrappers
    # The graph's input is the output of names[:excluded_count].
    excluded_count = max(
        (index + 1 for index, name in enumerate(names) if name not in _INCLUDED_VEC_WRAPPERS), default=0
    )
    excluded, included = names[:excluded_count], names[excluded_count:]
    if "VecNormalize" in excluded and normalization.obs_rms:
        raise _create_wrapper_error(excluded[-1], "VecNormalize")
    for name in reversed(included):
        if name == "VecTransposeImage":
            for observation_input in inputs.values():
                observation_input.prepend_transposition()
        elif name == "VecNormalize":
            _prepend_vec_normalize(inputs, normalization)
    stack_names = [name for name in included if name in _FRAME_STACKS]
    states = normalization.gymnasium_observation_states
    for state in reversed(states):
        outer_names, clip = [name for name in state["outer_wrappers"] if name != "NormalizeObservation"], np.inf
        if len(states) == 1 and outer_names[:1] == ["TransformObservation"] and (limit := find_clip_limit(env)):
            outer_names, clip = outer_names[1:], limit
        if unknown_names := [name for name in outer_names if name not in _FRAME_STACKS] + excluded[-1:]:
            raise _create_wrapper_error(unknown_names[0], "NormalizeObservation")
        if is_dict:
            raise _create_wrapper_error("A wrapper that builds the Dict", "NormalizeObservation")
        inputs[None].prepend_standardization(state["mean"], state["var"], state["epsilon"], clip, state["dtype"])
        stack_names += outer_names
    return Preprocessing(inputs, _create_notes(inputs, normalization, excluded, stack_names))


def _prepend_vec_normalize(inputs: dict[str | None, ObservationInput], normalization: Normalization) -> None:
    obs_rms, settings = normalization.obs_rms, normalization.settings
    for key, rms in obs_rms.items() if isinstance(obs_rms, dict) else [(None, obs_rms)]:
        label = "observation" if key is None else f'observation["{key}"]'
        if key not in inputs:
            raise ValueError(f"VecNormalize has statistics for {label}, which the policy does not take.")
        raw_dtype = normalization.raw_dtypes.get(label)
        inputs[key].prepend_standardization(rms.mean, rms.var, settings["epsilon"], settings["clip_obs"], raw_dtype)


def _create_wrapper_error(wrapper_name: str, normalizer_name: str) -> ValueError:
    message = (
        f"{wrapper_name} lies between {normalizer_name} and the policy, and cannot be included in the export. To "
        f"export without it, load the model with an env that has {normalizer_name} but not that wrapper."
    )
    if wrapper_name == "TransformObservation":
        message += (
            " One whose function is np.clip(observation, -limit, limit) is included if the model has its training "
            "env: use load(path, env).export(output_path)."
        )
    return ValueError(message)


def _create_notes(
    inputs: dict[str | None, ObservationInput],
    normalization: Normalization,
    excluded: list[str],
    stack_names: list[str],
) -> list[str]:
    notes = []
    if excluded:
        listed = ", ".join(name for name in excluded if name not in TRANSPARENT_VEC_WRAPPERS | {"VecNormalize"})
        notes.append(f"The exported policy does not include {listed}. Apply that to its observations and actions.")
    has_padding = any(each.frame_padding is not None for each in inputs.values())
    if stack_names or has_padding:
        note = (
            f"The exported policy does not include {stack_names[0] if stack_names else 'frame stacking'}. Stack the "
            "raw observations as in training, with the newest frame last."
        )
        if has_padding:
            note += (
                " They were stacked after normalization, so where training had frames of zeros at an episode's start, "
                'use the frame in the file\'s metadata "frame_padding".'
            )
        notes.append(note)
    has_images = any(is_image_space(each.policy_space) and not each.steps for each in inputs.values())
    if has_images and normalization.vec_wrappers is None:
        notes.append(
            "The model's zip does not record the env's image layout or frame stacking, so the exported policy takes "
            "images with their channels first. For the env's own layout, use load(path, env).export(output_path)."
        )
    return notes
