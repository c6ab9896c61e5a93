"""What an optimizer has to know about torch's objects that call it."""

import inspect
import math
from typing import Any

import torch
from torch.amp import GradScaler

from mixcomm import _torch_private as private
from mixcomm.communicator import Communicator


def caller(class_name: str) -> Any:
    """The nearest object of that class with a method on the call stack, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            candidate = frame.f_locals.get("self")
            if any(kind.__name__ == class_name for kind in type(candidate).__mro__):
                return candidate
    return None


# GradScaler hands an optimizer copies of its scale and its verdict, and takes nothing back. Its
# other protocol, of passing itself, is deprecated and warns. Hence the optimizers' `scaler=`.
# Programs from before that argument rely on our finding the scaler that is calling `step`.
# Each rank divides by its own scale, so the weights are right even if there is none to be found.


def report_overflow(scaler: GradScaler | None, optimizer: torch.optim.Optimizer) -> None:
    """Have the scaler back off, although the overflow may have been another rank's."""
    if scaler := scaler or caller("GradScaler"):
        for found in private.get(scaler, "found_inf")(optimizer).values():
            found.fill_(1)


def align_scalers(scaler: GradScaler | None, comm: Communicator, device: torch.device) -> None:
    """Give all ranks the lowest scale, and the longest wait before it grows."""
    scaler = scaler or caller("GradScaler")
    held = [private.get(scaler, "scale"), private.get(scaler, "growth_tracker")] if scaler else []
    lowest = torch.tensor([float(value) for value in held] or [math.inf] * 2, device=device)
    comm.all_reduce(lowest, op="min")
    for value, agreed in zip(held, lowest.tolist(), strict=False):
        value.fill_(agreed)
