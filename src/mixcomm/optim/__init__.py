"""Optimizers that average gradients themselves, with about one bit for each weight."""

from mixcomm.optim._adam import OneBitAdam
from mixcomm.optim._lamb import OneBitLamb
from mixcomm.optim._zero_one import ZeroOneAdam

__all__ = ["OneBitAdam", "OneBitLamb", "ZeroOneAdam"]
