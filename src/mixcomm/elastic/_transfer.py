"""Copies a replica from the ranks that have it to all the others, from all of them at once."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixcomm.communicator import Communicator, context_of
from mixcomm.elastic._replica import Replica
from mixcomm.elastic._serialization import flatten, unflatten
from mixcomm.errors import MismatchError
from mixcomm.settings import Settings

# Small enough to share the work evenly, and to hash one piece while the next is on its way.
_PIECE_BYTES = 4 << 20


def host_backend(settings: Settings) -> str:
    """For the job's own CPU tensors. `tcp` is for where shared memory is denied."""
    return "tcp" if settings.backend == "tcp" else "native"


def send(comm: Communicator, replica: Replica, sources: Sequence[int]) -> None:
    tensors: list[Tensor] = []
    header = {"common": flatten(replica.common_part(), tensors, "the optimizer's state")}
    header["common_count"] = len(tensors)
    if comm.rank == sources[0]:
        header["rest"] = flatten(replica.rest(), tensors, "the job")
    header["sizes"] = [x.nbytes for x in tensors]
    agreed = _broadcast(comm, header, sources[0])
    if agreed["common"] != header["common"]:
        me, first = (comm.world_ranks[rank] for rank in (comm.rank, sources[0]))
        raise MismatchError(f"ranks {first} and {me} hold different optimizer states", [first, me])
    pieces = [(i, part) for i, part, source in _pieces(agreed, sources) if source == comm.rank]
    flat = {index: _bytes_of(tensors[index]) for index in dict(pieces)}
    shares = [flat[index][part].cpu() for index, part in pieces]
    receivers = [rank for rank in range(comm.size) if rank not in sources]
    backend = host_backend(context_of(comm).settings)
    works = [
        comm.send(x, rank, backend=backend, async_op=True) for x in shares for rank in receivers
    ]
    digest = hashlib.sha256()
    for share in shares:
        digest.update(share.numpy().data)
    for work in works:
        work.wait()
    context_of(comm).all_gather(digest.hexdigest())


def receive(comm: Communicator, device: torch.device, sources: Sequence[int]) -> tuple[Any, Any]:
    """Return the replica's common part and its rest, once they have passed their checks."""
    header = _broadcast(comm, None, sources[0])
    data = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in header["sizes"]]
    pieces = [(data[index][part], source) for index, part, source in _pieces(header, sources)]
    backend = host_backend(context_of(comm).settings)
    works = [comm.recv(x, source, backend=backend, async_op=True) for x, source in pieces]
    digests = {source: hashlib.sha256() for source in sources}
    for work, (x, source) in zip(works, pieces, strict=True):
        work.wait()
        digests[source].update(x.numpy().data)
    sent = context_of(comm).all_gather(None)
    for source, digest in digests.items():
        if digest.hexdigest() != sent[source]:
            name = comm.world_ranks[source]
            raise MismatchError(f"the state from rank {name} does not match its hash", [name])
    return unflatten(header["common"], data, device), unflatten(header["rest"], data, device)


def _pieces(header: Any, sources: Sequence[int]) -> Iterator[tuple[int, slice, int]]:
    """Each is a tensor's index, a range of its bytes, and the rank that sends it."""
    sizes, common = header["sizes"], header["common_count"]
    loads = dict.fromkeys(sources, 0) | {sources[0]: sum(sizes[common:])}
    for index, size in enumerate(sizes):
        for start in range(0, size, _PIECE_BYTES):
            source = min(loads, key=loads.__getitem__) if index < common else sources[0]
            loads[source] += min(_PIECE_BYTES, size - start)
            yield index, slice(start, start + _PIECE_BYTES), source


def _broadcast(comm: Communicator, value: Any, root: int) -> Any:
    text = bytearray(json.dumps(value).encode())
    length, backend = np.array([len(text)]), host_backend(context_of(comm).settings)
    comm.broadcast(length, root, backend=backend)
    text = text if comm.rank == root else bytearray(length[0])
    comm.broadcast(text, root, backend=backend)
    return json.loads(text)


def _bytes_of(x: Tensor) -> Tensor:
    return x.resolve_conj().contiguous().view(-1).view(torch.uint8)
