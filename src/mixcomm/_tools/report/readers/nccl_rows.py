"""What nccl-tests' text and its JSON share."""

from collections.abc import Sequence
from typing import NamedTuple

from mixcomm._tools.bench.operations import OPERATIONS
from mixcomm._tools.report.model import BenchmarkRun, Row
from mixcomm._tools.report.normalize import DTYPE_NAMES, find_op
from mixcomm._tools.report.readers.fields import known_times

_VARIANTS = ("hypercube", "alltoallv", "sendrecv")
_VISIBLE_ALGBW = 0.05  # Half of it is well above 0 in two decimals.
_HOST_TIME = (
    "With -C 1 the log gives the host's time to issue a call. Times here are size over algbw, "
    "and are missing where algbw has too few digits."
)


class LoggedDevice(NamedTuple):
    rank: int
    group: int
    pid: int | None
    host: str | None
    name: str | None


def call(size: int, dtype: str | None, reduction: str | None, root: int | None) -> Row:
    return Row(
        dist="nccl-tests",
        backend="nccl",
        device="cuda",
        bytes=size,
        dtype=None if dtype in (None, "none") else DTYPE_NAMES.get(dtype or "", dtype),
        reduction=None if reduction == "none" else reduction,
        root=None if root is None or root < 0 else root,
    )


def time_from_algbw(
    run: BenchmarkRun, row: Row, host_time: float | None, least_algbw: float
) -> None:
    """For a run with -C 1, whose bandwidths alone reflect how long a call took."""
    row.time_us |= known_times(host_issue=host_time)
    if row.bytes and row.algbw_GBps and row.algbw_GBps >= least_algbw:
        row.time_us |= known_times(mean=row.bytes / row.algbw_GBps / 1e3)
    if _HOST_TIME not in run.notes:
        run.notes.append(_HOST_TIME)


def complete(
    run: BenchmarkRun,
    program: str | None,
    devices: Sequence[LoggedDevice],
    per_process: int,
    *,
    blocking: bool,
) -> None:
    """Tell the rows what the run's header said."""
    op = find_op(program) if program else None
    if program and (op is None or program.startswith(_VARIANTS)):
        run.test = program
    if program and program.startswith("sendrecv"):
        run.notes.append(
            "sendrecv is a ring: unlike in other pt2pt tests, every rank also receives."
        )
    ranks = _ranks(run, devices, per_process) or (1 if _has_no_peers(run) else None)
    run.hosts = list(dict.fromkeys(device.host for device in devices if device.host))
    run.hardware = next((device.name for device in devices), None)
    for row in run.rows:
        row.op, row.ranks = op, ranks
        if op in OPERATIONS and not OPERATIONS[op].reduces:
            row.reduction = None  # sendrecv prints one that it does not use.
        if "mean" in row.time_us and not blocking:
            row.time_us["back_to_back"] = row.time_us["mean"]


def _has_no_peers(run: BenchmarkRun) -> bool:
    """With a peer, busbw is at least half of algbw. Without one it is 0 in most tests."""
    shows = any((row.algbw_GBps or 0) >= _VISIBLE_ALGBW for row in run.rows)
    return shows and all(row.busbw_GBps == 0 for row in run.rows)


def _ranks(run: BenchmarkRun, devices: Sequence[LoggedDevice], per_process: int) -> int | None:
    if not devices:
        return None
    # The JSON lists only the first device of each process.
    groups = {device.rank // per_process: device.group for device in devices}
    if len(set(groups.values())) == 1:
        return (max(groups) + 1) * per_process
    run.notes.append(
        f"NCCL_TESTS_SPLIT made {len(set(groups.values()))} groups; ranks and bandwidths are one's."
    )
    return list(groups.values()).count(groups[min(groups)]) * per_process
