"""One rank's part in `mixcomm tune`. Every rank measures; rank 0 prints and writes the table."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from rich.console import Console

from mixcomm._bootstrap.environment import Placement
from mixcomm._files import check_writable
from mixcomm._runtime.routing import Layout, Router, Table
from mixcomm._runtime.routing.router import describe_layout
from mixcomm._runtime.routing.table import layout_of
from mixcomm._startup import init
from mixcomm._tools.bench.contenders import closing
from mixcomm._tools.bench.contenders.base import Contender
from mixcomm._tools.bench.contenders.runtime import Runtime
from mixcomm._tools.bench.devices import Device, open_device
from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.harness import Harness
from mixcomm._tools.bench.output import open_console, progress_bar
from mixcomm._tools.bench.referee import ControlReferee, Referee
from mixcomm._tools.bench.tuner import streams
from mixcomm._tools.bench.tuner.report import show_routes, show_stream_times, show_times
from mixcomm._tools.bench.tuner.tournament import SCREENING, Tournament
from mixcomm._tools.bench.tuner.verdicts import Contest
from mixcomm.backends.registry import BACKENDS, NAMES
from mixcomm.errors import CommError
from mixcomm.settings import load_settings

# MIXCOMM_TUNING may well name the table that this run is to make, or to mend.
_NO_TABLE = ""
_STREAMS_SHARE = 0.15  # Of the time allowed.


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
    with init(backend="tcp" if _without_shared_memory() else "auto", tuning=_NO_TABLE) as comm:
        referee = ControlReferee(comm, device)
        hosts = referee.share(comm.host_index)
        layout = layout_of(hosts)
        earlier = _on_rank_0(referee, lambda: _earlier_table(request, layout))
        table = Table.from_json(earlier) if earlier else Table(layout, {})
        backends, notes = _entrants(request, referee, comm.backends)
        title = f"mixcomm tune: {describe_layout(layout)}, {device.name}: {', '.join(backends)}"
        console.print(title, style="bold", highlight=False, soft_wrap=True)
        started = time.monotonic()
        with _progress(console, request.seconds) as announce:
            announce("TCP streams")
            table, race = _choose_streams(request, table, backends, referee, device)
            (spent,) = referee.slowest([time.monotonic() - started])
            with _started(request, backends, device, table.tcp_streams, notes) as contenders:
                tournament = Tournament(
                    Harness(contenders, SCREENING, referee=referee),
                    request.dtype,
                    hosts,
                    _favourites(table, request.device),
                    announce,
                )
                tournament.play(request.most_bytes, request.seconds, spent)
        notes += tournament.notes
        if not (routes := tournament.routes()):
            raise ValueError(f"nothing could be measured: {'; '.join(notes)}")
        table = replace(
            table,
            routes={**table.routes, request.device: routes},
            meta={**table.meta, request.device: _meta(request, tournament, race, notes)},
        )
        show_times(console, tournament.contests(), list(tournament.candidates))
        if race:
            show_stream_times(console, race)
        show_routes(console, routes, table.tcp_streams)
        if comm.rank == 0:
            sys.stderr.writelines(f"mixcomm tune: {note}\n" for note in notes)
        _on_rank_0(referee, lambda: table.write(request.output))
        console.out(_advice(table, request.output, time.monotonic() - started), highlight=False)
        referee.share(None)  # A launcher may end rank 0 as soon as another rank exits.
    return 0


def _without_shared_memory() -> bool:
    return load_settings().backend == "tcp"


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


def _favourites(earlier: Table, device: str) -> Callable[[str, int], list[str]]:
    """A call keeps the backend that it had until another clearly wins.

    Next comes `native`, which alone checks that the ranks' calls match, or a GPU's usual library.
    """
    routers = [Router(table, earlier.layout, NAMES) for table in (earlier, None)]
    kept = earlier.routes.get(device, {})

    def favourites(op: str, nbytes: int) -> list[str]:
        tuned, untuned = (router.choose(op, device, nbytes) for router in routers)
        usual = "native" if device == "cpu" else untuned
        return [tuned, usual] if op in kept else [usual]

    return favourites


def _entrants(
    request: Request, referee: Referee, usable: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The backends to measure, and notes."""
    if request.backends:
        return [name for name in NAMES if name in request.backends], []
    # Between hosts `tcp` is `native`, and within one it is slower: only noise could make it win.
    twin = "native" if any(referee.share(_without_shared_memory())) else "tcp"
    on_host = request.device == "cpu"
    suited = [name for name in NAMES if name != twin and not (on_host and BACKENDS[name].gpu_only)]
    missing = [name for name in suited if name not in usable]
    notes = [f"this job lacks {', '.join(missing)}: see `mixcomm info`"] if missing else []
    return [name for name in suited if name in usable], notes


