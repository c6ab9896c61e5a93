"""Whatever holds numbers can be passed: torch's special views, DLPack and buffer objects."""

import array
import ctypes

import numpy as np
import pytest
import torch


class DLPackOnly:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


class LegacyDLPack:
    """A producer from before DLPack 1.0, which knows no `max_version`."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, stream=None):
        return self._tensor.__dlpack__()

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


class ArraySubclass(np.ndarray):
    pass


def as_field_of_packed_records(values):
    field = np.zeros(len(values), [("flag", np.uint8), ("value", np.float32)])["value"]
    field[:] = values
    return field


def unaligned(values):
    x = np.zeros(4 * len(values) + 1, np.uint8)[1:].view(np.float32)
    x[:] = values
    return x


def made_in_inference_mode(values):
    with torch.inference_mode():
        return torch.tensor(values)


def negated_lazily(values):
    x = torch.complex(torch.zeros(len(values)), -torch.tensor(values)).conj().imag
    assert x.is_neg()
    return x


def f32(values):
    return np.array(values, np.float32)


# Each makes float32 storage out of a list. The wrapper, if any, is what mixcomm gets to see.
KINDS = {
    "parameter": (lambda values: torch.nn.Parameter(torch.tensor(values)), None),
    "non-leaf": (lambda values: torch.tensor(values, requires_grad=True) * 1, None),
    "strided parameter": (lambda v: torch.nn.Parameter(torch.tensor([v, v]).T.clone()[:, 0]), None),
    "inference": (made_in_inference_mode, None),
    "negated view": (negated_lazily, None),
    "contiguous negated view": (lambda values: torch._neg_view(-torch.tensor(values)), None),
    "dlpack of numpy": (f32, DLPackOnly),
    "dlpack of torch": (torch.tensor, DLPackOnly),
    "strided dlpack": (lambda values: f32(values).repeat(2)[::2], DLPackOnly),
    "legacy dlpack": (torch.tensor, LegacyDLPack),
    "array.array": (lambda values: array.array("f", values), None),
    "memoryview": (f32, memoryview),
    "strided memoryview": (lambda values: f32(values).repeat(2)[::2], memoryview),
    "ctypes": (lambda values: (ctypes.c_float * len(values))(*values), None),
    "array subclass": (lambda values: f32(values).view(ArraySubclass), None),
    "unaligned": (unaligned, None),
    "field of packed records": (as_field_of_packed_records, None),
}


def use_kind(comm, kind, async_op):
    """Rank 0 passes the kind under test and rank 1 a plain array, so that errors cannot cancel."""
    make, wrap = KINDS[kind] if comm.rank == 0 else (f32, None)

    def call(method, *storages):
        work = method(*(map(wrap, storages) if wrap else storages), async_op=async_op)
        if async_op:
            work.wait()
        return storages[0][:] if isinstance(storages[0], ctypes.Array) else storages[0].tolist()

    parts = [[float(100 * rank + index) for index in range(20)] for rank in range(2)]
    mine = parts[comm.rank]
    assert call(comm.all_reduce, make(mine)) == [a + b for a, b in zip(*parts, strict=True)]
    assert call(comm.all_gather, make([0.0] * 40), make(mine)) == parts[0] + parts[1]


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_as_input_and_as_output(ranks, kind, async_op):
    ranks(2).run(use_kind, kind, async_op)


def use_conjugated_views(comm):
    def tensor(values):
        x = torch.tensor(values, dtype=torch.complex64)
        return x.conj().resolve_conj().conj() if comm.rank == 0 else x

    x, out = tensor([1 + 2j, 3 - 4j]), tensor([0] * 4)
    assert x.is_conj() == (comm.rank == 0)
    comm.all_gather(out, x)
    comm.all_reduce(x)
    return out.tolist(), x.tolist()


def test_lazily_conjugated_views(ranks):
    assert ranks(2).run(use_conjugated_views) == [([1 + 2j, 3 - 4j] * 2, [2 + 4j, 6 - 8j])] * 2


def broadcast_a_parameter(comm):
    weight = torch.nn.Parameter(torch.full((3,), comm.rank + 2.0))
    comm.broadcast(weight, 1)
    assert weight.is_leaf
    (weight * weight).sum().backward()
    return weight.grad.tolist()


def test_a_parameter_still_trains_afterwards(ranks):
    assert ranks(2).run(broadcast_a_parameter) == [[6.0] * 3] * 2


def pass_inputs_that_cannot_be_written(comm):
    text = bytearray(4)
    comm.all_gather(text, [b"ab", b"cd"][comm.rank])
    assert text == b"abcd"

    frozen = np.arange(4)
    frozen.flags.writeable = False
    for x in (frozen, DLPackOnly(frozen)):
        out = np.zeros(2, int)
        comm.reduce_scatter(out, x)
        assert out.tolist() == [[0, 2], [4, 6]][comm.rank]

    for x in (np.broadcast_to(comm.rank, (3,)), torch.tensor([comm.rank]).expand(3)):
        out = np.full(6, -1)
        comm.all_gather(out, x)
        assert out.tolist() == [0, 0, 0, 1, 1, 1]


def test_read_only_and_expanded_inputs(ranks):
    ranks(2).run(pass_inputs_that_cannot_be_written)


def send_read_only_from_rooted_calls(comm):
    x = np.full(3, comm.rank + 1)
    x.flags.writeable = comm.rank == 1
    comm.reduce(x, 1)
    reduced = x.tolist()
    comm.broadcast(x, 0)
    return reduced, x.tolist()


def test_a_rank_that_only_sends_may_pass_a_read_only_tensor(ranks):
    expected = [([1] * 3, [1] * 3), ([3] * 3, [1] * 3)]
    assert ranks(2).run(send_read_only_from_rooted_calls) == expected


def reduce_in_the_other_byte_order(comm):
    x = np.array([255, 1000], np.dtype(np.int32).newbyteorder())
    try:
        comm.all_reduce(x)
    except TypeError:
        return "refused"
    return x.tolist()


def test_the_other_byte_order_is_never_misread(ranks):
    assert ranks(2).run(reduce_in_the_other_byte_order) in (["refused"] * 2, [[510, 2000]] * 2)
