"""What a job of many ranks costs: time, descriptors and memory, after each step of its life.

    python benchmarks/scale.py                            # 32, 128 and 256 ranks
    python benchmarks/scale.py local --ranks 64

`local` puts all ranks on one host, and `spread` puts 8 on each of several test hosts. The ranks
use NumPy and `native`, and meet in a directory. They share this machine's cores, so the CPU time
of a rank says more about a cluster than the elapsed time does.

The seconds and the descriptors are the most on any rank. CPU time and private memory are the mean
of the ranks, and shared memory is that of a host. Times are for one step, and the rest count from
before `init`. The kernel's socket buffers are left out. `spread` needs Open MPI and root.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from common import (
    Figures,
    Launch,
    main,
    new_parser,
    on_ranks,
    one_host,
    positive,
    read_mib,
    several_hosts,
)
from numpy.typing import NDArray

from mixcomm._bootstrap.environment import detect
from mixcomm._startup import init
from mixcomm.communicator import Communicator

RANK_COUNTS = (32, 128, 256)
RANKS_PER_HOST = 8
SPLITS = 3
REDUCED_BYTES = 1 << 20
SENT_BYTES = 8 << 20  # by each rank, divided among those of its host
HEADINGS = ("seconds", "CPU, ms", "descriptors", "private MiB", "shared MiB")


# What the ranks do.


def fork_ranks(args: argparse.Namespace) -> Figures:
    """It runs once on each host. Starting Python for each rank would take longer than the rest."""
    host, count = detect(), args.ranks_per_host
    assert host is not None
    as_rank = partial(measure, Path(args.work[1]).parent, count, host.size * count)
    with ProcessPoolExecutor(count, get_context("fork")) as pool:
        first, *_ = pool.map(as_rank, range(host.rank * count, (host.rank + 1) * count))
    return first


def measure(folder: Path, ranks_per_host: int, size: int, rank: int) -> Figures:
    inboxes = np.ones((ranks_per_host, SENT_BYTES // ranks_per_host), np.uint8)
    rows: dict[str, NDArray[np.float64]] = {}
    await_all_ranks(folder / "started", rank, size)
    before = holdings()

    @contextmanager
    def step(name: str) -> Iterator[None]:
        began = clocks()
        yield
        took = clocks() - began
        world.barrier()  # A page counts in part for each rank that has touched it.
        rows[name] = np.concatenate([took, holdings() - before])
        world.barrier()

    with ExitStack() as stack:
        with step("init"):
            world = stack.enter_context(init(backend="native", rank=rank, size=size, store=folder))
        with step("collectives"):
            run_collectives(world)
        with step("sends"):
            send_within_host(world, inboxes)
        with step(f"{SPLITS} splits"):
            copies = [stack.enter_context(c) for _ in range(SPLITS) if (c := world.split(0))]
        with step("collectives on each"):
            for comm in copies:
                run_collectives(comm)
        with step("sends on each"):
            for comm in copies:
                send_within_host(comm, inboxes)
        everyone = np.empty((world.size, len(rows), len(HEADINGS)))
        world.all_gather(everyone, np.array(list(rows.values())))
    most, mean = everyone.max(axis=0), everyone.mean(axis=0)
    return {
        name: [most[i, 0], mean[i, 1], most[i, 2], mean[i, 3], mean[i, 4] * ranks_per_host]
        for i, name in enumerate(rows)
    }


def await_all_ranks(folder: Path, rank: int, size: int) -> None:
    """So that `init` is not charged with the time that the ranks take to start."""
    folder.mkdir(exist_ok=True)
    (folder / str(rank)).touch()
    while len(os.listdir(folder)) < size:
        time.sleep(size / 1000)


def run_collectives(comm: Communicator) -> None:
    x, ranks = np.ones(REDUCED_BYTES // 4, np.float32), np.empty(comm.size, np.int64)
    comm.all_reduce(x)
    comm.all_to_all(ranks, np.full(comm.size, comm.rank))
    assert (x == comm.size).all()
    assert (ranks == np.arange(comm.size)).all()


def send_within_host(comm: Communicator, inboxes: NDArray[np.uint8]) -> None:
    """A message between each two ranks of a host, each of which has a row of `inboxes`."""
    first = comm.rank - comm.rank % len(inboxes)
    peers = [peer for peer in range(first, first + len(inboxes)) if peer != comm.rank]
    inboxes.fill(0)
    mine = inboxes[comm.rank - first]
    mine.fill(1)
    comm.exchange([(mine, peer) for peer in peers], [(inboxes[p - first], p) for p in peers])
    assert inboxes.min() == 1


def clocks() -> NDArray[np.float64]:
    return np.array([time.monotonic(), 1e3 * time.process_time()])


def holdings() -> NDArray[np.float64]:
    """This process's descriptors, its private MiB, and its share of the shared MiB."""
    private = read_mib("status", "RssAnon") + read_mib("status", "VmPTE")
    shared = read_mib("smaps_rollup", "Pss_Shmem")
    return np.array([len(os.listdir("/proc/self/fd")), private, shared])


# What the command does with their figures.


def report(title: str, launch: Launch, ranks_per_host: int) -> None:
    print(f"{title:<24}" + "".join(f"{heading:>13}" for heading in HEADINGS), flush=True)
    figures = on_ranks(fork_ranks, launch, "--ranks-per-host", ranks_per_host)
    for name, (seconds, cpu, descriptors, private, shared) in figures.items():
        cells = f"{seconds:13.2f}{cpu:13.1f}{descriptors:13.0f}{private:13.1f}{shared:13.1f}"
        print(f"  {name:<22}{cells}", flush=True)


def local(args: argparse.Namespace) -> Iterator[bool]:
    for ranks in args.ranks:
        report(f"{ranks} ranks on one host", one_host(1, mpi=False), ranks)
    yield from ()


def spread(args: argparse.Namespace) -> Iterator[bool]:
    for ranks in args.ranks:
        hosts = ranks // RANKS_PER_HOST
        with several_hosts(hosts) as launch:
            report(f"{ranks} ranks on {hosts} hosts", launch, RANKS_PER_HOST)
    yield from ()


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, (local, spread))
    parser.add_argument("--ranks", action="append", type=positive, help="may be repeated")
    parser.add_argument("--ranks-per-host", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.ranks = args.ranks or RANK_COUNTS
    if spread in args.parts and any(ranks % RANKS_PER_HOST for ranks in args.ranks):
        parser.error(f"spread needs --ranks that are multiples of {RANKS_PER_HOST}")
    return args


if __name__ == "__main__":
    sys.exit(main(parse_arguments(), [fork_ranks]))
