"""Tensor-parallel decoding of examples/decode.py's model: on mixcomm, on Gloo, and in one process.

    python benchmarks/decoding.py                         # in about a minute
    python benchmarks/decoding.py --model="--batch 8"     # with flags for the example

Two ranks have a thread each, and the backends take turns on the same weights. Then one process has
two threads. The prompt is not timed, the median round counts, and all must give the same tokens.
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from common import (
    Figures,
    check_target,
    import_example,
    main,
    new_parser,
    on_ranks,
    one_host,
    time_interleaved,
)
from torch_front import RANKS, gloo_groups, joined

from mixcomm.communicator import Communicator

TARGET = 1.7


def time_decoding(comm: Communicator, groups: list[Any], args: argparse.Namespace) -> Figures:
    example = import_example("decode")
    sizes = example.new_parser().parse_args(args.model.split())
    model = example.Llama(sizes)
    first = model.prefill(example.random_prompt(sizes))

    def decode(group: Any) -> Any:
        model.shard.group = group
        return model.decode(first, sizes.prompt, sizes.tokens)

    tokens, *others = (decode(group).flatten().tolist() for group in groups)
    if any(theirs != tokens for theirs in others):
        raise RuntimeError(f"the tokens differ: {tokens} on mixcomm, {others} on Gloo")
    times = time_interleaved(comm, [partial(decode, group) for group in groups], args.rounds)
    return {"tokens": tokens, "rates": [1e6 * len(tokens) / us for us in times]}


def split(args: argparse.Namespace) -> Figures:
    with joined() as comm:
        return time_decoding(comm, [dist.group.WORLD, *gloo_groups()], args)


def whole(args: argparse.Namespace) -> Figures:
    with joined() as comm:
        torch.set_num_threads(RANKS)
        return time_decoding(comm, [dist.group.WORLD], args)


def decoding(_args: argparse.Namespace) -> Iterator[bool]:
    ranks = on_ranks(split, one_host(RANKS, mpi=False))
    alone = on_ranks(whole, one_host(1, mpi=False))
    if ranks["tokens"] != alone["tokens"]:
        raise RuntimeError(f"the tokens differ: {ranks['tokens']} split, {alone['tokens']} whole")
    ours, stock, batch = ranks["rates"]
    rows = {
        "mixcomm": ours,
        "Gloo": stock,
        "Gloo, SCHED_BATCH": batch,
        f"one process, {RANKS} threads": alone["rates"][0],
    }
    print(f"{'':26}{'tokens a second':>16}{'speed-up of mixcomm':>22}")
    for label, rate in rows.items():
        print(f"  {label:<24}{rate:16.1f}{ours / rate:21.2f}x")
    yield check_target(
        "speed-up over Gloo at its best", ours / max(stock, batch), "x", ">=", TARGET
    )


if __name__ == "__main__":
    parser = new_parser(__doc__, [decoding])
    parser.add_argument("--rounds", type=int, default=7, help="turns that each backend takes")
    parser.add_argument("--model", default="", metavar="FLAGS", help="for examples/decode.py")
    sys.exit(main(parser.parse_args(), [split, whole]))
