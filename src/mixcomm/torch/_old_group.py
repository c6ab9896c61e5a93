"""The ProcessGroup for torch 2.8 to 2.13, where a backend in Python has to be a whole group."""

import functools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from mixcomm import _torch_private as private
from mixcomm.torch._collectives import NAME, Collectives
from mixcomm.torch._dispatcher import are_plain, dispatch
from mixcomm.torch._dynamo import never_compiled
from mixcomm.torch._lookup import find
from mixcomm.torch._options import NO_TIME, Options
from mixcomm.torch._work import TorchWork

# Its stubs give each method several overloads, which one signature cannot match.
_ProcessGroup: Any = dist.ProcessGroup
_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}
# torch's names for the leading arguments of all the methods, in the order that they come.
_KEYWORDS = (
    *("output", "outputs", "outputTensor", "output_tensor", "output_tensors", "output_lists"),
    *("input", "inputs", "inputTensor", "input_tensor", "input_tensors", "input_list"),
    *("tensor", "tensors", "output_split_sizes", "input_split_sizes", "dstRank", "srcRank"),
)

_join_works: "weakref.WeakKeyDictionary[object, TorchWork]" = weakref.WeakKeyDictionary()


class OldBackend(Collectives):
    """What torch's functions ask of the backend that they take out of a group."""

    supports_splitting = supports_coalescing = supports_shrinking = False
    _transfers_to_come = 0

    def supports_tensor_alloc(self, _device: torch.device) -> bool:
        """FSDP2 allocates at every call, for which shared tensors measured far too slow."""
        return False

    def expect_batch(self, count: int) -> None:
        """Start the next `count` sends and receives together."""
        if self._batch is None:  # Else the program is grouping them itself.
            self.start_coalescing()
            self._transfers_to_come = count

    def _transfer(self, *args: Any) -> TorchWork:
        if not (to_come := self._transfers_to_come):
            return super()._transfer(*args)
        self._transfers_to_come = to_come - 1
        work = super()._transfer(*args)
        if to_come == 1:
            works = self._batch or []
            request = self.end_coalescing().request
            for each in works:
                each.request = request
        return work

    def name(self) -> str:
        return NAME

    def rank(self) -> int:
        return self.comm.rank

    def size(self) -> int:
        return self.comm.size


@functools.cache
def _wrap_torch() -> None:
    private.wrap("check_batch", _group_batch)
    private.wrap("notify_join", _keep_join_work)


