"""A bad argument is refused before anything is sent, and the communicator stays usable."""

import numpy as np
import pytest
import torch

from mixcomm import MismatchError
from tests.support.failures import assert_blame, error_of
from tests.support.tensors import DTYPES, LIBRARIES, REDUCIBLE, GuardedTensor, numpy_dtype


def f32(count=4):
    return np.ones(count, np.float32)


def read_only(count=4):
    return np.frombuffer(bytes(4 * count), np.float32)


def all_to_all(comm, out, x, send_counts, recv_counts):
    comm.all_to_all(f32(out), f32(x), send_counts=send_counts, recv_counts=recv_counts)


# On two ranks: the call, and a pattern for the cause that its message must name.
BAD_VALUES = {
    "unknown op": (lambda c: c.all_reduce(f32(), op="median"), "median"),
    "unknown backend": (lambda c: c.all_reduce(f32(), backend="pigeon"), "pigeon"),
    "unknown backend of a barrier": (lambda c: c.barrier(backend="pigeon"), "pigeon"),
    "unknown backend of a send": (lambda c: c.send(f32(), 0, backend="pigeon"), "pigeon"),
    "root too large": (lambda c: c.broadcast(f32(), 2), "root"),
    "negative root": (lambda c: c.reduce(f32(), -1), "root"),
    "gather root": (lambda c: c.gather(f32(8), f32(), 5), "root"),
    "scatter root": (lambda c: c.scatter(f32(), f32(8), 5), "root"),
    "all_gather length": (lambda c: c.all_gather(f32(7), f32()), "7"),
    "reduce_scatter length": (lambda c: c.reduce_scatter(f32(), f32(9)), "9"),
    "gather length": (lambda c: c.gather(f32(7), f32(), c.rank), "7"),
    "scatter length": (lambda c: c.scatter(f32(), f32(9), c.rank), "9"),
    "all_to_all lengths": (lambda c: c.all_to_all(f32(6), f32(4)), "6"),
    "all_to_all indivisible": (lambda c: c.all_to_all(f32(5), f32(5)), "5"),
    "too few counts": (lambda c: c.all_gather(f32(), f32(), counts=[4]), "counts"),
    "too many counts": (lambda c: c.all_gather(f32(8), f32(), counts=[4, 4, 0]), "counts"),
    "negative count": (lambda c: all_to_all(c, 4, 4, [5, -1], [2, 2]), "counts"),
    "counts beyond the whole": (lambda c: c.all_gather(f32(7), f32(), counts=[4, 4]), "7"),
    "counts beyond the part": (lambda c: c.reduce_scatter(f32(3), f32(8), counts=[4, 4]), "3"),
    "send_counts sum": (lambda c: all_to_all(c, 4, 7, [2, 2], [2, 2]), "7"),
    "recv_counts sum": (lambda c: all_to_all(c, 7, 4, [2, 2], [2, 2]), "7"),
    "counts that overflow": (lambda c: all_to_all(c, 0, 0, [2**62] * 2, [2**62] * 2), "counts"),
    "dst too large": (lambda c: c.send(f32(), 2), "dst"),
    "negative dst": (lambda c: c.send(f32(), -1), "dst"),
    "src too large": (lambda c: c.recv(f32(), 2), "src"),
    "negative src": (lambda c: c.recv(f32(), -1), "src"),
    "exchange peer": (lambda c: c.exchange([(f32(), 9)], []), "9"),
    "negative send tag": (lambda c: c.send(f32(), 0, tag=-1), "tag"),
    "negative recv tag": (lambda c: c.recv(f32(), 0, tag=-1), "tag"),
    "read-only in place": (lambda c: c.all_reduce(read_only()), "read-only"),
    "read-only output": (lambda c: c.all_gather(read_only(8), f32()), "read-only"),
    "read-only recv": (lambda c: c.recv(read_only(), 0), "read-only"),
    "bytes as output": (lambda c: c.all_reduce(b"abcd"), "read-only"),
    "expanded output": (lambda c: c.all_reduce(torch.ones(1).expand(4)), "share memory"),
    "windowed output": (lambda c: c.all_reduce(torch.ones(5).unfold(0, 3, 1)), "share memory"),
    "async call": (lambda c: c.all_gather(f32(7), f32(), async_op=True), "7"),
}
BAD_TYPES = {
    "list": (lambda c: c.all_reduce([1.0, 2.0]), "list"),
    "None": (lambda c: c.all_reduce(None), "None"),
    "objects": (lambda c: c.broadcast(np.array([{}, {}]), 0), "object"),
    "dtypes of one width": (lambda c: c.all_gather(np.ones(8, np.int32), f32()), "int32"),
    "dtypes of all_to_all": (lambda c: c.all_to_all(np.ones(4), f32()), "float64"),
    "dtypes of reduce_scatter": (lambda c: c.reduce_scatter(np.ones(2), f32()), "float64"),
    "fractional root": (lambda c: c.broadcast(f32(), 0.5), "root|float"),
    "fractional counts": (lambda c: c.all_gather(f32(8), f32(), counts=[4.5, 3.5]), "counts|float"),
    "no dst": (lambda c: c.send(f32(), None), "dst|None"),
    "positional op": (lambda c: c.all_reduce(f32(), "sum"), "argument"),
}
# Either kind of error would be fair.
BAD_EITHER_WAY = {
    "sparse tensor": (lambda c: c.all_reduce(torch.eye(3).to_sparse()), "(?i)sparse"),
    "meta tensor": (lambda c: c.all_reduce(torch.ones(3, device="meta")), "(?i)meta"),
    "no output at the root": (lambda c: c.gather(None, f32(), c.rank), "out|None"),
    "no input at the root": (lambda c: c.scatter(f32(), None, c.rank), "x|None"),
}
BAD_CALLS = {
    name: (kind, *entry)
    for kind, table in [
        (ValueError, BAD_VALUES),
        (TypeError, BAD_TYPES),
        ((TypeError, ValueError), BAD_EITHER_WAY),
    ]
    for name, entry in table.items()
}


