"""A real cgroup with a CPU quota, below this process's own."""

import contextlib
import os
import time

from mixcomm._cgroups import cgroup_folders

# The kernel's default, which Docker and Kubernetes keep.
PERIOD_US = 100_000


class Unavailable(Exception):
    pass


@contextlib.contextmanager
def cpu_limited(cpus, parent=None):
    """Yields the folder of a new cgroup. Whatever enters it must leave or end within the block."""
    parent = parent or next(cgroup_folders("cpu"), None)
    if parent is None:
        raise Unavailable("no cgroup with a cpu controller is mounted")
    folder = parent / f"mixcomm-test-{os.urandom(4).hex()}"
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir()
            stack.callback(_remove, folder)
            if (folder / "cpu.max").exists():
                (folder / "cpu.max").write_text(f"{round(cpus * PERIOD_US)} {PERIOD_US}")
            else:
                (folder / "cpu.cfs_period_us").write_text(str(PERIOD_US))
                (folder / "cpu.cfs_quota_us").write_text(str(round(cpus * PERIOD_US)))
        except OSError as error:
            raise Unavailable(f"cannot make a cgroup with a CPU quota: {error}") from None
        yield folder


def inside(folder, command):
    """`command`, run in that cgroup."""
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(folder / "cgroup.procs"), *command]


def _remove(folder):
    for _ in range(500):  # Processes that have been killed take a moment to leave.
        with contextlib.suppress(OSError):
            return folder.rmdir()
        time.sleep(0.01)
    return folder.rmdir()
