"""Dumps of torch's flight recorder: real ones from Gloo, and NCCL's as its source writes them."""

import json
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mixcomm._tools.doctor.findings import diagnose
from mixcomm._tools.doctor.recordings import examine_path
from tests.doctor.running import DOCTOR
from tests.support.traces import record, write_rank

JOBS = Path(__file__).with_name("gloo_jobs.py")
START, TIMEOUT = 1_700_000_000, 600
GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [1, 3]}
PREFIX = "comm_lib_trace_rank_"


def call(op="all_reduce", group="0", shape=(4,), dtype="Float", line=10, done=True):
    return {"op": op, "group": group, "shape": shape, "dtype": dtype, "line": line, "done": done}


def waits(op="all_reduce", line=20, **others):
    return call(op, line=line, done=False, **others)


def batch(*calls):
    """What `batch_isend_irecv` records: its calls never finish, and a last entry has the state."""
    closing = calls[0] | {"op": "coalesced", "shape": None}
    return [*(each | {"done": False, "batched": True} for each in calls), closing]


def nccl_dump(rank, calls, kept):
    collectives, messages, entries = dict.fromkeys(GROUPS, 0), dict.fromkeys(GROUPS, 0), []
    own = [name for name, members in GROUPS.items() if rank in members]
    in_batch = False
    for index, each in enumerate(calls):
        group, is_p2p = each["group"], each["op"].startswith(("send", "recv"))
        if not in_batch:
            (messages if is_p2p else collectives)[group] += 1
        in_batch = "batched" in each
        shapes = [list(each["shape"])] if each["shape"] else []
        frames = [
            ("/venv/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py", 2900),
            ("/usr/lib/python3.12/contextlib.py", 81),
            ("/home/me/torch/train.py", each["line"]),
            ("/home/me/torch/main.py", 3),
        ]
        entry = {
            "frames": [{"name": "f", "filename": file, "line": line} for file, line in frames],
            "record_id": index,
            "pg_id": own.index(group),
            "process_group": (group, "default_pg" if group == "0" else "undefined"),
            "collective_seq_id": collectives[group],
            "p2p_seq_id": messages[group],
            "profiling_name": f"nccl:{each['op']}",
            "time_created_ns": START * 10**9 + index * 10**6,
            "state": "completed" if each["done"] else "scheduled",
            "retired": each["done"],
            "timeout_ms": TIMEOUT * 1000,
            "is_p2p": is_p2p,
        }
        for side in ("input", "output"):
            entry |= {f"{side}_sizes": shapes, f"{side}_dtypes": [each["dtype"]] * len(shapes)}
        entries.append(entry)
    config = {name: {"name": name, "ranks": str(GROUPS[name])} for name in own}
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries[-kept:]}


def write(folder, programs, kept=2000, after=TIMEOUT, prefix=PREFIX):
    """Each rank's calls, after three of the world. A rank with None leaves no dump."""
    for rank, calls in enumerate(programs):
        if calls is not None:
            file = folder / f"{prefix}{rank}"
            file.write_bytes(pickle.dumps(nccl_dump(rank, [call()] * 3 + calls, kept), 2))
            os.utime(file, (START + after, START + after))
    return folder


def blame(path):
    return [(each.evidence["cause"], each.ranks) for each in diagnose(examine_path(path))]


SKIPPED = [[waits()], [waits()], [], [waits()]]
HANGS = {
    "skipped": (SKIPPED, [2], "train.py:20, where ranks 0, 1, 3 wait for rank 2."),
    "no dump of the culprit": ([[waits()]] * 3 + [None], [3], "Rank 3 left no sound dump"),
    "no dump of another": ([None, *SKIPPED[1:]], [2], "call 4 of the world"),
    "a chain of groups": (
        [[waits(group="1")], [waits(group="2", line=30)], [waits()], []],
        [3],
        "train.py:30, where rank 1 waits for rank 3.",
    ),
    "queued behind it": (
        [[waits(group="1")], [waits(group="2"), waits(group="1")], [], []],
        [3],
        "also holds up rank 0",
    ),
    "another's dump is older": (
        [[], [call()] * 5 + [waits()], [call()] * 5, [call()] * 5 + [waits()]],
        [2],
        "call 9 of the world",
    ),
    "a root ran ahead": (
        [[call("broadcast"), waits()], [waits("broadcast")], [], [waits("broadcast")]],
        [2],
        "(broadcast of float32[4])",
    ),
    "one rank never finished": (
        [[call(), waits()]] * 3 + [[waits(line=10), waits()]],
        [3],
        "Rank 3 was still in call 4 of the world",
    ),
    "a message": (
        [
            [waits()],
            [call("recv 0<-1", "2"), waits("recv 0<-1", group="2")],
            [waits()],
            [call("send 1->0", "2")],
        ],
        [3],
        "the send for rank 1's recv of float32[4] from rank 3",
    ),
    "a batch of messages": (
        [batch(waits("send 0->1"), waits("send 0->2")), batch(call("recv 1<-0")), [], []],
        [2],
        "the recv for rank 0's send",
    ),
    "all entered": ([[waits()]] * 4, [], "No rank was absent from call 4"),
}


