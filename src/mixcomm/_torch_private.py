"""Every private name of torch's that mixcomm uses, and the feature that needs it.

A name is looked up at its first use, as in `private.world`. So a torch that has dropped one costs
that feature alone, and says so. Importing this module does not import torch.
"""

import functools
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable
from typing import Any

FSDP2_PACKAGE = "torch.distributed.fsdp._fully_shard"
_C10D = "torch.distributed.distributed_c10d"
_BINDINGS = "torch._C._distributed_c10d"
_DYNAMO = "torch._C._dynamo.eval_frame"
_DDP_CLASS = "torch.nn.parallel.distributed:DistributedDataParallel"
_FSDP_STATE = f"{FSDP2_PACKAGE}._fsdp_state:FSDPState"

_REPLACING = "MIXCOMM_REPLACE"
_SWITCH = "MIXCOMM_COMPRESS"
_HOOK = "compressing DDP's gradients"
_DDP = "raising mixcomm's own errors from DDP's backward pass"
_TRACING = "noticing tracers and dispatch modes"
_HANDLES = "polling a Work"
_COMPILING = "keeping torch.compile out of the backend at no cost"
_SCALING = "sharing an overflow with the other ranks' GradScaler"
_FSDP = "compression under FSDP2"
_TAKING_OVER = "keeping DDP from sending the gradients of a 1-bit optimizer"
_SHRINKING = "shrink_group"
_GLOO = "the backend gloo"
_STREAMS = "calls on GPU tensors"
_NCCL = "the backend torch-nccl"

_OBJECTS = {
    "Backend": (f"{_BINDINGS}:Backend", "a backend within torch's own ProcessGroup"),
    "AllgatherOptions": (f"{_BINDINGS}:AllgatherOptions", "torch's own backends"),
    "OpType": (f"{_BINDINGS}:OpType", _HANDLES),
    "world": (f"{_C10D}:_world", _REPLACING),
    "new_group_helper": (f"{_C10D}:_new_process_group_helper", _REPLACING),
    "new_group_with_tag": (f"{_C10D}:_new_group_with_tag", "passing on a world's device_id"),
    "rendezvous": (f"{_C10D}:rendezvous", f"{_REPLACING} under mpirun and srun"),
    "mpi_available": (f"{_C10D}:_MPI_AVAILABLE", f"is_mpi_available under {_REPLACING}"),
    "set_pg_timeout": (f"{_C10D}:_set_pg_timeout", "changing a group's timeout"),
    "split_source": (f"{_C10D}:_get_split_source", "new groups of a world with a device_id"),
    "finish_shrinking": (f"{_C10D}:_finalize_shrunk_group", _SHRINKING),
    "check_batch": (f"{_C10D}:_check_p2p_op_list", "grouping batch_isend_irecv on GPUs"),
    "notify_join": (
        "torch.distributed.algorithms.join:Join.notify_join_context",
        "Join with divide_by_initial_world_size=False",
    ),
    "graph_task_id": ("torch._C:_current_graph_task_id", _DDP),
    "autograd_node": ("torch._C:_current_autograd_node", _DDP),
    "autograd_engine": ("torch.autograd:Variable._execution_engine", _DDP),
    "register_comm_hook": (f"{_DDP_CLASS}.register_comm_hook", _HOOK),
    "ddp_first_forward": (f"{_DDP_CLASS}._lazy_init", _SWITCH),
    "ddp_python_reducer": (f"{_DDP_CLASS}._register_accum_grad_hook", _SWITCH),
    "ddp_join": (f"{_DDP_CLASS}.join_hook", _SWITCH),
    "ddp_getstate": (f"{_DDP_CLASS}.__getstate__", _SWITCH),
    "fsdp_first_forward": (f"{_FSDP_STATE}._init_shared_state", _SWITCH),
    "autograd_nodes": ("torch.autograd:_get_sequence_nr", _SWITCH),
    "is_in_dispatch_mode": ("torch.utils._python_dispatch:is_in_torch_dispatch_mode", _TRACING),
    "is_jit_tracing": ("torch._C:_is_tracing", _TRACING),
    "proxy_mode": ("torch.fx.experimental.proxy_tensor:get_proxy_mode", _TRACING),
    "is_profiling": ("torch._C._autograd:_profiler_enabled", "showing calls in the profiler"),
    "FrameAction": (f"{_DYNAMO}:_FrameAction", _COMPILING),
    "FrameStrategy": (f"{_DYNAMO}:_FrameExecStrategy", _COMPILING),
    "set_frame_strategy": (f"{_DYNAMO}:set_code_exec_strategy", _COMPILING),
    "fsdp_reduce": (f"{FSDP2_PACKAGE}._fsdp_param_group:foreach_reduce", _FSDP),
    "without_subclasses": ("torch._C:DisableTorchFunctionSubclass", _FSDP),
    "foreach_copy": ("torch:_foreach_copy_", "packing GPU tensors"),
    "current_device": ("torch._C:_accelerator_getDeviceIndex", _STREAMS),
    "current_stream": ("torch._C:_accelerator_getStream", _STREAMS),
    "set_stream": ("torch._C:_accelerator_setStream", _STREAMS),
    "ddp_pre_forward": (f"{_DDP_CLASS}._pre_forward", _TAKING_OVER),
    "ddp_make_reducer": (f"{_DDP_CLASS}._ddp_init_helper", _TAKING_OVER),
    "ddp_set_static_graph": (f"{_DDP_CLASS}._set_static_graph", _TAKING_OVER),
    "reducer_buckets": (f"{_BINDINGS}:Reducer._get_zeros_like_grad_buckets", _TAKING_OVER),
    "reducer_remove_hooks": (f"{_BINDINGS}:Reducer._remove_autograd_hooks", _TAKING_OVER),
}
_ATTRIBUTES = {
    "device_types": ("_device_types", "finding the Communicator of a group"),
    "get_backend": ("_get_backend", "finding the Communicator of a group"),
    "register_backend": ("_register_backend", _SHRINKING),
    "set_default_backend": ("_set_default_backend", _SHRINKING),
    "op_type": ("_get_op_type", _HANDLES),
    "source_rank": ("_source_rank", "a receive from any rank"),
    "version": ("_version", "noticing that a gradient has changed since it was sent"),
    "comm_hooks": ("_comm_hooks", _DDP),
    "ddp_log": ("_get_ddp_logging_data", _HOOK),
    "python_reducer": ("_use_python_reducer", _HOOK),
    "divides_by_world_size": ("_divide_by_initial_world_size", _SWITCH),
    "has_run_forward": ("_lazy_init_ran", _SWITCH),
    "fsdp_modules": ("_modules", _SWITCH),
    "dynamo_disable": ("_torchdynamo_disable", _COMPILING),
    "found_inf": ("_found_inf_per_device", _SCALING),
    "scale": ("_scale", _SCALING),
    "growth_tracker": ("_growth_tracker", _SCALING),
    "accumulation_hooks": ("_accum_grad_hooks", _TAKING_OVER),
    "timeout": ("_timeout", "giving a timeout to a backend"),
    "fsdp_state": ("_get_fsdp_state", _FSDP),
    "fsdp_param_group": ("_fsdp_param_group", _FSDP),
    "fsdp_param_groups": ("_fsdp_param_groups", _FSDP),
    "fsdp_all_gather": ("_all_gather_comm", _FSDP),
    "fsdp_reduce_scatter": ("_reduce_scatter_comm", _FSDP),
    "Options": ("_Options", _GLOO),
    "devices": ("_devices", _GLOO),
    "threads": ("_threads", _GLOO),
    "set_default_timeout": ("_set_default_timeout", _GLOO),
    "all_gather": ("_allgather_base", "all_gather on torch's backends"),
    "reduce_scatter": ("_reduce_scatter_base", _NCCL),
    "start_coalescing": ("_start_coalescing", _NCCL),
    "await_watchdog": ("_wait_for_pending_works", _NCCL),
    "end_coalescing": ("_end_coalescing", _NCCL),
}

