"""A Case describes one call. From it, every rank works out its own input and the right answer."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.support.reference import reduce_rows
from tests.support.tensors import (
    COMPLEX,
    FLOATS,
    GuardedTensor,
    assert_same_bits,
    numpy_dtype,
    random_bits,
)


@dataclass(frozen=True)
class Case:
    op: str
    count: int = 60  # Elements of the tensor, or of one rank's part where the op has parts.
    dtype: str = "float32"
    reduction: str = "sum"
    root: int = 1  # Modulo the size. For a point-to-point op, the distance to the receiver.
    uneven: bool = False  # Parts of up to twice `count`, some of them empty.
    # These three are dealt out in turn to the ranks, and to the input and output of each.
    layouts: tuple[str, ...] = ("contiguous",)
    libraries: tuple[str, ...] = ("numpy",)
    shared: tuple[bool, ...] = (False,)  # From `comm.empty`.
    async_op: bool = False
    seed: int = 0


@dataclass
class Plan:
    """One rank's side of a case."""

    call: Callable  # (out, x, **options)
    x: np.ndarray | None
    out: np.ndarray | None  # What the output must hold afterwards.
    in_place: bool = False  # The output is x itself.
    reduced: bool = False
    returns: int | None = None


class Planner:
    """A method for each op. All ranks draw the same random numbers, so each knows every input."""

    def __init__(self, comm, case):
        self.comm, self.case = comm, case
        self.rank, self.size = comm.rank, comm.size
        self.root = case.root % comm.size
        self.at_root = self.rank == self.root
        self.rng = np.random.default_rng([case.seed, case.count])

    def all_reduce(self):
        rows = self._operands(self.case.count)
        return Plan(
            lambda _, x, **options: self.comm.all_reduce(x, op=self.case.reduction, **options),
            rows[self.rank],
            reduce_rows(rows, self.case.reduction),
            in_place=True,
            reduced=True,
        )

    def reduce(self):
        rows = self._operands(self.case.count)
        reduce = functools.partial(self.comm.reduce, op=self.case.reduction)
        return Plan(
            lambda _, x, **options: reduce(x, self.root, **options),
            rows[self.rank],
            reduce_rows(rows, self.case.reduction) if self.at_root else rows[self.rank],
            in_place=True,
            reduced=self.at_root,
        )

    def reduce_scatter(self):
        counts = self.counts(self.size)
        rows = self._operands(sum(counts))
        return Plan(
            self._bind(self.comm.reduce_scatter, op=self.case.reduction, counts=counts),
            rows[self.rank],
            reduce_rows(_split(rows, counts)[self.rank], self.case.reduction),
            reduced=True,
        )

    def broadcast(self):
        rows = self._bits(self.size, self.case.count)
        return Plan(
            lambda _, x, **options: self.comm.broadcast(x, self.root, **options),
            rows[self.rank],
            rows[self.root],
            in_place=True,
        )

    def all_gather(self):
        counts, whole, part = self._parts()
        return Plan(self._bind(self.comm.all_gather, counts=counts), part, whole)

    def gather(self):
        counts, whole, part = self._parts()
        call = self._bind(self.comm.gather, self.root, counts=counts)
        return Plan(call, part, whole if self.at_root else None)

    def scatter(self):
        counts, whole, part = self._parts()
        call = self._bind(self.comm.scatter, self.root, counts=counts)
        return Plan(call, whole if self.at_root else None, part)

    def all_to_all(self):
        counts = self.counts(self.size**2)
        parts = _split(self._bits(sum(counts)), counts)
        sent = slice(self.rank * self.size, (self.rank + 1) * self.size)
        received = slice(self.rank, None, self.size)
        return Plan(
            self._bind(
                self.comm.all_to_all, send_counts=counts[sent], recv_counts=counts[received]
            ),
            np.concatenate(parts[sent]),
            np.concatenate(parts[received]),
        )

    def exchange(self):
        dst, src, sent, received = self._ring()
        return Plan(
            lambda out, x, **options: self.comm.exchange([(x, dst)], [(out, src)], **options),
            sent,
            received,
        )

    def send_recv(self):
        dst, src, sent, received = self._ring()

        def call(out, x, async_op):
            if async_op:
                sending = self.comm.send(x, dst, async_op=True)
                return _Both(sending, self.comm.recv(out, src, async_op=True))
            receiving = self.comm.recv(out, src, async_op=True)
            assert self.comm.send(x, dst) is None
            return receiving.wait()

        return Plan(call, sent, received, returns=src)

    def _bind(self, method, *args, **keywords):
        if not self.case.uneven:
            keywords = {k: v for k, v in keywords.items() if not k.endswith("counts")}
        return lambda out, x, **options: method(out, x, *args, **keywords, **options)

    def counts(self, parts):
        if not self.case.uneven:
            return [self.case.count] * parts
        counts = self.rng.integers(0, 2 * self.case.count + 1, parts)
        return (counts * (self.rng.random(parts) > 0.2)).tolist()

    def _parts(self):
        counts = self.counts(self.size)
        whole = self._bits(sum(counts))
        return counts, whole, _split(whole, counts)[self.rank]

    def _ring(self):
        dst, src = (self.rank + self.root) % self.size, (self.rank - self.root) % self.size
        counts, whole, part = self._parts()
        return dst, src, part, _split(whole, counts)[src]

    def _bits(self, *shape):
        return random_bits(self.rng, shape, self.case.dtype)

    def _operands(self, count):
        """A row for each rank, such that their reduction is exact in whichever order it runs."""
        dtype, shape = numpy_dtype(self.case.dtype), (self.size, count)
        if self.case.dtype == "bool":
            # Long runs of either value, or the answer at 8 ranks would be the same everywhere.
            return self.rng.random(shape) < self.rng.choice([0.1, 0.9], count)
        if self.case.dtype not in FLOATS + COMPLEX:
            bits = self._bits(*shape)
            return bits | 1 if self.case.reduction == "prod" else bits  # Even products wrap to 0.

        limit = min(2 ** ml_dtypes.finfo(dtype).nmant, 2**30) // 8
        values = self._integers_within(limit, shape)
        factors = [0.5, -1, 1, 2]
        if self.case.dtype in COMPLEX:
            values = values + 1j * self._integers_within(limit, shape)
            factors += [1j, -2j]
        if self.case.reduction == "prod":
            owner = np.arange(count) % self.size == np.arange(self.size)[:, None]
            values = np.where(owner, values, self.rng.choice(factors, shape))
        return values.astype(dtype)

    def _integers_within(self, limit, shape):
        return random_bits(self.rng, shape, "int32") // (2**31 // limit)


