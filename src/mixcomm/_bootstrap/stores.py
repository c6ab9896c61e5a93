"""Key-value stores, through which ranks exchange addresses until they are connected."""

import contextlib
import errno
import os
from abc import ABC, abstractmethod

from mixcomm.errors import CommError

# Far more than the summary of the largest job.
MAX_VALUE_BYTES = 16 << 20


class Store(ABC):
    """Carries values between rank 0 and each other rank. No method waits for a peer's value.

    `str(store)` names the store, for messages.
    """

    @abstractmethod
    def put(self, key: str, value: bytes) -> None:
        """Set or replace a value. Readers see all of it or none."""

    @abstractmethod
    def get(self, key: str) -> bytes | None: ...

    @abstractmethod
    def remove(self, key: str) -> None: ...

    def flush(self, deadline: float) -> None:  # noqa: B027
        """Finish sending what was put, as this rank may not call again."""

    def reconnect(self) -> None:  # noqa: B027
        """Drop a connection whose server may have gone. The next request makes another."""

    def close(self) -> None:  # noqa: B027
        """Release what the store holds. May be called twice."""


class DirectoryStore(Store):
    """A file per key, in a local directory or on a shared file system."""

    def __init__(self, directory: str) -> None:
        self._directory = os.path.abspath(directory)
        try:
            os.makedirs(self._directory, mode=0o700, exist_ok=True)
        except OSError as error:
            raise self._unusable(error) from None

    def __str__(self) -> str:
        return f"the directory {self._directory}"

    def put(self, key: str, value: bytes) -> None:
        draft = f"{self._path(key)}.{os.urandom(8).hex()}"
        try:
            # The job's token passes through here, so other users must not read it.
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(value)
            os.replace(draft, self._path(key))
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            if isinstance(error, OSError):
                raise self._unusable(error) from None
            raise

    def get(self, key: str) -> bytes | None:
        try:
            # Opening the directory makes NFS drop what it has cached about the names in it.
            os.close(os.open(self._directory, os.O_RDONLY))
            with open(self._path(key), "rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, MAX_VALUE_BYTES))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return None
            raise self._unusable(error) from None

    def remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path(key))

    def _path(self, key: str) -> str:
        return os.path.join(self._directory, f"mixcomm-{key}")

    def _unusable(self, error: OSError) -> CommError:
        return CommError(f"cannot meet in {self}: {error.strerror}")
