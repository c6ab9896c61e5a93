"""What the tuner shows."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.text import Text

from mixcomm._runtime.routing import Range
from mixcomm._tools.bench.sizes import describe_route, format_size
from mixcomm._tools.bench.tuner.verdicts import Contest


def show_times(
    console: Console, contests: Mapping[str, Sequence[Contest]], backends: Sequence[str]
) -> None:
    console.out("Microseconds a call, back to back. * marks each size's winner.", highlight=False)
    for op, rows in contests.items():
        _show_heading(console, op, backends)
        for contest in rows:
            _show_row(console, contest, backends)


def show_stream_times(console: Console, contest: Contest) -> None:
    counts = sorted(contest.preference, key=int)
    _show_heading(console, "TCP streams", counts)
    _show_row(console, contest, counts)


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


def _show_row(console: Console, contest: Contest, names: Sequence[str]) -> None:
    times, line = contest.times(), Text(f"{format_size(contest.nbytes):>17}")
    for name in names:
        figure = f"{times[name]:.2f}" if name in times else "-"
        won = name == contest.winner()
        line.append(f"{figure:>12}{'*' if won else ' '}", "green" if won else "")
    line.rstrip()
    console.print(line, soft_wrap=True)
