"""Selects a rank's GPU and initializes torch's default process group from the launcher's environment variables."""

from __future__ import annotations

import atexit
import os
import time
import uuid
from datetime import timedelta

import torch as th
import torch.distributed as dist

# The innermost launcher comes first: under mpirun, all ranks on a host inherit one SLURM_LOCALID from the job.
# RANK is correct if each host has consecutive ranks.
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",  # torchrun
    "OMPI_COMM_WORLD_LOCAL_RANK",  # Open MPI
    "MV2_COMM_WORLD_LOCAL_RANK",  # MVAPICH
    "MPI_LOCALRANKID",  # MPICH and Intel MPI
    "SLURM_LOCALID",
    "RANK",
)


def is_launched() -> bool:
    """Return whether this process is a rank of a distributed job."""
    return dist.is_available() and (dist.is_initialized() or {"RANK", "WORLD_SIZE"} <= os.environ.keys())


def select_gpu() -> int | None:
    """Make this rank's GPU the current device, unless the user has selected one. Return its index, or None."""
    if not (is_launched() and th.cuda.is_available()):
        return None
    world = dist.group.WORLD if dist.is_initialized() else None
    if world is not None and world.bound_device_id is not None:
        index = world.bound_device_id.index
    elif th.cuda.is_initialized() and (world is not None or th.cuda.current_device() != 0):
        # set_device initializes CUDA, so an uninitialized CUDA means that no device was selected.
        return th.cuda.current_device()
    else:
        local_rank = next((int(os.environ[name]) for name in _LOCAL_RANK_VARIABLES if name in os.environ), None)
        index = (dist.get_rank() if local_rank is None else local_rank) % th.cuda.device_count()
    th.cuda.set_device(index)
    return index


def init_default_group(timeout: timedelta | None = None) -> None:
    """Initialize the default group. It uses NCCL if no two ranks share a GPU, which NCCL rejects, and else gloo.

    :param timeout: How long to wait for the other ranks. Afterwards the group has torch's default timeout, since the
        user's own collectives run in it.
    """
    default_timeout = dist.constants.default_pg_timeout
    timeout = timeout or default_timeout
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(_agree_on_key_prefix(store, rank, world_size, timeout), store)
    backend = _select_backend(store, rank, world_size)
    # All ranks have arrived. Some versions of gloo keep the timeout with which their group was created.
    store.set_timeout(default_timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=default_timeout)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _select_backend(store: dist.Store, rank: int, world_size: int) -> str:
    """Compare GPUs by UUID. Containers and cgroups give different GPUs one index, and one GPU different indices."""
    index = select_gpu()
    can_use_nccl = index is not None and dist.is_nccl_available()
    store.set(f"gpu/{rank}", str(th.cuda.get_device_properties(index).uuid) if can_use_nccl else "")
    gpu_uuids = {store.get(f"gpu/{other}") for other in range(world_size)} - {b""}
    return "cpu:gloo,cuda:nccl" if len(gpu_uuids) == world_size else "gloo"


def _agree_on_key_prefix(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> str:
    """Return an unused prefix for torchrun's store, which keeps the addresses of dead ranks across a restart."""
    nonce = uuid.uuid4().hex
    if rank:
        store.set(f"sb3_safe/request/{rank}", nonce)
        prefix: str = store.get(f"sb3_safe/reply/{nonce}").decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return prefix
    deadline = time.monotonic() + timeout.total_seconds()
    while missing_ranks := [other for other in range(1, world_size) if not store.check([f"{nonce}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Ranks {missing_ranks} have not joined.")
        for other in missing_ranks:
            if store.check([request_key := f"sb3_safe/request/{other}"]):
                store.set(f"sb3_safe/reply/{store.get(request_key).decode()}", nonce)
        time.sleep(0.02)
    return nonce
