"""Steps, and ranks that die, stop or leave within them."""

import os
import signal
import time
from functools import partial

import pytest

import mixcomm
from mixcomm.communicator import Communicator
from tests.elastic.training import Run, check, die, mark, replay, train


@pytest.mark.parametrize("backend", ["auto", "tcp"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_costs_no_step(processes, backend, victim):
    run = Run(2, faults={(5, victim): die}, options={"backend": backend})
    survivor = 1 - victim
    history = check(run, [processes.found(2, train, run)[survivor]])
    assert history == [(0, 2, [0, 1]), (5, 2, [survivor]), (6, 1, [survivor])]


def test_accumulation_and_clipping_go_through_two_deaths(processes):
    run = Run(4, micro_batches=3, max_norm=0.05, faults={(3, 0): die, (4, 2): die})
    history = check(run, processes.found(4, train, run)[1::2])
    assert history[1:] == [(3, 4, [1, 2, 3]), (4, 3, [1, 3]), (5, 2, [1, 3])]


def replace_next_barrier(action, _job):
    original = Communicator.barrier

    def barrier(comm, **options):
        Communicator.barrier = original
        action(partial(original, comm, **options), comm)

    Communicator.barrier = barrier


def die_in_place_of(barrier, comm):
    die()


def die_after(barrier, comm):
    barrier()
    die()


def miss_the_end_of(barrier, comm):
    barrier()
    comm.abort()
    barrier()


def at_the_commit(action):
    return partial(replace_next_barrier, action)


def test_a_death_at_the_commit_leaves_all_with_one_outcome(processes):
    run = Run(faults={(5, 0): at_the_commit(die_in_place_of)})
    history = check(run, processes.found(3, train, run)[1:])
    assert history[1] in [(5, 3, [1, 2]), (6, 3, [1, 2])]


def test_a_step_that_a_dead_rank_has_committed_counts_on_all(processes):
    faults = {(5, 0): at_the_commit(die_after), (5, 1): at_the_commit(miss_the_end_of)}
    run = Run(faults=faults)
    assert check(run, processes.found(3, train, run)[1:])[1] == (6, 3, [1, 2])


def test_a_rank_that_missed_the_last_commit_finishes_although_the_others_have_gone(processes):
    run = Run(steps=6, faults={(5, 1): at_the_commit(miss_the_end_of)})
    assert check(run, processes.found(3, train, run)) == [(0, 3, [0, 1, 2])]


def send_signal(number, _job):
    mark("signalled")
    os.kill(os.getpid(), number)


def test_a_rank_leaves_after_sigterm_and_its_gradient_counts(processes):
    run = Run(faults={(5, 0): partial(send_signal, signal.SIGTERM)})
    leaver, *others = processes.found(3, train, run)
    assert check(run, others) == [(0, 3, [0, 1, 2]), (6, 2, [1, 2])]
    assert leaver.outcome().code == 143


def test_a_stopped_rank_is_shut_out_and_told(processes):
    stop = partial(send_signal, signal.SIGSTOP)
    run = Run(faults={(5, 1): stop}, options={"heartbeat_timeout": 1.5})
    ranks = processes.found(3, train, run)
    assert check(run, ranks[::2])[1] == (5, 3, [0, 2])
    ranks[1].signal(signal.SIGCONT)
    assert "rank 1 was shut out" in str(ranks[1].outcome())


def test_below_min_size_the_ranks_wait_until_the_timeout(processes):
    run = Run(2, faults={(5, 0): die}, options={"min_size": 2, "timeout": 3})
    error = processes.found(2, train, run)[1].outcome()
    assert isinstance(error, mixcomm.CommTimeoutError)
    assert "only rank 1 left, and min_size is 2" in str(error)


@pytest.mark.parametrize("codec", ["1bit", "int4", "int8", "bf16", "fp16"])
def test_the_codecs_keep_the_ranks_equal_through_a_death(processes, codec):
    run = Run(width=64, faults={(5, 0): die}, options={"codec": codec})
    first, second = (rank.result() for rank in processes.found(3, train, run)[1:])
    assert first == second
    exact = replay(run, first["history"], first["steps"])["3.weight"]
    assert first["state"]["3.weight"] != exact
    assert first["state"]["3.weight"][0] == pytest.approx(
        exact[0], abs=0.2 if codec == "1bit" else 0.05
    )


def ignore_sigterm(job):
    send_signal(signal.SIGTERM, job)
    time.sleep(600)


def test_sigterm_ends_a_rank_that_takes_no_further_step(processes):
    run = Run(2, faults={(5, 0): ignore_sigterm}, options={"heartbeat_timeout": 1.5})
    ranks = processes.found(2, train, run)
    assert check(run, ranks[1:])[1] == (5, 2, [1])
