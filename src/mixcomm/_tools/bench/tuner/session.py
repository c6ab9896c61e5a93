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
from mixcomm._tools.bench.adapters import closing
from mixcomm._tools.bench.adapters.base import AgreedError, LibraryAdapter
from mixcomm._tools.bench.adapters.runtime import MixcommAdapter
from mixcomm._tools.bench.coordinator import ControlCoordinator, Coordinator
from mixcomm._tools.bench.devices import Device, open_device
from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.harness import Harness
from mixcomm._tools.bench.output import open_console, progress_bar
from mixcomm._tools.bench.tuner import streams
from mixcomm._tools.bench.tuner.budget import Budget, OutOfTimeError
from mixcomm._tools.bench.tuner.report import show_routes, show_stream_times, show_times
from mixcomm._tools.bench.tuner.search import SCREENING, BackendSearch
from mixcomm._tools.bench.tuner.selection import TuningPoint
from mixcomm.backends.registry import BACKENDS
from mixcomm.errors import CommError
from mixcomm.settings import load_settings

# MIXCOMM_TUNING may well name the table that this run is to make, or to repair.
_NO_TABLE = ""


@dataclass(frozen=True)
class TuneConfig:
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


def run_rank(config: TuneConfig, placement: Placement) -> int:
    """Carry out `config` with the other ranks, and return the exit status."""
    device = open_device(config.device, config.device_index, placement)
    console = open_console(placement) if placement.rank == 0 else Console(quiet=True)
    backend = "tcp" if _without_shared_memory() else "auto"
    with init(backend=backend, tuning=_NO_TABLE, log=False) as comm:
        coordinator, status = ControlCoordinator(comm, device), 0
        try:
            _tune(config, coordinator, comm.backends, device, console)
        except AgreedError as error:
            status = 1
            if comm.rank == 0:
                print(f"mixcomm tune: {error}", file=sys.stderr)
        # A launcher may end rank 0 as soon as another rank exits.
        coordinator.all_gather_object(None)
    return status


def _tune(
    config: TuneConfig,
    coordinator: Coordinator,
    usable: Sequence[str],
    device: Device,
    console: Console,
) -> None:
    budget, layout = Budget(coordinator, config.seconds), layout_of(coordinator.hosts)
    earlier = _on_rank_0(coordinator, lambda: _earlier_table(config, layout))
    table = Table.from_json(earlier) if earlier else Table(layout, {})
    backends, notes = _candidates(config, coordinator, usable)
    title = f"mixcomm tune: {describe_layout(layout)}, {device.name}: {', '.join(backends)}"
    console.print(title, style="bold", highlight=False, soft_wrap=True)
    with _status_bar(console, config.seconds) as announce:
        announce("waiting for free cores")
        budget.wait_for_cores()
        announce("TCP streams")
        stream_point = None
        try:
            table, stream_point = _choose_streams(
                config, table, backends, coordinator, device, budget
            )
        except OutOfTimeError:
            notes.append("there was no time to compare counts of TCP streams: see --seconds")
        with _started(config, backends, device, table.tcp_streams, notes) as adapters:
            harness = Harness(adapters, SCREENING, None, coordinator, budget.check)
            preferred = _preferred(table, config.device)
            search = BackendSearch(harness, budget, config.dtype, preferred, announce)
            search.run(config.most_bytes)
    notes += search.notes
    if not (routes := search.routes()):
        raise ValueError(f"nothing could be measured: {'; '.join(notes)}")
    table = replace(
        table,
        routes={**table.routes, config.device: routes},
        meta={**table.meta, config.device: _meta(config, search, stream_point, notes)},
    )
    show_times(console, search.points(), list(search.candidates))
    if stream_point:
        show_stream_times(console, stream_point)
    show_routes(console, routes, table.tcp_streams)
    if coordinator.rank == 0:
        sys.stderr.writelines(f"mixcomm tune: {note}\n" for note in notes)
    _on_rank_0(coordinator, lambda: table.write(config.output))
    console.out(_advice(table, config.output, budget.elapsed()), highlight=False)


def _without_shared_memory() -> bool:
    return load_settings().backend == "tcp"


def _on_rank_0(coordinator: Coordinator, step: Callable[[], Any]) -> Any:
    """Give all ranks the result of `step`, or its error."""
    result = problem = None
    if coordinator.rank == 0:
        try:
            result = step()
        except ValueError as error:
            problem = str(error)
    result, problem = coordinator.all_gather_object([result, problem])[0]
    if problem:
        raise ValueError(problem)
    return result


def _earlier_table(config: TuneConfig, layout: Layout) -> dict[str, Any] | None:
    """The table that is to be replaced, if it was made for this layout."""
    config.check_output()
    try:
        table = Table.read(str(config.output))
    except ValueError:
        return None
    return table.to_json() if table.layout == layout else None


