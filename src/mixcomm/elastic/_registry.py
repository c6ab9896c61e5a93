"""The record in the store through which a new process finds a running job."""

import contextlib
import fcntl
import hashlib
import os
import threading
from collections.abc import Iterator
from dataclasses import replace

from mixcomm._bootstrap import wire
from mixcomm._bootstrap.environment import RUN_MARKER, Placement
from mixcomm._bootstrap.joining import open_store
from mixcomm._bootstrap.stores import DirectoryStore, Store
from mixcomm._bootstrap.wire import JsonObject
from mixcomm.errors import CommError
from mixcomm.settings import Settings

_KEY = "elastic"
_FIELDS = {
    "token": str,
    "key": str,
    "generation": int,
    "members": list,
    "failure_marker": str,  # Of the member that wrote it.
    "ended": bool,  # Whether that member has closed in good order.
}
# Seconds between looks at whether the store still has the record. Its host may have been replaced.
_CHECK_EVERY = 1.0


def fingerprint(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:8]


class Registry:
    """The job's own store, and the one that `mixcomm run` has on this host."""

    def __init__(self, settings: Settings, placement: Placement) -> None:
        self._directory = settings.store if placement.rank == 0 else None
        self.shared: Store | None = None
        self._placement, self._settings = replace(placement, started_by_mpi=False), settings
        local = os.environ.get(RUN_MARKER)
        self._local = DirectoryStore(local) if local else None
        self._wanted: list[tuple[Store, JsonObject]] = []
        self._changed = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._keep, name="mixcomm-record", daemon=True)

    def open(self) -> None:
        """Raises `CommError` if rank 0's port is in use. It may be called again."""
        settings, placement = self._settings, self._placement
        if not self.shared and (settings.store or (placement.size > 1 and not settings.join)):
            self.shared = open_store(placement, settings)

    def read(self) -> list[JsonObject]:
        """A record that both stores have is listed once."""
        records = filter(None, (_read(store) for store in (self._local, self.shared) if store))
        return list({wire.encode(record): record for record in records}.values())

    def last_hosted(self, token: str) -> int | None:
        """The job's last generation with a rank of the `mixcomm run` that started this process."""
        record = self._local and _read(self._local)
        return record["generation"] if record and record["token"] == token else None

    @contextlib.contextmanager
    def right_to_found(self) -> Iterator[bool]:
        """Of several processes that each take themselves for rank 0, one at a time has it."""
        if self._directory is None:
            yield True
            return
        path = os.path.join(os.fsdecode(self._directory), f"mixcomm-{_KEY}.lock")
        with open(path, "a") as file:
            is_taken = False
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # Not every file system has locks.
                is_taken = isinstance(error, BlockingIOError)
            yield not is_taken

    def publish(self, record: JsonObject, *, for_job: bool, for_host: bool) -> None:
        """Keep `record` in the shared store, and in this host's. No store can hold up a step."""
        # This host's first, since `close` does not wait for a shared store that has gone.
        stores = (self._local if for_host else None, self.shared if for_job else None)
        self._wanted = [(store, record) for store in stores if store]
        if self._thread.ident is None:
            self._write()  # A founder does this while it has the right to found.
            self._thread.start()
        self._changed.set()

    def close(self, job_has_ended: bool = False) -> None:
        self._wanted = [(s, r | {"ended": True}) for s, r in self._wanted if job_has_ended]
        self._is_closing = True
        self._changed.set()
        if self._thread.is_alive():
            self._thread.join(_CHECK_EVERY)
        elif self.shared:
            self.shared.close()

    def _keep(self) -> None:
        is_last = False
        while not is_last:
            # After a change of members the server may be dead, and torch would print a backtrace.
            if self._changed.wait(_CHECK_EVERY) and self.shared and not self._is_closing:
                self.shared.reconnect()
            self._changed.clear()
            is_last = self._is_closing
            self._write()
        if self.shared:
            self.shared.close()

    def _write(self) -> None:
        for store, record in self._wanted:
            with contextlib.suppress(CommError):
                if _is_outdated(_read(store), record):
                    store.put(_KEY, wire.encode(record))


def _read(store: Store) -> JsonObject | None:
    return wire.decode(store.get(_KEY), **_FIELDS)


def _is_outdated(stored: JsonObject | None, ours: JsonObject) -> bool:
    """A rank that has been cut off may still reach the store, and must not undo later changes."""
    if stored is None or stored["token"] != ours["token"]:
        return True
    return (stored["generation"], stored["ended"]) < (ours["generation"], ours["ended"])
