"""What the launcher says of this process, under MCR-DL's names. None of it needs a group."""

import os

from mixcomm._bootstrap.environment import detect
from mixcomm.dist._starting import discover

__all__ = [
    "get_local_rank_from_launcher",
    "get_world_rank_from_launcher",
    "get_world_size_from_launcher",
    "set_mpi_dist_environemnt",
]


def get_local_rank_from_launcher() -> int:
    """LOCAL_RANK, or else the launcher's own variable, or else 0."""
    place = detect()
    return int(os.environ.get("LOCAL_RANK") or (place and place.local_rank) or 0)


def get_world_rank_from_launcher() -> int:
    return place.rank if (place := detect()) else 0


def get_world_size_from_launcher() -> int:
    return place.size if (place := detect()) else 1


def set_mpi_dist_environemnt(master_addr: str | None = None) -> None:
    """A silent `mpi_discovery`, where `master_addr` replaces MASTER_ADDR. MCR-DL spells it so."""
    if master_addr is not None:
        os.environ["MASTER_ADDR"] = master_addr
    discover()
