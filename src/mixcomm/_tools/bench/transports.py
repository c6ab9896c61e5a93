"""What a communicator's data really travels over, as facts and in words."""

from typing import Any

from mixcomm._tools.bench.sizes import format_size
from mixcomm.communicator import Communicator

Transport = dict[str, Any]
"""`transport`, `interface` and `streams`, as in `comm.stats()`. A library tells none of them."""

NO_NETWORK = "this job has no network link, so the number of TCP streams cannot matter"


def backends_in_use(comm: Communicator, backend: str, device: str) -> list[str]:
    """Where calls go if they name `backend`, which may be `auto`."""
    if backend != "auto":
        return [backend]
    routes = comm.stats()["routes"].get(device, {})
    return list(dict.fromkeys(each["backend"] for ranges in routes.values() for each in ranges))


def transport_of(comm: Communicator, backend: str) -> Transport:
    stats = comm.stats().get(backend, {})
    return {key: stats.get(key) for key in ("transport", "interface", "streams")}


def describe_transport(transport: Transport) -> str:
    if transport["transport"] is None:
        return "the library's own transport"
    if not (count := len(transport["streams"])):
        return f"{transport['transport']}, no network link"
    streams = f"{count} stream{'s' * (count != 1)}"
    return f"{transport['transport']} on {transport['interface']}, {streams}"


def describe_traffic(transport: Transport) -> str:
    """The bytes sent and received on each stream."""
    totals = (each["sent_bytes"] + each["received_bytes"] for each in transport["streams"])
    return ", ".join(map(format_size, totals))
