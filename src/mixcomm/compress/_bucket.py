"""For a gradient that is averaged in several calls, which count together or not at all."""

from collections.abc import Callable, Sequence
from functools import partial

from mixcomm.communicator import Communicator
from mixcomm.compress._all_reduce import CompressedAllReduce
from mixcomm.compress._coder import AnyArray, Array, Coder, Feedback, Flag, new_errors


class BucketAllReduce(CompressedAllReduce):
    """It keeps its errors from before the last call, so that the call can be rolled back."""

    def __init__(self, comm: Communicator, codec: str) -> None:
        super().__init__(comm, codec, op="avg")
        self._previous_errors: AnyArray | None = None
        self._finite: Flag = True
        self._restore: Callable[[Flag], None] | None = None
        """Rolls the last call back, unless its argument is true."""

    def _run(self, coder: Coder[Array], flats: Sequence[Array], backend: str | None) -> Flag:
        self._finite = super()._run(coder, flats, backend)
        if self._errors is not None:
            feedback = self._feedback(coder, coder.to_device(self._errors))
            self._restore = partial(coder.restore, feedback)
        return self._finite

    def _feedback(self, coder: Coder[Array], errors: Array) -> Feedback[Array]:
        if self._previous_errors is None:
            self._previous_errors = new_errors(len(errors))
        self._previous_errors = backup = coder.to_device(self._previous_errors)
        return Feedback(errors, backup)


def commit_or_roll_back(buckets: Sequence[BucketAllReduce]) -> Flag:
    """Once their calls have ended: if any result was not finite, roll all the calls back."""
    finite: Flag = True
    for bucket in buckets:
        finite = bucket._finite & finite
    for bucket in buckets:
        if bucket._restore is not None and finite is not True:
            bucket._restore(finite)
        bucket._finite, bucket._restore = True, None
    return finite
