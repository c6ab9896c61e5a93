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
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mixcomm._bootstrap import exits, interfaces, mpi, torch_store
from mixcomm._bootstrap.environment import RUN_MARKER, Placement, detect, with_master
from mixcomm._bootstrap.mesh import MAX_STRANGERS, Mesh, Route
from mixcomm._bootstrap.store_gather import RollCall
from mixcomm._bootstrap.stores import DirectoryStore, Store
from mixcomm.errors import CommError
from mixcomm.settings import Settings

# Beside the links: listeners, the store, connections from strangers, shared memory.
_SPARE_DESCRIPTORS = MAX_STRANGERS + 16


@dataclass(frozen=True)
class Membership:
    rank: int
    size: int
    links: dict[int, socket.socket]  # Blocking, and the caller's to close.
    hosts: tuple[int, ...]  # Each rank's host, numbered by first appearance.
    started_by_mpi: bool
    launcher: str
    local_rank_hint: int | None
    address: str | None = None  # Ours on the links to other hosts,
    interface: str | None = None  # and the interface that has it.


def join(settings: Settings, store: Any = None) -> Membership:
    """Meet the other ranks, in the `torch.distributed` store `store` if one is given."""
    place = _place(settings)
    alone = Membership(
        place.rank, place.size, {}, (0,), place.started_by_mpi, place.launcher, place.local_rank
    )
    if place.size == 1:
        return alone
    if place.started_by_mpi or RUN_MARKER in os.environ:
        exits.watch_uncaught_exceptions()
    deadline = time.monotonic() + settings.timeout
    secret = os.fsencode(settings.secret or "")
    meeting_place = _open_store(place, settings, store)
    # Ranks that the program numbered itself are not the launcher's.
    finished = exits.finished_ranks if place.launcher == "mixcomm run" else list
    roll = RollCall(
        meeting_place, place.rank, place.size, secret, settings.timeout, deadline, finished
    )
    with contextlib.closing(roll), contextlib.closing(_Meeting(roll, place, settings)) as meeting:
        try:
            return meeting.hold(alone, secret, deadline)
        except OSError as error:
            raise _setup_error(place.rank, error) from error


class _Meeting:
    """One rank's part in one `join`. It owns the listeners."""

    def __init__(self, roll: RollCall, place: Placement, settings: Settings) -> None:
        self._roll = roll
        self._rank = place.rank
        self._size = place.size
        self._settings = settings
        self._listeners: list[socket.socket] = []
        self._addresses: list[interfaces.Address] = []

    def hold(self, member: Membership, secret: bytes, deadline: float) -> Membership:
        cards = self._gather(self._listen_on_host)
        key = hmac.digest(secret, b"key" + cards[0]["token"].encode(), "sha256")
        names = ["\0" + card["socket"] for card in cards]
        firsts = self._gather(lambda: next(r for r, name in enumerate(names) if _answers(name)))
        numbers = {first: index for index, first in enumerate(dict.fromkeys(firsts))}
        hosts = tuple(numbers[first] for first in firsts)
        routes = {peer: [Route(socket.AF_UNIX, names[peer])] for peer in range(self._rank)}
        if len(numbers) > 1:
            endpoints = self._gather(self._listen_on_network)
            for peer in routes:
                if hosts[peer] != hosts[self._rank]:
                    routes[peer] = interfaces.routes_to(
                        endpoints[peer], self._addresses, pin_source=bool(self._settings.interface)
                    )
        mesh = Mesh(self._rank, self._size, key, self._listeners, routes)
        links = mesh.connect(self._settings.timeout, deadline, self._roll.close)
        used = Counter(s.getsockname()[0] for s in links.values() if s.family != socket.AF_UNIX)
        address = max(used, key=used.__getitem__, default=None)
        interface = next((a.interface for a in self._addresses if a.ip == address), None)
        return replace(member, links=links, hosts=hosts, address=address, interface=interface)

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()

    def _gather(self, step: Callable[[], Any]) -> list[Any]:
        """Take a step on all ranks and return their results. If it fails on one, all raise."""
        try:
            result = step()
        except (OSError, ValueError) as error:
            result = _setup_error(self._rank, error)
        return self._roll.gather(result)

    def _listen_on_host(self) -> dict[str, str]:
        # A peer on another host may be dialled over several routes at once.
        reserve_descriptors(self._size + _SPARE_DESCRIPTORS, 3 * (self._size + _SPARE_DESCRIPTORS))
        if self._settings.interface:  # A wrong setting should not wait for the second host.
            interfaces.select(interfaces.local_addresses(), self._settings.interface)
        # Anyone on the host can list abstract sockets, so the name and the token are unrelated.
        name = f"mixcomm-{os.urandom(16).hex()}"
        self._listen(socket.AF_UNIX, "\0" + name)
        return {"socket": name, "token": os.urandom(32).hex()}

    def _listen_on_network(self) -> list[tuple[str, int]]:
        endpoints = []
        for address in interfaces.select(interfaces.local_addresses(), self._settings.interface):
            with contextlib.suppress(OSError):  # An IPv6 address may still be tentative.
                endpoints.append(self._listen(address.family, (address.ip, 0)).getsockname()[:2])
                self._addresses.append(address)
        if not endpoints:
            raise OSError("it cannot listen on any network address")
        return endpoints

    def _listen(self, family: int, address: str | tuple[str, int]) -> socket.socket:
        listener = socket.socket(family)
        try:
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
        except OSError:
            listener.close()
            raise
        self._listeners.append(listener)
        return listener


def _place(settings: Settings) -> Placement:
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


def _open_store(place: Placement, settings: Settings, given: Any) -> Store:
    if given is not None:
        return torch_store.TorchStore(given)
    if settings.store is not None:
        return DirectoryStore(os.fsdecode(settings.store))
    if place.master_addr and place.master_port and importlib.util.find_spec("torch"):
        if place.rank == 0 and not place.launcher_holds_port:
            return torch_store.TcpStoreServer(place.master_port)
        return torch_store.TcpStoreClient(place.master_addr, place.master_port)
    if place.started_by_mpi and importlib.util.find_spec("mpi4py"):
        return mpi.open_store(place, settings.timeout)
    remedies = ["install mpi4py (pip install mpi4py)"] if place.started_by_mpi else []
    unset = [("MASTER_ADDR", place.master_addr), ("MASTER_PORT", place.master_port)]
    names = " and ".join(name for name, value in unset if not value)
    remedies.append(f"set {names}" if names else "install torch (pip install torch)")
    remedies.append("name a directory that all ranks share with store= or MIXCOMM_STORE")
    raise ValueError(
        f"rank {place.rank} of {place.size} has nowhere to meet the others: "
        + ", or ".join(remedies)
    )


def _answers(name: str) -> bool:
    """Whether an abstract Unix socket is within reach, which is what sharing a host means."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(name)
        except BlockingIOError:
            return True  # Its backlog is full.
        except (ConnectionRefusedError, PermissionError):
            return False
        return True


def reserve_descriptors(count: int, wanted: int) -> None:
    """Make room under the limit on open files for `wanted` more, and at least for `count`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/proc/self/fd"))
    if in_use + count > hard:
        raise OSError(
            f"it needs about {in_use + count} file descriptors and may open {hard}: raise "
            "`ulimit -n`, or close communicators that are no longer used"
        )
    if (comfortable := min(in_use + wanted, hard)) > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (comfortable, hard))


def _setup_error(rank: int, cause: Exception) -> CommError:
    return CommError(f"init failed on rank {rank}: {cause}", [rank])