@pytest.mark.parametrize("kept", [2000, 3], ids=["whole", "wrapped"])
@pytest.mark.parametrize("name", HANGS)
def test_a_hang(tmp_path, name, kept):
    programs, ranks, said = HANGS[name]
    (finding,) = diagnose(examine_path(write(tmp_path, programs, kept)))

    assert (finding.kind, finding.evidence["cause"], finding.ranks) == ("stuck", "hang", ranks)
    assert finding.summary.startswith("The job hangs at /home/me/torch/train.py:")
    assert said in finding.summary


def test_a_rank_whose_buffer_holds_only_another_group(tmp_path):
    busy = [call(group="1")] * 9
    assert blame(write(tmp_path, [busy, busy, [], []], kept=4)) == []
    assert blame(write(tmp_path, [busy, busy, [waits()], [waits()]], kept=4)) == [("hang", [0, 1])]


@pytest.mark.parametrize(
    "programs",
    [
        [[waits(group="1")], [waits()], [waits()], [waits()]],
        [[waits(group="1"), waits()], [waits(), waits(group="1")], [waits()], [waits()]],
    ],
    ids=["blocked", "queued"],
)
def test_a_deadlock(tmp_path, programs):
    findings = diagnose(examine_path(write(tmp_path, programs)))

    assert [finding.ranks for finding in findings] == [[0, 1]]
    assert all("in a deadlock" in finding.summary for finding in findings)


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        (waits("all_reduce_barrier", line=7), "barrier"),
        (waits(shape=(2, 3), line=7), "all_reduce of float32[2, 3]"),
        (waits(dtype="BFloat16", line=7), "all_reduce of bfloat16[4]"),
    ],
)
def test_a_mismatch_gives_both_sides(tmp_path, odd, said):
    (finding,) = diagnose(examine_path(write(tmp_path, [[waits()], [odd], [waits()], [waits()]])))

    assert (finding.evidence["cause"], finding.ranks) == ("mismatch", [1])
    assert finding.summary.splitlines()[0] == (
        f"The calls are mismatched: rank 1 called {said} at /home/me/torch/train.py:7, but ranks "
        "0, 2, 3 called all_reduce of float32[4] at /home/me/torch/train.py:20."
    )


def test_a_message_of_another_size(tmp_path):
    programs = [[waits("send 0->2")], [], [waits("recv 2<-0", shape=(5,))], []]
    assert blame(write(tmp_path, programs)) == [("mismatch", [0, 2])]


@pytest.mark.parametrize(
    "programs",
    [
        [
            [call(op, shape=(rank + 1,)) for op in ("all_to_all", "gather", "scatter")]
            for rank in range(4)
        ],
        [[call(shape=shape)] for shape in ((4,), (2, 2), (1, 4), (4,))],
        [batch(call("send 0->1"), call("recv 0<-1")), batch(call("recv 1<-0"), call("send 1->0"))],
        [[call()] * count for count in (0, 1, 7, 3)],
        [[call(), waits()], [waits(line=10)], [call(), waits()], [call(), waits()]],
        [[waits()]] * 4,
        [[], None, [], []],
    ],
    ids=["uneven", "shapes", "batches", "other moments", "running", "in flight", "no dump"],
)
def test_a_sound_job_raises_no_alarm(tmp_path, programs):
    assert blame(write(tmp_path, programs, after=0.1)) == []


def test_the_dump_that_an_earlier_run_left_is_not_compared(tmp_path):
    write(tmp_path, [None, None, [call("broadcast")] * 9, None], after=-3600)
    facts = examine_path(write(tmp_path, [[waits()], [waits()], None, [waits()]]))

    assert [(stall.cause, stall.blamed) for stall in facts.stalls] == [("hang", [2])]
    assert "an earlier run wrote it" in facts.notes[0]


def test_other_files_and_one_named_file(tmp_path):
    write(tmp_path, [[]] * 4, prefix="older_", after=1)
    write(tmp_path, SKIPPED)
    (tmp_path / "checkpoint_100").mkdir()
    (tmp_path / "model_7.pkl").write_bytes(pickle.dumps(Path("weights")))
    (tmp_path / f"{PREFIX}9.log").write_text("no entries")
    os.mkfifo(tmp_path / "dump_pipe_0.pipe")

    assert blame(tmp_path) == blame(tmp_path / f"{PREFIX}3") == [("hang", [2])]
    assert examine_path(tmp_path).notes == [
        "the dumps older_N were left out; name a file to read them"
    ]
    assert blame(tmp_path / "older_1") == []


