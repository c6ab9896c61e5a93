"""The constants that scripts written for MCR-DL import."""

from torch.distributed import default_pg_timeout

GLOO_BACKEND = "gloo"
MPI_BACKEND = "mpi"
NCCL_BACKEND = "nccl"
TORCH_DISTRIBUTED_DEFAULT_PORT = 29500
"""For a script to pass on. Left to itself, mixcomm takes a free port."""

__all__ = [
    "GLOO_BACKEND",
    "MPI_BACKEND",
    "NCCL_BACKEND",
    "TORCH_DISTRIBUTED_DEFAULT_PORT",
    "default_pg_timeout",
]
