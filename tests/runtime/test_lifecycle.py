"""Import, set-up, close, fork and exit."""

import errno
import os
import resource
import signal
import time
from unittest import mock

import numpy as np
import pytest
import torch

import mixcomm
from mixcomm import CommError, PeerLostError
from mixcomm.communicator import context_of
from tests.support.failures import assert_blame, error_of
from tests.support.scripts import run_script


def count_ranks(comm):
    x = np.ones(1, int)
    comm.all_reduce(x)
    return x[0]


def outcomes(results):
    return [(result.returncode, result.stdout.strip(), result.stderr) for result in results]


def test_neither_torch_nor_mpi_is_imported():
    script = """
        import sys
        import mixcomm
        import numpy as np

        with mixcomm.init() as comm:
            comm.all_reduce(np.ones(3))
        print(sorted({"torch", "mpi4py"} & set(sys.modules)))
    """
    assert outcomes(run_script(script, 2)) == [(0, "[]", "")] * 2


def describe(comm):
    return comm.local_rank, comm.local_size, comm.host_index, type(comm.backends)


def test_ranks_on_one_host(ranks):
    assert ranks(3).run(describe) == [(rank, 3, 0, tuple) for rank in range(3)]


def init_alone(_):
    with mock.patch.dict(os.environ, clear=True), mixcomm.init() as comm:
        return comm.rank, comm.size, comm.world_ranks, count_ranks(comm)


def test_without_a_launcher_a_process_is_a_group_of_one(ranks):
    assert ranks(2).run(init_alone) == [(0, 1, (0,), 1)] * 2


def use_after_close(_):
    with mixcomm.init() as comm:
        assert count_ranks(comm) == 2
    comm.close()
    x = np.ones(1)
    for call in (comm.barrier, lambda: comm.send(x, 0), lambda: comm.split(0)):
        with pytest.raises(CommError, match="closed"):
            call()


def test_calls_after_close_raise(ranks):
    ranks(2).run(use_after_close)


def close_with_calls_in_flight(_):
    x, received = np.ones(300_000), np.zeros(300_000)
    with mixcomm.init() as comm:
        if comm.rank == 1:
            time.sleep(0.1)
        work = comm.all_reduce(x, async_op=True)
        if comm.rank == 0:
            comm.send(np.ones(300_000), 1, async_op=True)
        else:
            comm.recv(received, 0)
            assert received.all()
    assert work.wait() is None
    return set(x.tolist())


def test_close_finishes_calls_in_flight(ranks):
    assert ranks(2).run(close_with_calls_in_flight) == [{2}] * 2


def outlive_the_parent(_):
    with mixcomm.init() as parent:
        child = parent.split(parent.rank // 2)
    with child, child.split(0) as grandchild:
        return count_ranks(child), count_ranks(grandchild)


def test_a_split_communicator_outlives_its_parent(ranks):
    assert ranks(3).run(outlive_the_parent) == [(2, 2), (2, 2), (1, 1)]


def raise_inside_with(_):
    with pytest.raises(KeyError, match="mine"), mixcomm.init() as comm:  # noqa: PT012
        if comm.rank == 0:
            raise KeyError("mine")
        assert error_of(comm, count_ranks).ranks == [0]
        raise KeyError("mine")


def test_leaving_a_with_block_by_an_exception_keeps_it_and_frees_the_peers(ranks):
    ranks(2).run(raise_inside_with)


def init_as_on_condas_python(comm):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(os, "memfd_create", raising=False)
        with mixcomm.init() as new:
            return count_ranks(new)


def test_a_python_without_memfd_create(ranks):
    assert ranks(2).run(init_as_on_condas_python) == [2, 2]


def init_without_memfd(comm):
    if comm.rank == 0:
        os.memfd_create = mock.Mock(side_effect=OSError(errno.EPERM, os.strerror(errno.EPERM)))
    mixcomm.init()


def init_without_address_space(comm):
    """Too little for a thread's stack or for the shared memory, whichever is wanted first."""
    if comm.rank == 2:
        with open("/proc/self/statm") as statm:
            in_use = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**20, resource.RLIM_INFINITY))
    mixcomm.init()


@pytest.mark.parametrize(
    ("init", "culprit", "causes"),
    [
        (init_without_memfd, 0, [errno.EPERM]),
        (init_without_address_space, 2, [errno.ENOMEM, errno.EAGAIN]),
    ],
)
def test_set_up_that_fails_on_one_rank_fails_on_all(own_ranks, init, culprit, causes):
    for error in own_ranks(3).run(error_of, init, timeout=15):
        assert error.ranks == [culprit]
        assert f"rank {culprit}" in str(error)
        assert any(os.strerror(cause) in str(error) for cause in causes), error


