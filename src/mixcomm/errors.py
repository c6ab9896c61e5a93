"""What a communicator raises when the job, rather than an argument, is at fault."""

from collections.abc import Iterable


class CommError(RuntimeError):
    """Communication failed. `ranks` holds the world ranks to blame: all, if none stands out."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class MismatchError(CommError):
    """Ranks made different calls at the same place in the order."""


class PeerLostError(CommError):
    """A rank died, or left before a call that needs it."""


class CommTimeoutError(CommError):
    """A rank did not arrive within the timeout."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell ranks for a message: "rank 3" or "ranks 0, 2"."""
    listed = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' * (len(listed) > 1)} {', '.join(listed)}"