def assert_usable(comm):
    x = f32()
    comm.all_reduce(x)
    assert x.tolist() == [comm.size] * 4


def make_bad_call(comm, name):
    kind, call, cause = BAD_CALLS[name]
    for _ in range(2):
        with pytest.raises(kind, match=cause):
            call(comm)
        assert_usable(comm)


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_names_its_cause(ranks, name):
    ranks(2).run(make_bad_call, name)


def reduce_meaninglessly(comm, op, dtype):
    for library in LIBRARIES:
        x, out = (GuardedTensor(np.ones(n, numpy_dtype(dtype)), library=library) for n in (4, 2))
        calls = [
            (comm.all_reduce, [x.tensor]),
            (comm.reduce, [x.tensor, 0]),
            (comm.reduce_scatter, [out.tensor, x.tensor]),
        ]
        for method, args in calls:
            with pytest.raises(TypeError, match=f"{op}.*{dtype}|{dtype}.*{op}"):
                method(*args, op=op)
    assert_usable(comm)


@pytest.mark.parametrize("op", REDUCIBLE)
def test_a_meaningless_reduction_names_op_and_dtype(ranks, op):
    for dtype in DTYPES:
        if dtype not in REDUCIBLE[op]:
            ranks(2).run(reduce_meaninglessly, op, dtype)


def exchange_with_a_bad_entry(comm):
    peer = 1 - comm.rank
    with pytest.raises(ValueError, match="read-only"):
        comm.exchange([(f32(), peer)], [(f32(), peer), (read_only(), peer)])
    received = f32()
    comm.exchange([(f32() * 7, peer)], [(received, peer)])
    return received.tolist()


def test_a_rejected_exchange_posts_none_of_its_entries(ranks):
    assert ranks(2).run(exchange_with_a_bad_entry) == [[7] * 4] * 2


def reject_a_send(comm):
    if comm.rank == 0:
        with pytest.raises(ValueError, match="dst"):
            comm.send(f32(), 9)
    assert_usable(comm)


def test_a_rejected_send_has_no_place_in_the_order(ranks):
    ranks(2).run(reject_a_send)


def reject_a_collective(comm):
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(read_only())


def test_peers_learn_of_a_collective_that_one_rank_rejected(own_ranks):
    pool = own_ranks(3)
    pool.run(reject_a_collective, on=[1])
    assert_blame(pool.run(error_of, assert_usable, on=[0, 2]), MismatchError, [1])


def test_a_rejected_collective_is_never_paired_with_the_next(own_ranks):
    pool = own_ranks(3)
    pool.run(reject_a_collective, on=[1])
    assert_blame(pool.run(error_of, assert_usable), MismatchError, [1])
