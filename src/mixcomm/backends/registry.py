"""The backends that mixcomm knows, and whether this process has them.

Asking imports no library: one is loaded only by a job that uses it.
"""

import errno
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mixcomm import _core
from mixcomm.backends._common import probes
from mixcomm.backends.base import Backend


@dataclass(frozen=True)
class BackendSpec:
    number: int
    """It stands for the name in signatures and trace records."""
    summary: str
    library: str | None
    """Where its `Backend` is, as "module:Class". Our own backends are in C++, and have none."""
    why_missing: Callable[[], str | None]
    """How to get it, if this process cannot use it."""
    stream_ordered: bool
    """Whether a call only puts work on the current GPU stream. It then takes no host tensors."""

    def load(self) -> type[Backend[Any]]:
        module, _, name = str(self.library).partition(":")
        found: type[Backend[Any]] = getattr(importlib.import_module(module, __package__), name)
        return found


BACKENDS: dict[str, BackendSpec] = {}


def register(
    name: str,
    summary: str,
    library: str | None,
    why_missing: Callable[[], str | None] = lambda: None,
    *,
    stream_ordered: bool = False,
) -> None:
    """Make a backend known to the communicators that are made from now on."""
    if name in BACKENDS or name in ("auto", "none", "routes"):
        raise ValueError(f"the name {name!r} is taken")
    number = _core.register_backend(name, library is not None, stream_ordered)
    BACKENDS[name] = BackendSpec(number, summary, library, why_missing, stream_ordered)


# New lines go at the end, so that the others keep their numbers.
register("native", f"shared memory and TCP, {_core.kernel_level()} kernels", None)
register("tcp", "native, with shared memory off", None)
register("mpi", "the site's MPI, through mpi4py", ".mpi:Mpi", probes.why_no_mpi)
register("gloo", "torch's Gloo", ".gloo:Gloo", probes.why_no_torch)
register("nccl", "NCCL, through nccl4py", ".nccl:Nccl", probes.why_no_nccl, stream_ordered=True)
register(
    "torch-nccl",
    "torch's NCCL or RCCL",
    ".torch_nccl:TorchNccl",
    probes.why_no_torch_nccl,
    stream_ordered=True,
)


@dataclass(frozen=True)
class Availability:
    name: str
    available: bool
    detail: str
    """What it is where it is available, and else how to get it."""


def probe() -> list[Availability]:
    try:
        reasons = {name: spec.why_missing() for name, spec in BACKENDS.items()}
    except OSError as error:  # Python lists a directory on its path anew when that has changed.
        if error.errno != errno.EMFILE:
            raise
        raise OSError(error.errno, "Too many open files: raise the limit (ulimit -n)") from None
    return [
        Availability(name, reason is None, reason or BACKENDS[name].summary)
        for name, reason in reasons.items()
    ]


def is_registered(name: object) -> bool:
    return isinstance(name, str) and name in BACKENDS


def check_name(name: object) -> None:
    if name != "auto" and not is_registered(name):
        raise ValueError(f"backend={name!r} is not one of auto, {', '.join(BACKENDS)}")
