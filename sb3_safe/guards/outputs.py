"""Finds the invalid values in a VecEnv's outputs. ``env_recovery.py`` decides what to do about them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count, repeat
from operator import is_not, methodcaller
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecExtractDictObs, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_safe.compat.library_code import is_sb3_class
from sb3_safe.core.episodes import AUTORESET_KEY
from sb3_safe.core.health import Health
from sb3_safe.core.outliers import EnvCounters, OutlierHistory, find_flagged_rows
from sb3_safe.core.physics import FAULT_REPORT
from sb3_safe.core.trees import iterate_leaves, map_leaves
from sb3_safe.core.types import Info, StateDict
from sb3_safe.core.values import (
    CLAMPED_REWARD,
    OUTLIER_FLOOR,
    OVERFLOW_LIMIT,
    RECURRENCE_COUNT,
    RECURRENCE_WINDOW,
    WARMUP_STEP_COUNT,
    InvalidValue,
    compute_magnitude,
    describe_invalid_value,
    find_first_index,
    find_invalid,
)
from sb3_safe.core.wrappers import get_vec_layers
from sb3_safe.guards.outliers import NEGLIGIBLE_MAGNITUDE, OutlierDetector


@dataclass
class StepErrors:
    """The validation errors in one env's part of a step.

    :ivar reward: A reward that cannot be trained on
    :ivar clamped_reward: An infinite or overflowing reward on a terminating step, which has been clamped
    :ivar reward_outlier: A reward that is trained on, but must stay out of running statistics
    :ivar observation: The env's row of the batch. After an ending, that is the first observation of a new episode.
    """

    reward: InvalidValue | None = None
    clamped_reward: InvalidValue | None = None
    reward_outlier: InvalidValue | None = None
    observation: InvalidValue | None = None


def create_checkers(env: VecEnv, health: Health, detects_outliers: bool) -> list[OutputChecker]:
    """Return a checker for each layer of a VecEnv at which a fault can enter, innermost first.

    These are the innermost VecEnv, and the last user-defined wrapper beneath each ``VecNormalize`` and the model.

    :param env: The outermost layer
    :param health: The model's fault records and settings
    :param detects_outliers: Whether to look for finite outliers too
    """
    layers = get_vec_layers(env)
    return [
        OutputChecker(layer, layers[depth + 1 :], health, detects_outliers)
        for depth, layer in enumerate(layers)
        if depth == 0 or not (is_sb3_class(type(layer)) or _may_be_clipped(layers[depth + 1 :]))
    ]


def _may_be_clipped(wrappers: list[VecEnv]) -> bool:
    """Return whether a value passes a user-defined wrapper before it enters any statistics."""
    first = next((each for each in wrappers if isinstance(each, VecNormalize) or not is_sb3_class(type(each))), None)
    return first is not None and not isinstance(first, VecNormalize)


class OutputChecker:
    """Checks the outputs of one layer of a VecEnv.

    :param venv: The layer
    :param wrappers: The layers above it, innermost first
    :param health: The model's fault records and settings
    :param detects_outliers: Whether to look for finite outliers too
    :ivar normalizer: The first ``VecNormalize`` above the layer
    :ivar reward: Tracks the scale of the rewards
    """

    def __init__(self, venv: VecEnv, wrappers: list[VecEnv], health: Health, detects_outliers: bool) -> None:
        self.venv, self._health = venv, health
        self.counters = EnvCounters()
        self.normalizer = next((each for each in wrappers if isinstance(each, VecNormalize)), None)
        # A wrapper above may still clip an infinite or large value.
        self._rejects_only_nan = _may_be_clipped(wrappers)
        self._detects_outliers = detects_outliers and not self._rejects_only_nan
        # The other keys never reach the model.
        extracts_key = wrappers and isinstance(wrappers[0], VecExtractDictObs)
        prefix = f'observation["{wrappers[0].key}"]' if extracts_key else "observation"  # type: ignore[attr-defined]
        leaves = [leaf for leaf in iterate_leaves(venv.observation_space, "observation") if leaf[0].startswith(prefix)]
        self._integer_labels = {label for label, space in leaves if np.dtype(space.dtype).kind != "f"}
        history = OutlierHistory(self.counters)
        self._observations = {label: OutlierDetector(space, history) for label, space in leaves}
        self.reward = OutlierDetector(spaces.Space(()), OutlierHistory(self.counters))

    def has_custom_format(self, step: Sequence[object]) -> bool:
        """Return whether a step is in a format, such as tensors, that a wrapper above will convert.

        :param step: What the layer's ``step_wait`` returned
        """
        return self._rejects_only_nan and not (
            len(step) == 4 and isinstance(step[1], np.ndarray) and isinstance(step[3], (list, tuple))
        )

    def check_step(self, step: VecEnvStepReturn, ended: list[int], info_keys: set[str]) -> dict[int, StepErrors]:
        """Return an entry for each env whose step may need repair. Terminal rewards are clamped in place.

        :param step: The layer's outputs
        :param ended: The envs that are done
        :param info_keys: The union of the keys of the step's infos
        """
        observations, rewards, dones, infos = step
        errors = defaultdict[int, StepErrors](StepErrors)
        self._check_rewards(rewards, ended, infos, errors)
        for index in ended:
            self.counters.episode_counts[index] += AUTORESET_KEY not in infos[index]
        for index, error in self.check_observations(observations).items():
            errors[index].observation = error
        unchecked_indices = [index for index in ended if not self._is_ordinary_ending(infos[index])]
        if FAULT_REPORT in info_keys:
            unchecked_indices += _find_infos_with(FAULT_REPORT, infos)
        if "episode" in info_keys:
            unchecked_indices += [index for index in _find_infos_with("episode", infos) if not dones[index]]
        return {index: errors[index] for index in (*errors, *unchecked_indices)}

    def _is_ordinary_ending(self, info: Info) -> bool:
        observation, episode = info.get("terminal_observation"), info.get("episode")
        if type(observation) is not np.ndarray or not compute_magnitude(observation) < NEGLIGIBLE_MAGNITUDE:
            return False
        return AUTORESET_KEY not in info and not has_invalid_return(episode)

    def _check_rewards(
        self, rewards: np.ndarray, ended: list[int], infos: list[Info], errors: defaultdict[int, StepErrors]
    ) -> None:
        batch = rewards.ravel()
        if (magnitude := compute_magnitude(batch)) < NEGLIGIBLE_MAGNITUDE:
            self.reward.scale = max(self.reward.scale, magnitude)
            return
        if "reward" in self._health.ignored:
            self._record_ignored_value("reward", batch)
            return
        is_invalid, has_clamped = self._find_invalid_elements(batch), False
        for index in np.flatnonzero(is_invalid).tolist():
            error = describe_invalid_value("reward", "reward", batch[index], ())
            is_terminal = index in ended and not infos[index].get("TimeLimit.truncated")
            if is_terminal and not np.isnan(batch[index]):
                # Dropping the step would erase a penalty.
                rewards[index] = batch[index] = math.copysign(CLAMPED_REWARD, batch[index])
                errors[index].clamped_reward, is_invalid[index], has_clamped = error, False, True
            else:
                errors[index].reward = error
        if self._detects_outliers:
            is_outlier = self._find_rare_outliers("reward", self.reward, batch, is_invalid, 0, has_clamped)
            for index in np.flatnonzero(is_outlier).tolist():
                errors[index].reward_outlier = describe_invalid_value("reward", "reward", batch[index], ())

    def check_observations(self, observations: VecEnvObs, first_index: int = 0) -> dict[int, InvalidValue]:
        """Return a validation error for each env whose observation is invalid or a rare outlier.

        :param observations: One row per env
        :param first_index: The env of the first row
        """
        errors: dict[int, InvalidValue] = {}
        for label, batch in iterate_leaves(observations, "observation"):
            if label in self._observations and (isinstance(batch, np.ndarray) or not self._rejects_only_nan):
                errors = self._check_observation_leaf(label, np.asarray(batch), first_index) | errors
        return errors

    def _check_observation_leaf(self, label: str, batch: np.ndarray, first_index: int) -> dict[int, InvalidValue]:
        if (magnitude := compute_magnitude(batch)) < NEGLIGIBLE_MAGNITUDE:
            return {}
        if "observation" in self._health.ignored:
            self._record_ignored_value("observation", batch, label)
            return {}
        detector = self._observations[label]
        # A wrapper may return a terminal observation of another shape than that of its space.
        detects_outliers = self._detects_outliers and batch.shape[1:] == detector.shape
        if magnitude < OUTLIER_FLOOR:
            if detects_outliers:
                detector.accept_rows(batch)
            return {}
        is_invalid = self._find_invalid_elements(batch)
        if detects_outliers:
            is_invalid |= self._find_rare_outliers(label, detector, batch, find_flagged_rows(is_invalid), first_index)
        return {
            first_index + row: describe_invalid_value(
                "observation", label, batch[row], find_first_index(is_invalid[row])
            )
            for row in np.flatnonzero(find_flagged_rows(is_invalid)).tolist()
        }

    def _find_invalid_elements(self, batch: np.ndarray) -> np.ndarray:
        magnitudes = np.abs(batch, dtype=np.float64)
        return np.asarray(np.isnan(magnitudes) if self._rejects_only_nan else ~(magnitudes < OVERFLOW_LIMIT))

    def _find_rare_outliers(
        self,
        label: str,
        detector: OutlierDetector,
        batch: np.ndarray,
        is_invalid_row: np.ndarray,
        first_index: int,
        skips_warmup: bool = False,
    ) -> np.ndarray:
        """Mark the outliers in the valid rows, unless they recur. All other valid rows become part of the scale."""
        is_outlier = detector.find_outliers(batch)
        is_outlier[is_invalid_row] = False
        is_warmup = self.counters.step_count <= WARMUP_STEP_COUNT and not skips_warmup
        rows = np.flatnonzero(find_flagged_rows(is_outlier)).tolist()
        if is_warmup or "spike" in self._health.ignored:
            is_outlier[:] = False
        elif rows and detector.history.record_outliers([first_index + row for row in rows]):
            kind = "reward" if detector is self.reward else "observation"
            example = describe_invalid_value(kind, label, batch[rows[0]], find_first_index(is_outlier[rows[0]]))
            self._health.warn_once(
                f"{kind} scale",
                f"{example.label} {example.state} again: {RECURRENCE_COUNT} such values within {RECURRENCE_WINDOW} "
                "episodes are assumed to be the env's real scale, and are treated as ordinary data from now on. "
                "Scale them down in the env, or use VecNormalize.",
            )
            is_outlier[:] = False
        detector.accept_rows(batch[~(is_invalid_row | find_flagged_rows(is_outlier))])
        return is_outlier

    def _record_ignored_value(self, kind: str, batch: np.ndarray, label: str = "reward") -> None:
        if self._health.ignored_value is None and find_invalid(kind, batch):
            self._health.ignored_value = next(filter(None, (find_invalid(kind, row, label) for row in batch)))

    def check_single_observation(self, observation: object, index: int) -> InvalidValue | None:
        """Check one env's observation, as it was before the VecEnv cast it to the dtype of the space.

        :param observation: The observation, without a batch axis
        :param index: The env
        """
        batch = map_leaves(lambda leaf: np.asarray(leaf)[None], observation)
        return self.check_observations(batch, index).get(index) or self.check_before_cast(observation)

    def check_before_cast(self, observation: object) -> InvalidValue | None:
        """Check the parts of one env's observation that are about to be cast to integers.

        :param observation: The observation, without a batch axis
        """
        if "observation" in self._health.ignored or not self._integer_labels:
            return None
        leaves = (leaf for leaf in iterate_leaves(observation, "observation") if leaf[0] in self._integer_labels)
        return next(filter(None, (find_invalid("observation", leaf, label) for label, leaf in leaves)), None)

    def get_reported_error(self, info: Info) -> InvalidValue | None:
        """Return the fault that an env or its worker has reported, unless its kind is ignored.

        :param info: Holds the report under ``FAULT_REPORT``, as an ``InvalidValue`` or as ``(kind, state)``
        """
        if (report := info.get(FAULT_REPORT)) is None:
            return None
        error = report if isinstance(report, InvalidValue) else InvalidValue(report[0], report[0], report[1])
        is_ignored = error.kind in self._health.ignored or (error.spike and "spike" in self._health.ignored)
        return None if is_ignored else error

    def _get_detectors(self) -> dict[str, OutlierDetector]:
        return {"reward": self.reward, **self._observations}

    def state_dict(self) -> StateDict:
        """Return the counters and the scale of each array, as built-in types and arrays."""
        return {
            "steps": self.counters.step_count,
            "episodes": dict(self.counters.episode_counts),
            "quantities": {label: detector.state_dict() for label, detector in self._get_detectors().items()},
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the counters and the scales.

        :param state: A result of :meth:`state_dict`
        """
        self.counters.step_count, self.counters.episode_counts = state["steps"], Counter(state["episodes"])
        for label, detector in self._get_detectors().items():
            if label in state["quantities"]:
                detector.load_state_dict(state["quantities"][label])


