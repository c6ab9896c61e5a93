"""What start-up sends between ranks: JSON objects, and errors as such objects."""

import json
from typing import Any

from mixcomm.errors import CommError, CommTimeoutError, MismatchError, PeerLostError

# Raise this with any change to what ranks send each other, here or in the C++ core.
WIRE_VERSION = 3

_KINDS = {kind.__name__: kind for kind in (CommTimeoutError, MismatchError, PeerLostError)}

Note = dict[str, Any]


def encode(note: Note) -> bytes:
    return json.dumps(note, separators=(",", ":")).encode()


def decode(data: bytes | None, **fields: type) -> Note | None:
    """Return the object in `data` if it has these fields with these types."""
    try:
        note = json.loads(data or b"")
    except (ValueError, RecursionError):
        return None
    if isinstance(note, dict) and all(isinstance(note.get(f), t) for f, t in fields.items()):
        return note
    return None


def error_note(error: CommError) -> Note:
    return {"kind": type(error).__name__, "message": str(error), "ranks": error.ranks}


def noted_error(note: Any) -> CommError:
    try:
        return _KINDS.get(note["kind"], CommError)(str(note["message"]), map(int, note["ranks"]))
    except (KeyError, TypeError, ValueError):
        return CommError("a rank failed during start-up, and its report is damaged")
