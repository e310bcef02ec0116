"""The parent's handle to one worker process, which may exit or hang at any time."""

from __future__ import annotations

import math
import pickle
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import psutil
from stable_baselines3.common.vec_env import CloudpickleWrapper

from sb3_safe.envs.channel import Channel
from sb3_safe.envs.pickling import pack_arguments
from sb3_safe.envs.shared import SharedBatch
from sb3_safe.envs.worker import Failure, is_alive, run_worker

_POLL_SECONDS = 0.1
_JOIN_SECONDS = 5.0


class Timeout(NamedTuple):
    """The time limit for one call of one env, and the name of the argument that sets it. Ordered by ``seconds``."""

    seconds: float
    name: str

    def __str__(self) -> str:
        return f"{self.name}={self.seconds:g} s"


NO_TIMEOUT = Timeout(math.inf, "")


class WorkerProcess:
    """Starts a worker, sends it commands and waits for their results.

    :ivar failure: Why the process has terminated, once that is known
    """

    def __init__(self, context: BaseContext, env_fns: dict[int, CloudpickleWrapper], batch: SharedBatch) -> None:
        self._indices, self._batch, self._last_command_id = list(env_fns), batch, 0
        self._replies: dict[int, list[Any]] = {}
        self._pending_timeouts: dict[int, Timeout] = {}
        self.failure: Failure | None = None
        batch.is_running[self._indices] = False
        (pipe, worker_pipe), use_descriptor = context.Pipe(), hasattr(select, "poll")
        self._channel = Channel(pipe, use_descriptor)
        arguments = (worker_pipe, pipe, use_descriptor, env_fns, batch)
        self.process = context.Process(target=run_worker, args=arguments, daemon=True)  # type: ignore[attr-defined]
        self.process.start()
        worker_pipe.close()
        # Process.is_alive is unreliable: a signal to the process group kills the fork server, and multiprocessing
        # then reports every worker as dead.
        self._handle: psutil.Process | None = None
        with suppress(psutil.NoSuchProcess):
            self._handle = psutil.Process(self.process.pid)

    def submit_command(
        self, name: str, indices: Sequence[int], arguments: Sequence[object], timeout: Timeout = NO_TIMEOUT
    ) -> Callable[[], list[Any]]:
        """Send a command, and return a function that waits for one result or ``Failure`` for each env.

        :param name: A method of the worker's command handler, or "exit"
        :param indices: The envs for which it runs
        :param arguments: One argument for each of these envs
        :param timeout: The worker is killed if a single call of an env takes longer
        """
        payload = pack_arguments(arguments)
        self._last_command_id += 1
        self._pending_timeouts[self._last_command_id] = timeout
        try:
            self._channel.send(pickle.dumps((self._last_command_id, name, indices, payload), 5))
        except OSError:
            self._record_exit()
        return partial(self._wait_for_reply, self._last_command_id, len(indices), timeout, time.monotonic())

    def _wait_for_reply(self, command_id: int, env_count: int, timeout: Timeout, submit_time: float) -> list[Any]:
        """Replies have ids, because after a Ctrl-C the replies to earlier commands are still pending."""
        has_exited = False
        while command_id not in self._replies and not self.failure:
            try:
                reply = self._channel.receive(_POLL_SECONDS)
            except (EOFError, OSError):
                self._record_exit()
                break
            if reply:
                reply_id, results = pickle.loads(reply)
                self._replies[reply_id] = results
                del self._pending_timeouts[reply_id]
            elif has_exited:
                self._record_exit()
            elif not self._is_alive():
                # Poll once more, in case it replied just before it exited.
                has_exited = True
            else:
                # The worker may still be executing an earlier command, which has its own timeout.
                limit = min(timeout, next(iter(self._pending_timeouts.values())))
                if self._get_call_duration(submit_time) > limit.seconds:
                    self.kill(f"hung for more than {limit}")
        if command_id not in self._replies:
            return [self.failure] * env_count
        return self._replies.pop(command_id)

    def _get_call_duration(self, submit_time: float) -> float:
        """Return the seconds since the worker's latest call of an env started, but at most since ``submit_time``."""
        start_time = max(submit_time, float(self._batch.call_start_times[self._indices].max()))
        return time.monotonic() - start_time

    def _is_alive(self) -> bool:
        return self._handle is not None and is_alive(self._handle)

    def _record_exit(self) -> None:
        self.process.join(1)
        exit_code = self.process.exitcode
        if name := next((number.name for number in signal.Signals if -number == exit_code), None):
            return self.kill(f"was killed by {name} (exit code {exit_code})")
        self.kill("closed its pipe" if exit_code is None else f"exited with exit code {exit_code}")

    def wait_for_exit(self, timeout: Timeout, start_time: float) -> bool:
        """Wait until the process exits, for at most ``timeout`` from ``start_time``. Return whether it has exited."""
        while self._is_alive():
            if self._get_call_duration(start_time) > timeout.seconds:
                return False
            time.sleep(0.005)
        return True

    def kill(self, reason: str = "was stopped") -> None:
        """Kill the process and its descendants, such as a simulator. ``reason`` becomes the ``failure``."""
        running_indices = [index for index in self._indices if self._batch.is_running[index]]
        if running_indices and len(self._indices) > 1:
            reason = f"{reason} (in env {running_indices[0]})"
        self.failure = self.failure or Failure(reason)
        with suppress(psutil.Error):
            for process in [self._handle, *self._handle.children(recursive=True)] if self._handle else []:
                with suppress(psutil.Error):
                    process.kill()
        self.process.join(_JOIN_SECONDS)
        self._channel.close()
