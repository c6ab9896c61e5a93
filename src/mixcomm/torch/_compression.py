"""`register_compression`: one call for a DDP or an FSDP2 model."""

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from mixcomm.backends.registry import check_name
from mixcomm.torch._fsdp import FsdpCompression, is_sharded
from mixcomm.torch._hook import CompressionState, compression_hook


def register_compression(
    model: Module | None = None,
    codec: str | None = None,
    weights: str | None = None,
    *,
    backend: str | None = None,
    seed: int | None = None,
    warmup_steps: int = 0,
    ddp: DistributedDataParallel | None = None,
) -> CompressionState | FsdpCompression:
    """Make `model` compress its gradients with `codec`. All its ranks must call this.

    `weights` is the codec for FSDP2's all-gathers, and `warmup_steps` counts DDP's first, exact
    steps. With a `seed`, DDP rounds stochastically as FSDP2 always does. `ddp` is another name
    for `model`. The result has `state_dict` and `load_state_dict`.
    """
    if model is not None and ddp is not None:
        raise TypeError("ddp= is another name for model=: give only one")
    model = ddp if model is None else model
    if model is None or codec is None:
        raise TypeError("register_compression needs a model and a codec")
    if isinstance(model, DistributedDataParallel):
        if weights is not None:
            raise ValueError(f"weights={weights!r} is for FSDP2: DDP sends only gradients")
        state = CompressionState(codec, backend=backend, seed=seed, warmup_steps=warmup_steps)
        model.register_comm_hook(state, compression_hook)
        return state
    if not (isinstance(model, Module) and is_sharded(model)):
        raise TypeError(
            "model must be sharded by fully_shard, or a DistributedDataParallel, "
            f"not {type(model).__name__}"
        )
    if warmup_steps:
        raise ValueError(
            f"warmup_steps={warmup_steps!r} is for DDP: under FSDP2, call register_compression "
            "once the warm-up is over"
        )
    if backend is not None:
        check_name(backend)
    return FsdpCompression(model, codec, weights, backend, 0 if seed is None else seed)
