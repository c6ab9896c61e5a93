"""The calls that benchmarks/single_host.py adds to the harness, and the script itself."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mixcomm._tools.bench.buffer_pool import BufferPool
from mixcomm._tools.bench.checking import Check
from mixcomm._tools.bench.devices import Host
from mixcomm._tools.bench.dtypes import DTYPES
from mixcomm._tools.bench.operations import UNEVEN_ALL_TO_ALL, Case
from tests.bench.running import environment

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "single_host.py"


def single_host(folder, line):
    return subprocess.run(
        [sys.executable, SCRIPT, *line.split()],
        env=environment(folder),
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("part", [1, 2, 1000])
def test_counts_are_uneven_and_change_and_their_check_is_exact(ranks, part):
    variants = Case(UNEVEN_ALL_TO_ALL, DTYPES["float32"], ranks, ranks * part, False).variants()
    counts = [case.send_counts(0) for case in variants]
    assert all(len(set(now)) > 1 and now != counts[at - 1] for at, now in enumerate(counts))
    assert list(np.mean(counts, axis=0)) == [part] * ranks
    for case in variants:
        checks = [Check(case, rank, Host(), seed=0) for rank in range(ranks)]
        slots = [BufferPool(Host(), rank).allocate_slots(case, 0)[0] for rank in range(ranks)]
        parts = []
        for rank, slot in enumerate(slots):
            checks[rank].prepare(slot)
            parts.append(np.split(slot.input, 4 * np.cumsum(case.send_counts(rank))))
        for rank, slot in enumerate(slots):
            assert checks[rank].count_wrong(slot) == case.elements
            slot.output[:] = np.concatenate([each[rank] for each in parts])
            assert checks[rank].count_wrong(slot) == 0


@pytest.mark.parametrize(
    "line", ["speed --peer openmpi", "oversubscribed --op all --ranks 4 --peer none --busy"]
)
def test_every_row_is_checked_and_timed(tmp_path, line):
    done = single_host(tmp_path, f"{line} --size 4K --rounds 1")
    assert done.stdout.endswith("targets met\n"), done.stdout + done.stderr
    assert len(re.findall(r"4 KiB +\d", done.stdout)) == 10


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("speed --ranks 4", "--ranks is for oversubscribed"),
        ("memory --peer intel", "are for speed and oversubscribed"),
        ("speed --peer none --peer mpich", "no other peer"),
        ("oversubscribed --op round_trip --ranks 3", "must be even"),
        ("speed --cores 0 0", "different cores"),
    ],
)
def test_bad_flags(tmp_path, line, message):
    done = single_host(tmp_path, line)
    assert done.returncode == 2
    assert message in done.stderr
