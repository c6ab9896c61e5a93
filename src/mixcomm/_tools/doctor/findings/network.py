"""Findings about links and streams."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median_high

from mixcomm._bandwidth import busbw
from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.doctor.facts import Facts, LinkStats, VariantTimes
from mixcomm._tools.doctor.findings.base import Evidence, Finding, prediction
from mixcomm._tools.doctor.findings.cores import oversubscribed_sets, starved_ranks
from mixcomm._tools.units import duration, rate
from mixcomm.errors import name_ranks

# Healthy links differ by less than these factors. Within a host, sockets and caches add to that.
_SLOWER_BETWEEN_HOSTS, _SLOWER_WITHIN_A_HOST = 2.0, 4.0
_SLOWER_ON_A_BUSY_MACHINE = 5.0
_HARMLESS_LATENCY_US = 500.0
_STREAMS_HELP = 1.3
_AS_GOOD = 1.1
FILLS_THE_NIC = 0.8

Slowness = Callable[[LinkStats, LinkStats], float]
"""How many times slower a link is than another."""


def slow_link(facts: Facts) -> Iterator[Finding]:
    host_of = {place.rank: place.host for place in facts.places}
    across = [link for link in facts.links if len({host_of[rank] for rank in link.ranks}) > 1]
    busy = bool(starved_ranks(facts))
    groups = [(across, _SLOWER_ON_A_BUSY_MACHINE if busy else _SLOWER_BETWEEN_HOSTS)]
    # With too few cores, shared memory is as fast as the scheduler lets it be.
    if not (busy or any(oversubscribed_sets(facts))):
        for host in facts.hosts:
            within = [k for k in facts.links if {host_of[rank] for rank in k.ranks} == {host}]
            groups.append((within, _SLOWER_WITHIN_A_HOST))
    for links, factor in groups:
        for slowness in (_narrower, _later):
            if found := list(_outliers(facts, links, slowness, factor, links is across)):
                yield from found
                break


def _narrower(link: LinkStats, other: LinkStats) -> float:
    return other.bandwidth_GBps / link.bandwidth_GBps


def _later(link: LinkStats, other: LinkStats) -> float:
    return link.latency_us / (other.latency_us + _HARMLESS_LATENCY_US)


def _outliers(
    facts: Facts, links: Sequence[LinkStats], slowness: Slowness, factor: float, across: bool
) -> Iterator[Finding]:
    """A slow end spoils all its links, which among three is most. So ends count by their best."""
    ordered = sorted(links, key=lambda link: -slowness(link, links[0]))
    best = {rank: link for link in ordered for rank in link.ranks}
    if len(links) < 2:
        return
    usual = ordered[median_high(map(ordered.index, best.values()))]
    slow_ends = [
        rank
        for rank, link in sorted(best.items())
        if slowness(link, usual) >= factor and sum(rank in each.ranks for each in links) > 1
    ]
    places = {place.rank: place for place in facts.places}
    for rank in slow_ends:
        name = places[rank].host_name
        ranks = [place.rank for place in facts.hosts[places[rank].host]] if across else [rank]
        yield Finding(
            "slow-link",
            ranks,
            f"Every link of {name if across else f'rank {rank}'} is slow: "
            + _contrast(best[rank], usual),
            _link_evidence(best[rank], usual) | {"host": name},
            f"Leave {name} out of the job, or have its cable, switch port and NIC speed checked: "
            "every collective goes at the pace of the slowest host."
            if across
            else f"Look for another process on the cores of rank {rank}, and at how it is bound.",
        )
    pairs = [
        link
        for link in ordered
        if slowness(link, usual) >= factor and not set(link.ranks) & set(slow_ends)
    ]
    if pairs:
        worst, more = pairs[0], f", and {len(pairs) - 1} more pairs are" * (len(pairs) > 1)
        names = " and ".join(dict.fromkeys(places[rank].host_name for rank in worst.ranks))
        yield Finding(
            "slow-link",
            worst.ranks,
            f"The link between {name_ranks(worst.ranks)} ({names}) is slow{more}: "
            + _contrast(worst, usual),
            _link_evidence(worst, usual) | {"slow_pairs": len(pairs)},
            "Ask for hosts on one switch or in one placement group, or have the route between "
            "these two checked."
            if across
            else "Bind ranks that talk much to cores of one CPU socket.",
        )


def _contrast(link: LinkStats, usual: LinkStats) -> str:
    ours, theirs = (
        f"{rate(each.bandwidth_GBps)} with a latency of {duration(each.latency_us)}"
        for each in (link, usual)
    )
    return f"{ours}, where the others have {theirs}."


def _link_evidence(link: LinkStats, usual: LinkStats) -> Evidence:
    return {
        "bandwidth_GBps": link.bandwidth_GBps,
        "usual_bandwidth_GBps": usual.bandwidth_GBps,
        "latency_us": link.latency_us,
        "usual_latency_us": usual.latency_us,
    }


def rdma_unused(facts: Facts) -> Iterator[Finding]:
    equipped = [place for place in facts.places if place.rdma_card]
    mpi_uses_tcp = "mpi" in facts.backends and facts.uses_ip
    has_only_tcp = bool(facts.backends) and set(facts.backends) <= {"native", "tcp", "gloo"}
    if len(facts.hosts) == 1 or not equipped or not (mpi_uses_tcp or has_only_tcp):
        return
    first, count = equipped[0], len({place.host for place in equipped})
    backend = "+".join(facts.backends)
    if mpi_uses_tcp:
        advice = (
            "Use an MPI that is built with UCX or libfabric, and have it insist on the card: for "
            "Open MPI, set OMPI_MCA_pml=ucx, or OMPI_MCA_pml=cm for EFA, Omni-Path and Slingshot. "
            "A container also needs the card's devices, such as /dev/infiniband."
        )
    else:
        advice = (
            "MPI can use the card. Install mpi4py on an MPI with UCX or libfabric, start the job "
            "with its mpirun or with srun --mpi=pmix (pmi2 for MPICH), and set "
            "MIXCOMM_BACKEND=mpi. `mixcomm info`, started in the same way, says what is missing."
        )
    if count < len(facts.hosts):
        advice = f"Run the job on hosts that all have such a card. {advice}"
    yield Finding(
        "rdma-unused",
        [place.rank for place in equipped],
        f"{backend} sends by TCP, although {count} of {len(facts.hosts)} hosts "
        f"{'has' if count == 1 else 'have'} an RDMA card ({first.rdma_card} on {first.host_name}).",
        {"card": str(first.rdma_card), "hosts_with_a_card": count, "backend": backend},
        advice,
    )


def no_tcp(facts: Facts) -> Iterator[Finding]:
    evidence: Evidence = {"hosts": len(facts.hosts), "backend": "+".join(facts.backends)}
    if len(facts.hosts) == 1 and facts.complete:
        reason = "all ranks are on one host"
    elif facts.bypasses_ip:
        reason = "data crosses between hosts without passing through TCP, as it does with RDMA"
    else:
        return
    yield Finding("no-tcp", [], f"TCP streams cannot matter: {reason}.", evidence)


def streams(facts: Facts) -> Iterator[Finding]:
    timings = facts.streams
    counts = (
        sorted(int(variant) for variant in timings.times_us if variant.isdecimal())
        if timings
        else []
    )
    if timings is None or len(counts) < 2 or counts[0] != 1:
        return
    least_us = min(timings.time_us(str(count)) for count in counts)
    enough = next(count for count in counts if timings.time_us(str(count)) <= _AS_GOOD * least_us)
    evidence: Evidence = {
        "bytes": timings.bytes,
        "one_stream_GBps": _link_rate(facts, timings, timings.time_us("1")),
        "rate_GBps": _link_rate(facts, timings, least_us),
        "most_streams_tried": counts[-1],
    }
    if timings.is_faster(str(enough), _STREAMS_HELP, over="1"):
        yield _flow_limited(timings, enough, evidence)
    else:
        yield _link_saturated(facts, timings, least_us, evidence)


def _link_rate(facts: Facts, timings: VariantTimes, time_us: float) -> float:
    """What each host's link carries each way during the all-reduce."""
    senders = len(facts.places) if facts.backends == ["tcp"] else len(facts.hosts)
    return busbw(timings.op, timings.bytes, time_us, senders)


