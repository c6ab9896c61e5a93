"""What the scripts check, whichever framework runs the loop."""

import torch
import torch.distributed as dist


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def is_equal_on_all_ranks(tensors):
    own = flat(tensors)
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    return all(torch.equal(own, other) for other in everyone)


def gradients_are_local(module):
    return not is_equal_on_all_ranks(param.grad for param in module.parameters())


def counts(optimizer):
    """The steps taken, and those of them that were exact."""
    state = optimizer.state[optimizer.param_groups[0]["params"][0]]
    return state["step"], state["variance_step"]


def overflow_once(param, at):
    """Make the gradient infinite in one backward pass, and on rank 1 alone."""
    passes = iter(range(1, 10**6))
    param.register_hook(
        lambda grad: grad * torch.inf if next(passes) == at and dist.get_rank() == 1 else grad
    )
