"""The plugin reads mixcomm's variables as the rest of mixcomm does, which is the reference here."""

import json
import re
import sys

import pytest

from mixcomm.settings import DEFAULT_TCP_STREAMS, MOST_TCP_STREAMS, load_settings
from tests.nccl_plugin.proxy import PluginError
from tests.support import cards

INTERFACES = [
    *("", "eth", "eth1", "eth10,eth1", " eth10 , lo ", "eth1,,eth", "docker,eth0", "lo", "down0"),
    *("10.1.0.0/16", "10.1.2.3/255.255.0.0", "10.10.0.1", "10.0.0.0/12", "fd77::/16", "0.0.0.0/0"),
    *("^", "^eth1", " ^docker,10.77.0.0/24", "^eth1,^docker", "^eth,docker"),
    *("eth1,^docker", "ib", "10.1.0.0/33", "=eth1", ",", "fe80::/10"),
]
CHOOSE_IN_PYTHON = """
import json, sys
from mixcomm._bootstrap.interfaces import local_addresses, select
for setting in sys.argv[1:]:
    try:
        print(json.dumps([[a.interface, a.ip] for a in select(local_addresses(), setting)]))
    except ValueError:
        print("null")
"""


@pytest.fixture(scope="module")
def host(new_cluster):
    host = new_cluster(1, ipv6=True)[0]
    host.configure(
        "ip link add docker0 type veth peer name eth10",
        "ip link add eth1 type veth peer name down0",
        "ip address add 172.17.0.1/16 dev docker0",
        "ip address add 10.10.0.1/16 dev eth10",
        "ip address add 10.1.0.1/16 dev eth1",
        "ip address add 10.2.0.1/16 dev down0",
        *(f"ip link set {name} up" for name in ("docker0", "eth10", "eth1")),
    )
    for name in ("eth10", "docker0"):
        host.await_carrier(name)
    cards.set_speed(host, "eth10", 100_000)
    cards.set_speed(host, "docker0", 400_000)
    return host


def addresses(proxy):
    return [list(pair) for pair in re.findall(r"(\w+) \((\S+)\)", proxy.log[0])]


def streams(proxy):
    return int(re.search(r"with (\d+) TCP stream", proxy.log[0])[1])


def test_interfaces_are_chosen_as_in_python(start, host):
    def chosen(setting):
        try:
            return addresses(start(host=host, MIXCOMM_INTERFACE=setting))
        except PluginError:
            return None

    lines = host.run([sys.executable, "-c", CHOOSE_IN_PYTHON, *INTERFACES], check=True).stdout
    expected = dict(zip(INTERFACES, map(json.loads, lines.splitlines()), strict=True))
    assert {setting: chosen(setting) for setting in INTERFACES} == expected
    assert expected[""][0] == ["eth10", "10.10.0.1"]


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({"NCCL_SOCKET_IFNAME": "eth1"}, {"eth1", "eth10"}),
        ({"NCCL_SOCKET_IFNAME": "=eth1,lo"}, {"eth1", "lo"}),
        ({"NCCL_SOCKET_IFNAME": "^=eth1,eth0"}, {"eth10", "docker0"}),
        ({"NCCL_SOCKET_IFNAME": "eth1", "MIXCOMM_INTERFACE": "eth0"}, {"eth0"}),
    ],
)
def test_nccls_own_choice_of_interface_is_the_default(start, host, variables, names):
    assert {name for name, _ in addresses(start(host=host, **variables))} == names


def test_a_host_with_no_network_uses_loopback(start, new_cluster):
    host = new_cluster(1, ipv4=False)[0]
    assert addresses(start(host=host))[0] == ["lo", "127.0.0.1"]


@pytest.mark.parametrize("value", ["", "1", " 012 ", MOST_TCP_STREAMS])
def test_stream_counts(start, value):
    expected = load_settings({"MIXCOMM_TCP_STREAMS": str(value)}).tcp_streams
    assert streams(start(MIXCOMM_TCP_STREAMS=value)) == (expected or DEFAULT_TCP_STREAMS)


def test_nccls_own_socket_count_is_the_default(start):
    nccls = {"NCCL_SOCKET_NTHREADS": 2, "NCCL_NSOCKS_PERTHREAD": 3}
    assert streams(start(**nccls)) == 6
    assert streams(start(**nccls, MIXCOMM_TCP_STREAMS=4)) == 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("MIXCOMM_TCP_STREAMS", v) for v in ("0", "-1", "+2", "4x", "2.0", "9" * 30)),
        ("MIXCOMM_TCP_STREAMS", str(MOST_TCP_STREAMS + 1)),
        *(("MIXCOMM_TIMEOUT", v) for v in ("0", "nan", "10s")),
    ],
)
def test_a_bad_value_gets_the_same_complaint(start, name, value):
    with pytest.raises(ValueError, match=name) as in_python:
        load_settings({name: value})
    with pytest.raises(PluginError) as in_plugin:
        start(**{name: value})
    assert str(in_plugin.value) == f"INVALID_USAGE: WARN NET/mixcomm: {in_python.value}"


def test_an_interface_that_is_not_there(start):
    complaint = r"MIXCOMM_INTERFACE='nothing': it matches no .* are up: .*lo \(127.0.0.1/8\)"
    with pytest.raises(PluginError, match=complaint):
        start(MIXCOMM_INTERFACE="nothing")
