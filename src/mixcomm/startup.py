"""`init`: from a process that a launcher started to a working Communicator."""

import os
from collections.abc import Iterable

from mixcomm import _core, launch
from mixcomm.backends import check_name
from mixcomm.communicator import Communicator, start
from mixcomm.control import Control
from mixcomm.errors import CommError
from mixcomm.settings import load_settings


def init(
    *,
    backend: str | None = None,
    backends: Iterable[str] | None = None,
    timeout: float | None = None,
    rank: int | None = None,
    size: int | None = None,
    store: str | os.PathLike[str] | None = None,
    secret: str | None = None,
    interface: str | None = None,
) -> Communicator:
    """Meet the job's other ranks and return a new communicator of them all.

    A process that no launcher started is a group of one. A setting that is not given is taken
    from its `MIXCOMM_*` variable.
    """
    if isinstance(backends, str):
        backends = [backends]
    settings = load_settings(
        backend=backend,
        backends=None if backends is None else tuple(backends),
        timeout=timeout,
        rank=rank,
        size=size,
        store=store,
        secret=secret,
        interface=interface,
    )
    for name in (settings.backend, *settings.backends):
        check_name(name)
    member = launch.join(settings)
    sockets = [
        -1 if peer == member.rank else member.links[peer].detach() for peer in range(member.size)
    ]
    group = _core.Group.world(sockets, member.rank, settings.timeout)

    def locate() -> Control:
        if len(set(member.hosts)) > 1:
            raise CommError("the job spans hosts, but `native` needs all ranks on one")
        # A launcher may bind each rank to a core of its own, so one rank's mask does not tell.
        masks = Control(group, member.hosts).gather(sorted(os.sched_getaffinity(0)))
        here = member.hosts[member.rank]
        local = [mask for mask, host in zip(masks, member.hosts, strict=True) if host == here]
        return Control(group, member.hosts, crowded=len(local) > len(set().union(*local)))

    return start(group, locate, settings)
