"""`MIXCOMM_REPLACE`: a group that asks torch for one of its own backends gets mixcomm.

This runs at the end of `import torch`, which any of mixcomm's modules may have begun. So it must
not import one that needs torch until a group is made.
"""

import importlib
import os
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from typing import Any

from mixcomm import _torch_private as private
from mixcomm._bootstrap.environment import detect
from mixcomm._startup import init
from mixcomm.communicator import context_of
from mixcomm.settings import load_settings

_NAME = "mixcomm"
_LOOPBACK = "127.0.0.1"


def install(backends: str) -> None:
    names = load_settings({"MIXCOMM_REPLACE": backends}).replace
    if not _dist().is_available() or not private.has("new_group_helper", "world"):
        return
    importlib.import_module("mixcomm._old_torch").adapt()
    private.wrap("new_group_helper", partial(_new_group, names))
    private.wrap("rendezvous", _rendezvous)
    if "mpi" in names and private.has("mpi_available"):
        private.assign("mpi_available", True)


def _new_group(
    names: tuple[str, ...], proceed: Callable[[], Any], arguments: dict[str, Any]
) -> Any:
    """All of torch's ways to make a group lead here, also on the ranks that it leaves out."""
    dist, asked = _dist(), arguments["backend"]
    config = dist.BackendConfig(asked)
    by_device = config.get_device_backend_map()
    if not (replaced := [name for name in names if name in by_device.values()]):
        return proceed()
    importlib.import_module("mixcomm.torch")
    pairs = [f"{device}:{_NAME if name in names else name}" for device, name in by_device.items()]
    is_whole = set(by_device.values()) <= set(names)
    arguments["backend"] = _NAME if is_whole else ",".join(pairs)
    if arguments["group_size"] == -1:  # torch leaves it to MPI to number the ranks.
        found = _meet(arguments["timeout"])
        arguments["store"], arguments["group_rank"], arguments["group_size"] = found
    if arguments["backend_options"] is not None and is_whole:
        if "nccl" in replaced:  # Gloo and MPI have no use for them either.
            warnings.warn("mixcomm replaces nccl, and does not apply its pg_options", stacklevel=2)
        arguments["backend_options"] = None
    if is_whole and replaced == ["gloo"]:
        arguments["device_id"] = None  # Groups inherit it, but Gloo's are for the CPU: no NCCL.
    is_default = asked == "nccl" and arguments["timeout"] == dist.constants.default_pg_nccl_timeout
    if is_default and os.environ.get("MIXCOMM_TIMEOUT"):
        arguments["timeout"] = dist.default_pg_timeout  # the one that gives way to the variable
    if (dist.get_rank() if dist.is_initialized() else arguments["group_rank"]) == 0:
        _announce(names)
    group, store = proceed()
    if isinstance(group, dist.ProcessGroup):
        # Scripts and frameworks compare the name with the one that they gave.
        private.world.pg_map[group] = asked, store
        private.world.pg_backend_config[group] = str(config)
        lookup = importlib.import_module("mixcomm.torch._lookup")
        collectives = lookup.collectives_of(group)
        collectives.replaces = set(replaced)
        collectives.pairs.always = "nccl" in replaced and arguments["device_id"] is None
    return group, store


@cache
def _announce(names: tuple[str, ...]) -> None:
    print(f"mixcomm: carrying torch's {' and '.join(names)} groups", file=sys.stderr, flush=True)


def _rendezvous(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """torch's `env://` fails where the launcher sets variables of its own, as mpirun does."""
    numbers = {"RANK": arguments["rank"], "WORLD_SIZE": arguments["world_size"]}
    needed = ["MASTER_ADDR", "MASTER_PORT", *(name for name in numbers if numbers[name] == -1)]
    if arguments["url"] != "env://" or all(map(os.environ.get, needed)) or not (place := detect()):
        return proceed()
    if numbers["RANK"] not in (-1, place.rank) or numbers["WORLD_SIZE"] not in (-1, place.size):
        return proceed()
    return iter([_meet(arguments["kwargs"].get("timeout", _dist().default_pg_timeout))])


def _meet(timeout: timedelta) -> tuple[Any, int, int]:
    """A store of all the launcher's ranks, this one's number, and their count."""
    open_store = partial(_dist().TCPStore, timeout=timeout, wait_for_workers=False)
    with init(backend="native", timeout=timeout) as comm:
        context = context_of(comm)
        server = open_store(_LOOPBACK, 0, is_master=True) if comm.rank == 0 else None
        mine = [context.control.address or _LOOPBACK, server and server.port]
        address, port = context.all_gather(mine)[0]
        return server or open_store(address, port), comm.rank, comm.size


def _dist() -> Any:
    return importlib.import_module("torch.distributed")
