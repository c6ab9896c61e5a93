"""Trains again from a job's history alone, on plain communicators, and compares the bits."""

import pickle

from mixcomm.compress import CompressedAllReduce
from mixcomm.elastic._reducer import _buckets_of
from tests.chaos.elastic.training import Training
from tests.support.pool import RankPool, fork_ranks, ranks_on


def replay(scenario, cluster, states):
    """`states` are those that the job logged after each step. Returns the problems."""
    spans = _spans(states[len(states) - 1]["history"], len(states))
    layouts = [_hosts_of(span) for span in spans]
    counts = [max(hosts.count(host) for hosts in layouts) for host in range(scenario.host_count)]
    launch = ranks_on(cluster, counts) if cluster else fork_ranks
    settings = {"backend": scenario.backend, "interface": None if cluster else "lo"}
    with RankPool(sum(counts), launch=launch, **settings) as pool:
        saved = None
        for span, hosts in zip(spans, layouts, strict=True):
            ranks = [sum(counts[:host]) + hosts[:i].count(host) for i, host in enumerate(hosts)]
            replayed, saved = pool.run(_train, scenario, span, ranks, saved)[ranks[0]]
            for (step, entry), state in zip(span, replayed, strict=True):
                if states[step] | state != states[step]:
                    return [f"the replay of step {step} by {entry} gives {state}: {states[step]}"]
    return []


def _spans(history, steps):
    """For each communicator, its steps, each with the entry that holds for it."""
    spans, ends = [], [entry["step"] for entry in history[1:]] + [steps]
    for before, entry, end in zip([None, *history], history, ends, strict=False):
        if before is None or _is_new(before, entry):
            spans.append([])
        spans[-1] += [(step, entry) for step in range(entry["step"], end)]
    return spans


def _is_new(before, entry):
    if "communicator" in entry:
        return entry["communicator"] != before["communicator"]
    return entry["world_ranks"] != before["world_ranks"] or entry["size"] == before["size"]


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
    buckets = list(_buckets_of(params))
    with world.split(0, key=ranks.index(world.rank)) as comm:
        codecs = [
            scenario.codec and CompressedAllReduce(comm, scenario.codec, op="avg") for _ in buckets
        ]
        for _, entry in span:
            sampler._bind(entry["ranks"][comm.rank])
            training.backward(sampler.indices(), scenario.accumulation)
            for bucket, codec in zip(buckets, codecs, strict=True):
                for index, view in zip(bucket.indices, bucket.views, strict=True):
                    params[index].grad = view.copy_(params[index].grad)
                codec(bucket.flat) if codec else comm.all_reduce(bucket.flat, op="avg")
            training.optimizer.step()
            training.optimizer.zero_grad()
            sampler._advance(entry["size"], entry["ranks"])
            # Training does not read the buffers, so only the first share's matter.
            states.append(training.describe() if comm.rank == 0 else None)
            training.scheduler.step()
        return (states, pickle.dumps(training.state_dict())) if comm.rank == 0 else None
