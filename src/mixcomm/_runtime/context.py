"""What lies behind a Communicator. The fronts reach the runtime through this alone."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from mixcomm import _core
from mixcomm._control import ControlPlane
from mixcomm._runtime.dispatch import Dispatcher
from mixcomm._runtime.routing import Table
from mixcomm._tracing.final_summary import FinalSummary
from mixcomm.backends._common import shared_memory
from mixcomm.errors import CommError

_T = TypeVar("_T")
Prepare = Callable[[], tuple[ControlPlane, Table | None]]


class Context:
    """One group's engine, control plane and backends. `start` makes it."""

    def __init__(self, control: ControlPlane, engine: _core.Engine, table: Table | None) -> None:
        self.control = control
        self.engine = engine
        self.table = table
        self.group = control.group
        self.settings = control.settings
        self.queue = engine.queue
        self.dispatcher = Dispatcher(control, engine, table)
        if control.checking:
            engine.check_library_calls()
        self._adopted: list[Context] = []
        self._side_queues: list[_core.Queue] = []
        self._closing = contextlib.ExitStack()
        self.final_summary = FinalSummary(self.group)
        self._closing.callback(engine.close, self.final_summary.report)

    def all_gather(self, value: Any) -> list[Any]:
        """A collective that needs no backend: every rank's `value`, which must fit in JSON."""
        call = _core.Call("barrier")
        return self.engine.run_body(call, "none", lambda: self.control.all_gather(value))

    def run_together(self, steps: Callable[[], _T]) -> _T:
        """Make the blocking calls of `steps` with nothing between them, not even a handler's."""
        self.engine.refuse_if_unusable()
        return self.queue.run(steps)

    def allocate(self, nbytes: int) -> Any:
        """A collective: an array of bytes that the host's other ranks map."""

        def in_turn() -> Any:
            backend = cast(_core.Native, self.dispatcher.backends.start("native"))
            return shared_memory.allocate(self.control, backend.heaps, nbytes)

        return self.engine.run_body(_core.Call("empty"), "none", in_turn)

    def start_gpu_backends(self, device: int) -> None:
        """A collective: start on `device` what GPU tensors need, so that a send can be next."""
        if not (names := self.dispatcher.gpu_backends()):
            return

        def in_turn() -> None:
            for name in names:
                self.dispatcher.gpu.start(name, device)

        with self.keeping_place("init"):
            for name in names:
                self.dispatcher.choose(name, "pt2pt", device, None)
        self.engine.run_body(_core.Call("init"), "none", in_turn, inline=True)

    def split(self, color: int | None, key: int) -> "Context | None":
        return self.run_together(lambda: self._split(color, key))

    def _split(self, color: int | None, key: int) -> "Context | None":
        child: ControlPlane | None = None

        def form_group() -> None:
            nonlocal child
            entries = self.control.all_gather([color, key, secrets.randbits(63) + 1])
            members = [rank for rank, entry in enumerate(entries) if entry[0] == color]
            members.sort(key=lambda rank: entries[rank][1])
            if color is not None:
                child = self.control.child(entries[members[0]][2], members)
            self.control.all_gather(None)

        try:
            self.engine.run_body(_core.Call("split"), "none", form_group)
        except BaseException as error:
            if child:  # Peers that have got further wait for this rank there.
                pass_on(child.group, error)
            raise
        return (
            None
            if (control := child) is None
            else start(control.group, lambda: (control, self.table))
        )

    def adopt(self, child: "Context") -> None:
        """Make a communicator from `split` part of this one: they fail and close together."""
        child.group.link_to(self.group)
        self._adopted.append(child)
        self.on_close(child.close)

    def set_timeout(self, seconds: float) -> None:
        """For this rank, and also for the calls in flight."""
        for context in (self, *self._adopted):
            context.group.timeout = seconds

    def add_queue(self, child: "Context") -> _core.Queue:
        """A second order, for tasks that make calls on adopted communicators, `child` first."""
        self._side_queues.append(queue := _core.Queue.create(child.group))
        return queue

    def on_close(self, callback: Callable[[], object]) -> None:
        """It runs once no task is in flight."""
        self._closing.callback(callback)

    @contextlib.contextmanager
    def keeping_place(self, op: str) -> Iterator[None]:
        """For several steps that stand for one collective.

        If one raises, the peers' next step must not be paired with this rank's next call.
        """
        rejections = self.engine.rejections_here()
        try:
            yield
        except CommError:
            raise
        except Exception:
            if self.engine.rejections_here() == rejections:
                self.engine.reject(op)
            raise
        except BaseException:
            self.group.abort(f"was interrupted in {op}")
            raise

    def fail(self, error: CommError) -> None:
        """Make `error` the group's failure on all ranks, unless it has one."""
        self.group.fail(error)

    def abandon_calls(self, error: BaseException) -> None:
        """For a rank that is going down with `error`: its unfinished calls must not hold it up."""
        if isinstance(error, CommError) and error.ranks:
            pass_on(self.group, error)
        elif not (self.engine.is_idle() and all(queue.is_idle for queue in self._side_queues)):
            self.group.abort(f"raised {type(error).__name__} with calls unfinished")

    def is_running_here(self) -> bool:
        """Whether this thread is within one of the calls, as a callback or a signal handler is."""
        return any(queue.is_running_here for queue in (self.queue, *self._side_queues))

    def close(self) -> None:
        """Finish the calls in flight. It raises if one failed and nothing has said so yet."""
        with self._closing.pop_all():
            self.drain()

    def drain(self) -> None:
        """Wait for the calls in flight, and for callbacks, which may still make calls."""
        for queue in (self.queue, *self._side_queues):
            queue.drain(closing=True)


def start(group: _core.Group, prepare: Prepare) -> Context:
    """Make the context of a new group, as that group's first collective."""
    engine = _core.Engine.create(group)
    try:
        return start_on(engine, prepare)
    except BaseException:
        engine.close()
        raise


def start_on(engine: _core.Engine, prepare: Prepare) -> Context:
    """The same, but a failure leaves the group open."""

    def make() -> Context:
        control, table = prepare()
        return Context(control, engine, table)

    return engine.run_body(_core.Call("init"), "none", make, inline=True)


def pass_on(group: _core.Group, error: BaseException) -> None:
    """Peers that wait for this rank in `group` should blame the cause, and not its first victim."""
    if isinstance(error, CommError) and error.ranks:
        me = group.world_ranks[group.rank]
        group.fail(error, f"rank {me} gave up after an error on another communicator: ", seen=True)
    else:
        group.abort(f"raised {type(error).__name__}")
