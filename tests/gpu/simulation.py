"""Gives a rank process two make-believe GPUs, by patching torch. mixcomm itself is left as it is.

Their memory is the host's. A stream is a thread, and a kernel runs only when its stream gets to
it, so work that is not properly ordered gives wrong values here as it would on a GPU.
"""

import contextlib
import ctypes
import functools
import os
import queue
import re
import threading
import time
import traceback
import weakref
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as c10d

from mixcomm.backends._common import probes

CYCLES_A_SECOND = 10**9
libnccl = None
threads_with_a_gpu = set()

_plain = torch._C.DisableTorchFunctionSubclass
_host_empty = torch.empty
_local = threading.local()


def install(libnccl_path):
    global libnccl
    if libnccl:
        return
    # nccl4py takes a libnccl.so.2 that is already loaded.
    libnccl = ctypes.CDLL(libnccl_path, os.RTLD_GLOBAL)
    libnccl.standInRun.argtypes = [ctypes.c_void_p]
    probes._torch_has = lambda library: True
    probes._DRIVERS = ["/dev/null"]
    torch.empty = _empty
    c10d.is_nccl_available = lambda: True
    c10d.ProcessGroupNCCL = ProcessGroupNCCL
    c10d.distributed_c10d.has_torch_function = lambda tensors: False  # Its calls are no kernels.
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        stream=_using,
        current_stream=current_stream,
        device=lambda index: contextlib.nullcontext(),
        set_device=lambda index: threads_with_a_gpu.add(
            Path("/proc/thread-self/comm").read_text().strip()
        ),
        device_count=lambda: 2,
        is_available=lambda: True,
        is_current_stream_capturing=lambda: False,
        _sleep=lambda cycles: current_stream().put(lambda: time.sleep(cycles / CYCLES_A_SECOND)),
    )


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed, self._reached = enable_timing, threading.Event()
        self.query, self.synchronize = self._reached.is_set, self._reached.wait

    def reach(self):
        self._milliseconds = time.monotonic() * 1e3
        self._reached.set()

    def elapsed_time(self, end):
        assert all(event._is_timed and event.query() for event in (self, end))
        return end._milliseconds - self._milliseconds


class Stream:
    def __init__(self, device=None, priority=0):
        self._kernels = queue.SimpleQueue()
        self.put = self._kernels.put
        self._launch = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
            lambda kernel: self.put(functools.partial(libnccl.standInRun, kernel))
        )
        self.cuda_stream = ctypes.cast(self._launch, ctypes.c_void_p).value
        threading.Thread(target=self._serve, daemon=True).start()

    def record_event(self, event=None):
        event = event or Event()
        self.put(event.reach)
        return event

    def wait_event(self, event):
        self.put(event.synchronize)

    def synchronize(self):
        self.record_event().synchronize()

    def _serve(self):
        try:
            with _plain(), torch.inference_mode():
                while True:
                    self._kernels.get()()
        except BaseException:
            traceback.print_exc()
            os._exit(1)


_default_stream = functools.cache(Stream)


def current_stream(device=None):
    return getattr(_local, "stream", None) or _default_stream()


@contextlib.contextmanager
def _using(stream):
    before, _local.stream = current_stream(), stream
    try:
        yield
    finally:
        _local.stream = before


class GpuTensor(torch.Tensor):
    is_cpu, is_cuda = False, True

    # Whatever else is not a kernel would read memory out of turn.
    _HARMLESS = re.compile(
        "__(get|getitem|len|dlpack|dlpack_device)__|is_.*|.*view.*|as_strided|split|conj|numel|"
        "stride|element_size|data_ptr|untyped_storage|requires_grad_"
    )

    def get_device(self):
        return self.gpu

    def new_empty(self, *size):
        return _empty(*size, dtype=self.dtype, device=f"cuda:{self.gpu}")

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        with _plain():
            if cls._HARMLESS.fullmatch(name):
                result = function(*args, **kwargs)
                for view in result if name == "split" else [result]:
                    if type(view) is torch.Tensor:
                        view.__class__, view.gpu = cls, args[0].gpu
                return result
            if name == "tolist":
                current_stream().synchronize()
                return function(*args)
            assert name.endswith("_") or "out" in kwargs, f"{name} is not simulated"
            current_stream().put(functools.partial(function, *args, **kwargs))
            if name == "copy_" and len({*map(type, args)}) > 1 and not kwargs.get("non_blocking"):
                current_stream().synchronize()
            return kwargs.get("out", args[0])


