"""A DDP communication hook that averages gradients with a compressed all-reduce, and its state."""

import copy
import warnings
import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial
from numbers import Integral
from typing import Any

from torch import Tensor
from torch.distributed import GradBucket
from torch.futures import Future
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from mixcomm import _torch_private as private
from mixcomm._control import require_same
from mixcomm.backends.registry import check_name
from mixcomm.communicator import context_of
from mixcomm.compress import CompressedAllReduce
from mixcomm.compress._codecs import codec_named, stateless_codec_named
from mixcomm.compress._collective import checked_seed
from mixcomm.compress._state import check_format
from mixcomm.torch._alignment import BlockAlignment
from mixcomm.torch._averaging import AveragesInFlight, BucketAverage
from mixcomm.torch._compressible import check_gradients
from mixcomm.torch._dynamo import never_compiled, uncompiled, wrap_uncompiled
from mixcomm.torch._feedback import BucketFeedback, parameters_of
from mixcomm.torch._lookup import communicator_of

FORMAT, VERSION = "mixcomm-ddp-compression", 1

_unregistered: "weakref.WeakSet[CompressionState]" = weakref.WeakSet()


class HookTakenError(RuntimeError):
    """A RuntimeError, as torch's own for a second hook is."""


@never_compiled
class CompressionState:
    """The state for `compression_hook`. It can be made before the model and the process group.

    The first `warmup_steps` steps are exact. With a `seed`, rounding is stochastic and keeps no
    residuals.
    """

    def __init__(
        self,
        codec: str,
        *,
        backend: str | None = None,
        seed: int | None = None,
        warmup_steps: int = 0,
    ) -> None:
        (codec_named if seed is None else stateless_codec_named)(codec)
        if backend is not None:
            check_name(backend)
        self._codec = codec
        self._backend = backend
        self._seed = None if seed is None else checked_seed(seed)
        self._warmup_steps = _step_count("warmup_steps", warmup_steps)
        self._steps = 0
        self._module: weakref.ref[Module] | None = None
        """What DDP wraps, once the hook is registered."""
        self._feedback: BucketFeedback | None = None
        self._errors: Mapping[str, Any] = {"place": [0, 1], "buckets": [], "owed": {}}
        """Stands in for the state of `_feedback` while there is none."""
        self._last_index: int | None = None
        _expect_registration(self)

    def state_dict(self) -> dict[str, Any]:
        """The number of steps, and a copy of this rank's errors. Take it between steps."""
        self._end_step()
        errors = self._feedback.state_dict() if self._feedback else copy.deepcopy(self._errors)
        header = {"format": FORMAT, "version": VERSION, "codec": self._codec}
        return {**errors, **header, "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. A state from another rank or world size resets the errors, with a warning."""
        check_format(state, FORMAT, VERSION, ("codec", "place", "buckets", "owed"))
        if state["codec"] != self._codec:
            raise ValueError(f"the state is for codec={state['codec']!r}, not {self._codec!r}")
        if state["buckets"] and self._seed is not None:
            raise ValueError("the state is for error feedback, which seed= turns off: leave it out")
        # A state that counts no steps is of a run that was compressing already.
        steps = _step_count("the state's steps", state.get("steps", self._warmup_steps))
        self._end_step()
        if self._feedback:
            self._feedback.load_state_dict(state)
        else:
            self._errors = copy.deepcopy(state)
        self._steps = steps

    def __getstate__(self) -> dict[str, Any]:
        if self._module is not None:
            raise TypeError(
                "a DDP with compression holds a communicator: copy or save its module, and the "
                "hook's state_dict()"
            )
        return vars(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        _expect_registration(self)

    def _bind(self, ddp: DistributedDataParallel) -> None:
        """With a seed, on a group of mixcomm's, this does not communicate."""
        # Lightning wraps its module anew for each `fit`, and the state goes along.
        if self._module is not None and self._module() is not ddp.module:
            raise ValueError("this CompressionState serves another model: make one for each")
        _check_model(ddp)
        comm = communicator_of(ddp.process_group)
        if self._seed is None:
            feedback = BucketFeedback(ddp, comm, self._codec, self._backend)
            feedback.load_state_dict(self.state_dict())
            self._feedback, self._errors = feedback, {}
        self._end_step()
        self._module, self._group, self._comm = weakref.ref(ddp.module), ddp.process_group, comm
        self._in_flight = AveragesInFlight()
        self._has_agreed = False
        _unregistered.discard(self)

    def _on_bucket(self, bucket: GradBucket) -> Future[Tensor]:
        if self._module is None:
            raise RuntimeError("this CompressionState was not given to register_comm_hook")
        if self._last_index is not None and bucket.index() <= self._last_index:
            self._end_step()
        if self._last_index is None:
            self._begin_step()
        self._last_index = bucket.index()
        average = BucketAverage(bucket.buffer(), self._comm)
        if average.buffer.is_sparse or self._steps < self._warmup_steps:
            average.start_exact(self._group)
        elif self._feedback:
            self._feedback.start(bucket, average)
        else:
            alignment = BlockAlignment(param.numel() for param in bucket.parameters())
            padded = alignment.pad(average.buffer)
            work = self._all_reduce(padded, backend=self._backend, async_op=True)
            average.follow(work, partial(alignment.unpad, padded, average.buffer))
        if self._feedback and bucket.is_last():
            self._feedback.reduce_deferred()
        self._in_flight.wait_before_ddp(average, bucket.is_last())
        return average.future

    def _begin_step(self) -> None:
        if not self._has_agreed:
            self._agree()
        if self._feedback:
            self._feedback.begin_step()
        elif self._seed is not None:
            # A seed for each step, so that a resumed run does not round as its first steps did.
            seed = (self._seed << 32) + self._steps
            self._all_reduce = CompressedAllReduce(self._comm, self._codec, "avg", seed=seed)

    def _agree(self) -> None:
        """Ranks must end the warm-up together, also those that have loaded no state."""
        rounding = "error feedback" if self._feedback else "stochastic rounding"
        mine = [f"warmup_steps={self._warmup_steps} and {rounding}", self._steps]
        options, steps = zip(*context_of(self._comm).all_gather(mine), strict=True)
        require_same(dict(zip(self._comm.world_ranks, options, strict=True)), "the DDP hook")
        self._steps, self._has_agreed = max(steps), True

    def _end_step(self) -> None:
        if self._last_index is None:
            return
        if self._feedback:
            self._feedback.end_step()
        self._steps += 1
        self._last_index = None


# DDP checks these annotations, and the name `bucket`.
@uncompiled
def compression_hook(state: CompressionState, bucket: GradBucket) -> Future[Tensor]:
    """For `ddp.register_comm_hook(state, compression_hook)`, which all its ranks must call."""
    if not isinstance(state, CompressionState):
        raise TypeError(f"the hook's state must be a CompressionState, not {type(state).__name__}")
    return state._on_bucket(bucket)


def has_hook(ddp: DistributedDataParallel) -> bool:
    """Only DDP's log knows of the hooks in C++ too, and that a copy has lost its original's."""
    return bool(private.get(ddp, "ddp_log")().get("comm_hook"))


def bind_states_at_registration() -> None:
    """A hook is never shown its DDP, and the state needs that model's group and parameters."""

    def register(proceed: Callable[[], None], arguments: dict[str, Any]) -> None:
        if isinstance(arguments["state"], CompressionState):
            arguments["state"]._bind(arguments["self"])
        proceed()

    wrap_uncompiled("register_comm_hook", register)


def _check_model(ddp: DistributedDataParallel) -> None:
    if getattr(ddp, private.spelling("python_reducer"), False):
        raise ValueError('with optimize_ddp="python_reducer", DDP has no buckets to compress')
    if has_hook(ddp):
        raise HookTakenError("the model already has a communication hook, and DDP takes only one")
    check_gradients(parameters_of(ddp).items())


def _step_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r}: expected a whole number")
    if int(value) < 0:
        raise ValueError(f"{name}={value!r}: expected 0 or more")
    return int(value)


def _expect_registration(state: CompressionState) -> None:
    _unregistered.add(state)
    _watch_first_forwards()


@cache
def _watch_first_forwards() -> None:
    def warn_if_passed_over(proceed: Callable[[], None], arguments: dict[str, Any]) -> None:
        proceed()
        if _unregistered and not has_hook(arguments["self"]):
            warnings.warn(
                "a DDP model runs without compression_hook, and a CompressionState has not been "
                "registered. Lightning registers ddp_comm_hook only on CUDA: elsewhere, call "
                "trainer.strategy.model.register_comm_hook(state, compression_hook) in "
                "on_fit_start",
                stacklevel=1,
            )

    wrap_uncompiled("ddp_first_forward", warn_if_passed_over)
