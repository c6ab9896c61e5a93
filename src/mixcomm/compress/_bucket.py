"""For a gradient that is averaged in several calls, which count together or not at all."""

import operator
from collections.abc import Sequence
from functools import reduce

from mixcomm.communicator import Communicator
from mixcomm.compress._all_reduce import CompressedAllReduce
from mixcomm.compress._coder import Array, Coder, Feedback, Flag, new_errors


class BucketAllReduce(CompressedAllReduce):
    """It keeps its errors from before the last call, so that the call can be rolled back."""

    def __init__(self, comm: Communicator, codec: str) -> None:
        super().__init__(comm, codec, op="avg")
        self._previous_errors: Array = None
        self._last_call: tuple[Coder, Flag] | None = None

    def _reduce(self, coder: Coder, flat: Array, backend: str | None) -> Flag:
        self._last_call = coder, super()._reduce(coder, flat, backend)
        return self._last_call[1]

    def _backup(self, coder: Coder) -> Array:
        self._previous_errors = coder.to_device(
            new_errors(len(self._errors))
            if self._previous_errors is None
            else self._previous_errors
        )
        return self._previous_errors


def commit_or_roll_back(buckets: Sequence[BucketAllReduce]) -> Flag:
    """Once their calls have ended: if any result was not finite, roll all the calls back."""
    called = [(bucket, *bucket._last_call) for bucket in buckets if bucket._last_call]
    finite = reduce(operator.and_, (flag for _, _, flag in called), True)
    for bucket, coder, _ in called:
        bucket._last_call = None
        if bucket._errors is not None and finite is not True:
            coder.restore(Feedback(bucket._errors, bucket._previous_errors), unless=finite)
    return finite
