"""MPI between hosts: when `auto` takes it, and over the libraries that drive RDMA cards."""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from mixcomm.communicator import context_of
from tests.backends.test_mixing import draw_case
from tests.conformance.cases import Call
from tests.conformance.test_point_to_point import receive_from_anyone, send_a_stream
from tests.launch.jobs import MIXCOMM, add_cable, starter
from tests.support import cards
from tests.support.pool import RankPool, mpirun_ranks

pytestmark = pytest.mark.slow

LONG_BYTES = 8 << 20
# Only the library under test is told of the second cable, and Open MPI's own TCP is turned off.
TRANSPORTS = {
    "UCX": "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
    " -x UCX_TLS=tcp,self -x UCX_NET_DEVICES=second",
    "libfabric": "--mca pml cm --mca mtl ofi --mca opal_common_ofi_provider_include tcp"
    " -x FI_TCP_IFACE=second",
}


def sent_over_second_cable():
    rows = map(str.split, Path("/proc/thread-self/net/dev").read_text().splitlines())
    return next(int(row[9]) for row in rows if row[0] == "second:")


def mix_calls(comm):
    shared = random.Random(4)
    for _ in range(300):
        Call(comm, draw_case(shared, shared, comm.size)).check()


def reduce_a_long_tensor(comm):
    x = np.full(LONG_BYTES // 8, comm.rank + 1.0)
    before = sent_over_second_cable()
    comm.barrier()
    comm.all_reduce(x)
    comm.barrier()
    assert (x == 3).all()
    return sent_over_second_cable() - before


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_calls_over_the_tcp_transport_of(cluster, transport):
    add_cable(cluster, "second", ["10.6.0.1/24", "10.6.0.2/24"])
    options = ["--mca", "btl", "self", *TRANSPORTS[transport].split()]
    launch = partial(mpirun_ranks, launcher=cluster.mpirun([], options=options))
    with RankPool(2, launch=launch, backend="mpi") as pool:
        assert min(pool.run(reduce_a_long_tensor)) >= LONG_BYTES
        pool.run(mix_calls)
        pool.run(send_a_stream)
        pool.run(receive_from_anyone, 1000, True)


def choices(comm):
    with comm.split(0) as both, comm.split(comm.rank) as alone:
        routes = [each.stats()["routes"]["cpu"]["barrier"] for each in (comm, both, alone)]
    return [route[0]["backend"] for route in routes], context_of(comm).control.why_not_mpi


def test_auto_needs_an_active_card_on_every_host(cluster, tmp_path):
    cards.set_rdma_card(cluster[0])
    cards.set_rdma_card(cluster[1], "1: DOWN")
    with starter() as start:
        job = start(cluster.mpirun([*MIXCOMM, "info", "--json", tmp_path / "info.json"]))
        assert job.finish() == 0, job.err
    routing = json.loads((tmp_path / "info.json").read_text())["routing"]
    assert routing["routes"]["cpu"]["barrier"][0]["backend"] == "native"
    assert "not mpi: on rank 1: no RDMA card is active" in routing["notes"][0]

    cards.set_rdma_card(cluster[1])
    with RankPool(2, launch=partial(mpirun_ranks, launcher=cluster.mpirun([]))) as pool:
        assert pool.run(choices) == [(["mpi", "mpi", "native"], None)] * 2
