"""Steps and bytes of the schedules, counted without sockets."""

import math
from collections import Counter
from typing import NamedTuple

import pytest

from mixcomm import _core

MIB = 1 << 20
HOST_COUNTS = [2, 3, 7, 64, 1000, 1024]
ROOTED = ("broadcast", "reduce", "gather", "scatter")
OPS = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", *ROOTED)
LAYOUTS = {
    "even": [rank // 4 for rank in range(20)],
    "round-robin": [rank % 3 for rank in range(8)],
    "unequal": [0, 1, 1, 2, 2, 2],
    "1024": [rank // 8 for rank in range(1024)],
}


class Counts(NamedTuple):
    steps: int
    steps_within_host: int
    scratch_bytes: int
    sent: dict
    received: dict


def traffic(hosts, op, nbytes, root=1):
    ranks = _core.count_traffic(list(hosts), op, nbytes, root if op in ROOTED else -1)
    return [Counts(*rank) for rank in ranks]


def sent_by_host(hosts, ranks):
    sent = Counter()
    for host, rank in zip(hosts, ranks, strict=True):
        sent[host] += sum(rank.sent.values())
    return sent


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("part", [4, 100_000])
def test_all_that_is_sent_is_received_on_another_host(op, layout, part):
    hosts = LAYOUTS[layout]
    ranks = traffic(hosts, op, part * len(hosts))
    for me, rank in enumerate(ranks):
        assert all(
            hosts[p] != hosts[me] and ranks[p].received[me] == n for p, n in rank.sent.items()
        )
    assert sum(len(r.sent) for r in ranks) == sum(len(r.received) for r in ranks) > 0


@pytest.mark.parametrize("count", HOST_COUNTS)
@pytest.mark.parametrize("op", ["barrier", "all_reduce", "all_gather", "reduce_scatter"])
def test_small_calls_take_few_steps(count, op):
    steps = max(rank.steps for rank in traffic(range(count), op, 4 * count))
    assert steps <= math.floor(math.log2(count)) + 2


@pytest.mark.parametrize("count", HOST_COUNTS)
@pytest.mark.parametrize(
    ("op", "laps"), [("all_reduce", 2), ("all_gather", 1), ("reduce_scatter", 1)]
)
def test_large_calls_send_the_least_possible_to_one_peer(count, op, laps):
    part = 256 << 10
    for rank in traffic(range(count), op, part * count):
        assert list(rank.sent.values()) == [laps * (count - 1) * part]
        assert rank.steps == laps * (count - 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("nbytes", [64, 48 << 10, 120 * MIB])
def test_more_ranks_on_a_host_add_nothing_to_its_link(layout, nbytes):
    hosts = LAYOUTS[layout]
    alone = range(len(set(hosts)))
    expected = sent_by_host(alone, traffic(alone, "all_reduce", nbytes))
    assert sent_by_host(hosts, traffic(hosts, "all_reduce", nbytes)) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gathered_part_enters_each_host_once(layout):
    hosts = LAYOUTS[layout]
    received = Counter()
    for host, rank in zip(hosts, traffic(hosts, "all_gather", MIB * len(hosts)), strict=True):
        received[host] += sum(rank.received.values())
    assert received == {host: MIB * (len(hosts) - hosts.count(host)) for host in hosts}


@pytest.mark.parametrize("count", HOST_COUNTS)
@pytest.mark.parametrize("op", ["broadcast", "reduce"])
def test_a_tree_is_shallow_when_small_and_a_chain_when_large(count, op):
    assert max(rank.steps for rank in traffic(range(count), op, 64)) <= 2 * math.log2(count) + 3
    ranks = traffic(range(count), op, 256 * MIB)
    assert max(sum(r.sent.values()) for r in ranks) == 256 * MIB
    assert max(sum(r.received.values()) for r in ranks) == 256 * MIB


@pytest.mark.parametrize("op", OPS)
def test_scratch_memory_does_not_grow_with_the_tensor(op):
    assert max(rank.scratch_bytes for rank in traffic([0, 0, 1, 1], op, 1024 * MIB)) <= 8 * MIB
