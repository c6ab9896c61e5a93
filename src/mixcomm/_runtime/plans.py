"""Makes any collective out of what a library has, so that all give the same answers."""

from collections.abc import Callable, Sequence

from mixcomm._core import Call
from mixcomm.backends._common.memory import Bytes
from mixcomm.backends.base import Collectives, Parts

Plan = Callable[[Bytes, Bytes], None]
"""Carries out one kind of call on its `out` and `x`. Each is None where this rank has none."""

# Types whose sum can be had from another's, and for integers their product too.
_SUMS_LIKE = {"complex64": "float32", "complex128": "float64"}
_WRAPS_LIKE = {"uint32": "int32", "uint64": "int64"}


def make_plan(call: Call, library: Collectives) -> Plan:
    """The plan does not hold on to `call` or its tensors."""
    root = call.root
    parts = _parts(call.counts, call, library.size)
    if call.reduction != "none":
        return _own_reduction(call, parts, library) or _borrowed_reduction(call, parts, library)
    match call.op:
        case "barrier":
            return lambda _out, _x: library.barrier()
        case "broadcast":
            return lambda out, x: library.broadcast(x if out is None else out, root)
        case "all_gather":
            return lambda out, x: library.all_gather(out, x, parts)
        case "gather":
            return lambda out, x: library.gather(out, x, parts, root)
        case "scatter":
            return lambda out, x: library.scatter(out, x, parts, root)
    received, even = _parts(call.recv_counts, call, library.size), not call.counts
    return lambda out, x: library.all_to_all(out, x, received, parts, even)


def _parts(counts: Sequence[int], call: Call, size: int) -> Parts:
    if counts:
        return [count * call.itemsize for count in counts]
    each, left_over = divmod((call.nbytes or 0) // call.itemsize, size)
    return [(each + (rank < left_over)) * call.itemsize for rank in range(size)]


def _own_reduction(call: Call, parts: Parts, library: Collectives) -> Plan | None:
    """The library's own reduction, if it has one that serves."""
    dtype, op, root = call.dtype, "sum" if call.reduction == "avg" else call.reduction, call.root
    if op in ("band", "bor", "bxor") and dtype != "bool":
        dtype = "uint8"
    if op == "sum":
        dtype = _SUMS_LIKE.get(dtype, dtype)
    if op in ("sum", "prod"):
        dtype = _WRAPS_LIKE.get(dtype, dtype)
    # A sum of float16 may overflow where the average does not.
    if not library.can_reduce(dtype, op) or (call.reduction, dtype) == ("avg", "float16"):
        return None
    plans: dict[str, Plan] = {
        "all_reduce": lambda _out, x: library.all_reduce(x, dtype, op),
        "reduce": lambda _out, x: library.reduce(x, root, dtype, op),
        "reduce_scatter": lambda out, x: library.reduce_scatter(out, x, parts, dtype, op),
    }
    reduce = plans[call.op]

    def average(out: Bytes, x: Bytes) -> None:
        reduce(out, x)
        if out is not None:
            library.memory.divide(out, dtype, library.size)

    return average if call.reduction == "avg" else reduce


def _borrowed_reduction(call: Call, parts: Parts, library: Collectives) -> Plan:
    """The library only moves the data: each rank reduces one part with our kernels."""
    dtype, op, root = call.dtype, call.reduction, call.root
    if call.op == "reduce_scatter":
        return lambda out, x: Collectives.reduce_scatter(library, out, x, parts, dtype, op)

    def reduce_by_parts(out: Bytes, x: Bytes) -> None:
        mine = library.memory.empty(parts[library.rank])
        Collectives.reduce_scatter(library, mine, x, parts, dtype, op)
        if root < 0:
            library.all_gather(out, mine, parts)
        else:
            library.gather(out, mine, parts, root)

    return reduce_by_parts
