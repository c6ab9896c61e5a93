"""Whole programs on GPUs, from their first import to their exit."""

import pytest

from tests.gpu.jobs import NCCLS, run_gpu_script

pytestmark = pytest.mark.usefixtures("any_gpu")


def outputs_of(source, **variables):
    results = run_gpu_script(source, **variables)
    assert [result.returncode for result in results] == [0, 0], results
    return results


@pytest.mark.feature("`MIXCOMM_REPLACE`")
def test_replacing_nccl_changes_no_weight():
    source = """
        import torch.distributed as dist
        from tests.torch_front import models

        dist.init_process_group("nccl", device_id=device)
        torch.manual_seed(0)
        ddp = torch.nn.parallel.DistributedDataParallel(models.network().to(device))
        sharded = models.sharded(dist.init_device_mesh("cuda", (2,)))
        for model in (ddp, sharded):
            weights = models.train(model, rank, inputs=lambda *at: models.batch(*at).to(device))
            print("weights", [x.tolist() for x in weights])
        dist.barrier()
        dist.destroy_process_group()
    """
    ours, theirs = outputs_of(source, MIXCOMM_REPLACE="nccl"), outputs_of(source)
    assert "carrying torch's nccl groups" in ours[0].stderr
    assert "weights" in ours[0].stdout
    assert [result.stdout for result in ours] == [result.stdout for result in theirs]


FAILING = """
    import time, mixcomm

    comm = mixcomm.init(device=device)
    x = torch.ones(1 << 20, device=device)
    for step in range(100):
        if (rank, step) == (0, 3):
            time.sleep(0.3)
            {fault}
        comm.all_reduce(x)
        torch.cuda.synchronize()
"""


def run_with_fault(job, fault):
    # The timeout is shorter than the minute for which torch's watchdog would hold a process.
    source = FAILING.format(fault=fault)
    return run_gpu_script(source, timeout=55, MIXCOMM_BACKEND=job.setup.backend)


def assert_ended_cleanly(result, error):
    assert result.returncode == 1, result.stderr
    assert error in result.stderr
    assert "INTERNAL ASSERT" not in result.stderr


@pytest.mark.feature("Failures")
@pytest.mark.backends(*NCCLS)
def test_a_program_ends_soon_after_its_peer_has_died(job):
    _, survivor = run_with_fault(job, "os.kill(os.getpid(), 9)")
    assert_ended_cleanly(survivor, "PeerLostError")


@pytest.mark.feature("Failures")
@pytest.mark.backends("torch-nccl")
def test_every_rank_ends_soon_after_an_error_of_nccls(job, stand_in):
    for result in run_with_fault(job, "jobs.break_the_network()"):
        assert_ended_cleanly(result, "torch-nccl failed on rank 0")


@pytest.mark.feature("`mixcomm bench`")
def test_the_benchmark():
    """It checks the results of what it times, and fails if one is wrong."""
    source = """
        from mixcomm._tools.cli import main

        for flags in (
            "--backend torch-nccl,native",
            "--dist mixcomm,torch --all-reduce",
            "--all-reduce --compress 1bit,int4,int8,bf16,fp16",
        ):
            assert not main(f"bench --device cuda -b 1K -e 1M -f 1024 -n 3 -w 1 {flags}".split())
    """
    report = outputs_of(source)[0].stdout
    print(report)
    for name in ("all_to_all", "torch-nccl", "native", "1bit"):
        assert name in report
