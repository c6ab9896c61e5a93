"""Reads the JSON that nccl-tests writes with -J. Its copy of the environment is never touched."""

from dataclasses import replace

from mixcomm._tools.report.model import BenchmarkRun, Row
from mixcomm._tools.report.readers import nccl_rows
from mixcomm._tools.report.readers.fields import Fields, known_times
from mixcomm._tools.report.readers.nccl_rows import LoggedDevice

_NEWEST_VERSION = 3
_LEAST_ALGBW = 1e-4  # It has six decimals.


def read(document: Fields) -> BenchmarkRun:
    run = BenchmarkRun("nccl-tests", complete="out_of_bounds" in document)
    if (version := document.integer("version") or 1) > _NEWEST_VERSION:
        run.notes.append(f"This JSON is of version {version}, and was read as {_NEWEST_VERSION}.")
    for result in document.children("results"):
        if (size := result.integer("size")) is None:
            raise result.refuse("size", "a number")
        call = nccl_rows.call(
            size, result.text("type"), result.text("redop"), result.integer("root", least=-1)
        )
        run.rows += [
            _placement(run, call, result, key)
            for key in ("out_of_place", "in_place")
            if key in result
        ]
    if not run.rows:
        raise ValueError('no results; expected sizes and times under "results", from nccl-tests -J')
    config = document.child("config")
    devices = [
        LoggedDevice(
            device.integer("rank") or 0,
            device.integer("group") or 0,
            device.integer("pid"),
            device.text("hostname"),
            device.text("device_info"),
        )
        for device in config.children("devices")
    ]
    nccl_rows.complete(
        run,
        next((path.rpartition("/")[2][:80] for path in document.texts("args", 4096)), None),
        devices,
        (config.integer("nthreads") or 1) * (config.integer("ngpus") or 1),
        blocking=config.values.get("blocking_collectives") not in (None, "false", False),
    )
    run.failed_checks = document.child("out_of_bounds").integer("count")
    run.notes += [f"NCCL reported: {error}" for error in document.texts("errors")[:3] if error]
    return run


def _placement(run: BenchmarkRun, call: Row, result: Fields, key: str) -> Row:
    measured, singly = result.child(key), result.child(f"{key}_per_iter")
    spread = {name: singly.number(f"{name}_us") for name in ("min", "p50", "p99", "max")}
    iterations = result.integer("actual_iterations")
    skipped = singly.integer("skipped_iterations") or 0
    row = replace(
        call,
        in_place=key == "in_place",
        time_us=known_times(mean=measured.number("time"), **spread),
        algbw_GBps=measured.number("alg_bw"),
        busbw_GBps=measured.number("bus_bw"),
        wrong=measured.integer("nwrong"),
        samples=max(iterations - skipped, 1) if iterations and singly.values else None,
        back_to_back_calls=iterations,
    )
    if "cpu_time" in measured:
        nccl_rows.time_from_algbw(run, row, measured.number("cpu_time"), _LEAST_ALGBW)
    return row
