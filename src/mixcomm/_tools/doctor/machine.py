"""What this rank's kernel tells of its cores and its network."""

import contextlib
import os
import socket
from pathlib import Path

from mixcomm._cgroups import cpu_quota
from mixcomm._tools.doctor.facts import RankInfo
from mixcomm.communicator import Communicator


def own_rank_info(comm: Communicator) -> RankInfo:
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    interface = comm.stats()["native"]["interface"]
    # Virtual interfaces give -1, or an error.
    megabits = _read(f"/sys/class/net/{interface}/speed")
    return RankInfo(
        rank=comm.rank,
        host=comm.host_index,
        host_name=socket.gethostname(),
        machine=_read("/proc/sys/kernel/random/boot_id") or str(comm.host_index),
        cores=sorted(os.sched_getaffinity(0)),
        threads=int(threads) if threads.isdecimal() else None,
        cpu_quota=cpu_quota(),
        interface=interface,
        nic_GBps=int(megabits) / 8e3 if megabits.isdecimal() and int(megabits) else None,
    )


def ip_bytes_sent() -> int:
    """By this host, over IPv4 and IPv6. It is 0 where the kernel keeps no count."""
    rows = [row.split() for row in _read("/proc/net/netstat").splitlines() if "IpExt:" in row]
    counters = dict(zip(*rows, strict=True)) if len(rows) == 2 else {}
    words = _read("/proc/net/snmp6").split()
    counters |= dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(counters.get(name, 0)) for name in ("OutOctets", "Ip6OutOctets"))


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text().strip()
    return ""
