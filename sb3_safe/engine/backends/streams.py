"""Assigns the operations of a segment to streams, so that independent ones become parallel branches of a CUDA graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Assignment(NamedTuple):
    """Where one operation runs.

    :ivar stream_index: Its stream
    :ivar awaited_indices: The operations on other streams that it has to wait for
    """

    stream_index: int
    awaited_indices: list[int]


def assign_streams(accesses: Iterable[tuple[set[int], set[int]]], stream_count: int) -> list[Assignment]:
    """Return an assignment that keeps the order of any two operations of which one writes what the other accesses.

    :param accesses: The addresses that each operation reads and writes, in the order of execution
    :param stream_count: How many streams there are
    """
    assignments: list[Assignment] = []
    last_writers: dict[int, int] = {}
    readers: defaultdict[int, list[int]] = defaultdict(list)
    # The last operation on each stream so far.
    tails = [-1] * stream_count
    # For each operation, the last one on each stream that is certain to precede it.
    vector_clocks: list[list[int]] = []
    for index, (reads, writes) in enumerate(accesses):
        parents = {last_writers[address] for address in reads | writes if address in last_writers}
        parents.update(reader for address in writes for reader in readers.pop(address, ()))
        stream_index = _choose_stream(tails, [vector_clocks[parent] for parent in parents])
        tail = tails[stream_index]
        clock = list(vector_clocks[tail]) if tail >= 0 else [-1] * stream_count
        awaited_indices = []
        for parent in sorted(parents, reverse=True):
            if parent > clock[assignments[parent].stream_index]:
                awaited_indices.append(parent)
                clock = list(map(max, clock, vector_clocks[parent]))
        clock[stream_index] = tails[stream_index] = index
        assignments.append(Assignment(stream_index, awaited_indices))
        vector_clocks.append(clock)
        for address in reads - writes:
            readers[address].append(index)
        last_writers |= dict.fromkeys(writes, index)
    return assignments


def _choose_stream(tails: list[int], parent_clocks: list[list[int]]) -> int:
    """Prefer a stream whose last operation is an ancestor, which adds no false dependency, and else the oldest."""
    streams = range(len(tails))
    free = [each for each in streams if tails[each] <= max((clock[each] for clock in parent_clocks), default=-1)]
    return max(free, key=tails.__getitem__) if free else min(streams, key=tails.__getitem__)
