"""Computes what ``model.predict`` returns: through the policy runner if the code is SB3's, and else by calling it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN, MaskablePPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from sb3_safe.compat.library_code import ImplementationCheck, get_sb3_parent
from sb3_safe.core.methods import get_bound_function
from sb3_safe.core.trees import iterate_leaves
from sb3_safe.guards.acting import Prediction
from sb3_safe.guards.precision import cast_to_float32, lacks_float64
from sb3_safe.rollout.policy_runner import PolicyRunner, clip_actions, is_sampling_error

_is_sb3_conversion = ImplementationCheck(BasePolicy, "obs_to_tensor")


class Predictor:
    """Replaces the ``predict`` of one algorithm class and one policy.

    :param runner: Runs the policy
    :param algorithm_class: The class of the model
    """

    def __init__(self, runner: PolicyRunner, algorithm_class: type[BaseAlgorithm]) -> None:
        self.runner, policy = runner, runner.policy
        self._is_epsilon_greedy = issubclass(algorithm_class, (DQN, QRDQN))
        self._is_recurrent = isinstance(policy, RecurrentActorCriticPolicy)
        self._is_maskable = issubclass(algorithm_class, MaskablePPO)
        policy_class: type = RecurrentActorCriticPolicy if self._is_recurrent else BasePolicy
        if self._is_maskable:
            policy_class = MaskableActorCriticPolicy
        self._is_sb3_model_predict = ImplementationCheck(get_sb3_parent(algorithm_class), "predict")
        self._is_sb3_policy_predict = ImplementationCheck(policy_class, "predict")

    def predict(
        self, model: Any, parent_predict: Callable[..., Prediction], observation: Any, *args: Any, **kwargs: Any
    ) -> tuple[Prediction | None, bool]:
        """Return the prediction, or None if sampling failed, and whether its actions come from NaN scores.

        :param model: The model
        :param parent_predict: The method of the model's parent class
        :param observation: The first argument of ``predict``, which the others follow
        """
        policy = self.runner.policy
        try:
            # SB3 explains a tuple, which is the mistake of passing (obs, info).
            if (
                self.runner.is_sb3_policy
                and self._is_sb3_model_predict(get_bound_function(parent_predict, model))
                and self._is_sb3_policy_predict(get_bound_function(policy.predict, policy))
                and not isinstance(observation, tuple)
            ):
                return self._predict(model, observation, *args, **kwargs)
            if lacks_float64(model.device):
                observation = cast_to_float32(observation)
            return self.runner.call_and_check_scores(partial(parent_predict, observation, *args, **kwargs))
        except (RuntimeError, ValueError) as error:
            if is_sampling_error(error):
                return None, True
            raise

    def _predict(
        self,
        model: Any,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Prediction, bool]:
        if action_masks is not None and not self._is_maskable:
            raise TypeError(f"{type(model).__name__}.predict() got an unexpected argument 'action_masks'")
        if self._is_epsilon_greedy and not deterministic and np.random.rand() < model.exploration_rate:
            return (_sample_random_actions(model, observation), state), False

        runner, policy = self.runner, self.runner.policy
        if runner.mode_switch is None or "set_training_mode" in vars(policy):
            policy.set_training_mode(False)
        else:
            runner.mode_switch(policy.set_training_mode, False)
        inputs, is_batch = self._convert_observation(observation, model.device)
        options: dict[str, object] = {"deterministic": deterministic}
        if self._is_maskable:
            options["action_masks"] = action_masks
        with th.no_grad():
            if self._is_recurrent:
                options.update(self._convert_recurrent_state(inputs, state, episode_start))
            (actions, *next_state), has_nan_scores = runner.predict_actions(inputs, **options)

        space: Any = policy.action_space
        actions = actions.reshape(-1, *space.shape)
        if isinstance(space, spaces.Box):
            actions = policy.unscale_action(actions) if policy.squash_output else clip_actions(actions, space)
        prediction = actions if is_batch else actions.squeeze(axis=0), tuple(next_state) if next_state else state
        return prediction, has_nan_scores

    def _convert_observation(self, observation: Any, device: th.device) -> tuple[Any, bool]:
        """Return a batch for the policy, and whether the observation already was one."""
        policy = self.runner.policy
        is_array, space = type(observation) is np.ndarray, policy.observation_space
        if lacks_float64(device):
            observation = cast_to_float32(observation)
        is_vector = is_array and type(space) is spaces.Box and observation.shape[-1:] == space.shape != ()
        if is_vector and observation.ndim <= 2 and _is_sb3_conversion(get_bound_function(policy.obs_to_tensor, policy)):
            # The engine moves an array to the device by itself.
            return observation.reshape(-1, observation.shape[-1]).copy(), observation.ndim == 2
        return policy.obs_to_tensor(observation)

    def _convert_recurrent_state(self, inputs: object, state: Any, episode_start: Any) -> dict[str, object]:
        policy: Any = self.runner.policy
        env_count = _get_batch_size(inputs)
        if state is None:
            layer_count, _, hidden_size = policy.lstm_hidden_state_shape
            state = np.zeros((2, layer_count, env_count, hidden_size))
        to_tensor = partial(th.tensor, dtype=th.float32, device=policy.device)
        return {
            "lstm_states": (to_tensor(state[0]), to_tensor(state[1])),
            "episode_starts": to_tensor(np.zeros(env_count) if episode_start is None else episode_start),
        }


def _get_batch_size(observations: object) -> int:
    return next(iterate_leaves(observations, ""))[1].shape[0]


def _sample_random_actions(model: BaseAlgorithm, observation: Any) -> np.ndarray:
    if not model.policy.is_vectorized_observation(observation):
        return np.array(model.action_space.sample())
    return np.array([model.action_space.sample() for _ in range(_get_batch_size(observation))])
