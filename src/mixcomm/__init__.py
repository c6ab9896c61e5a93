"""A communication runtime for distributed deep learning."""

from mixcomm._startup import init
from mixcomm.communicator import Communicator
from mixcomm.errors import CommError, CommTimeoutError, MismatchError, PeerLostError
from mixcomm.work import Work

__all__ = [
    "CommError",
    "CommTimeoutError",
    "Communicator",
    "MismatchError",
    "PeerLostError",
    "Work",
    "init",
]
