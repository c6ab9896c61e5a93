"""What compression saves and costs under FSDP2: examples/gpt.py on two hosts at 1 Gbit/s.

A method such as int4/int8 names the codec of the gradients, and then that of the weights. Hosts
are network namespaces. Needs Open MPI and root. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch.distributed as dist
from common import (
    Figures,
    check_target,
    import_example,
    main,
    new_parser,
    on_ranks,
    positive,
    read_mib,
    sent_bytes,
    several_hosts,
    stop_preempting,
    time_interleaved,
    with_variables,
)
from training import register_unconnected

import mixcomm.dist
import mixcomm.torch

# 26 million weights and 64 bytes of text: a core is slow beside the link, so the batch is small.
MODEL = "--shard --layers 8 --width 512 --heads 8 --context 64 --batch 1"
COMPRESSED = {
    "int8/int8": "--compress int8 --compress-weights int8",
    "int4/int8": "--compress int4 --compress-weights int8",
}
FEWER_BYTES = {"int8/int8": 3.5, "int4/int8": 4.2}
# The optimizer's state appears in the first step, so the second is the first with all in memory.
WARM_UP_STEPS, COUNTED_STEPS = 2, 3
# By default glibc keeps freed blocks of up to 32 MiB, and the peak depends on how they are reused.
# Mapped singly, they go back at once. NumPy would round its own up to huge pages.
PLAIN_ALLOCATOR = "MALLOC_MMAP_THRESHOLD_=65536 MALLOC_ARENA_MAX=1 NUMPY_MADVISE_HUGEPAGE=0"


def warm_job(args: argparse.Namespace, flags: str, group: dist.ProcessGroup | None = None) -> Any:
    example = import_example("gpt")
    options = example.new_parser().parse_args(f"{MODEL} {flags} {args.flags}".split())
    job = example.prepare(options, group)
    for _ in range(WARM_UP_STEPS):
        job.step()
    return job


def steps(args: argparse.Namespace) -> Figures:
    """For each method, the seconds of a step and the bytes that a host sends in it."""
    stop_preempting()
    register_unconnected()
    mixcomm.dist.init_process_group("native")
    comm = mixcomm.torch.communicator()
    jobs = {
        "no communication": warm_job(args, "", dist.new_group(backend="unconnected")),
        "Gloo": warm_job(args, "", dist.new_group(backend="gloo")),
        "exact": warm_job(args, ""),
        **{name: warm_job(args, flags) for name, flags in COMPRESSED.items()},
    }

    def bytes_a_step(job: Any) -> float:
        comm.barrier()
        start = sent_bytes()
        for _ in range(COUNTED_STEPS):
            job.step()
        comm.barrier()  # Once the peer is here, it has all that we sent.
        sent = np.array([(sent_bytes() - start) / COUNTED_STEPS])
        comm.all_reduce(sent, op="avg")
        return float(sent[0])

    micros = time_interleaved(comm, [job.step for job in jobs.values()], args.rounds)
    return {
        name: [us / 1e6, bytes_a_step(jobs[name])] for name, us in zip(jobs, micros, strict=True)
    }


def times(_args: argparse.Namespace) -> Iterator[bool]:
    with several_hosts(rate="1gbit") as launch:
        figures = on_ranks(steps, with_variables(launch, ""))
    seconds, sent = ({name: pair[i] for name, pair in figures.items()} for i in range(2))
    print(f"{'two hosts, 1gbit':<22}s a step   MB that a host sends")
    for name in figures:
        print(f"  {name:<20}{seconds[name]:8.3f}{sent[name] / 1e6:23.1f}")
    share = 100 * (1 - seconds["no communication"] / seconds["Gloo"])
    yield check_target("Gloo: communication in a step", share, "%", ">=", 70)
    fp32 = min(sent["Gloo"], sent["exact"])
    for name, target in FEWER_BYTES.items():
        yield check_target(f"{name}: fewer bytes than fp32", fp32 / sent[name], "x", ">=", target)
        speed_up = seconds["Gloo"] / seconds[name]
        yield check_target(f"{name}: speed-up over Gloo", speed_up, "x", ">=", 2)


def peak(args: argparse.Namespace) -> Figures:
    """MiB: the most that any rank has had resident, and the float32 weights of a block."""
    mixcomm.dist.init_process_group("native")
    job = warm_job(args, args.run)
    for _ in range(COUNTED_STEPS):
        job.step()
    resident = np.array([read_mib("status", "VmHWM")])
    mixcomm.torch.communicator().all_reduce(resident, op="max")
    weights = sum(p.numel() for p in job.model.blocks[0].parameters())
    return {"peak": resident.tolist(), "layer": [4 * weights / 2**20]}


def memory(_args: argparse.Namespace) -> Iterator[bool]:
    print("peak resident memory, each in a job of its own", flush=True)
    peaks = {}
    with several_hosts(rate="1gbit") as launch:
        # The second exact run shows the noise.
        for name, flags in {"exact": "", **COMPRESSED, "exact again": ""}.items():
            figures = on_ranks(peak, with_variables(launch, PLAIN_ALLOCATOR), f"--run={flags}")
            (peaks[name],) = figures["peak"]
            print(f"  {name:<20}{peaks[name]:8.1f} MiB", flush=True)
    exact = min(peaks["exact"], peaks["exact again"])
    bound = round(2 * figures["layer"][0], 1)
    print(f"a layer's unsharded float32 buffers for the gather and the scatter take {bound} MiB")
    for name in COMPRESSED:
        yield check_target(f"{name}: extra memory", peaks[name] - exact, " MiB", "<=", bound)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    parser = new_parser(__doc__, [times, memory])
    add = parser.add_argument
    add("--rounds", type=positive, default=15, help="turns that each takes (default: 15)")
    add("--flags", default="", help='more for the example, as in --flags="--batch 8"')
    add("--run", help=argparse.SUPPRESS)
    sys.exit(main(parser.parse_args(), [steps, peak]))
