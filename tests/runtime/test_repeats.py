"""Decisions are cached, so a call that only looks like an earlier one must not inherit them."""

import importlib
import sys
import time

import numpy as np
import pytest
import torch

from mixcomm import MismatchError
from tests.support.failures import assert_blame, error_of


def follow_a_good_call_with_bad_ones(comm):
    for x in (np.ones(4, np.float32), torch.ones(4)):
        comm.all_reduce(x, op="avg")
        comm.broadcast(x, 1)
    frozen = np.frombuffer(bytes(16), np.float32)
    for kind, call in [
        (ValueError, lambda: comm.all_reduce(frozen, op="avg")),
        (ValueError, lambda: comm.all_reduce(torch.ones(1).expand(4), op="avg")),
        (ValueError, lambda: comm.all_reduce(x, op="avg", backend="pigeon")),
        (TypeError, lambda: comm.all_reduce(x.int(), op="avg")),
        (TypeError, lambda: comm.all_reduce(x.to_sparse(), op="avg")),
        (TypeError, lambda: comm.broadcast(x, 1.0)),
        ((TypeError, ValueError), lambda: comm.all_reduce(x.to("meta"), op="avg")),
    ]:
        with pytest.raises(kind):
            call()
    comm.barrier()


def test_a_lookalike_is_still_checked(ranks):
    ranks(2).run(follow_a_good_call_with_bad_ones)


def change_one_tensor_between_calls(comm):
    x = torch.zeros(4)
    changes = [
        lambda: x,
        lambda: x.resize_(100),
        lambda: x.resize_(2, 2),
        x.t_,
        lambda: x.set_(torch.zeros(9)[5:]),
        lambda: setattr(x, "data", torch.zeros(4, dtype=torch.int32)),
    ]
    for change in changes:
        change()
        values = torch.arange(x.numel()).reshape(x.shape)
        x.copy_(values + comm.rank)
        out = torch.zeros(2, *x.shape, dtype=x.dtype)
        comm.all_gather(out, x)
        comm.all_reduce(x)
        assert out.tolist() == [values.tolist(), (values + 1).tolist()]
        assert x.tolist() == (2 * values + 1).tolist()


def test_a_tensor_may_change_shape_storage_and_dtype(ranks):
    ranks(2).run(change_one_tensor_between_calls)


def alternate_plain_and_lazy_views(comm):
    for view in (torch.clone, torch.conj, torch._neg_view, torch.clone):
        x = torch.tensor([1 + 2j])
        expected = view(x).item() + x.item()
        x = view(x) if comm.rank == 0 else x
        comm.all_reduce(x)
        assert x.item() == expected


def test_a_lazy_view_after_a_plain_tensor(ranks):
    ranks(2).run(alternate_plain_and_lazy_views)


def alternate_even_and_uneven(comm):
    """Rank 0's tensors are the same size in all of these calls."""
    for counts in (None, [2, 1, 3], None, [2, 3, 1], [2, 2, 2]):
        sizes = counts or [2, 2, 2]
        out = np.full(6, -1)
        comm.all_gather(out, np.full(sizes[comm.rank], comm.rank), counts=counts)
        assert out.tolist() == np.repeat(range(3), sizes).tolist()


def test_counts_are_not_remembered(ranks):
    ranks(3).run(alternate_even_and_uneven)


def use_ever_new_sizes(comm):
    x = np.empty(5000, np.int16)
    for count in [*range(1, x.size), 1, 2]:
        x[:] = 1
        comm.all_reduce(x[:count])
        assert (x[count - 1], x[count]) == (2, 1)


def test_more_different_calls_than_a_cache_holds(ranks):
    ranks(2).run(use_ever_new_sizes)


def all_reduce(comm, ops):
    comm.all_reduce(np.ones(4), op=ops[comm.rank])


def test_a_mismatch_between_calls_that_all_have_made_before(own_ranks):
    pool = own_ranks(3)
    pool.run(all_reduce, ["sum"] * 3)
    pool.run(all_reduce, ["max"] * 3)
    assert_blame(pool.run(error_of, all_reduce, ["sum", "max", "sum"]), MismatchError, [1])


def repeat_asynchronous_calls(comm):
    """Rank 1 comes late, so rank 0's calls are in flight when it lets go of their memory."""
    count = 1 << 18  # enough for the allocator to hand it back to the system
    for step in range(3):
        x, total = torch.full((count,), float(step)), torch.ones(count)
        out = torch.empty(2 * count)
        if comm.rank == 1:
            time.sleep(0.05)
        works = [comm.all_gather(out, x, async_op=True), comm.all_reduce(total, async_op=True)]
        x.data = torch.full((count,), -1.0)
        if comm.rank == 0:
            total = None
        assert [work.wait() for work in works] == [None, None]
        assert out.eq(step).all()
        assert total is None or total.eq(2).all()


