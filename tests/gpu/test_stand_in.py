"""The stand-in must punish what CUDA punishes. On a real GPU, these check its idea of CUDA."""

import contextlib
import threading

import pytest
import torch

from tests.gpu.jobs import keep_stream_busy, take_gpu, upload
from tests.support.pool import RankPool


@pytest.fixture
def run(any_gpu):
    """Runs a function in a new process, since some leave CUDA unusable."""
    with RankPool(1) as pool:
        yield lambda *call: pool.run(on_gpu, *call)[0]


def on_gpu(world, function, *args):
    take_gpu(world.rank, world.size)
    return function(*args)


def misuse_streams():
    side = torch.cuda.Stream()
    for _ in range(2):  # The first round loads kernels and takes memory, which waits for the GPU.
        x, freed = upload([1.0]), upload([1.0])
        with torch.cuda.stream(side):
            keep_stream_busy(0.5)
            x.add_(1)
            late = freed + 0
        del freed
        _reuses_its_memory = torch.full([1], 7.0, device=x.device)
        early = x.item()
        torch.cuda.synchronize()
        seen = early, x.item(), late.item()
        del late, x, _reuses_its_memory
    return seen


def test_a_missing_wait_and_an_early_free_give_wrong_values(run):
    assert run(misuse_streams) == (1, 2, 7)


def capture(fault, mode):
    """The values after two replays of a graph with a branch, or None if its capture failed."""
    x, side, graph = upload([1.0]), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    earlier = torch.cuda.current_stream().record_event()

    def query():
        with contextlib.suppress(RuntimeError):
            earlier.query()

    try:
        with torch.cuda.graph(graph, capture_error_mode=mode):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                keep_stream_busy()
                x.add_(1)
            if fault != "no join":
                torch.cuda.current_stream().wait_stream(side)
            if fault == "query of a captured event":
                side.record_event().query()
            if fault == "query from another thread":
                (thread := threading.Thread(target=query)).start()
                thread.join()
            x.mul_(3)
    except RuntimeError:
        return None
    graph.replay()
    graph.replay()
    return x.item()


@pytest.mark.parametrize(
    ("fault", "mode", "result"),
    [
        ("none", "global", 21),
        ("no join", "global", None),
        ("query of a captured event", "relaxed", None),
        ("query from another thread", "global", None),
        ("query from another thread", "thread_local", 21),
    ],
)
def test_what_a_capture_allows(run, fault, mode, result):
    assert run(capture, fault, mode) == result


def launch_a_compiled_kernel():
    with pytest.raises(RuntimeError, match="operation not supported"):
        torch._fused_dropout(upload([1.0]), 0.5)  # It has no CPU kernel.


def test_a_kernel_that_cannot_run_is_an_error(run, stand_in):
    run(launch_a_compiled_kernel)