def _choose_streams(
    request: Request, table: Table, backends: Sequence[str], referee: Referee, device: Device
) -> tuple[Table, Contest | None]:
    """`table` with the count to use, and the contest if one was held."""
    own = next((name for name in backends if BACKENDS[name].library is None), None)
    if own is None or len(table.layout) == 1:
        return table, None
    if by_the_user := next(filter(None, referee.share(load_settings().tcp_streams)), None):
        return replace(table, tcp_streams=by_the_user), None
    # The count serves all devices, and copies from a GPU would hide what it does.
    if request.device != "cpu" or request.most_bytes < streams.LEAST_BYTES:
        return table, None
    with ExitStack() as stack:
        by_count = {
            count: stack.enter_context(closing(Runtime(own, device, _NO_TABLE, tcp_streams=count)))
            for count in streams.counts_to_try(table.tcp_streams)
        }
        seconds = request.seconds * _STREAMS_SHARE
        race = streams.race_counts(by_count, referee, request.dtype, request.most_bytes, seconds)
    if not race.screening:
        return table, None
    return replace(table, tcp_streams=int(race.winner())), race


@contextmanager
def _started(
    request: Request,
    backends: Sequence[str],
    device: Device,
    tcp_streams: int | None,
    notes: list[str],
) -> Iterator[list[Contender]]:
    """A communicator each. Only a backend that nobody named may be left out, with a note."""
    contenders = []
    with ExitStack() as stack:
        for name in backends:
            try:
                runtime = Runtime(name, device, _NO_TABLE, tcp_streams=tcp_streams)
            except CommError as error:
                if request.backends:
                    raise
                notes.append(f"{name} is left out: {error}")
            else:
                contenders.append(stack.enter_context(closing(runtime)))
        if not contenders:
            raise ValueError(f"nothing can run: {'; '.join(notes)}")
        yield contenders


@contextmanager
def _progress(console: Console, seconds: float) -> Iterator[Callable[[str], None]]:
    if console.quiet:
        yield lambda _label: None
        return
    started = time.monotonic()
    with progress_bar(console) as progress:
        task = progress.add_task("", total=seconds)
        yield lambda label: progress.update(
            task,
            description=label,
            completed=min(time.monotonic() - started, seconds),
            refresh=True,
        )


def _meta(
    request: Request, tournament: Tournament, race: Contest | None, notes: list[str]
) -> dict[str, Any]:
    def rounded(contest: Contest) -> dict[str, float]:
        return {name: round(us, 2) for name, us in contest.times().items()}

    return {
        "made": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "dtype": request.dtype.name,
        "candidates": list(tournament.candidates),
        "notes": notes,
        "time_us": {
            op: {contest.nbytes: rounded(contest) for contest in contests}
            for op, contests in tournament.contests().items()
        },
        "time_us_by_tcp_streams": {race.nbytes: rounded(race)} if race else {},
    }


def _advice(table: Table, path: Path, seconds: float) -> str:
    lines = [f"\nWrote {path} after {seconds:.0f} s of measuring."]
    if "mpi" in table.backends():
        lines.append("It uses mpi, so it serves only jobs that MPI starts.")
    lines += ["To use it:", "", f"export MIXCOMM_TUNING={shlex.quote(str(path.absolute()))}"]
    return "\n".join(lines)
