"""The backends of one communicator: which all ranks have, and which have been started."""

from dataclasses import replace

from mixcomm import _core
from mixcomm._control import ControlPlane
from mixcomm._runtime.library import Library
from mixcomm.backends import native
from mixcomm.backends.registry import BACKENDS, probe
from mixcomm.errors import CommError, list_by_rank

WHY_NOT_MPI = "MPI cannot go on once a rank is lost; use native, tcp, gloo or NCCL"
_UNKNOWN = "it was not registered when this communicator was made"


class BackendSet:
    """It is made, and starts backends, within a collective's turn."""

    def __init__(self, control: ControlPlane, engine: _core.Engine) -> None:
        self._control = control
        self._engine = engine
        self.running: dict[str, _core.Backend] = {}
        self.libraries: dict[str, Library] = {}
        """Those of `running` that are written in Python."""
        self.offer = dict(control.offer or _find_backends())
        """This rank's number for each backend, or why it lacks it."""
        if control.settings.without_mpi:
            self.offer["mpi"] = WHY_NOT_MPI
        self._offers: list[dict[str, int | str]] = control.all_gather(self.offer)
        self.usable = tuple(name for name in BACKENDS if not self._problems(name))

    def require(self, name: str) -> None:
        """Raise, alike on all ranks, if any of them lacks the backend."""
        if name not in self.usable:
            problems = self._problems(name)
            message = f"backend {name!r} is not available on {list_by_rank(problems)}"
            raise CommError(message, problems)

    def start(self, name: str, device: int | None = None) -> _core.Backend:
        """A stream-ordered backend needs its `device`."""
        if name not in self.running:
            self.require(name)
            control = self._control
            if BACKENDS[name].library is None:
                self.running[name] = native.start(name, control, self._engine)
            else:
                control = replace(control, settings=replace(control.settings, device=device))
                self.libraries[name] = library = Library(name, control, self._engine)
                self.running[name] = library.core
        return self.running[name]

    def _problems(self, name: str) -> dict[int, str]:
        world_ranks = self._control.group.world_ranks
        offers = {r: o.get(name, _UNKNOWN) for r, o in zip(world_ranks, self._offers, strict=True)}
        missing = {rank: offer for rank, offer in offers.items() if isinstance(offer, str)}
        if missing or len(set(offers.values())) == 1:
            return missing
        odd = _core.outside_majority({rank: str(number) for rank, number in offers.items()})
        return dict.fromkeys(odd, "the ranks have registered their backends in different orders")


def _find_backends() -> dict[str, int | str]:
    return {b.name: BACKENDS[b.name].number if b.available else b.detail for b in probe()}
