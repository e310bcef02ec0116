"""The parts of the CUDA back end that need no device. ``tests/cuda`` has those that do."""

import random
from functools import partial
from itertools import combinations, pairwise

import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_safe.engine.backends import BACKENDS, cuda_graph
from sb3_safe.engine.backends.streams import assign_streams
from sb3_safe.engine.launch import run_kernels
from tests.differential.harness import assert_same_results, get_timestep_count
from tests.helpers import DISCRETE, GOALS, IMAGE, build_tiny_model, count_launches, create_tracer_envs, flatten_weights

ADDRESSES = st.sets(st.integers(0, 7), max_size=3)


def find_predecessors(assignments):
    """For each operation, those that its stream and its events put directly before it."""
    tails, predecessors = {}, []
    for index, (stream_index, awaited_indices) in enumerate(assignments):
        predecessors.append({*awaited_indices, *tails.get(stream_index, ())})
        tails[stream_index] = [index]
    return predecessors


@given(st.lists(st.tuples(ADDRESSES, ADDRESSES), max_size=40), st.integers(1, 8))
def test_assign_streams_orders_every_conflicting_pair(accesses, stream_count):
    ancestors = []
    for parents in find_predecessors(assign_streams(accesses, stream_count)):
        ancestors.append(parents.union(*(ancestors[parent] for parent in parents)))
    for (first, (reads, writes)), (second, (later_reads, later_writes)) in combinations(enumerate(accesses), 2):
        if writes & (later_reads | later_writes) or reads & later_writes:
            assert first in ancestors[second]


def test_assign_streams_runs_independent_chains_in_parallel():
    assignments = assign_streams([({0, chain}, {chain}) for _ in range(5) for chain in (1, 2, 3)], 4)
    assert [each.stream_index for each in assignments] == [0, 1, 2] * 5
    assert not any(each.awaited_indices for each in assignments)


class SimulatedBackend(cuda_graph.CudaGraphBackend):
    """Runs the kernels on the CPU, in a random order that the streams and events allow."""

    def capture_graph(self, lowered, live_inputs):
        predecessors = find_predecessors(cuda_graph.schedule_operations(lowered, cuda_graph.STREAM_COUNT))
        # A CUDA graph fixes each kernel's offset in the random stream at capture.
        draws = [index for index, (node, _) in enumerate(lowered) if node.is_random]
        for earlier, later in pairwise(draws):
            predecessors[later].add(earlier)
        generator, order = random.Random(0), {}
        while len(order) < len(lowered):
            ready = [
                index for index, parents in enumerate(predecessors) if index not in order and parents <= order.keys()
            ]
            order[generator.choice(ready)] = None
        return partial(run_kernels, [kernel for index in order for kernel in lowered[index][1]])


@pytest.fixture
def simulated_backend(monkeypatch):
    monkeypatch.setitem(BACKENDS, "cpu", SimulatedBackend)
    # Small enough that some blocks are reused, and some weights split.
    monkeypatch.setattr(SimulatedBackend, "min_reused_bytes", 512)
    monkeypatch.setattr(cuda_graph, "_MIN_CHUNK_SIZE", 8)


@pytest.mark.parametrize(
    ("name", "spaces", "settings"),
    [
        ("PPO", {"action_space": DISCRETE}, {}),
        ("PPO", {"observation_space": IMAGE}, {"learning_rate": 1e-4}),
        ("MaskablePPO", {}, {}),
        ("RecurrentPPO", {}, {}),
        ("A2C", {}, {"use_sde": True}),
        ("SAC", {"observation_space": GOALS}, {}),
        *((name, {}, {}) for name in ("TD3", "TQC", "DQN")),
    ],
)
def test_any_allowed_kernel_order_gives_sb3s_weights(name, spaces, settings, simulated_backend):
    assert_same_results(
        lambda side: side.build(name, create_tracer_envs(name, **spaces), **settings).learn(
            get_timestep_count(name) // 2
        )
    )


@pytest.mark.parametrize("capture_graph", [lambda *_: lambda _: None, lambda *_: 1 / 0], ids=["mismatch", "error"])
def test_invalid_cuda_graph_falls_back_to_eager_execution(capture_graph, simulated_backend, monkeypatch, capsys):
    monkeypatch.setattr(SimulatedBackend, "capture_graph", capture_graph)
    model = build_tiny_model("SAC", verbose=1).learn(48, log_interval=None)
    assert (
        not count_launches(model, "update") and "the update runs eagerly, because its graph" in capsys.readouterr().out
    )
    assert th.allclose(
        flatten_weights(model), flatten_weights(build_tiny_model("SAC", fast=False).learn(48)), atol=1e-6
    )
