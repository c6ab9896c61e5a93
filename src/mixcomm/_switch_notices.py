"""What `MIXCOMM_COMPRESS` tells the user: each thing once, on rank 0's stderr.

`watch` runs at the end of `import torch`, also in launchers and workers, which must stay quiet.
"""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from mixcomm import _torch_private as private
from mixcomm._bootstrap.environment import detect
from mixcomm.settings import REPLACEABLE, Compression, load_settings


@dataclass
class _Job:
    setting: Compression | None = None
    pid: int | None = None
    """That of the process that joined a group. What it forks is no rank."""
    rank: int = 0
    size: int = 1
    torch_backends: list[str] | None = None
    """Those of torch's default group that `MIXCOMM_REPLACE` could replace."""
    has_own_group: bool = False
    has_compressed: bool = False
    why_left_alone: str | None = None


_job = _Job()


def watch(value: str) -> None:
    """For a script that may never come near mixcomm."""
    if not sys.modules["torch"].distributed.is_available():
        return
    private.wrap("new_group_helper", _note_torch_group)
    # An error here would break `import torch`, so it is left to the first group.
    with contextlib.suppress(ValueError):
        _job.setting = load_settings({"MIXCOMM_COMPRESS": value}).compress
    if _job.setting:
        atexit.register(_say_if_unused)


def note_rank(setting: Compression, rank: int, size: int) -> None:
    """A process's first group is its job."""
    _job.setting = setting
    if _job.pid == os.getpid():
        return
    _job.pid, _job.rank, _job.size = os.getpid(), rank, size
    atexit.register(_say_if_unused)
    if _is_multiprocessing_child():  # One that was forked runs no exit handlers but these.
        sys.modules["multiprocessing"].util.Finalize(None, _say_if_unused, exitpriority=0)


def note_own_group() -> None:
    _job.has_own_group = True


def say_compressed(what: str) -> None:
    _job.has_compressed = True
    _say(f"compressing {what}")


def say_left_alone(kind: str, reason: str) -> None:
    _job.why_left_alone = reason
    _say(f"MIXCOMM_COMPRESS leaves one {kind} model as it is: {reason}")


def _note_torch_group(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    load_settings({"MIXCOMM_COMPRESS": os.environ.get("MIXCOMM_COMPRESS", "")})
    config = str(sys.modules["torch"].distributed.BackendConfig(arguments["backend"]))
    group, store = proceed()
    if _job.torch_backends is None and _job.setting:
        _job.torch_backends = [name for name in REPLACEABLE if name in config]
        note_rank(_job.setting, group.rank(), group.size())
    return group, store


def _say_if_unused() -> None:
    is_rank = _job.pid == os.getpid() or (_job.pid is None and _has_trained_alone())
    has_failed = hasattr(sys, "last_value")
    if is_rank and not (_job.has_compressed or has_failed):
        _say(f"nothing was compressed by MIXCOMM_COMPRESS={_job.setting}: {_likely_reason()}")


def _likely_reason() -> str:
    if _job.pid is None:
        return "the script ran as one rank, with no process group"
    if _job.size == 1:
        return "the job had only one rank"
    if _job.torch_backends and not _job.has_own_group:
        names = ",".join(_job.torch_backends)
        return f"none of torch's process groups was mixcomm's, so add MIXCOMM_REPLACE={names}"
    return _job.why_left_alone or "no DDP or FSDP2 model ran on a group of mixcomm's"


def _has_trained_alone() -> bool:
    """A launcher or a helper joins no group either, but it builds no autograd graph."""
    # A parent that has spawned its ranks may go on to evaluate their model.
    has_spawned = "multiprocessing.popen_spawn_posix" in sys.modules
    if has_spawned or _is_multiprocessing_child() or not private.has("autograd_nodes"):
        return False
    return private.autograd_nodes() > 0 and not ((place := detect()) and place.rank)


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


@cache
def _say(text: str) -> None:
    if _job.rank == 0:
        print(f"mixcomm: {text}\n", end="", file=sys.stderr, flush=True)