def _flow_limited(timings: VariantTimes, count: int, evidence: Evidence) -> Finding:
    variant = str(count)
    over_one, gain = timings.gain(variant, over="1"), timings.gain(variant)
    setting = f"MIXCOMM_TCP_STREAMS={count}"
    if timings.current.isdecimal():
        now = f"the job's {timings.current} stream{'s' * (timings.current != '1')}"
    else:
        now = timings.current
        setting = f"{setting} and MIXCOMM_BACKEND=native"
    advice = f"Set {setting} on every rank: long calls should run {gain:.1f}x as fast as on {now}."
    summary = (
        f"One TCP stream cannot fill the link: {count} streams make an all_reduce of "
        f"{format_size(timings.bytes)} {over_one:.1f}x as fast as one does."
    )
    if gain < _AS_GOOD:
        summary, advice = f"{summary} That gain is already had with {now}.", ""
    counts: Evidence = {
        "streams": count,
        "current": timings.current,
        "gain_over_one_stream": over_one,
    }
    return Finding(
        "flow-limited",
        [],
        summary,
        counts | prediction(timings, variant) | evidence,
        advice,
    )


def _link_saturated(
    facts: Facts, timings: VariantTimes, least_us: float, evidence: Evidence
) -> Finding:
    measured = _link_rate(facts, timings, least_us)
    summary = f"The link is full at {rate(measured)}, so more TCP streams do not help."
    advice = "Send less, with compression or fewer exchanges a step, or use a faster network."
    if nic := facts.nic_GBps:
        evidence = evidence | {"nic_GBps": nic}
        summary += f" The NIC is rated {rate(nic)}."
        if measured < FILLS_THE_NIC * nic:
            advice += (
                " The NIC itself is not full, so the limit is a switch, a cap on the host's "
                "traffic, or the CPU."
            )
    return Finding("link-saturated", [], summary, evidence, advice)
