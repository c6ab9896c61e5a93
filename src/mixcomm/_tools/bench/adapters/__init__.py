"""The libraries that can be measured: which ones the flags name, and starting them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import NamedTuple

from mixcomm._bootstrap.environment import Placement
from mixcomm._runtime.routing import Table
from mixcomm._tools.bench.adapters.base import AgreedError, LibraryAdapter, UnsupportedError
from mixcomm._tools.bench.devices import Device
from mixcomm.settings import load_settings

_TORCH_BACKENDS = ("gloo", "nccl", "mpi", "ccl", "xccl")
_TORCH_DEFAULTS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}
_PEER_BACKENDS = {"torch": _TORCH_BACKENDS, "mpi4py": ("mpi",), "deepspeed": _TORCH_BACKENDS}


class AdapterSpec(NamedTuple):
    dist: str
    backend: str
    tcp_streams: int | None = None
    codec: str | None = None
    shared_tensors: bool = False

    @property
    def needs_mpi(self) -> bool:
        if self.backend == "auto" and (tuning := load_settings().tuning):
            return "mpi" in Table.read(tuning).backends()
        return self.backend == "mpi"


def choose(dists: Sequence[str], backends: Sequence[str], device: str) -> list[AdapterSpec]:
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
        AdapterSpec(dist, backend)
        for dist, own in offered.items()
        for backend in [name for name in backends if name in own] or [_default(dist, device)]
    ]


def with_streams(
    choices: Sequence[AdapterSpec], counts: Sequence[int], device: str
) -> list[AdapterSpec]:
    """List each choice that has TCP streams once for each count."""
    from mixcomm.backends.registry import BACKENDS

    expanded = []
    for choice in choices:
        if choice.dist != "mixcomm" or choice.backend in ("mpi", "gloo"):
            expanded.append(choice)
            continue
        on_nccl = (
            device != "cpu" if choice.backend == "auto" else BACKENDS[choice.backend].stream_ordered
        )
        if on_nccl and len(counts) > 1:
            raise ValueError("NCCL reads its stream count once: give --tcp-streams one count a run")
        expanded += [choice._replace(tcp_streams=count) for count in counts]
    if not any(choice.tcp_streams for choice in expanded):
        raise ValueError(
            "--tcp-streams does not reach MPI, Gloo or other libraries: "
            "add mixcomm's --backend native or tcp"
        )
    return expanded


def with_codecs(choices: Sequence[AdapterSpec], codecs: Sequence[str]) -> list[AdapterSpec]:
    """List each choice of mixcomm once more for each codec. "none" is the one already there."""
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


def with_shared_tensors(choices: Sequence[AdapterSpec], device: str) -> list[AdapterSpec]:
    """List each choice of mixcomm once more, on tensors from `comm.empty`."""
    if device != "cpu":
        raise ValueError(f"--shared-tensors are in host memory, so they cannot be on {device}")
    if any(choice.codec for choice in choices):
        raise ValueError("give either --shared-tensors or --compress")
    ours = [choice for choice in choices if choice.dist == "mixcomm"]
    if not ours:
        raise ValueError("only mixcomm has --shared-tensors: add mixcomm to --dist")
    return [*choices, *(choice._replace(shared_tensors=True) for choice in ours)]


def _backends_of(dist: str) -> Sequence[str]:
    if dist == "mixcomm":
        from mixcomm.backends.registry import BACKENDS

        return ("auto", *BACKENDS)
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
    choices: Sequence[AdapterSpec], device: Device, placement: Placement
) -> Iterator[tuple[list[LibraryAdapter], list[str]]]:
    """The adapters that can run, and a note on each that cannot. Collective."""
    adapters, notes = [], []
    with ExitStack() as stack:
        for choice in choices:
            try:
                adapters.append(stack.enter_context(closing(_start(choice, device, placement))))
            except UnsupportedError as reason:
                notes.append(f"{choice.dist}/{choice.backend} is skipped: {reason}")
        if not adapters:
            raise ValueError(f"nothing can run: {'; '.join(notes)}")
        yield adapters, notes


def _start(choice: AdapterSpec, device: Device, placement: Placement) -> LibraryAdapter:
    # Each library is imported only when asked for.
    if choice.codec:
        from mixcomm._tools.bench.adapters.compressed import CompressedAdapter

        return CompressedAdapter(choice.codec, choice.backend, device, choice.tcp_streams)
    if choice.shared_tensors:
        from mixcomm._tools.bench.adapters.runtime import SharedTensorAdapter

        return SharedTensorAdapter(choice.backend, device, choice.tcp_streams)
    if choice.dist == "mixcomm":
        from mixcomm._tools.bench.adapters.runtime import MixcommAdapter

        return MixcommAdapter(choice.backend, device, tcp_streams=choice.tcp_streams)
    if choice.dist == "mpi4py":
        from mixcomm._tools.bench.adapters.mpi import Mpi4pyAdapter

        return Mpi4pyAdapter(device, placement.size)
    if choice.dist == "deepspeed":
        from mixcomm._tools.bench.adapters.deep_speed import DeepSpeedAdapter

        return DeepSpeedAdapter(choice.backend, device, placement)
    from mixcomm._tools.bench.adapters.pytorch import TorchAdapter

    return TorchAdapter(choice.backend, device, placement)


@contextmanager
def closing(adapter: LibraryAdapter) -> Iterator[LibraryAdapter]:
    try:
        yield adapter
    except BaseException as error:
        adapter.close(failed=not isinstance(error, AgreedError))
        raise
    adapter.close(failed=False)
