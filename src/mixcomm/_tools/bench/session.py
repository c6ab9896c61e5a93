"""One rank's part in `mixcomm bench`. Every rank measures; rank 0 prints and writes the files."""

import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timezone
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from mixcomm._bootstrap.environment import Placement
from mixcomm._files import check_writable, is_replaceable
from mixcomm._tools.bench.adapters import AdapterSpec, started
from mixcomm._tools.bench.adapters.base import LibraryAdapter
from mixcomm._tools.bench.buffer_pool import BufferSlot
from mixcomm._tools.bench.compression import CompressionHarness
from mixcomm._tools.bench.devices import open_device
from mixcomm._tools.bench.formats.base import Printer, Style, describe
from mixcomm._tools.bench.formats.compression import CompressionPrinter
from mixcomm._tools.bench.formats.ds_bench import DsBenchPrinter
from mixcomm._tools.bench.formats.nccl_tests import NcclTestsPrinter
from mixcomm._tools.bench.formats.table import TablePrinter
from mixcomm._tools.bench.harness import Harness, Method
from mixcomm._tools.bench.load import describe_waiting
from mixcomm._tools.bench.operations import Case
from mixcomm._tools.bench.output import open_console, progress_bar
from mixcomm._tools.bench.results import Outcome, Result, Skipped, write_csv, write_json
from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.bench.sweep import Sweep
from mixcomm._tools.bench.transports import NO_NETWORK

_PRINTERS: dict[str, type[Printer]] = {
    "table": TablePrinter,
    "ds_bench": DsBenchPrinter,
    "nccl-tests": NcclTestsPrinter,
}
_DEBUG_ELEMENTS = 16
# Once saving takes this long, as in a sweep of hundreds of sizes, it gets a tenth of the time.
_SLOW_SAVE_SECONDS = 0.02


@dataclass(frozen=True)
class BenchConfig:
    choices: Sequence[AdapterSpec]
    sweep: Sweep
    method: Method
    style: Style
    device: str
    device_index: int | None  # None takes the local rank.
    json: Path | None
    csv: Path | None
    debug: bool
    argv: Sequence[str]

    def check_files(self) -> None:
        """Fail now, and not after the measuring."""
        for path in filter(None, (self.json, self.csv)):
            check_writable(path)
        if self.json and self.csv and self.json.resolve() == self.csv.resolve():
            raise ValueError(f"--json and --csv both name {self.json}")


def run_rank(config: BenchConfig, placement: Placement) -> int:
    """Carry out `config` with the other ranks, and return the exit status."""
    is_rank_0 = placement.rank == 0
    device = open_device(config.device, config.device_index, placement)
    with started(config.choices, device, placement) as (adapters, notes):
        if (
            is_rank_0
        ):  # Only now, so that the others hear of a failure and do not wait for this rank.
            config.check_files()
        kind = CompressionHarness if any(each.codec for each in adapters) else Harness
        harness = kind(
            adapters, replace(config.method, reference=True), _dump if config.debug else None
        )
        cases = list(config.sweep.cases(placement.size, harness.memory_limit))
        if is_rank_0:
            outcomes = _run_rank_0(config, harness, cases, notes, open_console(placement))
        else:
            start = harness.coordinator.load.read()
            wanted = takewhile(lambda _: harness.coordinator.all_gather_object(None)[0], cases)
            outcomes = [outcome for case in wanted for outcome in harness.measure(case)]
            harness.coordinator.load.starved_since(start)
        failures = list(_failures(outcomes))
        if is_rank_0 and failures:
            print("\n".join(f"mixcomm bench: {line}" for line in failures), file=sys.stderr)
        harness.coordinator.barrier()  # A launcher may end rank 0 as soon as another rank exits.
    return 1 if failures else 0


def _run_rank_0(
    config: BenchConfig, harness: Harness, cases: list[Case], notes: list[str], console: Console
) -> list[Outcome]:
    meta = _meta(config, harness, notes)
    outcomes: list[Outcome] = []
    printer_class = _PRINTERS[config.style.format]
    if printer_class is TablePrinter and isinstance(harness, CompressionHarness):
        printer_class = CompressionPrinter
    printer = printer_class(console, config.style, meta)
    files = _Files(config, meta, outcomes)
    printer.start()
    start = harness.coordinator.load.read()
    try:
        with progress_bar(console) as bar:
            task = bar.add_task("", total=len(cases))
            for done, case in enumerate(cases):
                # With no reader and no file, nobody would see the rest.
                wanted = done == 0 or not console.quiet or bool(config.json or config.csv)
                if not harness.coordinator.all_gather_object(wanted)[0]:
                    break
                label = f"{case.operation.name} {format_size(case.message_bytes)}"
                bar.update(task, description=label, completed=done, refresh=True)
                measured = harness.measure(case)
                outcomes += measured
                meta["contenders"] = list(map(_facts, harness.adapters))
                files.save_partial()
                printer.show(measured)
            else:
                meta["complete"] = True
        if starved := harness.coordinator.load.starved_since(start):
            meta["busy_machine"] = True
            printer.note(
                f"busy machine: other work disturbed these figures; {describe_waiting(starved)}"
            )
    finally:  # A run that breaks off keeps what it has measured.
        files.save()
        printer.finish()
    return outcomes


