"""What each process does: train, or all-reduce and shrink, until the file `end` appears."""

import contextlib
import faulthandler
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
import traceback

import numpy as np
import torch
from torch import nn

import mixcomm
from mixcomm.communicator import context_of
from mixcomm.elastic import DataParallel, _admission, _membership, _server
from tests.chaos.elastic.log import Log
from tests.chaos.elastic.scenario import HEARTBEAT_TIMEOUT, STALL, TIMEOUT
from tests.chaos.elastic.training import Training
from tests.support.rank import _move_to_network_of

SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "term": signal.SIGTERM}
# Seconds of sleep that stand for a step's computation.
_LONGEST_STEP = 0.08


def work(scenario, folder, number, environment, host, asked_at):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(folder / f"{number}.stderr", os.O_WRONLY | os.O_CREAT), 2)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)
    if host is not None:
        _move_to_network_of(host)
    torch.set_num_threads(1)
    if scenario.backend == "gloo":  # As in `tests.support.rank`.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _Worker(scenario, folder, number).run(asked_at)


class _Worker:
    def __init__(self, scenario, folder, number):
        self._scenario, self._folder, self._number = scenario, folder, number
        self._log, self._rng = Log(folder), random.Random(f"{scenario.seed}/{number}")
        self._settings = {"backend": scenario.backend, "heartbeat_timeout": HEARTBEAT_TIMEOUT}

    def run(self, asked_at):
        threading.Thread(target=self._note_stalls, args=[asked_at], daemon=True).start()
        try:
            self._reduce_and_shrink() if self._scenario.is_plain else self._train()
            self._note("end", error=None, text="")
        except BaseException as error:
            traceback.print_exc()
            self._note("end", error=type(error).__name__, text=str(error))

    def _train(self):
        scenario, training = self._scenario, Training(self._scenario.seed + self._number)
        self._allow_trap("step", DataParallel, "step")
        self._allow_trap("shrink", _membership, "shrink")
        self._allow_trap("admission", _membership, "shrink")
        self._allow_trap("join", _admission.Arrival, "join")
        self._allow_trap("contact", _server.JoinServer, "take_request")
        # A step gives all ranks the first one's buffers, so they agree on which step is the last.
        model = nn.ModuleList([training.model])
        model.register_buffer("is_last", torch.zeros(()))
        with DataParallel(
            model,
            training.optimizer,
            scenario.min_size,
            {"scheduler": training.scheduler},
            sampler=training.sampler,
            codec=scenario.codec,
            timeout=TIMEOUT,
            **self._settings,
        ) as job:
            name, world_rank = job._membership.roster.token[:8], job._membership.world_rank
            self._note("start", job=name, world_rank=world_rank)
            while True:
                step, indices = job.steps, training.sampler.indices()
                share = {"world_rank": world_rank, "rank": job.rank, "size": job.size}
                self._note("batch", job=name, step=step, indices=indices.tolist(), **share)
                model.is_last.fill_(self._pause())
                training.backward(indices, scenario.accumulation)
                try:
                    job.step()
                finally:  # After SIGTERM it commits, and then raises.
                    if job.steps > step:
                        state = training.describe() | {"history": job.history}
                        self._note("commit", job=name, step=step, state=state)
                training.scheduler.step()
                if model.is_last:
                    return

    def _reduce_and_shrink(self):
        self._allow_trap("shrink", mixcomm.Communicator, "shrink")
        comm, members = mixcomm.init(**self._settings), []
        comm.barrier()
        context_of(comm).set_timeout(HEARTBEAT_TIMEOUT)  # Only this finds a silent rank here.
        self._note("start", job="plain", world_rank=comm.rank)
        with contextlib.ExitStack() as stack:
            while True:
                members.append(stack.enter_context(comm).world_ranks)
                with contextlib.suppress(mixcomm.CommError):
                    return self._reduce(comm, members)
                comm = comm.shrink()

    def _reduce(self, comm, members):
        for call in itertools.count():
            step = 1000 * len(members) + call
            self._note("commit", job="plain", step=step, state={"members": members})
            x = np.full(1 + call % 3 * 20_000, step << comm.world_ranks[comm.rank])
            x[0] = self._pause()
            comm.all_reduce(x)
            assert (x[1:] == sum(step << name for name in comm.world_ranks)).all(), x
            if x[0]:
                return

    def _pause(self):
        """Returns whether it is time to end."""
        time.sleep(self._rng.uniform(0, _LONGEST_STEP))
        return (self._folder / "end").exists()

    def _allow_trap(self, place, owner, name):
        function = getattr(owner, name)

        def with_trap(*args):
            for victim in (self._number, "any"):
                with contextlib.suppress(FileNotFoundError):
                    path = self._folder / f"{place}.{victim}.trap"
                    taken = path.rename(self._folder / f"{self._number}.taken")
                    self._count_down(**json.loads(taken.read_text()))
                    break
            return function(*args)

        setattr(owner, name, with_trap)

    def _count_down(self, kind, calls, seconds):
        counter = itertools.count()

        def on_event(frame, event, _):
            if event in ("call", "c_call") and next(counter) == calls:
                sys.setprofile(None)
                where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                self._note(kind, seconds=seconds, where=where)
                os.kill(os.getpid(), SIGNALS[kind])

        sys.setprofile(on_event)

    def _note_stalls(self, before):
        """A slow start counts as one."""
        while True:
            if (now := time.monotonic()) - before > STALL:
                self._note("stall", since=before)
            before = now
            time.sleep(STALL / 3)

    def _note(self, kind, **details):
        self._log.add(kind, self._number, **details)
