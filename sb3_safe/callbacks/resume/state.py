"""Writes the state of a run into a checkpoint, and restores it into a newly built model.

Apart from the model's zip and SB3's replay buffer, the state consists of built-in types, arrays and tensors, so that
renaming a class of this package never makes a checkpoint unreadable.
"""

from __future__ import annotations

import base64
import io
import pickle
import random
import sys
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.save_util import load_from_zip_file, recursive_setattr
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.algorithms.base import SafeAlgorithm
from sb3_safe.algorithms.runtime import derive_seed, get_runtime
from sb3_safe.checkpoint.pickles import unpickle
from sb3_safe.checkpoint.resume.attributes import AttributeTracker, ChangedAttributes, Key
from sb3_safe.checkpoint.resume.env_state import EnvStates, set_env_states
from sb3_safe.checkpoint.resume.identity import SCHEDULES, describe_action_noise
from sb3_safe.checkpoint.resume.migrations import migrate_state, read_model_data
from sb3_safe.checkpoint.resume.planning import Plan
from sb3_safe.checkpoint.resume.replay import read_replay_buffer, write_replay_buffer
from sb3_safe.compat.library_code import is_sb3_class
from sb3_safe.compat.patching import Patches
from sb3_safe.core.callbacks import walk_callbacks
from sb3_safe.core.types import StateDict
from sb3_safe.core.values import iterate_running_statistics
from sb3_safe.core.wrappers import iterate_layers
from sb3_safe.guards import preflight
from sb3_safe.normalization.gymnasium_wrappers import get_normalizer_states, set_normalizer_states

# The model's attributes that describe the process or its episodes in flight, not the run.
_TRANSIENT_NAMES = {
    *("distributed", "seed", "start_time", "n_envs", "verbose", "tensorboard_log", "action_noise"),
    *("_total_timesteps", "_num_timesteps_at_start", "_last_obs", "_last_original_obs", "_last_episode_starts"),
    *("_last_lstm_states", "observation_space", "action_space"),
}
_COUNTER_NAMES = {"num_timesteps", "_n_updates", "_episode_num", "_n_calls", "_current_progress_remaining"}
_EPISODE_BUFFER_NAMES = {"ep_info_buffer", "ep_success_buffer"}
_SCHEDULE_NAMES = (*SCHEDULES, "learning_rate")
_CALLBACK_REFERENCE_NAMES = {"model", "parent", "locals", "globals", "verbose", "_call"}
_CALLBACK_COUNTER_NAMES = {"n_calls", "num_timesteps"}
_SB3_CALLBACK_SCALAR_NAMES = {*_CALLBACK_COUNTER_NAMES, "best_mean_reward", "last_mean_reward", "last_time_trigger"}
_BUFFER_SETTINGS = {"gamma", "n_steps", "replay_buffer_kwargs"}


def get_named_callbacks(root: BaseCallback) -> dict[str, BaseCallback]:
    """Name each callback by its class and its position among those of that class."""
    counts: Counter[str] = Counter()
    callbacks = {}
    for callback in walk_callbacks(root):
        counts[type(callback).__name__] += 1
        callbacks[f"{type(callback).__name__} {counts[type(callback).__name__]}"] = callback
    return callbacks


def is_user_defined(callback: BaseCallback) -> bool:
    """Return whether a callback's class is from neither SB3 nor this package."""
    return not (is_sb3_class(type(callback)) or type(callback).__module__.startswith("sb3_safe."))


