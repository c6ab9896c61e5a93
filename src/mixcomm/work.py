"""The handle of a call that was made with `async_op=True`."""

from mixcomm import _core


class Work:
    """A call in flight. Its tensors must be left alone until it completes."""

    __slots__ = ("_communicator", "_request", "_returns_sender")

    def __init__(
        self, request: _core.Request, communicator: object, returns_sender: bool = False
    ) -> None:
        self._request = request
        self._communicator = communicator  # which would close if it were collected
        self._returns_sender = returns_sender

    def is_completed(self) -> bool:
        """Whether the call has ended, well or badly; `wait` tells which."""
        return self._request.test()

    def wait(self, timeout: float | None = None) -> int | None:
        """Return or raise what the blocking call would.

        After `timeout` seconds it raises `TimeoutError`, and the call goes on.
        """
        if timeout is not None:
            if not isinstance(timeout, int | float):
                raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
            if not timeout >= 0:
                raise ValueError(f"timeout={timeout} must not be negative")
        if not self._request.wait(timeout):
            raise TimeoutError(f"the call has not completed after {timeout} s; it is still running")
        return self._request.source if self._returns_sender else None


def request_of(work: Work) -> _core.Request:
    """For the fronts. Not public."""
    return work._request  # noqa: SLF001