class CallsInTheWorker(torch.utils.data.Dataset):
    def __init__(self, comm):
        self.comm = comm

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return str(error_of(self.comm, count_ranks))


def load_data_with_a_call_in_flight(comm):
    x = np.ones(300_000)
    if comm.rank == 0:
        work = comm.all_reduce(x, async_op=True)
        loader = torch.utils.data.DataLoader(
            CallsInTheWorker(comm), batch_size=None, num_workers=1, multiprocessing_context="fork"
        )
        assert ["fork" in message for message in loader] == [True] * 4
        comm.send(np.zeros(1), 1)
        work.wait()
    else:
        comm.recv(np.zeros(1), 0)
        comm.all_reduce(x)
    return set(x.tolist()), count_ranks(comm)


def test_a_data_loader_forks_with_a_call_in_flight(own_ranks):
    assert own_ranks(2).run(load_data_with_a_call_in_flight) == [({2}, 2)] * 2


@pytest.mark.parametrize("ending", ["pass", "comm.close()", "del comm"])
def test_a_forked_child_that_exits_normally_harms_nobody(ending):
    script = f"""
        import os, sys, warnings
        import mixcomm
        import numpy as np

        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, on fork with threads.
        comm = mixcomm.init()
        x = np.ones(300_000)
        work = comm.all_reduce(x, async_op=True)
        if os.fork() == 0:
            {ending}
            sys.exit()
        _, status = os.wait()
        work.wait()
        comm.all_reduce(x)
        print(status, set(x.tolist()))
    """
    assert outcomes(run_script(script, 2)) == [(0, "0 {4.0}", "")] * 2


def fork_a_sleeper(_):
    if (child := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    return child


def test_an_orphan_does_not_hide_its_parents_death(own_ranks):
    pool = own_ranks(3)
    (orphan,) = pool.run(fork_a_sleeper, on=[1])
    try:
        pool.signal(1, signal.SIGKILL)
        assert_blame(pool.run(error_of, count_ranks, on=[0, 2], timeout=10), PeerLostError, [1])
    finally:
        os.kill(orphan, signal.SIGKILL)


@pytest.mark.parametrize(
    "last_call",
    [
        "comm.all_reduce(x)",
        "comm.broadcast(x[-1:], 0)",
        "comm.broadcast(x, 0)",
        "comm.all_reduce(x, async_op=True) if comm.rank == 0 else comm.all_reduce(x)",
        "comm.send(x, 1, async_op=True) if comm.rank == 0 else comm.recv(x, 0)",
        "comm.split(0).all_reduce(x)",
    ],
)
def test_a_script_may_end_without_close(last_call):
    """Rank 0 is on its way out before rank 1 makes the last call."""
    script = f"""
        import time
        import mixcomm
        import numpy as np

        comm = mixcomm.init()
        x = np.full(300_000, 7 if comm.rank == 0 else 0)
        time.sleep(0.3 * comm.rank)
        {last_call}
        print(x[-1])
    """
    assert outcomes(run_script(script, 2)) == [(0, "7", "")] * 2


@pytest.mark.parametrize(
    ("exit_", "status"), [("sys.exit()", 0), ("os._exit(0)", 0), ("raise KeyError", 1)]
)
def test_a_call_that_needs_a_rank_that_exited(exit_, status):
    script = f"""
        import os, sys
        import mixcomm

        comm = mixcomm.init()
        if comm.rank == 0:
            {exit_}
        try:
            comm.barrier()
        except mixcomm.PeerLostError as error:
            print(error.ranks)
    """
    leaver, stayer = outcomes(run_script(script, 2))
    assert leaver[0] == status
    assert stayer == (0, "[0]", "")


def test_a_receive_that_is_never_matched_does_not_hold_up_the_exit():
    script = """
        import mixcomm
        import numpy as np

        comm = mixcomm.init()
        work = comm.recv(np.zeros(3), None, async_op=True)
        comm.barrier()
    """
    assert outcomes(run_script(script, 2, timeout=15)) == [(0, "", "")] * 2


def gather_long_values(comm):
    values = context_of(comm).all_gather(str(comm.rank) * (9 << 20))
    return [(value[0], len(value)) for value in values]


def test_the_ranks_values_together_may_exceed_a_control_message(ranks):
    assert ranks(4).run(gather_long_values) == [[(digit, 9 << 20) for digit in "0123"]] * 4