class RunState:
    """The state of a model, its envs and its callbacks, during one call of ``learn``.

    :param changed: The attributes that training is known to change. The owner ``"schedules"`` has the schedules.
    :ivar env_states: The last states that the envs of each rank returned. After a failure, the envs may be gone.
    :ivar restored: What :meth:`restore` has restored
    :ivar unrestored_keys: The attributes that training had changed and that were not restored
    """

    def __init__(self, model: SafeAlgorithm, callbacks: Mapping[str, BaseCallback], changed: ChangedAttributes) -> None:
        self._model, self._runtime, self._callbacks, self._changed = model, get_runtime(model), callbacks, changed
        changed.keys |= {("model", name) for name in _COUNTER_NAMES}
        torch_names = {name.partition(".")[0] for names in model._get_torch_save_params() for name in names}
        ignored_names = dict.fromkeys(callbacks, _CALLBACK_REFERENCE_NAMES)
        ignored_names["model"] = {
            *_TRANSIENT_NAMES,
            *_EPISODE_BUFFER_NAMES,
            *torch_names,
            *model._excluded_save_params(),
        }
        # These are restored separately, so a reference to one of them stays valid.
        shared: list[object] = [model, *model.policy.modules(), *model.policy.parameters(), model.health]
        shared += [*self._runtime.weights.get_optimizers().values(), model.action_space, model.action_noise]
        shared += [getattr(model, name, None) for name in ("replay_buffer", "rollout_buffer")]
        shared += [layer for env in getattr(model.env.unwrapped, "envs", ()) for layer in iterate_layers(env)]  # type: ignore[union-attr]
        self.attributes = AttributeTracker({"model": model, **callbacks}, ignored_names, changed, shared)
        self.env_states: list[EnvStates] = []
        self.restored: list[str] = []
        self.unrestored_keys: list[Key] = []
        self._initial_schedules: dict[str, object] = {}
        self._initial_noise = describe_action_noise(model)
        self._stored: StateDict = {}
        self._skipped_keys: set[Key] = set()

    def start(self) -> None:
        """Call this after ``on_training_start``, which may have reset the callbacks, to restore them again."""
        self.attributes.start()
        self._initial_schedules = {name: vars(self._model).get(name) for name in _SCHEDULE_NAMES}
        if self._stored:
            self._restore_attributes()
            for name in self._get_stateful_callback_names():
                self._callbacks[name].load_state_dict(self._stored["own_state"][name])  # type: ignore[attr-defined]

    def _get_envs(self) -> dict[str, VecEnv]:
        envs = {name: each.eval_env for name, each in self._callbacks.items() if isinstance(each, EvalCallback)}
        return {"model": self._model.env, **envs}  # type: ignore[dict-item]

    def read_normalizers(self) -> None:
        """Fetch the statistics of Gymnasium's normalizers from the envs' workers, for the next :meth:`write`."""
        for env in self._get_envs().values():
            get_normalizer_states(env)

    def write(self, directory: Path, is_stopped: bool, log_state: StateDict, include_model: bool = True) -> None:
        """Write a checkpoint's files, with the attributes as they were at the last ``attributes.mark``.

        :param is_stopped: Whether a callback has stopped training since. The current attributes are then written too.
        :param include_model: Whether to write the zip and the replay buffer
        :raises NumericalError: If the weights, the statistics or the replay buffer are not finite
        """
        model, buffer = self._model, getattr(self._model, "replay_buffer", None)
        preflight.check_normalization(model.get_vec_normalize_env())
        final_attributes = self.attributes.get_changed_values(at_mark=False)[0] if is_stopped else None
        attributes, unrestorable_keys = self.attributes.get_changed_values(at_mark=True)
        if include_model:
            with (directory / "model.zip").open("wb") as file, Patches() as patches:
                for name in _COUNTER_NAMES & attributes["model"].keys():
                    patches.set(model, name, attributes["model"][name])
                model.save(file)
        for name, schedule in self._initial_schedules.items():
            if vars(model).get(name) is not schedule:
                self._changed.keys.add(("schedules", name))
        if describe_action_noise(model) != self._initial_noise:
            unrestorable_keys.append(("model", "action_noise"))
        statistics = iterate_running_statistics(model.get_vec_normalize_env())
        state = {
            "python": sys.version_info[:2],
            "random": (random.getstate(), np.random.get_state(), th.get_rng_state().numpy()),
            "cuda_random": th.cuda.get_rng_state(model.device).numpy() if model.device.type == "cuda" else None,
            "action_random": model.action_space.np_random.bit_generator.state,
            "health": model.health.state_dict(),
            "screen": self._runtime.env_guard and self._runtime.env_guard.state_dict(),
            "stop_reasons": list(self._runtime.episodes.reasons),
            "normalization": {label: vars(moments) for label, moments in statistics},
            "normalizers": {
                name: get_normalizer_states(env, query_workers=False) for name, env in self._get_envs().items()
            },
            "attributes": attributes,
            "final_attributes": final_attributes,
            "rebound": sorted(self._changed.rebound),
            "unrestorable": list(filter(self._is_reportable, unrestorable_keys)),
            "schedules": sorted(name for owner, name in self._changed.keys if owner == "schedules"),
            "own_state": {
                name: each.state_dict() for name, each in self._callbacks.items() if hasattr(each, "state_dict")
            },
            "envs": self.env_states,
            **log_state,
        }
        with (directory / "state.pkl").open("wb") as file:
            pickle.dump(state, file, protocol=5)
        if buffer is not None and include_model:
            self._runtime.replay.check(buffer, again=True)
            write_replay_buffer(directory, buffer)

    def _is_reportable(self, key: Key) -> bool:
        owner, name = key
        if owner == "model":
            return name not in _SCHEDULE_NAMES and name != "exploration_schedule"
        callback = self._callbacks[owner]
        return is_user_defined(callback) and not (hasattr(callback, "state_dict") or hasattr(type(callback), name))

    def restore(self, directory: Path, plan: Plan, rank: int) -> StateDict:
        """Restore a checkpoint, and return the content of its ``state.pkl``.

        :param rank: The checkpoint has the random streams and faults of rank 0. Any other rank gets new streams.
        """
        model, has_model = self._model, (directory / "model.zip").exists()
        model_data = read_model_data(directory) if has_model else {}
        state = self._stored = unpickle(io.BytesIO((directory / "state.pkl").read_bytes()))
        migrate_state(state, model_data, vars(model))
        if plan.finished and state["final_attributes"]:
            state["attributes"] = state["final_attributes"]
        changed_names = plan.changed_names | {name for name, key in SCHEDULES.items() if key in plan.changed_names}
        stop_keys = self._get_stop_condition_keys(plan.stopping_callbacks)
        self._skipped_keys = {*stop_keys, *(("model", name) for name in changed_names)}
        self._changed.rebound.update(state["rebound"])
        self._changed.keys.update(state["unrestorable"])
        self.unrestored_keys = [*state["unrestorable"], *(() if plan.finished else stop_keys)]
        self._restore_zip_data(model_data, changed_names)
        if has_model:
            self._restore_tensors(directory, changed_names)
        self.restored += ["counters", "random streams"]
        self._restore_attributes()
        for name in self._get_stateful_callback_names():
            # For a callback whose on_training_start uses its state. One that is not ready yet gets it in start.
            with suppress(Exception):
                self._callbacks[name].load_state_dict(state["own_state"][name])  # type: ignore[attr-defined]
        self._restore_guards(rank)
        self._restore_normalization()
        buffer, keeps_settings = getattr(model, "replay_buffer", None), bool(_BUFFER_SETTINGS & changed_names)
        if buffer is not None and read_replay_buffer(directory, buffer, keeps_settings):
            self.restored.append("replay buffer")
        for name, callback in self._callbacks.items():
            if state["attributes"].get(name, {}).keys() - _CALLBACK_COUNTER_NAMES or name in state["own_state"]:
                self.restored.append(type(callback).__name__)
        self.env_states = state["envs"]
        if self.env_states:
            self.restored += set_env_states(self._get_envs()["model"], self.env_states[rank % len(self.env_states)])
        self._start_new_episodes(rank)
        return state

    def _get_stop_condition_keys(self, stopping_callbacks: Collection[str]) -> list[Key]:
        """Return all their attributes but histories. A restored flag, countdown or deadline would stop every rerun."""
        return [
            (owner, name)
            for owner in stopping_callbacks
            for name, value in self._stored["attributes"].get(owner, {}).items()
            if not (isinstance(value, (list, deque, np.ndarray)) and _get_length(value) > 1)
            and name not in _SB3_CALLBACK_SCALAR_NAMES
            and owner in self._callbacks
            and vars(self._callbacks[owner]).get(name) is not value
        ]

    def _get_stateful_callback_names(self) -> list[str]:
        return [name for name in self._stored["own_state"] if hasattr(self._callbacks.get(name), "load_state_dict")]

    def _restore_zip_data(self, model_data: Mapping[str, Any], changed_names: set[str]) -> None:
        schedule_names = {*self._stored["schedules"]} - changed_names
        if self._stored["python"] != sys.version_info[:2]:
            # Code that another Python version has pickled can crash the interpreter.
            self.unrestored_keys += [("model", name) for name in sorted(schedule_names & SCHEDULES.keys())]
            schedule_names = set()
        self._changed.keys |= {("schedules", name) for name in schedule_names}
        names = {*_EPISODE_BUFFER_NAMES, *schedule_names, "_average_weights"} & model_data.keys()
        values = {name: _decode_zip_entry(model_data[name]) for name in names}
        self._stored["functions"] = {name: values.pop(name) for name in schedule_names & names}
        self._stored["zip_values"] = values

    def _restore_attributes(self) -> None:
        vars(self._model).update(self._stored["functions"])
        self.attributes.restore(self._stored["attributes"], self._skipped_keys)

    def _restore_tensors(self, directory: Path, changed_names: Collection[str]) -> None:
        model = self._model
        _, parameters, variables = load_from_zip_file(directory / "model.zip", load_data=False, device=model.device)
        for name, optimizer in self._runtime.weights.get_optimizers().items():
            stored_groups: Any = parameters[name]["param_groups"]  # type: ignore[index]
            for stored_group, group in zip(stored_groups, optimizer.param_groups, strict=False):
                stored_group |= {key: value for key, value in group.items() if f"{name}'s {key}" in changed_names}
        model.set_parameters(parameters)
        for name, tensor in (variables or {}).items():
            if name != "ent_coef_tensor" or "ent_coef" not in changed_names:
                recursive_setattr(model, f"{name}.data", tensor.data)
        self._runtime.update.take_state(self._stored["zip_values"])
        vars(model).update(self._stored["zip_values"])
        self._runtime.updates.take_snapshot()
        self.restored += ["weights", "optimizers"]

    def _restore_guards(self, rank: int) -> None:
        state, runtime = self._stored, self._runtime
        runtime.health.load_state_dict({**state["health"], **({"counts": {}, "recent": []} if rank else {})})
        if state.get("screen") and runtime.env_guard:
            runtime.env_guard.load_state_dict(state["screen"])
        runtime.episodes.reasons.clear()
        runtime.episodes.reasons.extend(state["stop_reasons"])

    def _restore_normalization(self) -> None:
        for label, moments in iterate_running_statistics(self._model.get_vec_normalize_env()):
            vars(moments).update(self._stored["normalization"][label])
            self.restored.append("VecNormalize")
        for name, env in self._get_envs().items():
            if states := self._stored["normalizers"].get(name):
                set_normalizer_states(env, states)
                self.restored.append("Gymnasium's normalizers")

    def _start_new_episodes(self, rank: int) -> None:
        model, state = self._model, self._stored
        env, normalizer = self._get_envs()["model"], model.get_vec_normalize_env()
        if rank:
            model.set_random_seed(derive_seed(model.seed or np.random.randint(2**31), model.num_timesteps, rank))
        elif model.seed is not None:
            # The script's own seed would repeat the run's first episodes.
            env.seed(derive_seed(model.seed, model.num_timesteps))
        self._runtime.abandon_episodes()
        with Patches() as patches:
            if normalizer:
                patches.set(normalizer, "training", False)
            model._last_obs = env.reset()  # type: ignore[assignment]
        model._last_episode_starts = np.ones(env.num_envs, dtype=bool)
        if normalizer:
            model._last_original_obs = normalizer.get_original_obs()
        if rank:
            return
        python_state, numpy_state, torch_state = state["random"]
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        th.set_rng_state(th.from_numpy(torch_state))
        if state["cuda_random"] is not None and model.device.type == "cuda":
            th.cuda.set_rng_state(th.from_numpy(state["cuda_random"]), model.device)
        model.action_space.np_random.bit_generator.state = state["action_random"]


def _get_length(sequence: Sized) -> int:
    return sequence.size if isinstance(sequence, np.ndarray) else len(sequence)


def _decode_zip_entry(entry: Any) -> Any:
    """Return the value of one attribute in a zip's ``data``."""
    pickled = isinstance(entry, dict) and entry.get(":serialized:")
    return unpickle(io.BytesIO(base64.b64decode(pickled))) if pickled else entry
