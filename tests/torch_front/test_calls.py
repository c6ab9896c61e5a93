"""Each call of torch.distributed, on three ranks."""

import importlib
import random
import time
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager

import mixcomm.torch
from tests.torch_front.worlds import values

SIZE = 3
RANKS = range(SIZE)
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
both_ways = pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])


def caller(async_op):
    def call(function, *args, **named):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of the coalesced calls
            work = function(*args, **named, async_op=async_op)
        assert (work is not None) == async_op
        if async_op:
            work.wait()

    return call


def blanks(*shape):
    return [torch.zeros(shape) for _ in RANKS]


def even_calls(rank, async_op):
    call, got = caller(async_op), {}
    for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        for dtype in (torch.int32, torch.uint8, *[torch.float64] * (name[0] != "B")):
            got[f"{name} {dtype}"] = x = values(rank, 2, 5, dtype=dtype)
            call(dist.all_reduce, x, getattr(ReduceOp, name))
    for dtype in (torch.bool, torch.bfloat16, torch.complex64):
        got[f"SUM {dtype}"] = x = (values(rank, 7) % 2).to(dtype)
        call(dist.all_reduce, x)
    call(dist.broadcast, got.setdefault("broadcast", values(rank, 4)), 1)
    call(dist.reduce, x := values(rank, 4), 2, ReduceOp.MAX)
    got["reduce"] = x * (rank == 2)  # Gloo spoils the others'.
    call(dist.all_gather, got.setdefault("all_gather", blanks(2, 3)), values(rank, 2, 3))
    call(all_gather_single, got.setdefault("single", torch.zeros(6, 2)), values(rank, 2, 2))
    call(dist.gather, values(rank, 3), got.setdefault("gather", blanks(3) * (rank == 1)) or None, 1)
    parts = [values(r, 3) for r in RANKS] if rank == 2 else None
    call(dist.scatter, got.setdefault("scatter", torch.zeros(3)), parts, 2)
    call(reduce_scatter_single, got.setdefault("reduced part", torch.zeros(2)), values(rank, 6))
    call(dist.all_to_all_single, got.setdefault("all_to_all", torch.zeros(6)), values(rank, 6))
    got["uneven"] = out = torch.zeros(SIZE * rank, 2)
    call(dist.all_to_all_single, out, values(rank, 3, 2), [rank] * SIZE, [0, 1, 2])
    call(dist.all_reduce_coalesced, got.setdefault("many", [values(rank, 2), values(rank, 3, 2)]))
    got["coalesced"] = outs = [[torch.zeros(2), torch.zeros(3, 2)] for _ in RANKS]
    call(dist.all_gather_coalesced, outs, [values(rank, 2), values(rank, 3, 2)])
    call(dist.barrier)
    return got


@both_ways
def test_collectives(like_gloo, async_op):
    like_gloo(SIZE, even_calls, async_op)


