import pickle
from datetime import timedelta
from fractions import Fraction

import pytest
import torch
import torch.distributed

import mixcomm
import mixcomm.dist as dist
from tests.torch_front.worlds import join


def bad_arguments(comm):
    join(comm)
    x = torch.ones(3)
    for error, text, call in [
        (TypeError, "must be a ReduceOp", lambda: dist.all_reduce(x, "sum")),
        (TypeError, "list", lambda: dist.all_reduce([x])),
        (TypeError, "must be a ProcessGroup", lambda: dist.barrier("world")),
        (TypeError, "prof", lambda: dist.all_reduce(x, prof=True)),
        (TypeError, "tensor, not both", lambda: dist.all_gather_into_tensor(x, x, tensor=x)),
        (TypeError, "input or .*not both", lambda: dist.all_to_all_single(x, input=x, tensor=x)),
        (TypeError, "input or .*not both", lambda: dist.reduce_scatter_tensor(x, x, tensor=x)),
        (TypeError, "output or .*both", lambda: dist.reduce_scatter_tensor(x, x, output_tensor=x)),
        (TypeError, "not both", lambda: dist.all_gather_coalesced([x], [x], input_tensors=[x])),
        (TypeError, "output or .*neither", lambda: dist.reduce_scatter_tensor(tensor=x)),
        (TypeError, "neither", lambda: dist.all_gather_into_tensor(x)),
        (TypeError, "must be a ProcessGroup", lambda: dist.broadcast(x, 0, dist.ReduceOp.SUM)),
        (TypeError, "no instances", lambda: dist.TorchBackend("mpi")),
        (ValueError, "2 rows", lambda: dist.all_to_all_single(x.repeat(2, 1), x.repeat(2, 1))),
        (ValueError, "not one of", lambda: dist.all_gather([x] * 3, x, backend="tpc")),
        (ValueError, "not one of", lambda: dist.new_group(backend="tpc")),
        (ValueError, "contradicts", lambda: dist.new_group(None, None, "tcp", {"backend": "mpi"})),
        (ValueError, "either src or group_src", lambda: dist.broadcast(x)),
        (ValueError, "either dst or group_dst", lambda: dist.send(x, 1, group_dst=1)),
        (ValueError, "3", lambda: dist.reduce(x, 3)),
        (ValueError, "list of 3", lambda: dist.gather(x, [x])),
        (ValueError, "2 places for 3", lambda: dist.all_gather_object([0, 0], 1)),
        (ValueError, "one GPU", lambda: dist.barrier(device_ids=[99])),
        (ValueError, "isend or irecv", lambda: dist.P2POp(dist.send, x, 0)),
        (ValueError, "one or more P2POp", lambda: dist.batch_isend_irecv([])),
        (ValueError, "positive", lambda: dist.monitored_barrier(timeout=0)),
        (ValueError, "verbose=True is not", lambda: dist.configure(enabled=True, verbose=True)),
        (ValueError, "no setting 'on'", lambda: dist.configure({"comms_logger": {"on": 1}})),
    ]:
        with pytest.raises(error, match=text):
            call()
    dist.all_reduce(x)
    assert x.eq(3).all()


def test_bad_arguments_are_named_and_do_no_harm(pool):
    pool.run(bad_arguments)


def refused_on_one_rank(comm):
    x = torch.ones(3)
    for call, bad, good in [
        (lambda op: dist.all_reduce(x, op), "sum", dist.ReduceOp.SUM),
        (lambda obj: dist.all_gather_object([None] * 3, obj), (n for n in ()), 1),
        (lambda twin: dist.all_to_all_single(x.clone(), x, tensor=twin), x, None),
    ]:
        join(comm)
        if comm.rank == 0:
            with pytest.raises(TypeError):
                call(bad)
        with pytest.raises(mixcomm.CommError):
            call(good)


def test_a_refused_call_is_not_paired_with_the_next(pool):
    pool.run(refused_on_one_rank)


def beyond_weights(comm):
    join(comm)
    found = [None] * 3
    with pytest.raises(pickle.UnpicklingError, match="Fraction"):
        dist.all_gather_object(found, Fraction(1, 2) if comm.rank == 1 else 1, weights_only=True)
    assert found == [None] * 3
    with torch.serialization.safe_globals([Fraction]):
        dist.all_gather_object(found, Fraction(1, 2), weights_only=True)
    assert found == [Fraction(1, 2)] * 3
    with pytest.raises(ValueError, match=f"weights_only is {comm.rank == 0} here, but not"):
        dist.all_gather_object(found, 1, weights_only=comm.rank == 0)
    dist.barrier()


def test_weights_only_refuses_other_classes_and_plain_pickles(pool):
    pool.run(beyond_weights)


def wrong_groups(comm):
    join(comm)
    x, pair = torch.ones(1), dist.new_group([0, 1])
    if comm.rank == 2:
        with pytest.warns(UserWarning, match="not in the group"):
            assert dist.all_reduce(x, group=pair) is None
        with pytest.warns(UserWarning, match="not in the group"):
            assert dist.recv(x, group=pair) == -1
    else:
        with pytest.raises(ValueError, match="not part of group"):
            dist.broadcast(x, 2, pair)
    gloo = torch.distributed.new_group(backend="gloo")
    with pytest.raises(ValueError, match="gloo, not mixcomm"):
        dist.all_reduce(x, group=gloo)
    comm.barrier()
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="no process group yet"):
        dist.all_reduce(x)
    with pytest.raises(RuntimeError, match="no default group"):
        dist.init_distributed(dist_init_required=False)


def test_wrong_groups(pool):
    pool.run(wrong_groups)


def monitored(comm, absent, wait_all_ranks, blamed, backend):
    join(comm, pg_options={"backends": [backend]})
    dist.monitored_barrier(timeout=30, backend=backend)
    # Only the rank that is to give the verdict has little patience.
    judge = min(set(range(3)) - set(absent))
    if comm.rank not in absent:
        timeout = timedelta(seconds=0.1 if comm.rank == judge else 60)
        with pytest.raises(mixcomm.CommTimeoutError, match="did not reach") as caught:
            dist.monitored_barrier(timeout=timeout, wait_all_ranks=wait_all_ranks, backend=backend)
        assert caught.value.ranks == blamed
    comm.barrier()


@pytest.mark.parametrize(
    "case", [([1, 2], True, [1, 2]), ([1, 2], False, [1]), ([0], False, [0])], ids=str
)
@pytest.mark.parametrize("backend", ["native", "gloo"])
def test_monitored_barrier_names_the_absent(pool, case, backend):
    pool.run(monitored, *case, backend)