class _Files:
    """Keeps --json and --csv up to date: a launcher may kill a rank without notice."""

    def __init__(self, config: BenchConfig, meta: dict[str, Any], outcomes: list[Outcome]) -> None:
        self._request, self._meta, self._outcomes = config, meta, outcomes
        self._not_before = 0.0

    def save_partial(self) -> None:
        if (start := time.monotonic()) >= self._not_before:
            self.save(is_replaceable)
            if (spent := time.monotonic() - start) > _SLOW_SAVE_SECONDS:
                self._not_before = start + 10 * spent

    def save(self, allowed: Callable[[Path], bool] = bool) -> None:
        if any(isinstance(outcome, Result) for outcome in self._outcomes):
            if (path := self._request.json) and allowed(path):
                write_json(path, self._meta, self._outcomes)
            if (path := self._request.csv) and allowed(path):
                write_csv(path, self._outcomes)


def _meta(config: BenchConfig, harness: Harness, notes: list[str]) -> dict[str, Any]:
    return {
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "complete": False,
        "busy_machine": False,
        "argv": list(config.argv),
        "ranks": harness.coordinator.size,
        "places": harness.coordinator.rank_info,
        "platform": platform.platform(),
        "python": platform.python_version(),
        "contenders": list(map(_facts, harness.adapters)),
        "method": asdict(harness.method),
        "sizes": asdict(config.sweep.sizes),
        "memory_limit": harness.memory_limit,
        "notes": [*notes, *dict.fromkeys(_caveats(config, harness))],
    }


def _facts(adapter: LibraryAdapter) -> dict[str, Any]:
    keys = (
        "dist",
        "backend",
        "tcp_streams",
        "codec",
        "shared_tensors",
        "version",
        "arrays",
        "remark",
    )
    return {key: getattr(adapter, key) for key in keys} | {"transports": adapter.transports()}


def _caveats(config: BenchConfig, harness: Harness) -> Iterator[str]:
    """Flags that do less than was asked."""
    asked = config.method.memory_fraction
    if asked is not None and harness.memory_fraction < asked:
        yield f"--mem-factor is lowered to {harness.memory_fraction:.2g}, to stay in memory"
    if config.device_index is not None and config.device == "cpu":
        # No error, since some launchers add the flag by themselves.
        yield "--local_rank picks an accelerator, so it has no effect with --device cpu"
    for adapter in harness.adapters:
        for backend, transport in adapter.transports().items():
            if adapter.tcp_streams and transport["streams"] == []:
                yield f"--tcp-streams has no effect on {backend}: {NO_NETWORK}"
            elif adapter.tcp_streams and backend in ("mpi", "gloo"):
                yield f"--tcp-streams has no effect on the calls that auto gives to {backend}"


def _failures(outcomes: list[Outcome]) -> Iterator[str]:
    results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
    if not results:
        reasons = dict.fromkeys(each.reason for each in outcomes if isinstance(each, Skipped))
        yield f"nothing could be measured: {'; '.join(reasons)}"
    sizes: dict[str, list[str]] = {}
    for result in results:
        if result.wrong:
            call = f"{result.label}, {describe(result)}"
            sizes.setdefault(call, []).append(format_size(result.bytes))
    for call, wrong in sizes.items():
        yield f"WRONG results from {call}, at {', '.join(dict.fromkeys(wrong))}"


def _dump(moment: str, adapter: LibraryAdapter, case: Case, slot: BufferSlot) -> None:
    """Print the start of this rank's input before a checked call, and of its output after."""
    buffer = slot.input if moment == "before" else slot.output
    if buffer is not None:
        dtype = case.dtype
        start = adapter.device.read(buffer[: _DEBUG_ELEMENTS * dtype.itemsize])
        values = np.array2string(dtype.decode(start.view(dtype.storage)), max_line_width=10_000)
        more = " ..." * (len(start) < len(buffer))
        call = f"{adapter.label} {case.operation.name} {format_size(case.message_bytes)}"
        sys.stderr.write(f"rank {adapter.rank} {moment} {call}: {values}{more}\n")
        sys.stderr.flush()
