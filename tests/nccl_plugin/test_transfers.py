"""Messages arrive whole and in order, through every version of NCCL's interface."""

import pytest

from tests.nccl_plugin.proxy import VERSIONS, connect, eventually, finish, transfer

KIB = 1 << 10
# Around a header, the inbox and the shortest chunk, and NCCL's usual sizes.
SIZES = [0, 1, 63, 960, 961, 0, 8 * KIB + 1, 64 * KIB, 64 * KIB + 1, 512 * KIB, 4, 1500 * KIB + 3]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_ring_of_two_hosts(start, cluster, version):
    first, second = (start(host=host, version=version) for host in cluster.hosts)
    # One device for host memory, whose receives come singly, with no offload. A veth says 10 Gb/s.
    expected = ["mixcomm", "eth0", "1", "1", "10000", "1", "0", str(1 << 30)]
    assert first.call("properties") == expected
    ring = [*connect(first, second), *connect(second, first)]
    transfer(ring, SIZES, 4 * len(SIZES))
    for end in ring:
        end.close()
    assert first.traffic() == [(sent, received) for received, sent in second.traffic()]
    assert sum(sent for sent, _ in first.traffic()) == 4 * sum(SIZES)


@pytest.mark.parametrize(("sending", "receiving"), [(1, 1), (2, 64), (64, 3), (8, 1), (64, 64)])
def test_the_smaller_stream_count_applies(start, sending, receiving):
    sender = start(MIXCOMM_TCP_STREAMS=sending)
    receiver = start(MIXCOMM_TCP_STREAMS=receiving, version=8)
    transfer(connect(sender, receiver), SIZES, 2 * len(SIZES))
    assert sender.sockets() == receiver.sockets() == min(sending, receiving)


@pytest.mark.parametrize(
    ("size", "window"), [(64 * KIB, 8), (512 * KIB, 1)], ids=["across", "within"]
)
def test_messages_are_striped_where_flows_are_capped(start, new_cluster, size, window):
    first, second = (start(host=host) for host in new_cluster(2, flow_rate="200mbit").hosts)
    ends = connect(first, second)
    transfer(ends, [size], (16 << 20) // size, window=window)
    ends[0].close()
    assert [sent > 0 for sent, _ in first.traffic()] == [True] * 8


def test_short_messages_stay_in_the_calling_thread(start):
    proxy = start()
    ends = connect(proxy, proxy)
    transfer(ends, [16, 4 * KIB], 4, window=1)
    for end in ends:
        end.close()
    assert [sum(stream) > 0 for stream in proxy.traffic()] == [True] + [False] * 7


def test_32_requests_are_in_flight_and_more_must_wait(start):
    sender, receiver = start(), start()
    out, into = connect(sender, receiver)
    into.post([100 * KIB, 8], 100, window=40)
    eventually(lambda: receiver.in_flight_after(0.01) >= 32)
    assert receiver.in_flight_after(0.01) == 32
    out.post([100 * KIB, 8], 100, window=40)
    finish(sender, receiver)


def test_what_was_sent_outlives_its_sender(start):
    sender, receiver = start(), start()
    listener, handle = receiver.call("listen")
    out = sender.poll("connect", handle)
    transfer([out], [5, 70 * KIB, 0])
    sender.kill()
    transfer([receiver.poll("accept", listener)], [5, 70 * KIB, 0])


def test_hundreds_of_connections_share_a_few_threads(start):
    first, second = start(), start()
    ends = [end for _ in range(200) for end in connect(first, second)]
    transfer(ends, [130 * KIB, 16], window=1)
    assert first.sockets() == 200 * 8
    assert 1 <= first.workers() <= 7
    assert 1 <= second.workers() <= 7
