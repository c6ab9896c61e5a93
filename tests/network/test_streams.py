"""How streams are counted, opened, filled and guarded."""

import contextlib
import os
import socket
import struct
from pathlib import Path

import numpy as np
import pytest

import mixcomm
from mixcomm import MismatchError, PeerLostError
from tests.network.sockets import own_sockets, reset
from tests.support.failures import assert_blame, error_of
from tests.support.hosts import INTERFACE, Cluster, unavailable
from tests.support.pool import own_hosts, ranks_on

MIB = 1 << 20
SO_MAX_PACING_RATE = 47


def reduce_bytes(comm, nbytes, backend=None):
    """Returns what each stream has carried so far."""
    x = np.arange(nbytes // 4, dtype=np.int32)
    comm.all_reduce(x, backend=backend)
    assert (x == comm.size * np.arange(nbytes // 4, dtype=np.int32)).all()
    return streams(comm, backend or "native")


def streams(comm, backend):
    return comm.stats()[backend]["streams"]


def column(rows, key):
    return [row[key] for row in rows]


def send_long(comm):
    before = column(streams(comm, "native"), "sent_bytes")
    x = np.arange(MIB, dtype=np.int32) * (1 - comm.rank)
    comm.recv(x, 0) if comm.rank else comm.send(x, 1)
    assert (x == np.arange(MIB)).all()
    return np.subtract(column(streams(comm, "native"), "sent_bytes"), before)


def test_long_messages_spread_over_capped_flows_and_short_ones_do_not(own_ranks):
    pool = own_ranks(2, launch=own_hosts((1, 1), flow_rate="200mbit"), tcp_streams=4)
    assert column(pool.run(streams, "native")[0], "sockets") == [0] * 4
    assert column(pool.run(reduce_bytes, 4096)[0], "sockets") == [1, 0, 0, 0]
    first, second = pool.run(reduce_bytes, 16 * MIB)
    assert column(first, "sent_bytes") == column(second, "received_bytes")
    assert min(column(first, "sent_bytes")) > MIB
    assert 16 * MIB < sum(column(first, "sent_bytes")) < 16.2 * MIB
    assert (pool.run(send_long)[0] > 0).all()


def slow_down_the_first_stream(comm):
    reduce_bytes(comm, 4, "tcp")
    with own_sockets() as (_, (first,)):
        first.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, MIB)
    return column(reduce_bytes(comm, 64 * MIB, "tcp"), "sent_bytes")


def test_a_slow_stream_is_given_little(own_ranks):
    for sent in own_ranks(2).run(slow_down_the_first_stream):
        assert sent[0] < sum(sent) / 16


def bytes_on_the_link(comm):
    def sent():
        comm.barrier()
        counters = Path("/proc/self/net/dev").read_text().split(f"{INTERFACE}:")[1].split()
        return int(counters[8])

    before = sent()
    reduce_bytes(comm, 16 * MIB)
    return sent() - before


def test_a_hosts_link_carries_the_tensor_once_whatever_its_ranks(own_ranks):
    for sent in own_ranks(5, launch=own_hosts((2, 3))).run(bytes_on_the_link):
        assert 16 * MIB < sent < 18 * MIB


def test_one_stream_turns_striping_off(own_ranks):
    pool = own_ranks(2, backend="tcp", tcp_streams=1)
    assert column(pool.run(reduce_bytes, 8 * MIB, "tcp")[0], "sockets") == [1]


def congestion_controls(comm):
    """The host's, and those of the connections that a long message has left."""

    def of(connection):
        return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")

    reduce_bytes(comm, 4 * MIB, "tcp")
    with own_sockets() as (_, connections), socket.socket() as plain:
        return of(plain), set(map(of, connections))


def test_only_bbr_is_replaced(own_ranks):
    for usual, ours in own_ranks(2).run(congestion_controls):
        assert ours <= {b"cubic", b"reno"} if usual.startswith(b"bbr") else ours == {usual}


def test_a_long_path_keeps_the_hosts_congestion_control(own_ranks):
    pool = own_ranks(2, launch=own_hosts((1, 1), delay=0.002), backend="tcp", tcp_streams=2)
    for usual, ours in pool.run(congestion_controls):
        assert ours == {usual}


def addresses_in_use(comm):
    reduce_bytes(comm, 4 * MIB)
    comm.all_reduce(np.ones(4), backend="gloo")
    with own_sockets() as (listeners, connections):
        ips = {each.getsockname()[0] for each in listeners + connections}
    return comm.stats()["native"]["interface"], ips


def test_the_interface_setting_steers_streams_and_gloo(own_ranks):
    if reason := unavailable():
        pytest.skip(reason)
    with Cluster(2) as cluster:
        cluster[0].configure(f"ip link add fast0 type veth peer name fast0 netns {cluster[1].pid}")
        for number, host in enumerate(cluster, 1):
            host.configure(f"ip address add 10.6.0.{number}/24 dev fast0", "ip link set fast0 up")
        pool = own_ranks(2, launch=ranks_on(cluster, (1, 1)), interface="10.6.0.0/24")
        assert pool.run(addresses_in_use) == [("fast0", {"10.6.0.1"}), ("fast0", {"10.6.0.2"})]


def look_for_a_network(comm):
    with own_sockets() as (listeners, connections):
        return comm.stats()["native"]["transport"], streams(comm, "native"), listeners + connections


def test_a_job_on_one_host_has_no_tcp(own_ranks):
    assert own_ranks(2, tcp_streams=4).run(look_for_a_network) == [("shared memory", [], [])] * 2


def init_with_streams(comm, counts):
    mixcomm.init(tcp_streams=counts[comm.rank])


def test_ranks_that_disagree_on_the_count_are_caught_at_start_up(own_ranks):
    errors = own_ranks(3).run(error_of, init_with_streams, [4, 2, 4])
    assert_blame(errors, MismatchError, [1])
    assert "ranks 0, 2: 4; rank 1: 2" in str(errors[0])


@pytest.mark.parametrize("count", [0, -1, 65, 2.5, "many"])
def test_a_bad_count(count):
    with pytest.raises(ValueError, match=r"tcp_streams=.*from 1 to 64"):
        mixcomm.init(tcp_streams=count)


def reduce_among_strangers(comm):
    with own_sockets() as ((listener,), _):
        address = listener.getsockname()
    wrong_token = [os.urandom(16) + struct.pack("<iHH", 1 - comm.rank, p, 0) for p in (0, 1)]
    with contextlib.ExitStack() as stack:
        for greeting in [b"", b"x", os.urandom(5000), b"GET / HTTP/1.0\r\n\r\n", *wrong_token] * 30:
            stack.enter_context(socket.create_connection(address, 5)).sendall(greeting)
        socket.create_connection(address, 5).close()
        comm.barrier(backend="native")
        reduce_bytes(comm, 4 * MIB, "tcp")
        x = np.zeros(1)
        comm.exchange([(np.ones(1), 1 - comm.rank)], [(x, 1 - comm.rank)])
        assert x == 1


def test_strangers_at_our_port_do_not_disturb_the_job(own_ranks):
    own_ranks(2, backend="tcp").run(reduce_among_strangers)


def lose_a_stream(comm):
    reduce_bytes(comm, 4, "tcp")
    comm.barrier()
    if comm.rank == 1:
        with own_sockets() as (_, (only,)):
            reset(only)
    reduce_bytes(comm, MIB, "tcp")


def test_a_stream_that_is_reset_names_its_two_ends(own_ranks):
    errors = own_ranks(2).run(error_of, lose_a_stream)
    assert_blame(errors, PeerLostError, [0, 1])
    assert "TCP stream" in str(errors[0])


def send_and_leave(_, count):
    with mixcomm.init(backend="tcp") as comm:
        x = np.arange(count) * (comm.rank == 0)
        comm.broadcast(x, 0)
        if comm.rank == 0:
            comm.send(x, 1)
        else:
            comm.recv(x, None)
    return int(x[-1])


@pytest.mark.parametrize("count", [3, 300_000])
def test_a_rank_may_leave_with_its_data_still_on_the_way(own_ranks, count):
    pool = own_ranks(2, launch=own_hosts((1, 1), rate="200mbit"))
    for _ in range(3):
        assert pool.run(send_and_leave, count) == [count - 1] * 2
