"""How much more memory this process can take before something is killed or swapped out."""

import re
import resource
from collections.abc import Iterator
from pathlib import Path

# Per cgroup version: the mount, the files of limits, the file of use, and the reclaimable share.
_CGROUP_V1 = ("memory", ["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_inactive_file")
_CGROUP_V2 = ("", ["memory.max", "memory.high"], "memory.current", "inactive_file")


def available_memory(sharers: int, root: Path = Path("/")) -> int:
    """This process's share, in bytes, when `sharers` processes draw on the host alike."""
    host = _field(root / "proc/meminfo", "MemAvailable") * 1024
    share = min([host, *_cgroup_headroom(root)]) // sharers
    for limit, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        allowed, _ = resource.getrlimit(limit)
        if allowed != resource.RLIM_INFINITY:
            share = min(share, allowed - _field(Path("/proc/self/status"), used) * 1024)
    return max(share, 0)


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """What each limit leaves, on this process's cgroup and on those above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limits, usage, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            used = int(_read(folder / usage) or 0) - _field(folder / "memory.stat", reclaimable)
            for name in limits:
                if (limit := _read(folder / name)).isdigit():
                    yield int(limit) - used


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # A container sees only some levels.
        return ""


def _field(path: Path, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) if found else 0
