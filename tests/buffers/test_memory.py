from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer

from sb3_safe.buffers import memory

GIB = 2**30


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"membership": "0::/", "memory.max": "max"}, None),
        ({"membership": "0::/", "memory.max": 5}, 5),
        ({"membership": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": 7, "memory.max": 9}, 7),
        ({"membership": "3:cpu:/other\n2:memory:/docker/id", "memory/memory.limit_in_bytes": 8}, 8),
    ],
)
def test_container_limit_is_the_smallest_among_the_ancestors(write_cgroup_files, files, expected):
    write_cgroup_files(files)
    assert memory.get_container_limit() == expected


def test_shortage_names_the_binding_constraint(write_cgroup_files, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    assert memory.describe_memory_shortage("It", 50 * GIB) is None
    assert "101.0 GiB of memory when full, but 100.0 GiB is available." in memory.describe_memory_shortage(
        "It", 101 * GIB
    )
    write_cgroup_files({"membership": "0::/", "memory.max": 40 * GIB})
    assert "container's limit of 40.0 GiB" in memory.describe_memory_shortage("It", 50 * GIB)


def test_buffer_bytes_count_nested_arrays_and_tensors_but_not_files():
    buffer = DictReplayBuffer(10, spaces.Dict({"key": spaces.Box(0, 1, (5,))}), spaces.Box(0, 1, (2,)))
    buffer.priorities, buffer.alias = th.zeros(10), buffer.rewards
    buffer.archive = np.memmap("archive", mode="w+", shape=1000)
    assert memory.compute_buffer_bytes(buffer) == 10 * 4 * (5 + 5 + 2 + 3 + 1)
