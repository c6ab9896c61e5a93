"""When backends start, what a missing one does, and sharing a library with the program."""

import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import mixcomm
from tests.backends.jobs import assert_clean, side_by_side
from tests.support.failures import assert_blame, error_of
from tests.support.scripts import run_script

PACKAGES = {"mpi": "mpi4py", "gloo": "torch"}


def assert_sums(comm, **options):
    x = np.arange(3) + comm.rank
    result = comm.all_reduce(x, **options)
    if result:
        result.wait()
    assert x.tolist() == [sum(range(start, start + comm.size)) for start in range(3)]


def ask_for_what_is_missing(world, library, lacking, store):
    x, peer = np.ones(1), (world.rank + 1) % world.size
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIXCOMM_STORE", str(store))
        if world.rank in lacking:
            patch.setitem(sys.modules, PACKAGES[library], None)
        errors = [
            error_of(None, lambda _: mixcomm.init(backend=library)),
            error_of(None, lambda _: mixcomm.init(backends=[library] * (world.rank == 2))),
        ]
        comm = mixcomm.init()
    with comm:
        assert set(world.backends) - set(comm.backends) >= {library}
        for call in [
            lambda _: comm.all_reduce(x, backend=library),
            lambda _: comm.barrier(backend=library, async_op=True),
            lambda _: comm.all_reduce_many([x], backend=library),
            lambda _: comm.send(x, peer, backend=library),
        ]:
            errors.append(error_of(comm, call))
            assert_sums(comm)
        assert x == 1
        assert library not in comm.stats()
    return errors


@pytest.mark.parametrize("lacking", [[1], [0, 1, 2]], ids=["one", "all"])
def test_a_missing_library_gives_all_ranks_one_error(mixed, library, lacking, tmp_path):
    by_rank = mixed.run(ask_for_what_is_missing, library, lacking, tmp_path)
    errors = [error for errors in by_rank for error in errors]
    assert_blame(errors, mixcomm.CommError, lacking)
    (message,) = set(map(str, errors))
    assert f"pip install {PACKAGES[library]}" in message


def barrier_on(comm, backend):
    comm.barrier(backend=backend)


def test_mpi_in_a_job_that_mpi_did_not_start(ranks):
    errors = ranks(3).run(error_of, barrier_on, "mpi")
    assert_blame(errors, mixcomm.CommError, [0, 1, 2])
    assert "start it with mpirun" in str(errors[0])
    ranks(3).run(assert_sums)


def fail_to_start_gloo(world, async_op):
    with world.split(0) as comm:
        with pytest.MonkeyPatch.context() as patch:
            if comm.rank == 1:
                patch.setenv("GLOO_SOCKET_IFNAME", "nonesuch0")
            error = error_of(comm, lambda _: assert_sums(comm, backend="gloo", async_op=async_op))
        assert_sums(comm)
        assert_sums(comm, backend="gloo")
    return error


@pytest.mark.parametrize("async_op", [False, True])
def test_a_start_that_fails_on_one_rank_can_be_tried_again(ranks, async_op):
    errors = ranks(3).run(fail_to_start_gloo, async_op)
    assert_blame(errors, mixcomm.CommError, [1])
    (message,) = set(map(str, errors))
    assert "starting gloo failed on rank 1" in message
    assert "nonesuch0" in message


def pass_a_ring(comm, backend):
    x, dst, src = np.full(1, -1), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    comm.exchange([(np.array([comm.rank]), dst)], [(x, src)], backend=backend)
    assert x == src


def start_at_first_use(world, library, async_op):
    with mixcomm.init() as comm:
        assert library not in comm.stats()
        with pytest.raises(ValueError, match=rf"init\(backends=\['{library}'\]\)"):
            pass_a_ring(comm, library)
        first = comm.barrier(backend=library, async_op=async_op)
        pass_a_ring(comm, library)
        assert first is None or first.wait() is None
        assert_sums(comm, backend=library)
        assert set(comm.stats()[library]["ops"]) == {"barrier", "send", "recv", "all_reduce"}


@pytest.mark.parametrize("async_op", [False, True])
def test_a_collective_starts_a_backend_and_a_send_does_not(mixed, library, async_op):
    mixed.run(start_at_first_use, library, async_op)


