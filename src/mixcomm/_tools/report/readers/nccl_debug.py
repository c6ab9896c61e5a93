"""What NCCL_DEBUG=INFO tells of the network."""

import re
from bisect import bisect_left
from collections import defaultdict

from mixcomm._tools.report.model import Network
from mixcomm._tools.report.readers.lines import Draft
from mixcomm._tools.report.text import plain

_FACTS = re.compile(
    r"(?:NCCL )?version (?P<version>[0-9][\w.+]{0,40})"
    r"|Using network (?P<network>.{1,60})"
    r"|NET/Plugin ?: Loaded net plugin (?P<plugin>.{1,80})"
    r"|NET/OFI (?:Using|Initializing) (?P<ofi>aws-ofi-nccl \S{1,40})"
    r"|(?:Successfully loaded external (?:network )?plugin|Plugin Path ?:) (?P<library>\S{1,200})"
    r"|(?P<no_plugin>NET/Plugin ?: (?:No plugin found|Using internal|Could not find|Plugin load))"
    r"|NET/OFI Selected [Pp]rovider is (?P<provider>[\w;]{1,40})"
    r"|NET/(?P<interfaces>(?:IB|Socket) ?: Using \[.{1,1000})"
    r"|Failed to initialize NET plugin (?P<failed>.{1,60})"
    r"|NET/(?P<no_device>IB) ?: No device found"
    r"|NET/OFI (?P<ofi_failed>aws-ofi-nccl) initialization failed"
    r"|(?:Channel|Ring) .{1,80} via (?P<transport>.{1,80})"
    r"|.{0,40}comm \S{1,20} rank [0-9]{1,7} n[Rr]anks (?P<ranks>[1-9][0-9]{0,6})\b"
)
_INTERFACE = re.compile(r"\[[0-9]{1,3}\]([\w.-]{1,40})")


class DebugOutput:
    def __init__(self) -> None:
        self._facts: list[tuple[int, str, str]] = []

    def feed(self, line_number: int, message: str) -> None:
        if (found := _FACTS.match(message)) and found.lastgroup:
            self._facts.append((line_number, found.lastgroup, found[found.lastgroup]))

    def assign(self, drafts: list[Draft]) -> None:
        """Give each run what NCCL said between the last run's rows and the end of its own."""
        drafts = sorted(drafts, key=lambda draft: draft.last_line)
        ends = [draft.last_line for draft in drafts]
        said: list[dict[str, dict[str, None]]] = [defaultdict(dict) for _ in drafts]
        for line_number, kind, value in self._facts if drafts else ():
            said[min(bisect_left(ends, line_number), len(drafts) - 1)][kind][value] = None
        network = None
        for draft, facts in zip(drafts, said, strict=True):
            if len(facts["ranks"]) == 1 and draft.run.tool == "nccl-tests":
                for row in draft.run.rows:
                    row.ranks = row.ranks or int(*facts["ranks"])
            # ds_bench prints a table for each operation, all on the network that it set up first.
            network = _network(facts) or (network if draft.run.tool == "ds_bench" else None)
            draft.run.network = network


def _network(facts: dict[str, dict[str, None]]) -> Network | None:
    def every(*kinds: str) -> list[str]:
        return list(dict.fromkeys(plain(value) for kind in kinds for value in facts[kind]))

    def first(*kinds: str) -> str | None:
        return next(iter(every(*kinds)), None)

    plugin = first("ofi", "plugin", "library")
    if not plugin and facts["provider"]:  # Its old versions sign only as NET/OFI.
        plugin = "aws-ofi-nccl"
    # NCCL before 2.6 names the network only beside its interfaces.
    networks = every("network") or sorted({re.split("[ :]", e)[0] for e in facts["interfaces"]})
    interfaces = (name for each in facts["interfaces"] for name in _INTERFACE.findall(each))
    network = Network(
        version=first("version"),
        networks=networks,
        plugin=plugin or ("none" if facts["no_plugin"] else None),
        provider=first("provider"),
        interfaces=list(dict.fromkeys(interfaces)),
        transports=sorted({re.sub(r"/[0-9]+(\([0-9]+\))?", "", e) for e in every("transport")}),
        failed=every("failed", "ofi_failed", "no_device"),
    )
    return None if network == Network() else network
