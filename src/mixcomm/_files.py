"""Writing a file so that a failure or a kill leaves the old one or the new, never a part."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

# A bind-mounted file, and another user's file in /tmp, can be written but not replaced.
_CANNOT_RENAME_OVER = (errno.EBUSY, errno.EPERM)
_OVERWRITE = os.O_WRONLY | os.O_TRUNC  # With O_CREAT, fs.protected_regular refuses the second.


def check_writable(path: Path) -> None:
    """For before the work whose result would be lost."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no directory {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied")


def is_replaceable(path: Path) -> bool:
    """False for a pipe or a device, which can be written only once."""
    if Path("/dev") in path.absolute().parents[:2] and Path("/dev/shm") not in path.parents:
        return False  # /dev/stdout may lead to a regular file, which the shell holds open.
    return (path.is_file() or not path.exists()) and os.access(path.resolve().parent, os.W_OK)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A file that takes the place of `path` once it is whole, where that is possible."""
    try:
        if is_replaceable(path):
            yield from _draft_of(path.resolve())
        else:
            with path.open("w", encoding="utf-8", newline="") as file:
                yield file
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def replace_file(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)


def _draft_of(target: Path) -> Iterator[TextIO]:
    draft = target.with_name(f".mixcomm-{os.urandom(8).hex()}")
    try:
        with draft.open("x", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        try:
            draft.replace(target)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME_OVER:
                raise
            with draft.open("rb") as source, open(os.open(target, _OVERWRITE), "wb") as copy:
                shutil.copyfileobj(source, copy)
    finally:
        draft.unlink(missing_ok=True)
