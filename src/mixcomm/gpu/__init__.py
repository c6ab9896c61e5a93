"""Calls on GPU tensors. It imports torch, so it is imported only by a job that has some."""

from mixcomm.gpu.front import GpuFront

__all__ = ["GpuFront"]
