"""Compression for a model that FSDP2 has sharded: which traffic gets it, and its state."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.nn import Module

from mixcomm import _torch_private as private
from mixcomm._control import require_same
from mixcomm.communicator import context_of
from mixcomm.compress._codecs import stateless_codec_named
from mixcomm.compress._collective import CompressedCollective, checked_seed
from mixcomm.compress._state import check_format
from mixcomm.torch._compressible import check_gradients
from mixcomm.torch._fsdp_collectives import GradientReduction, WeightGather
from mixcomm.torch._lookup import communicator_of

FORMAT, VERSION = "mixcomm-fsdp-compression", 1


class _Mesh(NamedTuple):
    """A module's groups. One that it lacks, or that has a single rank, is None."""

    shards: dist.ProcessGroup | None
    replicas: dist.ProcessGroup | None


class FsdpCompression:
    """Making one is a collective, and gives every sharded module of `model` its collectives."""

    def __init__(
        self, model: Module, codec: str, weights: str | None, backend: str | None, seed: int
    ) -> None:
        _check(model, codec, weights)
        seed = checked_seed(seed)
        self._codec = codec
        self._collectives: list[CompressedCollective] = []
        by_mesh: dict[_Mesh, list[Any]] = {}
        for module, param_group in _sharded_modules(model):
            by_mesh.setdefault(_mesh_of(param_group), []).append((module, param_group))
        for mesh, members in by_mesh.items():
            shards, replicas = _agree_on_groups(mesh, f"codec={codec!r}, weights={weights!r}")
            all_gather, reduce_scatter = _collectives_of(members[0][1])
            # Replicas draw different numbers. Ranks that differ along any other axis must not.
            own_seed = seed * mesh.replicas.size() + mesh.replicas.rank() if mesh.replicas else seed
            reduction = GradientReduction(
                reduce_scatter, shards, replicas, codec, backend, own_seed
            )
            self._collectives += reduction.collectives
            for module, param_group in members:
                module.set_custom_reduce_scatter(reduction)
                if weights and shards:
                    module.set_custom_all_gather(
                        WeightGather(all_gather, param_group.fsdp_params, shards, weights, backend)
                    )

    def state_dict(self) -> dict[str, Any]:
        """How far the random numbers have come, which is the same on all ranks."""
        calls = [collective.calls for collective in self._collectives]
        return {"format": FORMAT, "version": VERSION, "codec": self._codec, "calls": calls}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume bit for bit. On another mesh, the random numbers are others anyway."""
        check_format(state, FORMAT, VERSION, ("codec", "calls"))
        if state["codec"] != self._codec:
            raise ValueError(f"the state is for codec={state['codec']!r}, not {self._codec!r}")
        for collective, calls in zip(self._collectives, state["calls"], strict=False):
            collective.calls = int(calls)


def is_sharded(model: Module) -> bool:
    return bool(_fsdp_modules(model))


def process_groups(model: Module) -> list[dist.ProcessGroup]:
    meshes = (_mesh_of(param_group) for _, param_group in _sharded_modules(model))
    return list(dict.fromkeys(group for mesh in meshes for group in mesh if group))


def has_custom_collectives(model: Module) -> bool:
    return any(
        not type(collective).__name__.startswith("Default")
        for _, param_group in _sharded_modules(model)
        for collective in _collectives_of(param_group)
    )


def _check(model: Module, codec: str, weights: str | None) -> None:
    stateless_codec_named(codec)
    if weights is not None:
        stateless_codec_named(weights, "weights")
    if not all(hasattr(module, "set_custom_all_gather") for module in _fsdp_modules(model)):
        raise ValueError("this torch cannot give FSDP2 other collectives: use 2.9 or later")
    if has_custom_collectives(model):
        raise ValueError("the model already has compression, or collectives of its own")
    check_gradients(model.named_parameters())
    for _, param_group in _sharded_modules(model):
        for param in param_group.fsdp_params:
            _check_even(param.sharded_param, _mesh_of(param_group))


def _check_even(param: Any, mesh: _Mesh) -> None:
    """Tensor-parallel ranks round their replicated parameters alike only if their buffers match."""
    for axis, placement in enumerate(param.placements):
        if placement.is_shard() and param.shape[placement.dim] % param.device_mesh.size(axis):
            own = {rank for group in mesh if group for rank in dist.get_process_group_ranks(group)}
            if not own.issuperset(dist.get_process_group_ranks(param.device_mesh.get_group(axis))):
                raise ValueError(
                    f"tensor parallelism splits a parameter of shape {tuple(param.shape)} "
                    f"unevenly: pad it to a multiple of {param.device_mesh.size(axis)}"
                )


def _agree_on_groups(mesh: _Mesh, settings: str) -> _Mesh:
    """The groups to compress in. Where others cross hosts, one that does not stays exact.

    The whole mesh decides alike, or its replicas would compute with different weights.
    """
    contexts = {
        axis: context_of(communicator_of(group)) for axis, group in enumerate(mesh) if group
    }
    crossing = {axis for axis, each in contexts.items() if len(set(each.control.hosts)) > 1}
    by_rank = {dist.get_rank(): settings}
    for context in contexts.values():
        for their_axes, their_settings in context.all_gather([[*crossing], [*by_rank.items()]]):
            crossing.update(their_axes)
            by_rank.update(their_settings)
    require_same(dict(sorted(by_rank.items())), "the compression of an FSDP2 model")
    return _Mesh(*(g if axis in crossing or not crossing else None for axis, g in enumerate(mesh)))


def _fsdp_modules(model: Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It takes a second to import.
    return [each for each in model.modules() if fsdp and isinstance(each, fsdp.FSDPModule)]


def _sharded_modules(model: Module) -> list[tuple[Any, Any]]:
    """Those with parameters of their own, each with FSDP's record of them."""
    found = []
    for module in _fsdp_modules(model):
        state = private.get(module, "fsdp_state")()
        if len(getattr(state, private.spelling("fsdp_param_groups"), ())) > 1:
            raise ValueError(
                f"a {type(module).__name__} has parameters on several meshes, and FSDP2 takes no "
                "other collectives for such a module: give each mesh a module of its own"
            )
        if param_group := private.get(state, "fsdp_param_group"):
            found.append((module, param_group))
    return found


def _mesh_of(param_group: Any) -> _Mesh:
    names = "shard_process_group", "replicate_process_group"
    groups = (getattr(param_group.mesh_info, name, None) for name in names)
    return _Mesh(*(group if group and group.size() > 1 else None for group in groups))


def _collectives_of(param_group: Any) -> list[Any]:
    return [private.get(param_group, name) for name in ("fsdp_all_gather", "fsdp_reduce_scatter")]
