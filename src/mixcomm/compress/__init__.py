"""All-reduces that send fewer bytes, for jobs that wait for their network."""

from mixcomm.compress._all_reduce import CompressedAllReduce

__all__ = ["CompressedAllReduce"]
