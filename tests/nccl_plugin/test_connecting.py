"""Finding the peer, and admitting nobody else."""

import contextlib

import pytest

from tests.nccl_plugin import wire
from tests.nccl_plugin.proxy import PluginError, connect, transfer

SIZES = [16, 300 << 10]


def test_accept_returns_while_nobody_has_called(start):
    receiver = start()
    listener, _ = receiver.call("listen")
    assert receiver.call("accept", listener) == []


def test_strays_neither_stall_nor_displace_the_peer(start):
    sender, receiver = start(), start()
    listener, handle = receiver.call("listen")
    token = wire.token_of(handle)
    openings = [
        b"",
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        wire.hello(token)[:-1],
        wire.hello(token[:-1] + bytes([token[-1] ^ 1])),
        wire.hello(token, stream=8, streams=8),
        wire.hello(token, streams=9),
        wire.hello(token, streams=0),
    ]
    with contextlib.ExitStack() as strays:
        for opening in openings * 70:
            strays.enter_context(wire.call(handle, opening))
            assert receiver.call("accept", listener) == []
        # The peer's streams have connected, perhaps, but said nothing yet.
        assert sender.call("connect", handle) == []
        for _ in range(70):
            strays.enter_context(wire.call(handle, b"?"))
            assert receiver.call("accept", listener) == []
        transfer([sender.poll("connect", handle), receiver.poll("accept", listener)], SIZES)
        assert receiver.sockets() == 8


def test_a_handle_of_another_network_is_refused(start):
    with pytest.raises(PluginError, match=r"INVALID_USAGE.*every rank must load the same"):
        start().call("connect", "02" * 128)


def test_a_listener_that_has_gone(start):
    sender, receiver = start(), start()
    _, handle = receiver.call("listen")
    receiver.kill()
    with pytest.raises(PluginError, match=r"REMOTE_ERROR.*127.0.0.1 port \d+ \(Connection refused"):
        sender.poll("connect", handle)
    assert sender.sockets() == 0


def test_ipv6(start, cluster):
    first, second = (start(host=host, MIXCOMM_INTERFACE="fd77::/64") for host in cluster.hosts)
    transfer(connect(first, second), SIZES)
    assert first.log[0].endswith("on eth0 (fd77::1)")


def test_hosts_with_no_ip_version_in_common(start, cluster):
    first = start(host=cluster[0], MIXCOMM_INTERFACE="fd77::/64")
    second = start(host=cluster[1], MIXCOMM_INTERFACE="10.77.0.0/24")
    with pytest.raises(PluginError, match="no IP version in common"):
        connect(first, second)


def test_two_ranks_on_one_host(start, cluster):
    transfer(connect(start(host=cluster[0]), start(host=cluster[0])), SIZES)


def test_addresses_that_lead_nowhere_are_passed_over(start, new_cluster):
    """Both hosts prefer a network that does not join them, and share the address of a bridge."""
    cluster = new_cluster(2)
    for number, host in enumerate(cluster.hosts, 1):
        host.configure(
            "ip link add dead0 type veth peer name docker0",
            f"ip address add 10.5.0.{number}/24 dev dead0",
            "ip address add 172.17.0.1/16 dev docker0",
            "ip link set dead0 up",
            "ip link set docker0 up",
        )
    proxies = [start(host=host, MIXCOMM_INTERFACE="docker,dead,eth") for host in cluster.hosts]
    transfer(connect(*proxies), SIZES)
