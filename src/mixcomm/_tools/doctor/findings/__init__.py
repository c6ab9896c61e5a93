"""Diagnoses from `Facts`. A check is a function that yields findings, listed in `_CHECKS`."""

from mixcomm._tools.doctor.facts import Facts
from mixcomm._tools.doctor.findings import bound, calls, cores, network, optimizations, stuck
from mixcomm._tools.doctor.findings.base import Finding

# In the order in which a reader should attend to them.
_CHECKS = (
    stuck.stuck,
    cores.busy_machine,
    bound.communication_bound,
    calls.straggler,
    network.slow_link,
    cores.oversubscribed,
    calls.jitter,
    network.rdma_unused,
    network.no_tcp,
    network.streams,
    optimizations.wrong_backend,
    optimizations.compression,
    optimizations.small_messages,
)


def diagnose(facts: Facts) -> list[Finding]:
    return [finding for each in _CHECKS for finding in each(facts)]
