"""The process group of a distributed job, and its collective operations."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch.distributed as dist
from torch import Tensor

from sb3_safe.compat.torch_internals import get_group_store, get_group_timeout
from sb3_safe.core.arguments import require_number
from sb3_safe.core.health import NumericalError
from sb3_safe.distributed.heartbeat import FAILURE_KEY, diagnose_failure
from sb3_safe.distributed.launch import init_default_group, is_launched

T = TypeVar("T")

_SAVE_TIMEOUT = timedelta(seconds=60)
# A longer timeout overflows the transport's deadline in nanoseconds.
_MAX_TIMEOUT_SECONDS = 1e9


class RankError(RuntimeError):
    """Another rank has failed, exited or timed out."""


class Ranks:
    """A private process group. Aborting it after an error wakes every rank that waits on it.

    :param timeout: How long to wait for a rank, or None for the timeout of the default group
    :ivar current: This process's instance, while it is open
    """

    current: Ranks | None = None

    def __init__(self, timeout: timedelta | None) -> None:
        if not is_launched():
            raise RuntimeError(
                "distributed=True needs a process that torchrun has started: torchrun --nproc-per-node 2 train.py. "
                "To train in one process, pass distributed=False to the constructor or to load."
            )
        try:
            if not dist.is_initialized():
                init_default_group(timeout)
            self._timeout = timeout or get_group_timeout(dist.group.WORLD)
            with _use_batch_scheduling():
                # A new group inherits the backend and the device, but not the timeout.
                self._group: Any = dist.new_group(timeout=self._timeout)
        except dist.DistError as error:
            limit = f" with rank_timeout={timeout.total_seconds():g} s" if timeout else ""
            raise RankError(f"The rendezvous failed{limit}. Every rank must construct the model. {error}") from error
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._default_group = weakref.ref(dist.group.WORLD)
        self._device_types = [entry.partition(":")[0] for entry in dist.get_backend_config().split(",")]
        self._store = get_group_store(self._group)
        self._save_count = 0
        self._propagated_error: BaseException | None = None
        # A group that is still alive at interpreter shutdown can abort the process.
        atexit.register(setattr, self, "_group", None)

    @classmethod
    def join(cls, timeout: float | None = None) -> Ranks:
        """Return this process's group, and create it if necessary. Every rank must make this call.

        :param timeout: The seconds to wait for a rank. None keeps the current timeout, or takes the default group's.
        """
        duration, ranks = None, cls.current
        if timeout is not None:
            require_number("rank_timeout", timeout)
            duration = timedelta(seconds=min(float(timeout), _MAX_TIMEOUT_SECONDS))
        if ranks is None or duration not in (None, ranks._timeout) or not ranks._is_open():
            ranks = cls.current = cls(duration)
        return ranks

    def _is_open(self) -> bool:
        """Return False if the user has destroyed the default group, which also destroys this one."""
        return dist.is_initialized() and self._default_group() is dist.group.WORLD

    def abort_on_error(self, error: BaseException | None) -> None:
        """Abort the group after an error that the other ranks have not received, so that none waits for this one."""
        if error is None or error is self._propagated_error or Ranks.current is not self:
            return
        with suppress(RuntimeError):
            if not isinstance(error, RankError):
                self._store.set(FAILURE_KEY, f"Rank {self.rank} failed with {error!r}")
        Ranks.current = None
        with suppress(RuntimeError, ValueError, AssertionError):
            self._group.abort()
            dist.destroy_process_group(self._group)
        self._group = None

    def _run_collective(self, collective: Callable[..., object], *args: object) -> None:
        """Call ``collective(*args, group=...)``. If it fails, raise a ``RankError`` that names the failed rank."""
        try:
            collective(*args, group=self._group)
            return
        except RuntimeError as error:
            transport_message = str(error)[:200]
        # Raised outside the handler, so that no traceback keeps the group and its sockets alive.
        cause = diagnose_failure(self._store, self.rank, self.size, self._timeout)
        raise RankError(f"{cause}, so rank {self.rank} stops too. Transport error: {transport_message}")

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace a tensor in place by its sum over all ranks, which is bitwise identical on each."""
        if tensor.device.type not in self._device_types:
            return tensor.copy_(self.all_reduce(tensor.to(self._device_types[0])))
        self._run_collective(dist.all_reduce, tensor)
        return tensor

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's picklable value, in order of rank."""
        values: list[Any] = [None] * self.size
        self._run_collective(dist.all_gather_object, values, value)
        return values

    def broadcast_result(self, function: Callable[[], T]) -> T:
        """Call ``function`` on rank 0, and return its result on every rank."""
        results: list[Any] = []
        self.gather_results(lambda: results.append(None if self.rank else function()))
        self._run_collective(dist.broadcast_object_list, results, 0)
        return results[0]  # type: ignore[no-any-return]

    def gather_results(self, function: Callable[[], T]) -> list[T]:
        """Call ``function`` on every rank, and return all results. If it raises on any rank, raise on all."""
        result: Any = None
        local_error: Exception | None = None
        failure: tuple[type[Exception], str] | None = None
        try:
            result = function()
        except RankError:
            raise
        except NumericalError as error:
            local_error, failure = error, (NumericalError, str(error))
        except Exception as error:
            local_error, failure = error, (RankError, repr(error))
        reports = self.all_gather((result, failure))
        for rank, (_, failure) in enumerate(reports):
            if failure:
                error_class, message = failure
                remote_error = error_class(f"Rank {self.rank} stops because of rank {rank}. {message}")
                self._propagated_error = remote_error if local_error is None else local_error
                raise self._propagated_error
        return [result if rank == self.rank else value for rank, (value, _) in enumerate(reports)]

    def wait_for_save(self) -> None:
        """Block the other ranks until rank 0 has saved, since they may load the file next. Rank 0 does not block."""
        self._save_count += 1
        with suppress(RuntimeError):
            if self.rank == 0:
                self._store.set(f"saved/{self._save_count}", "")
            else:
                self._store.wait([f"saved/{self._save_count}"], _SAVE_TIMEOUT)


@contextmanager
def _use_batch_scheduling() -> Iterator[None]:
    """Give SCHED_BATCH to the threads that start in the block, where supported, so that they pre-empt no rank.

    On a busy core, gloo's threads otherwise spin for a whole time slice on a lock that the pre-empted thread holds.
    """
    list_threads = psutil.Process().threads if hasattr(os, "SCHED_BATCH") else list
    existing_ids = {thread.id for thread in list_threads()}
    yield
    for thread_id in {thread.id for thread in list_threads()} - existing_ids:
        with suppress(OSError):
            os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))
