"""The checks of tests/triton on a real GPU, which two ranks share, and what only it can show."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mixcomm.compress._codecs import BLOCK, CODECS
from tests.support.pool import RankPool
from tests.triton import checks

# Seconds. A check compiles up to twenty kernels.
TIMEOUT = 110


@pytest.fixture(scope="module")
def pool(real_gpu):
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    with RankPool(2, backend="native") as ranks:
        yield ranks


def last_gpu():
    """It is never made the current one, so where there are several the kernels must switch."""
    return f"cuda:{torch.cuda.device_count() - 1}"


@checks.each_check
def test_on_a_gpu(pool, check, args):
    pool.run(checks.run, check, last_gpu(), *args, timeout=TIMEOUT)


def test_offsets_have_64_bits(pool):
    if torch.cuda.get_device_properties(last_gpu()).total_memory < 12 << 30:
        pytest.skip("it takes 9 GiB of the GPU's memory")
    pool.run(checks.run, checks.offsets_have_64_bits, last_gpu(), on=[0], timeout=TIMEOUT)


def round_trips_on_own_streams(_, device):
    """A kernel on any other stream would read `x` before it is filled."""
    coder, count = checks.triton_coder("bf16", device), 1 << 20

    def round_trip(value):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            x, out = torch.zeros(2, count, device=device)
            payload = coder.scratch("", count // BLOCK * CODECS["bf16"].block_bytes, "uint8")
            torch.cuda._sleep(100_000_000)
            coder.encode(x.fill_(value), 1, None, payload, 1)
            coder.decode(payload, 1, out)
            return out.unique().tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(round_trip, range(1, 9))) == [[value] for value in range(1, 9)]


def test_threads_launch_on_their_own_streams(pool):
    pool.run(checks.run, round_trips_on_own_streams, last_gpu(), on=[0], timeout=TIMEOUT)
