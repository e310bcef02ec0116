"""The normalization that a model's weights were trained under, from ``load`` or ``set_env`` until training resumes."""

from __future__ import annotations

import copy

from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.core.health import warn
from sb3_safe.normalization.mismatches import RewardScaleCheck, describe_mismatch
from sb3_safe.normalization.raw_inputs import Observation, RawInputDetector
from sb3_safe.normalization.record import Normalization
from sb3_safe.normalization.transfer import fill_unused_normalizers


class Origin:
    """Keeps a model and its normalization together. The ``env`` of each method is the model's current env.

    :ivar inferred_vec_normalize: For a zip without a record, the result of ``infer_vec_normalize``
    """

    def __init__(self) -> None:
        self.inferred_vec_normalize: str | None = None
        self._is_loaded = False
        # The normalization of the weights, while it may differ from the env's.
        self._saved: Normalization | None = None
        self._is_recorded, self._is_trained = True, True
        self._has_warned_of_env = self._has_warned_of_inputs = False
        self._raw_input_detector: RawInputDetector | None = None
        self._reward_scale_check = RewardScaleCheck(Normalization(), ())
        self._rollout_count = 0

    @property
    def is_loaded_with_timesteps(self) -> bool:
        """Whether the model comes from the zip of a model that had taken steps, and has taken none since."""
        return self._is_loaded and self._is_trained

    def get_normalization(self, env: VecEnv | None, query_workers: bool = True) -> Normalization | None:
        """Return the normalization that belongs to the weights, or None if their zip did not record it."""
        current, saved = Normalization.from_env(env, query_workers), self._saved
        if saved and (not current.has_normalizers or describe_mismatch(saved, current, include_rewards=True)):
            return saved
        return current if self._is_recorded or not current.is_unused() else None

    def on_load(self, saved: Normalization | None, env: VecEnv | None, is_trained: bool, inferred: str | None) -> None:
        """Record that the whole model is from a zip, and warn if its env does not match."""
        self._is_loaded = True
        self.on_set_parameters(saved, env, is_trained, inferred)
        self._check_env(env, include_rewards=False)

    def on_set_parameters(
        self, saved: Normalization | None, env: VecEnv | None, is_trained: bool, inferred: str | None
    ) -> None:
        """Record that the weights are from a zip, and fill the env's unused normalizers from it."""
        self._is_recorded, self._has_warned_of_env = saved is not None, False
        self._raw_input_detector, self.inferred_vec_normalize = None, inferred
        self._saved, self._is_trained = saved, is_trained
        self._apply_saved(env)

    def on_set_env(self, old_env: VecEnv | None, env: VecEnv | None, is_trained: bool) -> None:
        """Keep the old env's normalization, or pass that of a zip on to the new env."""
        self._raw_input_detector = None
        if self._saved:
            self._apply_saved(env)
        elif is_trained:
            self._saved, self._is_trained = copy.deepcopy(self.get_normalization(old_env)), True

    def check_input(self, observation: Observation, env: VecEnv | None, training: bool) -> None:
        """Warn, once, if ``predict`` gets observations that are clearly raw."""
        if self._has_warned_of_inputs:
            return
        detector = self._raw_input_detector
        if detector is None:
            normalization = self.get_normalization(env, query_workers=False) or Normalization()
            detector = self._raw_input_detector = RawInputDetector(normalization)
        if evidence := detector.find_evidence(observation, training):
            self._has_warned_of_inputs = True
            warn(
                f"This model was trained under {detector.wrapper_name}, but predict is getting raw observations: "
                f"{evidence}. Use env = model.normalized(env)."
            )

    def on_rollout_start(self, env: VecEnv | None, replay_buffer: BaseBuffer | None) -> None:
        """Record that a rollout starts, so that from now on the weights belong to ``env``.

        :param replay_buffer: The model's, if it has one and is past ``learning_starts``
        """
        if self._is_loaded and replay_buffer is not None and not replay_buffer.size():
            warn(
                "This model continues training with an empty replay buffer, which its zip does not hold. It is past "
                "learning_starts, so the first updates will overfit a few transitions and can undo what it has "
                "learned. Use model.save_replay_buffer(path) and model.load_replay_buffer(path). "
                "With no saved buffer, set model.learning_starts = model.num_timesteps + 10_000 to refill it first."
            )
        self._check_env(env, include_rewards=True)
        self._saved = self._raw_input_detector = self.inferred_vec_normalize = None
        self._is_recorded, self._has_warned_of_env, self._is_loaded = True, False, False
        self._rollout_count += 1
        # An off-policy rollout is one step long, so the intervals double.
        if self._rollout_count.bit_count() == 1:
            self.check_reward_scale(env)

    def check_reward_scale(self, env: VecEnv | None) -> None:
        """Warn if the env's rewards have another scale than the statistics that were filled in from a zip."""
        check = self._reward_scale_check
        if check.is_pending and (message := check.describe_change(Normalization.from_env(env))):
            warn(message)

    def _apply_saved(self, env: VecEnv | None) -> None:
        if (saved := self._saved) is None or env is None:
            return
        if not (self._is_trained or saved.has_normalizers):
            # Untrained weights match any env.
            self._saved = None
        elif sources := fill_unused_normalizers(saved, env):
            self._reward_scale_check, self._rollout_count = RewardScaleCheck(saved, sources), 0

    def _check_env(self, env: VecEnv | None, include_rewards: bool) -> None:
        """Warn, once, if the env is not normalized as it was for the weights."""
        inferred = self.inferred_vec_normalize if include_rewards or self.inferred_vec_normalize != "reward" else None
        if env is None or self._has_warned_of_env or not (self._saved or inferred):
            return
        current, mismatch = Normalization.from_env(env), None
        if self._saved:
            # Reward statistics that were filled differ only if the user has replaced them since.
            compares_rewards = include_rewards and not self._reward_scale_check.is_pending
            mismatch = describe_mismatch(self._saved, current, compares_rewards)
        elif not current.wrappers or current.is_unused():
            state = "whose VecNormalize has no statistics yet" if current.wrappers else "with no VecNormalize"
            mismatch = (
                f"was trained under VecNormalize, whose statistics its zip does not hold, and now has an env {state}. "
                "Use env = VecNormalize.load(path, env) with the file that VecNormalize.save wrote. With "
                "norm_obs=False, only training needs it."
            )
        if mismatch:
            self._has_warned_of_env = True
            warn(f"This model {mismatch}")
