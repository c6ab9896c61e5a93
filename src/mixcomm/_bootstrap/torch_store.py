"""Bootstrap through a `torch.distributed` store: one that we are given, or a TCPStore."""

import contextlib
import importlib
import socket
import threading
from datetime import timedelta
from typing import Any

from mixcomm._bootstrap.stores import Store
from mixcomm.errors import CommError

_PREFIX = "mixcomm/"
# Bounds each request to the server. Waiting for peers is done by polling, so that Ctrl-C works.
_REQUEST_TIMEOUT = timedelta(seconds=30)
# The longest that one poll waits for a connection, which goes on being made in the background.
_CONNECT_WAIT_SECONDS = 0.1
# Leaves time for a lost first packet to be sent again, and soon moves on from a dead address.
_PROBE_SECONDS = 3.0


class TorchStore(Store):
    def __init__(self, store: Any) -> None:
        self._store = store

    def __str__(self) -> str:
        return "the torch.distributed store"

    def put(self, key: str, value: bytes) -> None:
        self._request("set", _PREFIX + key, value)

    def get(self, key: str) -> bytes | None:
        # A store's `get` would wait for a missing key, which may vanish after `check`. This does
        # not wait: it returns the value, or else the one that we said we expect.
        absent = b"absent"
        value: bytes | None = self._request("compare_set", _PREFIX + key, absent, absent)
        return None if value == absent else value

    def remove(self, key: str) -> None:
        with contextlib.suppress(CommError):  # Not every kind of store can delete.
            self._request("delete_key", _PREFIX + key)

    def _request(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            raise CommError(f"{self} failed: {_first_line(error)}") from None


class TcpStoreServer(TorchStore):
    """The master's end. It shares the server of a process group that is on this port already."""

    def __init__(self, port: int, rank: int) -> None:
        self._port = port
        try:
            store = _tcp_store_class()(
                "localhost",
                port,
                is_master=True,
                timeout=_REQUEST_TIMEOUT,
                wait_for_workers=False,
                multi_tenant=True,
            )
        except RuntimeError as error:
            busy = "EADDRINUSE" in str(error) or "in use" in str(error)
            cause = "it is in use; choose another MASTER_PORT" if busy else _first_line(error)
            raise CommError(f"rank {rank} cannot listen on port {port}: {cause}", [rank]) from None
        super().__init__(store)

    def __str__(self) -> str:
        return f"the TCPStore on port {self._port}"

    def close(self) -> None:
        self._store = None


class TcpStoreClient(TorchStore):
    """Looks empty while the server is not up, and connects again if the server is replaced."""

    def __init__(self, host: str, port: int) -> None:
        super().__init__(None)
        self._open = _tcp_store_class()
        self._address = host, port
        self._connecting: threading.Thread | None = None
        self._last_error: str | None = "no answer"
        self._closed = False

    def __str__(self) -> str:
        host, port = self._address
        return f"the TCPStore at {host}:{port}" + (
            f" ({self._last_error})" if self._last_error else ""
        )

    def close(self) -> None:
        self._closed = True
        self._store = None

    def reconnect(self) -> None:
        self._store = None

    def remove(self, key: str) -> None:
        if self._store is not None:
            super().remove(key)

    def _request(self, method: str, *arguments: Any) -> Any:
        if self._store is None:
            # In a thread, as torch waits for ever, ignoring Ctrl-C, for a server that is silent.
            if self._connecting is None or not self._connecting.is_alive():
                self._connecting = threading.Thread(target=self._connect, daemon=True)
                self._connecting.start()
            self._connecting.join(_CONNECT_WAIT_SECONDS)
        if self._store is None:
            return None
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError:
            self._store, self._last_error = None, "the connection was lost"
            return None

    def _connect(self) -> None:
        try:
            # Probe first: torch would fill stderr and back off for seconds at a closed port.
            with socket.create_connection(self._address, _PROBE_SECONDS) as probe:
                host = probe.getpeername()[0]
            self._last_error = "what listens there does not answer like one; is the port in use?"
            if not self._closed:
                store = self._open(
                    host, self._address[1], timeout=_REQUEST_TIMEOUT, wait_for_workers=False
                )
                self._store, self._last_error = None if self._closed else store, None
        except OSError as error:
            self._last_error = error.strerror or str(error)
        except RuntimeError:
            pass  # The reason is recorded above.


def _tcp_store_class() -> Any:
    return importlib.import_module("torch.distributed").TCPStore


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