def test_a_repeated_asynchronous_call_keeps_its_memory(ranks):
    ranks(2).run(repeat_asynchronous_calls)


def python_functions_called_by(action):
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        action()
    finally:
        sys.setprofile(None)
    return [code.co_name for code in called if code is not action.__code__]


def make_every_call_with_new_sizes(comm, name, async_op):
    library = importlib.import_module(name)

    def step(n):
        me, peer = comm.rank, 1 - comm.rank
        mine, counts = n + me, [n, n + 1]
        x, got = library.full((mine,), me + 1.0), library.zeros(n + peer)
        whole, swapped, part = (
            library.zeros(2 * n + 1),
            library.zeros(2 * mine),
            library.zeros(mine),
        )
        many = [library.ones(n), library.ones(40_000 + n), library.ones(n, dtype=library.int32)]
        expected = library.asarray([mine, mine])
        calls = [
            lambda: comm.all_gather(whole, x, counts=counts, async_op=async_op),
            lambda: comm.reduce_scatter(part, whole, counts=tuple(counts), async_op=async_op),
            lambda: comm.all_to_all(
                swapped, whole, send_counts=counts, recv_counts=expected, async_op=async_op
            ),
            lambda: comm.all_reduce_many(many, async_op=async_op),
            lambda: comm.exchange([(x, peer)], [(got, peer)], async_op=async_op),
            lambda: comm.send(x, 1, async_op=async_op) if me == 0 else None,
            lambda: comm.recv(got, None, async_op=async_op) if me == 1 else None,
        ]

        def make_calls():
            for call in calls:
                if (work := call()) and async_op:
                    work.wait()

        called = set(python_functions_called_by(make_calls)) - {"<lambda>"}
        assert whole.tolist() == [1] * n + [2] * (n + 1)
        assert part.tolist() == [2 * (me + 1)] * mine
        assert swapped.tolist() == [me + 1] * (2 * mine)
        assert got.tolist() == [peer + 1] * (n + peer)
        assert all(bool((tensor == 2).all()) for tensor in many)
        return called

    step(1)
    return [step(n) for n in (2, 700, 3)]


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_repeated_call_runs_no_python_whatever_its_sizes(ranks, library, async_op):
    assert ranks(2).run(make_every_call_with_new_sizes, library, async_op) == [[set()] * 3] * 2


def follow_good_sizes_and_lists_with_bad_ones(comm):
    x, out, peer = np.ones(4), np.ones(8), 1 - comm.rank
    frozen = np.frombuffer(bytes(32))
    comm.all_gather(out, x)
    comm.all_gather(out, x, counts=[4, 4])
    comm.all_to_all(x, x, send_counts=[2, 2], recv_counts=[2, 2])
    comm.all_reduce_many([x, out])
    comm.exchange([(x, peer)], [(x, peer)])
    for kind, message, call in [
        (ValueError, "2 ranks with 4 in x need 8", lambda: comm.all_gather(out[:7], x)),
        (ValueError, "add up to 8", lambda: comm.all_gather(out[:7], x, counts=[4, 4])),
        (ValueError, "but x has 4", lambda: comm.all_gather(out, x, counts=[3, 5])),
        (ValueError, "0 entries", lambda: comm.all_gather(out, x, counts=[])),
        (ValueError, "negative", lambda: comm.all_gather(out, x, counts=np.array([9, -1]))),
        (ValueError, "large", lambda: comm.all_gather(out, x, counts=[4, 2**64 + 4])),
        (TypeError, "integers", lambda: comm.all_gather(out, x, counts=[4.0, 4.0])),
        (TypeError, "integers", lambda: comm.all_gather(out, x, counts=np.array([[4, 4]]))),
        (
            ValueError,
            "sends itself",
            lambda: comm.all_to_all(x, x, send_counts=[1, 3], recv_counts=[3, 1]),
        ),
        (ValueError, "share memory", lambda: comm.all_reduce_many([x, x])),
        (ValueError, "read-only", lambda: comm.all_reduce_many([x, frozen])),
        (ValueError, "read-only", lambda: comm.exchange([(x, peer)], [(frozen, peer)])),
        (ValueError, "dst=2", lambda: comm.exchange([(x, 2)], [(x, peer)])),
        (TypeError, "integer", lambda: comm.exchange([(x, 1.0)], [(x, peer)])),
        (TypeError, "pairs", lambda: comm.exchange([(x, peer, 0)], [])),
    ]:
        with pytest.raises(kind, match=message):
            call()
    comm.all_gather(out, x, counts=iter([4, 4]))
    assert out.tolist() == [2] * 8


def test_sizes_and_lists_are_checked_at_every_call(ranks):
    ranks(2).run(follow_good_sizes_and_lists_with_bad_ones)
