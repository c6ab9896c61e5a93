"""The live probe. Planted effects are large, so that they show on a loaded machine."""

import subprocess
from itertools import combinations

import pytest

from mixcomm._tools.cli import main
from mixcomm._tools.doctor.links import round_robin
from mixcomm._tools.doctor.timer import is_set_by_the_link
from tests.bench.running import environment
from tests.doctor.running import DOCTOR, Report, probe
from tests.support.load import IGNORE_LOAD, busy_cores

# The probe ends when it is done. This only keeps load from making it skip a part.
UNHURRIED = ("--seconds", "90")


def test_a_capped_link(hosts, tmp_path):
    report = probe(hosts(2, rate="200mbit"), tmp_path, *UNHURRIED, prelude=IGNORE_LOAD)

    assert report.only("link-saturated")["evidence"]["rate_GBps"] == pytest.approx(0.025, rel=0.5)
    assert report.only("compression-pays")["evidence"]["predicted_gain"] > 1.5
    assert not {"flow-limited", "slow-link", "no-tcp"} & set(report.kinds)
    (link,) = report["links"]
    assert link["ranks"] == [0, 1]
    assert link["bandwidth_GBps"] == pytest.approx(0.025, rel=0.5)


def test_capped_flows(hosts, tmp_path):
    report = probe(
        hosts(2, flow_rate="200mbit"),
        tmp_path,
        *UNHURRIED,
        prelude=IGNORE_LOAD,
        MIXCOMM_TCP_STREAMS="1",
    )

    finding = report.only("flow-limited")
    assert finding["evidence"]["predicted_gain"] > 1.5
    assert f"MIXCOMM_TCP_STREAMS={finding['evidence']['streams']} " in finding["advice"]
    assert "link-saturated" not in report.kinds


@pytest.mark.slow
def test_a_busy_machine_is_named_and_a_plain_link_is_not_blamed(hosts, tmp_path):
    two = hosts(2, rate="1gbit")
    with busy_cores():
        report = probe(two, tmp_path, "--seconds", "8")

    assert report.only("busy-machine")["ranks"] == [0, 1]
    assert not {"flow-limited", "slow-link", "straggler", "jitter"} & set(report.kinds)
    assert "cannot be judged" in report["meta"]["notes"][-1]


@pytest.mark.parametrize(
    ("one_ms", "eight_ms", "holds"),
    [
        ([87, 84, 90], [88, 85, 101], True),
        ([87, 84, 90], [16, 30, 25], True),
        ([87, 84, 90], [60, 55, 58], False),
        ([87, 140, 110], [16, 30, 25], False),
        ([9, 9, 9], [3, 3, 3], False),
        ([87], [20], False),
    ],
)
def test_under_load_only_long_and_steady_calls_are_judged(one_ms, eight_ms, holds):
    times = {"1": [1e3 * ms for ms in one_ms], "8": [1e3 * ms for ms in eight_ms]}
    assert is_set_by_the_link(times, "1") == holds


def test_one_slow_host_among_three(hosts, tmp_path):
    report = probe(hosts(3, rate=["1gbit", "50mbit", "1gbit"]), tmp_path, *UNHURRIED)

    finding = report.only("slow-link")
    assert (finding["ranks"], finding["evidence"]["host"]) == ([1], "host1")
    assert [link["ranks"] for link in report["links"]] == [[0, 1], [0, 2], [1, 2]]


def test_ranks_run_out_of_time_together(hosts, tmp_path):
    report = probe(hosts(3, rate="5mbit"), tmp_path, "--seconds", "1")

    assert any("raise --seconds" in note for note in report["meta"]["notes"])


@pytest.mark.parametrize(("backend", "ranks"), [("auto", 1), ("auto", 3), ("mpi", 2)])
def test_on_one_host(tmp_path, backend, ranks):
    flags = ["-np", str(ranks), "--backend", backend, "--json", tmp_path / "doctor.json"]
    env = environment(tmp_path) | {"OMP_NUM_THREADS": "4096", "MIXCOMM_TRACE": str(tmp_path / "t")}
    done = subprocess.run(
        [*DOCTOR, *flags, *UNHURRIED], env=env, capture_output=True, text=True, timeout=120
    )

    assert (done.returncode, done.stderr) == (0, "")
    report = Report(tmp_path / "doctor.json")
    assert report["meta"]["backends"] == ["native" if backend == "auto" else backend]
    assert report.only("oversubscribed")["ranks"] == list(range(ranks))
    assert report.only("no-tcp")["summary"] in done.stdout
    assert len(report["links"]) == ranks * (ranks - 1) // 2
    assert not (tmp_path / "t").exists()


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_every_pair_comes_once_and_no_rank_twice_in_a_round(count):
    rounds = list(round_robin(range(count)))

    assert sorted(pair for pairs in rounds for pair in pairs) == [*combinations(range(count), 2)]
    assert all(len({rank for pair in pairs for rank in pair}) == 2 * len(pairs) for pairs in rounds)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--backend glooo", "--backend glooo is not a backend"),
        ("--backend nccl --device cpu", "takes only GPU tensors"),
        ("--json no/such/file.json", "there is no directory"),
        ("no-such-traces", "cannot read no-such-traces"),
        ("tests -np 2", "-np is for probing live ranks"),
        ("tests --json run.rank0.trace", "choose another name"),
    ],
)
def test_bad_input(line, message, capsys):
    assert main(["doctor", *line.split()]) == 1
    assert message in capsys.readouterr().err
