"""Reduces the dumps of torch's flight recorder to `Facts`, for jobs on plain NCCL or Gloo."""

from collections.abc import Iterator

from mixcomm._tools.doctor.blame import at, root_causes
from mixcomm._tools.doctor.facts import Facts
from mixcomm._tools.doctor.findings.base import MOST_OF_A_KIND
from mixcomm._tools.doctor.flight_recorder.collectives import stalled_collective
from mixcomm._tools.doctor.flight_recorder.dump import Call, State
from mixcomm._tools.doctor.flight_recorder.group import Group, find_groups
from mixcomm._tools.doctor.flight_recorder.job import Job
from mixcomm._tools.doctor.flight_recorder.transfers import stalled_transfers
from mixcomm.errors import name_ranks


def examine_dumps(job: Job) -> Facts:
    groups = find_groups(job)
    found = [each for g in groups for each in (*stalled_collective(g), *stalled_transfers(g))]
    stalls = root_causes([stall for _, stall in sorted(found, key=lambda each: each[0])])
    backends = sorted(set[str]().union(*(dump.backends for dump in job.dumps.values())))
    notes = list(job.problems)
    if missing := set(range(job.size)) - set(job.dumps):
        notes.append(
            f"there is no dump of {name_ranks(missing)}: a rank that is killed writes none, and "
            "every host's files must be copied into one directory"
        )
    if not stalls:
        notes += _doubts(groups, backends)
    return Facts("flight recorder", [], backends, "", size=job.size, stalls=stalls, notes=notes)


def _doubts(groups: list[Group], backends: list[str]) -> Iterator[str]:
    """What may be wrong with a job although its dumps show no stuck call."""
    if not groups:
        yield "the dumps hold no calls: check that TORCH_FR_BUFFER_SIZE is not 0"
    for group in [group for group in groups if not group.ends_evenly()][:MOST_OF_A_KIND]:
        ends = sorted(group.calls.items(), key=lambda each: each[1][-1].number)
        first, last = (f"rank {r}'s ends {_describe(own[-1])}" for r, own in (ends[0], ends[-1]))
        yield f"the dumps may be of a running job: in {group}, {first}, and {last}"
    timeouts = [(g, call) for g in groups if not g.is_listed and (call := g.timed_out_last())]
    for group, call in timeouts[:MOST_OF_A_KIND]:
        yield (
            f"{name_ranks(group.calls)} made no call for a whole timeout {_describe(call)}: if "
            f"that call failed, look for a member of {group} that left no dump"
        )
    if "gloo" in backends:
        yield "Gloo records no sends or receives, and a call that raised looks like any other"


def _describe(call: Call) -> str:
    name = f"call {call.number} ({call})" if call.peer is None else str(call)
    return f"{'in' if call.state is State.OPEN else 'after'} {name}{at(call.site)}"
