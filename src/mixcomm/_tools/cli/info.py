"""Show what is available here, what is not, and how to get it."""

import argparse
import dataclasses
import json
import math
from importlib import metadata
from pathlib import Path
from typing import Any

from mixcomm._bootstrap.environment import Placement, detect
from mixcomm._bootstrap.mpi_checks import why_cannot_join
from mixcomm._files import check_writable, replace_file
from mixcomm._launcher import nccl_plugin
from mixcomm._launcher.local import find_mpirun
from mixcomm._tools.bench import network
from mixcomm._tools.bench.output import open_console
from mixcomm._tools.bench.sizes import describe_route
from mixcomm.settings import VARIABLES, Settings, load_settings

_PACKAGES = {
    "torch": "for torch tensors, torchrun and srun",
    "mpi4py": "for jobs that mpirun starts",
    "deepspeed": "for `mixcomm bench --dist deepspeed`",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", metavar="FILE", type=Path, help="also write the facts as JSON")
    output.add_argument(
        "--nccl-plugin",
        action="store_true",
        help="print only the path of the NCCL network plugin, for NCCL_NET_PLUGIN",
    )


def run(args: argparse.Namespace) -> int:
    if args.nccl_plugin:
        print(nccl_plugin.library_path())
        return 0
    placement = detect()
    settings = load_settings()
    links = network.probe(placement, settings)
    if placement is not None and placement.rank != 0:
        return 0  # One report a job is enough.
    from mixcomm import _core
    from mixcomm.backends import registry

    if args.json:
        check_writable(args.json)
    facts: dict[str, Any] = {
        "format": "mixcomm-info",
        "version": 1,
        "mixcomm": version(),
        "kernels": _core.kernel_level(),
        "launcher": placement and dataclasses.asdict(placement),
        "settings": _settings(settings),
        "backends": _backends(),
        "packages": [*map(_package, _PACKAGES), _mpirun()],
        "network": links,
    }
    usable = [item["name"] for item in facts["backends"] if item["available"]]
    damage = None
    try:
        if settings.backend not in (known := ("auto", *registry.BACKENDS)):
            raise ValueError(
                f"MIXCOMM_BACKEND={settings.backend!r} is not one of {', '.join(known)}"
            )
        facts["routing"] = _routing(settings, placement, links, usable)
    except ValueError as error:  # The other facts are still of use.
        facts["routing"], damage = None, error
    open_console(placement).out(_as_text(facts), highlight=False)
    if args.json:
        replace_file(args.json, json.dumps(facts, indent=2) + "\n")
    if damage:
        raise damage
    return 0


def version() -> str:
    try:
        return metadata.version("mixcomm")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _settings(settings: Settings) -> dict[str, Any]:
    names = [variable.removeprefix("MIXCOMM_").lower() for variable in VARIABLES]
    shown = {name: getattr(settings, name) for name in names}
    shown["secret"] = "(set)" if settings.secret else None
    shown["compress"] = str(settings.compress) if settings.compress else None
    if math.isinf(settings.timeout):
        shown["timeout"] = None  # JSON has no infinity.
    return shown


def _routing(
    settings: Settings, placement: Placement | None, links: dict[str, Any], usable: list[str]
) -> dict[str, Any]:
    """The routes of `auto` in this job or, outside a job, in one that the table was made for."""
    from mixcomm._runtime.routing import Router, Table
    from mixcomm._runtime.routing.router import describe_layout
    from mixcomm._runtime.routing.table import routes_to_json

    table = Table.read(settings.tuning) if settings.tuning else None
    probed = tuple(sorted((host["ranks"] for host in links["hosts"]), reverse=True))
    layout = probed or _likely_layout(placement, table.layout if table else None)
    notes = []
    if table and not placement:
        if lacking := sorted(table.backends() - set(usable)):
            notes.append(f"a job that lacks {' or '.join(lacking)} sets the table aside")
        usable = [*usable, *lacking]
    why_not_mpi = links["why_not_mpi"]
    router = Router(table, layout, usable, not why_not_mpi)
    if router.set_aside:
        notes.append(f"{settings.tuning} is not used: {router.set_aside}")
    if not table or router.set_aside:
        notes.append(
            f"auto takes native, and not mpi: {why_not_mpi}"
            if why_not_mpi
            else "auto takes mpi: every host has an active RDMA card, and MPI has started"
        )
    if settings.backend != "auto":
        notes.append(f"MIXCOMM_BACKEND gives {settings.backend} every call that names no backend")
    return {
        "table": settings.tuning if table and not router.set_aside else None,
        "layout": describe_layout(layout),
        "routes": routes_to_json(router.routes),
        "notes": notes,
    }


def _likely_layout(placement: Placement | None, tuned: tuple[int, ...] | None) -> tuple[int, ...]:
    """From the launcher's variables alone, for when the ranks have not connected."""
    if placement is None:
        return tuned or (1,)
    size, here = placement.size, placement.local_size
    if tuned and sum(tuned) == size and here in (None, *tuned):
        return tuned
    here = here or size
    return tuple(min(here, size - first) for first in range(0, size, here))


def _item(name: str, available: bool, detail: str) -> dict[str, Any]:
    return {"name": name, "available": available, "detail": detail}


def _backends() -> list[dict[str, Any]]:
    """Unlike `init`, this loads MPI to see whether it suits the launcher."""
    from mixcomm.backends import registry

    items = {b.name: _item(b.name, b.available, b.detail) for b in registry.probe()}
    if items["mpi"]["available"] and (reason := why_cannot_join()):
        items["mpi"] = _item("mpi", False, reason)
    return list(items.values())


def _package(name: str) -> dict[str, Any]:
    try:
        return _item(name, True, metadata.version(name))
    except metadata.PackageNotFoundError:
        return _item(name, False, f"{_PACKAGES[name]}: pip install {name}")


def _mpirun() -> dict[str, Any]:
    try:
        return _item("mpirun", True, find_mpirun())
    except FileNotFoundError as error:
        return _item("mpirun", False, str(error))


def _as_text(facts: dict[str, Any]) -> str:
    launcher = "none (a group of one)"
    if facts["launcher"]:
        launcher = "{launcher}, size {size}".format(**facts["launcher"])
    lines = [f"mixcomm {facts['mixcomm']}", f"kernels: {facts['kernels']}", f"launcher: {launcher}"]
    lines += ["", "settings"]
    width = max(map(len, facts["settings"])) + 2
    for name, value in facts["settings"].items():
        lines.append(f"  {name:<{width}}{'-' if value in (None, ()) else value}")
    for section in ("backends", "packages"):
        lines += ["", section]
        for item in facts[section]:
            state = "available" if item["available"] else "missing"
            lines.append(f"  {item['name']:<12}{state:<11}{item['detail']}".rstrip())
    alone = not facts["launcher"] or facts["launcher"]["size"] == 1
    lines += ["", f"network of {facts['network']['backend']}"]
    lines += [f"  {line}" for line in network.describe(facts["network"], alone=alone)]
    if facts["routing"]:
        lines += _routing_as_text(**facts["routing"])
    return "\n".join(lines)


def _routing_as_text(
    table: str | None, layout: str, routes: dict[str, dict[str, Any]], notes: list[str]
) -> list[str]:
    source = f"from {table}" if table else "untuned: see `mixcomm tune`"
    lines = ["", f"routes of auto, for {layout} ({source})"]
    for device, ops in routes.items():
        described = {
            op: describe_route((each["up_to_bytes"], each["backend"]) for each in ranges)
            for op, ranges in ops.items()
        }
        if len(set(described.values())) == 1:
            described = {"every call": described["barrier"]}
        lines += [f"  {device:<6}{op:<19}{route}" for op, route in described.items()]
    return lines + [f"  note: {note}" for note in notes]
