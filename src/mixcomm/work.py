"""The handle of a call that was made with `async_op=True`. It is written in C++, for speed."""

from mixcomm._core import Work, request_of

__all__ = ["Work", "request_of"]
