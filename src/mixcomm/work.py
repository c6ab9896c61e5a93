"""The handle of a call that was made with `async_op=True`."""

from mixcomm import _core


class Work:
    """A call in flight. Its tensors must be left alone until it completes."""

    __slots__ = ("_communicator", "_returns_sender", "_work")

    def __init__(self, work: _core.Work, communicator: object, returns_sender: bool) -> None:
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
