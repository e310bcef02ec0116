"""Identifies the rank that caused a collective to fail. The transport's own error names only a neighbour."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

# The store key to which the first rank that knows the cause writes it.
FAILURE_KEY = "failure"
# A failed collective closes its connections, so all ranks that wait in it fail almost simultaneously.
_HEARTBEAT_SECONDS = 2.0


def diagnose_failure(store: dist.Store, rank: int, world_size: int, timeout: timedelta | None) -> str:
    """Return the error that a rank has reported, or else a message that names the ranks without a heartbeat."""
    missing_ranks = [other for other in range(world_size) if other != rank]
    store_responded, reports = threading.Event(), list[str]()

    def describe_missing_ranks() -> str:
        limit = f"within {timeout.total_seconds():g} s" if timeout else "in time"
        message = f"Another rank has died, or has not answered {limit}"
        if missing_ranks and (store_responded.is_set() or world_size == 2):
            message += f" ({', '.join(f'rank {other}' for other in missing_ranks)})"
        return message

    def exchange_heartbeats() -> None:
        deadline = time.monotonic() + _HEARTBEAT_SECONDS
        with suppress(RuntimeError):
            store.set(f"heartbeat/{rank}", "")
            while not store.check([FAILURE_KEY]):
                missing_ranks[:] = [other for other in missing_ranks if not store.check([f"heartbeat/{other}"])]
                store_responded.set()
                if not missing_ranks or time.monotonic() > deadline:
                    store.set(FAILURE_KEY, describe_missing_ranks())
                time.sleep(0.05)
            reports.append(store.get(FAILURE_KEY).decode())

    # The store may be hosted by the process that hangs.
    thread = threading.Thread(target=exchange_heartbeats, daemon=True)
    thread.start()
    thread.join(2 * _HEARTBEAT_SECONDS)
    return reports[0] if reports else describe_missing_ranks()
