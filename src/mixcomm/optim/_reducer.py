"""Making DDP reduce only some of its parameters."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mixcomm import _torch_private as private

PRIVATE_NAMES = (
    "ddp_make_reducer",
    "ddp_set_static_graph",
    "reducer_buckets",
    "reducer_remove_hooks",
)


class Reduction:
    """What a DDP was made to reduce, and how. It keeps no reference to the DDP."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        reduced = _reduced_by(ddp)
        self._names: dict[Tensor, str] = {
            param: name for name, param in ddp.module.named_parameters() if param in reduced
        }
        self.params = list(self._names)
        self._finds_unused, self._is_static = ddp.find_unused_parameters, ddp.static_graph
        # A reducer cannot be empty, and `report_none_used` needs a parameter to set it off.
        self._placeholder = self.params[0].new_zeros(1, requires_grad=True)

    def restrict(self, ddp: DistributedDataParallel, params: Sequence[Tensor]) -> None:
        """Give `ddp` a new reducer, as unpickling does. It neither sends nor copies the others."""
        # With nothing to reduce, these would only search the graph and copy the outputs.
        ddp.find_unused_parameters = self._finds_unused and bool(params)
        ddp.static_graph = False
        is_static = self._is_static and bool(params)
        if not params or (self._searches_graph and len(params) < len(self.params)):
            params = [*params, self._placeholder]
        sparse = _with_sparse_gradients(ddp)
        names = {index: self._names.get(param, "") for index, param in enumerate(params)}
        private.reducer_remove_hooks(ddp.reducer)
        with requiring_grad(params):
            private.ddp_make_reducer(ddp, params, [p in sparse for p in params], names, is_static)
        if is_static:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # DDP has given its advice once.
                private.ddp_set_static_graph(ddp)
        if hooks := private.get(ddp, "comm_hooks"):
            hook, state = hooks.pop()
            ddp.register_comm_hook(state, hook)

    @property
    def options(self) -> dict[str, bool]:
        """DDP's attributes, as they were before `restrict`."""
        return {"find_unused_parameters": self._finds_unused, "static_graph": self._is_static}

    def report_none_used(self, ddp: DistributedDataParallel) -> None:
        """A reducer starts at its first gradient, and other ranks may be waiting for this one."""
        if self._searches_graph and ddp.find_unused_parameters:
            with torch.enable_grad():
                output = self._placeholder.sum()
            ddp.reducer.prepare_for_backward([output])
            torch.autograd.backward(output)

    @property
    def _searches_graph(self) -> bool:
        return bool(self._finds_unused and not self._is_static)


def obstacle(ddp: DistributedDataParallel) -> str | None:
    """Why `ddp` must go on reducing all that it does, if it must."""
    # The program's own way of reducing may do more than average.
    hooks = ("comm_hooks", "accumulation_hooks")
    if not hasattr(ddp, "reducer") or any(private.get(ddp, each) for each in hooks):
        return "has a communication hook, from the program or from MIXCOMM_COMPRESS"
    if _with_sparse_gradients(ddp) and not all(p.requires_grad for p in ddp.parameters()):
        return "has both sparse gradients and frozen parameters"
    return None


def _reduced_by(ddp: DistributedDataParallel) -> set[Tensor]:
    """Only its buckets know which parameters required grad at first. Sparse ones do not tell."""
    if _with_sparse_gradients(ddp):
        return {
            p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore
        }
    return {p for bucket in private.reducer_buckets(ddp.reducer) for p in bucket.parameters()}


def _with_sparse_gradients(ddp: DistributedDataParallel) -> set[Tensor]:
    tables = (each for each in ddp.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse}


@contextlib.contextmanager
def requiring_grad(params: Iterable[Tensor]) -> Iterator[None]:
    """Only then can a parameter be hooked, and a GAN freezes each of its halves in turn."""
    frozen = [param.requires_grad_() for param in params if not param.requires_grad]
    try:
        yield
    finally:
        for param in frozen:
            param.requires_grad_(False)