def _empty(*size, device="cpu", pin_memory=False, **options):
    tensor, device = _host_empty(*size, **options), torch.device(device)
    if device.type != "cuda":
        return tensor
    if tensor.numel():
        memory = tensor.view(-1).view(torch.uint8).numpy()
        memory.fill(0xA5)
        lease = memory[:]
        # Like torch's allocator, this reuses freed memory in the order of the stream that took it.
        weakref.finalize(lease, current_stream().put, lambda: memory.fill(0x5A))
        tensor = torch.from_numpy(lease).view(tensor.dtype).view(tensor.shape).detach()
    tensor.__class__, tensor.gpu = GpuTensor, device.index
    return tensor


class ProcessGroupNCCL:
    """torch's class in outline, since its CPU build has none: it too has a stream of its own."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        from nccl.bindings import nccl

        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
        assert os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] == "0"
        self._nccl, self._store, self._rank, self._size = nccl, store, rank, size
        self._lock = threading.Lock()

    def eager_connect_single_device(self, device):
        if self._rank == 0:
            self._store.set("0", bytes(self._nccl.get_unique_id()))
        config = self._nccl.Config()
        config.blocking = 0
        unique_id = bytearray(self._store.get("0"))
        self._comm = self._nccl.comm_init_rank_config(self._size, unique_id, self._rank, config.ptr)
        self._block()

    def allreduce(self, tensors, options):
        return self._launch("all_reduce", *tensors * 2, *self._reduction(*tensors, options))

    def reduce(self, tensors, options):
        reduction = self._reduction(*tensors, options)
        return self._launch("reduce", *tensors * 2, *reduction, options.rootRank)

    def broadcast(self, tensors, options):
        return self._launch("broadcast", *tensors * 2, *self._typed(*tensors), options.rootRank)

    def _allgather_base(self, out, x):
        return self._launch("all_gather", x, out, *self._typed(x))

    def _reduce_scatter_base(self, out, x, options):
        return self._launch("reduce_scatter", x, out, *self._reduction(out, options))

    def _start_coalescing(self):
        self._nccl.group_start()

    def send(self, tensors, peer, tag):
        self._launch("send", *tensors, *self._typed(*tensors), peer)

    def recv(self, tensors, peer, tag):
        self._launch("recv", *tensors, *self._typed(*tensors), peer)

    def _end_coalescing(self):
        self._nccl.group_end()
        return self._work()

    def get_error(self):
        return SimpleNamespace(name="COMM_ERROR" if self._state() == 6 else "SUCCESS")

    def abort(self):
        with self._lock:
            self._nccl.comm_abort(self._comm)
            self._comm = None

    def _typed(self, x):
        return x.numel(), self._nccl.DataType[str(x.dtype).removeprefix("torch.").capitalize()]

    def _reduction(self, x, options):
        ops = [c10d.ReduceOp.SUM, c10d.ReduceOp.PRODUCT, c10d.ReduceOp.MAX, c10d.ReduceOp.MIN]
        return *self._typed(x), [options.reduceOp == op for op in ops].index(True)

    def _launch(self, name, *arguments):
        stream = _process_group_stream()
        stream.wait_event(current_stream().record_event())
        plain = [a.data_ptr() if isinstance(a, GpuTensor) else a for a in arguments]
        with self._lock:
            getattr(self._nccl, name)(*plain, self._comm, stream.cuda_stream)
        return self._work()

    def _work(self):
        self._block()
        done = _process_group_stream().record_event()
        return SimpleNamespace(wait=lambda: current_stream().wait_event(done))

    def _block(self):
        while self._state() == self._nccl.Result.InProgress:
            os.sched_yield()

    def _state(self):
        with self._lock:
            return self._comm and self._nccl.comm_get_async_error(self._comm)


_process_group_stream = functools.cache(Stream)
