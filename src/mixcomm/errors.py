"""What a communicator raises when the job, rather than an argument, is at fault."""

from collections.abc import Iterable, Mapping


class CommError(RuntimeError):
    """Communication failed. `ranks` holds the world ranks to blame: all, if none stands out."""

    # For the trace's `failure` note. The core sets them on the errors that it raises.
    _cause = "other"
    _sites: Mapping[int, str] = {}

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class MismatchError(CommError):
    """Ranks made different calls at the same place in the order."""

    _cause = "mismatch"


class PeerLostError(CommError):
    """A rank died, or left before a call that needs it."""

    _cause = "died"


class CommTimeoutError(CommError):
    """A rank did not arrive within the timeout."""

    _cause = "timeout"


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell ranks for a message: "rank 3" or "ranks 0, 2"."""
    listed = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' * (len(listed) > 1)} {', '.join(listed)}"


def list_by_rank(statements: Mapping[int, str]) -> str:
    """Spell what each rank says: "ranks 0, 2: this; rank 1: that"."""
    ranks_with: dict[str, list[int]] = {}
    for rank, statement in statements.items():
        ranks_with.setdefault(statement, []).append(rank)
    return "; ".join(f"{name_ranks(ranks)}: {text}" for text, ranks in ranks_with.items())