def beyond_gloo(rank, async_op):
    call, same = caller(async_op), torch.testing.assert_close
    total = sum(values(r, 6) for r in RANKS)
    call(dist.all_reduce, x := values(rank, 6), ReduceOp.AVG)
    same(x, total / SIZE)

    call(dist.all_gather, outs := [torch.zeros(r, 2) for r in RANKS], values(rank, rank, 2))
    same(outs, [values(r, r, 2) for r in RANKS])
    call(dist.reduce_scatter, out := torch.zeros(rank + 1), list(values(rank, 6).split([1, 2, 3])))
    same(out, total.split([1, 2, 3])[rank])
    outs = [torch.zeros(2, r + rank).T for r in RANKS]
    call(dist.all_to_all, outs, [values(rank * SIZE + r, r + rank, 2) for r in RANKS])
    same(outs, [values(r * SIZE + rank, r + rank, 2) for r in RANKS])

    whole = torch.zeros(6 * (rank == 1))
    if hasattr(dist, "gather_single"):  # From torch 2.14
        call(dist.gather_single, values(rank, 2), whole if rank == 1 else None, 1)
    else:
        dist.group.WORLD.gather_single(whole, values(rank, 2), root=1).wait()
    assert rank != 1 or whole.equal(torch.cat([values(r, 2) for r in RANKS]))

    for factor in (rank + 0.5, torch.tensor([rank + 0.5])):
        op, weighted = (
            dist._make_nccl_premul_sum(factor),
            sum(values(r, 6) * (r + 0.5) for r in RANKS),
        )
        call(dist.all_reduce, x := values(rank, 6), op)
        same(x, weighted)
        call(dist.reduce, x := values(rank, 6), 1, op)
        same(x, weighted if rank == 1 else values(rank, 6))
        call(reduce_scatter_single, out := torch.zeros(2), x := values(rank, 6), op)
        same((out, x), (weighted.chunk(SIZE)[rank], values(rank, 6)))
        call(dist.reduce_scatter, out := torch.zeros(2), list(x.chunk(SIZE)), op)
        same(out, weighted.chunk(SIZE)[rank])


@both_ways
def test_collectives_that_gloo_lacks(world, async_op):
    world(SIZE, beyond_gloo, async_op)


def split_sizes(rank, async_op):
    """A side, or a whole rank, whose parts are even may leave its sizes out."""
    call, got = caller(async_op), [torch.zeros(SIZE * (rank + 1), 2)]
    call(dist.all_to_all_single, got[0], values(rank, 6, 2), None, [1, 2, 3])
    sizes = [1, 1, 2] if rank == 2 else None
    got.append(torch.zeros(sum(sizes or [1] * SIZE), 2))
    call(dist.all_to_all_single, got[1], values(rank, *got[1].shape), sizes, sizes)
    got.append(torch.zeros(SIZE, 0))
    call(dist.all_to_all_single, got[2], torch.zeros(SIZE, 0))
    return got


@both_ways
def test_all_to_all_splits_between_rows(like_gloo, async_op):
    like_gloo(SIZE, split_sizes, async_op)


def wrong_split_sizes(_rank, async_op):
    call = caller(async_op)
    for rows, sizes in ((4, None), (3, [1, 1]), (3, [1, 1, 2])):
        with pytest.raises(ValueError, match=f"{rows} rows"):
            call(dist.all_to_all_single, torch.zeros(rows, 3), torch.zeros(rows, 3), sizes, sizes)
    dist.barrier()


@both_ways
def test_all_to_all_refuses_to_split_within_a_row(world, async_op):
    world(SIZE, wrong_split_sizes, async_op)


def unusual_tensors(rank, async_op):
    call, got = caller(async_op), {}
    kinds = {
        "scalar": lambda: torch.tensor(rank + 1.0),
        "empty": lambda: torch.zeros(0, 3),
        "transposed": lambda: values(rank, 2, 3).T,
        "channels last": lambda: values(rank, 2, 3, 2, 2).to(memory_format=torch.channels_last),
        "parameter": lambda: torch.nn.Parameter(values(rank, 3), requires_grad=False),
        "complex": lambda: values(rank, 3, dtype=torch.complex128) * 1j,
        "int8": lambda: values(rank, 3, dtype=torch.int8),
    }
    for name, new in kinds.items():
        got[name] = reduced, copied, gathered = new(), new(), [new() for _ in RANKS]
        call(dist.all_reduce, reduced)
        call(dist.broadcast, copied, 2)
        call(dist.all_gather, gathered, new())
    return got


@both_ways
def test_unusual_tensors(like_gloo, async_op):
    like_gloo(SIZE, unusual_tensors, async_op)


def sparse_sums(rank, async_op):
    rows = torch.tensor([[1, 4, 1, 2][: 2 * rank]], dtype=torch.int64)
    x = torch.sparse_coo_tensor(rows, values(rank, 2 * rank, 3), (5, 3), check_invariants=True)
    caller(async_op)(dist.all_reduce, x)
    return [x.to_dense()]