def _preferred(earlier: Table, device: str) -> Callable[[str, int], list[str]]:
    """A call keeps the backend that it had until another clearly wins.

    Next comes `native`, which alone checks that the ranks' calls match, or a GPU's usual library.
    """
    routers = [Router(table, earlier.layout, BACKENDS) for table in (earlier, None)]
    kept = earlier.routes.get(device, {})

    def preferred(op: str, nbytes: int) -> list[str]:
        tuned, untuned = (router.choose(op, device, nbytes) for router in routers)
        usual = "native" if device == "cpu" else untuned
        return [tuned, usual] if op in kept else [usual]

    return preferred


def _candidates(
    config: TuneConfig, coordinator: Coordinator, usable: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The backends to measure, and notes."""
    if config.backends:
        return [name for name in BACKENDS if name in config.backends], []
    # Between hosts `tcp` is `native`, and within one it is slower: only noise could make it win.
    redundant = "native" if any(coordinator.all_gather_object(_without_shared_memory())) else "tcp"
    on_host = config.device == "cpu"
    suited = [
        name
        for name in BACKENDS
        if name != redundant and not (on_host and BACKENDS[name].stream_ordered)
    ]
    missing = [name for name in suited if name not in usable]
    notes = [f"this job lacks {', '.join(missing)}: see `mixcomm info`"] if missing else []
    return [name for name in suited if name in usable], notes


def _choose_streams(
    config: TuneConfig,
    table: Table,
    backends: Sequence[str],
    coordinator: Coordinator,
    device: Device,
    budget: Budget,
) -> tuple[Table, TuningPoint | None]:
    """`table` with the count to use, and the times, if counts were measured."""
    own = next((name for name in backends if BACKENDS[name].library is None), None)
    if own is None or len(table.layout) == 1:
        return table, None
    if by_the_user := next(
        filter(None, coordinator.all_gather_object(load_settings().tcp_streams)), None
    ):
        return replace(table, tcp_streams=by_the_user), None
    # The count serves all devices, and copies from a GPU would hide what it does.
    if config.device != "cpu" or config.most_bytes < streams.LEAST_BYTES:
        return table, None
    with ExitStack() as stack:
        by_count = {
            count: stack.enter_context(
                closing(MixcommAdapter(own, device, _NO_TABLE, tcp_streams=count))
            )
            for count in streams.counts_to_try(table.tcp_streams)
        }
        stream_point = streams.compare_counts(
            by_count, coordinator, config.dtype, config.most_bytes, budget
        )
    if not stream_point.screening:
        return table, None
    return replace(table, tcp_streams=int(stream_point.best())), stream_point


@contextmanager
def _started(
    config: TuneConfig,
    backends: Sequence[str],
    device: Device,
    tcp_streams: int | None,
    notes: list[str],
) -> Iterator[list[LibraryAdapter]]:
    """A communicator each. Only a backend that nobody named may be left out, with a note."""
    adapters = []
    with ExitStack() as stack:
        for name in backends:
            try:
                runtime = MixcommAdapter(name, device, _NO_TABLE, tcp_streams=tcp_streams)
            except CommError as error:
                if config.backends:
                    raise
                notes.append(f"{name} is left out: {error}")
            else:
                adapters.append(stack.enter_context(closing(runtime)))
        if not adapters:
            raise ValueError(f"nothing can run: {'; '.join(notes)}")
        yield adapters


@contextmanager
def _status_bar(console: Console, seconds: float) -> Iterator[Callable[[str], None]]:
    if console.quiet:
        yield lambda _label: None
        return
    started = time.monotonic()
    with progress_bar(console) as bar:
        task = bar.add_task("", total=seconds)
        yield lambda label: bar.update(
            task,
            description=label,
            completed=min(time.monotonic() - started, seconds),
            refresh=True,
        )


def _meta(
    config: TuneConfig, search: BackendSearch, stream_point: TuningPoint | None, notes: list[str]
) -> dict[str, Any]:
    def rounded(point: TuningPoint) -> dict[str, float]:
        return {name: round(us, 2) for name, us in point.times().items()}

    return {
        "made": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "dtype": config.dtype.name,
        "candidates": list(search.candidates),
        "notes": notes,
        "time_us": {
            op: {point.nbytes: rounded(point) for point in points}
            for op, points in search.points().items()
        },
        "time_us_by_tcp_streams": {stream_point.nbytes: rounded(stream_point)}
        if stream_point
        else {},
    }


def _advice(table: Table, path: Path, seconds: float) -> str:
    lines = [f"\nWrote {path} after {seconds:.0f} s of measuring."]
    if "mpi" in table.backends():
        lines.append("It uses mpi, so it serves only jobs that MPI starts.")
    lines += ["To use it:", "", f"export MIXCOMM_TUNING={shlex.quote(str(path.absolute()))}"]
    return "\n".join(lines)
