"""The cgroups of this process, and the CPU quotas that they set, in versions 1 and 2."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

# A line of mountinfo: the cgroup that is mounted, where, its version and its options.
_MOUNT = re.compile(r"^\d+ \d+ \S+ (\S+) /(\S*) .*- (cgroup2?) \S* (\S+)$", re.M | re.ASCII)


def machine_id(root: Path = Path("/")) -> str:
    """Equal for processes that draw on the same cores, also in different containers."""
    return read_or_empty(root / "proc/sys/kernel/random/boot_id")


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest of `cpu_quotas`, if there is any."""
    return min(cpu_quotas(root).values(), default=None)


def cpu_quotas(root: Path = Path("/")) -> dict[str, float]:
    """The cores' worth of time that this process's cgroup, and each one above it, may take.

    A key is equal for all processes that draw on that quota, even in different containers.
    """
    machine = machine_id(root)
    quotas = {}
    for folder in cgroup_folders("cpu", root):
        words = read_or_empty(folder / "cpu.max").split() or [
            read_or_empty(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        # No limit is spelt "max" or -1.
        with contextlib.suppress(ValueError, ZeroDivisionError, OSError):
            quota, period = map(int, words)
            if quota > 0:
                status = folder.stat()
                quotas[f"{machine}:{status.st_dev}:{status.st_ino}"] = quota / period
    return quotas


def is_short_of_quota(
    rank: int, quotas: Sequence[Mapping[str, float]], masks: Sequence[Collection[int]]
) -> bool:
    """Whether `rank` shares a quota with ranks that would overdraw it if all kept a core busy."""
    for key, quota in quotas[rank].items():
        sharers = [mask for mask, theirs in zip(masks, quotas, strict=True) if key in theirs]
        if min(len(sharers), len(set[int]().union(*sharers))) > quota:
            return True
    return False


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's cgroup, and then those above it, as far as its mounts show them."""
    paths = {
        name: PurePosixPath(path)
        for names, path in re.findall(
            r"^\d+:([^:]*):(.*)", read_or_empty(root / "proc/self/cgroup"), re.M
        )
        for name in names.split(",")
    }
    # Version 2 names no controllers, and has those that version 1 has not taken.
    is_v1 = controller in paths
    if (own := paths.get(controller if is_v1 else "")) is None:
        return
    for top, point, kind, options in _MOUNT.findall(read_or_empty(root / "proc/self/mountinfo")):
        if controller in options.split(",") if is_v1 else kind == "cgroup2":
            mount = root / _unescape(point)
            if (below := _locate(own, PurePosixPath(_unescape(top)), mount)) is not None:
                yield from (mount / level for level in (below, *below.parents))


def _locate(own: PurePosixPath, top: PurePosixPath, mount: Path) -> PurePosixPath | None:
    """Where cgroup `own` lies within a `mount` of cgroup `top`."""
    if own.is_relative_to(top):
        return None if ".." in (below := own.relative_to(top)).parts else below
    if top.name == "..":
        # The mount is older than our cgroup namespace, which hides the names that lead down to us.
        hidden = top.parts.count("..") - own.parts.count("..")
        known = [part for part in own.parts[1:] if part != ".."]
        for start in mount.glob("*/" * hidden) if hidden > 0 else ():
            if str(os.getpid()) in read_or_empty(start.joinpath(*known, "cgroup.procs")).split():
                return PurePosixPath(start.relative_to(mount), *known)
    return None


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def read_or_empty(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
