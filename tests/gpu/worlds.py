"""torch.distributed worlds on two GPUs, with torch's own "nccl" as the reference."""

import functools
import gc

import torch
import torch.distributed as dist

from tests.gpu.jobs import gpu, prepare
from tests.torch_front import worlds

MIB = 2**20


class World:
    def __init__(self, pool, setup, record_property):
        self._pool, self._setup, self._record = pool, setup, record_property

    def run(self, function, *args):
        """What `function(rank, *args)` returns on each rank, with its tensors on the CPU."""
        return self._pool.run(on_mixcomm, self._setup, function, *args)

    def run_on_nccl(self, function, *args):
        return self._pool.run(_on_nccl_once, self._setup, function, *args)

    def assert_like_nccl(self, function, *args):
        """Two numbers have one sum, so the bits must be equal."""
        ours = self.run(function, *args)
        assert all(len(tensors) > 0 for tensors in ours)
        torch.testing.assert_close(ours, self.run_on_nccl(function, *args), rtol=0, atol=0)

    def train_beside_nccl(self, train, *args):
        """Compares `train(rank, *args)` on mixcomm with `train(rank)` on "nccl", for the table.

        It returns how far the weights differ, as a share of how far "nccl" has moved them, and the
        ratio of the peaks of memory.
        """
        ours, our_peak = _combine(self.run(_measure, train, *args))
        theirs, their_peak = _combine(self.run_on_nccl(_measure, train))
        difference = float((ours - theirs).norm() / theirs.norm())
        self._record("weights", f"{difference:.2%} apart" if difference else "equal")
        self._record("memory", f"{our_peak / MIB:.1f} against {their_peak / MIB:.1f} MiB")
        return difference, our_peak / their_peak


def on_mixcomm(comm, setup, function, *args):
    prepare(comm, setup)
    backend = "auto" if setup.backend == "torch-nccl" else setup.backend
    worlds.join(comm, pg_options={"backend": backend, "device": gpu()})
    return _run_and_leave(comm, function, *args)


@functools.cache
def _on_nccl(comm, function, *args):
    worlds.join(comm, "nccl")
    return _run_and_leave(comm, function, *args)


def _on_nccl_once(comm, setup, function, *args):
    prepare(comm, setup)
    return _on_nccl(comm, function, *args)


def _run_and_leave(comm, function, *args):
    torch.manual_seed(0)
    result = _to_numpy(function(comm.rank, *args))
    torch.cuda.synchronize()
    comm.barrier()
    dist.destroy_process_group()
    return result


def _to_numpy(value):
    """A pickled tensor would be passed as shared memory."""
    if isinstance(value, list | tuple):
        return [_to_numpy(item) for item in value]
    return value.detach().cpu().double().numpy() if torch.is_tensor(value) else value


def _measure(rank, train, *args):
    # cuBLAS's workspaces stay for good, and are no part of a peak.
    torch.nn.Linear(8, 8, device=gpu())(torch.ones(8, 8, device=gpu())).sum().backward()
    torch.cuda.synchronize()
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return train(rank, *args), torch.cuda.max_memory_allocated() - before


def _combine(results):
    changes, peaks = zip(*results, strict=True)
    return torch.cat([torch.from_numpy(change) for change in changes]), max(peaks)
