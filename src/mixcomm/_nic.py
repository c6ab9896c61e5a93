"""What the kernel tells of this host's network cards."""

import contextlib
from pathlib import Path


def nic_GBps(interface: str | None) -> float | None:
    """Its nominal rate. A virtual interface has none."""
    try:
        megabits = int(Path(f"/sys/class/net/{interface}/speed").read_text())
    except (OSError, ValueError):
        return None
    return megabits / 8e3 if megabits > 0 else None


def rdma_card() -> str | None:
    """The name of one that is active: InfiniBand, RoCE, EFA, Omni-Path or Slingshot."""
    for state in sorted(Path("/sys/class/infiniband").glob("*/ports/*/state")):
        with contextlib.suppress(OSError):
            if "ACTIVE" in state.read_text():
                return state.parents[2].name
    return min((card.name for card in Path("/sys/class/cxi").glob("cxi*")), default=None)
