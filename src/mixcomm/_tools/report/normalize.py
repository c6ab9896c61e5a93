"""Converts every tool's names, sizes and bandwidths to the definitions of `mixcomm._bandwidth`."""

import re

from mixcomm import _bandwidth as bandwidth
from mixcomm._tools.bench.dtypes import DTYPES
from mixcomm._tools.bench.operations import OPERATIONS
from mixcomm._tools.report.model import LARGEST, BenchmarkRun, Row
from mixcomm._tools.report.text import count

OPS = (*OPERATIONS, "exchange")
_OP_NAMES = {op.replace("_", ""): op for op in OPS} | {
    "bcast": "broadcast",
    "sendrecv": "pt2pt",
    "hypercube": "all_gather",
    "allgatherv": "all_gather",
    "alltoallv": "all_to_all",
    "alltoallw": "all_to_all",
    "gatherv": "gather",
    "scatterv": "scatter",
    "reducescatterblock": "reduce_scatter",
}
DTYPE_NAMES = (
    {name: name for name in DTYPES}
    | {dtype.nccl_name: name for name, dtype in DTYPES.items() if dtype.nccl_name}
    | {"char": "int8", "int": "int32"}
)
MPI_DTYPES = {"CHAR": "int8", "INT": "int32", "FLOAT": "float32", "DOUBLE": "float64"}
# Where a tool's size column is one rank's part of the message.
_LISTS_A_PART = {
    "ds_bench": {"all_gather"},
    "OSU": {"all_gather", "all_to_all", "gather", "scatter"},
    "IMB": {"all_gather", "all_to_all", "gather", "scatter", "reduce_scatter"},
    "DeepSpeed": {"all_gather", "gather", "scatter"},
}
_TOOLS = {tool.lower(): tool for tool in (*_LISTS_A_PART, "nccl-tests", "mixcomm bench")}


def find_op(name: str) -> str | None:
    """Our name for another tool's operation or program, such as "alltoall_perf"."""
    return _OP_NAMES.get(re.sub("[^a-z0-9]", "", name.lower().partition("_perf")[0]))


def normalize(run: BenchmarkRun, op: str | None, ranks: int | None) -> None:
    """Fill in what the run does not say from `op` and `ranks`, then derive what follows."""
    run.tool = _TOOLS.get(run.tool.lower(), run.tool)
    for row in run.rows:
        _respell(row)
    said_ops = {row.op for row in run.rows} - {None}
    said_ranks = {row.ranks for row in run.rows if row.ranks}
    if op and said_ops and op not in said_ops:
        run.notes.append(f"--op {op} does not apply: the file names its operation.")
    if ranks and said_ranks and ranks not in said_ranks:
        said = count(max(said_ranks), "rank")
        run.notes.append(f"--ranks {ranks} does not apply: the file says {said}.")
    for row in run.rows:
        row.op, row.ranks = row.op or op, row.ranks or ranks
        if row.bytes is None and row.listed_bytes is not None and row.op:
            if row.op not in _LISTS_A_PART.get(run.tool, ()):
                row.bytes = row.listed_bytes
            elif row.ranks and row.listed_bytes * row.ranks < LARGEST:
                row.bytes = row.listed_bytes * row.ranks
    inconsistent = run.tool == "nccl-tests" and any(map(_bus_factor_disagrees, run.rows))
    if inconsistent:
        run.notes.append(
            "The log's busbw does not fit the operation and the rank count, and is kept as printed."
            " Check --op and --ranks, and that the list of devices is whole."
        )
    for row in run.rows:
        _derive_bandwidths(row, keep_bus=inconsistent)


def _respell(row: Row) -> None:
    """One spelling of each name, so that a file edited by hand has the same series."""
    for key in ("op", "dist", "backend", "dtype", "reduction", "device", "codec"):
        if name := getattr(row, key):
            setattr(row, key, name.lower())
    row.op = row.op and (find_op(row.op) or row.op)
    if row.dist in ("osu", "imb"):
        row.dist = row.dist.upper()
    if row.dtype and row.dtype.startswith("mpi_"):
        row.dtype = row.dtype.upper()
    elif row.dtype:
        row.dtype = DTYPE_NAMES.get(row.dtype, row.dtype)


def bus_factor(op: str | None, ranks: int | None) -> float | None:
    if op not in OPS:
        return None
    if ranks is None:  # Some operations have the same factor on any number of ranks.
        return 1.0 if bandwidth.bus_factor(op, 1) == 1 else None
    return bandwidth.bus_factor(op, ranks)


def bus_factor_fits(row: Row, factor: float) -> bool | None:
    """Whether the row's busbw follows from `factor`. None where it has too few digits to tell."""
    if not row.bytes or "mean" not in row.time_us or row.busbw_GBps is None:
        return None
    algbw = bandwidth.algbw(row.bytes, row.time_us["mean"])
    if algbw < 1 or row.time_us["mean"] < 50:
        return None
    return abs(row.busbw_GBps - factor * algbw) <= 0.03 * algbw


def _bus_factor_disagrees(row: Row) -> bool:
    factor = bus_factor(row.op, row.ranks)
    return factor is not None and bus_factor_fits(row, factor) is False


def _derive_bandwidths(row: Row, *, keep_bus: bool) -> None:
    """From the time: printed bandwidths are rounded, and differ in meaning by tool and era."""
    if row.op == "barrier":
        row.algbw_GBps = row.busbw_GBps = None
    elif row.bytes is not None and row.bytes < LARGEST * row.time_us.get("mean", 0):
        row.algbw_GBps = bandwidth.algbw(row.bytes, row.time_us["mean"])
        if (factor := bus_factor(row.op, row.ranks)) is not None and not keep_bus:
            row.busbw_GBps = row.algbw_GBps * factor