Wrapper = Callable[[Callable[[], Any], dict[str, Any]], Any]


class MissingInTorchError(RuntimeError):
    def __init__(self, name: str, feature: str) -> None:
        version = sys.modules["torch"].__version__
        super().__init__(
            f"torch {version} has no {name.replace(':', '.')}, which mixcomm needs for {feature}: "
            "upgrade mixcomm, or use an earlier torch"
        )


def __getattr__(name: str) -> Any:
    if name not in _OBJECTS:
        raise AttributeError(name)
    found = globals()[name] = _find(name)
    return found


def has(*names: str) -> bool:
    """For a feature that the program can do without. It warns if torch lacks one of `names`."""
    try:
        for name in names:
            _find(name)
    except MissingInTorchError as error:
        warnings.warn(str(error), stacklevel=2)
        return False
    return True


def assign(name: str, value: Any) -> None:
    """Change one of torch's globals, or a method of one of its classes."""
    module, _, path = _OBJECTS[name][0].partition(":")
    *owners, attribute = path.split(".")
    setattr(functools.reduce(getattr, owners, sys.modules[module]), attribute, value)


def wrap(name: str, wrapper: Wrapper, finish: Callable[[Any], Any] | None = None) -> None:
    """Put `wrapper(proceed, arguments)` around a function. It may change `arguments` first.

    `finish` is a decorator for the result.
    """
    if not has(name):
        return
    original = _find(name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapped(*args: Any, **named: Any) -> Any:
        bound = signature.bind(*args, **named)
        bound.apply_defaults()
        return wrapper(lambda: original(*bound.args, **bound.kwargs), bound.arguments)

    assign(name, finish(wrapped) if finish else wrapped)


def spelling(name: str) -> str:
    return _ATTRIBUTES[name][0]


def get(owner: Any, name: str) -> Any:
    """A private attribute of one of torch's objects."""
    try:
        return getattr(owner, spelling(name))
    except AttributeError:
        raise _missing_attribute(owner, name) from None


def put(owner: Any, **values: Any) -> None:
    """For torch's classes of options, which refuse an attribute that they do not have."""
    for name, value in values.items():
        try:
            setattr(owner, spelling(name), value)
        except AttributeError:
            raise _missing_attribute(owner, name) from None


def _missing_attribute(owner: Any, name: str) -> MissingInTorchError:
    attribute, feature = _ATTRIBUTES[name]
    kind = owner if isinstance(owner, type) else type(owner)
    return MissingInTorchError(f"{kind.__name__}.{attribute}", feature)


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(_OBJECTS[name][0])
    except (ImportError, AttributeError):
        raise MissingInTorchError(*_OBJECTS[name]) from None
