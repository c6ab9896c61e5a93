"""Whole programs on real GPUs, from their first import to their exit."""

import time

import pytest

from tests.gpu.jobs import NCCLS, run_gpu_script

pytestmark = pytest.mark.usefixtures("real_gpu")


def outputs_of(source, **variables):
    results = run_gpu_script(source, **variables)
    assert [result.returncode for result in results] == [0, 0], results
    return results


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


def test_a_world_with_a_device_id_has_groups_on_either_backend():
    outputs_of("""
        import torch.distributed as dist, mixcomm.torch

        dist.init_process_group("mixcomm", device_id=device)
        for group in (None, dist.new_group([0, 1]), dist.new_group([0, 1], backend="nccl")):
            x = torch.ones(3, device=device)
            dist.all_reduce(x, group=group)
            assert x.tolist() == [2] * 3
        dist.destroy_process_group()
    """)


@pytest.mark.parametrize("backend", NCCLS)
def test_a_program_ends_soon_after_its_peer_has_died(backend):
    if backend == "nccl":
        pytest.importorskip("nccl.bindings")
    source = """
        import time, mixcomm

        comm = mixcomm.init(device=device)
        x = torch.ones(1 << 22, device=device)
        for step in range(100):
            if (rank, step) == (0, 3):
                time.sleep(0.3)
                print("died at", time.time(), flush=True)
                os.kill(os.getpid(), 9)
            comm.all_reduce(x)
            torch.cuda.synchronize()
    """
    victim, survivor = run_gpu_script(source, MIXCOMM_BACKEND=backend)
    assert survivor.returncode == 1, survivor.stderr
    assert "PeerLostError" in survivor.stderr
    assert "INTERNAL ASSERT" not in survivor.stderr
    assert time.time() - float(victim.stdout.split()[-1]) < 20, survivor.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--backend torch-nccl,native",
        "--dist mixcomm,torch --all-reduce",
        "--all-reduce --compress 1bit,int4,int8,bf16,fp16",
    ],
)
def test_the_benchmark(flags):
    source = f"""
        import sys
        from mixcomm._tools.cli import main

        sys.exit(main("bench --device cuda -b 1K -e 1M -f 1024 -n 3 -w 1 {flags}".split()))
    """
    report = outputs_of(source)[0].stdout
    print(report)
    assert "all_reduce" in report
