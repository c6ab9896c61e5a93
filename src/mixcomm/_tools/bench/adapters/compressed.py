"""mixcomm's compressed all-reduce."""

from functools import partial
from typing import Any

from mixcomm._tools.bench.adapters.runtime import MixcommAdapter
from mixcomm._tools.bench.devices import Device
from mixcomm._tools.bench.operations import Case
from mixcomm._tools.bench.timing import BoundCall
from mixcomm._tools.bench.transports import Transport, transport_of
from mixcomm.compress import CompressedAllReduce
from mixcomm.compress._coder import HOST_DTYPES
from mixcomm.compress._executor import Executor


class CompressedAdapter(MixcommAdapter):
    codec: str

    def __init__(self, codec: str, backend: str, device: Device, tcp_streams: int | None) -> None:
        super().__init__(backend, device, tcp_streams=tcp_streams)
        self.codec = codec
        self.scratch = 16.0  # The errors, their backup and the check's arrays, all in float32.
        self.executor = Executor.of(self._comm)
        self._latest: tuple[Case, CompressedAllReduce] | None = None

    def transports(self) -> dict[str, Transport]:
        comm = self.executor.peers or self._comm
        return {name: transport_of(comm, name) for name in self._used}

    def new_all_reduce(self, case: Case) -> CompressedAllReduce:
        return CompressedAllReduce(self._comm, self.codec, case.reduction)

    def bind_collective(self, case: Case, input: Any, output: Any) -> BoundCall:
        if case.operation.name != "all_reduce":
            return super().bind_collective(case, input, output)
        if self._latest is None or self._latest[0] != case:
            self._latest = case, self.new_all_reduce(case)
        return partial(self._latest[1], input if output is None else output, async_op=case.async_op)

    def why_unsupported(self, case: Case, /) -> str | None:
        if case.dtype.name not in HOST_DTYPES or case.reduction not in ("sum", "avg"):
            return f"codecs take only sum and avg, of {', '.join(HOST_DTYPES)}"
        return None
