"""The libraries that can be measured: which a request means, and starting them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import NamedTuple

from mixcomm._bootstrap.environment import Placement
from mixcomm._runtime.routing import Table
from mixcomm._tools.bench.contenders.base import Contender, UnsupportedError
from mixcomm._tools.bench.devices import Device
from mixcomm.settings import load_settings

_TORCH_BACKENDS = ("gloo", "nccl", "mpi", "ccl", "xccl")
_TORCH_DEFAULTS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}
_PEER_BACKENDS = {"torch": _TORCH_BACKENDS, "mpi4py": ("mpi",), "deepspeed": _TORCH_BACKENDS}


class Choice(NamedTuple):
    dist: str
    backend: str
    tcp_streams: int | None = None
    codec: str | None = None

    @property
    def needs_mpi(self) -> bool:
        if self.backend == "auto" and (tuning := load_settings().tuning):
            return "mpi" in Table.read(tuning).backends()
        return self.backend == "mpi"


def choose(dists: Sequence[str], backends: Sequence[str], device: str) -> list[Choice]:
    """Pair each library with those of `backends` that it has, or else with its default."""
    dists = ["mixcomm" if dist == "mcr_dl" else dist for dist in dists]
    offered = {dist: _backends_of(dist) for dist in dists}
    known = dict.fromkeys(name for names in offered.values() for name in names)
    for backend in backends:
        if backend not in known:
            raise ValueError(
                f"--backend {backend} is not a backend of {' or '.join(dists)}; "
                f"choose from {', '.join(known)}"
            )
    return [
        Choice(dist, backend)
        for dist, own in offered.items()
        for backend in [name for name in backends if name in own] or [_default(dist, device)]
    ]


def with_streams(choices: Sequence[Choice], counts: Sequence[int], device: str) -> list[Choice]:
    """Enter each choice that has TCP streams once for each count."""
    from mixcomm.backends.registry import BACKENDS

    entered = []
    for choice in choices:
        if choice.dist != "mixcomm" or choice.backend in ("mpi", "gloo"):
            entered.append(choice)
            continue
        on_nccl = device != "cpu" if choice.backend == "auto" else BACKENDS[choice.backend].gpu_only
        if on_nccl and len(counts) > 1:
            raise ValueError("NCCL reads its stream count once: give --tcp-streams one count a run")
        entered += [choice._replace(tcp_streams=count) for count in counts]
    if not any(choice.tcp_streams for choice in entered):
        raise ValueError(
            "--tcp-streams does not reach MPI, Gloo or other libraries: "
            "add mixcomm's --backend native or tcp"
        )
    return entered


def with_codecs(choices: Sequence[Choice], codecs: Sequence[str]) -> list[Choice]:
    """Enter each choice of mixcomm once more for each codec. "none" is the one already there."""
    from mixcomm.compress._codecs import CODECS

    lossy = [codec for codec in dict.fromkeys(codecs) if codec != "none"]
    if not lossy or not set(lossy) <= set(CODECS):
        raise ValueError(
            f"--compress {','.join(codecs)}: beside none, name one or more of {', '.join(CODECS)}"
        )
    ours = [choice for choice in choices if choice.dist == "mixcomm"]
    if not ours:
        raise ValueError("--compress is for mixcomm's own calls: add mixcomm to --dist")
    return [*choices, *(choice._replace(codec=codec) for choice in ours for codec in lossy)]


def _backends_of(dist: str) -> Sequence[str]:
    if dist == "mixcomm":
        from mixcomm.backends.registry import NAMES

        return ("auto", *NAMES)
    if dist not in _PEER_BACKENDS:
        raise ValueError(
            f"unknown --dist {dist!r}; choose from mixcomm, {', '.join(_PEER_BACKENDS)}"
        )
    if find_spec(dist) is None:
        raise ValueError(f"--dist {dist} is not installed: pip install {dist}")
    return _PEER_BACKENDS[dist]


def _default(dist: str, device: str) -> str:
    if dist == "mixcomm":
        if (backend := load_settings().backend) not in (known := _backends_of(dist)):
            raise ValueError(f"MIXCOMM_BACKEND={backend!r} is not one of {', '.join(known)}")
        return backend
    return "mpi" if dist == "mpi4py" else _TORCH_DEFAULTS[device]


@contextmanager
def started(
    choices: Sequence[Choice], device: Device, placement: Placement
) -> Iterator[tuple[list[Contender], list[str]]]:
    """The contenders that can run, and a note on each that cannot. Collective."""
    contenders, notes = [], []
    with ExitStack() as stack:
        for choice in choices:
            try:
                contenders.append(stack.enter_context(closing(_start(choice, device, placement))))
            except UnsupportedError as reason:
                notes.append(f"{choice.dist}/{choice.backend} is skipped: {reason}")
        if not contenders:
            raise ValueError(f"nothing can run: {'; '.join(notes)}")
        yield contenders, notes


def _start(choice: Choice, device: Device, placement: Placement) -> Contender:
    # Each library is imported only when asked for.
    if choice.codec:
        from mixcomm._tools.bench.contenders.compressed import Compressed

        return Compressed(choice.codec, choice.backend, device, choice.tcp_streams)
    if choice.dist == "mixcomm":
        from mixcomm._tools.bench.contenders.runtime import Runtime

        return Runtime(choice.backend, device, tcp_streams=choice.tcp_streams)
    if choice.dist == "mpi4py":
        from mixcomm._tools.bench.contenders.mpi import Mpi4py

        return Mpi4py(device, placement.size)
    if choice.dist == "deepspeed":
        from mixcomm._tools.bench.contenders.deep_speed import DeepSpeed

        return DeepSpeed(choice.backend, device, placement)
    from mixcomm._tools.bench.contenders.pytorch import Torch

    return Torch(choice.backend, device, placement)


@contextmanager
def closing(contender: Contender) -> Iterator[Contender]:
    try:
        yield contender
    except BaseException:
        contender.close(failed=True)
        raise
    contender.close(failed=False)
