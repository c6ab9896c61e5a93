"""The flags and variables of nccl-tests that ask for a way of working which `bench` lacks.

A flag is accepted with the values that describe what `bench` does anyway, so that a pasted command
runs. Any other value is refused, with what to use in its place.
"""

import argparse
import os
from collections.abc import Iterator
from typing import NamedTuple


class _Flag(NamedTuple):
    short: str
    long: str
    accepted: tuple[int, ...]
    instead: str


_FLAGS = (
    _Flag("-m", "agg_iters", (1,), "calls are not grouped; use -n for more calls back to back"),
    _Flag("-a", "average", (3,), "times are the slowest rank's; use -a 3, or leave it out"),
    _Flag("-K", "per_iter_skip", (0,), "use -w for more untimed calls before the timed ones"),
    _Flag("-p", "parallel_init", (0, 1), "ranks always start in parallel; use -p 1"),
    _Flag("-y", "stream_null", (0, 1), "calls always use torch's default stream; use -y 1"),
    _Flag(
        *("-z", "blocking", (0,)),
        "use the mean and p50 of --format table, which time each call alone after a barrier",
    ),
    _Flag("-G", "cudagraph", (0,), "calls are not captured; use -n for more calls back to back"),
    _Flag("-C", "report_cputime", (0,), "use MIXCOMM_TRACE=DIR to record each call's own times"),
    _Flag("-S", "report_timestamps", (0,), "use --json, which records when the run started"),
    _Flag("-R", "local_register", (0,), "buffers are not registered; on CPUs use --shared-tensors"),
    _Flag("-x", "cta_policy", (0,), "use NCCL's own variable NCCL_CTA_POLICY"),
    _Flag("-D", "device_implementation", (0,), "use --backend to choose an implementation"),
    _Flag("-V", "device_cta_count", (16,), "use NCCL's own NCCL_MIN_CTAS and NCCL_MAX_CTAS"),
    _Flag("-M", "memory", (0,), "use --mem-factor to limit memory, and --json to see that limit"),
    _Flag("-u", "unalign", (0,), "buffers are always aligned; use -b and -i for odd lengths"),
)
_ONE_GROUP = "all ranks form one group; start a job for each group"
_VARIABLES = {
    "NCCL_TESTS_SPLIT": _ONE_GROUP,
    "NCCL_TESTS_SPLIT_MASK": _ONE_GROUP,
    "NCCL_TESTS_MIN_BW": "use `mixcomm report --baseline` to fail a slow run",
    "NCCL_TESTS_DEVICE": "use --local_rank",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("other flags of nccl-tests, and the values that they take")
    for flag in _FLAGS:
        values = "|".join(map(str, flag.accepted))
        group.add_argument(
            flag.short, f"--{flag.long}", type=int, metavar=values, help=flag.instead
        )


def refuse_unsupported(args: argparse.Namespace) -> None:
    """All in one message, so that a long command needs mending only once."""
    if refusals := [
        f"{flag.short} {value} (--{flag.long}) is not supported: {flag.instead}"
        for flag in _FLAGS
        if (value := getattr(args, flag.long)) not in (None, *flag.accepted)
    ]:
        raise ValueError(". ".join(refusals))


def unread_variables() -> Iterator[str]:
    for name, instead in _VARIABLES.items():
        if os.environ.get(name):
            yield f"{name} has no effect: {instead}"
