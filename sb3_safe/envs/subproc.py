"""A ``SubprocVecEnv`` whose workers can run several envs each, and are restarted if they raise, exit or hang."""

from __future__ import annotations

import math
import multiprocessing
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import CloudpickleWrapper, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn
from stable_baselines3.common.vec_env.subproc_vec_env import _stack_obs

from sb3_safe.compat.patching import Patch
from sb3_safe.core.arguments import require_callable, require_number, require_positive_integer
from sb3_safe.core.env_restart import RestartHook
from sb3_safe.core.health import FaultWarning, warn
from sb3_safe.core.physics import FAULT_REPORT
from sb3_safe.core.trees import copy_row
from sb3_safe.core.types import Env, Info
from sb3_safe.envs.process import Timeout, WorkerProcess
from sb3_safe.envs.shared import SharedBatch, get_layout
from sb3_safe.envs.supervisor import Supervisor
from sb3_safe.envs.worker import Query, StepResult


class _Remote(NamedTuple):
    """Emulates the pipe to one env for ``SubprocVecEnv``'s queries. The first ``recv`` sends all pending queries."""

    env_index: int
    supervisor: Supervisor
    all_supervisors: list[Supervisor]

    def send(self, query: Query) -> None:
        self.supervisor.pending_queries.append((self.env_index, query))

    def recv(self) -> Any:
        if self.supervisor.pending_queries:
            for wait in [each.submit_queries() for each in self.all_supervisors if each.pending_queries]:
                wait()
        return self.supervisor.pop_query_result(self.env_index)


def _create_timeout(name: str, seconds: float | None) -> Timeout:
    if seconds is None:
        return Timeout(math.inf, name)
    require_number(name, seconds, finite=False)
    return Timeout(float(seconds), name)


def _stop_workers(supervisors: list[Supervisor], batch: SharedBatch) -> None:
    try:
        waits = [supervisor.submit_close() for supervisor in supervisors]
        problems = [problem.rstrip() for wait in waits for problem in wait()]
    finally:
        for supervisor in supervisors:
            supervisor.worker.kill()
        batch.close()
    if problems:
        warn(
            "\n".join(["SafeSubprocVecEnv.close: the output of some envs may be incomplete.", *problems]),
            RuntimeWarning,
        )


