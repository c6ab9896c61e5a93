"""The ways in which the `mpi` backend starts a message, and finds its length wrong."""

from unittest import mock

import numpy as np
import pytest

from mixcomm import MismatchError
from mixcomm.backends import mpi


def move_long_messages(world):
    with world.split(0) as comm, mock.patch.object(mpi, "_MOST_BYTES", 1000):
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        for count in (250, 251, 30_000):
            ramp = np.arange(count, dtype=np.int32)
            single, paired = np.zeros_like(ramp), np.zeros_like(ramp)
            receive = comm.recv(single, None, backend="mpi", async_op=True)
            comm.send(ramp + comm.rank, after, backend="mpi")
            assert receive.wait() == before
            comm.exchange([(ramp + comm.rank, after)], [(paired, before)], backend="mpi")
            assert (single == ramp + before).all()
            assert (paired == ramp + before).all()
            x = np.tile(ramp + comm.rank, comm.size)
            out = np.zeros_like(x)
            comm.all_to_all(out, x, backend="mpi")
            assert (out.reshape(comm.size, -1) == ramp + np.arange(comm.size)[:, None]).all()


def test_messages_too_long_for_a_count(mixed):
    mixed.run(move_long_messages)


def receive_from_anyone(world, length):
    comm = world.split(0)
    comm.barrier(backend="mpi")
    if comm.rank == 2:
        comm.send(np.zeros(length), 0, backend="mpi")
    with pytest.raises(MismatchError, match="expected 32 bytes on mpi, but rank 2 sent"):
        comm.recv(np.zeros(16)[:4], None, backend="mpi", tag=comm.rank)
    comm.close()


@pytest.mark.parametrize("length", [3, 5])
def test_a_receive_from_any_rank_names_the_sender_of_a_wrong_length(mixed, length):
    mixed.run(receive_from_anyone, length)
