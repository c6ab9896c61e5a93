"""The libraries that move data, and whether this process has them.

Asking imports none of them: a library is loaded only by a job that uses it.
"""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

from mixcomm import _core
from mixcomm.backends import mpi
from mixcomm.backends.library import Library


@dataclass(frozen=True)
class Kind:
    summary: str
    why_missing: Callable[[], str | None]
    """How to get it, if this process cannot use it."""
    library: str | None = None
    """Where its `Library` is, as "module.Class". Our own backends have none."""

    def library_class(self) -> type[Library]:
        module, _, name = str(self.library).partition(".")
        kind: type[Library] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return kind


def _without_torch() -> str | None:
    return None if importlib.util.find_spec("torch") else "install torch (pip install torch)"


KINDS = {
    "native": Kind(f"shared memory, {_core.kernel_level()} kernels", lambda: None),
    "mpi": Kind("the site's MPI, through mpi4py", mpi.why_missing, "mpi.Mpi"),
    "gloo": Kind("torch's Gloo", _without_torch, "gloo.Gloo"),
}
NAMES = tuple(KINDS)


@dataclass(frozen=True)
class Availability:
    name: str
    available: bool
    detail: str
    """What it is where it is available, and else how to get it."""


def survey() -> list[Availability]:
    reasons = {name: kind.why_missing() for name, kind in KINDS.items()}
    return [
        Availability(name, reason is None, reason or KINDS[name].summary)
        for name, reason in reasons.items()
    ]


def check_name(name: object) -> None:
    if name != "auto" and name not in NAMES:
        raise ValueError(f"backend={name!r} is not one of auto, {', '.join(NAMES)}")
