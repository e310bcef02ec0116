"""The choice of a rank's GPU and of the backend, on hosts whose ``torch.cuda`` is a mock."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch as th
import torch.distributed as dist

from sb3_safe.distributed import heartbeat, launch


@pytest.fixture
def cuda(monkeypatch):
    """Four GPUs, in rank 6 of 8."""
    state = SimpleNamespace(selected=None)
    monkeypatch.setattr(th.cuda, "is_available", lambda: True)
    monkeypatch.setattr(th.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(th.cuda, "is_initialized", lambda: state.selected is not None)
    monkeypatch.setattr(th.cuda, "current_device", lambda: state.selected or 0)
    monkeypatch.setattr(th.cuda, "set_device", lambda index: setattr(state, "selected", index))
    for name in launch._LOCAL_RANK_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("RANK", "6")
    monkeypatch.setenv("WORLD_SIZE", "8")
    return state


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LOCAL_RANK": "1", "SLURM_LOCALID": "0"}, 1),
        ({"SLURM_LOCALID": "3"}, 3),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "5"}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "3", "SLURM_LOCALID": "0"}, 3),
        ({"MPI_LOCALRANKID": "1", "SLURM_LOCALID": "0"}, 1),
        ({}, 2),
    ],
)
def test_gpu_index_comes_from_the_innermost_launcher(cuda, variables, expected):
    with mock.patch.dict("os.environ", variables):
        assert launch.select_gpu() == cuda.selected == expected


def test_user_selected_gpu_is_kept(cuda):
    cuda.selected = 1
    assert launch.select_gpu() == cuda.selected == 1


@pytest.mark.parametrize(("selected", "bound", "expected"), [(0, None, 0), (None, "cuda:3", 3), (None, None, 2)])
def test_gpu_of_a_user_defined_group_is_kept(cuda, monkeypatch, selected, bound, expected):
    cuda.selected = selected
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=mock.Mock(bound_device_id=bound and th.device(bound))))
    assert launch.select_gpu() == cuda.selected == expected


@pytest.mark.parametrize(
    ("gpus", "uuids", "backend"),
    [
        ([0, 1, 2], "abc", "cpu:gloo,cuda:nccl"),
        ([0, 0, 0], "abc", "cpu:gloo,cuda:nccl"),
        ([0, 1, 2], "aba", "gloo"),
        ([0, 1, None], "abc", "gloo"),
    ],
)
def test_nccl_is_used_only_if_all_gpu_uuids_differ(monkeypatch, gpus, uuids, backend):
    store, thread_state, backends = dist.FileStore("store", 3), threading.local(), []
    monkeypatch.setattr(dist, "rendezvous", lambda _, timeout: iter([(store, thread_state.rank, 3)]))
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", lambda selected, **_: backends.append(selected))
    monkeypatch.setattr(launch, "select_gpu", lambda: gpus[thread_state.rank])
    monkeypatch.setattr(th.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=uuids[thread_state.rank]))

    def start_rank(rank):
        thread_state.rank = rank
        launch.init_default_group()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(start_rank, range(3)))
    assert backends == [backend] * 3


@pytest.mark.parametrize(("size", "ending"), [(2, "within 5 s (rank 0)"), (3, "within 5 s")])
def test_failure_diagnosis_returns_if_the_store_hangs(monkeypatch, size, ending):
    monkeypatch.setattr(heartbeat, "_HEARTBEAT_SECONDS", 0.05)
    release = threading.Event()
    store = mock.Mock(set=lambda *_: release.wait(60))
    assert heartbeat.diagnose_failure(store, 1, size, timedelta(seconds=5)).endswith(ending)
    release.set()