def share_mpi(comm):
    from mpi4py import MPI

    world, mine, total = MPI.COMM_WORLD, np.full(1, -1), np.ones(5)
    anything = world.Irecv(mine, MPI.ANY_SOURCE, MPI.ANY_TAG)
    x = np.ones(100_000)
    # The two reductions start in opposite orders on odd and even ranks.
    if comm.rank % 2:
        work = comm.all_reduce(x, backend="mpi", async_op=True)
        world.Allreduce(MPI.IN_PLACE, total)
    else:
        world.Allreduce(MPI.IN_PLACE, total)
        work = comm.all_reduce(x, backend="mpi", async_op=True)
    pass_a_ring(comm, "mpi")
    work.wait()
    with comm.split(comm.rank // 2) as pair:
        assert_sums(pair, backend="mpi")
    world.Send(np.array([77]), (world.rank + 1) % world.size)
    anything.Wait()
    assert (mine[0], set(total), set(x)) == (77, {comm.size}, {comm.size})


def test_the_program_may_use_mpi4py_meanwhile(mixed):
    mixed.run(share_mpi)


def share_torch(world, path):
    with world.split(0) as comm:
        assert_sums(comm, backend="gloo")
        assert not dist.is_initialized()
        dist.init_process_group("gloo", f"file://{path}", rank=comm.rank, world_size=comm.size)
        ours, theirs = torch.ones(1000), torch.full([1000], 2.0)
        starts = [
            lambda: comm.all_reduce(ours, backend="gloo", async_op=True),
            lambda: dist.all_reduce(theirs, async_op=True),
        ]
        for work in [start() for start in (starts[::-1] if comm.rank % 2 else starts)]:
            work.wait()
        assert (set(ours.tolist()), set(theirs.tolist())) == ({comm.size}, {2 * comm.size})
        dist.destroy_process_group()
        assert_sums(comm, backend="gloo")


def test_the_program_may_use_torchs_global_group_meanwhile(own_ranks, tmp_path):
    own_ranks(3).run(share_torch, tmp_path / "store")


def test_a_job_is_not_harmed_by_broken_libraries_that_it_does_not_use(tmp_path):
    for package in PACKAGES.values():
        (tmp_path / f"{package}.py").write_text("print('imported'); raise OSError('no libfoo.so')")
    script = """
        import numpy as np, mixcomm
        comm = mixcomm.init()
        comm.split(0).barrier()
        print("used", flush=True)
        try:
            comm.barrier(backend="gloo")
        except mixcomm.CommError as error:
            print(error)
        comm.all_reduce(np.ones(1))
    """
    for rank in run_script(script, 2, env={"PYTHONPATH": str(tmp_path)}):
        assert_clean(rank)
        assert rank.stdout.splitlines() == [
            "used",
            "imported",
            "starting gloo failed on ranks 0, 1: OSError: no libfoo.so",
        ]


BEFORE_MPI_INIT = {
    "subgroup": """
        comm = mixcomm.init()
        half = comm.split(comm.rank)
        try:
            half.barrier(backend="mpi")
        except mixcomm.CommError as error:
            assert 'init(backends=["mpi"])' in str(error)
        else:
            sys.exit("a subgroup initialised MPI")
        assert not {"torch", "mpi4py.MPI"} & set(sys.modules)
        x = np.ones(1)
        comm.all_reduce(x, backend="mpi", async_op=True).wait()
        half.all_reduce(x, backend="mpi")
        assert x == 2 and "torch" not in sys.modules
    """,
    "single-threaded": """
        import mpi4py
        mpi4py.rc.thread_level = "funneled"
        comm = mixcomm.init()
        try:
            comm.barrier(backend="mpi")
        except mixcomm.CommError as error:
            assert "MPI_THREAD_MULTIPLE" in str(error)
        else:
            sys.exit("mpi started without threads")
        comm.barrier()
    """,
    "finalised-by-the-program": """
        from mpi4py import MPI
        comm = mixcomm.init(backend="mpi")
        comm.barrier()
        MPI.Finalize()
    """,
}


@pytest.fixture(scope="module")
def jobs():
    return side_by_side(BEFORE_MPI_INIT, store=True)


@pytest.mark.parametrize("name", BEFORE_MPI_INIT)
def test_who_initialises_mpi(jobs, name):
    assert_clean(jobs[name].result())
