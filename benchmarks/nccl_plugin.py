"""The NCCL network plugin against its targets, beside itself on one stream.

    python benchmarks/nccl_plugin.py            # everything, in about a minute
    python benchmarks/nccl_plugin.py capped --rounds 9

Two hosts, which are network namespaces, each run the tests' stand-in for NCCL's proxy. As in a
ring, each sends to the other on one connection and receives on another, with 8 messages in flight
on each, and every byte is checked. The plugin has its default settings. It takes turns with one
stream, each round has new connections, and the round with the median ratio counts.

Needs root and a C++ compiler. The exit status is 1 if a target is missed.
"""

import argparse
import importlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from common import ROOT, check_target, main, new_parser, positive

from mixcomm._launcher.nccl_plugin import library_path
from mixcomm._tools.bench.sizes import format_size

sys.path.append(str(ROOT))
hosts = importlib.import_module("tests.support.hosts")
proxy = importlib.import_module("tests.nccl_plugin.proxy")

SIZES = (128 << 10, 256 << 10, 512 << 10)
SMALL_SIZES = (16, 1 << 10, 16 << 10)
WARM_UP_BYTES = 8 << 20  # for TCP's slow start
ROUND_TRIPS = 5000
# A test host tells flows apart by four bits of each port. With only these ports to choose from, no
# two streams of a connection share a cap.
FEW_PORTS = (
    "echo 40000 40031 > /proc/sys/net/ipv4/ip_local_port_range",
    "echo 0 > /proc/sys/net/ipv4/tcp_max_tw_buckets",
)

Ring = list[Any]
"""The first host's sending end, the second's receiving end, and the same the other way."""
Measure = Callable[[Ring], float]
Compare = Callable[[Measure, Measure], tuple[float, float]]


@contextmanager
def two_hosts(args: argparse.Namespace, **link: str) -> Iterator[Compare]:
    """Gives a function that takes a measure with all streams, and another with one."""
    with ExitStack() as stack:
        cluster = stack.enter_context(hosts.Cluster(2, **link))
        for host in cluster.hosts:
            host.configure(*FEW_PORTS)
        start = partial(proxy.Proxy, args.program, library_path())
        striped, single = (
            [stack.enter_context(start(host=host, **variables)) for host in cluster.hosts]
            for variables in ({}, {"MIXCOMM_TCP_STREAMS": 1})
        )
        for each in (*striped, *single):
            each.call("init")

        def compare(ours: Measure, theirs: Measure) -> tuple[float, float]:
            rounds = [(on_ring(striped, ours), on_ring(single, theirs)) for _ in range(args.rounds)]
            return sorted(rounds, key=lambda pair: pair[0] / pair[1])[len(rounds) // 2]

        yield compare


def on_ring(proxies: list[Any], measure: Measure) -> float:
    ring = [*proxy.connect(*proxies), *proxy.connect(*reversed(proxies))]
    figure = measure(ring)
    for end in ring:
        end.close()
    return figure


def megabits(ring: Ring, size: int, total: int) -> float:
    """Per second and each way, of the messages' own bytes."""
    proxy.transfer(ring, [size], WARM_UP_BYTES // size)
    seconds: float = proxy.transfer(ring, [size], total // size)
    return total * 8 / 1e6 / seconds


def microseconds(ring: Ring, size: int) -> float:
    """For a message to go one way."""
    for end in ring:
        end.post([size], ROUND_TRIPS)
    first_out, second_in, second_out, first_in = ring
    second_in.proxy.begin("ping", second_out.number, second_in.number, 0)
    (seconds,) = first_in.proxy.call("ping", first_out.number, first_in.number, 1)
    second_in.proxy.answer()
    return float(seconds) * 1e6 / ROUND_TRIPS / 2


def rates(compare: Compare, ours_mib: int, theirs_mib: int) -> Iterator[tuple[str, float, float]]:
    for size in SIZES:
        ours, theirs = compare(
            partial(megabits, size=size, total=ours_mib << 20),
            partial(megabits, size=size, total=theirs_mib << 20),
        )
        yield f"{format_size(size)}: {ours:.0f} Mbit/s, on one stream {theirs:.0f}", ours, theirs


def capped(args: argparse.Namespace) -> Iterator[bool]:
    print("500 Mbit/s for each flow: the speed-up over one stream", flush=True)
    with two_hosts(args, flow_rate="500mbit") as compare:
        for label, ours, theirs in rates(compare, 128, 16):
            yield check_target(label, ours / theirs, "x", ">=", 5)


def limited(args: argparse.Namespace) -> Iterator[bool]:
    print("1 Gbit/s in all: the share of the line rate", flush=True)
    with two_hosts(args, rate="1gbit") as compare:
        for label, ours, _ in rates(compare, 96, 48):
            yield check_target(label, ours / 10, " %", ">=", 93)


def latency(args: argparse.Namespace) -> Iterator[bool]:
    print("free link: a small message's time over that on one stream", flush=True)
    with two_hosts(args) as compare:
        for size in SMALL_SIZES:
            measure = partial(microseconds, size=size)
            ours, theirs = compare(measure, measure)
            label = f"{format_size(size)}: {ours:.1f} us, on one stream {theirs:.1f}"
            yield check_target(label, ours / theirs, "x", "<=", 1.2)


def free(args: argparse.Namespace) -> Iterator[bool]:
    print("free link, where the cores are the limit: the speed-up over one stream", flush=True)
    with two_hosts(args) as compare:
        for label, ours, theirs in rates(compare, 256, 256):
            print(f"  {label:<52}{ours / theirs:7.2f}x", flush=True)
    yield from ()


if __name__ == "__main__":
    parser = new_parser(__doc__, (capped, limited, latency, free))
    parser.add_argument("--rounds", type=positive, default=5, help="turns for each (default: 5)")
    arguments = parser.parse_args()
    if reason := hosts.unavailable():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as folder:
        arguments.program = proxy.build(folder, "-O2")
        sys.exit(main(arguments, ()))
