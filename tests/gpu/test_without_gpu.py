"""What a job sees of the GPU backends when it has no GPU, or no use for one."""

from unittest import mock

import pytest
import torch

import mixcomm
from mixcomm.backends._common import probes
from mixcomm.settings import gpu_index
from tests.gpu.jobs import upload
from tests.support.scripts import run_script


def test_a_job_on_host_tensors_loads_nothing_for_gpus():
    source = """
        import sys, numpy, mixcomm
        with mixcomm.init() as comm:
            comm.all_reduce_many([numpy.ones(3)])
        print([name for name in sys.modules if name.startswith(("torch", "nccl", "mixcomm._gpu"))])
    """
    assert [(r.stdout, r.stderr) for r in run_script(source, 2)] == [("[]\n", "")] * 2


def reduce_where_rank_1_has_a_cpu_torch(world):
    has = mock.patch.object(probes, "_torch_has", return_value=world.rank != 1)
    with has, mixcomm.init() as comm:
        assert "torch-nccl" not in comm.backends
        x = upload([1.0])
        with pytest.raises(mixcomm.CommError) as caught:
            comm.all_reduce(x)
        comm.all_reduce(x, backend="native")
        assert x.tolist() == [comm.size]
        return str(caught.value)


@pytest.mark.backends("native")
def test_every_rank_hears_what_to_do_when_one_lacks_torch_nccl(job):
    (message,) = set(job.run(reduce_where_rank_1_has_a_cpu_torch))
    assert "'torch-nccl' is not available on rank 1: install a CUDA or ROCm build" in message
    assert 'backend="native"' in message


@pytest.mark.parametrize(
    ("device", "index"),
    [(None, None), ("cpu", None), (2, 2), ("cuda:1", 1), (torch.device("cuda", 3), 3)],
)
def test_ways_to_name_a_device(device, index):
    assert gpu_index(device) == index


@pytest.mark.parametrize("device", [-1, "cuda", "xpu:0", 1.5, True])
def test_a_bad_device(device):
    with pytest.raises(ValueError, match="expected a GPU's index"):
        mixcomm.init(device=device)