def test_no_class_is_loaded(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write(tmp_path, SKIPPED)
    (tmp_path / f"{PREFIX}0").write_bytes(pickle.dumps({"entries": MakesAFolder()}))
    facts = examine_path(tmp_path)

    assert not (tmp_path / "made").exists()
    assert "no class is loaded from a dump" in facts.notes[0]
    assert facts.stalls[0].blamed == [2]


def test_a_damaged_dump_costs_only_its_own_rank(tmp_path):
    file = write(tmp_path, SKIPPED) / f"{PREFIX}0"
    whole = file.read_bytes()
    for length in range(0, len(whole), 37):
        file.write_bytes(whole[:length])
        facts = examine_path(file)
        assert facts.stalls[0].blamed == [2]
        assert f"{file} is damaged" in facts.notes[0]

    choose = random.Random(0).choice
    for _ in range(100):
        dump = pickle.loads(whole)
        part = choose([dump, dump["pg_config"]["0"], *dump["entries"]])
        part[choose(list(part))] = choose([None, -1, 10**30, 1.5, "", "[9]", [], [[]], {}, [None]])
        file.write_text(json.dumps(dump))
        assert all(finding.kind == "stuck" for finding in diagnose(examine_path(tmp_path)))


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("notes_1", b"words", "no dumps of torch's flight recorder"),
        ("rank_0", b'{"entries": [', "rank_0 is damaged"),
        ("rank_0", b'{"entries": []}', "it lacks 'pg_config'"),
    ],
)
def test_nothing_to_read(tmp_path, name, data, said):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=said):
        examine_path(tmp_path)


def test_a_trace_is_read_unless_only_the_dumps_show_a_fault(tmp_path):
    write_rank(tmp_path, 0, 1, [record("barrier", 0, 1)], "members 0 0 0")
    sound = examine_path(write(tmp_path, [[]] * 4))
    stuck = examine_path(write(tmp_path, SKIPPED))

    assert sound.source == "trace"
    assert "also holds flight-recorder dumps" in sound.notes[-1]
    assert stuck.source == "flight recorder"
    assert "also holds a mixcomm trace" in stuck.notes[-1]


def test_the_command_needs_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    write(tmp_path, SKIPPED)

    def doctor(output):
        command = [*DOCTOR, tmp_path, "--json", output]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    assert "flight recorder of 4 ranks, nccl\n\nstuck: hang (rank 2)" in doctor("a.json").stdout
    assert json.loads((tmp_path / "a.json").read_text())["meta"]["ranks"] == 4
    assert "would overwrite a dump" in doctor(tmp_path / f"{PREFIX}1").stderr


@pytest.fixture(scope="module")
def gloo_dumps(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("gloo")
    variables = os.environ | {"TORCH_FR_BUFFER_SIZE": "50", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, JOBS, folder], env=variables, check=True, timeout=300)
    return folder


@pytest.mark.slow
def test_real_gloo_jobs(gloo_dumps):
    expected = {
        "sound": [],
        "sound_but_dumped_at_other_moments": [],
        "skipped_after_the_buffer_wrapped": [("hang", [2])],
        "skipped_backward": [("hang", [1])],
        "other_call": [("mismatch", [3])],
        "killed": [("hang", [3])],
        "chain": [("hang", [1])],
        "skipped_a_subgroups_first_call": [("hang", [3])],
        "last_rank_of_a_subgroup_killed": [("hang", [3])],
        "skipped_a_second_subgroups_first_call": [("hang", [3])],
        "timed_out_without_a_dump": [("hang", [1])],
    }
    lines = JOBS.read_text().splitlines()
    assert {name: blame(gloo_dumps / name) for name in expected} == expected
    for name in filter(expected.get, expected):
        (finding,) = diagnose(examine_path(gloo_dumps / name))
        file, line = finding.evidence["site"].rsplit(":", 1)
        assert Path(file) == JOBS
        assert lines[int(line) - 1].endswith(f"# {name}")
    del expected["skipped_backward"]  # Only frames, which JSON lacks, show a step's buckets.
    assert {name: blame(gloo_dumps / name / "json") for name in expected} == expected


@pytest.mark.slow
def test_a_timeout_that_no_dump_explains_gets_a_note(gloo_dumps):
    name = "last_of_three_left_no_dump"
    (note,) = (note for note in examine_path(gloo_dumps / name).notes if "timeout" in note)
    assert note.startswith("ranks 1, 2 made no call for a whole timeout after call 1 (all_reduce")
    line = re.search(r"gloo_jobs\.py:(\d+)", note)[1]
    assert JOBS.read_text().splitlines()[int(line) - 1].endswith(f"# {name}")


@pytest.mark.slow
def test_a_call_whose_end_gloo_has_yet_to_record_is_not_the_stuck_one(gloo_dumps, tmp_path):
    name = "skipped_a_subgroups_first_call"
    shutil.copytree(gloo_dumps / name, tmp_path, dirs_exist_ok=True)
    for file in (tmp_path / "rank_0", tmp_path / "rank_1"):
        dump = pickle.loads(file.read_bytes())
        last = dump["entries"][-1]
        last["retired"] = False
        last["time_created_ns"] = dump["entries"][0]["time_created_ns"] + 1  # Before the stuck one.
        file.write_bytes(pickle.dumps(dump))
        os.utime(file, ns=(last["time_created_ns"],) * 2)

    (finding,) = diagnose(examine_path(tmp_path))
    assert (finding.ranks, finding.evidence["waiting"]) == ([3], "rank 2")