def _keep_join_work(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """DDP's reducer keeps only the C++ half of this Work, whose `wait` would never return."""
    if isinstance(work := proceed(), TorchWork):
        _join_works[arguments["joinable"]] = work
    return work


def _group_batch(proceed: Callable[[], Any], arguments: dict[str, Any]) -> None:
    """`batch_isend_irecv` groups only for torch's own class, and NCCL deadlocks without that."""
    proceed()
    batch = arguments["p2p_op_list"]
    tensors = [op.tensor for op in batch]
    # A subclass may make no call at all, or several.
    is_on_gpu = are_plain(tensors) and all(x.is_cuda for x in tensors)
    if is_on_gpu and isinstance(backend := find(batch[0].group), OldBackend):
        backend.expect_batch(len(batch))


def _with_torchs_keywords(method: Callable[..., TorchWork]) -> Callable[..., TorchWork]:
    @functools.wraps(method)
    def call(*given: Any, **named: Any) -> TorchWork:
        if named:
            given += tuple(named.pop(name) for name in _KEYWORDS if name in named)
        return method(*given, **named)

    return call


@never_compiled
class OldGroup(_ProcessGroup):  # type: ignore[misc]
    """Each collective takes torch's options object, or else the arguments of its short form."""

    def __init__(self, backend: OldBackend, store: dist.Store) -> None:
        super().__init__(backend.comm.rank, backend.comm.size)
        self._backend = backend
        self._store = store
        self._name = self._description = ""
        _wrap_torch()

    # Collectives

    @_with_torchs_keywords
    def allreduce(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        opts = _options("op timeout", given, named)
        return dispatch(self._backend.allreduce, _listed(tensors), opts)

    @_with_torchs_keywords
    def allreduce_coalesced(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        opts = _options("op timeout", given, named)
        return dispatch(self._backend.allreduce_coalesced, tensors, opts)

    @_with_torchs_keywords
    def reduce(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        opts = _options("root op timeout", given, named)
        return dispatch(self._backend.reduce, _listed(tensors), opts)

    @_with_torchs_keywords
    def broadcast(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        opts = _options("root timeout", given, named)
        return dispatch(self._backend.broadcast, _listed(tensors), opts)

    @_with_torchs_keywords
    def allgather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        opts = _options("timeout", given, named)
        return dispatch(self._backend.allgather, _nested(outputs), _listed(inputs), opts)

    @_with_torchs_keywords
    def allgather_coalesced(self, outs: Any, xs: Any, *given: Any, **named: Any) -> TorchWork:
        opts = _options("timeout", given, named)
        return dispatch(self._backend.allgather_coalesced, outs, xs, opts)

    @_with_torchs_keywords
    def all_gather_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> TorchWork:
        return dispatch(self._backend.all_gather_single, out, x, _options("timeout", given, named))

    @_with_torchs_keywords
    def all_gather_single_coalesced(
        self, outs: Any, xs: Any, *given: Any, **named: Any
    ) -> TorchWork:
        opts = _options("timeout", given, named)
        return dispatch(self._backend.all_gather_single_coalesced, outs, xs, opts)

    @_with_torchs_keywords
    def gather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        opts = _options("root timeout", given, named)
        return dispatch(self._backend.gather, _nested(outputs), _listed(inputs), opts)

    @_with_torchs_keywords
    def gather_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> TorchWork:
        return dispatch(self._backend.gather_single, out, x, _options("root timeout", given, named))

    @_with_torchs_keywords
    def scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        opts = _options("root timeout", given, named)
        return dispatch(self._backend.scatter, _listed(outputs), _nested(inputs), opts)

    @_with_torchs_keywords
    def reduce_scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        opts = _options("op timeout", given, named)
        return dispatch(self._backend.reduce_scatter, _listed(outputs), _nested(inputs), opts)

    @_with_torchs_keywords
    def reduce_scatter_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> TorchWork:
        opts = _options("op timeout", given, named)
        return dispatch(self._backend.reduce_scatter_single, out, x, opts)

    @_with_torchs_keywords
    def reduce_scatter_single_coalesced(
        self, outs: Any, xs: Any, *given: Any, **named: Any
    ) -> TorchWork:
        opts = _options("op timeout", given, named)
        return dispatch(self._backend.reduce_scatter_single_coalesced, outs, xs, opts)

    @_with_torchs_keywords
    def alltoall(self, outs: Any, xs: Any, *given: Any, **named: Any) -> TorchWork:
        return dispatch(self._backend.alltoall, outs, xs, _options("timeout", given, named))

    @_with_torchs_keywords
    def all_to_all_single(
        self,
        out: Tensor,
        x: Tensor,
        output_split_sizes: Any,
        input_split_sizes: Any,
        *given: Any,
        **named: Any,
    ) -> TorchWork:
        sizes, opts = (output_split_sizes, input_split_sizes), _options("timeout", given, named)
        return dispatch(self._backend.all_to_all_single, out, x, *sizes, opts)

    def barrier(self, *given: Any, **named: Any) -> TorchWork:
        return dispatch(self._backend.barrier, _options("timeout", given, named))

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self._backend.monitored_barrier(Options(timeout=timeout or NO_TIME), wait_all_ranks)

    # What torch's C++, and its Python before 2.13, calls them.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # Sends and receives

    @_with_torchs_keywords
    def send(self, tensors: Any, dst: int, tag: int = 0) -> TorchWork:
        return dispatch(self._backend.send, _listed(tensors), dst, tag)

    @_with_torchs_keywords
    def recv(self, tensors: Any, src: int, tag: int = 0) -> TorchWork:
        return dispatch(self._backend.recv, _listed(tensors), src, tag)

    @_with_torchs_keywords
    def recv_anysource(self, tensors: Any, tag: int = 0) -> TorchWork:
        return dispatch(self._backend.recv_anysource, _listed(tensors), tag)

    def _start_coalescing(self, _device: torch.device) -> None:
        self._backend.start_coalescing()

    def _end_coalescing(self, _device: torch.device) -> TorchWork:
        return self._backend.end_coalescing()

    # The group itself

    def shutdown(self) -> None:
        self._backend.shutdown()

    def abort(self) -> None:
        self._backend.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def split_group(self, *_given: Any, **_named: Any) -> NoReturn:
        raise NotImplementedError(f"{NAME} needs torch 2.14 for split_group: use new_group")

    def merge_remote_group(self, *_given: Any, **_named: Any) -> NoReturn:
        raise NotImplementedError(f"{NAME} needs torch 2.14 for merge_remote_group")

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def _get_backend(self, _device: torch.device) -> OldBackend:
        return self._backend

    def _get_sequence_number_for_group(self) -> int:
        return self._backend.issued

    # The base class keeps these in its C++ backends, and we have none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    _get_backend_name = getBackendName
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    # Compiled code reads these, so they cannot use the methods, which are never compiled.
    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)


def _options(short_form: str, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if len(given) == 1 and not named and type(given[0]).__name__.endswith("Options"):
        return given[0]
    if not given and named.keys() == {"opts"}:
        return named["opts"]
    expected = short_form.split()
    if len(given) > len(expected) or not named.keys() <= set(expected[len(given) :]):
        raise TypeError(f"expected torch's options for this call, or {', '.join(expected)}")
    values = dict(zip(expected, given, strict=False)) | named
    return Options(**{_FIELDS[name]: value for name, value in values.items() if value is not None})


def _listed(tensors: Any) -> Any:
    return tensors if type(tensors) is list or not isinstance(tensors, Tensor) else [tensors]


def _nested(lists: Any) -> Any:
    return [lists] if lists and isinstance(lists[0], Tensor) else lists
