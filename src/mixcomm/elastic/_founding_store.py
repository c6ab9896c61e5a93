"""The store as a founder sees it: the wait for the others ends if something better comes."""

import secrets
import time
from collections.abc import Callable

from mixcomm._bootstrap.stores import Store

_RESTARTS = "founding"
_WATCH_EVERY = 0.1  # Seconds.


class FounderReplaced(Exception):
    """A founder died while it waited, and its answers must not count. All begin again."""


class FoundingStore(Store):
    """It calls `watch` now and then, and leaves `store` open for the job's record."""

    def __init__(self, store: Store, rank: int, watch: Callable[[], None]) -> None:
        self._store, self._watch, self._key = store, watch, f"founder{rank}"
        self._restarts: bytes | None = None
        self._is_present = self._is_leaving = False
        self._due = 0.0

    def __str__(self) -> str:
        return str(self._store)

    def __enter__(self) -> "FoundingStore":
        return self

    def __exit__(self, *_: object) -> None:
        self._store.remove(self._key)

    def get(self, key: str) -> bytes | None:
        value = self._store.get(key)
        if not self._is_leaving:
            self._is_leaving = True  # It stays so if this raises, since cleaning up reads too.
            self._look_around()
            self._is_leaving = False
        return value

    def put(self, key: str, value: bytes) -> None:
        if not self._is_present:  # Not sooner, since a store's server may be late.
            if self._store.get(self._key):
                self._store.put(_RESTARTS, secrets.token_hex().encode())
            self._store.put(self._key, b"present")
            self._is_present, self._restarts = True, self._store.get(_RESTARTS)
        self._store.put(key, value)

    def remove(self, key: str) -> None:
        self._is_leaving = True
        self._store.remove(key)

    def _look_around(self) -> None:
        if self._is_present and self._store.get(_RESTARTS) != self._restarts:
            raise FounderReplaced
        if time.monotonic() > self._due:
            self._watch()
            self._due = time.monotonic() + _WATCH_EVERY
