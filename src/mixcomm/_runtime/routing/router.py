"""Chooses from what is equal on all ranks: op, device type, total size and rank 0's table."""

from collections.abc import Collection, Sequence

from mixcomm._runtime.routing.table import DEVICES, SIZED_OPS, UNSIZED_OPS, Layout, Range, Table


class Router:
    def __init__(
        self,
        table: Table | None,
        layout: Layout,
        usable: Collection[str],
        prefers_mpi: bool = False,
    ) -> None:
        self.set_aside = table and _objection(table, layout, usable)
        """Why the table is not used, if it is not."""
        tuned = table.routes if table and not self.set_aside else {}
        self.routes: dict[str, dict[str, Sequence[Range]]] = {}
        for device in DEVICES:
            untuned = [Range(None, _untuned(device, layout, prefers_mpi and "mpi" in usable))]
            ops = tuned.get(device, {})
            self.routes[device] = {op: ops.get(op, untuned) for op in SIZED_OPS + UNSIZED_OPS}

    def ranges(self, op: str, device: str, nbytes: int | None) -> Sequence[Range]:
        """`nbytes` is the size of the whole tensor, or None if the ranks do not all know it."""
        is_uneven = nbytes is None and op == "all_to_all"
        return self.routes[device]["uneven_all_to_all" if is_uneven else op]

    def choose(self, op: str, device: str, nbytes: int | None) -> str:
        for up_to_bytes, backend in self.ranges(op, device, nbytes):
            if up_to_bytes is None or (nbytes or 0) <= up_to_bytes:
                return backend
        raise AssertionError("a route's last range has no end")

    def backends(self, device: str) -> set[str]:
        return {entry.backend for ranges in self.routes[device].values() for entry in ranges}


def describe_layout(layout: Layout) -> str:
    if len(layout) == 1:
        return f"{layout[0]} rank{'s' * (layout[0] != 1)} on one host"
    each = layout[:1] if len(set(layout)) == 1 else layout
    return f"{sum(layout)} ranks on {len(layout)} hosts ({', '.join(map(str, each))} on each)"


def _untuned(device: str, layout: Layout, prefers_mpi: bool) -> str:
    if device == "cuda":
        return "torch-nccl"
    return "mpi" if len(layout) > 1 and prefers_mpi else "native"


def _objection(table: Table, layout: Layout, usable: Collection[str]) -> str | None:
    if table.layout != layout:
        made_for, actual = describe_layout(table.layout), describe_layout(layout)
        return f"it was made for {made_for}, and this job has {actual}"
    if missing := table.backends() - set(usable):
        return f"it uses {', '.join(sorted(missing))}, which this job lacks (see `mixcomm info`)"
    return None
