"""Keeps a model's buffers equal on all ranks. They may come, go and change their shapes."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mixcomm.communicator import Communicator
from mixcomm.elastic._buckets import Bucket, buckets_of
from mixcomm.work import Work


class Buffers:
    """At each step all get the first rank's, of those in `state_dict`. The rest are caches."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = list(model.named_modules())
        self._layout: list[object] = []
        self._shared: list[str] = []
        self._buckets: list[Bucket] = []
        self._committed = {name: x.clone() for name, x in self._refresh().items()}

    @torch.no_grad()
    def broadcast(self, comm: Communicator, host_backend: str) -> list[Work]:
        current, works = list(self._refresh().values()), []
        for bucket in self._buckets:
            for index, view in zip(bucket.indices, bucket.views, strict=True):
                view.copy_(current[index])
            backend = host_backend if bucket.flat.is_cpu else None
            works.append(comm.broadcast(bucket.flat, 0, backend=backend, async_op=True))
        return works

    def commit(self) -> None:
        pairs = (
            pair for each in self._buckets for pair in zip(each.indices, each.views, strict=True)
        )
        self._committed = {self._shared[index]: view.clone() for index, view in pairs}
        self._set(self._committed)

    def state(self) -> dict[str, dict[str, Tensor]]:
        """As of the last step, since a new rank makes the present one's forward pass itself."""
        shared = {name: self._committed.get(name, x) for name, x in self._refresh().items()}
        caches = {name: x for name, x in self._all().items() if name not in shared}
        return {"shared": shared, "caches": caches}

    def load(self, state: Mapping[str, dict[str, Tensor]]) -> None:
        self._set(dict.fromkeys(self._refresh()) | state["shared"])
        self._set(state["caches"], persistent=False)
        self._committed = state["shared"]

    def _all(self) -> dict[str, Tensor]:
        return {
            name: x
            for prefix, module in self._modules
            for name, x in module.named_buffers(prefix, recurse=False)
        }

    def _refresh(self) -> dict[str, Tensor]:
        buffers = self._all()
        layout: list[object] = [(name, x.shape, x.dtype) for name, x in buffers.items()]
        if layout != self._layout:
            stored = self._model.state_dict()
            shared = [name for name in buffers if name in stored]
            self._buckets = list(buckets_of([buffers[name] for name in shared]))
            self._layout, self._shared = layout, shared
        return {name: buffers[name] for name in self._shared}

    def _set(self, values: Mapping[str, Tensor | None], persistent: bool = True) -> None:
        for name, value in values.items():
            prefix, _, leaf = name.rpartition(".")
            module = self._model.get_submodule(prefix)
            if value is None:
                setattr(module, leaf, None)
            elif not hasattr(module, leaf):
                module.register_buffer(leaf, value.clone(), persistent)
            elif not fill(getattr(module, leaf), value):
                setattr(module, leaf, value.clone())


def fill(tensor: object, value: object) -> bool:
    """Copy in place, for whoever else holds `tensor`, if both are tensors that allow it."""
    if not (isinstance(tensor, Tensor) and isinstance(value, Tensor)):
        return False
    is_expanded = any(
        n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if is_expanded or (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        return False
    tensor.detach().copy_(value)
    return True
