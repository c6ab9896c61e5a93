"""Judges the check column of nccl-tests' text as nccl-tests itself would.

Until 2022 the column held the largest deviation, which is seldom 0 in a sound run, and it was
printed even for calls that nccl-tests knows to be invalid.
"""

from collections.abc import Sequence

from mixcomm._tools.report.model import BenchmarkRun, Row
from mixcomm._tools.report.normalize import OPS, bus_factor, bus_factor_fits

# nccl-tests allowed this deviation for each peer, and none for integers.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 1e-2, "float32": 1e-5, "float64": 1e-12}
_MOST_RANKS = 100_000  # Assumed where the log does not say.
_NEVER_IN_PLACE = ("pt2pt", "all_to_all")
_UNDECIDED = (
    "The in-place results deviate. That means nothing in sendrecv and alltoall, which have no "
    "in-place form, but is a wrong result in any other test. Give --op to have it judged."
)


def judge(run: BenchmarkRun, deviations: Sequence[tuple[Row, str]], op: str | None) -> None:
    """Set each row's `wrong`. `op` stands in where the log names none."""
    ranks = _trusted_ranks(run) if deviations else None
    for row, printed in deviations:
        row.wrong = 0 if run.failed_checks == 0 else _exceeds_tolerance(row, printed, ranks)
    for row in run.rows:
        if not (row.in_place and row.wrong):
            continue
        if (row.op or op) in _NEVER_IN_PLACE:
            row.wrong = None
        elif (row.op or op) is None and _may_lack_in_place(row):
            if run.failed_checks == 0:
                row.wrong = None
            elif run.failed_checks is None and deviations and row.reduction is None:
                row.wrong = None
                run.notes += [_UNDECIDED] * (_UNDECIDED not in run.notes)


def _may_lack_in_place(row: Row) -> bool:
    """Since 2022 sendrecv prints a reduction, but unlike all_reduce its busbw is its algbw."""
    return row.root is None and (row.reduction is None or row.algbw_GBps == row.busbw_GBps)


def _exceeds_tolerance(row: Row, printed: str, ranks: int | None) -> int | None:
    digit, _, exponent = printed.partition("e")
    if float(printed) == 0:
        return 0
    least = (float(digit) - 0.5) * 10 ** int(exponent or 0)  # It is rounded to one digit.
    tolerance = _TOLERANCES.get(row.dtype or "", 0)
    if least > tolerance * ((ranks or (_MOST_RANKS if row.reduction else 2)) - 1):
        return 1
    return 0 if ranks else None


def _trusted_ranks(run: BenchmarkRun) -> int | None:
    """None if the list of devices seems cut, as it often is in a paste."""
    row = max(run.rows, key=lambda each: each.algbw_GBps or 0)
    factors = filter(None, (bus_factor(op, row.ranks) for op in OPS))
    fits = any(bus_factor_fits(row, factor) is not False for factor in factors)
    return row.ranks if fits and row.ranks != 1 else None
