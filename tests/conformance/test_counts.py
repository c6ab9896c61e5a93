"""Corners of the uneven and rooted forms."""

import numpy as np
import pytest
import torch


def one_rank_has_no_parts(comm, idle):
    def counts_of(rank):
        return [0 if idle in (rank, peer) else 2 for peer in range(comm.size)]

    counts = counts_of(comm.rank)
    x = np.repeat(100 * comm.rank + np.arange(comm.size), counts)
    out = np.full(sum(counts), -1)
    comm.all_to_all(out, x, send_counts=counts, recv_counts=counts)
    assert out.tolist() == np.repeat(100 * np.arange(comm.size) + comm.rank, counts).tolist()

    total = np.array([comm.rank + 1])
    comm.all_reduce(total)
    assert total[0] == sum(range(comm.size + 1))


@pytest.mark.parametrize("last", [False, True])
def test_a_rank_whose_counts_are_all_zero(pool, last):
    pool.run(one_rank_has_no_parts, pool.size - 1 if last else 0)


def one_pair_has_a_large_part(comm):
    """The other ranks cannot tell from their own counts how long the call takes."""
    counts = np.ones((comm.size, comm.size), int)
    counts[0, -1] = 200_003

    def part(src, dst):
        return np.arange(counts[src, dst]) * 100 + 10 * src + dst

    peers = range(comm.size)
    x = np.concatenate([part(comm.rank, peer) for peer in peers])
    expected = np.concatenate([part(peer, comm.rank) for peer in peers])
    for _ in range(2):
        out = np.full_like(expected, -1)
        comm.all_to_all(out, x, send_counts=counts[comm.rank], recv_counts=counts[:, comm.rank])
        np.testing.assert_array_equal(out, expected)


def test_one_part_far_larger_than_the_rest(pool):
    pool.run(one_pair_has_a_large_part)


def gather_with_counts_as(comm, convert):
    counts = list(range(1, comm.size + 1))
    out = np.full(sum(counts), -1)
    comm.all_gather(out, np.full(comm.rank + 1, comm.rank), counts=convert(counts))
    assert out.tolist() == np.repeat(range(comm.size), counts).tolist()


@pytest.mark.parametrize(
    "convert", [tuple, np.array, torch.tensor], ids=["tuple", "numpy", "torch"]
)
def test_counts_may_be_any_sequence_of_integers(pool, convert):
    pool.run(gather_with_counts_as, convert)


def pass_the_roots_arguments_everywhere(comm):
    whole = np.full(comm.size, -1)
    comm.gather(whole, np.array([comm.rank]), 0)
    assert whole.tolist() == (list(range(comm.size)) if comm.rank == 0 else [-1] * comm.size)

    part = np.array([-2])
    comm.scatter(part, whole, 0)
    assert part[0] == comm.rank


def test_the_roots_tensor_is_left_alone_elsewhere(pool):
    pool.run(pass_the_roots_arguments_everywhere)


def use_unrelated_shapes(comm):
    x = (np.arange(6) + 6 * comm.rank).reshape((2, 3) if comm.rank % 2 else (3, 1, 2))
    out = np.full((2, comm.size, 3), -1)
    comm.all_gather(out, x)
    assert out.ravel().tolist() == list(range(6 * comm.size))


def test_only_element_counts_must_agree(pool):
    pool.run(use_unrelated_shapes)
