"""How much more memory this process can take before something is killed or swapped out."""

import re
import resource
from collections.abc import Iterator
from pathlib import Path

from mixcomm._cgroups import cgroup_folders, read_or_empty

# For each cgroup version: the files of limits, the file of use, and the reclaimable share.
_CGROUP_FILES = [
    (["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_inactive_file"),
    (["memory.max", "memory.high"], "memory.current", "inactive_file"),
]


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
    for folder in cgroup_folders("memory", root):
        for limits, usage, reclaimable in _CGROUP_FILES:
            used = int(read_or_empty(folder / usage) or 0) - _field(
                folder / "memory.stat", reclaimable
            )
            for name in limits:
                if (limit := read_or_empty(folder / name)).isdigit():
                    yield int(limit) - used


def _field(path: Path, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", read_or_empty(path), re.MULTILINE)
    return int(found[1]) if found else 0
