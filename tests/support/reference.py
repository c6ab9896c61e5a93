"""Reductions in NumPy, for comparison."""

import functools

import numpy as np

_UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def reduce_rows(rows, op):
    """Combine the rows in order. fp16 and bf16 accumulate in fp32 and are rounded once."""
    narrow = rows.dtype.name in ("float16", "bfloat16")
    with np.errstate(all="ignore"):
        result = functools.reduce(_UFUNCS[op], rows.astype(np.float32) if narrow else rows)
        return (result / len(rows) if op == "avg" else result).astype(rows.dtype)
