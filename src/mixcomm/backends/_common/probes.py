"""Whether this process could use each library, found out without loading any."""

import importlib.util
import os
from pathlib import Path

from mixcomm._bootstrap import mpi

# The drivers of NVIDIA, of AMD, and of Windows under WSL.
_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def why_no_mpi() -> str | None:
    if not importlib.util.find_spec("mpi4py"):
        return "install mpi4py (pip install mpi4py), and Open MPI if the site has no MPI"
    if mpi.placement() is None:
        return "MPI did not start this job: start it with mpirun, or srun --mpi=pmix"
    return None


def why_no_torch() -> str | None:
    return None if importlib.util.find_spec("torch") else "install torch (pip install torch)"


def why_no_torch_nccl() -> str | None:
    if not _torch_has("libtorch_cuda.so") and not _torch_has("libtorch_hip.so"):
        reason: str | None = "install a CUDA or ROCm build of torch"
    else:
        reason = _why_no_gpu()
    # Where `auto` sends GPU tensors, so the reader may not have asked for it.
    return reason and f'{reason}; backend="native", "mpi" or "gloo" also takes GPU tensors'


def why_no_nccl() -> str | None:
    if not _has_file("nccl", "bindings"):
        return "install NVIDIA's nccl4py (pip install 'mixcomm[nccl]')"
    if not _torch_has("libtorch_cuda.so"):
        return 'install a CUDA build of torch; on ROCm use backend="torch-nccl"'
    return _why_no_gpu()


def _why_no_gpu() -> str | None:
    if any(map(os.path.exists, _DRIVERS)):
        return None
    return "no GPU driver is in sight: install one, or give the container its GPUs"


def _torch_has(library: str) -> bool:
    return _has_file("torch", f"lib/{library}")


def _has_file(package: str, path: str) -> bool:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    return any(Path(folder, path).exists() for folder in folders)
