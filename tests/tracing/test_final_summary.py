"""The summary that `MIXCOMM_LOG=1` prints at the end."""

import contextlib
import functools
import io
import os
import signal
import time
from unittest import mock

import numpy as np
import pytest

import mixcomm
from mixcomm._runtime import shrink
from mixcomm._tracing import final_summary
from tests.support.scripts import run_script

FOREVER = 1000


def tables_in(printed):
    return [table.splitlines()[1:] for table in printed.split("op  ")[1:]]


def printed_by(world, program, wait=FOREVER):
    with (
        mock.patch.dict(os.environ, MIXCOMM_LOG="1"),
        mock.patch.object(final_summary, "_LONGEST_WAIT", wait),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(ZeroDivisionError, mixcomm.CommError),
        mixcomm.init() as comm,
    ):
        comm.all_reduce(np.ones(2))
        program(comm, world)
    return printed.getvalue()


def send_among_the_others(comm, _world):
    with comm.split(comm.rank > 0) as part:
        if comm.rank > 0:
            time.sleep(0.1)
            part.send(np.ones(1), 1) if part.rank == 0 else part.recv(np.ones(1), 0)


def test_rank_0_prints_the_calls_of_all_once(ranks):
    printed, *others = ranks(3).run(printed_by, send_among_the_others)
    (table,) = tables_in(printed)
    assert [line.split()[0] for line in table] == ["all_reduce", "recv", "send"]
    assert others == ["", ""]


def ask_for_it(comm, _world):
    comm.log_summary()
    comm.barrier()


def ask_too_early(comm, _world):
    comm.log_summary()
    comm.all_reduce(np.ones(2))


@pytest.mark.parametrize(("program", "counts"), [(ask_for_it, ["1"]), (ask_too_early, ["1", "2"])])
def test_it_is_printed_again_only_after_more_calls(ranks, program, counts):
    printed, _ = ranks(2).run(printed_by, program)
    assert [row.split()[4] for (row,) in tables_in(printed)] == counts


def outlast_rank_0(comm, _world):
    group = mixcomm.communicator.context_of(comm).group
    while comm.rank == 1 and not group.has_left(0):
        time.sleep(0.005)


def raise_on_rank_0(comm, world):
    outlast_rank_0(comm, world)
    return 1 / comm.rank


@pytest.mark.parametrize(("program", "wait"), [(outlast_rank_0, 0.05), (raise_on_rank_0, FOREVER)])
def test_it_does_not_wait_for_a_rank_that_goes_on(ranks, program, wait):
    printed, _ = ranks(2).run(printed_by, program, wait)
    ((row, note),) = tables_in(printed)
    assert row.startswith("all_reduce")
    assert "leaves out rank 1" in note


def go_on_in_a_new_communicator(comm, _world):
    with comm.shrink() as successor:
        successor.all_reduce(np.ones(2))


def test_a_job_that_shrinks_has_one_table(ranks):
    printed, _ = ranks(2).run(printed_by, go_on_in_a_new_communicator)
    assert [row.split()[4] for (row,) in tables_in(printed)] == ["2"]


def fail_to_shrink(comm, _world, step):
    with mock.patch.object(shrink, step, side_effect=ZeroDivisionError):
        comm.shrink()


@pytest.mark.parametrize("step", ["decide", "start_on"])
def test_so_has_one_that_fails_to(ranks, step):
    printed, _ = ranks(2).run(printed_by, functools.partial(fail_to_shrink, step=step))
    (rows,) = tables_in(printed)
    assert rows[0].startswith("all_reduce")


def test_the_argument_alone_prints_nothing(capsys):
    with mixcomm.init(rank=0, size=1, log=True) as comm:
        comm.all_reduce(np.ones(2))
    assert capsys.readouterr().out == ""


def test_it_is_printed_at_exit_after_a_death():
    script = """
        import os, signal, mixcomm
        comm = mixcomm.init()
        comm.barrier()
        if comm.rank == 1:
            comm.recv(bytearray(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        comm.send(bytearray(1), 1)
        comm.barrier()
    """
    first, second = run_script(script, 2, env={"MIXCOMM_LOG": "1"})
    assert (first.returncode, second.returncode) == (1, -signal.SIGKILL)
    ((barrier, _, note),) = tables_in(first.stdout)
    assert (barrier.split()[4], "leaves out rank 1" in note) == ("1", True)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group()"])
def test_an_unedited_torch_script_gets_it(tmp_path, ending):
    script = f"""
        import os, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        dist.all_reduce(torch.ones(4), group=dist.new_group())
        {ending}
    """
    results = run_script(script, 2, env={"MIXCOMM_LOG": "1", "MIXCOMM_REPLACE": "gloo"}, timeout=90)
    assert [result.returncode for result in results] == [0, 0]
    ((row,),) = tables_in(results[0].stdout + results[1].stdout)
    assert row.split()[:5] == ["all_reduce", "native", "2", "16", "1"]
