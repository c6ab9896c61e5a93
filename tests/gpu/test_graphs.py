"""Calls within CUDA graphs."""

import time

import pytest
import torch
import torch.distributed as dist

from mixcomm.compress import CompressedAllReduce
from tests.gpu.jobs import gpu, keep_stream_busy, run_gpu_script, upload

pytestmark = [pytest.mark.backends("torch-nccl"), pytest.mark.feature("CUDA graphs")]


def capture_and_replay(rank):
    x, whole, part = (torch.zeros(count, device=gpu()) for count in (2, 4, 2))

    def step():
        dist.all_reduce(x)
        work = dist.all_gather_into_tensor(whole, x.add_(rank), async_op=True)
        time.sleep(0.05)  # The threads that watch calls have their turn.
        work.wait()
        dist.all_reduce(whole, async_op=True).get_future().wait()
        dist.reduce_scatter_tensor(part, whole, dist.ReduceOp.AVG)
        dist.all_gather(list(whole.chunk(2)), part, async_op=True).wait()
        swap = [dist.P2POp(dist.isend, part, 1 - rank), dist.P2POp(dist.irecv, x, 1 - rank)]
        for work in dist.batch_isend_irecv(swap):
            work.wait()

    results = []
    for _ in range(2):  # Calls outside a graph go on before, between and after captures.
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        for start in (1, 10):
            x.fill_(start + rank)
            graph.replay()
            results += [x.cpu(), whole.cpu(), part.cpu()]
        graph.reset()
    return results


def test_replays_give_what_they_do_on_nccl(world):
    world.assert_like_nccl(capture_and_replay)


def capture_beside_a_call_in_flight(comm):
    x, other, graph = upload([1.0]), upload([1.0]), torch.cuda.CUDAGraph()
    comm.all_reduce(x)
    comm.all_reduce(staged := upload([1.0]), backend="native")
    keep_stream_busy(0.3)
    comm.all_reduce(x)
    work = comm.all_reduce(staged, backend="native", async_op=True)  # A worker watches this.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        time.sleep(0.1)
        other.add_(1)
        graph.capture_end()
    graph.replay()
    work.wait()
    assert (x.tolist(), staged.tolist(), other.tolist()) == ([comm.size**2], [comm.size**2], [2])


def test_watching_a_call_does_not_break_a_capture(job):
    job.run(capture_beside_a_call_in_flight)


def capture_what_cannot_be(comm):
    x, compressed = upload([1.0]), CompressedAllReduce(comm, "int8")
    comm.all_reduce(x)
    compressed(x.fill_(0))
    refusals = [
        (lambda: comm.all_reduce(x, backend="native"), "only torch-nccl"),
        (lambda: comm.all_reduce(x, backend="nccl"), "only torch-nccl"),
        (comm.barrier, "barrier"),
        (lambda: compressed(x), "compressed"),
    ]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
        for call, reason in refusals:
            with pytest.raises(ValueError, match=f"cannot be captured in a CUDA graph.*{reason}"):
                call()
    graph.replay()
    comm.all_reduce(x)
    assert x.tolist() == [comm.size]


def test_refusals_name_their_cause_and_do_no_harm(job):
    job.run_fresh(capture_what_cannot_be)


def capture_a_barrier(rank):
    dist.all_reduce(x := upload([1.0]))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.add_(1)
        with pytest.raises(ValueError, match=r"cannot be captured in a CUDA graph.*barrier"):
            dist.barrier()
    graph.replay()
    dist.barrier()
    assert x.tolist() == [3]


def test_torchs_barrier_is_refused_too(world):
    world.run(capture_a_barrier)


WITH_A_GRAPH = """
    import signal, mixcomm

    comm, x = mixcomm.init(device=device), torch.ones(1, device=device)
    comm.all_reduce(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        comm.all_reduce(x)
    graph.replay()
    assert x.item() == 4
    comm.barrier()
"""


def test_a_program_ends_with_its_graph_alive(any_gpu):
    for result in run_gpu_script(WITH_A_GRAPH + "    comm.close()"):
        assert (result.returncode, result.stderr) == (0, "")


def test_a_program_that_ends_right_after_a_replay_finishes_it(any_gpu):
    source = """
    jobs.keep_stream_busy(2 * rank)
    graph.replay()
    assert rank == 1 or x.item() == 8
    """
    for result in run_gpu_script(WITH_A_GRAPH + source):
        assert (result.returncode, result.stderr) == (0, "")


def test_closing_times_out_on_a_replay_that_a_peer_never_makes(any_gpu):
    source = """
    if rank == 0:
        graph.replay()
        mixcomm.communicator.context_of(comm).set_timeout(0.5)
        comm.close()
    """
    first, _ = run_gpu_script(WITH_A_GRAPH + source)
    assert first.returncode == 1
    assert "CommTimeoutError: rank 0 is closing" in first.stderr


@pytest.mark.parametrize("call", ["barrier", "close"])
def test_a_replay_ends_when_a_rank_dies(any_gpu, call):
    source = f"""
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    graph.replay()
    torch.cuda.synchronize()
    comm.{call}()
    """
    survivor, _ = run_gpu_script(WITH_A_GRAPH + source)
    assert survivor.returncode == 1
    assert "PeerLostError: rank 1 died" in survivor.stderr
