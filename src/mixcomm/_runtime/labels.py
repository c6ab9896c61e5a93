"""With `check` on, a library's message carries its dtype and count, which its receiver compares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mixcomm.backends.base import Backend, Operation, Transfer
from mixcomm.errors import MismatchError

_LABEL_BYTES = 64


def post(
    name: str,
    backend: Backend[memoryview],
    sends: Sequence[Transfer[memoryview]],
    receives: Sequence[Transfer[memoryview]],
    labels: Sequence[str],
) -> Sequence[Operation]:
    """`backend.post`, at the price of a copy of each message. `labels` has the receives' first."""
    count = len(receives)
    copies = [
        replace(each, data=memoryview(bytearray(_LABEL_BYTES + len(each.data))))
        for each in (*receives, *sends)
    ]
    for send, copy, label in zip(sends, copies[count:], labels[count:], strict=True):
        copy.data[:_LABEL_BYTES] = label.encode().ljust(_LABEL_BYTES)
        copy.data[_LABEL_BYTES:] = send.data
    operations = backend.post(copies[count:], copies[:count])
    targets = [receive.data for receive in receives] + [None] * len(sends)
    return [
        _Labelled(name, backend, *each)
        for each in zip(operations, copies, labels, targets, strict=True)
    ]


@dataclass
class _Labelled(Operation):
    name: str
    backend: Backend[memoryview]
    operation: Operation
    copy: Transfer[memoryview]
    label: str
    target: memoryview | None
    """Where a receive's data goes."""

    def wait(self, timeout: float) -> bool:
        return self.operation.wait(timeout) and self._deliver()

    def test(self) -> bool:
        return self.operation.test() and self._deliver()

    def cancel(self) -> None:
        self.operation.cancel()

    def _deliver(self) -> bool:
        if self.target is None:
            return True
        self.source = self.operation.source if self.copy.peer is None else self.copy.peer
        label = bytes(self.copy.data[:_LABEL_BYTES]).decode(errors="replace").strip()
        if label != self.label:
            world_ranks = self.backend.group.world_ranks
            sender, me = world_ranks[self.source or 0], world_ranks[self.backend.rank]
            raise MismatchError(
                f"rank {sender} sent {label} with tag {self.copy.tag} on {self.name}, "
                f"but rank {me} receives {self.label}",
                {sender, me},
            )
        self.target[:] = self.copy.data[_LABEL_BYTES:]
        return True
