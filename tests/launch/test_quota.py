"""CPU quotas: reading them, and what the launcher and the waiting ranks make of them."""

import os
import sys
import textwrap
from contextlib import ExitStack

import pytest

from mixcomm._cgroups import cpu_quota, cpu_quotas, is_short_of_quota
from tests.launch.jobs import MIXCOMM, all_said
from tests.support.cgroups import Unavailable, cpu_limited, inside

V1 = "37 36 0:33 {} /cg/cpu,cpuacct rw,relatime shared:9 - cgroup cgroup rw,cpu,cpuacct"
V2 = "46 36 0:42 {} /cg rw,relatime - cgroup2 cgroup2 rw"
CPUSET = "39 36 0:35 / /cg/cpuset rw - cgroup cgroup rw,cpuset"


def v1(folder, quota, period=100_000):
    return {f"cg/{folder}/cpu.cfs_quota_us": quota, f"cg/{folder}/cpu.cfs_period_us": period}


def write_tree(root, cgroup, mounts, files):
    tree = {"proc/self/cgroup": cgroup, "proc/self/mountinfo": "\n".join(mounts), **files}
    for name, content in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


TREES = {
    "no cgroups": ("", [], {}, None),
    "nothing mounted": ("0::/job", [], {"cg/job/cpu.max": "100000 100000"}, None),
    "v2 without a limit": ("0::/job", [V2.format("/")], {"cg/job/cpu.max": "max 100000"}, None),
    "v2 in a namespace": ("0::/", [V2.format("/")], {"cg/cpu.max": "150000 100000"}, 1.5),
    "v2 with a tighter ancestor": (
        "0::/pod/job:1/step",
        [V2.format("/")],
        {"cg/pod/cpu.max": "25000 50000", "cg/pod/job:1/cpu.max": "400000 100000"},
        0.5,
    ),
    "v2 mounted before the namespace was made": (
        "0::/step",
        [V2.format("/../..")],
        {
            "cg/pod/ours/step/cgroup.procs": f"1\n{os.getpid()}",
            "cg/pod/ours/cpu.max": "300000 100000",
            "cg/pod/theirs/step/cgroup.procs": "1",
            "cg/pod/theirs/cpu.max": "100000 100000",
        },
        3,
    ),
    "v2 moved out of the namespace": (
        "0::/../other",
        [V2.format("/")],
        {"cg/cpu.max": "100000 100000"},
        None,
    ),
    "a space in the mount point": (
        "0::/",
        [r"46 36 0:42 / /c\040g rw - cgroup2 none rw"],
        {"c g/cpu.max": "200000 100000"},
        2,
    ),
    "a damaged file": ("0::/", [V2.format("/")], {"cg/cpu.max": "5 0"}, None),
    "v1 without a limit": ("2:cpu,cpuacct:/", [V1.format("/")], v1("cpu,cpuacct", -1), None),
    "v1 beside v2": (
        "3:cpuset:/\n2:cpu,cpuacct:/pod/job\n0::/",
        [V2.format("/"), CPUSET, V1.format("/")],
        v1("cpu,cpuacct/pod", 800_000) | v1("cpu,cpuacct/pod/job", 250_000) | v1("cpuset", 1000),
        2.5,
    ),
    "v1 in a container without a namespace": (
        "2:cpu,cpuacct:/docker/abc",
        [V1.format("/docker/abc")],
        v1("cpu,cpuacct", 50_000) | v1("cpu,cpuacct/docker/abc", 1000),
        0.5,
    ),
    "v1 with another container's mount": (
        "2:cpu,cpuacct:/docker/abc",
        [V1.format("/docker/ab")],
        v1("cpu,cpuacct", 50_000),
        None,
    ),
}


@pytest.mark.parametrize("name", TREES)
def test_the_tightest_quota_is_read(tmp_path, name):
    *tree, expected = TREES[name]
    write_tree(tmp_path, *tree)
    assert cpu_quota(tmp_path) == expected


def test_a_quota_has_one_key_inside_and_outside_a_container(tmp_path):
    host, container = tmp_path / "host", tmp_path / "container"
    files = {"cg/pod/cpu.max": "200000 100000", "cg/pod/job/cpu.max": "100000 100000"}
    write_tree(host, "0::/pod/job", [V2.format("/")], files)
    write_tree(container, "0::/", [V2.format("/")], {})
    (container / "cg").symlink_to(host / "cg/pod/job")
    assert sorted(cpu_quotas(host).values()) == [1, 2]
    assert cpu_quotas(container).items() < cpu_quotas(host).items()
    assert cpu_quota(container) == 1


@pytest.mark.parametrize(
    ("quotas", "masks", "short"),
    [
        ([{}, {}], [[0, 1]] * 2, []),
        ([{"a": 1}] * 2, [[0, 1]] * 2, [0, 1]),
        ([{"a": 1.5}] * 2, [[0], [1]], [0, 1]),
        ([{"a": 2}] * 2, [[0, 1, 2, 3]] * 2, []),
        ([{"a": 2}] * 8, [[0, 1]] * 8, []),
        ([{"a": 1}, {"b": 1}], [[0, 1]] * 2, []),
        ([{"a": 1, "pod": 1.5}, {"b": 1, "pod": 1.5}, {"c": 1}], [[0, 1, 2]] * 3, [0, 1]),
        ([{"a": 0.5}, {}], [[0, 1]] * 2, [0]),
    ],
)
def test_who_is_short_of_quota(quotas, masks, short):
    assert [rank for rank in range(len(masks)) if is_short_of_quota(rank, quotas, masks)] == short


@pytest.fixture
def limit():
    """`limit(cpus)` makes a cgroup. Name this before `start`, so that the jobs end first."""
    if len(os.sched_getaffinity(0)) < 2 or (cpu_quota() or 2) < 2:
        pytest.skip("it needs two CPUs")
    with ExitStack() as stack:

        def make(cpus):
            try:
                return stack.enter_context(cpu_limited(cpus))
            except Unavailable as reason:
                pytest.skip(str(reason))

        yield make


def test_the_launcher_counts_threads_from_the_quota(limit, start, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (script := tmp_path / "script.py").write_text("import os; print(os.environ['OMP_NUM_THREADS'])")
    command = [*MIXCOMM, "run", "-np", "1", script]
    jobs = [start(inside(limit(cpus), command)) for cpus in (0.9, 1.5, 2)]
    assert [(job.finish(), job.out) for job in jobs] == [(0, "1\n"), (0, "1\n"), (0, "2\n")]


@pytest.mark.parametrize(
    ("cpus", "shared", "rationed"), [(1, True, True), (2, True, False), (1, False, False)]
)
def test_only_ranks_that_outnumber_their_quota_stop_yielding(
    limit, start_rank, cpus, shared, rationed
):
    source = """
        import json, time, mixcomm, numpy as np
        with mixcomm.init() as comm:
            rationed = not all(mixcomm._core.may_yield() for _ in range(100_000))
            x = np.zeros(1)
            for turn in range(1000):
                if turn % 2 == comm.rank:
                    if turn % 7 == 0:
                        time.sleep(0.001)
                    comm.send(x + 1, 1 - comm.rank, async_op=turn % 3 == 0)
                else:
                    comm.recv(x, 1 - comm.rank)
                comm.all_reduce(x, op="max")
                assert x[0] == turn + 1
        print(json.dumps({"rationed": rationed}))
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    folders = [limit(cpus)] * 2 if shared else [limit(cpus), limit(cpus)]
    jobs = [start_rank(inside(folder, command), rank, 2) for rank, folder in enumerate(folders)]
    assert all_said(jobs) == [{"rationed": rationed}] * 2
