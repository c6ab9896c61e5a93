"""Training through deaths and arrivals, against its targets. It needs root, for the test hosts.

    scripts/install-torchft         # a peer for `recovery`, kept apart from .venv's packages
    python benchmarks/elastic.py    # everything, in about nine minutes

recovery  From SIGKILL of one rank of three to the next all-reduce, beside ULFM and torchft
silence   From cutting off one host of three to the next step
step      A healthy step of examples/gpt.py under DataParallel and under DDP
state     How fast a newcomer gets the weights and Adam's state
churn     The steps a second of examples/gpt.py, with a death and a return every 10 s
"""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterator
from statistics import mean, median
from typing import Any

import torch
import torch.distributed as dist
from common import (
    Figures,
    RankFunction,
    check_target,
    import_example,
    main,
    new_parser,
    on_ranks,
    one_host,
    positive,
    time_interleaved,
)
from recovery import (
    PATIENCE_SECONDS,
    TORCHFT_TIMEOUT_MS,
    Hosts,
    open_hosts,
    recovery,
    report,
    silence,
)

from mixcomm.elastic import DataParallel
from mixcomm.torch import communicator

# DDP arranges its buckets anew after the first step.
WARM_UP_STEPS = 10
# Several, so that work which a step leaves to the next one is counted.
STEPS_A_TURN = 3
# 25 million weights. The batch is tiny, so that the members' own step adds little to the time.
LARGE_GPT = "--layers 8 --width 512 --context 8"
ARRIVALS = 3
CHURN_PERIOD, UNDISTURBED_SECONDS, SETTLING_SECONDS = 10, 10, 2

gpt = import_example("gpt")


# What the ranks do


def new_gpt(flags: str = "") -> tuple[argparse.Namespace, torch.nn.Module, torch.optim.Optimizer]:
    options = gpt.new_parser().parse_args(flags.split())
    torch.manual_seed(options.seed)
    model = gpt.GPT(options)
    return options, model, torch.optim.AdamW(model.parameters(), options.lr, fused=True)


def healthy_steps(args: argparse.Namespace) -> Figures:
    dist.init_process_group("mixcomm")
    options, model, optimizer = new_gpt()
    text = gpt.Text(options)

    def elastic_step() -> float:
        loss = model(text.next_batch())
        loss.backward()
        job.step()
        return float(loss.item())

    def turn_of(step: Callable[[], float]) -> Callable[[], object]:
        return lambda: [step() for _ in range(STEPS_A_TURN)]

    with DataParallel(model, optimizer) as job:
        steps = [gpt.prepare(options).step, elastic_step, gpt.prepare(options).step]
        theirs, ours, _ = ([step() for _ in range(WARM_UP_STEPS)] for step in steps)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
        times = time_interleaved(communicator(), list(map(turn_of, steps)), args.rounds)
    dist.destroy_process_group()
    return {"ms": [us / 1000 / STEPS_A_TURN for us in times]}


def take_step(job: DataParallel, model: torch.nn.Module) -> None:
    model(torch.randint(gpt.VOCABULARY, (1, 9))).backward()
    job.step()


def member(_args: argparse.Namespace) -> Figures:
    _, model, optimizer = new_gpt(LARGE_GPT)
    with DataParallel(model, optimizer) as job:
        optimizer.register_step_post_hook(lambda *_: report(updated=job.steps))
        while True:
            take_step(job, model)


def newcomer(_args: argparse.Namespace) -> Figures:
    for _ in range(ARRIVALS):
        _, model, optimizer = new_gpt(LARGE_GPT)
        with DataParallel(model, optimizer) as job:
            moments = [x for entry in optimizer.state.values() for x in entry.values()]
            report(got=sum(x.nbytes for x in (*model.parameters(), *moments)))
            take_step(job, model)
    return {}


def reporting_example(_args: argparse.Namespace) -> Figures:
    class Reporting(DataParallel):
        def step(self, *args: Any, **kwargs: Any) -> Any:
            before = self.size
            super().step(*args, **kwargs)
            size = min(before, self.size)  # A newcomer takes part only in the next step.
            report(step=self.steps, size=size, rank=int(os.environ["RANK"]), pid=os.getpid())

    gpt.DataParallel = Reporting
    endless = f"--elastic --steps {sys.maxsize} --report-every {sys.maxsize}"
    gpt.train_elastically(gpt.new_parser().parse_args(endless.split()))
    return {}


# What the command does


def command_for(function: RankFunction) -> list[str]:
    return [__file__, "--work", function.__name__, os.devnull]


def on_two_hosts(command: list[str]) -> int:
    """Not under mpirun, where DDP's group would use MPI."""
    with open_hosts(2, rate="1gbit") as hosts:
        hosts.start_ranks([0, 1], command, MASTER_ADDR=hosts.cluster[0].address, MASTER_PORT=29500)
        if any(process.wait() for process in hosts.processes):
            hosts.fail("a rank has failed")
    return 0


