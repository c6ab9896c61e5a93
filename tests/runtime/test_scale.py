"""The largest tensors and the most ranks."""

import re
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

from mixcomm.backends.base import _PIECE_BYTES
from tests.conformance.cases import COLLECTIVES, POINT_TO_POINT, WITH_COUNTS, Case, check_cases
from tests.support.backends import BACKENDS

GIB = 2**30
# A prime period, so that an offset that wraps at a power of two lands on other values.
BLOCK = np.tile(np.arange(251, dtype=np.uint8), 1000)
BLOCKS = 2**31 // BLOCK.size + 2
# The example backend would take a minute, and has no integer of a fixed width that could overflow.
SHIPPED = [backend for backend in BACKENDS if backend.name != "files"]


def available_memory():
    (kibibytes,) = re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
    limit = Path("/sys/fs/cgroup/memory.max")
    container = limit.read_text().strip() if limit.exists() else "max"
    return min(int(kibibytes) * 1024, float("inf") if container == "max" else int(container))


def assert_blocks(blocks, expected):
    for index, block in enumerate(blocks):
        assert np.array_equal(block, expected), index


def move_huge_tensors(comm):
    blocks = np.empty((BLOCKS, BLOCK.size), np.uint8)
    x = blocks.reshape(-1)

    blocks[:] = BLOCK + comm.rank
    comm.all_reduce(torch.from_numpy(x), op="bxor")  # Every library has this one for bytes.
    assert_blocks(blocks, BLOCK ^ (BLOCK + 1))

    blocks[:] = BLOCK + comm.rank
    comm.broadcast(x, 1)
    assert_blocks(blocks, BLOCK + 1)

    if comm.rank == 0:
        blocks[:] = BLOCK
        comm.send(x, 1)
    else:
        comm.recv(x, 0)
        assert_blocks(blocks, BLOCK)

    # None of these calls may make a copy of the whole tensor.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < 2 * x.size

    # Rank 1's part starts beyond 2**31.
    counts = [x.size - BLOCK.size, BLOCK.size]
    part = [blocks[:-1], blocks[-1:]][comm.rank]
    part[:] = BLOCK + 2 + comm.rank
    comm.all_gather(x, part, counts=counts)
    assert_blocks(blocks[:-1], BLOCK + 2)
    assert_blocks(blocks[-1:], BLOCK + 3)

    # Two elements more than 2**31 bytes apart.
    ends = torch.from_numpy(x)[:: 2**31 + 1]
    ends[:] = torch.tensor([10, 20]) + comm.rank
    comm.all_reduce(ends)
    assert (x[0], x[2**31 + 1]) == (21, 41)


@pytest.mark.slow
@pytest.mark.parametrize("backend", SHIPPED, ids=lambda backend: backend.name)
def test_more_than_two_to_the_31_elements(backend):
    if available_memory() < 8 * GIB:
        pytest.skip("needs 8 GiB of free memory")
    with backend.pool(2) as pool:
        pool.run(move_huge_tensors, timeout=110)


def test_fallbacks_that_take_a_tensor_in_pieces(own_ranks):
    count = _PIECE_BYTES // 4 + 1001
    cases = [Case(op, count, "int32", root=2) for op in ("all_reduce", "reduce", "broadcast")]
    own_ranks(3, backend="files").run(check_cases, cases)


def test_64_ranks(own_ranks):
    cases = [Case(op, 3, "int32", root=37) for op in COLLECTIVES + POINT_TO_POINT]
    cases += [Case(op, 20, "int32", root=63, uneven=True) for op in WITH_COUNTS]
    cases.append(Case("all_reduce", 70_001, "int32"))
    own_ranks(64).run(check_cases, cases)
