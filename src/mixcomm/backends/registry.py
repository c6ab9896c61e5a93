"""The libraries that move data, and whether this process has them.

Asking imports none of them: a library is loaded only by a job that uses it.
"""

import errno
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mixcomm import _core
from mixcomm.backends import mpi
from mixcomm.backends._common import probes


@dataclass(frozen=True)
class BackendSpec:
    summary: str
    why_missing: Callable[[], str | None]
    """How to get it, if this process cannot use it."""
    library: str | None = None
    """Where its `Library` is, as "module.Class". Our own backends have none."""
    gpu_only: bool = False
    """Whether it is a `GpuLibrary`, which takes no host tensors."""

    def library_class(self) -> Any:
        module, _, name = str(self.library).partition(".")
        return getattr(importlib.import_module(f"mixcomm.backends.{module}"), name)


def _without_torch() -> str | None:
    return None if importlib.util.find_spec("torch") else "install torch (pip install torch)"


BACKENDS = {
    "native": BackendSpec(f"shared memory and TCP, {_core.kernel_level()} kernels", lambda: None),
    "tcp": BackendSpec("native, with shared memory off", lambda: None),
    "mpi": BackendSpec("the site's MPI, through mpi4py", mpi.why_missing, "mpi.Mpi"),
    "gloo": BackendSpec("torch's Gloo", _without_torch, "gloo.Gloo"),
    "nccl": BackendSpec("NCCL, through nccl4py", probes.why_no_nccl, "nccl.Nccl", gpu_only=True),
    "torch-nccl": BackendSpec(
        "torch's NCCL or RCCL", probes.why_no_torch_nccl, "torch_nccl.TorchNccl", gpu_only=True
    ),
}
NAMES = tuple(BACKENDS)


@dataclass(frozen=True)
class Availability:
    name: str
    available: bool
    detail: str
    """What it is where it is available, and else how to get it."""


def probe() -> list[Availability]:
    try:
        reasons = {name: kind.why_missing() for name, kind in BACKENDS.items()}
    except OSError as error:  # Python lists a directory on its path anew when that has changed.
        if error.errno != errno.EMFILE:
            raise
        raise OSError(error.errno, "Too many open files: raise the limit (ulimit -n)") from None
    return [
        Availability(name, reason is None, reason or BACKENDS[name].summary)
        for name, reason in reasons.items()
    ]


def check_name(name: object) -> None:
    if name != "auto" and name not in NAMES:
        raise ValueError(f"backend={name!r} is not one of auto, {', '.join(NAMES)}")
