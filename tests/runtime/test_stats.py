import numpy as np

import mixcomm


def count_calls(_):
    with mixcomm.init() as comm:
        x = np.ones(10, np.float32)
        comm.all_reduce(x)
        snapshot = comm.stats()
        comm.all_reduce(np.ones(20)[::2], async_op=True).wait()
        comm.broadcast(x, 0)
        comm.barrier()
        comm.send(x, 1) if comm.rank == 0 else comm.recv(x, 0)
        return snapshot, comm.stats()


def test_calls_and_bytes_are_counted_by_op(ranks):
    for rank, (snapshot, stats) in enumerate(ranks(2).run(count_calls)):
        assert snapshot["native"]["ops"]["all_reduce"] == {"calls": 1, "bytes": 40}
        native = stats["native"]
        assert {op: entry for op, entry in native["ops"].items() if entry["calls"]} == {
            "all_reduce": {"calls": 2, "bytes": 120},
            "broadcast": {"calls": 1, "bytes": 40},
            "barrier": {"calls": 1, "bytes": 0},
            ["send", "recv"][rank]: {"calls": 1, "bytes": 40},
        }
        assert (native["calls"], native["bytes"]) == (5, 200)


def call_on_a_split_communicator(comm):
    with comm.split(0) as group:
        before = comm.stats()
        group.all_reduce(np.ones(1))
        assert comm.stats() == before
        return group.stats()["native"]["calls"]


def test_each_communicator_counts_its_own_calls(ranks):
    assert ranks(2).run(call_on_a_split_communicator) == [1, 1]
