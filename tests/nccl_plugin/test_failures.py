"""A peer that is lost or faulty is an error that names the cause, and one that is late is not."""

import socket
import struct

import pytest

from tests.nccl_plugin import wire
from tests.nccl_plugin.proxy import PluginError, connect, finish, transfer

ENDLESS = 1 << 30  # messages
SIZE = 512 << 10
LOST = r"REMOTE_ERROR: WARN NET/mixcomm: lost the peer at "


@pytest.mark.parametrize("streams", [1, 8])
@pytest.mark.parametrize("leaving", ["sender", "receiver"])
@pytest.mark.parametrize("how", ["killed", "closes", "exits"])
def test_a_peer_leaves_with_requests_in_flight(start, streams, leaving, how):
    ends = connect(*(start(MIXCOMM_TCP_STREAMS=streams) for _ in range(2)))
    leaver, survivor = ends if leaving == "sender" else reversed(ends)
    for end in ends:
        end.post([SIZE], ENDLESS)
    survivor.proxy.begin("progress", 30)
    leaver.proxy.call("progress", 0.02)
    {"killed": leaver.proxy.kill, "closes": leaver.close, "exits": leaver.proxy.exit}[how]()
    with pytest.raises(PluginError, match=LOST + "127.0.0.1"):
        survivor.proxy.answer()
    assert survivor.proxy.sockets() == 0
    survivor.close()


def test_a_message_that_is_too_long_fails_both_ends(start):
    out, into = connect(start(), start())
    out.post([SIZE + 1], ENDLESS)
    into.post([SIZE])
    out.proxy.begin("progress", 30)
    with pytest.raises(
        PluginError, match=f"INVALID_USAGE.*{SIZE + 1} bytes to a receive of {SIZE}"
    ):
        finish(into.proxy)
    with pytest.raises(PluginError, match=LOST):
        out.proxy.answer()


def test_one_stream_is_reset(start):
    receiver = start()
    listener, handle = receiver.call("listen")
    hellos = [wire.hello(wire.token_of(handle), stream, 2) for stream in range(2)]
    with wire.call(handle, hellos[0]), wire.call(handle, hellos[1]) as second:
        into = receiver.poll("accept", listener)
        second.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        second.close()
        with pytest.raises(PluginError, match=LOST + ".*reset"):
            transfer([into], [SIZE])


FAULTY = {
    "beyond the end": wire.chunk(256, 192, 128),
    "an offset that wraps round": wire.chunk(256, 2**64 - 64, 128),
    "longer than its message": wire.chunk(64, 0, 2**63),
    "misaligned": wire.chunk(256, 1, 64),
    "empty": wire.chunk(256, 0, 0),
    "of another total": wire.chunk(256, 0, 64) + bytes(64) + wire.chunk(192, 64, 64),
    "more than is missing": wire.chunk(256, 0, 192) + bytes(192) + wire.chunk(256, 128, 128),
    "of an earlier message": wire.chunk(256, 0, 256, message=2**32 - 32),
}


@pytest.mark.parametrize("fault", FAULTY)
def test_lengths_are_checked(start, fault):
    receiver = start()
    listener, handle = receiver.call("listen")
    with wire.call(handle, wire.hello(wire.token_of(handle)) + FAULTY[fault]):
        into = receiver.poll("accept", listener)
        with pytest.raises(PluginError, match=LOST + ".*does not fit its message"):
            transfer([into], [256])


def test_a_chunk_that_skips_a_message(start):
    receiver = start()
    listener, handle = receiver.call("listen")
    with wire.call(handle, wire.hello(wire.token_of(handle)) + wire.chunk(0, 0, 0, message=1)):
        into = receiver.poll("accept", listener)
        with pytest.raises(PluginError, match=LOST):
            transfer([into], [256])


def test_a_silent_host_is_lost_and_a_late_peer_is_not(start, new_cluster):
    """All the cases wait out the time limit together."""
    cluster = new_cluster(3)
    limit = 2

    def on(index):
        return start(host=cluster[index], MIXCOMM_TIMEOUT=limit)

    to_late, late_in = connect(on(0), on(1))
    late_out, from_late = connect(on(1), on(0))
    unaccepting = on(1)
    late_listener, late_handle = unaccepting.call("listen")
    to_unaccepted = on(0).poll("connect", late_handle)
    to_silent, _ = connect(on(0), on(2))
    _, from_silent = connect(on(2), on(0))
    to_late_then_silent, _ = connect(on(0), on(2))
    connecting, (_, silent_handle) = on(0), on(2).call("listen")
    accepting = start(MIXCOMM_TIMEOUT=limit)
    listener, handle = accepting.call("listen")
    waiting, losing = (
        (to_late, from_late, to_unaccepted),
        (to_silent, from_silent, to_late_then_silent),
    )
    for end in (*waiting, *losing, late_in, late_out):
        end.post([SIZE], 32)
    assert to_late_then_silent.proxy.in_flight_after(0.1) > 0

    cluster.cut_off(2)
    assert connecting.call("connect", silent_handle) == []
    with wire.call(handle, wire.hello(wire.token_of(handle), streams=2)):
        assert accepting.call("accept", listener) == []
    for end in waiting:
        end.proxy.begin("progress", limit + 1)
    for end in losing:
        end.proxy.begin("progress", 30)

    for end in losing:
        with pytest.raises(PluginError, match=LOST + cluster[2].address):
            end.proxy.answer()
    with pytest.raises(PluginError, match=f"cannot connect to the peer at {cluster[2].address}"):
        connecting.poll("connect", silent_handle)
    with pytest.raises(PluginError, match=r"only some of the TCP streams from 127.0.0.1 arrived"):
        accepting.poll("accept", listener)
    for end in waiting:
        _, in_flight = end.proxy.answer()
        assert int(in_flight) > 0
    unaccepting.poll("accept", late_listener).post([SIZE], 32)
    finish(unaccepting, *(end.proxy for end in (*waiting, late_in, late_out)))