@both_ways
def test_sparse_tensors(like_gloo, async_op):
    like_gloo(SIZE, sparse_sums, async_op)


def unwaited_chain(rank):
    with torch.inference_mode():
        x, outs = values(rank, 3), blanks(3)
        dist.all_reduce(x, async_op=True)
        dist.all_gather(outs, x, async_op=True)
        dist.all_reduce(outs[1], async_op=True).wait()
    torch.testing.assert_close(outs[1], SIZE * sum(values(r, 3) for r in RANKS))
    leaves = [out.requires_grad_() for out in blanks(3)]
    dist.all_gather(leaves, values(rank, 3).requires_grad_(), async_op=True).wait()
    torch.testing.assert_close(leaves, [values(r, 3) for r in RANKS])


def test_a_call_on_lists_reads_and_writes_in_its_turn(world):
    world(SIZE, unwaited_chain)


def coalescing(rank, device):
    xs, outs, parts = [values(rank, 3), values(rank, 6)], [torch.zeros(9), torch.zeros(18)], []
    with _coalescing_manager(device=device, async_ops=True) as manager:
        for out, x in zip(outs, xs, strict=True):
            all_gather_single(out, x)
    manager.wait()
    with _coalescing_manager(device=device):
        for x in xs:
            parts.append(torch.zeros(len(x) // SIZE))
            reduce_scatter_single(parts[-1], x)
    with _coalescing_manager(device=device):
        for x in xs:
            dist.all_reduce(x)
    for x, out, part in zip(xs, outs, parts, strict=True):
        inputs = [values(r, len(x)) for r in RANKS]
        expected = sum(inputs), torch.cat(inputs), sum(inputs).chunk(SIZE)[rank]
        torch.testing.assert_close((x, out, part), expected)


@pytest.mark.parametrize("device", [None, torch.device("cpu")], ids=str)
def test_the_coalescing_manager(world, device):
    world(SIZE, coalescing, device)


def objects(rank):
    mine = {"rank": rank, "text": "x" * 100 * rank}
    everyone = [{"rank": r, "text": "x" * 100 * r} for r in RANKS]
    dist.all_gather_object(got := [None] * SIZE, mine)
    assert got == everyone
    dist.gather_object(mine, got := [None] * SIZE if rank == 1 else None, 1)
    assert got == (everyone if rank == 1 else None)
    dist.broadcast_object_list(got := [mine, rank], 2)
    assert got == [everyone[2], 2]
    dist.scatter_object_list(got := [None], everyone if rank == 0 else None, 0)
    assert got == [mine]
    if rank == 2:
        dist.send_object_list([mine], 0)
    elif rank == 0:
        assert dist.recv_object_list(got, 2) == 2
        assert got == [everyone[2]]


def test_objects(world):
    world(SIZE, objects)


def transfers(rank):
    after, before, large = (rank + 1) % SIZE, (rank - 1) % SIZE, 1 << 18
    got = [torch.zeros(large) for _ in range(3)]
    works = [dist.isend(values(rank + tag, large), after, tag=tag) for tag in (0, 1)]
    for tag in (1, 0):
        assert dist.recv(got[tag], before, tag=tag) == before
    batch = (
        dist.P2POp(dist.isend, got[1], before, tag=5),
        dist.P2POp(dist.irecv, got[2], after, tag=5),
    )
    for work in works + dist.batch_isend_irecv(list(batch)):
        work.wait()

    outer = dist.new_group([0, 2])
    if rank == 2:
        dist.send(values(rank, 2), 0, outer, tag=7)
    elif rank == 0:
        got.append(torch.zeros(2))
        assert dist.recv(got[-1], group=outer, tag=7) == 2
    return got


def test_sends_and_receives(like_gloo):
    like_gloo(SIZE, transfers)


def differentiable(rank):
    from torch.distributed.nn import functional

    x, group = values(rank, 6).requires_grad_(), dist.group.WORLD
    y = functional.all_reduce(x * x, group=group) * (rank + 1)
    y = functional.all_to_all_single(torch.zeros(6), y, group=group)
    y = torch.cat(functional.all_gather(functional.broadcast(y, 1, group) + y, group))
    y.backward(values(rank, 18))
    return [y.detach(), x.grad]


def test_collectives_with_gradients(like_gloo):
    like_gloo(SIZE, differentiable)


def handles(rank):
    x, comm = values(rank, 3), mixcomm.torch.communicator()
    if rank == 0:
        work, message = dist.all_reduce(x, async_op=True), dist.irecv(y := torch.zeros(1), tag=1)
        futures = work.get_future(), message.get_future()
        with pytest.raises(mixcomm.CommTimeoutError, match="goes on"):
            work.wait(timedelta(milliseconds=10))
        assert not any([work.is_completed(), message.is_completed(), *(f.done() for f in futures)])
        comm.exchange([(torch.zeros(1), 1), (torch.zeros(1), 2)], [])
        assert futures[1].wait()[0].item() == y.item() == 5
        assert message._source_rank() == 2
    else:
        comm.recv(torch.zeros(1), 0)
        work = dist.all_reduce(x, async_op=True)
        if rank == 2:
            dist.send(torch.tensor([5.0]), 0, tag=1)
    torch.testing.assert_close(work.get_future().wait(), [sum(values(r, 3) for r in RANKS)])
    assert work.result()[0] is x
    assert (work.is_completed(), work.is_success(), work.exception()) == (True, True, None)


def test_works_and_futures(world):
    world(SIZE, handles)


def polled(rank):
    """The same handles that any of torch's own backends gives."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    work = dist.all_reduce(x := values(rank, 3), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert isinstance(work, dist.Work)
    assert work.wait(20.0)
    (blocking := dist.AllreduceOptions()).asyncOp = False
    done = dist.group.WORLD.allreduce([y := values(rank, 2)], blocking)
    assert done.wait()
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 2
    after = (rank + 1) % SIZE
    sent, received = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, z := x * 0, (rank - 1) % SIZE)]
    )
    assert received.wait()
    assert sent.wait()
    return [x, y, z, *work.get_future().wait(), *done.get_future().wait()]


def test_handles_as_on_gloo(like_gloo):
    like_gloo(SIZE, polled)


def futures_in_step_and_out_of_it(rank):
    """A small call may run within `get_future`, on some ranks and not on others."""
    pauses = random.Random(rank)
    for step in range(500):
        work = dist.all_reduce(x := torch.full((8,), float(step)), async_op=True)
        until = time.perf_counter() + pauses.choice([0, 0, 20e-6, 40e-6, 300e-6])
        while time.perf_counter() < until:
            pass
        work.wait() if pauses.random() < 0.2 else work.get_future().wait()
        assert x.eq(2 * step).all()
    if rank == 0:
        future = dist.all_reduce(x, async_op=True).get_future()
        assert not future.done()
        dist.send(torch.zeros(1), 1)
        future.wait()
    else:
        dist.recv(torch.zeros(1), 0)
        dist.all_reduce(x)


def test_a_future_never_waits_for_a_peers_program(world):
    world(2, futures_in_step_and_out_of_it)


def short_forms(rank):
    group, got = dist.group.WORLD, [values(rank, 3) for _ in range(4)]
    group.allreduce(got[0]).wait()
    group.allreduce([got[1]], ReduceOp.MAX).wait()
    group.broadcast(got[2], root=1).wait()
    group.scatter(got[3], [values(r + 5, 3) for r in RANKS] * (rank == 2), 2).wait()
    group.allgather(outs := blanks(3), values(rank, 3)).wait()
    group.barrier().wait()
    return got + outs


def test_the_short_forms_of_a_groups_methods(like_gloo):
    like_gloo(SIZE, short_forms)


def by_keyword(rank):
    group, got = dist.group.WORLD, [values(rank, 3) for _ in range(3)]
    group.allreduce(tensor=got[0], op=ReduceOp.MAX).wait()
    group.broadcast(root=1, tensor=got[1]).wait()
    group.allgather(input_tensor=values(rank, 3), output_tensors=(outs := blanks(3))).wait()
    sent = group.send(tensors=[got[1] + rank], dstRank=(rank + 1) % SIZE, tag=0)
    group.recv([got[2]], srcRank=(rank - 1) % SIZE, tag=0).wait()
    sent.wait()
    return got + outs


def test_a_groups_methods_take_torchs_keywords(like_gloo):
    like_gloo(SIZE, by_keyword)


def lists_refilled(rank, api):
    """As a loop over buckets does, while the calls wait behind one that rank 2 is late for."""
    api = importlib.import_module(api)
    gathered, exchanged, part = blanks(2), blanks(2), torch.zeros(2)
    lists = [list(gathered), list(exchanged), *([values(rank, 2) for _ in RANKS] for _ in "ab")]
    time.sleep(0.1 * (rank == 2))
    works = [
        api.barrier(async_op=True),
        api.all_gather(lists[0], values(rank, 2), async_op=True),
        api.all_to_all(lists[1], lists[2], async_op=True),
        api.reduce_scatter(part, lists[3], async_op=True),
    ]
    for each in lists:
        each[:] = blanks(2)
    for work in works:
        work.wait()
    expected = [values(r, 2) for r in RANKS]
    torch.testing.assert_close([gathered, exchanged, works[1].result()], [expected] * 3)
    torch.testing.assert_close(part, sum(expected))


@pytest.mark.parametrize("api", ["torch.distributed", "mixcomm.dist"])
def test_a_list_may_be_refilled_while_its_call_is_in_flight(world, api):
    world(SIZE, lists_refilled, api)


def bad_arguments(rank, async_op):
    call, x = caller(async_op), values(rank, 3)
    with pytest.raises(ValueError, match="2 tensors for 3 ranks"):
        call(dist.all_gather, blanks(3)[:2], x)
    with pytest.raises(ValueError, match=r"counts\[.\] is 4, but x has 3|out has 12 elements"):
        call(dist.all_gather, blanks(4), x)
    with pytest.raises(TypeError, match=r"'band' is not defined for dtype torch\.float32"):
        call(dist.all_reduce, x, ReduceOp.BAND)
    with pytest.raises(ValueError, match="sparse"):
        call(dist.all_reduce, x.to_sparse(), ReduceOp.MAX)
    with pytest.raises(mixcomm.MismatchError, match="differ in shape"):
        call(dist.all_reduce, values(rank, 3 + rank).to_sparse())
    call(dist.all_reduce, x)
    torch.testing.assert_close(x, sum(values(r, 3) for r in RANKS))


@both_ways
def test_a_bad_argument_does_no_harm(world, async_op):
    world(SIZE, bad_arguments, async_op)


def refused_on_one_rank(rank, bad, good):
    if rank == 0:
        with pytest.raises(ValueError, match=r"one tensor|cannot share evenly"):
            bad()
    with pytest.raises(mixcomm.MismatchError, match="rejected"):
        good()


def reduce_these(count):
    dist.group.WORLD.allreduce([torch.zeros(1)] * count, dist.AllreduceOptions()).wait()


def exchange_rows(count):
    dist.all_to_all_single(torch.zeros(2 * count, 2), torch.zeros(3 * count - 1, 2))


@pytest.mark.parametrize("call", [reduce_these, exchange_rows])
def test_a_call_that_breaks_torchs_rules_keeps_its_place(world, call):
    world(2, refused_on_one_rank, partial(call, 2), partial(call, 1))
