"""What a communicator costs: memory, descriptors, threads and idle time."""

import gc
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import mixcomm

MIB = 2**20


def memory(file, field):
    (kibibytes,) = re.findall(rf"^{field}:\s+(\d+) kB", Path("/proc/self", file).read_text(), re.M)
    return int(kibibytes) * 1024


def use_every_op(comm, x, out):
    part = x[: x.size // comm.size]
    comm.all_reduce(x)
    comm.all_reduce(x, op="avg", async_op=True).wait()
    comm.reduce(x, 0)
    comm.broadcast(x, 0)
    comm.all_gather(out, part)
    comm.all_gather(out, out.reshape(comm.size, -1)[comm.rank])
    comm.reduce_scatter(part, out)
    comm.reduce_scatter(out.reshape(comm.size, -1)[comm.rank], out)
    comm.gather(out, part, 0)
    comm.scatter(part, out, 0)
    comm.all_to_all(out, x)
    # The message arrives well before its receive is posted.
    sending = comm.send(x, (comm.rank + 1) % comm.size, async_op=True)
    comm.barrier()
    comm.recv(out, (comm.rank - 1) % comm.size)
    sending.wait()
    comm.barrier()


def measure_extra_memory(world):
    x, out = np.ones((2, 48 * MIB // 4), np.float32)
    world.barrier()
    # Pss counts a page that ranks share once among them; VmHWM also sees what was freed again.
    before = memory("smaps_rollup", "Pss")
    with mixcomm.init() as comm:
        use_every_op(comm, x[:MIB], out[:MIB])
        peak = memory("status", "VmHWM")
        use_every_op(comm, x, out)
        extra = memory("smaps_rollup", "Pss") - before
        comm.barrier()
    return extra, memory("status", "VmHWM") - peak


def test_extra_memory_is_small_and_does_not_grow_with_the_message(own_ranks):
    for extra, growth in own_ranks(8).run(measure_extra_memory):
        assert extra < 16 * MIB
        assert growth < 2 * MIB


def holdings():
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": Path("/proc/self/maps").read_text().count("memfd:"),
    }


def assert_holdings_return_to(expected):
    # A joined thread stays listed for a moment.
    deadline = time.monotonic() + 2
    while (actual := holdings()) != expected and time.monotonic() < deadline:
        time.sleep(0.01)
    assert actual == expected


def close_many(world):
    before = holdings()
    for index in range(40):
        with mixcomm.init() as comm, comm.split(0) as group:
            group.all_reduce(np.ones(1000), async_op=True).wait()
            world.barrier()
            if index % 4 == 0:
                group.abort()
    assert_holdings_return_to(before)


def test_closed_communicators_leave_nothing_behind(own_ranks):
    own_ranks(2).run(close_many)


def make_many_calls(comm):
    x, strided, peer = np.zeros(4), np.zeros(8)[::2], 1 - comm.rank

    def rounds(count):
        for _ in range(count):
            comm.all_reduce(x)
            comm.all_reduce(strided, async_op=True).wait()
            comm.exchange([(x, peer)], [(strided, peer)])
        gc.collect()
        return memory("status", "RssAnon"), sys.getallocatedblocks()

    warmed_up = rounds(500)
    return np.subtract(rounds(10_000), warmed_up).tolist()


def test_calls_leave_nothing_behind(own_ranks):
    for grown_bytes, new_objects in own_ranks(2).run(make_many_calls):
        assert grown_bytes < MIB / 2
        assert new_objects < 1000  # A leak would add one for each of 10,000 rounds.


def soak(world):
    x, peer = np.zeros(4), 1 - world.rank
    world.logging = True

    def live_through(communicators):
        for _ in range(communicators):
            with world.split(0) as comm:
                comm.all_reduce(x, async_op=True).wait()
                comm.exchange([(x, peer)], [(x, peer)])
                for _ in range(1000):
                    comm.all_reduce(x)
        gc.collect()
        return memory("status", "RssAnon")

    warmed_up, held = live_through(50), holdings()
    grown = live_through(1000) - warmed_up
    assert_holdings_return_to(held)
    return grown


@pytest.mark.slow
def test_a_million_logged_calls_on_a_thousand_communicators_leave_all_flat(own_ranks):
    assert max(own_ranks(2).run(soak, timeout=100)) < MIB


def shared_names(_):
    """Files in /dev/shm and TCP sockets that this process has."""
    links = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
    mapped = Path("/proc/self/maps").read_text().split()
    tcp_inodes = {
        line.split()[9]
        for table in Path("/proc/self/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    }
    files = [name for name in links + mapped if name.startswith("/dev/shm/")]
    return files, tcp_inodes & set(re.findall(r"socket:\[(\d+)]", " ".join(links)))


def test_a_single_host_job_uses_neither_dev_shm_nor_tcp(own_ranks):
    assert own_ranks(3).run(shared_names) == [([], set())] * 3


def share_of_a_core_while_waiting(comm, seconds):
    """Rank 0 is late; the others wait for it, each in a different way."""
    x = np.ones(3)
    started, used = time.monotonic(), time.process_time()
    if comm.rank == 0:
        time.sleep(seconds)
        comm.send(x, 1)
        comm.recv(np.ones(MIB), 2)
    elif comm.rank == 1:
        comm.recv(x, 0)
    elif comm.rank == 2:
        comm.send(np.ones(MIB), 0)
    if comm.rank == 3:
        comm.all_reduce(x, async_op=True).wait()
    else:
        comm.all_reduce(x)
    return (time.process_time() - used) / (time.monotonic() - started)


def test_a_waiting_rank_sleeps(ranks):
    assert max(ranks(5).run(share_of_a_core_while_waiting, 5)) < 0.05


def wait_in_a_barrier(comm, seconds):
    used = time.process_time()
    time.sleep(seconds * comm.rank)
    comm.barrier()
    return (time.process_time() - used) / seconds


def test_a_rank_with_a_core_to_itself_sleeps_too(ranks):
    assert max(ranks(2).run(wait_in_a_barrier, 1)) < 0.05
