"""What is averaged, and when."""

import pytest
import torch
from torch import nn

import mixcomm
from mixcomm.elastic import DataParallel


def make_job():
    """Its first bucket is the last layer, and a step of SGD subtracts the average gradient."""
    model = nn.Sequential(nn.Linear(2, 600, bias=False), nn.Linear(600, 600, bias=False))
    model.register_parameter("spare", nn.Parameter(torch.zeros(2), requires_grad=False))
    for param in model.parameters():
        nn.init.zeros_(param)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    return model, optimizer, DataParallel(model, optimizer)


def add_gradient(model, value, names=("0.weight", "1.weight")):
    for name in reversed(names):
        (model.get_parameter(name).sum() * value).backward()


def count_early_buckets(micro_batches):
    model, _, job = make_job()
    calls, original, early = [], mixcomm.Communicator.all_reduce, []

    def all_reduce(comm, x, **options):
        calls.append(options.get("op"))
        return original(comm, x, **options)

    mixcomm.Communicator.all_reduce = all_reduce
    for _ in range(3):
        calls.clear()
        add_gradient(model, 1)
        for _ in range(micro_batches - 1):
            assert not calls
            add_gradient(model, 1)
        before_step = calls.count("avg")
        job.step()
        early.append((before_step, calls.count("avg")))
    return early


def test_from_the_second_step_buckets_start_in_the_last_backward_pass(processes):
    ranks = processes.found(2, count_early_buckets, 3)
    assert [rank.result() for rank in ranks] == [[(0, 2), (2, 2), (2, 2)]] * 2


def change_habits(habit):
    model, optimizer, job = make_job()
    for _ in range(2):
        add_gradient(model, 0)
        job.step()
    seen = {}

    def note_gradients(*_):
        seen.update(
            {
                n: p.grad is not None and p.grad.unique().tolist()
                for n, p in model.named_parameters()
            }
        )

    optimizer.register_step_pre_hook(note_gradients)
    habit(model, job.rank)
    job.step()
    assert all(param.grad is None for param in model.parameters())
    return seen["0.weight"], seen["1.weight"], seen["spare"]


def accumulate_more_on_one_rank(model, rank):
    for _ in range(1 + 2 * rank):
        add_gradient(model, 1)


def edit_after_backward(model, rank):
    add_gradient(model, 1)
    model[1].weight.grad.mul_(1 + 4 * rank)


def discard_on_one_rank(model, rank):
    add_gradient(model, 1)
    if rank:
        model.zero_grad()


def use_other_parameters(model, rank):
    model.spare.requires_grad_()
    add_gradient(model, 4, ["spare"] if rank else ["0.weight"])


def freeze_after_backward(model, rank):
    add_gradient(model, rank)
    model[1].weight.requires_grad_(False)


def unfreeze_on_one_rank(model, rank):
    if rank:
        model.spare.requires_grad_()
        add_gradient(model, 2, ["spare"])


def freeze(model, rank):
    model[1].weight.requires_grad_(False)
    add_gradient(model, rank, ["0.weight"])


@pytest.mark.parametrize(
    ("habit", "averages"),
    [
        (accumulate_more_on_one_rank, ([2], [2], False)),
        (edit_after_backward, ([1], [3], False)),
        (discard_on_one_rank, ([0.5], [0.5], False)),
        (use_other_parameters, ([2], False, [2])),
        (freeze_after_backward, ([0.5], [0.5], False)),
        (unfreeze_on_one_rank, (False, False, [1])),
        (freeze, ([0.5], False, False)),
    ],
)
def test_the_average_is_of_the_gradients_as_they_are_at_the_step(processes, habit, averages):
    assert [rank.result() for rank in processes.found(2, change_habits, habit)] == [averages] * 2


def step_with_odd_tensors():
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    model.half_precision = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    model.register_buffer("mask", torch.rand(5) > 0.5)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with DataParallel(model, optimizer, steps=7) as job:
        loss = model(torch.rand(1, 3, 4, 4)).sum() + model.half_precision.sum() * (job.rank + 1)
        loss.backward()
        norm = job.step(max_norm=1e9)
    return job.steps, norm.item(), [x.tolist() for x in model.state_dict().values()]


def test_other_layouts_and_dtypes(processes):
    first, second = (rank.result() for rank in processes.found(2, step_with_odd_tensors))
    assert first == second
    assert first[0] == 8


def follow_own_loss(key, wrap):
    model, optimizer, job = make_job()
    add_gradient(model, 1)
    job.step(loss=torch.tensor(1.0 + job.rank))
    assert job.loss == 1.5
    optimizer.param_groups[0][key] = wrap([0.5 / (1 + job.rank)])
    job.step()


@pytest.mark.parametrize(("key", "wrap"), [("lr", sum), ("lr", torch.Tensor), ("betas", tuple)])
def test_ranks_share_their_loss_and_must_share_their_learning_rate(processes, key, wrap):
    for error in (rank.outcome() for rank in processes.found(2, follow_own_loss, key, wrap)):
        assert isinstance(error, mixcomm.MismatchError)
        assert "at step 1 the ranks' optimizers differ" in str(error)
