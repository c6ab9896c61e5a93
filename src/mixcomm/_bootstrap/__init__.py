"""Who am I, and where are my peers: launchers, stores and the links between ranks."""

from mixcomm._bootstrap.membership import Membership, join

__all__ = ["Membership", "join"]
