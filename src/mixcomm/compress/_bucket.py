"""For a gradient that is averaged in several calls, which count together or not at all."""

from collections.abc import Callable, Sequence

from mixcomm.communicator import Communicator
from mixcomm.compress._all_reduce import CompressedAllReduce
from mixcomm.compress._coder import AnyArray, Flag, ScratchPool


class BucketAllReduce(CompressedAllReduce):
    """It holds a call's new errors back until `commit_or_roll_back`."""

    def __init__(self, comm: Communicator, codec: str) -> None:
        super().__init__(comm, codec, op="avg")
        self._spares = ScratchPool()
        self._finite: Flag = True
        self._commit: Callable[[Flag], AnyArray] | None = None

    def _conclude(self, commit: Callable[[Flag], AnyArray], finite: Flag) -> None:
        self._commit, self._finite = commit, finite

    def end_step(self, finite: Flag) -> None:
        if self._commit is not None:
            self._errors = self._commit(finite)
        self._commit, self._finite = None, True


def commit_or_roll_back(buckets: Sequence[BucketAllReduce]) -> Flag:
    """Once their calls have ended: if any result was not finite, none of the calls counts."""
    finite: Flag = True
    for bucket in buckets:
        finite = bucket._finite & finite
    for bucket in buckets:
        bucket.end_step(finite)
    return finite
