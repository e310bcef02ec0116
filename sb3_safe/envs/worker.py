"""The code that runs in a worker process of ``SafeSubprocVecEnv``."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from multiprocessing.connection import Connection, wait
from numbers import Number
from time import monotonic
from typing import Any, NamedTuple, SupportsFloat

import cloudpickle
import numpy as np
import psutil
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import CloudpickleWrapper
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_safe.compat.patching import Patches
from sb3_safe.core.physics import FAULT_REPORT, step_with_physics_check, uses_mujoco
from sb3_safe.core.types import Env, EnvStep, Info
from sb3_safe.core.values import holds_only_scalars
from sb3_safe.core.wrappers import iterate_layers
from sb3_safe.envs.channel import Channel
from sb3_safe.envs.pickling import Snapshot, pack_result, unpack_arguments
from sb3_safe.envs.shared import Layout, SharedBatch

# The step's info, the reset's info, and the (observation, reward) if they did not fit the shared batch.
StepResult = tuple[Info, Info | None, tuple[Any, Any] | None]
# One of the commands that ``SubprocVecEnv`` sends, such as ``("get_attr", name)``.
Query = tuple[str, Any]
# The start time and content of ``Monitor`` files, by path.
MonitorLogs = dict[str, tuple[float, bytes]]

# Terminals and schedulers send these to all processes of a job. The parent handles them, and may need its envs.
_PARENT_SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")


class Failure(NamedTuple):
    """The result of a command that failed.

    :ivar description: A predicate such as "raised ValueError()". Any further lines are a traceback.
    :ivar pickled_error: The exception, if there is one and it can be pickled
    """

    description: str
    pickled_error: bytes | None = None


class BuildResult(NamedTuple):
    """What the parent needs to know in order to replace an env.

    :ivar monitor_start_times: The ``t_start`` of each ``Monitor``, by the path of its file
    :ivar stateful_class_names: The layers that have ``state_dict`` and ``load_state_dict``, outermost first
    """

    monitor_start_times: dict[str, float]
    stateful_class_names: list[str]


class _CommandHandler:
    """Owns the envs of a worker. Each public method executes one command for one env."""

    def __init__(self, env_fns: dict[int, CloudpickleWrapper], batch: SharedBatch) -> None:
        self._env_fns, self._batch = env_fns, batch
        self._envs: dict[int, Env] = {}
        self._open_envs: dict[int, Env] = {}

    def build_env(self, index: int, history: tuple[MonitorLogs, list[Query]]) -> BuildResult:
        """Construct an env, and apply the ``Monitor`` logs and the queries of the env that it replaces."""
        env, (logs, queries) = _patch_env(self._env_fns[index].var()), history
        if any(env.unwrapped is other.unwrapped for other in self._envs.values()):
            raise ValueError("Envs that share a worker need env_fns that return a new env on every call.")
        self._envs[index] = self._open_envs[index] = env
        result = BuildResult({}, [])
        if uses_mujoco(env):
            Patches().wrap(env, "step", partial(step_with_physics_check, env.unwrapped))
        for layer in iterate_layers(env):
            if isinstance(layer, Monitor):
                # Otherwise its "episode" entry would persist in an info dict that the env reuses.
                vars(layer.env)["step"] = partial(_step_and_copy_info, layer.env.step)
                result.monitor_start_times.update(_restore_monitor_log(layer, logs))
            if hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict"):
                result.stateful_class_names.append(type(layer).__name__)
        for query in queries:
            self.run_query(index, query)
        return result

    def open_batch(self, _: int, layout: Layout) -> None:
        self._batch.open(layout)

    def step(self, index: int, action: Any) -> tuple[object, ...]:
        env, batch = self._envs[index], self._batch
        batch.terminal_info_sizes[index] = 0
        observation, reward, terminated, truncated, info = env.step(action)
        info = _copy_info(info)
        info["TimeLimit.truncated"] = truncated and not terminated
        if not (terminated or truncated):
            return info, None, batch.write_row(index, observation, reward, False)
        info["terminal_observation"] = observation
        # The reset may write into the same arrays.
        terminal_info, reward = Snapshot(info), copy(reward)
        if terminated or FAULT_REPORT not in info:
            self._save_terminal_step(index, reward, info, terminal_info)
        batch.call_start_times[index] = monotonic()
        observation, reset_info = env.reset()
        return terminal_info, reset_info, batch.write_row(index, observation, reward, True)

    def _save_terminal_step(self, index: int, reward: SupportsFloat, info: Info, snapshot: Snapshot) -> None:
        """Preserve the step, in case the automatic reset or another env of this worker fails before the reply."""
        if self._batch.save_terminal_step(index, reward, snapshot.pickled) or info["TimeLimit.truncated"]:
            return
        # The info is too large. After a termination no value is bootstrapped, so the observation is not needed.
        scalars = {
            key: value for key, value in info.items() if isinstance(value, (Number, np.bool_)) or key == "episode"
        }
        self._batch.save_terminal_step(index, reward, pack_result(scalars))

    def reset(self, index: int, arguments: tuple[int | None, dict[str, Any] | None]) -> StepResult:
        seed, options = arguments
        observation, info = self._envs[index].reset(seed=seed, **({"options": options} if options else {}))
        return {}, info, self._batch.write_row(index, observation, 0.0, True)

    def run_query(self, index: int, query: Query) -> Any:
        env = self._envs[index]
        match query:
            case "env_method", (name, args, kwargs):
                return env.get_wrapper_attr(name)(*args, **kwargs)
            case "get_attr", name:
                return env.get_wrapper_attr(name)
            case "has_attr", name:
                with suppress(AttributeError):
                    env.get_wrapper_attr(name)
                    return True
                return False
            case "set_attr", (name, value):
                return setattr(env, name, value)
            case "is_wrapped", wrapper:
                return is_wrapped(env, wrapper)
            case "render", _:
                return env.render()
            case "get_spaces", _:
                return env.observation_space, env.action_space
            case "restart_hook", (function, argument):
                return function.var(env, argument)
        raise NotImplementedError(f"SafeSubprocVecEnv's remotes do not accept {query[0]!r}. Use env_method.")

    def close_env(self, index: int, _: None) -> None:
        """Close an env, unless it is closed already or was never built."""
        if (env := self._open_envs.pop(index, None)) is not None:
            env.close()


def run_worker(
    pipe: Connection,
    parent_pipe: Connection,
    use_descriptor: bool,
    env_fns: dict[int, CloudpickleWrapper],
    batch: SharedBatch,
) -> None:
    """Execute commands until "exit" arrives. Each reply has the command's id and one result for each of its envs."""
    parent_pipe.close()
    # Unlike SIG_IGN, a handler is not inherited across exec. On Windows it would interrupt the read from the pipe.
    handler = signal.SIG_IGN if sys.platform == "win32" else lambda *_: None
    for name in _PARENT_SIGNAL_NAMES:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), handler)
    _exit_with_parent()
    commands, channel = _CommandHandler(env_fns, batch), Channel(pipe, use_descriptor)
    with suppress(EOFError, ConnectionError):
        while message := channel.receive():
            command_id, name, indices, payload = pickle.loads(message)
            if name == "exit":
                break
            command, arguments, results = getattr(commands, name), None, []
            for position, index in enumerate(indices):
                batch.call_start_times[index], batch.is_running[index] = monotonic(), True
                try:
                    arguments = unpack_arguments(payload) if arguments is None else arguments
                    result = command(index, arguments[position])
                    # The next env may mutate the same objects.
                    if position + 1 < len(indices) and not (name == "step" and _is_unaliased(*result)):
                        result = Snapshot(result)
                    results.append(result)
                except Exception as error:
                    results.append(_create_failure(error))
                batch.is_running[index] = False
            try:
                reply = pack_result((command_id, results))
            except Exception as error:  # All results but the last are known to be picklable.
                reply = pack_result((command_id, [*results[:-1], _create_failure(error)]))
            channel.send(reply)


