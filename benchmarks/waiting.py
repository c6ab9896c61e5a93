"""What waiting costs on two ranks: under a CPU quota, and in sends and receives on `mpi`.

`quota` needs the right to make a cgroup.
"""

import argparse
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from common import Figures, check_target, main, new_parser, on_ranks, one_host, time_interleaved

import mixcomm
from mixcomm._launcher.local import run_mpi_ranks, run_ranks

MESSAGE_SIZES = {"16 B": 16, "4 KiB": 4096}
TURNS, TURN_SECONDS = 5000, 200e-6
# Several of the quota's periods, so that the figure includes the time spent throttled.
BACK_TO_BACK_SECONDS = 0.5


def time_turns(args: argparse.Namespace) -> Figures:
    x = np.zeros(4, np.float32)
    with mixcomm.init(backend=args.backend) as comm:

        def hand_over(giver: int) -> None:
            if args.backend == "native":
                comm.all_reduce(x)
            elif comm.rank == giver:
                comm.send(x, (giver + 1) % comm.size)
            elif comm.rank == (giver + 1) % comm.size:
                comm.recv(x, giver)

        def run(turns: int, seconds: float) -> float:
            comm.barrier(backend="native")
            start = time.perf_counter()
            for turn in range(turns):
                if seconds and turn % comm.size == comm.rank:
                    end = time.thread_time() + seconds
                    while time.thread_time() < end:
                        pass
                hand_over(turn % comm.size)
            return time.perf_counter() - start

        calls, total = 0, np.zeros(1)
        while total[0] < BACK_TO_BACK_SECONDS:
            calls += 10_000
            total += run(10_000, 0)
            comm.broadcast(total, 0, backend="native")
        return {"call": [total[0] / calls * 1e6], "turns": [run(TURNS, TURN_SECONDS)]}


def quota(args: argparse.Namespace) -> Iterator[bool]:
    sys.path.append(str(Path(__file__).parents[1]))
    cgroups = importlib.import_module("tests.support.cgroups")
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]

    def measure(backend: str, wrap: Callable[[list[str]], list[str]]) -> Figures:
        run = run_mpi_ranks if backend == "mpi" else run_ranks
        flags = "--backend", backend
        return on_ranks(time_turns, lambda command: run(wrap(command), args.ranks), *flags)

    for backend in [args.backend] if args.backend else ["native", "tcp", "mpi"]:
        try:
            with cgroups.cpu_limited(1) as folder:
                limited = measure(backend, partial(cgroups.inside, folder))
        except cgroups.Unavailable as reason:
            sys.exit(str(reason))
        pinned = measure(backend, lambda command: [*one_core, *command])
        free = measure(backend, lambda command: command)
        print(f"{backend}: {TURNS} turns of {TURN_SECONDS * 1e6:g} us, and calls back to back")
        for name, each in {"quota of one CPU": limited, "one core": pinned, "free": free}.items():
            print(f"  {name:<18}{each['turns'][0]:6.2f} s{each['call'][0]:8.2f} us")
        ratio = limited["turns"][0] / pinned["turns"][0]
        yield check_target("turns under the quota, over one core", ratio, "x", "<=", 1.25)


def time_round_trips(args: argparse.Namespace) -> Figures:
    figures = {}
    with mixcomm.init(backend="mpi") as comm:
        bare = importlib.import_module("mpi4py.MPI").COMM_WORLD
        peer, leads = 1 - comm.rank, comm.rank == 0
        for name, size in MESSAGE_SIZES.items():
            x = np.zeros(size // 4, np.float32)

            def round_trip(send: Callable[[], object], receive: Callable[[], object]) -> None:
                for step in (send, receive) if leads else (receive, send):
                    step()

            pairs = [
                (lambda x=x: bare.Send(x, peer), lambda x=x: bare.Recv(x, peer)),
                (lambda x=x: comm.send(x, peer), lambda x=x: comm.recv(x, peer)),
                (lambda x=x: bare.Isend(x, peer).Wait(), lambda x=x: bare.Irecv(x, peer).Wait()),
                (
                    lambda x=x: comm.send(x, peer, async_op=True).wait(),
                    lambda x=x: comm.recv(x, peer, async_op=True).wait(),
                ),
            ]
            steps = [partial(round_trip, *pair) for pair in pairs]
            figures[name] = time_interleaved(comm, steps, args.rounds)
    return figures


def mpi(_: argparse.Namespace) -> Iterator[bool]:
    for size, times in on_ranks(time_round_trips, one_host(2)).items():
        bare, ours, bare_async, ours_async = times
        print(
            f"{size} there and back, us: mpi4py {bare:.2f}, mixcomm {ours:.2f}; "
            f"async {bare_async:.2f} and {ours_async:.2f}"
        )
        yield check_target("mixcomm adds to a round trip", ours - bare, " us", "<=", 5)
        yield check_target("and to an async one", ours_async - bare_async, " us", "<=", 5)


if __name__ == "__main__":
    parser = new_parser(__doc__, [quota, mpi])
    parser.add_argument("--rounds", type=int, default=15, help="for `mpi` (default: 15)")
    parser.add_argument("--ranks", type=int, default=2, help="for `quota` (default: 2)")
    parser.add_argument("--backend", help="for `quota` (default: native, tcp and mpi)")
    sys.exit(main(parser.parse_args(), [time_turns, time_round_trips]))
