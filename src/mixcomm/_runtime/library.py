"""Puts a library under a communicator's engine, and its failures under the group's diagnosis."""

import signal
from collections.abc import Callable

from mixcomm import _core
from mixcomm._control import ControlPlane
from mixcomm._runtime.plans import Plan, make_plan
from mixcomm._runtime.transfers import Postman, report_failure
from mixcomm.backends._common.memory import Bytes
from mixcomm.backends.base import Library
from mixcomm.errors import CommError

# Seconds. A library's error in a collective often stems from a mismatch, and this rank need not be
# the odd one. The watchdog takes up to this long to say who is, if it has to wait for latecomers.
_DIAGNOSIS_TIME = 3.0


def start(
    name: str, find: Callable[[], type[Library]], control: ControlPlane, engine: _core.Engine
) -> "Adapter":
    """Connect all ranks, within a collective's turn. A refusal to load leaves the group usable."""
    group = control.group
    for step in (lambda: find().check(control), lambda: find().load(control)):
        control.run_on_all(f"starting {name}", step)
    kind = find()
    if not kind.cancellable and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _core.count_interrupts()
    try:
        group.set_uncancellable(True)  # Gloo too would wait out the timeout for a lost peer.
        library = kind(control)
    except Exception as error:
        report_failure(group, kind.name, error)
        group.check()
        raise
    finally:
        group.set_uncancellable(False)
    return Adapter(library, engine)


class Adapter:
    """The engine calls `plan`, `is_idle`, `stop_receiving`, `flush` and `stop`.

    Where they raise a `CommError`, it raises the group's failure instead.
    """

    def __init__(self, library: Library, engine: _core.Engine) -> None:
        self._library = library
        self.backend = _core.adopt_library(engine, library.name, self)
        self.postman = Postman(library, self.backend.count)

    def plan(self, call: _core.Call) -> Plan:
        library, steps = self._library, make_plan(call, self._library)
        group, uncancellable = library.group, not library.cancellable
        set_uncancellable = group.set_uncancellable

        def run(out: Bytes, x: Bytes) -> None:
            try:
                set_uncancellable(uncancellable)
                steps(out, x)
            except Exception as error:
                set_uncancellable(False)
                report_failure(group, library.name, error, _DIAGNOSIS_TIME)
                raise CommError(f"{library.name} failed: {error}") from error
            except BaseException:
                library.break_off()
                raise
            finally:
                set_uncancellable(False)

        return run

    def is_idle(self) -> bool:
        return self.postman.is_idle()

    def stop_receiving(self) -> None:
        self.postman.finish_matched_receives()

    def flush(self) -> None:
        delivered = self.postman.flush()
        self._library.flush()
        if not delivered:
            raise CommError(f"{self._library.name} could not deliver a send")

    def stop(self) -> None:
        self.postman.stop()
        self._library.close()
