"""What the tuner shows."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.text import Text

from mixcomm._runtime.routing import Range
from mixcomm._tools.bench.sizes import describe_route, format_size
from mixcomm._tools.bench.tuner.selection import TuningPoint


def show_times(
    console: Console, points: Mapping[str, Sequence[TuningPoint]], backends: Sequence[str]
) -> None:
    console.out("Microseconds a call, back to back. * marks each size's winner.", highlight=False)
    for op, rows in points.items():
        _show_heading(console, op, backends)
        for point in rows:
            _show_row(console, point, backends)


def show_stream_times(console: Console, point: TuningPoint) -> None:
    counts = sorted(point.preference, key=int)
    _show_heading(console, "TCP streams", counts)
    _show_row(console, point, counts)


def show_routes(
    console: Console, routes: Mapping[str, Sequence[Range]], tcp_streams: int | None
) -> None:
    console.out("\nRoutes", style="bold")
    for op, ranges in routes.items():
        console.out(f"  {op:<19}{describe_route(ranges)}", highlight=False)
    if tcp_streams:
        console.out(f"  {'TCP streams':<19}{tcp_streams}", highlight=False)


def _show_heading(console: Console, title: str, names: Sequence[str]) -> None:
    heading = f"\n{title:<17}" + "".join(f"{name:>12} " for name in names)
    console.out(heading.rstrip(), style="bold", highlight=False)


def _show_row(console: Console, point: TuningPoint, names: Sequence[str]) -> None:
    times, line = point.times(), Text(f"{format_size(point.nbytes):>17}")
    for name in names:
        figure = f"{times[name]:.2f}" if name in times else "-"
        is_best = name == point.best()
        line.append(f"{figure:>12}{'*' if is_best else ' '}", "green" if is_best else "")
    line.rstrip()
    console.print(line, soft_wrap=True)
