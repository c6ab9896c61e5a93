"""Links between hosts, which are network namespaces here."""

import importlib.util
import ipaddress
import os

import pytest

from mixcomm._bootstrap.interfaces import Address, select
from tests.launch.jobs import MEMBER, add_cable, all_said, wait_until
from tests.support import cards, hosts

ADDRESSES = [
    Address(name, ipaddress.ip_interface(subnet))
    for name, subnet in [
        ("lo", "127.0.0.1/8"),
        ("eth1", "10.1.0.5/16"),
        ("eth10", "10.2.0.5/16"),
        ("ib0", "fd00::5/64"),
    ]
]


@pytest.fixture
def cluster(request, own_cluster):
    return own_cluster(2, **getattr(request, "param", {}))


@pytest.fixture
def spread(cluster, start_rank):
    """Run a rank on each of the hosts in `layout`, and return what they say."""
    return lambda layout, **variables: all_said(
        [
            start_rank(cluster[host].command(MEMBER), rank, len(layout), **variables)
            for rank, host in enumerate(layout)
        ]
    )


def routes(lines):
    return [(line["interface"], line["address"]) for line in lines]


def main_routes(cluster):
    return [(hosts.INTERFACE, host.address or host.address6) for host in cluster]


@pytest.mark.parametrize(
    ("setting", "names"),
    [
        (None, "eth1 eth10 ib0"),
        ("eth1", "eth1"),
        ("eth", "eth1 eth10"),
        ("ib0, eth10", "ib0 eth10"),
        ("^eth1,ib", "eth10"),
        ("10.2.0.0/16", "eth10"),
        ("^10.0.0.0/8", "ib0"),
        ("fd00::/8,10.1.0.5", "ib0 eth1"),
    ],
)
def test_the_interface_setting(setting, names):
    assert [address.interface for address in select(ADDRESSES, setting)] == names.split()


@pytest.mark.parametrize("setting", ["wlan0", "^eth,ib", "10.3.0.0/16", ","])
def test_no_match_lists_what_exists(setting):
    with pytest.raises(ValueError, match=r"matches no .* eth1 \(10.1.0.5/16\), eth10"):
        select(ADDRESSES, setting)


@pytest.mark.parametrize(
    "cluster",
    [{"rate": "1gbit"}, {"ipv4": False, "ipv6": True}],
    ids=["IPv4", "IPv6"],
    indirect=True,
)
def test_hosts_are_numbered_by_first_appearance_whatever_their_names(cluster, spread, tmp_path):
    for host in cluster:
        host.configure("hostname twin")
        host.hosts_file.write_text("127.0.0.1 localhost\n127.0.1.1 twin\n")
    layout = [1, 0, 0, 1]
    lines = spread(layout)
    assert [line["hosts"] for line in lines] == [[0, 1, 1, 0]] * 4
    assert routes(lines) == [main_routes(cluster)[host] for host in layout]
    assert not os.listdir(tmp_path)


def test_the_route_that_works_is_found(cluster, spread):
    for index, host in enumerate(cluster):
        host.configure(
            # Both hosts have this address.
            "ip link add docker0 type bridge",
            "ip address add 172.17.0.1/16 dev docker0",
            # This looks like a shared subnet, and leads nowhere.
            "ip link add dead type veth peer name nowhere",
            f"ip address add 10.5.0.{index + 1}/24 dev dead",
            "for link in docker0 dead nowhere; do ip link set $link up; done",
            # Made anew below, so that it is the last to be tried.
            f"ip link delete {hosts.INTERFACE}",
        )
    add_cable(cluster, "live", ["10.6.0.1/24", "10.6.0.2/24"])
    assert routes(spread([0, 1])) == [("live", "10.6.0.1"), ("live", "10.6.0.2")]


def test_the_interface_that_is_named_is_used(cluster, spread):
    add_cable(cluster, "fast0", ["10.6.0.1/24", "10.6.0.2/24"])
    fast = [("fast0", "10.6.0.1"), ("fast0", "10.6.0.2")]
    assert routes(spread([0, 1], MIXCOMM_INTERFACE="fast0")) == fast
    assert routes(spread([0, 1], MIXCOMM_INTERFACE="^fast0")) == main_routes(cluster)


def test_the_fastest_card_is_used_unless_another_is_named(cluster, spread):
    # A tunnel's or an overlay's rate says nothing of the network beneath it.
    for index, (name, megabits) in enumerate([("ib0", 100_000), ("flannel0", 400_000)]):
        add_cable(cluster, name, [f"10.6.{index}.1/24", f"10.6.{index}.2/24"])
        for host in cluster:
            cards.set_speed(host, name, megabits)
    assert routes(spread([0, 1])) == [("ib0", "10.6.0.1"), ("ib0", "10.6.0.2")]
    assert routes(spread([0, 1], MIXCOMM_INTERFACE="eth0,ib0")) == main_routes(cluster)


def test_a_routed_card_counts_and_so_does_its_slower_end(cluster, spread):
    add_cable(cluster, "lopsided", ["10.5.0.1/24", "10.5.0.2/24"])
    add_cable(cluster, "routed", ["10.6.0.1/32", "10.6.1.1/32"])
    for host, megabits in zip(cluster, (400_000, 1000), strict=True):
        host.configure("ip route add 10.6.0.0/16 dev routed")
        cards.set_speed(host, "routed", 100_000)
        cards.set_speed(host, "lopsided", megabits)
    assert routes(spread([0, 1])) == [("routed", "10.6.0.1"), ("routed", "10.6.1.1")]


def test_a_fast_card_that_misses_a_host_is_passed_over(start_rank, own_cluster):
    cluster = own_cluster(3)
    add_cable(cluster.hosts[:2], "ib0", ["10.6.0.1/24", "10.6.0.2/24"])
    for host in cluster.hosts[:2]:
        cards.set_speed(host, "ib0", 100_000)
    jobs = [start_rank(host.command(MEMBER), rank, 3) for rank, host in enumerate(cluster)]
    assert routes(all_said(jobs)) == main_routes(cluster)


def test_no_route_names_what_was_tried(cluster, spread):
    cluster[1].configure("ip address flush dev eth0", "ip address add 10.9.0.2/24 dev eth0")
    listener, client = spread([0, 1], MIXCOMM_TIMEOUT=2.5)
    assert (listener["ranks"], client["ranks"]) == ([1], [0])
    assert "rank 0 cannot be reached from rank 1 (10.77.0.1 port" in client["message"]
    assert "Network is unreachable" in client["message"]


@pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="needs mpi4py")
def test_mpirun_across_hosts(cluster, start):
    lines = start(cluster.mpirun(MEMBER, ranks_per_host=2)).said()
    assert [(line["launcher"], line["hosts"]) for line in lines] == [("Open MPI", [0, 0, 1, 1])] * 4
    assert routes(lines[::2]) == main_routes(cluster)


def test_a_cluster_ends_what_runs_on_it(start):
    if reason := hosts.unavailable():
        pytest.skip(reason)
    with hosts.Cluster(1) as cluster:
        job = start(cluster[0].command(["sh", "-c", "hostname; exec sleep 600"]))
        assert job.process.stdout.readline() == "host0\n"
    assert wait_until(job.process.poll) == -9
