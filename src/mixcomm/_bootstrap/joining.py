"""Joins a job: from a launcher's variables to an authenticated link with every peer."""

import contextlib
import hmac
import importlib.util
import operator
import os
import resource
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mixcomm._bootstrap import exits, mpi, torch_store
from mixcomm._bootstrap.environment import RUN_MARKER, Placement, detect, with_master
from mixcomm._bootstrap.links import MAX_PENDING_CONNECTIONS, NetworkRoute
from mixcomm._bootstrap.listeners import Endpoints, Listeners, local_route
from mixcomm._bootstrap.mesh import Mesh
from mixcomm._bootstrap.store_gather import LINGER_SECONDS, StoreAllGather
from mixcomm._bootstrap.stores import DirectoryStore, Store
from mixcomm.errors import CommError
from mixcomm.settings import Settings

# Beside the links: listeners, the store, pending connections, shared memory.
_SPARE_DESCRIPTORS = MAX_PENDING_CONNECTIONS + 16
# Some containers allow a billion, and a child process may try to close each one.
_MOST_DESCRIPTORS = 1 << 20


@dataclass(frozen=True)
class BootstrapResult:
    rank: int
    size: int
    links: dict[int, socket.socket]  # Blocking, and the caller's to close.
    hosts: tuple[int, ...]  # Each rank's host, numbered by first appearance.
    started_by_mpi: bool
    launcher: str
    local_rank_hint: int | None
    address: str | None = None  # Ours on the links to other hosts,
    interface: str | None = None  # and the interface that has it.
    listeners: Sequence[socket.socket] = ()  # Those on the network, the caller's to close,
    endpoints: Sequence[Endpoints] = ()  # and where each rank's are.
    host_names: Sequence[str] = ()


def join(settings: Settings, store: Any = None) -> BootstrapResult:
    """Connect to the other ranks, through `store` if one is given: ours, or one of torch's."""
    if store is not None and not isinstance(store, Store):
        store = torch_store.TorchStore(store)
    placement = placement_of(settings)
    if store is not None:  # Its server is not ours, and its ranks need not be the launcher's.
        placement = replace(placement, is_first_on_master=None)
    alone = BootstrapResult(
        placement.rank,
        placement.size,
        {},
        (0,),
        placement.started_by_mpi,
        placement.launcher,
        placement.local_rank,
    )
    if placement.size == 1:
        return alone
    if placement.started_by_mpi or RUN_MARKER in os.environ:
        exits.install_excepthook()
    deadline = time.monotonic() + settings.timeout
    secret = os.fsencode(settings.secret or "")
    opened_store = store or open_store(placement, settings)
    # Ranks that the program numbered itself are not the launcher's.
    finished = exits.finished_ranks if placement.launcher in ("mixcomm run", "torchrun") else list
    all_gather = StoreAllGather(
        opened_store, placement.rank, placement.size, secret, settings.timeout, deadline, finished
    )
    with (
        contextlib.closing(all_gather),
        contextlib.closing(Bootstrap(all_gather, placement, settings)) as bootstrap,
    ):
        try:
            return bootstrap.run(alone, secret, deadline)
        except OSError as error:
            raise _setup_error(placement.rank, error) from error


class Bootstrap:
    """One rank's part in one `join`. It owns the listeners."""

    def __init__(
        self, all_gather: StoreAllGather, placement: Placement, settings: Settings
    ) -> None:
        self._all_gather = all_gather
        self._rank = placement.rank
        self._size = placement.size
        self._is_master = placement.is_master
        self._settings = settings
        self._listeners = Listeners(settings.interface)

    def run(self, result: BootstrapResult, secret: bytes, deadline: float) -> BootstrapResult:
        peer_infos = self._gather(self._listen_on_host)
        key = hmac.digest(secret, b"key" + peer_infos[0]["token"].encode(), "sha256")
        local = [local_route(info["socket"]) for info in peer_infos]
        hosts = find_hosts(local, self._gather)
        routes = {peer: [local[peer]] for peer in range(self._rank)}
        endpoints = self._listen_on_network(hosts) if any(hosts) else []
        for peer in routes:
            if hosts[peer] != hosts[self._rank]:
                routes[peer] = self._listeners.routes_to(endpoints[peer])
        mesh = Mesh(self._rank, self._size, key, self._listeners.sockets, routes, self._is_master)
        links = mesh.connect(self._settings.timeout, deadline, self._all_gather.close)
        used = Counter(s.getsockname()[0] for s in links.values() if s.family != socket.AF_UNIX)
        address = max(used, key=used.__getitem__, default=None)
        return replace(
            result,
            links=links,
            hosts=hosts,
            address=address,
            interface=self._listeners.interface_of(address),
            listeners=[s.dup() for s in self._listeners.sockets if s.family != socket.AF_UNIX],
            endpoints=endpoints,
            host_names=[info["host"] for info in peer_infos],
        )

    def close(self) -> None:
        self._listeners.close()

    def _gather(self, step: Callable[[], Any]) -> list[Any]:
        """Take a step on all ranks and return their results. If it fails on one, all raise."""
        try:
            result = step()
        except (OSError, ValueError) as error:
            result = _setup_error(self._rank, error)
        try:
            return self._all_gather.gather(result)
        except CommError:
            if self._is_master and self._rank != 0:  # The others have yet to read it in our store.
                time.sleep(LINGER_SECONDS)
            raise

    def _listen_on_host(self) -> dict[str, str]:
        reserve_descriptors(self._size + _SPARE_DESCRIPTORS)
        name = self._listeners.listen_on_host()
        return {"socket": name, "token": os.urandom(32).hex(), "host": socket.gethostname()}

    def _listen_on_network(self, hosts: Sequence[int]) -> list[Endpoints]:
        listeners = self._listeners
        offers = self._gather(lambda: [listeners.listen_on_network(), listeners.rates()])
        elsewhere = {host: rates for host, (_, rates) in zip(hosts, offers, strict=True)}
        del elsewhere[hosts[self._rank]]
        listeners.prefer_fastest(list(elsewhere.values()))
        return [endpoints for endpoints, _ in offers]


