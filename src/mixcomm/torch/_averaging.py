"""How the DDP hook starts a bucket's average, and how its end or failure gets back to DDP."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from mixcomm.communicator import Communicator, context_of
from mixcomm.torch._backward import after_backward, can_wait_after_backward, is_within_node
from mixcomm.torch._dynamo import never_compiled
from mixcomm.torch._work import on_side_stream
from mixcomm.work import Work, request_of


@never_compiled
class BucketAverage:
    """The average of one bucket in one step. DDP waits on `future`."""

    def __init__(self, buffer: Tensor, comm: Communicator) -> None:
        self.buffer, self._comm = buffer, comm
        self._ended: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        # C++ takes `set_exception` for a result, and DDP would go on; a `then` can really fail.
        self.future: Future[Tensor] = self._ended.then(lambda done: done.wait())
        self._work: Work | dist.Work | None = None
        self._after: Callable[[], None] | None = None

    def start_exact(self, group: dist.ProcessGroup) -> None:
        work = dist.all_reduce(self.buffer.div_(group.size()), group=group, async_op=True)
        self._work, self.future = work, work.get_future().then(lambda done: done.wait()[0])

    def follow(self, work: Work, after: Callable[[], None] | None = None) -> None:
        """End with the call that is averaging `buffer`, or a copy that `after` brings back."""
        self._work, self._after = work, after
        if self.buffer.is_cuda:
            with on_side_stream(self._comm, self.buffer.get_device()):
                context_of(self._comm).group.recorder.run_as_async(self.finish)
        else:
            request_of(work).on_done(self.finish)

    def finish(self) -> None:
        try:
            self.wait()
            if self._after:
                self._after()
        except Exception as error:
            self._ended.set_exception(error)  # type: ignore[arg-type]  # torch says Tensor
        else:
            self._ended.set_result(self.buffer)

    def wait(self) -> None:
        if self._work is not None:
            self._work.wait()


@never_compiled
class AveragesInFlight:
    """DDP's own wait, on the futures, is deaf to Ctrl-C and makes any error a RuntimeError."""

    def __init__(self) -> None:
        self._averages: list[BucketAverage] = []

    def wait_before_ddp(self, average: BucketAverage, is_last: bool) -> None:
        if not can_wait_after_backward():
            return
        self._averages.append(average)
        if is_within_node():
            # DDP waits at the end of the pass that fills its last bucket, even of an inner one.
            after_backward(self._wait, also_inner=lambda: is_last)
        elif is_last:  # Under Join, and in a static graph's first step, it waits right away.
            self._wait()

    def _wait(self) -> None:
        averages, self._averages = self._averages, []
        for average in averages:
            average.wait()
