"""What a running job records: who waited, for which line, and why it failed."""

import operator
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import mixcomm
import mixcomm.torch
from mixcomm._tracing.records import DONE
from mixcomm._tracing.trace import read_trace
from mixcomm.compress import CompressedAllReduce
from mixcomm.elastic import DataParallel
from tests.support.pool import RankPool
from tests.torch_front.models import batch, network, sharded
from tests.torch_front.worlds import join
from tests.tracing.traced import events, is_within, source_at, traced

SAMPLE = Path(__file__).parent / "trace-v2"


def after_rank_0_has_begun_to_wait(comm):
    """Rank 1 goes on only once rank 0's live trace ends in a wait."""
    while comm.rank == 1 and read_trace(os.environ["FOLDER"]).ranks[0].open_wait is None:
        time.sleep(0.005)


def with_folder(world, folder, *arguments):
    os.environ["FOLDER"] = str(folder)
    return traced(world, folder, *arguments)


def every_way_to_wait(comm):
    x, peer = np.ones(4, np.float32), 1 - comm.rank
    comm.all_reduce(x)
    after_rank_0_has_begun_to_wait(comm)
    work = comm.broadcast(x, 1, async_op=True)
    work.wait()
    work.wait()  # It is done already.
    comm.send(x, 1) if comm.rank == 0 else comm.recv(x, 0)
    after_rank_0_has_begun_to_wait(comm)
    comm.reduce(x, 0, async_op=True)
    comm.barrier()
    work = comm.exchange([(x, peer)], [(x.copy(), peer)], async_op=True)
    while not work.is_completed():
        time.sleep(0.005)


def test_calls_say_whether_the_program_went_on_and_waits_where_it_did_not(ranks, tmp_path):
    ranks(2).run(with_folder, tmp_path, every_way_to_wait)
    seen = events(tmp_path)
    assert [(each.op, each.is_async, each.source[:14]) for each in seen if each.op != "wait"] == [
        ("all_reduce", False, "comm.all_reduc"),
        ("broadcast", True, "work = comm.br"),
        ("send", False, "comm.send(x, 1"),
        ("reduce", True, "comm.reduce(x,"),
        ("barrier", False, "comm.barrier()"),
        ("recv", True, "work = comm.ex"),
        ("send", True, "work = comm.ex"),
    ]
    waits = [(each.source, each.record["outcome"]) for each in seen if each.op == "wait"]
    assert waits == [("work.wait()", DONE), ("comm.barrier()", DONE)]


def compressed(comm):
    all_reduce, x = CompressedAllReduce(comm, "int8"), np.ones(1024, np.float32)
    all_reduce(x)
    all_reduce(x, async_op=True)


def test_a_compressed_call_is_one_wait_around_its_transfers(ranks, tmp_path):
    ranks(2).run(traced, tmp_path, compressed)
    blocking, not_blocking = (
        [each for each in events(tmp_path) if each.source == source]
        for source in ("all_reduce(x)", "all_reduce(x, async_op=True)")
    )
    wait, *inner = blocking
    assert wait.op == "wait"
    assert all(is_within(each, wait) for each in inner)
    for calls in inner, not_blocking:
        assert [(each.op, each.is_async, each.codec) for each in calls] == [
            ("all_gather", True, ""),
            ("all_to_all", True, "int8"),
            ("all_gather", True, "int8"),
        ]
        plain = [each.record["bytes"] * each.record["compression"] for each in calls]
        assert plain == pytest.approx([0, 4096, 4096])


def from_a_thread_of_the_libraries(comm):
    thread = threading.Thread(target=comm.barrier)
    [thread.start(), thread.join()]


def test_a_thread_without_a_line_of_its_own_has_the_main_threads(tmp_path):
    traced(None, tmp_path, from_a_thread_of_the_libraries, {"rank": 0, "size": 1})
    assert [each.source for each in events(tmp_path)] == ["[thread.start(), thread.join()]"]


def test_any_file_name_fits_in_a_note(tmp_path):
    name = 'a "b"\\\né.py'
    program = eval(compile("lambda comm: comm.barrier()", name, "eval"))
    traced(None, tmp_path, program, {"rank": 0, "size": 1})
    own = read_trace(tmp_path).ranks[0]
    assert own.site(own.find()[0]) == f"{name}:1"


def plain_ddp():
    return DistributedDataParallel(network())


def compressed_ddp():
    mixcomm.torch.register_compression(model := plain_ddp(), "int8")
    return model


def ddp_with_a_hook_of_torchs():
    (model := plain_ddp()).register_comm_hook(None, fp16_compress_hook)
    return model


