"""Clocks, statistics, bandwidth and memory."""

import subprocess
import sys
from itertools import combinations, count
from types import SimpleNamespace

import numpy as np
import pytest

from mixcomm import _bandwidth as bandwidth
from mixcomm._tools.bench import timing
from mixcomm._tools.bench.buffer_pool import BufferPool
from mixcomm._tools.bench.devices import Host
from mixcomm._tools.bench.dtypes import DTYPES
from mixcomm._tools.bench.memory import available_memory
from mixcomm._tools.bench.operations import OPERATIONS, Case
from mixcomm._tools.bench.results import Times

G = 1 << 30


def test_waiting_for_late_ranks_is_not_timed(monkeypatch):
    now = [0]
    monkeypatch.setattr(timing, "perf_counter_ns", lambda: now[0])

    def lasting(microseconds):
        return lambda: now.__setitem__(0, now[0] + 1000 * microseconds)

    calls, barrier = [lasting(2), lasting(3)], lasting(500)
    assert timing.HostTimer().one_by_one(calls, barrier) == [2, 3]
    assert timing.HostTimer().back_to_back(calls, barrier) == 5


def test_events_enclose_the_calls_alone_and_are_waited_for():
    log, names = [], count()

    class Event:
        def __init__(self, enable_timing):
            self.name = next(names)

        def record(self):
            log.append(f"record {self.name}")

        def synchronize(self):
            log.append(f"wait {self.name}")

        def elapsed_time(self, end):
            return 0.25 * (end.name - self.name)

    timer = timing.EventTimer(SimpleNamespace(Event=Event, synchronize=lambda: log.append("idle")))
    assert timer.one_by_one([lambda: log.append("call")], lambda: log.append("barrier")) == [250]
    assert log == ["idle", "barrier", "idle", "record 0", "call", "record 1", "wait 1"]


def test_statistics():
    assert Times.summarise(range(200, 0, -1), [1, 9, 2]) == Times(100.5, 100.5, 198, 200, 2)


@pytest.mark.parametrize(
    ("op", "factor"),
    [("all_reduce", 1.5), ("broadcast", 1), ("reduce", 1), ("pt2pt", 1)]
    + [(op, 0.75) for op in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")],
)
def test_bus_bandwidth_on_four_ranks(op, factor):
    assert bandwidth.algbw(2_000_000, time_us=1000) == 2
    assert bandwidth.busbw(op, 2_000_000, time_us=1000, ranks=4) == 2 * factor


def test_slots_are_apart_and_within_their_room():
    case = Case(OPERATIONS["all_gather"], DTYPES["float32"], 2, 1024, in_place=False)
    slots = BufferPool(Host(), rank=1).allocate_slots(case, room=20_000)
    buffers = [buffer for slot in slots for buffer in slot]
    assert [len(buffer) for buffer in buffers] == [2048, 4096] * 3
    assert not any(np.shares_memory(*pair) for pair in combinations(buffers, 2))


@pytest.mark.parametrize(
    ("cgroup", "files", "available"),
    [
        ("0::/job", {"job/memory.max": "max", "job/memory.current": G}, 16 * G),
        (
            "0::/job/step",
            {
                "job/memory.max": 8 * G,
                "job/memory.current": 3 * G,
                "job/memory.stat": f"active_file 5\ninactive_file {G}",
                "job/step/memory.max": "max",
            },
            6 * G,
        ),
        (
            "5:cpu:/\n4:memory:/seen/only/outside",
            {"memory/memory.limit_in_bytes": 4 * G, "memory/memory.usage_in_bytes": G},
            3 * G,
        ),
    ],
)
def test_available_memory_heeds_the_host_and_every_cgroup(tmp_path, cgroup, files, available):
    tree = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    tree["proc/meminfo"] = f"MemTotal: {64 << 20} kB\nMemAvailable:   {16 << 20} kB"
    tree["proc/self/cgroup"] = cgroup
    tree["proc/self/mountinfo"] = (
        "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
        "31 30 0:27 /seen/only/outside /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
    )
    for name, content in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert available_memory(sharers=4, root=tmp_path) == available // 4


def test_available_memory_heeds_ulimit():
    script = (
        f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({G}, {G}))\n"
        "from mixcomm._tools.bench.memory import available_memory; print(available_memory(1))"
    )
    assert 0 < int(subprocess.check_output([sys.executable, "-c", script], timeout=30)) < G
