"""Where in the user's program a thread is: its innermost frame outside the libraries.

A thread that has none, such as autograd's, works for the main thread, whose frame then counts.
The core applies this rule to each recorded call, in `csrc/python/call_sites.cpp`.
"""

import sys
import threading
import traceback

from mixcomm._torch_private import FSDP2_PACKAGE

LIBRARIES = {
    **dict.fromkeys(["mixcomm", "torch", "deepspeed", "accelerate", *sys.stdlib_module_names], ""),
    "mixcomm.elastic": "elastic",
    "mixcomm.torch._backward": "ddp",
    "mixcomm.torch._hook": "ddp",
    "torch.nn.parallel.distributed": "ddp",
    FSDP2_PACKAGE: "fsdp2",
}
"""Packages and modules, each with the wrapper that its calls are made for, if any."""


def call_site_of(thread: int) -> str:
    """For the diagnosis of a call that fails: "file:line", or "" if there is none."""
    frames = sys._current_frames()
    for innermost in filter(None, map(frames.get, (thread, threading.main_thread().ident or 0))):
        for frame, line in traceback.walk_stack(innermost):
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in LIBRARIES:
                return f"{frame.f_code.co_filename}:{line}"
    return ""
