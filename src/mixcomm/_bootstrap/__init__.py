"""Bootstrap: this rank's number from its launcher, and a link to each peer through a store."""

from mixcomm._bootstrap.joining import BootstrapResult, join

__all__ = ["BootstrapResult", "join"]
