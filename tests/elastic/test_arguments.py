"""What needs no second process: refusals, the sampler, and state without pickles."""

import json
import random
import signal
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from mixcomm.elastic import DataParallel, Sampler
from mixcomm.elastic._serialization import flatten, unflatten
from mixcomm.elastic._transfer import _bytes_of


def job_of(model=None, optimizer=None, **options):
    model = model or nn.Linear(2, 2)
    return DataParallel(model, optimizer or torch.optim.SGD(model.parameters()), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_size": 0}, "min_size=0: expected 1 or more"),
        ({"codec": "int3"}, "int3"),
        ({"state": {"n": 3}}, r"state\['n'\] is a int: it must have state_dict"),
        ({"state": {"d": {"f": print}}}, r"state\['d'\]\['f'\] is a builtin.*without pickling"),
        ({"state": {"s": Sampler(4, 1)}}, "pass it as sampler="),
        ({"sampler": range(3)}, "must be a mixcomm.elastic.Sampler"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "not the model's"),
        ({"join": "nowhere"}, "expected HOST:PORT"),
        ({"join": "localhost:1"}, "needs the job's MIXCOMM_SECRET"),
        ({"heartbeat_timeout": 0}, "positive number of seconds"),
        ({"timeot": 3}, "timeot"),
        ({"backend": "mpi"}, "MPI cannot go on once a rank is lost"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        job_of(**options)


def refuse(kind):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    from mixcomm.optim import OneBitAdam

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.Linear(2, 2)
    if kind == "optimizer":
        job_of(model, OneBitAdam(model.parameters()))
    job_of(fully_shard(model) if kind == "sharded" else nn.parallel.DistributedDataParallel(model))


def test_sharded_models_and_those_that_communicate_are_refused_with_the_reason(processes):
    reasons = {"sharded": "only copy of its shard", "ddp": "place of DDP", "optimizer": "by itself"}
    for reason, process in [(r, processes.start(refuse, kind)) for kind, r in reasons.items()]:
        assert reason in str(process.outcome())


def test_a_process_has_one_job_at_a_time_and_closing_undoes_everything():
    model, handler = nn.Linear(2, 2), signal.getsignal(signal.SIGTERM)
    with job_of(model) as job:
        assert (job.rank, job.size) == (0, 1)
        with pytest.raises(RuntimeError, match="one elastic job at a time"):
            job_of()
    assert signal.getsignal(signal.SIGTERM) == handler
    assert not model.weight._post_accumulate_grad_hooks
    with pytest.raises(RuntimeError, match="has left the job"):
        job.step()
    job_of(model).close()


@pytest.mark.parametrize("batch_size", [1, 7, 30])
def test_the_sampler_neither_skips_nor_repeats_whatever_the_members(batch_size):
    sampler, draw, seen = Sampler(23, batch_size), random.Random(0), Counter()
    for step in range(400):
        size = draw.randint(1, 6)
        trained = [rank for rank in range(size) if step > 380 or draw.random() < 0.7]
        for rank in trained:
            sampler._bind(rank)
            seen.update(sampler.indices().tolist())
        sampler._advance(size, trained)
    assert set(seen) == set(range(23))
    assert set(seen.values()) <= {sampler.epoch, sampler.epoch + 1}


def test_the_sampler_shuffles_each_epoch_unless_told_not_to():
    def first_epochs(**options):
        sampler = Sampler(10, 20, **options)
        sampler._bind(0)
        return sampler.indices().view(2, 10).tolist()

    assert first_epochs(shuffle=False) == [list(range(10))] * 2
    assert len({tuple(order) for order in first_epochs() + first_epochs(seed=1)}) == 4


def test_a_stored_sampler_goes_on_as_it_would_have():
    state = json.loads(Path(__file__).with_name("sampler-v1.json").read_text())
    sampler = Sampler(10, 3, seed=5)
    sampler.load_state_dict(state)
    assert sampler.state_dict() == state
    batches = []
    for rank in range(2):
        sampler._bind(rank)
        batches.append(sampler.indices().tolist())
    assert batches == [[2, 3, 0], [6, 0, 9]]
    with pytest.raises(ValueError, match="batch_size=3, not 4"):
        Sampler(10, 4, seed=5).load_state_dict(state)


def test_state_comes_back_with_its_types():
    state = {
        1: (None, True, 2**80, float("inf"), "é", b"\0"),
        (2, 3): [Counter({4: 1}), OrderedDict(a={5})],
        "arrays": [np.arange(6.0).reshape(2, 3).T, np.float32(2), np.empty(0, int)],
        "tensors": [torch.arange(6).view(2, 3).T, torch.tensor(1.5).bfloat16(), torch.empty(0, 2)],
    }
    tensors = []
    text = json.dumps(flatten(state, tensors, "state"))
    data = [_bytes_of(x).clone() for x in tensors]
    assert repr(unflatten(json.loads(text), data, torch.device("cpu"))) == repr(state)
