"""What start-up sends between ranks: JSON objects, and errors as such objects."""

import json
from typing import Any

from mixcomm.errors import CommError, CommTimeoutError, MismatchError, PeerLostError

# Raise this with any change to what ranks send each other, here or in the C++ core.
WIRE_VERSION = 12

_KINDS = {kind.__name__: kind for kind in (CommTimeoutError, MismatchError, PeerLostError)}

JsonObject = dict[str, Any]


def encode(record: JsonObject) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode()


def decode(data: bytes | None, **fields: type) -> JsonObject | None:
    """Return the object in `data` if it has these fields with these types."""
    try:
        record = json.loads(data or b"")
    except (ValueError, RecursionError):
        return None
    if isinstance(record, dict) and all(isinstance(record.get(f), t) for f, t in fields.items()):
        return record
    return None


def error_to_json(error: CommError) -> JsonObject:
    return {"kind": type(error).__name__, "message": str(error), "ranks": error.ranks}


def error_from_json(record: Any) -> CommError:
    try:
        return _KINDS.get(record["kind"], CommError)(
            str(record["message"]), map(int, record["ranks"])
        )
    except (KeyError, TypeError, ValueError):
        return CommError("a rank failed during start-up, and its report is damaged")
