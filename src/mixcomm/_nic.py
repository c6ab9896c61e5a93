"""What the kernel tells of a network interface."""

from pathlib import Path


def nic_GBps(interface: str | None) -> float | None:
    """Its nominal rate. A virtual interface has none."""
    try:
        megabits = int(Path(f"/sys/class/net/{interface}/speed").read_text())
    except (OSError, ValueError):
        return None
    return megabits / 8e3 if megabits > 0 else None
