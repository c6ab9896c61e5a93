"""What a trace says of calls on a stream."""

import torch

import mixcomm
from tests.gpu.jobs import keep_stream_busy, upload
from tests.gpu.test_calls import on_nccl
from tests.tracing.traced import events


def wait_for_a_late_gpu(world, folder, backend):
    with mixcomm.init(trace=folder, backend=backend) as comm:
        x = upload([1.0] * 3)
        comm.all_reduce(x)
        torch.cuda.synchronize()
        world.barrier(backend="native")
        keep_stream_busy(0.6 * (comm.rank == 1))
        late = comm.all_reduce(x, async_op=True)
        late.wait()
        hidden = comm.all_reduce(x, async_op=True)
        keep_stream_busy(1)
        hidden.wait()
        torch.cuda.synchronize()


@on_nccl
def test_a_stream_waits_from_where_it_is_until_the_call_ends(job, tmp_path):
    job.run(wait_for_a_late_gpu, tmp_path, job.setup.backend)
    seen = events(tmp_path)
    calls = [each for each in seen if each.op == "all_reduce"]
    assert [each.is_async for each in calls] == [False, True, True]
    (wait,) = (each for each in seen if each.op == "wait")
    assert wait.source == "late.wait()"
    assert wait.record["ended"] == calls[1].record["ended"]
    assert wait.record["ended"] - wait.record["entered"] > 50e6
