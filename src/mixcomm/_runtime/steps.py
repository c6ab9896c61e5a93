"""Makes any collective out of what a backend has, so that all give the same answers."""

from collections.abc import Callable, Sequence
from typing import Any

from mixcomm._core import Call
from mixcomm.backends._common.memory import Bytes
from mixcomm.backends.base import Backend, Parts, even_parts, reduce_by_parts

Steps = Callable[[Any, Any], None]
"""Carries out one kind of call on its `out` and `x`. Each is None where this rank has none."""

# Types whose sum can be had from another's, and for integers their product too.
_SUMS_LIKE = {"complex64": "float32", "complex128": "float64"}
_WRAPS_LIKE = {"uint32": "int32", "uint64": "int64"}


def steps_for(call: Call, backend: Backend[Bytes]) -> Steps:
    """They do not hold on to `call` or its tensors."""
    root = call.root
    parts = _parts(call.counts, call, backend.size)
    if call.reduction != "none":
        return _own_reduction(call, parts, backend) or _fallback_reduction(call, parts, backend)
    match call.op:
        case "barrier":
            return lambda _out, _x: backend.barrier()
        case "broadcast":
            return lambda out, x: backend.broadcast(x if out is None else out, root)
        case "all_gather":
            return lambda out, x: backend.all_gather(out, x, parts)
        case "gather":
            return lambda out, x: backend.gather(out, x, parts, root)
        case "scatter":
            return lambda out, x: backend.scatter(out, x, parts, root)
    received, even = _parts(call.recv_counts, call, backend.size), not call.counts
    return lambda out, x: backend.all_to_all(out, x, received, parts, even)


def _parts(counts: Sequence[int], call: Call, size: int) -> Parts:
    if counts:
        return [count * call.itemsize for count in counts]
    return even_parts(call.nbytes or 0, call.itemsize, size)


def _own_reduction(call: Call, parts: Parts, backend: Backend[Bytes]) -> Steps | None:
    """The library's own reduction, if it has one that serves."""
    dtype, op, root = call.dtype, call.reduction, call.root
    divides = op == "avg" and not backend.can_reduce(dtype, op)
    if divides:
        op = "sum"
    if op in ("band", "bor", "bxor") and dtype != "bool":
        dtype = "uint8"
    if op == "sum":
        dtype = _SUMS_LIKE.get(dtype, dtype)
    if op in ("sum", "prod"):
        dtype = _WRAPS_LIKE.get(dtype, dtype)
    # A sum of float16 may overflow where the average does not.
    if not backend.can_reduce(dtype, op) or (call.reduction, dtype) == ("avg", "float16"):
        return None
    by_op: dict[str, Steps] = {
        "all_reduce": lambda _out, x: backend.all_reduce(x, dtype, op),
        "reduce": lambda _out, x: backend.reduce(x, root, dtype, op),
        "reduce_scatter": lambda out, x: backend.reduce_scatter(out, x, parts, dtype, op),
    }
    reduce = by_op[call.op]

    def average(out: Bytes | None, x: Bytes) -> None:
        reduce(out, x)
        if out is not None:
            backend.memory.divide(out, dtype, backend.size)

    return average if divides else reduce


def _fallback_reduction(call: Call, parts: Parts, backend: Backend[Bytes]) -> Steps:
    dtype, op, root = call.dtype, call.reduction, None if call.root < 0 else call.root
    if call.op == "reduce_scatter":
        return lambda out, x: Backend.reduce_scatter(backend, out, x, parts, dtype, op)
    return lambda out, x: reduce_by_parts(backend, out, x, root, dtype, op)
