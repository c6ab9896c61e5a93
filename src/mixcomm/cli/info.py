"""Show what is available here, what is not, and how to get it."""

import argparse
import dataclasses
import json
import math
from importlib import metadata
from pathlib import Path
from typing import Any

from mixcomm.launch.environment import detect
from mixcomm.launch.local import find_mpirun
from mixcomm.settings import VARIABLES, load_settings

_PACKAGES = {
    "torch": "for torch tensors, torchrun and srun",
    "mpi4py": "for jobs that mpirun starts",
    "deepspeed": "for `mixcomm bench --dist deepspeed`",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the facts as JSON")


def run(args: argparse.Namespace) -> int:
    placement = detect()
    if placement is not None and placement.rank != 0:
        return 0  # One report a job is enough.
    from mixcomm import _core, backends

    facts = {
        "format": "mixcomm-info",
        "version": 1,
        "mixcomm": version(),
        "kernels": _core.kernel_level(),
        "launcher": placement and dataclasses.asdict(placement),
        "settings": _settings(),
        "backends": [_item(b.name, b.available, b.detail) for b in backends.survey()],
        "packages": [*map(_package, _PACKAGES), _mpirun()],
    }
    print(_as_text(facts))
    if args.json:
        args.json.write_text(json.dumps(facts, indent=2) + "\n")
    return 0


def version() -> str:
    try:
        return metadata.version("mixcomm")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _settings() -> dict[str, Any]:
    settings = load_settings()
    names = [variable.removeprefix("MIXCOMM_").lower() for variable in VARIABLES]
    shown = {name: getattr(settings, name) for name in names}
    shown["secret"] = "(set)" if settings.secret else None
    if math.isinf(settings.timeout):
        shown["timeout"] = None  # JSON has no infinity.
    return shown


def _item(name: str, available: bool, detail: str) -> dict[str, Any]:
    return {"name": name, "available": available, "detail": detail}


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
    for name, value in facts["settings"].items():
        lines.append(f"  {name:<12}{'-' if value is None else value}")
    for section in ("backends", "packages"):
        lines += ["", section]
        for item in facts[section]:
            state = "available" if item["available"] else "missing"
            lines.append(f"  {item['name']:<12}{state:<11}{item['detail']}".rstrip())
    return "\n".join(lines)
