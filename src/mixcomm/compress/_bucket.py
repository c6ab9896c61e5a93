"""For a gradient that is averaged in several calls, which count together or not at all."""

import operator
from collections.abc import Sequence
from functools import reduce

from mixcomm.communicator import Communicator
from mixcomm.compress._all_reduce import CompressedAllReduce
from mixcomm.compress._coder import Array, Coder, Feedback, Flag, new_errors


class Bucket(CompressedAllReduce):
    """It keeps its errors from before the last call, so that the call can be taken back."""

    def __init__(self, comm: Communicator, codec: str) -> None:
        super().__init__(comm, codec, op="avg")
        self._before: Array = None
        self._last_call: tuple[Coder, Flag] | None = None

    def _reduce(self, coder: Coder, flat: Array, backend: str | None) -> Flag:
        self._last_call = coder, super()._reduce(coder, flat, backend)
        return self._last_call[1]

    def _backup(self, coder: Coder) -> Array:
        self._before = coder.adopt(
            new_errors(len(self._errors)) if self._before is None else self._before
        )
        return self._before


def conclude(buckets: Sequence[Bucket]) -> Flag:
    """Once their calls have ended: if any result was not finite, take all the calls back."""
    called = [(bucket, *bucket._last_call) for bucket in buckets if bucket._last_call]
    finite = reduce(operator.and_, (flag for _, _, flag in called), True)
    for bucket, coder, _ in called:
        bucket._last_call = None
        if bucket._errors is not None and finite is not True:
            coder.restore(Feedback(bucket._errors, bucket._before), unless=finite)
    return finite