def _find_infos_with(key: str, infos: list[Info]) -> list[int]:
    """Return the indices of the infos whose value for ``key`` is not None. The loop runs in C."""
    return list(compress(count(), map(is_not, map(methodcaller("get", key), infos), repeat(None))))


def has_invalid_return(episode: object) -> bool:
    """Return whether a ``Monitor`` has summed an invalid reward, which a wrapper above it may have clipped since.

    :param episode: ``info["episode"]``, or None
    """
    if not isinstance(episode, dict):
        return False
    value = episode.get("r", 0.0)
    return not abs(value) < OVERFLOW_LIMIT if type(value) is float else find_invalid("reward", value) is not None


def find_empty_masks(masks: Any, space: spaces.Space[object]) -> list[int]:
    """Return the rows of a batch of action masks that allow no action at all.

    A fully masked sub-action is legitimate, as long as another sub-action has a choice.

    :param masks: One mask, or one per env
    :param space: The action space
    """
    size = spaces.flatdim(space) * (2 if isinstance(space, spaces.MultiBinary) else 1)
    has_legal_action = (np.abs(np.asarray(masks, np.float32).reshape(-1, size)) > 0).any(axis=1)
    return [] if has_legal_action.all() else np.flatnonzero(~has_legal_action).tolist()


EMPTY_MASK = InvalidValue("action mask", "action mask", "allows nothing")