def placement_of(settings: Settings) -> Placement:
    if settings.rank is None and settings.size is None:
        return detect() or Placement(0, 1, "none")
    if settings.rank is None or settings.size is None:
        raise ValueError("give both rank and size, or neither")
    try:
        rank, size = operator.index(settings.rank), operator.index(settings.size)
    except TypeError:
        given = f"rank={settings.rank!r}, size={settings.size!r}"
        raise TypeError(f"{given}: expected integers") from None
    if not 0 <= rank < size:
        raise ValueError(f"rank={rank}, size={size}: expected 0 <= rank < size")
    try:
        launched = detect()
    except ValueError:  # The arguments overrule the variables, so those need not make sense.
        launched = None
    if launched and (launched.rank, launched.size) == (rank, size):
        return launched
    holds_port = launched is not None and launched.launcher_holds_port
    return with_master(Placement(rank, size, "none", launcher_holds_port=holds_port))


def open_store(placement: Placement, settings: Settings) -> Store:
    if settings.store is not None:
        return DirectoryStore(os.fsdecode(settings.store))
    if placement.master_addr and placement.master_port and importlib.util.find_spec("torch"):
        if placement.is_master and not placement.launcher_holds_port:
            return torch_store.TcpStoreServer(placement.master_port, placement.rank)
        return torch_store.TcpStoreClient(placement.master_addr, placement.master_port)
    if placement.started_by_mpi and importlib.util.find_spec("mpi4py"):
        return mpi.open_store(placement, settings.timeout)
    fixes = ["install mpi4py (pip install mpi4py)"] if placement.started_by_mpi else []
    unset = [("MASTER_ADDR", placement.master_addr), ("MASTER_PORT", placement.master_port)]
    names = " and ".join(name for name, value in unset if not value)
    fixes.append(f"set {names}" if names else "install torch (pip install torch)")
    fixes.append("name a directory that all ranks share with store= or MIXCOMM_STORE")
    raise ValueError(
        f"rank {placement.rank} of {placement.size} has no store through which to find the others: "
        + ", or ".join(fixes)
    )


def find_hosts(
    local: Sequence[NetworkRoute], gather: Callable[[Callable[[], int]], list[int]]
) -> tuple[int, ...]:
    """Each rank's host, from the way to its Unix socket. `gather` takes a step on all ranks."""
    firsts = gather(lambda: next(rank for rank, way in enumerate(local) if _is_reachable(way)))
    numbers = {first: index for index, first in enumerate(dict.fromkeys(firsts))}
    return tuple(numbers[first] for first in firsts)


def _is_reachable(route: NetworkRoute) -> bool:
    """Whether an abstract Unix socket is within reach, which is what sharing a host means."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(route.target)
        except BlockingIOError:
            return True  # Its backlog is full.
        except (ConnectionRefusedError, PermissionError):
            return False
        return True


def reserve_descriptors(count: int) -> None:
    """Raise the limit on open files as far as it goes, which must leave room for `count` more.

    Streams are opened on first use, and libraries open sockets of their own for each communicator.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/proc/self/fd"))
    if in_use + count > hard:
        raise OSError(
            f"it needs about {in_use + count} file descriptors and may open {hard}: raise "
            "`ulimit -n`, or close communicators that are no longer used"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_DESCRIPTORS)), hard))


def _setup_error(rank: int, cause: Exception) -> CommError:
    return CommError(f"init failed on rank {rank}: {cause}", [rank])
