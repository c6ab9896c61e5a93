"""Data-parallel training that goes on when ranks die, and takes in new ones."""

from mixcomm.elastic._data_parallel import DataParallel
from mixcomm.elastic._sampler import Sampler

__all__ = ["DataParallel", "Sampler"]
