"""The memory of tensors from `comm.empty`: who reaches it, and how long it lasts."""

import gc
import os
import resource
import signal
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from mixcomm import CommError, CommTimeoutError, MismatchError, PeerLostError
from tests.support.failures import assert_blame, error_of

MIB = 2**20
COUNT = MIB
SETTLE, TIMEOUT = 0.3, 1.5
kept = {}  # On a rank, between the functions that a test runs there.


def heap_files():
    """Each heap of the host, which every rank has open."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if "mixcomm-heap" in str(link.readlink())]


def allocated_mib():
    by_inode = {link.stat().st_ino: link.stat().st_blocks for link in heap_files()}
    return sum(by_inode.values()) * 512 / MIB


def resident_mib():
    """How much of the heaps this process has touched, its own included."""
    total, in_heap = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line[0].isupper():
            in_heap = "mixcomm-heap" in line
        elif in_heap and line.startswith("Rss:"):
            total += int(line.split()[1])
    return total / 1024


def make_kinds(comm):
    tensor = comm.empty((comm.rank + 1, 3), torch.bfloat16)
    assert (type(tensor), tensor.dtype) == (torch.Tensor, torch.bfloat16)
    assert tensor.shape == (comm.rank + 1, 3)
    assert tensor.is_contiguous()
    for dtype in (np.int16, "float64", np.dtype(ml_dtypes.bfloat16)):
        array = comm.empty(5, dtype)
        assert (type(array), array.shape, array.dtype) == (np.ndarray, (5,), dtype)
        assert array.flags.writeable
    assert comm.empty((), torch.int64).shape == ()
    assert comm.empty(torch.Size([0, 2]), np.float32).shape == (0, 2)
    assert comm.empty([np.int64(2)], torch.bool).shape == (2,)


@pytest.mark.parametrize("size", [1, 2])
def test_the_dtype_decides_the_library(ranks, size):
    ranks(size).run(make_kinds)


def refuse_arguments(comm):
    for shape, dtype, error, message in [
        (-1, np.int8, ValueError, "negative length"),
        ((2**40, 2**40), np.int8, ValueError, "impossibly large"),
        (2.5, np.int8, TypeError, "shape must be"),
        (None, np.int8, TypeError, "shape must be"),
        (3, None, TypeError, "dtype must be"),
        (3, "float33", TypeError, "dtype must be"),
        (3, object, TypeError, "do not lie in the array"),
    ]:
        with pytest.raises(error, match=message):
            comm.empty(shape, dtype)
    with pytest.raises(CommError, match=r"(?s)allocating a shared tensor.*memory"):
        comm.empty(2**60 if comm.rank == 1 else 1, np.uint8)
    x = comm.empty(COUNT, np.int32)
    x[:] = 1
    comm.all_reduce(x)
    assert (x == comm.size).all()


def test_a_refused_call_leaves_the_communicator_working(own_ranks):
    own_ranks(2).run(refuse_arguments)


def outgrow_the_address_space(comm):
    comm.empty(1, np.int8)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 3000 * MIB, resource.RLIM_INFINITY))
    with pytest.raises(CommError, match="mapping a shared tensor"):
        comm.empty(2000 * MIB, np.int8)
    keep_one(comm)
    assert (kept["x"] == 3).all()


def test_a_tensor_beyond_the_address_space_leaves_room_for_others(own_ranks):
    own_ranks(2).run(outgrow_the_address_space)


def broadcast_an_ordinary_tensor(comm):
    x = np.full(4096, comm.rank)
    comm.broadcast(x, 0)
    assert not x.any()


def test_the_root_of_an_ordinary_tensor_still_returns_first(own_ranks):
    pool = own_ranks(2)
    pool.run(keep_one)
    for rank in (0, 1):
        pool.run(broadcast_an_ordinary_tensor, on=[rank])


def allocate_or_reduce(comm):
    comm.empty(4, np.int8) if comm.rank else comm.all_reduce(np.ones(4))


def test_a_rank_that_makes_another_call(own_ranks):
    errors = own_ranks(2).run(error_of, allocate_or_reduce)
    assert all(type(error) is MismatchError and "empty" in str(error) for error in errors)


READS = {
    "all_reduce": lambda comm, x, out: comm.all_reduce(x),
    "all_gather": lambda comm, x, out: comm.all_gather(out, x[: len(x) // 2]),
    "reduce_scatter": lambda comm, x, out: comm.reduce_scatter(out[: len(x) // 2], x),
    "all_to_all": lambda comm, x, out: comm.all_to_all(out, x),
    "broadcast": lambda comm, x, out: [comm.broadcast(x, root) for root in (0, 1)],
    "exchange": lambda comm, x, out: comm.exchange([(x, 1 - comm.rank)], [(out, 1 - comm.rank)]),
}


def read_in_place(comm):
    for name, call in READS.items():
        x = comm.empty(8 * MIB + 1, torch.uint8)[1:].fill_(1)
        before = resident_mib()
        call(comm, x, torch.empty_like(x))
        assert resident_mib() - before >= 4, name
        comm.barrier()  # Freeing a tensor takes its pages from a peer that is still counting them.
        del x
        comm.barrier()


def test_peers_read_a_view_where_it_lies(own_ranks):
    own_ranks(2).run(read_in_place)


def allocate_and_drop(comm):
    for dtype in (torch.uint8, np.uint8) * 3:
        x = comm.empty(16 * MIB, dtype)
        x[:] = 1
        comm.all_reduce(x)
        view = x[5:]
        del x
        assert allocated_mib() == 16 * comm.size
        assert (view == comm.size).all()
        comm.barrier()
        del view
        comm.barrier()
        assert allocated_mib() == 0
    assert max(link.stat().st_size for link in heap_files()) == 16 * MIB


def test_memory_returns_with_the_last_view(own_ranks):
    own_ranks(3).run(allocate_and_drop)


def drop_in_flight(comm):
    x, out = comm.empty(COUNT, torch.int32).fill_(comm.rank), torch.empty(2 * COUNT).int()
    time.sleep(SETTLE * comm.rank)
    work = comm.all_gather(out, x, async_op=True)
    del x
    work.wait()
    assert torch.equal(out, torch.arange(2).repeat_interleave(COUNT).int())


def test_a_call_keeps_its_tensor(ranks):
    ranks(2).run(drop_in_flight)


def keep_one(comm):
    x = kept["x"] = comm.empty(COUNT, np.float32)
    x[:] = comm.rank + 1
    comm.all_reduce(x)
    comm.barrier()


def outlive(comm):
    with pytest.raises(PeerLostError):
        comm.barrier()
    comm.close()
    kept["x"] += 1
    assert (kept["x"] == 4).all()
    assert allocated_mib() == 4
    del kept["x"]
    gc.collect()
    assert heap_files() == []
    assert "mixcomm-heap" not in Path("/proc/self/maps").read_text()


def test_a_tensor_outlives_its_peer_and_its_communicator(own_ranks):
    pool = own_ranks(2)
    pool.run(keep_one)
    pool.signal(1, signal.SIGKILL)
    pool.run(outlive, on=[0])


def use_elsewhere(comm):
    x = comm.empty(COUNT, np.int32)
    with comm.split(0) as other:
        y = other.empty(COUNT, np.int32)
        x[:], y[:] = 1, 2
        other.all_reduce(x)
        comm.all_reduce(y)
    comm.all_reduce(y)
    assert (x == 2).all()
    assert (y == 8).all()


def test_another_communicator_takes_it_as_an_ordinary_tensor(ranks):
    ranks(2).run(use_elsewhere)


def drop_in_a_child(comm):
    x = comm.empty(COUNT, np.int32)
    x[:] = 7
    if (child := os.fork()) == 0:
        is_whole = (x == 7).all()
        del x
        os._exit(0 if is_whole else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (x == 7).all()


def test_a_forked_child_does_not_free_it(ranks):
    ranks(2).run(drop_in_a_child)


def overwrite(comm):
    kept["x"][:] = 1


def is_untouched(comm):
    return (kept["x"] == 1).all()


def reduce_for_ever(comm):
    x = kept["x"] = comm.empty(64 * MIB, np.int8)
    x[:] = 2
    while True:
        comm.all_reduce(x, op="bor")


@pytest.mark.parametrize("size", [2, 3])
def test_a_peer_that_wakes_after_the_failure_writes_nothing(own_ranks, size):
    pool, rest = own_ranks(size, timeout=TIMEOUT), range(1, size)
    pool.start(error_of, reduce_for_ever)
    time.sleep(1)
    pool.signal(0, signal.SIGSTOP)  # Nearly always amid its writes.
    assert_blame(pool.results(on=rest), CommTimeoutError, [0])
    pool.run(overwrite, on=rest)
    pool.signal(0, signal.SIGCONT)
    pool.results(on=[0])
    assert all(pool.run(is_untouched, on=rest))


def read_for_ever(comm, name):
    """Only the ranks' own values may ever be seen."""
    x, out = comm.empty(64 * MIB, np.int8), np.full(64 * MIB, 2, np.int8)
    kept["x"], x[:] = x, 2
    while True:
        READS[name](comm, x, out)
        assert out[::4096].min() == x[::4096].min() == 2


@pytest.mark.parametrize("name", ["all_to_all", "exchange"])
def test_a_peer_that_wakes_after_the_failure_takes_no_later_values(own_ranks, name):
    pool = own_ranks(2, timeout=TIMEOUT)
    pool.start(error_of, read_for_ever, name)
    time.sleep(1)
    pool.signal(0, signal.SIGSTOP)
    assert_blame(pool.results(on=[1]), CommTimeoutError, [0])
    pool.run(overwrite, on=[1])
    pool.signal(0, signal.SIGCONT)
    assert_blame(pool.results(on=[0]), CommTimeoutError, [0])
