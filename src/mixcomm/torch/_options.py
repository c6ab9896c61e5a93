"""The options that torch passes with each call."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp

NO_TIME = timedelta(0)
_OPS: Any = ReduceOp
# By hash, which a ReduceOp shares with its kind. Asking it for the kind takes a microsecond.
OP_NAMES = {
    hash(_OPS.SUM): "sum",
    hash(_OPS.AVG): "avg",
    hash(_OPS.PRODUCT): "prod",
    hash(_OPS.MIN): "min",
    hash(_OPS.MAX): "max",
    hash(_OPS.BAND): "band",
    hash(_OPS.BOR): "bor",
    hash(_OPS.BXOR): "bxor",
}

Factor = float | torch.Tensor | None


class Options(NamedTuple):
    """Stands in for any of torch's classes of options, and has their defaults."""

    asyncOp: bool = True
    reduceOp: Any = ReduceOp.SUM
    rootRank: int = 0
    timeout: timedelta = NO_TIME
    device_ids: Sequence[int] = ()


DEFAULTS = Options()


def seconds_of(timeout: timedelta) -> float:
    if timeout <= NO_TIME:
        raise ValueError(f"timeout={timeout!r} must be positive")
    return timeout.total_seconds()


def reduction(opts: Any) -> tuple[str, Factor]:
    """The op's name, and what to multiply this rank's input by first."""
    op = opts.reduceOp
    if name := OP_NAMES.get(hash(op)):
        return name, None
    return "sum", op.__getstate__()[1]  # PREMUL_SUM
