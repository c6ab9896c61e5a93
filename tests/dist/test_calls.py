"""Every function: on the world and on a subgroup, blocking or not, and with a backend or none."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed

import mixcomm.dist as dist
from mixcomm.torch import communicator
from tests.torch_front.worlds import join, values


class Caller:
    """Calls `mixcomm.dist` on one group, and checks that each call takes the backend meant."""

    def __init__(self, group, async_op, backend, **always):
        self.group, self.async_op, self.backend, self.always = group, async_op, backend, always
        self.members, self.rank = dist.get_all_ranks_from_group(group), dist.get_rank()
        self.size, self.index = dist.get_world_size(group), dist.get_rank(group)
        self.first, self.last = self.members[0], self.members[-1]

    def __getattr__(self, name):
        return partial(self.call, getattr(dist, name))

    def call(self, function, *args, **named):
        named |= {"group": self.group, "backend": self.backend} | self.always
        if "async_op" not in inspect.signature(function).parameters:
            return function(*args, **named)
        work = function(*args, **named, async_op=self.async_op)
        assert (work is not None) == self.async_op
        return work and work.wait()

    def everyones(self, *shape):
        return [values(rank, *shape) for rank in self.members]


def same(actual, expected):
    torch.testing.assert_close(actual, expected)


def all_reduce(d):
    stacked = torch.stack(d.everyones(2, 3))
    ops = {"SUM": torch.sum, "AVG": torch.mean, "PRODUCT": torch.prod, "MAX": torch.amax}
    for name, reference in ops.items():
        op = getattr(dist.ReduceOp, name)
        for form in (op, op, dist.ReduceOp(op)):  # The second takes the fast path.
            x = values(d.rank, 2, 3)
            d.all_reduce(x, form)
            same(x, reference(stacked, 0))
    bits = torch.tensor([1 << d.rank])
    d.inference_all_reduce(bits, op=dist.ReduceOp.BOR)
    assert bits == sum(1 << rank for rank in d.members)


def premultiplied_and_sparse(d):
    x = values(d.rank, 4)
    d.all_reduce(x, torch.distributed._make_nccl_premul_sum(0.5))
    same(x, sum(d.everyones(4)) / 2)
    sparse = torch.eye(3)[d.rank].to_sparse()
    d.all_reduce(sparse)
    same(sparse.to_dense(), torch.eye(3)[d.members].sum(0))


def coalesced(d):
    xs = [values(d.rank, 2), values(d.rank, 3)]
    by_rank = [[torch.empty(2), torch.empty(3)] for _ in d.members]
    d.all_gather_coalesced(by_rank, xs)
    same(by_rank, [[values(rank, 2), values(rank, 3)] for rank in d.members])
    by_input = [torch.empty(2 * d.size), torch.empty(3 * d.size)]
    d.all_gather_coalesced(by_input, xs)
    same(by_input, [torch.cat(d.everyones(2)), torch.cat(d.everyones(3))])
    d.all_reduce_coalesced(xs)
    same(xs, [sum(d.everyones(2)), sum(d.everyones(3))])


def reduce_and_broadcast(d):
    for dst, src in [
        ({"dst": d.last}, {"src": d.last}),
        ({"group_dst": d.size - 1}, {"group_src": d.size - 1}),
    ]:
        x = values(d.rank, 5)
        d.reduce(x, **dst)
        same(x, sum(d.everyones(5)) if d.rank == d.last else values(d.rank, 5))
        d.broadcast(x, **src)
        same(x, sum(d.everyones(5)))
    d.barrier()
    d.monitored_barrier(timeout=30)


def all_gather(d):
    uneven = [torch.empty(rank, 2) for rank in d.members]
    d.all_gather(uneven, values(d.rank, d.rank, 2))
    same(uneven, [values(rank, rank, 2) for rank in d.members])
    whole = torch.empty(d.size, 4)
    d.all_gather_into_tensor(whole, values(d.rank, 4))
    same(whole, torch.stack(d.everyones(4)))


def gather_and_scatter(d):
    parts = [torch.empty(3) for _ in d.members] if d.rank == d.last else None
    d.gather(values(d.rank, 3), parts, d.last)
    same(parts, d.everyones(3) if d.rank == d.last else None)
    x = torch.empty(3)
    d.scatter(x, parts, d.last)
    same(x, values(d.rank, 3))


def reduce_scatter(d):
    out = torch.empty(d.rank)
    d.reduce_scatter(out, [values(d.rank, rank) for rank in d.members])
    same(out, sum(d.everyones(d.rank)))
    for function in (d.reduce_scatter_tensor, d.reduce_scatter_fn):
        out = torch.empty(2)
        function(out, values(d.rank, d.size, 2), dist.ReduceOp.MIN)
        same(out, torch.stack(d.everyones(d.size, 2)).amin(0)[d.index])


def all_to_all(d):
    out = torch.empty(d.size, 2)
    d.all_to_all_single(out, values(d.rank, d.size, 2))
    same(out, torch.stack(d.everyones(d.size, 2))[:, d.index])
    xs = [values(d.rank, 2 * d.rank + peer, 2) for peer in d.members]
    expected = [values(peer, 2 * peer + d.rank, 2) for peer in d.members]
    outs = [torch.empty_like(part) for part in expected]
    d.all_to_all(outs, xs)
    same(outs, expected)
    out = torch.empty_like(torch.cat(expected))
    d.all_to_all_single(out, torch.cat(xs), list(map(len, expected)), list(map(len, xs)))
    same(out, torch.cat(expected))


def uneven_on_one_side(d):
    """Only the first rank receives uneven parts, and only the last sends them."""
    rows = {(a, b): 3 if (a, b) == (d.last, d.first) else 1 for a in d.members for b in d.members}
    sent = [rows[d.rank, peer] for peer in d.members]
    received = [rows[peer, d.rank] for peer in d.members]
    out = torch.empty(sum(received), 2)
    d.all_to_all_single(
        out,
        torch.full((sum(sent), 2), float(d.rank)),
        received if d.rank == d.first else None,
        sent if d.rank == d.last else None,
    )
    assert out[:, 1].tolist() == [peer for peer in d.members for _ in range(rows[peer, d.rank])]


def either_keyword(d):
    x, stacked = values(d.rank, d.size, 2), torch.stack(d.everyones(d.size, 2))
    gathered, summed, swapped = stacked.flatten(0, 1), stacked.sum(0)[d.index], stacked[:, d.index]
    for function, output, input, expected in [
        (d.all_gather_into_tensor, "output_tensor", "input_tensor", gathered),
        (d.all_gather_into_tensor, "output_tensor", "tensor", gathered),
        (d.allgather_fn, "output_tensor", "input_tensor", gathered),
        (d.reduce_scatter_tensor, "output", "input", summed),
        (d.reduce_scatter_tensor, "output_tensor", "tensor", summed),
        (d.reduce_scatter_tensor, "output", "tensor", summed),
        (d.reduce_scatter_fn, "output_tensor", "tensor", summed),
        (d.all_to_all_single, "output", "input", swapped),
        (d.all_to_all_single, "output", "tensor", swapped),
    ]:
        outs = [torch.zeros_like(expected), torch.zeros_like(expected)]
        function(**{output: outs[0], input: x})
        function(outs[1], **{input: x})
        same(outs, [expected, expected])
    for output, input in [
        ("output_tensor_lists", "input_tensor_list"),
        ("output_tensors", "input_tensors"),
    ]:
        out = torch.zeros_like(gathered)
        d.all_gather_coalesced(**{output: [out], input: [x]})
        same(out, gathered)


def objects(d):
    wanted = [{"rank": rank, "text": "é" * 9 * rank} for rank in d.members]
    found = [None] * d.size
    d.all_gather_object(found, wanted[d.index])
    assert found == wanted
    found = [None] * d.size if d.rank == d.last else None
    d.gather_object(wanted[d.index], found, d.last)
    assert found == (wanted if d.rank == d.last else None)
    out = [None]
    d.scatter_object_list(out, found, d.last)
    assert out == [wanted[d.index]]
    found = found or [None] * d.size
    d.broadcast_object_list(found, d.last)
    assert found == wanted
    if d.rank == d.first:
        d.send_object_list(["a", 2], d.last)
    if d.rank == d.last:
        out = [None, None]
        assert d.recv_object_list(out) == d.first
        assert out == ["a", 2]


def objects_of_weights_only(d):
    objects(Caller(d.group, d.async_op, d.backend, weights_only=True))
    found = [None] * d.size
    d.all_gather_object(found, {"weight": values(d.rank, 3)}, weights_only=True)
    same(found, [{"weight": each} for each in d.everyones(3)])


def transfers(d):
    x, y = torch.empty(3), torch.empty(3)
    if d.rank == d.last:
        works = [d.isend(values(tag, 3), d.first, tag=tag) for tag in (1, 2)]
        d.send(values(3, 3), group_dst=0, tag=3)
        assert all(work.wait() for work in works)
    if d.rank == d.first:
        assert d.recv(x, tag=3) == d.last
        same(x, values(3, 3))
        works = [d.irecv(y, d.last, tag=2), d.irecv(x, tag=1)]
        assert all(work.wait() for work in works)
        same([x, y], [values(1, 3), values(2, 3)])
    d.barrier()


def ring(d):
    after, before = d.members[(d.index + 1) % d.size], d.members[d.index - 1]
    for source in (dist, torch.distributed):
        x = torch.empty(100_000)
        batch = [
            source.P2POp(source.isend, values(d.rank, len(x)), after, d.group),
            source.P2POp(source.irecv, x, before, d.group),
        ]
        works = dist.batch_isend_irecv(batch, backend=d.backend)
        assert [work.wait() for work in works] == [True, True]
        same(x, values(before, len(x)))


def in_all_ways(comm, case):
    join(comm, pg_options={"backends": ["tcp"]})
    for group in (None, dist.new_group([1, 2])):
        if dist.get_rank(group) < 0:
            continue
        for async_op in (False, True):
            for backend in (None, "tcp"):
                before = calls_by_backend(group)
                case(Caller(group, async_op, backend))
                used = {name for name, n in calls_by_backend(group).items() if n > before[name]}
                assert used == {backend or "native"}


def calls_by_backend(group):
    stats = communicator(group).stats()
    return {name: stats[name]["calls"] for name in ("native", "tcp")}


@pytest.mark.parametrize(
    "case",
    [
        all_reduce,
        premultiplied_and_sparse,
        coalesced,
        reduce_and_broadcast,
        all_gather,
        gather_and_scatter,
        reduce_scatter,
        all_to_all,
        uneven_on_one_side,
        either_keyword,
        objects,
        objects_of_weights_only,
        transfers,
        ring,
    ],
)
def test_call(pool, case):
    pool.run(in_all_ways, case)


def exchange_arrays(comm):
    join(comm)
    out = np.zeros(comm.size)
    dist.all_to_all_single(out, np.full(comm.size, float(comm.rank)))
    assert out.tolist() == list(range(comm.size))


def test_all_to_all_single_takes_arrays(pool):
    pool.run(exchange_arrays)


def mixing(comm):
    join(comm)
    x = torch.ones(1000)
    theirs = torch.distributed.all_reduce(x, async_op=True)
    future = dist.all_reduce(x, async_op=True, backend="tcp").get_future()
    doubled = future.then(lambda done: done.value()[0] * 2)
    assert doubled.wait().eq(18).all()
    dist.all_reduce(x)
    assert theirs.is_completed()
    assert x.eq(27).all()


def test_calls_share_one_order_with_torchs(pool):
    pool.run(mixing)


# docs/dist.md lists these.
LEFT_OUT = {"init_process_group": {"group_name", "_ranks", "enable_reconfigure"}}
LEFT_OUT |= dict.fromkeys(["send_object_list", "recv_object_list"], frozenset(["use_batch"]))
MCR_DL_NAMES = {"tensor", "output_tensor", "output_tensors", "input_tensors"}


@pytest.mark.parametrize("name", sorted(set(dist.__all__) & set(dir(torch.distributed))))
def test_arguments_are_torchs(name):
    ours, theirs = getattr(dist, name), getattr(torch.distributed, name)
    if ours is theirs:
        return
    have, wanted = (inspect.signature(f).parameters for f in (ours, theirs))
    by_position = [n for n, p in have.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if "weights_only" not in wanted and by_position[-1] == "weights_only":  # Before torch 2.14.
        by_position.pop()
    assert by_position == list(wanted)[: len(by_position)]
    if "more" not in have:  # Which passes the rest on.
        assert wanted.keys() - have.keys() == wanted.keys() & LEFT_OUT.get(name, set())
        assert have.keys() - wanted.keys() <= {"backend", "weights_only", *MCR_DL_NAMES}
        for argument in wanted.keys() & have.keys() - set(by_position):
            assert LEFT_OUT[name], f"{argument} could be taken by position"
