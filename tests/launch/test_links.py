"""Which of several routes to a peer becomes the link."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mixcomm._bootstrap.links import NetworkRoute
from mixcomm._bootstrap.mesh import Mesh


def connect(rank, listeners, routes):
    mesh = Mesh(rank, 2, b"key", listeners, routes, is_master=rank == 0)
    with mesh.connect(20, time.monotonic() + 20, lambda: None)[1 - rank] as link:
        return link.getsockname()


def test_a_busy_peer_does_not_cost_the_first_route_its_place():
    with (
        socket.create_server(("127.0.0.1", 0)) as fast,
        socket.create_server(("127.0.0.1", 0)) as slow,
        ThreadPoolExecutor() as pool,
    ):
        routes = [NetworkRoute(socket.AF_INET, each.getsockname()) for each in (fast, slow)]
        caller = pool.submit(connect, 1, [], {0: routes})
        slow.settimeout(0.6)
        with pytest.raises(TimeoutError):
            slow.accept()
        assert connect(0, [fast, slow], {}) == fast.getsockname()
        caller.result()
