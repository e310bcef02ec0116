"""The memory that a replay buffer needs, and the memory that this process may use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch as th

from sb3_safe.core.trees import iterate_leaves

_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def format_bytes(byte_count: float) -> str:
    """Return a size in GiB, or in MiB below one GiB."""
    return f"{byte_count / 2**30:,.1f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:,.1f} MiB"


def compute_buffer_bytes(buffer: object) -> int:
    """Return the host memory that the attributes of any replay buffer take once it is full.

    :param buffer: Any object. Its arrays and tensors count, unless they are in files or on a GPU.
    """
    sizes = {}
    for _, value in iterate_leaves(getattr(buffer, "__dict__", {}), ""):
        if isinstance(value, np.memmap) or (isinstance(value, th.Tensor) and not value.is_cpu):
            continue
        # The type is queried, since a VecEnv wrapper, as in HerReplayBuffer, forwards unknown attributes.
        if hasattr(type(value), "nbytes") and isinstance(value.nbytes, int):
            sizes[id(value)] = value.nbytes
    return sum(sizes.values())


def _iterate_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, for cgroup v2 and v1."""
    for line in _CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, file_name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file_name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        relative_path = Path(group.lstrip("/"))
        for directory in (relative_path, *relative_path.parents):
            # A container mounts only its own group, and a group without a limit contains "max".
            with suppress(OSError, ValueError):
                yield int((root / directory / file_name).read_text())


def get_container_limit() -> int | None:
    """Return the memory limit in bytes that a container or a job scheduler has set, if any."""
    try:
        return min(_iterate_cgroup_limits(), default=None)
    except OSError:
        return None


def describe_memory_shortage(subject: str, required_bytes: int) -> str | None:
    """Return a sentence on why ``subject`` does not fit in memory, or None if ``required_bytes`` are available.

    :param subject: The start of the sentence, which names the buffer and its ``buffer_size``
    :param required_bytes: The size of the full buffer
    """
    available_bytes, constraint = psutil.virtual_memory().available, ""
    if (limit := get_container_limit()) is not None:
        # The cgroup's own usage includes the page cache, which the kernel can reclaim.
        remaining_bytes = max(limit - psutil.Process().memory_info().rss, 0)
        if remaining_bytes < available_bytes:
            available_bytes, constraint = remaining_bytes, f" within the container's limit of {format_bytes(limit)}"
    if required_bytes <= available_bytes:
        return None
    return (
        f"{subject} needs {format_bytes(required_bytes)} of memory when full, but {format_bytes(available_bytes)} is "
        f"available{constraint}. The process may be killed as the buffer fills."
    )
