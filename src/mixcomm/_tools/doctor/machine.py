"""What this rank's kernel tells of its cores and its network."""

import os
from dataclasses import asdict, replace
from pathlib import Path

from mixcomm._cgroups import read_or_empty
from mixcomm._nic import nic_GBps, rdma_card
from mixcomm._tools.bench.cores import Place
from mixcomm._tools.doctor.facts import RankInfo
from mixcomm.communicator import Communicator


def own_rank_info(comm: Communicator, place: Place) -> RankInfo:
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    interface = comm.stats()["native"]["interface"]
    return RankInfo(
        **asdict(replace(place, threads=int(threads) if threads.isdecimal() else None)),
        interface=interface,
        nic_GBps=nic_GBps(interface),
        rdma_card=rdma_card(),
    )


def ip_bytes_sent() -> int:
    """By this host, over IPv4 and IPv6. It is 0 where the kernel keeps no count."""
    rows = [row.split() for row in _read("/proc/net/netstat").splitlines() if "IpExt:" in row]
    counters = dict(zip(*rows, strict=True)) if len(rows) == 2 else {}
    words = _read("/proc/net/snmp6").split()
    counters |= dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(counters.get(name, 0)) for name in ("OutOctets", "Ip6OutOctets"))


def _read(path: str) -> str:
    return read_or_empty(Path(path))
