"""Collectives that send fewer bytes, for jobs that wait for their network."""

from mixcomm.compress._all_gather import CompressedAllGather
from mixcomm.compress._all_reduce import CompressedAllReduce
from mixcomm.compress._reduce_scatter import CompressedReduceScatter

__all__ = ["CompressedAllGather", "CompressedAllReduce", "CompressedReduceScatter"]
