"""The edges of the buffers that `native` moves data through within a host."""

import numpy as np
import pytest

from tests.conformance.cases import COLLECTIVES, POINT_TO_POINT, Case, check_cases

KIB, MIB = 2**10, 2**20
# Inside a slot, just outside, eager, the longest eager, and by rendezvous.
LENGTHS = [0, 24, 25, 1000, 4 * KIB, 32 * KIB - 64, 32 * KIB, 64 * KIB + 1, 300 * KIB]


def message(number, length):
    return ((np.arange(length) + number) % 251).astype(np.uint8)


def converse(comm):
    """A rank that answers swaps the pair's buffers, unless messages are crossing."""
    rng, peer = np.random.default_rng(0), 1 - comm.rank
    for turn in range(1500):
        lengths = rng.choice(LENGTHS, (2, rng.integers(1, 4)))
        senders = [[0], [1], [0, 1]][rng.integers(3)]
        outgoing = [message(turn + n, n) for n in lengths[comm.rank] if comm.rank in senders]
        works = []
        for x in outgoing:
            if len(senders) == 1:
                comm.send(x, peer)
            else:
                works.append(comm.send(x, peer, async_op=True))
        for length in lengths[peer] if peer in senders else ():
            x = np.empty(length, np.uint8)
            assert comm.recv(x, peer) == peer
            assert np.array_equal(x, message(turn + length, length)), (turn, length)
        for work in works:
            work.wait()


def test_answers_and_crossing_messages_of_any_length(ranks):
    ranks(2).run(converse)


def run_ahead(comm, count, length):
    """The sender needs no receiver for these, which are then taken out of order."""
    if comm.rank == 0:
        for number in range(count):
            comm.send(message(number, length), 1, tag=number % 2)
    comm.barrier()
    if comm.rank == 1:
        for number in [1, *range(0, count, 2), *range(3, count, 2)]:
            comm.recv(x := np.empty(length, np.uint8), 0, tag=number % 2)
            assert np.array_equal(x, message(number, length))
    comm.barrier()


@pytest.mark.parametrize(("count", "length"), [(2048, 16), (128, 1000), (4, 32 * KIB - 64)])
def test_short_messages_wait_for_their_receives(ranks, count, length):
    ranks(2).run(run_ahead, count, length)


def deal_one_long_input(comm):
    """Short inputs go with their counts, but only if no rank's is longer."""
    for longest in (KIB, KIB + 1, 5 * KIB):
        for owner in range(comm.size):
            counts = np.full((comm.size, comm.size), 3)
            counts[owner, owner - 1] = longest - 3 * (comm.size - 1)
            labels = np.arange(counts.size, dtype=np.int32).reshape(counts.shape)
            sent, received = counts[comm.rank], counts[:, comm.rank]
            x, out = np.repeat(labels[comm.rank], sent), np.empty(received.sum(), np.int32)
            comm.all_to_all(out, x, send_counts=sent, recv_counts=received)
            assert np.array_equal(out, np.repeat(labels[:, comm.rank], received))


@pytest.mark.parametrize("size", [2, 3])
def test_counts_on_either_side_of_a_short_input(ranks, size):
    ranks(size).run(deal_one_long_input)


@pytest.mark.parametrize("shared", [False, True])
def test_the_widest_pieces_and_outputs_that_bypass_the_cache(ranks, shared):
    ops = COLLECTIVES + POINT_TO_POINT
    cases = [Case(op, 9 * MIB // 8 + 5, "int64", shared=(shared,)) for op in ops]
    ranks(2).run(check_cases, cases)