@dataclass
class _Both:
    sending: object
    receiving: object

    def wait(self):
        assert self.sending.wait() is None
        return self.receiving.wait()


def _split(values, counts):
    ends = np.cumsum(counts)
    return [values[..., end - count : end] for count, end in zip(counts, ends, strict=True)]


REDUCING = ("all_reduce", "reduce", "reduce_scatter")
ROOTED = ("reduce", "broadcast", "gather", "scatter")
WITH_COUNTS = ("reduce_scatter", "all_gather", "gather", "scatter", "all_to_all")
COLLECTIVES = ("all_reduce", "reduce", "broadcast", *WITH_COUNTS)
POINT_TO_POINT = ("send_recv", "exchange")


class Call:
    """A case that has been issued on this rank."""

    def __init__(self, comm, case):
        self._comm, self._case = comm, case
        self._plan = plan = getattr(Planner(comm, case), case.op)()
        self._x = self._place(plan.x, comm.rank)
        if plan.in_place:
            self._out = self._x
        else:
            # Every bit starts out wrong, so that an element left unwritten shows.
            self._out = self._place(None if plan.out is None else _flip(plan.out), comm.rank + 1)
        tensors = [guarded and guarded.tensor for guarded in (self._out, self._x)]
        with self._naming_the_case():
            self._result = plan.call(*tensors, async_op=case.async_op)

    def check(self):
        plan = self._plan
        with self._naming_the_case():
            result = self._result.wait() if self._case.async_op else self._result
            assert result == plan.returns
            if self._x is not None and not plan.in_place:
                assert_same_bits(self._x.read(), plan.x)
            if plan.reduced:
                _assert_reduced(self._out.read(), plan.out, self._case.reduction)
            elif self._out is not None:
                assert_same_bits(self._out.read(), plan.out)

    def _place(self, values, turn):
        case = self._case
        layout, library, shared = (
            choices[turn % len(choices)] for choices in (case.layouts, case.libraries, case.shared)
        )
        if any(case.shared) and (values is None or not shared):
            self._comm.empty(0, np.uint8)  # It is a collective.
        if values is None:
            return None
        return GuardedTensor(values, layout, library, self._comm.empty if shared else np.empty)

    @contextlib.contextmanager
    def _naming_the_case(self):
        try:
            yield
        except Exception as error:
            raise AssertionError(f"{self._case}: {error}") from error


def _flip(values):
    return ~values if values.dtype == np.bool_ else (~values.view(np.uint8)).view(values.dtype)


def _assert_reduced(actual, expected, reduction):
    if reduction == "avg":  # A backend may divide by the size or multiply by its reciprocal.
        tolerance = 2 * float(ml_dtypes.finfo(expected.dtype).eps)
        np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), tolerance)
    else:  # The sign of a zero depends on the order.
        assert_same_bits(np.where(actual == expected, expected, actual), expected)


def check_cases(comm, cases):
    """Run on every rank."""
    assert cases
    for case in cases:
        Call(comm, case).check()