def _is_unaliased(info: object, reset_info: object, overflow: object) -> bool:
    """Return whether a ``StepResult`` shares no mutable object with its env."""
    return overflow is None and reset_info is None and holds_only_scalars(info)


def _create_failure(error: Exception) -> Failure:
    pickled_error = None
    with suppress(Exception):
        cloudpickle.loads(candidate := cloudpickle.dumps(error))
        pickled_error = candidate
    return Failure(f"raised {error!r}\n{''.join(traceback.format_exception(error))}", pickled_error)


def _copy_info(info: Info) -> Info:
    return info.copy() if type(info) is dict else copy(info)


def _step_and_copy_info(step: Callable[[object], EnvStep], action: object) -> EnvStep:
    observation, reward, terminated, truncated, info = step(action)
    return observation, reward, terminated, truncated, _copy_info(info)


def _restore_monitor_log(monitor: Monitor, logs: MonitorLogs) -> dict[str, float]:
    """Rewrite the rows that a new ``Monitor`` has just truncated. Return ``{path: start time}`` for its file."""
    if monitor.results_writer is None:
        return {}
    file: Any = monitor.results_writer.file_handler
    path = os.path.abspath(file.name)
    if path in logs:
        monitor.t_start, content = logs[path]
        file.seek(0)
        file.truncate()
        file.write(content.decode(file.encoding))
        file.flush()
    return {path: monitor.t_start}


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process exists and is not a zombie."""
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _exit_with_parent() -> None:
    """Arrange for this process to terminate when its parent does."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        import fcntl

        # The kernel sends a fatal SIGIO when the parent's end closes, even if an env holds the GIL in C code.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)

    def poll_parent() -> None:
        # Under fork, the parent's other children also hold that end open.
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent.pid)
            while is_alive(process) and not wait([parent.sentinel], timeout=0.5):
                pass
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