def train_with_a_late_rank(comm, folder, make_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIXCOMM_TRACE", str(folder))
        join(comm)
    os.environ["FOLDER"] = str(folder)
    model = make_model()
    for step in range(3):
        loss = model(batch(comm.rank, step)).sum()
        if step == 2 and make_model is not sharded:
            comm.barrier()
            after_rank_0_has_begun_to_wait(comm)
        loss.backward()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def torch_ranks():
    with RankPool(2) as pool:
        yield pool


@pytest.mark.parametrize(
    ("make_model", "op", "wrapper"),
    [
        (plain_ddp, "all_reduce", "ddp"),
        (compressed_ddp, "all_to_all", "ddp"),
        (ddp_with_a_hook_of_torchs, "all_reduce", ""),
    ],
)
def test_ddps_wait_for_its_buckets_is_seen(torch_ranks, tmp_path, make_model, op, wrapper):
    torch_ranks.run(train_with_a_late_rank, tmp_path, make_model)
    seen = [each for each in events(tmp_path) if each.source == "loss.backward()"]
    bucket = [each for each in seen if each.op == op][-1]
    assert (bucket.is_async, bucket.wrapper) == (True, wrapper)
    waits = [each.record for each in seen if each.op == "wait"]
    assert any(wait["entered"] < bucket.record["ended"] <= wait["ended"] for wait in waits)


@pytest.mark.slow
def test_fsdps_calls_are_known_as_such(torch_ranks, tmp_path):
    torch_ranks.run(train_with_a_late_rank, tmp_path, sharded)
    seen = {(each.op, each.wrapper, each.source[:12]) for each in events(tmp_path)}
    assert {each for each in seen if each[0] in ("all_gather", "reduce_scatter")} == {
        ("all_gather", "fsdp2", "loss = model"),
        ("all_gather", "fsdp2", "loss.backwar"),
        ("reduce_scatter", "fsdp2", "loss.backwar"),
    }


def elastic_steps(comm, folder):
    os.environ["FOLDER"] = str(folder)
    model = network()
    job = DataParallel(model, torch.optim.SGD(model.parameters(), lr=0.1), trace=folder)
    for step in range(2):
        if step == 1:
            comm.barrier()
            after_rank_0_has_begun_to_wait(comm)
        model(batch(comm.rank, step)).sum().backward()
        job.step()
    job.close()


@pytest.mark.slow
def test_an_elastic_step_waits_for_its_buckets(tmp_path):
    with RankPool(2) as pool:
        pool.run(elastic_steps, tmp_path)
    seen = {(each.op, each.is_async, each.wrapper, each.source[:5]) for each in events(tmp_path)}
    assert {("all_reduce", True, "elastic", "model"), ("wait", False, "elastic", "job.s")} <= seen


def mismatch(comm):
    if comm.rank == 2:
        comm.all_reduce(np.ones(2))
    else:
        comm.barrier()


def mismatch_of_counts(comm):
    counts = [1 + (comm.rank == 2), 1 + (comm.rank == 2), 1]
    comm.all_to_all(np.ones(3), np.ones(sum(counts)), send_counts=counts, recv_counts=[1] * 3)


def mismatch_of_a_message(comm):
    if comm.rank == 0:
        comm.send(np.ones(1), 2)
    if comm.rank == 2:
        comm.recv(np.ones(2), 0)
    comm.barrier()


def mismatch_of_codecs(comm):
    CompressedAllReduce(comm, "int4" if comm.rank == 2 else "int8")(np.ones(4, np.float32))


def timeout(comm):
    group = mixcomm.communicator.context_of(comm).group
    group.timeout = 0.2
    while comm.rank == 2 and not group.failed: time.sleep(0.005)  # fmt: skip # noqa: E701
    comm.barrier()


def abort(comm):
    comm.abort() if comm.rank == 2 else None
    comm.barrier()


def leave(comm):
    comm.close() if comm.rank == 2 else comm.barrier()


def failing(_world, program, folder=None):
    try:
        with mixcomm.init(trace=folder) as comm:
            program(comm)
    except mixcomm.CommError as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize(
    ("program", "cause", "blamed", "source"),
    [
        (mismatch, "mismatch", [2], "comm.all_reduce("),
        (mismatch_of_counts, "mismatch", [2], "comm.all_to_all("),
        (mismatch_of_a_message, "mismatch", [], "comm.recv("),
        (mismatch_of_codecs, "mismatch", [2], "CompressedAllReduce("),
        (timeout, "timeout", [2], "while comm.rank == 2"),
        (abort, "aborted", [2], ""),
        (leave, "exited", [2], ""),
    ],
)
def test_a_failure_is_noted_in_fields(ranks, tmp_path, program, cause, blamed, source):
    error, *_ = ranks(3).run(failing, program, tmp_path)
    failure = read_trace(tmp_path).ranks[0].failures[0]
    assert (failure.cause, failure.ranks, failure.error) == (cause, blamed, error)
    assert source_at(failure.sites.get(2, "")).startswith(source)


def test_a_mismatch_gives_each_ranks_line_without_a_trace(ranks):
    for error in ranks(3).run(failing, mismatch):
        lines = [line.split(": now at ") for line in error.splitlines() if "now at" in line]
        assert [(who.strip(), source_at(place)) for who, place in lines] == [
            ("ranks 0, 1", "comm.barrier()"),
            ("rank 2", "comm.all_reduce(np.ones(2))"),
        ]


def test_the_link_the_load_and_the_clock_are_noted(ranks, tmp_path):
    settings = {"backend": "tcp", "tcp_streams": 3, "log": True}
    ranks(2).run(traced, tmp_path, operator.methodcaller("barrier"), settings)
    for own in read_trace(tmp_path).ranks.values():
        assert own.link == ("lo", None, 3, None)
        assert 0 <= own.starved_share < 1
        assert own.clock_error == 0


def test_version_2_opens():
    trace = read_trace(SAMPLE)
    own = trace.ranks[0]
    assert [(each.op, each.is_async, each.codec) for each in events(SAMPLE)[:3]] == [
        ("all_reduce", False, ""),
        ("wait", False, ""),
        ("all_reduce", True, ""),
    ]
    (payload,) = own.find(op=trace.names["op"].index("all_to_all"))
    assert (trace.names["codec"][payload["codec"]], own.site(payload)) == ("int8", "train.py:13")
    assert payload["bytes"] * payload["compression"] == pytest.approx(4096)
    assert own.link == ("lo", None, 8, None)
    failure = own.failures[0]
    assert (failure.cause, failure.sites) == ("mismatch", {0: "train.py:15", 1: "train.py:17"})
