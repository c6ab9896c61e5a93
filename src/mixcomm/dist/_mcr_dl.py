"""What MCR-DL's API, which is also `deepspeed.comm`'s, has beyond torch's."""

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from mixcomm.communicator import context_of
from mixcomm.dist._groups import AnyGroup, joined
from mixcomm.dist._starting import discover, init_process_group
from mixcomm.torch import communicator
from mixcomm.torch._collectives import alive

# mixcomm's log takes every call, and prints only in `log_summary`.
_FIXED_LOG_SETTINGS = {"prof_all": True, "prof_ops": [], "verbose": False, "debug": False}
_ENGINES = {"mcr_dl": "mixcomm.dist", "torch": "torch.distributed"}
_engine = "mcr_dl"


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Mapping[str, Any] | None = None,
    rank: int = -1,
    world_size: int = -1,
    use_mcr_dl: bool = False,
) -> None:
    """`init_process_group`, unless there is a default group already.

    "nccl" means torch's NCCL, or with `use_mcr_dl` NCCL itself.
    """
    logging = _wants_logging(config, {})
    backend = "torch-nccl" if dist_backend == "nccl" and not use_mcr_dl else dist_backend
    if dist.is_initialized():
        comm = communicator()
        context = context_of(comm)
        unmet = {
            "dist_backend": backend not in (None, "mixcomm", context.settings.backend),
            "timeout": timeout is not None and timeout.total_seconds() != context.group.timeout,
            "init_method": init_method is not None,
            "distributed_port": distributed_port is not None,
            "rank": rank not in (-1, comm.rank),
            "world_size": world_size not in (-1, comm.size),
        }
        if names := ", ".join(name for name, differs in unmet.items() if differs):
            warnings.warn(f"there is a default group already: too late for {names}", stacklevel=2)
    elif dist_init_required is False:
        raise RuntimeError("dist_init_required is False, but there is no default group yet")
    else:
        _suggest_port(distributed_port)
        if not auto_mpi_discovery:
            init_method = init_method or "env://"
        elif init_method is None and rank == world_size == -1:
            _discover(verbose, timeout)
        if dist_backend == "nccl":
            _choose_gpu()
        init_process_group(backend, init_method, timeout, world_size, rank)
    configure(enabled=logging)


def init_processes(
    dist_engine: str,
    dist_backend: str | None,
    world_size: int = -1,
    rank: int = -1,
    timeout: timedelta | None = None,
    init_method: str | None = None,
) -> None:
    """`init_distributed`, and choose the module that `get_distributed_engine` returns."""
    global _engine
    if dist_engine not in _ENGINES:
        raise ValueError(f"dist_engine={dist_engine!r} is not one of {', '.join(_ENGINES)}")
    init_distributed(
        dist_backend,
        timeout=timeout,
        init_method=init_method,
        rank=rank,
        world_size=world_size,
        use_mcr_dl=dist_engine == "mcr_dl",
    )
    _engine = dist_engine


def get_distributed_engine() -> ModuleType | None:
    return sys.modules[_ENGINES[_engine]] if dist.is_initialized() else None


def mpi_discovery(distributed_port: int | None = None, verbose: bool = True) -> None:
    """Set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT, where they are unset."""
    _suggest_port(distributed_port)
    _discover(verbose, None)


def _choose_gpu() -> None:
    """MCR-DL's benchmarks put their tensors on "cuda", and count on that being the rank's own."""
    local_rank = os.environ.get("LOCAL_RANK")
    is_chosen = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if local_rank and not is_chosen and (count := torch.cuda.device_count()):
        torch.cuda.set_device(int(local_rank) % count)


def _suggest_port(port: int | None) -> None:
    if port is not None:
        os.environ.setdefault("MASTER_PORT", str(port))


def _discover(verbose: bool, timeout: timedelta | None) -> None:
    if (found := discover(timeout)) and verbose:
        listed = " ".join(f"{name}={value}" for name, value in found.items())
        print(f"mixcomm.dist set {listed}", file=sys.stderr)


def get_world_group() -> dist.ProcessGroup:
    communicator()  # It raises unless there is one, on mixcomm.
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def get_local_rank() -> int:
    """The launcher's LOCAL_RANK, or else this rank's place among those on its host."""
    return int(os.environ.get("LOCAL_RANK") or communicator().local_rank)


def get_global_rank(group: AnyGroup = None, group_rank: int = 0) -> int:
    return dist.get_global_rank(get_world_group() if group is None else group, group_rank)


def get_all_ranks_from_group(group: AnyGroup = None) -> list[int]:
    return dist.get_process_group_ranks(get_world_group() if group is None else group)


def has_all_gather_into_tensor() -> bool:
    return True


def has_reduce_scatter_tensor() -> bool:
    return True


def has_all_reduce_coalesced() -> bool:
    return True


def has_coalescing_manager() -> bool:
    return False


class TorchBackend:
    """What scripts ask of MCR-DL's class of this name: which of torch's functions to call."""

    def __init__(self, *_args: Any, **_named: Any) -> None:
        raise TypeError('TorchBackend has no instances: call init_processes("torch", backend)')

    has_all_gather_into_tensor = staticmethod(has_all_gather_into_tensor)
    has_reduce_scatter_tensor = staticmethod(has_reduce_scatter_tensor)

    # A torch that has the newer names warns of the older.
    @staticmethod
    def get_all_gather_function() -> Callable[..., Any]:
        return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

    @staticmethod
    def get_reduce_scatter_function() -> Callable[..., Any]:
        return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def configure(
    mcr_dl_config: Mapping[str, Any] | None = None,
    enabled: bool | None = None,
    prof_all: bool | None = None,
    prof_ops: Sequence[str] | None = None,
    verbose: bool | None = None,
    debug: bool | None = None,
) -> None:
    """Turn the log of all groups on or off. The other settings can only be left as they are."""
    named = {"prof_all": prof_all, "prof_ops": prof_ops, "verbose": verbose, "debug": debug}
    if (logging := _wants_logging(mcr_dl_config, named | {"enabled": enabled})) is not None:
        get_world_group()
        for calls in alive:
            calls.comm.logging = logging


def log_summary(show_straggler: bool = False, group: AnyGroup = None) -> list[dict[str, Any]]:
    """Return the group's log, and print it on its first rank. All its ranks must call it."""
    if (calls := joined(group)) is None:
        return []
    return calls.comm.log_summary(show_straggler=show_straggler)


def _wants_logging(config: Mapping[str, Any] | None, named: dict[str, Any]) -> bool | None:
    if not isinstance(config, Mapping | None):
        raise TypeError(f"the config must be a dict, not {type(config).__name__}")
    settings = dict((config or {}).get("comms_logger", {}))
    settings |= {name: value for name, value in named.items() if value is not None}
    enabled = settings.pop("enabled", None)
    for name, value in settings.items():
        if name not in _FIXED_LOG_SETTINGS:
            raise ValueError(f"comms_logger has no setting {name!r}")
        if bool(value) != bool(_FIXED_LOG_SETTINGS[name]):
            raise ValueError(
                f"{name}={value!r} is not supported: the log takes every call, under its own "
                "name, and prints only in log_summary"
            )
    return None if enabled is None else bool(enabled)
