"""A backend from outside the package. tests/conformance checks its results."""

import importlib

import numpy as np
import pytest

import mixcomm
from mixcomm import _core
from mixcomm._tracing.trace import read_trace
from mixcomm.backends.registry import register
from tests.support.failures import assert_blame, error_of


def test_the_built_in_backends_keep_their_numbers():
    names = ["none", "native", "tcp", "mpi", "gloo", "nccl", "torch-nccl"]
    assert _core.names_in_records()["backend"][:7] == names


@pytest.mark.parametrize("name", ["native", "auto"])
def test_a_name_cannot_be_taken_twice(name):
    with pytest.raises(ValueError, match="is taken"):
        register(name, "", "nowhere:Nothing")


def mix_and_trace(_, folder):
    with mixcomm.init(log=True, trace=folder) as comm:
        x = np.ones(3)
        for backend in ("files", "native", "files"):
            comm.all_reduce(x, backend=backend, async_op=True)
        with pytest.raises(ValueError, match="files cannot receive from any source"):
            comm.recv(x, None, backend="files")
        rows = comm.log_summary()
    return x.tolist(), {row["backend"]: row["count"] for row in rows}


def test_it_mixes_with_the_others_and_is_named_in_logs_and_traces(own_ranks, tmp_path):
    results = own_ranks(2, backends=["files"]).run(mix_and_trace, tmp_path)
    assert results == [([8] * 3, {"files": 2, "native": 1})] * 2
    trace = read_trace(tmp_path)
    used = [trace.names["backend"][call["backend"]] for call in trace.ranks[1].find()]
    assert [name for name in used if name != "none"] == ["files", "native", "files"]


def register_unlike_rank_1(world, difference):
    if world.rank == 1 and difference == "order":
        register("other", "", "nowhere:Nothing")
    if world.rank != 1 or difference == "order":
        importlib.import_module("tests.support.file_backend")
    mixcomm.init(backends=["files"] * (world.rank == 0))


@pytest.mark.parametrize(
    ("difference", "reason"), [("missing", "not registered"), ("order", "different orders")]
)
def test_ranks_must_agree_on_it(own_ranks, difference, reason):
    errors = own_ranks(3).run(error_of, register_unlike_rank_1, difference)
    assert_blame(errors, mixcomm.CommError, [1])
    assert reason in str(errors[0])


def wait_for_a_rank_that_leaves(comm, op):
    if comm.rank == 1:
        return comm.close()
    x = np.ones(1)
    return error_of(comm, lambda _: comm.recv(x, 1) if op == "recv" else comm.all_reduce(x))


@pytest.mark.parametrize("op", ["recv", "all_reduce"])
def test_it_gets_the_rule_for_lost_peers_for_nothing(own_ranks, op):
    errors = own_ranks(2, backend="files").run(wait_for_a_rank_that_leaves, op)
    assert_blame(errors[:1], mixcomm.PeerLostError, [1])
