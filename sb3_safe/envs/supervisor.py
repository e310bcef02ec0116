"""Keeps the envs of one worker running, by replacing an env or the whole process after a failure."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sb3_safe.core.health import NumericalError
from sb3_safe.envs.history import EnvHistory
from sb3_safe.envs.process import NO_TIMEOUT, Timeout, WorkerProcess
from sb3_safe.envs.shared import SharedBatch
from sb3_safe.envs.worker import Failure, MonitorLogs, Query, StepResult

_MAX_FAILED_RESTARTS = 5


class Supervisor:
    """Runs commands in one worker and recovers from its failures.

    Each ``submit_*`` method sends a command and returns a function that waits for it, so that workers run in parallel.

    :param start_worker: Starts a new process for these envs
    :param indices: The consecutive indices of these envs in the VecEnv
    :param batch: The memory that all workers share
    :param step_timeout: The limit for each step, reset and query of one env
    :param close_timeout: The limit for the ``close`` of one env
    :ivar unreported_failures: For each env whose restart no step has reported yet, the description of its failure
    :ivar unreported_losses: For each of these envs, the sentences from ``EnvHistory.record_restart``
    :ivar pending_queries: The (env index, query) pairs that ``submit_queries`` will send
    """

    def __init__(
        self,
        start_worker: Callable[[], WorkerProcess],
        indices: list[int],
        batch: SharedBatch,
        step_timeout: Timeout,
        close_timeout: Timeout,
    ) -> None:
        self._start_worker, self.indices, self._batch = start_worker, indices, batch
        self._step_timeout, self._close_timeout = step_timeout, close_timeout
        self.histories = {index: EnvHistory() for index in indices}
        self.unreported_failures: dict[int, str] = {}
        self.unreported_losses: dict[int, list[str]] = {}
        self.pending_queries: list[tuple[int, Query]] = []
        self._query_results: dict[int, list[Any]] = {}
        self.worker = start_worker()

    def submit_build(self) -> Callable[[], None]:
        """Construct the envs for the first time."""
        wait = self.worker.submit_command("build_env", self.indices, [({}, [])] * len(self.indices))

        def wait_for_build() -> None:
            for index, result in zip(self.indices, wait(), strict=True):
                if type(result) is Failure:
                    raise RuntimeError(f"Env {index} could not be built: its worker {result.description}")
                self.histories[index].build_result = result

        return wait_for_build

    def open_batch(self) -> None:
        """Map the shared batch in the worker."""
        [failure] = self.worker.submit_command("open_batch", self.indices[:1], [self._batch.layout])()
        if failure:
            self.worker.kill(failure.description)

    def submit_step(self, actions: Sequence[Any]) -> Callable[[], list[StepResult]]:
        """Step the envs. A restarted env is reset instead, because its action belongs to the previous episode."""
        if not self.unreported_failures:
            return self._submit_with_recovery("step", self.indices, actions[self.indices[0] : self.indices[-1] + 1], {})
        indices = [index for index in self.indices if index not in self.unreported_failures]
        return self._submit_with_recovery("step", indices, [actions[index] for index in indices], {})

    def submit_reset(
        self, seeds: Sequence[int | None], options: Sequence[dict[str, Any]]
    ) -> Callable[[], list[StepResult]]:
        """Reset the envs."""
        for index, history in self.histories.items():
            if seeds[index] is not None:
                history.seed_sequence = np.random.SeedSequence(seeds[index])
        arguments = [(seeds[index], options[index]) for index in self.indices]
        return self._submit_with_recovery("reset", self.indices, arguments, dict(enumerate(options)))

    def _submit_with_recovery(
        self, name: str, indices: list[int], arguments: Sequence[object], options: Mapping[int, object]
    ) -> Callable[[], list[StepResult]]:
        wait = self.worker.submit_command(name, indices, arguments, self._step_timeout)

        def wait_and_recover() -> list[StepResult]:
            replies, restarted_indices = wait(), list(self.unreported_failures) if name == "step" else []
            if not restarted_indices and Failure not in map(type, replies):
                return replies
            results = dict(zip(indices, replies, strict=True)) | self._reset_envs(restarted_indices, options)
            results |= self._restart_envs(_select_failures(results), options)
            return [results[index] for index in self.indices]

        return wait_and_recover

    def submit_queries(self) -> Callable[[], None]:
        """Send the pending queries as one message. If the worker terminates, they are sent to its replacement."""
        (indices, queries), self.pending_queries = zip(*self.pending_queries, strict=True), []
        command = "run_query", indices, queries, self._step_timeout
        wait = self.worker.submit_command(*command)

        def wait_and_recover() -> None:
            results, restart_count = wait(), 0
            while failure := self.worker.failure:
                if (restart_count := restart_count + 1) > _MAX_FAILED_RESTARTS:
                    raise _create_restart_error(indices[0], f"{failure.description} in {_describe_query(queries[0])}")
                self._restart_envs({indices[0]: failure}, {})
                results = self.worker.submit_command(*command)()
            self._query_results = {}
            for index, query, result in zip(indices, queries, results, strict=True):
                self._query_results.setdefault(index, []).append(result)
                if type(result) is not Failure:
                    self.histories[index].record_query(query, result)

        return wait_and_recover

    def pop_query_result(self, index: int) -> Any:
        """Return the result of an env's next query, or raise its error."""
        result = self._query_results[index].pop(0)
        if type(result) is not Failure:
            return result
        summary, _, traceback = result.description.partition("\n")
        error = pickle.loads(result.pickled_error) if result.pickled_error else RuntimeError(f"Env {index} {summary}")
        raise error from RuntimeError(f"In the worker of env {index}:\n{traceback}")

    def submit_close(self) -> Callable[[], list[str]]:
        """Close the envs and stop the worker. The returned function gives one message for each problem."""
        worker, timeout, submit_time = self.worker, self._close_timeout, time.monotonic()
        if worker.failure:
            return list
        # With one reply for each env, the results so far survive a timeout.
        waits = {index: worker.submit_command("close_env", [index], [None], timeout) for index in self.indices}
        worker.submit_command("exit", [], [])

        def wait_for_close() -> list[str]:
            failures = _select_failures({index: wait()[0] for index, wait in waits.items()})
            unclosed = [index for index, failure in failures.items() if failure is worker.failure]
            problems = [
                f"The close of env {index} {failure.description}"
                for index, failure in failures.items()
                if index not in unclosed
            ]
            if unclosed:
                problems.append(f"Envs {unclosed} were not closed: their worker {failures[unclosed[0]].description}.")
            elif not worker.wait_for_exit(timeout, submit_time):
                problems.append(f"The worker of envs {self.indices} did not exit within {timeout}, and was killed.")
            return problems

        return wait_for_close

    def _run_command(self, name: str, arguments: Mapping[int, object], timeout: Timeout) -> dict[int, Any]:
        results = self.worker.submit_command(name, list(arguments), list(arguments.values()), timeout)()
        return dict(zip(arguments, results, strict=True))

    def _reset_envs(self, indices: Sequence[int], options: Mapping[int, object]) -> dict[int, Any]:
        arguments = {index: (self.histories[index].draw_seed(), options.get(index)) for index in indices}
        return self._run_command("reset", arguments, self._step_timeout)

    def _restart_envs(self, failures: dict[int, Failure], options: Mapping[int, object]) -> dict[int, StepResult]:
        """Replace the envs that have failed, and return the results of their resets."""
        if self._batch.closed:
            raise ValueError("This SafeSubprocVecEnv is closed.")
        results: dict[int, Any] = {}
        logs: dict[int, MonitorLogs] = {}
        try:
            for attempt in range(1, _MAX_FAILED_RESTARTS + 1):
                if not failures and not self.worker.failure:
                    break
                self._discard_envs(failures, is_last_attempt=attempt == _MAX_FAILED_RESTARTS)
                if worker_failure := self.worker.failure:
                    failures = dict.fromkeys(self.indices, worker_failure) | failures
                    self.worker = self._start_worker()
                    self.open_batch()
                for index, failure in failures.items():
                    if index not in self.unreported_failures:
                        self.unreported_failures[index] = failure.description.rstrip()
                        self.unreported_losses[index] = self.histories[index].record_restart()
                    logs[index] = logs.get(index) or self.histories[index].read_monitor_logs()
                results |= self._rebuild_envs({index: logs[index] for index in failures}, options)
                failures = _select_failures(results)
            if failures:
                raise _create_restart_error(min(failures), failures[min(failures)].description)
        except BaseException:
            # Some envs are partly built, so the next call needs a new process. Their Monitors have truncated the files.
            self.worker.kill()
            for path, (_, content) in (item for files in logs.values() for item in files.items()):
                with suppress(OSError):
                    Path(path).write_bytes(content)
            raise
        return results

    def _discard_envs(self, failures: dict[int, Failure], is_last_attempt: bool) -> None:
        """Close the failed envs. A new process is more reliable, but is used only if it loses no other env's step."""
        replace_process = len(failures) == len(self.indices) or is_last_attempt
        timeout = min(self._close_timeout, self._step_timeout)
        self._run_command("close_env", dict.fromkeys(self.indices if replace_process else failures), timeout)
        if replace_process:
            self.worker.kill(f"was stopped because env {min(failures, default=None)} failed repeatedly")

    def _rebuild_envs(self, logs: dict[int, MonitorLogs], options: Mapping[int, object]) -> dict[int, Any]:
        """Construct and reset one env for each key of ``logs``. Return a ``StepResult`` or ``Failure`` for each."""
        arguments = {index: (logs[index], self.histories[index].get_restart_queries()) for index in logs}
        results = self._run_command("build_env", arguments, NO_TIMEOUT)
        built_indices = [index for index, result in results.items() if type(result) is not Failure]
        for index in built_indices:
            self.histories[index].build_result = results[index]
        return results | self._reset_envs(built_indices, options)


def _select_failures(results: dict[int, Any]) -> dict[int, Failure]:
    return {index: result for index, result in results.items() if type(result) is Failure}


def _describe_query(query: Query) -> str:
    name, data = query
    return f"env_method({data[0]!r})" if name == "env_method" else name


def _create_restart_error(index: int, description: str) -> NumericalError:
    return NumericalError(
        f"The worker of env {index} failed again after each of {_MAX_FAILED_RESTARTS} restarts. "
        f"The last one {description}"
    )
