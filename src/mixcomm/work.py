"""The handle of a call that was made with `async_op=True`."""

import time
from collections.abc import Sequence
from typing import Protocol


class Handle(Protocol):
    """What a backend gives for a call in flight."""

    def is_completed(self) -> bool: ...

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the call has ended in time. It raises the call's failure."""

    def sender(self) -> int | None: ...


class Series:
    """Collectives that were issued one after another, as one."""

    def __init__(self, handles: Sequence[Handle]) -> None:
        self.handles = handles

    def is_completed(self) -> bool:
        return all(handle.is_completed() for handle in self.handles)

    def wait(self, timeout: float | None = None) -> bool:
        start = time.monotonic()
        return all(
            handle.wait(None if timeout is None else max(0, start + timeout - time.monotonic()))
            for handle in self.handles
        )

    def sender(self) -> None:
        return None


class Work:
    """A call in flight. Its tensors must be left alone until it completes."""

    __slots__ = ("_communicator", "_returns_sender", "_work")

    def __init__(self, work: Handle, communicator: object, returns_sender: bool) -> None:
        self._work = work
        self._communicator = communicator  # which would close if it were collected
        self._returns_sender = returns_sender

    def is_completed(self) -> bool:
        """Whether the call has ended, well or badly; `wait` tells which."""
        return self._work.is_completed()

    def wait(self, timeout: float | None = None) -> int | None:
        """Return or raise what the blocking call would.

        After `timeout` seconds it raises `TimeoutError`, and the call goes on.
        """
        if timeout is not None:
            if not isinstance(timeout, int | float):
                raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
            if not timeout >= 0:
                raise ValueError(f"timeout={timeout} must not be negative")
        if not self._work.wait(timeout):
            raise TimeoutError(f"the call has not completed after {timeout} s; it is still running")
        return self._work.sender() if self._returns_sender else None
