"""`init`: from a process that a launcher started to a working Communicator."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from typing import Any

from mixcomm import _bootstrap, _core, _switch_notices
from mixcomm._bootstrap.listeners import route_of
from mixcomm._cgroups import cpu_quotas, is_short_of_quota
from mixcomm._control import ControlPlane, require_same
from mixcomm._runtime.context import start
from mixcomm._runtime.routing import Table
from mixcomm._runtime.routing.mpi_choice import why_not_mpi
from mixcomm._runtime.routing.table import layout_of
from mixcomm._tracing.writer import start_trace
from mixcomm.backends.registry import check_name
from mixcomm.communicator import Communicator
from mixcomm.settings import Settings, load_settings


def init(
    *,
    backend: str | None = None,
    backends: Iterable[str] | None = None,
    timeout: float | timedelta | None = None,
    heartbeat_timeout: float | timedelta | None = None,
    rank: int | None = None,
    size: int | None = None,
    store: str | os.PathLike[str] | None = None,
    secret: str | None = None,
    tcp_streams: int | None = None,
    interface: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
    log: bool | None = None,
    trace: str | os.PathLike[str] | None = None,
    check: bool | None = None,
    device: Any = None,
) -> Communicator:
    """Meet the job's other ranks and return a new communicator of them all.

    A process that no launcher started is a group of one. A setting that is not given is taken
    from its `MIXCOMM_*` variable. `device` names this rank's GPU, such as "cuda:1".
    """
    settings = load_settings(
        backend=backend,
        backends=backends,
        timeout=timeout,
        heartbeat_timeout=heartbeat_timeout,
        rank=rank,
        size=size,
        store=store,
        secret=secret,
        tcp_streams=tcp_streams,
        interface=interface,
        tuning=tuning,
        log=log,
        trace=trace,
        check=check,
        device=device,
    )
    return connect(settings)


def connect(settings: Settings, store: Any = None) -> Communicator:
    """`init` with its settings read. Ranks meet in `store`, if given one."""
    for name in (settings.backend, *settings.backends):
        check_name(name)
    member = _bootstrap.join(settings, store)
    routes = tuple(route_of(member.links.get(peer)) for peer in range(member.size))
    sockets = [
        -1 if peer == member.rank else member.links[peer].detach() for peer in range(member.size)
    ]
    group = _core.Group.world(sockets, member.rank, settings.timeout)
    for listener in member.listeners:
        group.hold_listener(listener.detach())
    for peer, endpoints in enumerate(member.endpoints):
        group.note_host(peer, member.host_names[peer], endpoints)
    control = ControlPlane(group, member.hosts, routes, settings, member.address, member.interface)

    table_problem, summarize = None, False

    def prepare() -> tuple[ControlPlane, Table | None]:
        nonlocal table_problem, summarize
        table, table_problem = _share_table(control, settings)
        streams = _agree_on_streams(control, settings, table)
        _agree_on_compression(control, settings)
        # What any rank turns on holds for all, since it takes all of them.
        switches = control.all_gather([settings.log, settings.summarize, settings.check])
        log, summarize, check = map(any, zip(*switches, strict=True))
        agreed = replace(count_cores(control), tcp_streams=streams, checking=check)
        agreed = replace(agreed, why_not_mpi=why_not_mpi(control))
        group.set_logging(log)
        return start_trace(agreed, settings.trace), table

    context = start(group, prepare)
    context.final_summary.is_due = summarize
    comm = Communicator(context)
    if table_problem:  # Raised within the call, it would reach slower ranks as this one's failure.
        comm.close()
        raise ValueError(table_problem)
    if settings.compress:
        _switch_notices.note_rank(settings.compress, member.rank, member.size)
    if (reason := context.dispatcher.router.set_aside) and member.rank == 0:
        warnings.warn(f"the tuning table {settings.tuning} is not used: {reason}", stacklevel=3)
    return comm


def _agree_on_streams(control: ControlPlane, settings: Settings, table: Table | None) -> int:
    tuned = table.tcp_streams if table and table.layout == layout_of(control.hosts) else None
    counts: list[int] = control.all_gather(settings.tcp_streams or tuned or control.tcp_streams)
    advice = ": give all the same tcp_streams or MIXCOMM_TCP_STREAMS"
    require_same(dict(enumerate(map(str, counts))), "the number of TCP streams", advice)
    return counts[0]


def _agree_on_compression(control: ControlPlane, settings: Settings) -> None:
    values = control.all_gather(str(settings.compress or "off"))
    require_same(dict(enumerate(values)), "MIXCOMM_COMPRESS", ": give all the same value")


def count_cores(control: ControlPlane) -> ControlPlane:
    # A launcher may bind each rank to a core of its own, so one rank's mask does not tell.
    mine = sorted(os.sched_getaffinity(0)), cpu_quotas()
    masks, quotas = zip(*control.all_gather(mine), strict=True)
    if is_short_of_quota(control.group.rank, quotas, masks):
        _core.spare_cpu_quota()
    here = control.hosts[control.group.rank]
    local = [mask for mask, host in zip(masks, control.hosts, strict=True) if host == here]
    return replace(control, oversubscribed=len(local) > len(set().union(*local)))


def _share_table(control: ControlPlane, settings: Settings) -> tuple[Table | None, str | None]:
    """Rank 0's table, or why it cannot be read: the file need not exist anywhere else."""
    document = problem = None
    if control.group.rank == 0 and settings.tuning:
        try:
            document = replace(Table.read(settings.tuning), meta={}).to_json()
        except ValueError as error:
            problem = str(error)
    document, problem = control.all_gather([document, problem])[0]
    return None if document is None else Table.from_json(document), problem
