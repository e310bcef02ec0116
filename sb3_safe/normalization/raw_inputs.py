"""Distinguishing raw observations from normalized ones."""

from __future__ import annotations

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_safe.core.values import compute_magnitude, find_first_index
from sb3_safe.normalization.record import TRANSPARENT_VEC_WRAPPERS, Normalization

Observation = np.ndarray | dict[str, np.ndarray]

# Beneath any other wrapper, the distribution of the policy's inputs is unknown.
_VALUE_PRESERVING_WRAPPERS = TRANSPARENT_VEC_WRAPPERS | {"VecFrameStack", "VecTransposeImage"}
# A margin for noise that the user adds to normalized observations.
_CLIP_MARGIN = 1.2
_SAMPLED_CALL_COUNT = 32
_RAW_RANGE_STDS = 5
_SIGNIFICANCE_LEVEL = 0.01


class RawInputDetector:
    """Applies two tests: a value beyond ``clip_obs``, and first inputs that all lie in the range of raw values.

    :param normalization: The normalization that the policy was trained under
    :ivar wrapper_name: The normalizer whose statistics are used
    """

    def __init__(self, normalization: Normalization) -> None:
        obs_rms: RunningMeanStd | dict[str, RunningMeanStd] = {}
        self.wrapper_name, self._clip_obs = "VecNormalize", normalization.settings["clip_obs"]
        states = normalization.gymnasium_observation_states
        if not states:
            if normalization.plain and _VALUE_PRESERVING_WRAPPERS.issuperset(normalization.wrappers[1:]):
                obs_rms = normalization.obs_rms
        elif len(states) == 1 and not states[0]["outer_wrappers"] and not normalization.obs_rms:
            self.wrapper_name, self._clip_obs = "NormalizeObservation", np.inf
            if _VALUE_PRESERVING_WRAPPERS.issuperset(normalization.vec_wrappers or ()):
                [obs_rms] = normalization.get_statistics(include_rewards=False).values()
        self._statistics: dict[str | None, RunningMeanStd] = (
            dict(obs_rms.items()) if isinstance(obs_rms, dict) else {None: obs_rms}
        )
        self._call_count = 0
        self._ranges: dict[str | None, np.ndarray] = {}

    def find_evidence(self, observation: Observation, training: bool) -> str | None:
        """Record an input that the policy has accepted, and return the evidence that it is raw, if there is any.

        :param observation: The argument of ``predict``
        :param training: Whether the statistics are still changing, so that only the first test is reliable
        """
        is_sampled = self._call_count < _SAMPLED_CALL_COUNT and not training
        limit = _CLIP_MARGIN * self._clip_obs
        for key, value in observation.items() if isinstance(observation, dict) else [(None, observation)]:
            if key not in self._statistics:
                continue
            array = np.asarray(value)
            may_exceed_limit = array.dtype.kind != "f" or compute_magnitude(array) > limit
            if may_exceed_limit and (exceeds_limit := np.abs(array) > limit).any():
                index = find_first_index(exceeds_limit)
                value_text = f"{_format_label(key, index)} is {array[index]:.3g}"
                return f"{value_text}, where the policy saw nothing beyond ±{self._clip_obs:g}"
            if is_sampled:
                self._extend_range(key, array, np.shape(self._statistics[key].mean))
        self._call_count += is_sampled
        return self._test_ranges() if is_sampled and self._call_count == _SAMPLED_CALL_COUNT else None

    def _extend_range(self, key: str | None, array: np.ndarray, shape: tuple[int, ...]) -> None:
        # Of stacked frames, the newest comes last.
        newest = array[..., -shape[-1] :] if shape and array.ndim else array
        if newest.shape[newest.ndim - len(shape) :] == shape:
            rows = newest.reshape(-1, *shape)
            rows = np.concatenate([rows, self._ranges.get(key, rows)])
            self._ranges[key] = np.stack([rows.min(axis=0), rows.max(axis=0)])

    def _test_ranges(self) -> str | None:
        """Estimate the probability that normalized values, whose variance is 1, stay in the range of the raw ones."""
        joint_probability, min_probability, evidence = 1.0, 1.0, None
        for key, (low, high) in self._ranges.items():
            mean, std = self._statistics[key].mean, np.sqrt(self._statistics[key].var)
            raw_low, raw_high = mean - _RAW_RANGE_STDS * std, mean + _RAW_RANGE_STDS * std
            if not np.all((raw_low <= low) & (high <= raw_high)):
                return None
            # A constant feature is near 0 when normalized too, so it is no evidence.
            is_informative = (high - low > std / 2) | (low > 1) | (high < -1)
            probabilities = np.where(is_informative, _compute_cdf(raw_high) - _compute_cdf(raw_low), 1.0)
            joint_probability *= probabilities.prod()
            if probabilities.min() < min_probability:
                min_probability = probabilities.min()
                index = find_first_index(probabilities == min_probability)
                evidence = (
                    f"{_format_label(key, index)} stays between {low[index]:.3g} and {high[index]:.3g}, like the raw "
                    f"values ({mean[index]:.3g} ± {std[index]:.2g}), where the policy saw 0 ± 1"
                )
        return evidence if joint_probability < _SIGNIFICANCE_LEVEL else None


def _compute_cdf(value: np.ndarray) -> np.ndarray:
    """The distribution function of Student's t with two degrees of freedom, whose tails allow for any real feature."""
    return 0.5 + value / (2 * np.sqrt(2 + value**2))


def _format_label(key: str | None, index: tuple[int, ...]) -> str:
    return "observation" + ("" if key is None else f'["{key}"]') + str(list(index) or "")
