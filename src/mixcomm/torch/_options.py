"""Reads the options that torch passes with each call."""

from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ReduceOp

_OPS: Any = ReduceOp.RedOpType
_NAMES = {
    _OPS.SUM: "sum",
    _OPS.AVG: "avg",
    _OPS.PRODUCT: "prod",
    _OPS.MIN: "min",
    _OPS.MAX: "max",
    _OPS.BAND: "band",
    _OPS.BOR: "bor",
    _OPS.BXOR: "bxor",
    _OPS.PREMUL_SUM: "sum",
}
_NO_TIME = timedelta(0)
_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}

Factor = float | torch.Tensor | None


def reduction(opts: Any) -> tuple[str, Factor]:
    """The op's name, and what to multiply this rank's input by first."""
    op = opts.reduceOp
    kind = op.op
    return _NAMES[kind], op.__getstate__()[1] if kind == _OPS.PREMUL_SUM else None


def own_timeout(opts: Any) -> timedelta | None:
    timeout: timedelta = opts.timeout
    return timeout if timeout > _NO_TIME else None


def may_block(opts: Any) -> bool:
    """Whether the caller will wait at once."""
    return not opts.asyncOp and opts.timeout <= _NO_TIME


def options(kind: type, names: str, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """The options of a method that takes either a `kind` or the short form's arguments, `names`."""
    if len(given) == 1 and type(given[0]) is kind and not named:
        return given[0]
    if not given and named.keys() == {"opts"}:
        return named["opts"]
    expected = names.split()
    if len(given) > len(expected) or not named.keys() <= set(expected[len(given) :]):
        raise TypeError(f"expected {kind.__name__}, or {', '.join(expected)}")
    opts = kind()
    for name, value in (*zip(expected, given, strict=False), *named.items()):
        if value is not None:
            setattr(opts, _FIELDS[name], value)
    return opts


def only(entries: Any) -> Any:
    """The tensor, or list of tensors, that torch wraps in a list with an entry for each device."""
    if len(entries) != 1:
        raise ValueError(f"a rank passes one tensor, or one list of them, not {len(entries)}")
    return entries[0]


def one_tensor(tensors: Any) -> Any:
    return tensors if isinstance(tensors, torch.Tensor) else only(tensors)


def one_list(lists: Any) -> list[torch.Tensor]:
    return list(only(lists) if lists and not isinstance(lists[0], torch.Tensor) else lists)
