"""Reads a text log, which may hold several runs of several tools."""

import re
from collections import defaultdict
from typing import Any

from mixcomm._tools.report.model import BenchmarkRun
from mixcomm._tools.report.readers.comms_logger import CommsLoggerReader
from mixcomm._tools.report.readers.ds_bench import DsBenchReader
from mixcomm._tools.report.readers.imb import ImbReader
from mixcomm._tools.report.readers.lines import Draft, LogReader, clean_lines
from mixcomm._tools.report.readers.nccl_debug import DebugOutput
from mixcomm._tools.report.readers.nccl_text import NcclTestsReader
from mixcomm._tools.report.readers.osu import OsuReader
from mixcomm._tools.report.readers.own_table import TableReader
from mixcomm._tools.report.text import count, some

# As mpirun, mpiexec, torchrun and srun mark a rank's output.
_RANK_TAG = re.compile(
    r"\[(?:[^\s,\]]{1,60},|rank|default)?([0-9]{1,7})\]|(?<!\S)([0-9]{1,7}):(?!\S)"
)


def read(text: str, op: str | None) -> tuple[list[BenchmarkRun], str]:
    """The runs that have results, and why others have none, as far as the log shows."""
    readers: list[LogReader[Any]] = [NcclTestsReader(op), DsBenchReader(), TableReader()]
    readers += CommsLoggerReader(), OsuReader(), ImbReader()
    debug = DebugOutput()
    for line in clean_lines(text):
        if line.nccl_message is not None:
            debug.feed(line.number, line.nccl_message)
            readers[0].feed(line)  # Only nccl-tests prints a row in pieces.
        elif next((reader for reader in readers if reader.feed(line)), None) is readers[-1]:
            # The last two have rows alike, which go to the one that took a line last.
            readers[-2:] = readers[-1], readers[-2]
    for reader in readers:
        reader.finish()
    drafts: list[Draft] = [draft for reader in readers for draft in reader.drafts]
    drafts.sort(key=lambda draft: draft.first_line)
    measured = [draft for draft in drafts if draft.run.rows]
    debug.assign(measured)
    _count_jobs(measured)
    failures = [_why_empty(draft) for draft in drafts if not draft.run.rows]
    if (alone := text.count("This test requires ")) > 1:
        failures.append(
            f"{alone} OSU processes each ran alone, as when mpirun belongs to another MPI"
        )
    if measured and failures:
        measured[0].run.notes.append(f"Also in this file, {some(failures, 3)}.")
    return [draft.run for draft in measured], some(failures, 3)


def _why_empty(draft: Draft) -> str:
    run = draft.run
    if run.unread_lines:
        damaged = count(len(run.unread_lines), "damaged row")
        return f"{run.tool} has {damaged}, from line {run.unread_lines[0]}"
    return run.notes[0] if run.notes else f"{run.tool} at line {draft.first_line} has no rows"


def _count_jobs(drafts: list[Draft]) -> None:
    """Mark runs of one test that were started together, yet did not form one job."""
    batches: dict[object, list[list[Draft]]] = defaultdict(list)
    for draft in drafts:
        first = draft.run.rows[0]
        alike = batches[draft.run.tool, draft.run.test, first.op, first.library]
        if alike and _started_together(alike[-1], draft):
            alike[-1].append(draft)
        else:
            alike.append([draft])
    for alike in batches.values():
        for batch in alike:
            jobs = max(len(batch), *(draft.run.jobs for draft in batch))
            for draft in batch:
                draft.run.jobs = jobs


def _started_together(batch: list[Draft], draft: Draft) -> bool:
    first, last = batch[0], batch[-1]
    if draft.first_line < last.last_line:  # They printed at the same time.
        return True
    if None not in (rank := _launcher_rank(draft), earlier := _launcher_rank(first)):
        return rank != earlier  # Only a job's rank 0 prints.
    if [row.size for row in draft.run.rows] != [row.size for row in last.run.rows]:
        return False
    if draft.run.rows[0].ranks == last.run.rows[0].ranks == 1:
        return True
    return draft.one_process and last.one_process and draft.run.hosts != last.run.hosts


def _launcher_rank(draft: Draft) -> tuple[int, ...] | None:
    tags = _RANK_TAG.findall(draft.tag) if draft.steady_tag else []
    return tuple(int(bracketed or bare) for bracketed, bare in tags) or None
