"""The adapter from Gymnasium's ``VectorEnv`` to SB3's ``VecEnv``."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_safe.compat.patching import Patches
from sb3_safe.core.episodes import AUTORESET_KEY
from sb3_safe.core.monitors import allow_early_reset
from sb3_safe.core.trees import copy_row, map_leaves
from sb3_safe.core.types import Env, Info
from sb3_safe.core.wrappers import iterate_vector_layers
from sb3_safe.envs.gymnasium_atari import AtariGames, is_atari_env
from sb3_safe.envs.gymnasium_infos import AutoresetStepInfo, split_infos
from sb3_safe.envs.gymnasium_layers import (
    SubEnvs,
    find_raw_reward_layer,
    get_autoreset_mode,
    has_stale_autoreset_flags,
    reset_with_mask,
    supports_reset_mask,
)

# ALE takes its seeds as 32-bit signed integers.
_MAX_ATARI_SEED = 2**31 - 1


class GymnasiumVecEnv(VecEnv):
    """A ``gymnasium.vector.VectorEnv`` in any autoreset mode as an SB3 ``VecEnv`` that also records episode returns.

    An env whose episode ends is reset within the same step wherever the vector env allows it. Otherwise its next step
    is an *autoreset step*: a separate one-step episode with ``info["autoreset_step"]``, which this package's
    algorithms do not train on.

    :param vector_env: The vector env, with any vector wrappers
    :ivar vector_env: That env
    :ivar vector_layers: Its wrappers, outermost first, and then the base env
    :ivar local_envs: The sub-environments of a ``SyncVectorEnv``. The list is empty for any other env.
    """

    def __init__(self, vector_env: VectorEnv) -> None:
        if not isinstance(vector_env, VectorEnv):
            raise TypeError(f"vector_env must be a gymnasium.vector.VectorEnv, not {type(vector_env).__name__}.")
        self.vector_env = vector_env
        self.vector_layers = layers = list(iterate_vector_layers(vector_env))
        base_env, env_count = layers[-1], vector_env.num_envs
        self.local_envs: list[Env] = base_env.envs if isinstance(base_env, SyncVectorEnv) else []
        self._sub_envs = SubEnvs(base_env) if isinstance(base_env, (SyncVectorEnv, AsyncVectorEnv)) else None
        self._autoreset_mode = get_autoreset_mode(layers)
        self._supports_reset_mask = supports_reset_mask(layers)
        self._raw_reward_layer = find_raw_reward_layer(layers)
        self._atari_games = AtariGames(base_env) if is_atari_env(base_env) else None
        super().__init__(env_count, vector_env.single_observation_space, vector_env.single_action_space)
        self.metadata = {**vector_env.metadata, **self.metadata}

        self._has_monitored_sub_envs = self._check_sub_env_monitors()
        self._episode_returns = np.zeros(env_count)
        self._step_count, self._episode_start_steps = 0, [0] * env_count
        self._start_time = time.time()
        self._pending_autoresets: list[int] = []
        self._is_full_reset_requested = False
        # The first observation of each env's episode is its placeholder while an autoreset is pending.
        self._first_observations: Any = None
        self._actions: Any = None

    def reset(self) -> VecEnvObs:
        seed, options = self._seeds[0], self._options[0]
        if not all(data_equivalence(other, options, exact=True) for other in self._options[1:]):
            raise ValueError("set_options was given different options per env, but a VectorEnv takes one dict for all.")
        if seed is not None:
            seed = int(seed) % (_MAX_ATARI_SEED - self.num_envs) if self._atari_games else int(seed)
        observations = self._reset_all(seed, options or None)
        self._reset_seeds()
        self._reset_options()
        return observations

    def request_full_reset(self) -> None:
        """Truncate the episodes of all envs at the next step, for a vector env that cannot reset one env alone."""
        self._is_full_reset_requested = True

    def step_async(self, actions: np.ndarray) -> None:
        # Sub-environments get SB3's actions unchanged, as in DummyVecEnv. Native envs check the dtype.
        self._actions = actions if self._sub_envs else np.asarray(actions, self.action_space.dtype)

    def step_wait(self) -> VecEnvStepReturn:
        (observations, rewards, terminations, truncations, batched_info), raw_rewards = self._step_vector_env()
        observations, rewards = map_leaves(np.array, observations), np.array(rewards, np.float32)
        terminations, dones = np.asarray(terminations, bool), np.logical_or(terminations, truncations)
        infos = split_infos(batched_info, self.num_envs)
        self._episode_returns += raw_rewards
        self._step_count += 1

        # At a lost life an episode ends for the algorithm, but the game and its score continue.
        game_overs, autoreset_indices = dones, self._pending_autoresets
        if self._atari_games:
            life_losses, restarts = self._atari_games.classify_step(terminations, infos)
            game_overs = dones & ~life_losses
            autoreset_indices = sorted({*autoreset_indices, *restarts.nonzero()[0].tolist()})
            self._atari_games.check_scores(raw_rewards, self._episode_returns[game_overs])
        for info in infos:
            info["TimeLimit.truncated"] = False
        if not (np.count_nonzero(dones) or autoreset_indices or self._is_full_reset_requested):
            return observations, rewards, dones, infos

        self._pending_autoresets = []
        for index in sorted(set(dones.nonzero()[0].tolist()).difference(autoreset_indices)):
            if self._finish_episode(index, observations, infos, not terminations[index], bool(game_overs[index])):
                self._pending_autoresets.append(index)
        if "final_obs" in batched_info:
            # ALE has no mask for this column.
            for info in infos:
                info.pop("final_obs", None)
        if autoreset_indices:
            self._finish_autoreset_steps((observations, rewards, dones, infos), autoreset_indices)

        if self._is_full_reset_requested:
            for index in np.flatnonzero(~dones).tolist():
                infos[index].update(
                    {"TimeLimit.truncated": True, "terminal_observation": copy_row(observations, index)}
                )
            allow_early_reset(self, range(self.num_envs))
            return self._reset_all(), rewards, np.ones_like(dones), infos
        if self._pending_autoresets:
            self._reset_finished_envs(self._pending_autoresets, observations)
        return observations, rewards, dones, infos

    def _step_vector_env(self) -> tuple[tuple[Any, ...], np.ndarray]:
        """Return the outputs of ``vector_env.step``, and the rewards before clipping or any reward wrapper."""
        if self._atari_games and self._atari_games.recorder:
            return self.vector_env.step(self._actions), self._atari_games.recorder.raw_rewards
        if self._raw_reward_layer is None:
            outputs = self.vector_env.step(self._actions)
            return outputs, np.asarray(outputs[1])
        raw_rewards = np.zeros(self.num_envs)

        def step_and_record(step: Callable[[Any], tuple[Any, ...]], actions: Any) -> tuple[Any, ...]:
            outputs = step(actions)
            raw_rewards[:] += np.asarray(outputs[1])
            return outputs

        with Patches() as patches:
            patches.wrap(self._raw_reward_layer, "step", step_and_record)
            return self.vector_env.step(self._actions), raw_rewards

    def _finish_episode(
        self, index: int, observations: VecEnvObs, infos: list[Info], is_truncated: bool, is_game_over: bool
    ) -> bool:
        """Add SB3's keys for an episode's last step to ``infos[index]``. Return whether the env needs a reset."""
        info = infos[index]
        terminal_observation = info.pop("final_obs", None)
        is_reset = is_game_over and (
            terminal_observation is not None or self._autoreset_mode is AutoresetMode.SAME_STEP
        )
        if is_reset:
            if terminal_observation is None and is_truncated:
                raise ValueError(
                    f"{self.vector_env} has autoreset_mode=SAME_STEP and truncated an episode without "
                    'info["final_obs"], which is needed to bootstrap the return.'
                )
            del info["TimeLimit.truncated"]
            self.reset_infos[index] = info
            infos[index] = info = info.pop("final_info") if "final_info" in info else dict(info)
        if terminal_observation is None or not is_reset:
            info["terminal_observation"] = copy_row(observations, index)
        else:
            info["terminal_observation"] = map_leaves(lambda leaf: np.array(leaf)[()], terminal_observation)
        info["TimeLimit.truncated"] = is_truncated

        if not is_game_over:
            info.pop("episode", None)
            return False
        if not self._has_monitored_sub_envs:
            info["episode"] = {
                "r": round(float(self._episode_returns[index]), 6),
                "l": self._step_count - self._episode_start_steps[index],
                "t": round(time.time() - self._start_time, 6),
            }
        self._clear_episode_statistics(index)
        return not is_reset

    def _finish_autoreset_steps(self, step: VecEnvStepReturn, indices: list[int]) -> None:
        """Mark the steps in which the vector env ignored the action and reset the envs at ``indices``."""
        observations, rewards, dones, infos = step
        for index in indices:
            self.reset_infos[index] = infos[index]
            infos[index] = AutoresetStepInfo(
                {AUTORESET_KEY: True, "left_out": True, "TimeLimit.truncated": True},
                terminal_observation=copy_row(self._first_observations, index),
            )
            rewards[index], dones[index] = 0, True
            self._clear_episode_statistics(index)
        _copy_rows(observations, self._first_observations, indices)

    def _clear_episode_statistics(self, index: int) -> None:
        self._episode_returns[index], self._episode_start_steps[index] = 0, self._step_count

    def _reset_finished_envs(self, indices: list[int], observations: VecEnvObs) -> None:
        """Replace the terminal observations at ``indices`` with first observations, or with placeholders."""
        if self._supports_reset_mask:
            self._reset_subset(indices)
        elif len(indices) == self.num_envs:
            # Every env ignores its action, so the autoreset step can be taken now.
            first_observations, *_, batched_info = self.vector_env.step(self._actions)
            self._start_episodes(indices, first_observations, batched_info)
        _copy_rows(self._first_observations, observations, indices)

    def _reset_subset(self, indices: list[int]) -> VecEnvObs:
        observations, batched_info = reset_with_mask(self.vector_env, indices)
        self._start_episodes(indices, observations, batched_info)
        return observations

    def _reset_all(self, seed: int | None = None, options: dict[str, Any] | None = None) -> VecEnvObs:
        if self._pending_autoresets and has_stale_autoreset_flags(self.vector_layers[-1]):
            self._flush_autoreset_flags()
        observations, batched_info = self.vector_env.reset(seed=seed, options=options)
        self._first_observations = map_leaves(np.array, observations)
        self._start_episodes(list(range(self.num_envs)), observations, batched_info)
        self._is_full_reset_requested = False
        return map_leaves(np.array, observations)

    def _flush_autoreset_flags(self) -> None:
        """Step the workers that have a pending autoreset, which would otherwise run after the reset."""
        pipes = self.vector_layers[-1].parent_pipes
        for index in self._pending_autoresets:
            pipes[index].send(("step", None))
            pipes[index].recv()

    def _start_episodes(self, indices: list[int], observations: VecEnvObs, batched_info: Any) -> None:
        infos = split_infos(batched_info, self.num_envs)
        for index in indices:
            self.reset_infos[index] = infos[index]
            self._clear_episode_statistics(index)
        self._pending_autoresets = sorted(set(self._pending_autoresets).difference(indices))
        _copy_rows(observations, self._first_observations, indices)
        if self._atari_games:
            self._atari_games.record_reset(indices, infos)

    def _check_sub_env_monitors(self) -> bool:
        """Return whether the sub-environments report their own episodes. Warn if Atari's need to and do not."""
        if not (sub_envs := self._sub_envs):
            return False
        if sub_envs.has_wrapper(Monitor, [0])[0]:
            return True
        if sub_envs.has_wrapper(gym.wrappers.RecordEpisodeStatistics, [0])[0]:
            return self.get_attr("_stats_key", 0) == ["episode"]
        for wrapper_class in (EpisodicLifeEnv, ClipRewardEnv):
            if sub_envs.has_wrapper(wrapper_class, [0])[0]:
                warnings.warn(
                    f"The sub-environments have {wrapper_class.__name__} and no Monitor, so the logged returns are not "
                    "the game's scores. Pass wrappers=[Monitor, AtariWrapper].",
                    stacklevel=3,
                )
                break
        return False

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        images: Any = self.vector_env.render()
        return list(images)

    def has_attr(self, attr_name: str) -> bool:
        if self._sub_envs and self._sub_envs.has_attribute(attr_name):
            return True
        return any(hasattr(layer, attr_name) for layer in self.vector_layers)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of each sub-environment, or else that of the vector env, once per index."""
        index_list = list(self._get_indices(indices))
        if self._sub_envs and self._sub_envs.has_attribute(attr_name):
            return self._sub_envs.call_method(index_list, "get_wrapper_attr", attr_name)
        return [getattr(self._find_layer(attr_name), attr_name)] * len(index_list)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute on the layer that has it. One of the vector env itself is shared by all envs."""
        index_list, layer = list(self._get_indices(indices)), self._find_layer(attr_name)
        if self._sub_envs and (self._sub_envs.has_attribute(attr_name) or not hasattr(layer, attr_name)):
            self._sub_envs.call_method(index_list, "set_wrapper_attr", attr_name, value)
        elif len(set(index_list)) == self.num_envs:
            setattr(layer, attr_name, value)
        else:
            raise NotImplementedError(
                f"{attr_name!r} belongs to {type(layer).__name__} as a whole and cannot be set for indices={indices}."
            )

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each sub-environment, or else call that of the vector env once.

        :raises NotImplementedError: For ``"reset"`` if the vector env cannot reset the envs at ``indices`` alone
        """
        index_list = list(self._get_indices(indices))
        if method_name == "reset":
            return self._reset_by_request(index_list, *method_args, **method_kwargs)
        if self._sub_envs and self._sub_envs.has_attribute(method_name):
            results = self._sub_envs.call_method(index_list, method_name, *method_args, **method_kwargs)
        else:
            result = getattr(self._find_layer(method_name), method_name)(*method_args, **method_kwargs)
            results = [result[index] if method_name == "action_masks" else result for index in index_list]
        if method_name == "action_masks":
            # A terminal state may allow no action, and the action of an autoreset step is ignored.
            pending = set(self._pending_autoresets)
            results = [
                np.ones_like(mask) if index in pending else mask
                for index, mask in zip(index_list, results, strict=True)
            ]
        return results

    def _reset_by_request(self, indices: list[int], **reset_arguments: Any) -> list[tuple[Any, Info]]:
        is_full_reset = len(set(indices)) == self.num_envs
        if not is_full_reset and (reset_arguments or not self._supports_reset_mask):
            raise NotImplementedError(f"{self.vector_env} cannot reset only the envs at indices={indices}.")
        allow_early_reset(self, indices)
        observations = self._reset_all(**reset_arguments) if is_full_reset else self._reset_subset(indices)
        return [(copy_row(observations, index), self.reset_infos[index]) for index in indices]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Check the sub-environments for a wrapper. ``Monitor`` always counts, since this class does its job."""
        index_list = list(self._get_indices(indices))
        if wrapper_class is Monitor or self._sub_envs is None:
            return [wrapper_class is Monitor] * len(index_list)
        return self._sub_envs.has_wrapper(wrapper_class, index_list)

    def _find_layer(self, attr_name: str) -> VectorEnv:
        """Return the outermost layer that has the attribute, or else the base env."""
        return next((layer for layer in self.vector_layers if hasattr(layer, attr_name)), self.vector_layers[-1])


def _copy_rows(source: Any, destination: Any, indices: list[int]) -> None:
    if isinstance(destination, np.ndarray):
        for index in indices:
            destination[index] = source[index]
        return
    for key in destination if isinstance(destination, dict) else range(len(destination)):
        _copy_rows(source[key], destination[key], indices)
