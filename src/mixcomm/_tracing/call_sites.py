"""Where in the user's program a thread is, for the diagnosis of a stalled call."""

import sys
import traceback

_LIBRARIES = {"mixcomm", "torch", "deepspeed", "accelerate", *sys.stdlib_module_names}


def call_site_of(thread: int) -> str:
    """The innermost "file:line" outside the libraries, or "" if the thread has none."""
    if (innermost := sys._current_frames().get(thread)) is None:
        return ""
    for frame, line in traceback.walk_stack(innermost):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return ""
