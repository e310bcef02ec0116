"""The on-policy rollout loop, for the plain, masked and recurrent algorithms."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import contains, methodcaller
from time import perf_counter
from types import FunctionType
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_safe.compat.library_code import (
    PACKAGE_DIRECTORY,
    SB3_PACKAGES,
    ImplementationCheck,
    is_defined_in,
    is_unmodified,
)
from sb3_safe.core.callbacks import walk_callbacks
from sb3_safe.core.health import Health
from sb3_safe.core.methods import get_bound_function
from sb3_safe.core.values import compute_magnitude
from sb3_safe.guards.acting import ActingGuard, PolicyOutput
from sb3_safe.guards.env_validator import EnvValidator
from sb3_safe.guards.precision import cast_to_float32, lacks_float64
from sb3_safe.guards.rollout import RolloutGuard
from sb3_safe.guards.update import UpdateGuard
from sb3_safe.rollout.policy_runner import PolicyRunner, clip_actions
from sb3_safe.speedups.buffers import compute_returns_and_advantage

_is_sb3_add = ImplementationCheck(RolloutBuffer, "add")
_get_info_method = methodcaller("get", "_update_info_buffer")


class RolloutCollector:
    """Collects one rollout. It calls the user's code when SB3 does, and gives callbacks the same ``locals``.

    :param model: An on-policy model. Its attributes are read at each step, since a callback may assign to them.
    :param get_runner: Returns the runner of the model's current policy
    :param validator: The outermost validator of the env
    :param acting_guard: Recovers from an invalid output of the policy
    :param rollout_guard: Keeps dropped steps from the update
    :param update_guard: Rolls invalid weights back
    :param health: After a fault, the diagnostics count each step in ``model._update_info_buffer``
    :param seconds: The time that the policy takes is added to its entry ``"acting"``
    :param is_sampling: Whether the diagnostics sample each step there
    """

    def __init__(
        self,
        model: Any,
        get_runner: Callable[[], PolicyRunner],
        validator: EnvValidator,
        acting_guard: ActingGuard,
        rollout_guard: RolloutGuard,
        update_guard: UpdateGuard,
        health: Health,
        seconds: dict[str, float],
        is_sampling: bool,
    ) -> None:
        self._health, self._runner = health, get_runner()
        self._namespaces = [vars(model), *map(vars, type(model).__mro__)]
        self._info_methods = list(map(_get_info_method, self._namespaces))
        self._reports_each_step = is_sampling or not all(map(_is_library_method, filter(None, self._info_methods)))
        self._model, self._get_runner, self._validator, self._seconds = model, get_runner, validator, seconds
        self._acting_guard, self._rollout_guard, self._update_guard = acting_guard, rollout_guard, update_guard
        self._is_masked, self._is_recurrent = isinstance(model, MaskablePPO), isinstance(model, RecurrentPPO)
        self._is_cpu, self._needs_float32 = model.device.type == "cpu", lacks_float64(model.device)
        self._is_cuda = model.device.type == "cuda"
        # The local variables of SB3's loop, under their names there. The steps below also pass data through them.
        self._locals: dict[str, Any] = {"self": model}

    def collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        """Fill the buffer, and return False if a callback has stopped the training.

        :param env: The training env
        :param callback: The root callback
        :param rollout_buffer: The buffer
        :param n_rollout_steps: The number of steps of each env
        :param use_masking: Whether ``MaskablePPO`` applies the env's action masks
        """
        model, variables, step_index = self._model, self._locals, 0
        variables.update(env=env, callback=callback, rollout_buffer=rollout_buffer, n_rollout_steps=n_rollout_steps)
        self._start_rollout(env, callback, rollout_buffer, use_masking)

        while step_index < n_rollout_steps:
            if model.use_sde and model.sde_sample_freq > 0 and step_index % model.sde_sample_freq == 0:
                model.policy.reset_noise(env.num_envs)
            output, env_actions = self._act(env)
            observations, rewards, dones, infos = env.step(env_actions)
            dropped = self._validator.pop_dropped_mask()
            model.num_timesteps += env.num_envs

            variables.update(n_steps=step_index, new_obs=observations, rewards=rewards, dones=dones, infos=infos)
            callback.update_locals(variables.copy())
            if not callback.on_step():
                return False
            has_done = np.count_nonzero(dones)
            if has_done or self._needs_info_update(infos):
                model._update_info_buffer(infos, dones)
            step_index += 1

            if dropped is not None and not self._rollout_guard.drop_current_step(dropped):
                dropped = None
            if has_done:
                self._bootstrap_time_limits(rewards, dones, infos, dropped)
            self._store_step(rollout_buffer, output, rewards, dones)
            model._last_obs, model._last_episode_starts = observations, dones

        variables["n_steps"] = step_index
        self._finish_rollout(callback, rollout_buffer)
        return True

    def _start_rollout(self, env: VecEnv, callback: BaseCallback, buffer: RolloutBuffer, use_masking: bool) -> None:
        model = self._model
        if self._is_masked:
            assert isinstance(buffer, (MaskableRolloutBuffer, MaskableDictRolloutBuffer)), "The buffer has no masks."
            self._locals.update(use_masking=use_masking, action_masks=None)
        if self._is_recurrent:
            assert isinstance(buffer, (RecurrentRolloutBuffer, RecurrentDictRolloutBuffer)), "It has no LSTM states."
        assert model._last_obs is not None, "There is no observation to start from: _last_obs is None."
        model.policy.set_training_mode(False)
        buffer.reset()
        if self._is_masked and use_masking and not is_masking_supported(env):
            raise ValueError("The env does not support action masking. Give it action_masks(), or use ActionMasker.")
        if model.use_sde:
            model.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        if self._is_recurrent:
            self._locals["lstm_states"] = copy.deepcopy(model._last_lstm_states)
        add = get_bound_function(buffer.add, buffer)
        self._direct_add = buffer.add if _is_sb3_add(add) else None
        # On the CPU the host arrays share the tensors' memory, so only an accelerator needs these two.
        self._library_add = buffer.add if not self._is_cpu and add and is_unmodified(add) else None
        self._may_edit_tensors = not self._is_cpu and any(map(_runs_user_code, walk_callbacks(callback)))

    def _act(self, env: VecEnv) -> tuple[PolicyOutput, np.ndarray]:
        """Run the policy on the last observations, and return its output and the actions for the env."""
        model, variables, start = self._model, self._locals, perf_counter()
        if self._runner.policy is not model.policy:
            self._runner = self._get_runner()
        runner = self._runner
        with th.no_grad():
            observations = model._last_obs
            # A CUDA graph uploads arrays faster by itself.
            if not (self._is_cuda and isinstance(observations, (np.ndarray, dict))):
                observations = self._convert_observations(observations)
            if self._is_masked:
                if variables["use_masking"]:
                    variables["action_masks"] = get_action_masks(env)
                act = partial(runner.act, observations, action_masks=variables["action_masks"])
            elif self._is_recurrent:
                episode_starts = self._convert_episode_starts(model._last_episode_starts)
                act = partial(runner.act, observations, variables["lstm_states"], episode_starts)
            else:
                act = partial(runner.act, observations)
            output = act()
            # An action that is not finite has no finite log-probability.
            if output is None or not compute_magnitude(output.values) + compute_magnitude(output.log_probs) < math.inf:
                recovery = self._validator.recovery
                output = self._acting_guard.recover_rollout_step(output, act, model.action_space, recovery)
        env_actions = variables["actions"] = output.actions
        variables["obs_tensor"] = output.observations
        if self._is_recurrent:
            _, variables["values"], variables["log_probs"], variables["lstm_states"] = output.tensors
        else:
            _, variables["values"], variables["log_probs"] = output.tensors
        if not self._is_masked:
            if isinstance(space := model.action_space, spaces.Box):
                is_squashed = model.policy.squash_output and not self._is_recurrent
                env_actions = (
                    model.policy.unscale_action(env_actions) if is_squashed else clip_actions(env_actions, space)
                )
            variables["clipped_actions"] = env_actions
        self._seconds["acting"] += perf_counter() - start
        return output, env_actions

    def _needs_info_update(self, infos: list[dict[str, Any]]) -> bool:
        """Without a done, SB3's ``_update_info_buffer`` only searches for ``"episode"``, with Python code per env."""
        return (
            self._reports_each_step
            or bool(self._health.recent)
            or list(map(_get_info_method, self._namespaces)) != self._info_methods
            or any(map(contains, infos, repeat("episode")))
        )

    def _bootstrap_time_limits(
        self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]], dropped: np.ndarray | None
    ) -> None:
        """Add the discounted value of the terminal observation to the reward of each truncated episode."""
        model, variables = self._model, self._locals
        for index in np.flatnonzero(dones if dropped is None else np.logical_and(dones, ~dropped)).tolist():
            observation = infos[index].get("terminal_observation")
            if observation is None or not infos[index].get("TimeLimit.truncated", False):
                continue
            observation = cast_to_float32(observation) if self._needs_float32 else observation
            inputs = [model.policy.obs_to_tensor(observation)[0]]
            if self._is_recurrent:
                state = tuple(each[:, index : index + 1].contiguous() for each in variables["lstm_states"].vf)
                inputs += [state, self._convert_episode_starts([False])]
                variables["terminal_lstm_state"] = state
            variables["terminal_obs"], variables["terminal_value"] = inputs[0], self._predict_values(*inputs)[0]
            rewards[index] += model.gamma * variables["terminal_value"]

    def _store_step(self, buffer: RolloutBuffer, output: PolicyOutput, rewards: np.ndarray, dones: np.ndarray) -> None:
        model, variables = self._model, self._locals
        actions, observations, add = output.actions, model._last_obs, buffer.add
        if isinstance(model.action_space, spaces.Discrete):
            actions = variables["actions"] = actions.reshape(-1, 1)
        # SB3's loop over the envs leaves these behind, and callbacks read them.
        variables["idx"], variables["done_" if self._is_recurrent else "done"] = len(dones) - 1, dones[-1]

        if (
            add == self._direct_add
            and not self._may_edit_tensors
            and type(observations) is np.ndarray
            and (observations.shape, actions.shape) == (buffer.observations.shape[1:], buffer.actions.shape[1:])
            and output.log_probs.ndim == 1
        ):
            # SB3's add would copy each array once more, and transfer the values and log-probabilities again.
            row = buffer.pos
            buffer.observations[row], buffer.actions[row], buffer.rewards[row] = observations, actions, rewards
            buffer.episode_starts[row] = model._last_episode_starts
            buffer.values[row], buffer.log_probs[row] = output.values.ravel(), output.log_probs
            buffer.pos = row + 1
            buffer.full = buffer.full or buffer.pos == buffer.buffer_size
            return

        values, log_probs = output.tensors[1:3]
        if add == self._library_add and not self._may_edit_tensors:
            values, log_probs = th.from_numpy(output.values), th.from_numpy(output.log_probs)
        extras = {"action_masks": variables["action_masks"]} if self._is_masked else {}
        if self._is_recurrent:
            extras["lstm_states"] = model._last_lstm_states
        add(observations, actions, rewards, model._last_episode_starts, values, log_probs, **extras)
        if self._is_recurrent:
            model._last_lstm_states = variables["lstm_states"]

    def _finish_rollout(self, callback: BaseCallback, buffer: RolloutBuffer) -> None:
        variables = self._locals
        inputs = [self._convert_observations(variables["new_obs"])]
        if self._is_recurrent:
            inputs += [variables["lstm_states"].vf, self._convert_episode_starts(variables["dones"])]
        variables["values"] = self._predict_values(*inputs)
        compute_returns_and_advantage(buffer, variables["values"], variables["dones"])
        # The loops of sb3-contrib do not update the locals here.
        if not (self._is_masked or self._is_recurrent):
            callback.update_locals(variables.copy())
        callback.on_rollout_end()

    def _predict_values(self, *inputs: object) -> Tensor:
        start = perf_counter()
        with th.no_grad():
            values = self._get_runner().predict_values(*inputs)
            if not math.isfinite(sum(values.flatten().tolist())) and self._update_guard.roll_back_if_invalid():
                values = self._get_runner().predict_values(*inputs)
        self._seconds["acting"] += perf_counter() - start
        return values

    def _convert_observations(self, observations: Any) -> Any:
        if self._is_cpu and type(observations) is np.ndarray:
            return th.from_numpy(observations)
        return obs_as_tensor(cast_to_float32(observations) if self._needs_float32 else observations, self._model.device)

    def _convert_episode_starts(self, episode_starts: Any) -> Tensor:
        tensor = self._locals["episode_starts"] = th.tensor(episode_starts, dtype=th.float32, device=self._model.device)
        return tensor


def _is_library_method(method: object) -> bool:
    is_ours = isinstance(method, FunctionType) and method.__code__.co_filename.startswith(PACKAGE_DIRECTORY)
    return is_ours or is_unmodified(method)


def _runs_user_code(callback: BaseCallback) -> bool:
    if isinstance(callback, ConvertCallback) and callback.callback is not None:
        return True
    return not is_defined_in(type(callback), (*SB3_PACKAGES, "sb3_safe"))
