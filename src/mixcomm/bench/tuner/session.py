"""One rank's part in `mixcomm tune`. Every rank measures; rank 0 prints and writes the table."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from rich.console import Console

from mixcomm.backends import KINDS, NAMES
from mixcomm.bench.contenders import closing
from mixcomm.bench.contenders.base import Contender
from mixcomm.bench.contenders.runtime import Runtime
from mixcomm.bench.devices import Device, open_device
from mixcomm.bench.dtypes import DType
from mixcomm.bench.harness import Harness
from mixcomm.bench.output import check_writable, open_console, progress_bar
from mixcomm.bench.referee import ControlReferee, Referee
from mixcomm.bench.tuner.report import show_routes, show_times
from mixcomm.bench.tuner.tournament import SCREENING, Tournament
from mixcomm.communicator import Communicator
from mixcomm.errors import CommError
from mixcomm.launch.environment import Placement
from mixcomm.routing import Layout, Router, Table
from mixcomm.routing.router import describe_layout
from mixcomm.routing.table import layout_of
from mixcomm.startup import init

# MIXCOMM_TUNING may well name the table that this run is to make, or to mend.
_NO_TABLE = ""


@dataclass(frozen=True)
class Request:
    backends: Sequence[str]  # If empty, all that can run.
    device: str
    device_index: int | None
    dtype: DType
    most_bytes: int
    seconds: float
    output: Path

    def check_output(self) -> None:
        """Fail now, and not after the measuring."""
        check_writable(self.output)
        if self.output.exists() and not self.output.is_file():
            raise ValueError(f"cannot write {self.output}: it is not a regular file")
        if not os.access(folder := self.output.resolve().parent, os.W_OK):
            raise ValueError(f"cannot write {self.output}: {folder} is not a writable directory")


def run_rank(request: Request, placement: Placement) -> int:
    """Carry out `request` with the other ranks, and return the exit status."""
    device = open_device(request.device, request.device_index, placement)
    console = open_console(placement) if placement.rank == 0 else Console(quiet=True)
    with init(backend="auto", tuning=_NO_TABLE) as comm:
        referee = ControlReferee(comm, device)
        hosts = referee.share(comm.host_index)
        layout = layout_of(hosts)
        earlier = _on_rank_0(referee, lambda: _earlier_table(request, layout))
        table = Table.from_json(earlier) if earlier else Table(layout, {})
        with _candidates(request, comm, device) as (contenders, notes):
            names = ", ".join(contender.backend for contender in contenders)
            title = f"mixcomm tune: {describe_layout(layout)}, {device.name}: {names}"
            console.print(title, style="bold", highlight=False, soft_wrap=True)
            with _progress(console, request.seconds) as announce:
                tournament = Tournament(
                    Harness(contenders, SCREENING, referee=referee),
                    request.dtype,
                    hosts,
                    _favourites(table, request.device, comm.backends),
                    announce,
                )
                tournament.play(request.most_bytes, request.seconds)
        notes += tournament.notes
        if not (routes := tournament.routes()):
            raise ValueError(f"nothing could be measured: {'; '.join(notes)}")
        table = replace(
            table,
            routes={**table.routes, request.device: routes},
            meta={**table.meta, request.device: _meta(request, tournament, notes)},
        )
        show_times(console, tournament.contests(), list(tournament.candidates))
        show_routes(console, routes)
        if comm.rank == 0:
            sys.stderr.writelines(f"mixcomm tune: {note}\n" for note in notes)
        _on_rank_0(referee, lambda: table.write(request.output))
        console.out(_advice(table, request.output, tournament.elapsed), highlight=False)
        referee.share(None)  # A launcher may end rank 0 as soon as another rank exits.
    return 0


def _on_rank_0(referee: Referee, step: Callable[[], Any]) -> Any:
    """Give all ranks the result of `step`, or its error."""
    result = problem = None
    if referee.rank == 0:
        try:
            result = step()
        except ValueError as error:
            problem = str(error)
    result, problem = referee.share([result, problem])[0]
    if problem:
        raise ValueError(problem)
    return result


def _earlier_table(request: Request, layout: Layout) -> dict[str, Any] | None:
    """The table that is to be replaced, if it was made for this layout."""
    request.check_output()
    try:
        table = Table.read(str(request.output))
    except ValueError:
        return None
    return table.to_json() if table.layout == layout else None


def _favourites(
    earlier: Table, device: str, usable: Sequence[str]
) -> Callable[[str, int], list[str]]:
    """A call keeps the backend that it had, or would have untuned, until another clearly wins."""
    kept = Table(earlier.layout, {device: earlier.routes.get(device, {})})
    routers = Router(kept, earlier.layout, NAMES), Router(None, earlier.layout, usable)
    first = 0 if kept.routes[device] else 1
    return lambda op, nbytes: [router.choose(op, device, nbytes) for router in routers[first:]]


@contextmanager
def _candidates(
    request: Request, comm: Communicator, device: Device
) -> Iterator[tuple[list[Contender], list[str]]]:
    """A communicator each, and notes. Only a backend that nobody named may be left out."""
    contenders, notes = [], []
    suited = [name for name in NAMES if device.kind != "cpu" or not KINDS[name].gpu_only]
    with ExitStack() as stack:
        for name in suited:
            if name in (request.backends or comm.backends):
                try:
                    contenders.append(
                        stack.enter_context(closing(Runtime(name, device, _NO_TABLE)))
                    )
                except CommError as error:
                    if request.backends:
                        raise
                    notes.append(f"{name} is left out: {error}")
        if not contenders:
            raise ValueError(f"nothing can run: {'; '.join(notes)}")
        if not request.backends and (missing := [n for n in suited if n not in comm.backends]):
            notes.append(f"this job lacks {', '.join(missing)}: see `mixcomm info`")
        yield contenders, notes


@contextmanager
def _progress(console: Console, seconds: float) -> Iterator[Callable[[str, float], None]]:
    if console.quiet:
        yield lambda _label, _elapsed: None
        return
    with progress_bar(console) as progress:
        task = progress.add_task("", total=seconds)
        yield lambda label, elapsed: progress.update(
            task, description=label, completed=min(elapsed, seconds), refresh=True
        )


def _meta(request: Request, tournament: Tournament, notes: list[str]) -> dict[str, Any]:
    return {
        "made": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "dtype": request.dtype.name,
        "candidates": list(tournament.candidates),
        "notes": notes,
        "time_us": {
            op: {
                contest.nbytes: {name: round(us, 2) for name, us in contest.times().items()}
                for contest in contests
            }
            for op, contests in tournament.contests().items()
        },
    }


def _advice(table: Table, path: Path, seconds: float) -> str:
    lines = [f"\nWrote {path} after {seconds:.0f} s of measuring."]
    if "mpi" in table.backends():
        lines.append("It uses mpi, so it serves only jobs that MPI starts.")
    lines += ["To use it:", "", f"export MIXCOMM_TUNING={shlex.quote(str(path.absolute()))}"]
    return "\n".join(lines)
