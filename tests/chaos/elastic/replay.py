"""Trains again from a job's history alone, on plain communicators, and compares the bits."""

import pickle
from collections import defaultdict
from functools import partial

from mixcomm.compress import CompressedAllReduce
from mixcomm.elastic._buckets import buckets_of
from tests.chaos.elastic.scenario import HOSTS
from tests.chaos.elastic.training import Training
from tests.support.pool import RankPool, ranks_on


class Replayer:
    """Keeps its ranks from run to run, and starts more when a history has more on some host."""

    def __init__(self, cluster):
        self._cluster, self._counts, self._pool = cluster, [0] * HOSTS, RankPool(0)

    def replay(self, scenario, states):
        """`states` are those that the job logged after each step. Returns the problems."""
        saved = None
        spans = _spans(states[len(states) - 1]["history"], len(states))
        for span, ranks in zip(spans, self._place([_hosts_of(s) for s in spans]), strict=True):
            replayed, saved = self._pool.run(_train, scenario, span, ranks, saved)[ranks[0]]
            for (step, entry), state in zip(span, replayed, strict=True):
                if (logged := {key: states[step][key] for key in state}) != state:
                    return [f"step {step}, under {entry}, gave {logged}, and its replay {state}"]
        return []

    def close(self):
        self._pool.close()

    def _place(self, layouts):
        """For each list of hosts, ranks of the pool that are on those."""
        counts = [
            max(old, *(each.count(host) for each in layouts))
            for host, old in enumerate(self._counts)
        ]
        if counts != self._counts:
            self.close()
            options = (
                {"launch": ranks_on(self._cluster, counts)}
                if self._cluster
                else {"interface": "lo"}
            )
            self._counts, self._pool = counts, RankPool(sum(counts), **options)
        return [
            [sum(counts[:host]) + hosts[:index].count(host) for index, host in enumerate(hosts)]
            for hosts in layouts
        ]


def _spans(history, steps):
    """For each communicator, its steps, each with the entry that holds for it."""
    spans, ends = defaultdict(list), [entry["step"] for entry in history[1:]] + [steps]
    for entry, end in zip(history, ends, strict=True):
        spans[entry["communicator"]] += [(step, entry) for step in range(entry["step"], end)]
    return list(spans.values())


def _hosts_of(span):
    """Numbered from 0."""
    hosts = span[0][1]["hosts"]
    return [sorted(set(hosts)).index(host) for host in hosts]


def _train(world, scenario, span, ranks, saved):
    """One communicator's steps, on the pool's `ranks`, from the `saved` state."""
    if world.rank not in ranks:
        return world.split(None)
    training, states = Training(scenario.seed), []
    if saved:
        training.load_state_dict(pickle.loads(saved))
    params, sampler = list(training.model.parameters()), training.sampler
    buckets = list(buckets_of(params))
    with world.split(0, key=ranks.index(world.rank)) as comm:
        codec = scenario.codec
        averagers = [
            CompressedAllReduce(comm, codec, "avg") if codec else partial(comm.all_reduce, op="avg")
            for _ in buckets
        ]
        for _, entry in span:
            sampler._bind(entry["ranks"][comm.rank])
            training.backward(sampler.indices(), scenario.accumulation)
            for bucket, average in zip(buckets, averagers, strict=True):
                for index, view in zip(bucket.indices, bucket.views, strict=True):
                    params[index].grad = view.copy_(params[index].grad)
                average(bucket.flat, backend=scenario.backend)
            training.optimizer.step()
            training.optimizer.zero_grad()
            sampler._advance(entry["size"], entry["ranks"])
            # Training does not read the buffers, so only the first share's matter.
            states.append(training.describe() if comm.rank == 0 else None)
            training.scheduler.step()
        return (states, pickle.dumps(training.state_dict())) if comm.rank == 0 else None
