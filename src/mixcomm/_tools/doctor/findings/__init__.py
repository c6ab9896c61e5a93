"""Judges `Facts`. A judge is a function that yields findings; a new one joins `_JUDGES`."""

from mixcomm._tools.doctor.facts import Facts
from mixcomm._tools.doctor.findings import calls, network, remedies
from mixcomm._tools.doctor.findings.base import Finding

# In the order in which a reader should attend to them.
_JUDGES = (
    calls.stuck,
    calls.straggler,
    network.slow_link,
    calls.oversubscribed,
    calls.jitter,
    network.no_tcp,
    network.streams,
    remedies.wrong_backend,
    remedies.compression,
    remedies.small_messages,
)


def judge(facts: Facts) -> list[Finding]:
    return [finding for each in _JUDGES for finding in each(facts)]
