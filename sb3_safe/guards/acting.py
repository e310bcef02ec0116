"""Decides what happens when a policy's input or output is invalid, in ``predict`` and in an on-policy rollout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor

from sb3_safe.core.health import Fault, Health, NumericalError
from sb3_safe.core.trees import map_leaves
from sb3_safe.core.values import OVERFLOW_LIMIT, InvalidValue, compute_magnitude, find_invalid
from sb3_safe.guards.env_recovery import EnvRecovery
from sb3_safe.guards.outputs import EMPTY_MASK, find_empty_masks
from sb3_safe.guards.update import UpdateGuard

Prediction = tuple[np.ndarray, tuple[np.ndarray, ...] | None]

_NAN_SCORES = InvalidValue("action", "action", "comes from probabilities or Q-values that are NaN")
# A loop that has met this many invalid calls of predict at one timestep may never end.
_MAX_FAILED_PREDICTIONS = 30_000


class PolicyOutput(NamedTuple):
    """The result of one call of an actor-critic policy.

    :ivar tensors: What the policy returned: actions, values, log-probabilities and any recurrent state
    :ivar observations: The tensors that it was given
    :ivar actions: The first of ``tensors`` on the host, as are ``values`` and ``log_probs``
    """

    tensors: tuple[Any, ...]
    observations: Any
    actions: np.ndarray
    values: np.ndarray
    log_probs: np.ndarray


class ActingGuard:
    """Lets no action through that comes from invalid weights or an invalid input.

    :param health: The model's fault records and settings
    :param updates: Rolls invalid weights back
    :param get_timestep: Returns the model's ``num_timesteps``
    """

    def __init__(self, health: Health, updates: UpdateGuard, get_timestep: Callable[[], int]) -> None:
        self._health, self._updates, self._get_timestep = health, updates, get_timestep
        # The timestep of the last invalid call of predict, and the number of such calls at that timestep.
        self._failed_predictions = -1, 0

    def recover_rollout_step(
        self,
        output: PolicyOutput | None,
        act: Callable[[], PolicyOutput | None],
        action_space: spaces.Space[object],
        recovery: EnvRecovery,
    ) -> PolicyOutput:
        """Return a usable output for an on-policy step whose values or log-probabilities are not finite.

        :param output: The policy's output, or None if it could not sample from NaN probabilities
        :param act: Calls the policy again
        :param action_space: The policy's action space
        :param recovery: Drops the next step of each env whose action is still invalid
        """
        if "action" in self._health.ignored and output is not None:
            return output
        if self._updates.roll_back_if_invalid():
            output = act()
        if output is None or (not isinstance(action_space, spaces.Box) and np.isnan(output.log_probs).any()):
            # No placeholder is known to be a legal action. A transient fault is over by the next attempt.
            timestep = self._get_timestep()
            fault = Fault("action", f"The action {_NAN_SCORES.state} at timestep {timestep:,}.", timestep)
            if (output := act()) is None or np.isnan(output.log_probs).any():
                raise self._health.create_error(fault)
            self._health.report(fault, "The action was sampled again.")
        for index in np.flatnonzero(~np.isfinite(output.log_probs)).tolist():
            error = find_invalid("action", output.actions[index], limit=math.inf)
            recovery.drop_next_step(index, error or InvalidValue("action", "action", "has no finite log-probability"))
        return output

    def validate_input(
        self, observation: Any, masks: Any, action_space: spaces.Space[object], is_training: bool
    ) -> Any:
        """Return the observation that ``predict`` is to use.

        During training an invalid element is reported and replaced by 0, so that the calling callback can finish.

        :param observation: The observation that ``predict`` was given
        :param masks: The action masks that it was given, or None
        :param action_space: The policy's action space
        :param is_training: Whether a training session is running
        :raises NumericalError: For an invalid observation or an empty mask, outside of training
        """
        ignored = self._health.ignored
        # A tuple is the common mistake of passing (obs, info), which SB3 explains.
        is_checked = "observation" not in ignored and not isinstance(observation, tuple)
        if is_checked and (error := find_invalid("observation", observation)):
            self._report_prediction(error, "The action was computed with 0 in its place.", is_training)
            observation = map_leaves(_replace_invalid_elements, observation)
        if masks is not None and "action mask" not in ignored:
            masks = masks.numpy(force=True) if isinstance(masks, Tensor) else masks
            if find_empty_masks(masks, action_space):
                self._report_prediction(EMPTY_MASK, "An arbitrary action was returned, as in SB3.", is_training)
        return observation

    def validate_prediction(
        self, predict: Callable[[], tuple[Prediction | None, bool]], is_training: bool, is_rollout: bool
    ) -> Prediction:
        """Call ``predict``, and return a prediction with a valid action.

        :param predict: Returns the prediction, or None if sampling failed, and whether any score was NaN
        :param is_training: Whether a training session is running, so that there is a snapshot to roll back to
        :param is_rollout: Whether the action goes to the training env, whose validator drops a non-finite one
        :raises NumericalError: If there is no valid action, and training cannot continue without one
        """
        prediction, has_nan_scores = predict()
        if prediction is not None and not has_nan_scores and compute_magnitude(np.asarray(prediction[0])) < math.inf:
            return prediction
        if prediction is not None and "action" in self._health.ignored:
            return prediction
        if is_training and self._updates.roll_back_if_invalid():
            prediction, has_nan_scores = predict()
        if prediction is None or has_nan_scores:
            error: InvalidValue | None = _NAN_SCORES
        elif (error := find_invalid("action", prediction[0], limit=math.inf)) is None or is_rollout:
            return prediction
        assert error is not None
        self._updates.refuse_invalid_weights("They cannot give a finite action: load an earlier checkpoint.")
        if prediction is None or is_rollout or not is_training:
            advice = self._health.get_advice("action")
            raise NumericalError(f"predict has no finite action to give: {error.label} {error.state}. {advice}")
        self._report_prediction(error, "An arbitrary finite action was returned.", is_training)
        return _replace_invalid_elements(prediction[0]), prediction[1]

    def _report_prediction(self, error: InvalidValue, outcome: str, is_training: bool) -> None:
        if not is_training:
            raise NumericalError(
                f"predict was given an input that it cannot use: {error.label} {error.state}. "
                f"{self._health.get_advice(error.kind)}"
            )
        timestep, (last_timestep, count) = self._get_timestep(), self._failed_predictions
        count = count + 1 if timestep == last_timestep else 1
        self._failed_predictions = timestep, count % _MAX_FAILED_PREDICTIONS
        # A loop in a callback may meet one fault in many calls, which are counted once.
        if count in (1, _MAX_FAILED_PREDICTIONS) or self._health.strict:
            description = f"{error.label} {error.state} in a call of predict at timestep {timestep:,}."
            outcome += " Training continues, but an evaluation that includes this step has an unreliable score."
            self._health.report(Fault(error.kind, description, timestep), outcome, count > 1, topic="predict")


def _replace_invalid_elements(values: Any) -> Any:
    array = np.asarray(values)
    if array.dtype.kind != "f":
        return values
    return np.where(np.abs(array, dtype=np.float64) < OVERFLOW_LIMIT, array, 0).astype(array.dtype)
