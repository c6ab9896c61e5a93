"""Test hosts: network namespaces on one bridge, each with a host name of its own.

    with Cluster(2, rate="1gbit") as cluster:
        cluster[1].run(["ip", "address"])
        subprocess.run(cluster.mpirun([sys.executable, "job.py"]))

A namespace has no name, only a process that holds it open until our end of a pipe closes. So
clusters cannot collide, none outlives its maker, and the machine's own network is never touched.
"""

import contextlib
import functools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from mixcomm._launcher.local import find_mpirun

INTERFACE = "eth0"
SUBNET = "10.77.0.0/24"

_TOOLS = ("ip", "tc", "unshare", "nsenter", "mount", "hostname")
_DELAY_LINE = Path(__file__).with_name("delay_line.py")
_SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


@functools.cache
def unavailable():
    """Why this machine cannot have test hosts, or None if it can: a reason to skip with."""
    if os.geteuid() != 0:
        return "test hosts are network namespaces, which need root"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool, path=_SEARCH_PATH)]:
        return f"test hosts need {', '.join(missing)} (from iproute2 and util-linux)"
    try:
        with Cluster(1):
            return None
    except RuntimeError as error:
        return f"cannot make test hosts: {error}"


class Host:
    def __init__(self, name, hosts_file, address=None, address6=None):
        self.name, self.address, self.address6 = name, address, address6
        self.hosts_file = hosts_file  # Its /etc/hosts, which a test may rewrite.
        setup = (
            f"hostname {name} && mount -t sysfs sysfs /sys && ip link set lo up"
            f" && mount --bind {shlex.quote(str(hosts_file))} /etc/hosts && echo ready && exec cat"
        )
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", setup],
            env={"PATH": _SEARCH_PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        if (answer := self._holder.stdout.readline().strip()) != "ready":
            self._holder.communicate()
            raise RuntimeError(answer)
        self.pid = self._holder.pid

    def command(self, command):
        """The command line that runs `command` here, in the caller's working directory."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--wd=."]
        return [*enter, *map(str, command)]

    def run(self, command, *, timeout=60, **options):
        return subprocess.run(
            self.command(command), capture_output=True, text=True, timeout=timeout, **options
        )

    def configure(self, *lines):
        """Run shell lines such as "ip link add ...", all of which must succeed."""
        result = self.run(["sh", "-ec", "\n".join(lines)], env={"PATH": _SEARCH_PATH})
        if result.returncode:
            raise RuntimeError(f"on {self.name}, {lines}: {result.stderr.strip()}")

    def await_carrier(self, device):
        """The kernel may take a second to see it, and until then the card is a last resort."""
        self.configure(f"while ip link show {device} | grep -q 'state .*DOWN'; do sleep 0.01; done")

    def close(self):
        """End whatever still runs here, and with that the host."""
        namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == namespace:
                    os.kill(int(pid), signal.SIGKILL)
        self._holder.communicate()


class Cluster:
    """`count` hosts. `rate`, such as "1gbit", limits each host's link in both directions, and
    may be a list with an entry for each host. `flow_rate` limits each flow that leaves a host.
    What leaves a host is late by `delay` seconds, and a share `loss` of its packets is dropped.
    """

    def __init__(self, count, *, rate=None, flow_rate=None, delay=0, loss=0, ipv4=True, ipv6=False):
        self._count, self._flow_rate, self._ipv4, self._ipv6 = count, flow_rate, ipv4, ipv6
        self._rates = rate if isinstance(rate, list) else [rate] * count
        self._delay, self._loss = delay, loss
        self.hosts = []

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self._switch = self._new_host("switch")
            self._switch.configure("ip link add bridge type bridge", "ip link set bridge up")
            self.hosts = [self._plug_in(index) for index in range(self._count)]
            names = "".join(f"{h.address or h.address6} {h.name}\n" for h in self.hosts)
            for host in self.hosts:
                host.hosts_file.write_text("127.0.0.1 localhost\n::1 localhost\n" + names)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def __getitem__(self, index):
        return self.hosts[index]

    def __len__(self):
        return len(self.hosts)

    def cut_off(self, index):
        """The switch drops all that goes to or from the host, which is told nothing."""
        self._switch.configure(f"ip link set port{index} nomaster")

    def reconnect(self, index):
        self._switch.configure(f"ip link set port{index} master bridge")

    def drop_large_packets(self, index):
        """The host's port on the switch gets a smaller MTU than the hosts have."""
        # A virtual link would pass several packets as one, whatever their size.
        self._switch.configure(f"ip link set port{index} mtu 1400 gso_max_segs 1")
        self[index].configure(f"ip link set {INTERFACE} gso_max_segs 1")

    def mpirun(self, command, *, ranks_per_host=1, options=()):
        """The Open MPI command line that runs `command` on all hosts, starting from the first."""
        # Stands in for ssh: options, a host, and the words of a shell command.
        cases = "".join(
            f'{host.address}|{host.name}) exec {shlex.join(host.command(["sh", "-c"]))} "$*";;\n'
            for host in self.hosts
        )
        agent = self._directory / "agent"
        agent.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nhost=$1; shift\n'
            f'case "$host" in\n{cases}esac\necho "no test host $host" >&2; exit 255\n'
        )
        agent.chmod(0o700)
        slots = ",".join(f"{host.address}:{ranks_per_host}" for host in self.hosts)
        mpirun = [find_mpirun(), "--allow-run-as-root", "--bind-to", "none", "-H", slots]
        mpirun += ["--mca", "plm_rsh_agent", agent, "--mca", "btl_tcp_if_include", SUBNET]
        return self[0].command([*mpirun, *options, *command])

    def _new_host(self, name, *addresses):
        hosts_file = self._directory / f"{name}.hosts"
        hosts_file.touch()
        host = Host(name, hosts_file, *addresses)
        self._stack.callback(host.close)
        return host

    def _plug_in(self, index):
        address = SUBNET.replace("0/24", str(index + 1)) if self._ipv4 else None
        address6 = f"fd77::{index + 1}" if self._ipv6 else None
        host, port = self._new_host(f"host{index}", address, address6), f"port{index}"
        self._switch.configure(
            self._lay_cable(port, host),
            f"ip link set {port} master bridge up",
            *_limit_link(port, self._rates[index]),
        )
        lines = [f"ip address add {address}/24 dev {INTERFACE}"] if address else []
        lines += [f"ip address add {address6}/64 dev {INTERFACE} nodad"] if address6 else []
        lines += [f"ip link set {INTERFACE} up"]
        lines += _limit_flows(self._flow_rate) or _limit_link(INTERFACE, self._rates[index])
        host.configure(*lines)
        host.await_carrier(INTERFACE)
        self._switch.await_carrier(port)
        return host

    def _lay_cable(self, port, host):
        """Returns the switch's shell line that gives `host` the other end of `port`."""
        if not (self._delay or self._loss):
            return f"ip link add {port} type veth peer name {INTERFACE} netns {host.pid}"
        command = [sys.executable, "-I", _DELAY_LINE, port, INTERFACE, self._delay, self._loss]
        line = subprocess.Popen(self._switch.command([*command, host.name]), stdout=subprocess.PIPE)
        self._stack.callback(self._stack.enter_context(line).kill)
        if not line.stdout.readline():
            raise RuntimeError("delay and loss need TAP devices, from /dev/net/tun")
        # The queue holds what is sent while the delay line waits for a core.
        return f"ip link set {INTERFACE} txqueuelen 10000 netns {host.pid}"


def _limit_link(device, rate):
    # The burst lets short transfers beat the rate, so measure with megabytes.
    limit = f"tc qdisc add dev {device} root tbf rate {rate} burst 256kb latency 20ms"
    return [limit] if rate else []


def _limit_flows(rate):
    """Bits 1 to 4 of both ports pick one of 256 classes, so two flows may share one."""
    if not rate:
        return []
    commands = [f"qdisc add dev {INTERFACE} root handle 1: htb"]
    for number in range(256):
        ports, name = (number >> 4) << 17 | (number & 15) << 1, f"1:{number + 1:x}"
        commands += [
            f"class add dev {INTERFACE} parent 1: classid {name} htb rate {rate} quantum 65536",
            f"filter add dev {INTERFACE} parent 1: protocol ip prio 1"
            f" u32 match u32 {ports:#x} 0x001e001e at 20 flowid {name}",
        ]
    return ["tc -batch - <<END", *commands, "END"]