def step(_args: argparse.Namespace) -> Iterator[bool]:
    print("A healthy step on two ranks, in ms      DDP   DDP again   DataParallel")
    launches = {"one host": one_host(2, mpi=False), "two hosts at 1 Gbit/s": on_two_hosts}
    for label, launch in launches.items():
        ddp, ours, again = on_ranks(healthy_steps, launch)["ms"]
        print(f"  {label:<32}{ddp:9.2f}{again:12.2f}{ours:15.2f}")
        extra = 100 * (ours / mean([ddp, again]) - 1)
        yield check_target("time beyond DDP's", extra, "%", "<=", 3)


def share_of_link(gbits: int) -> float:
    times: list[float] = []
    with open_hosts(3, rate=f"{gbits}gbit") as hosts:
        hosts.start_ranks([0, 1], [sys.executable, *command_for(member)])
        last_update = hosts.next_report()
        hosts.start(2, [sys.executable, *command_for(newcomer)])
        while len(times) < ARRIVALS:
            if "got" in (entry := hosts.next_report()):
                times.append(entry["time"] - last_update["time"])
            else:
                last_update = entry
    rate = 8 * entry["got"] / median(times) / 1e9
    print(
        f"  at {gbits} Gbit/s: {entry['got'] / 1e6:.0f} MB in {median(times):.2f} s, "
        f"or {rate:.2f} Gbit/s"
    )
    return float(rate / gbits)


def state(_args: argparse.Namespace) -> Iterator[bool]:
    print("State for a newcomer, from the two members' last update until its constructor returns")
    yield check_target("share of the link's rate", 100 * share_of_link(1), "%", ">=", 80)
    share_of_link(10)


class WatchedJob:
    """examples/gpt.py on two ranks. They have a core each, so a restart uses the dead rank's."""

    def __init__(self, hosts: Hosts, restarts: int) -> None:
        launcher = f"-m mixcomm run -np 2 --elastic --max-restarts {restarts}".split()
        hosts.start(0, [sys.executable, *launcher, *command_for(reporting_example)])
        self._hosts = hosts
        self._last = hosts.next_report()
        self._pids: dict[int, int] = {}

    def watch(self, seconds: float, size: int) -> list[tuple[int, float]]:
        """The size and the seconds of each step, for that long and until the job has `size`."""
        steps, end = [], self._last["time"] + seconds
        while self._last["time"] < end or self._last["size"] != size:
            entry = self._hosts.next_report()
            self._pids[entry["rank"]] = entry["pid"]
            if entry["time"] > end + PATIENCE_SECONDS:
                self._hosts.fail(f"the job does not come to have {size} ranks")
            if entry["step"] > self._last["step"]:
                steps.append((entry["size"], entry["time"] - self._last["time"]))
                self._last = entry
        return steps

    def kill(self, rank: int) -> None:
        os.kill(self._pids[rank], signal.SIGKILL)


def churn(args: argparse.Namespace) -> Iterator[bool]:
    with open_hosts(1) as hosts:
        job = WatchedJob(hosts, restarts=args.returns)
        job.watch(SETTLING_SECONDS, size=2)
        calm, disturbed = job.watch(UNDISTURBED_SECONDS / 2, size=2), []
        for turn in range(args.returns):
            job.kill(turn % 2)
            disturbed += job.watch(CHURN_PERIOD, size=2)
            # In turns with the disturbed periods, since the machine's speed drifts.
            calm += job.watch(UNDISTURBED_SECONDS / 2, size=2)
        job.kill(0)  # No restart is left.
        job.watch(SETTLING_SECONDS, size=1)
        calm += job.watch(UNDISTURBED_SECONDS, size=1)
    total = sum(seconds for _, seconds in disturbed)
    print(
        f"{args.returns} deaths in {total:.0f} s   seconds   steps a second   undisturbed   most ms"
    )
    possible = 0.0
    for ranks in (1, 2):
        times = [seconds for size, seconds in disturbed if size == ranks]
        rate = 1 / mean(seconds for size, seconds in calm if size == ranks)
        possible += rate * sum(times)
        rates = f"{1 / mean(times):17.2f}{rate:14.2f}"
        print(f"  at size {ranks:<8}{sum(times):9.1f}{rates}{1e3 * max(times):10.0f}")
    kept = 100 * len(disturbed) / possible
    yield check_target("steps, of those that the living ranks could make", kept, "%", ">=", 90)


if __name__ == "__main__":
    parser = new_parser(__doc__, [recovery, silence, step, state, churn])
    add = parser.add_argument
    add("--kills", type=positive, default=12, help="of each system, in recovery (default: 12)")
    add(
        "--torchft-timeout",
        type=positive,
        default=TORCHFT_TIMEOUT_MS,
        metavar="MS",
        help="for its heartbeat, for stragglers and for Gloo (default: %(default)s)",
    )
    add("--rounds", type=positive, default=100, help="turns of each, in step (default: 100)")
    add("--returns", type=positive, default=6, help="deaths and returns in churn (default: 6)")
    sys.exit(main(parser.parse_args(), [healthy_steps, member, newcomer, reporting_example]))
