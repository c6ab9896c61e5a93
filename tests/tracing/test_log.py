import contextlib
import io
import re
import time

import numpy as np
import pytest
import torch

import mixcomm
from mixcomm.compress import CompressedAllReduce
from tests.support.pool import RankPool, mpirun_ranks
from tests.tracing.traced import source_at


def by_kind(rows):
    return {(row["op"], row["backend"], row["ranks"], row["bytes"]): row for row in rows}


def summary_of(comm, **options):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return comm.log_summary(**options), printed.getvalue()


def logged(comm, program, show_straggler=False):
    with comm.split(0) as fresh:
        fresh.logging = True
        program(fresh)
        return summary_of(fresh, show_straggler=show_straggler)


def one_of_each(comm):
    x, whole = torch.ones(256), torch.ones(256 * comm.size)
    for _ in range(5):  # Repeats hit the plan cache.
        comm.all_reduce(x)
    comm.all_reduce(x, async_op=True).wait()
    comm.all_reduce_many([torch.ones(8), torch.ones(8)])
    comm.all_gather(whole, x, backend="tcp")
    comm.gather(whole if comm.rank == 1 else None, x, 1)
    if comm.rank == 1:
        comm.send(x, 2)
    if comm.rank == 2:
        comm.recv(x, None)
    with pytest.raises(ValueError, match="nonsense"):
        comm.all_reduce(x, op="nonsense")


def test_calls_are_counted_by_op_backend_and_size(ranks):
    (rows, printed), *others = ranks(3).run(logged, one_of_each)
    assert others == [(rows, "")] * 2
    assert {kind: row["count"] for kind, row in by_kind(rows).items()} == {
        ("all_reduce", "native", 3, 64): 1,
        ("all_reduce", "native", 3, 1024): 6,
        ("all_gather", "tcp", 3, 3072): 1,
        ("gather", "native", 3, 3072): 1,
        ("send", "native", 3, 1024): 1,
        ("recv", "native", 3, 1024): 1,
    }
    row = by_kind(rows)["all_reduce", "native", 3, 1024]
    assert row["total_us"] == pytest.approx(6 * row["mean_us"])
    assert row["algbw_GBps"] == pytest.approx(1024 / row["mean_us"] / 1e3)
    assert row["busbw_GBps"] == pytest.approx(row["algbw_GBps"] * 4 / 3)
    header, *lines = printed.splitlines()
    assert "busbw" in header
    assert [line.split()[:2] for line in lines] == [[row["op"], row["backend"]] for row in rows]


def on_libraries(comm):
    x = np.ones(4, np.float32)
    for backend in ("mpi", "gloo"):
        comm.all_reduce(x, backend=backend)
        peer = 1 - comm.rank
        comm.exchange([(x, peer)], [(x.copy(), peer)], backend=backend)


def test_libraries_are_logged_too():
    with RankPool(2, launch=mpirun_ranks, backends=["mpi", "gloo"]) as pool:
        (rows, _), _ = pool.run(logged, on_libraries, True)
    ops = ("all_reduce", "send", "recv")
    assert set(by_kind(rows)) == {(op, name, 2, 16) for op in ops for name in ("mpi", "gloo")}
    assert [row["compared"] for row in rows if row["op"] == "all_reduce"] == [1, 1]


DELAY = 0.2


def with_a_straggler(comm):
    x = np.ones(4)
    for call in (comm.all_reduce, lambda x: comm.broadcast(x, 0), lambda x: comm.broadcast(x, 1)):
        comm.barrier()
        if comm.rank == 1:
            time.sleep(DELAY)
        call(x[: 2 if call == comm.all_reduce else 4])


def test_the_late_rank_is_named(ranks):
    (rows, printed), *_ = ranks(3).run(logged, with_a_straggler, True)
    row = by_kind(rows)["all_reduce", "native", 3, 16]
    assert (row["late_rank"], row["late_share"], row["compared"]) == (1, 1, 1)
    assert row["wait_us"] > DELAY / 2 * 1e6 > row["transfer_us"]
    # A root that leaves early is quick, and not late.
    assert by_kind(rows)["broadcast", "native", 3, 32]["late_rank"] == 1
    assert "1 (100%)" in printed
    assert source_at(row["late_site"]).startswith("call(x[")
    (line,) = (line for line in printed.splitlines() if line.startswith("all_reduce"))
    assert line.endswith(row["late_site"])
    assert line.count("< 0.001") == 2


def compressed(comm):
    all_reduce = CompressedAllReduce(comm, "int8")
    for _ in range(3):
        all_reduce(torch.ones(1024, dtype=torch.bfloat16))
    comm.all_gather(np.ones(4 * 264, np.uint8), np.ones(2 * 264, np.uint8))


def test_compressed_calls_show_their_codec_and_what_it_saved(ranks):
    (rows, printed), _ = ranks(2).run(logged, compressed, True)
    keys = ("op", "codec", "count", "compared", "saved_bytes")
    assert [tuple(map(row.get, keys)) for row in rows if row["bytes"] == 4 * 264] == [
        ("all_gather", None, 1, 1, 0),
        ("all_gather", "int8", 3, 3, 3 * (2048 - 4 * 264)),
        ("all_to_all", "int8", 3, 3, 3 * (2048 - 4 * 264)),
    ]
    assert re.search(r"int8 +2,976 ", printed)


def in_subgroups(comm):
    with comm.split(comm.rank > 0) as part:
        assert part.logging
        if comm.rank == 2:
            time.sleep(DELAY)
        part.barrier()


def test_a_log_covers_subgroups_and_names_world_ranks(ranks):
    (rows, _), *_ = ranks(3).run(logged, in_subgroups, True)
    assert [(row["ranks"], row["late_rank"]) for row in rows] == [(1, None), (2, 2)]


def switched(comm):
    comm.barrier()
    comm.logging = False
    comm.barrier()
    comm.logging = comm.rank == 1
    if comm.rank == 0:
        time.sleep(5 * DELAY)  # A row is that of the rank that spent longest.
    comm.barrier()
    with pytest.raises(TypeError, match="True or False"):
        comm.logging = "no"


def test_ranks_may_switch_the_log_apart(ranks):
    ((row,), _), _ = ranks(2).run(logged, switched, True)
    assert (row["count"], row["compared"]) == (2, 1)


def test_an_empty_log_says_how_to_turn_it_on(ranks):
    (rows, printed), _ = ranks(2).run(summary_of)
    assert rows == []
    assert "MIXCOMM_LOG=1" in printed


def uneven(comm):
    for count in (5, 6, 7):
        mine = count + comm.rank
        out, x = np.empty(2 * count + 1, np.float32), np.ones(2 * mine, np.float32)
        comm.all_to_all(out, x, send_counts=[mine, mine], recv_counts=[count, count + 1])


def test_uneven_all_to_alls_share_a_row(ranks):
    ((row,), printed), _ = ranks(2).run(logged, uneven, True)
    assert (row["bytes"], row["rounded"], row["count"], row["compared"]) == (64, True, 3, 3)
    assert "<= 64" in printed


def test_the_log_is_bounded_and_loses_no_count(capsys):
    x = np.ones(3000, np.uint8)
    with mixcomm.init(rank=0, size=1, log=True) as comm:
        for count in range(1, len(x) + 1):
            comm.all_reduce(x[:count])
        for _ in range(50_000):
            comm.barrier()
        rows = comm.log_summary(show_straggler=True)
    assert len(rows) < 520
    assert sum(row["count"] for row in rows) == 53_000
    assert sum(row["compared"] for row in rows) == 32_768
