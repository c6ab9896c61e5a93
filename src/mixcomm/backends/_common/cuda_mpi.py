"""Finds out whether the site's MPI takes pointers into GPU memory."""

import ctypes
import importlib

from mixcomm._control import ControlPlane

# Open MPI has the first two and MPICH, with the MPIs built on it, the first and last.
_QUERIES = {
    "MPIX_Query_cuda_support": "cuda",
    "MPIX_Query_rocm_support": "rocm",
    "MPIX_Query_hip_support": "rocm",
}


def agree_on_platforms(control: ControlPlane) -> frozenset[str]:
    """Which of "cuda" and "rocm" MPI is aware of on every rank. It has been initialised."""
    first, *others = control.all_gather(platforms())
    return frozenset(first).intersection(*others)


def platforms() -> list[str]:
    # A look-up in mpi4py's extension also searches the MPI that it is linked with.
    mpi = ctypes.CDLL(importlib.import_module("mpi4py.MPI").__file__)
    return [name for query, name in _QUERIES.items() if hasattr(mpi, query) and mpi[query]()]