class SafeSubprocVecEnv(SubprocVecEnv):
    """SB3's ``SubprocVecEnv`` over shared memory. An env that raises, exits or hangs is reported and restarted.

    Each restart is a ``worker`` fault. The new env gets a new seed, the values from ``set_attr``, and the last
    ``state_dict`` of the old one. No worker outlives its parent.

    :param env_fns: Functions that construct the envs
    :param start_method: As for ``SubprocVecEnv``
    :param step_timeout: The seconds after which one step, reset or other call of one env counts as hung.
        By default there is no limit.
    :param close_timeout: The seconds after which the ``close`` of one env counts as hung. Its worker is then killed,
        with a warning. None sets no limit.
    :param n_workers: The number of processes that share the envs. One for each core is fastest. By default each env
        has its own.
    """

    def __init__(
        self,
        env_fns: list[Callable[[], Env]],
        start_method: str | None = None,
        *,
        step_timeout: float | None = None,
        close_timeout: float | None = 60.0,
        n_workers: int | None = None,
    ) -> None:
        timeouts = _create_timeout("step_timeout", step_timeout), _create_timeout("close_timeout", close_timeout)
        if n_workers is not None:
            require_positive_integer("n_workers", n_workers)
        if not (hasattr(env_fns, "__len__") and len(env_fns)):
            raise ValueError(f"env_fns must be a non-empty list of functions that return an env, not {env_fns!r}.")
        for index, env_fn in enumerate(env_fns):
            require_callable(f"env_fns[{index}]", env_fn)
        start_methods = multiprocessing.get_all_start_methods()
        if start_method is None:
            start_method = "forkserver" if "forkserver" in start_methods else "spawn"
        context, env_count = multiprocessing.get_context(start_method), len(env_fns)
        self.waiting = self.closed = self._has_warned = False
        self._batch = batch = SharedBatch(None, env_count)
        self._supervisors: list[Supervisor] = []
        self._step_waits: list[Callable[[], list[StepResult]]] = []
        self._observations: VecEnvObs | None = None
        self._reported_losses: set[str] | None = None
        # At exit this runs before multiprocessing joins its daemon processes, which ignore its SIGTERM.
        self._finalizer = Finalize(self, _stop_workers, (self._supervisors, batch), exitpriority=10)
        try:
            for indices in np.array_split(range(env_count), min(n_workers or env_count, env_count)):
                functions = {index: CloudpickleWrapper(env_fns[index]) for index in indices.tolist()}
                start_worker = partial(WorkerProcess, context, functions, batch)
                self._supervisors.append(Supervisor(start_worker, list(functions), batch, *timeouts))
            for wait in [supervisor.submit_build() for supervisor in self._supervisors]:
                wait()
            self.remotes: Any = [
                _Remote(index, each, self._supervisors) for each in self._supervisors for index in each.indices
            ]
            self.remotes[0].send(("get_spaces", None))
            observation_space, action_space = self.remotes[0].recv()
            batch.open(get_layout(observation_space))
            for supervisor in self._supervisors:
                supervisor.open_batch()
            VecEnv.__init__(self, env_count, observation_space, action_space)
        except BaseException:
            self._finalizer()
            raise

    @property
    def processes(self) -> list[BaseProcess]:  # type: ignore[override]
        """The current process of each worker."""
        return [supervisor.worker.process for supervisor in self._supervisors]

    def _get_target_remotes(self, indices: VecEnvIndices) -> list[Any]:
        # An error or a Ctrl-C may have left some queries unsent.
        for supervisor in self._supervisors:
            supervisor.pending_queries.clear()
        return super()._get_target_remotes(indices)

    def _set_restart_hook(self, key: str, function: RestartHook | None, arguments: Sequence[object]) -> None:
        """Implement :func:`~sb3_safe.core.env_restart.set_restart_hook`."""
        for supervisor in self._supervisors:
            for index, history in supervisor.histories.items():
                if function is not None and index < len(arguments):
                    history.set_hook(key, function, arguments[index])
                else:
                    history.remove_hook(key)

    def reset(self) -> VecEnvObs:
        self.waiting = False
        waits = [supervisor.submit_reset(self._seeds, self._options) for supervisor in self._supervisors]
        observations = self._collect_results(waits)[0]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        if len(actions) != self.num_envs:
            raise ValueError(f"Got {len(actions)} actions for {self.num_envs} envs.")
        self._batch.terminal_info_sizes.fill(0)
        self._step_waits = [supervisor.submit_step(actions) for supervisor in self._supervisors]  # type: ignore[arg-type]
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        if not self.waiting:
            raise RuntimeError("step_wait needs a preceding call of step_async.")
        previous_observations, self.waiting = self._observations, False
        observations, rewards, dones, infos = self._collect_results(self._step_waits)
        if any(supervisor.unreported_failures for supervisor in self._supervisors):
            self._report_restarts(
                rewards, infos, observations if previous_observations is None else previous_observations
            )
        # During learn, the model's validator wraps this method and reports the faults.
        if not self._has_warned and not isinstance(vars(self).get("step_wait"), Patch):
            self._warn_of_first_fault(infos)
        return observations, rewards, dones, infos

    def _warn_of_first_fault(self, infos: list[Info]) -> None:
        for index, info in enumerate(infos):
            if FAULT_REPORT in info:
                self._has_warned, (kind, description) = True, info[FAULT_REPORT]
                outcome = f'This step and any later one with a fault is marked with info["{FAULT_REPORT}"].'
                return warn(f"{kind} from env {index} {description}\n{outcome}", FaultWarning)

    def _report_restarts(self, rewards: np.ndarray, infos: list[Info], previous_observations: VecEnvObs) -> None:
        """Add a fault report to the step of each restarted env. Keep a terminal step, and truncate any other."""
        all_losses: set[str] = set()
        for supervisor in self._supervisors:
            for index, description in supervisor.unreported_failures.items():
                lost_step = 0.0, {"TimeLimit.truncated": True, "stop_reason": "fault"}
                rewards[index], infos[index] = self._batch.load_terminal_step(index) or lost_step
                infos[index].setdefault("terminal_observation", copy_row(previous_observations, index))
                losses = supervisor.unreported_losses[index]
                infos[index][FAULT_REPORT] = "worker", "\n".join([description, *losses])
                all_losses.update(losses)
            supervisor.unreported_failures, supervisor.unreported_losses = {}, {}
        # Only the first worker fault gets a warning, and only its first env's losses are in that warning.
        if self._reported_losses is None:
            first_report = next(info[FAULT_REPORT] for info in infos if info.get(FAULT_REPORT, [None])[0] == "worker")
            self._reported_losses = {loss for loss in all_losses if loss in first_report[1]}
        new_losses = sorted(all_losses - self._reported_losses)
        self._reported_losses |= all_losses
        if new_losses:
            warn(" ".join(["Another env was restarted.", *new_losses]), FaultWarning)

    def _collect_results(self, waits: list[Callable[[], list[StepResult]]]) -> VecEnvStepReturn:
        infos, reset_infos, overflows = zip(*[result for wait in waits for result in wait()], strict=True)
        self.reset_infos = [old if new is None else new for old, new in zip(self.reset_infos, reset_infos, strict=True)]
        observations, rewards = self._batch.copy_observations(self.observation_space), self._batch.rewards.copy()
        if observations is None or any(overflows):
            # Stack the values without a cast, as SubprocVecEnv does.
            rows = [row or (copy_row(observations, index), rewards[index]) for index, row in enumerate(overflows)]
            try:
                observations = _stack_obs([row[0] for row in rows], self.observation_space)
                rewards = np.array(np.broadcast_arrays(*[row[1] for row in rows]), np.float32)
            except (ValueError, LookupError, AssertionError) as error:
                indices = [index for index, row in enumerate(overflows) if row]
                raise ValueError(f"The steps of envs {indices} do not fit {self.observation_space}.") from error
        self._observations = observations
        return observations, rewards, self._batch.dones.copy(), list(infos)

    def close(self) -> None:
        self.closed, self.waiting = True, False
        self._finalizer()
