"""Measures pairs of ranks. No rank, and no host's link, serves two pairs at once."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import zip_longest

import numpy as np

from mixcomm._tools.bench.coordinator import all_gather_over_control
from mixcomm._tools.bench.timing import BoundCall
from mixcomm._tools.doctor.facts import Facts, LinkStats
from mixcomm._tools.doctor.timer import LARGEST_BYTES, ProbeTimer, long_size
from mixcomm.communicator import Communicator

Pair = tuple[int, int]

_PINGS, _TRANSFERS = 20, 3
_PAIR_US = 200_000  # Either kind of repeat ends after this long.
# A link this far below the best is measured again by itself, in case its neighbours disturbed it.
_SUSPECT = 0.7


def probe_links(timer: ProbeTimer, comm: Communicator, facts: Facts) -> None:
    """Between the hosts' first ranks, and among each host's ranks."""
    ranks_by_host = [[place.rank for place in places] for places in facts.hosts.values()]
    across = list(round_robin([ranks[0] for ranks in ranks_by_host]))
    within = [
        [pair for pairs in rounds for pair in pairs]
        for rounds in zip_longest(*map(round_robin, ranks_by_host), fillvalue=())
    ]
    link_probe = _LinkProbe(timer, comm)
    for rounds in (across, within):
        links = {tuple(link.ranks): link for link in link_probe.measure_rounds(rounds)}
        fastest = max((link.bandwidth_GBps for link in links.values()), default=0)
        suspects = sorted(
            (link for link in links.values() if link.bandwidth_GBps < _SUSPECT * fastest),
            key=lambda link: link.bandwidth_GBps,
        )
        for again in link_probe.measure_rounds(
            [[(link.ranks[0], link.ranks[1])] for link in suspects]
        ):
            first = links[tuple(again.ranks)]
            links[tuple(again.ranks)] = LinkStats(
                again.ranks,
                min(first.latency_us, again.latency_us),
                max(first.bandwidth_GBps, again.bandwidth_GBps),
            )
        facts.links += [links[pair] for pair in sorted(links)]
    if len(facts.links) < (pairs := sum(map(len, across + within))):
        facts.notes.append(f"time allowed for {len(facts.links)} of {pairs} pairs of ranks")


def round_robin(ranks: Sequence[int]) -> Iterator[list[Pair]]:
    """Rounds of disjoint pairs, in which each two ranks are paired once."""
    ring: list[int | None] = [*ranks, *[None] * (len(ranks) % 2)]
    for _ in range(len(ring) - 1):
        facing = zip(ring[: len(ring) // 2], reversed(ring), strict=False)
        if pairs := [(min(a, b), max(a, b)) for a, b in facing if a is not None and b is not None]:
            yield pairs
        ring.insert(1, ring.pop())


class _LinkProbe:
    def __init__(self, timer: ProbeTimer, comm: Communicator) -> None:
        self._timer, self._comm = timer, comm
        self._outgoing, self._incoming = (timer.tensor(LARGEST_BYTES) for _ in range(2))

    def measure_rounds(self, rounds: Sequence[Sequence[Pair]]) -> list[LinkStats]:
        """Collective. It ends early when time is up."""
        rank, mine = self._comm.rank, []
        for pairs in rounds:
            if self._timer.seconds_left() <= 0:
                break
            for low, high in pairs:
                if rank == low:
                    mine.append(asdict(self._measure(high)))
                elif rank == high:
                    self._measure(low)
        return [
            LinkStats(**link)
            for own in all_gather_over_control(self._timer.comm, mine)
            for link in own
        ]

    def _measure(self, peer: int) -> LinkStats:
        comm = self._comm
        ping = partial(comm.send, self._outgoing[:1], peer)
        pong = partial(comm.recv, self._incoming[:1], peer)
        trip: list[BoundCall] = [ping, pong] if comm.rank < peer else [pong, ping]

        def swap(nbytes: int) -> list[BoundCall]:
            ours, theirs = self._outgoing[: nbytes // 4], self._incoming[: nbytes // 4]
            return [partial(comm.exchange, [(ours, peer)], [(theirs, peer)])]

        self._time_us(trip, peer)  # This connects.
        latency = self._best_us(trip, peer, _PINGS) / 2
        nbytes = long_size(lambda nbytes: self._time_us(swap(nbytes), peer))
        bandwidth = nbytes / self._best_us(swap(nbytes), peer, _TRANSFERS) / 1e3
        return LinkStats([comm.rank, peer], latency, bandwidth)

    def _best_us(self, calls: list[BoundCall], peer: int, tries: int) -> float:
        """The best, since other work can only make a link look slower than it is."""
        times: list[float] = []
        while len(times) < tries and sum(times) < _PAIR_US:
            times.append(self._time_us(calls, peer))
        return min(times)

    def _time_us(self, calls: list[BoundCall], peer: int) -> float:
        """The longer of the two ranks' times."""

        def compare(ours: float) -> float:
            theirs = np.zeros(1)
            self._timer.comm.exchange([(np.array([ours]), peer)], [(theirs, peer)])
            return max(ours, float(theirs[0]))

        return compare(self._timer.device.timer.back_to_back(calls, lambda: compare(0.0)))
