"""Passes the user's network settings on to NCCL, unless it has been given its own."""

import contextlib
import os
from pathlib import Path

from mixcomm._bootstrap import interfaces
from mixcomm.settings import Settings

# NCCL spreads a connection's sockets over threads, and each connection has threads of its own.
_MOST_THREADS = 4
_SYSTEM_FILE = "/etc/nccl.conf"


def configure(settings: Settings, interface_in_use: str | None) -> None:
    """`interface_in_use` is that of the links to other hosts, if there are any."""
    if settings.interface:
        name = interface_in_use or _first_allowed(settings.interface)
        # Without the "=", NCCL takes the name as a prefix: eth1 would match eth10.
        _set_unless_given({"NCCL_SOCKET_IFNAME": f"={name}"})
    if streams := settings.tcp_streams:
        threads = max(count for count in range(1, _MOST_THREADS + 1) if streams % count == 0)
        _set_unless_given(
            {"NCCL_SOCKET_NTHREADS": str(threads), "NCCL_NSOCKS_PERTHREAD": str(streams // threads)}
        )


def _first_allowed(setting: str) -> str:
    return interfaces.select(interfaces.local_addresses(), setting)[0].interface


def _set_unless_given(variables: dict[str, str]) -> None:
    """All or none, since they have a meaning only together."""
    given = {name for name, value in os.environ.items() if value} | _names_in_files()
    if given.isdisjoint(variables):
        os.environ.update(variables)


def _names_in_files() -> set[str]:
    """NCCL also reads these files, and would let a variable of ours overrule them."""
    own_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    lines = []
    for path in (own_file, _SYSTEM_FILE):
        with contextlib.suppress(OSError):
            lines += Path(path).read_text(errors="replace").splitlines()
    return {line.partition("=")[0] for line in lines if "=" in line}
