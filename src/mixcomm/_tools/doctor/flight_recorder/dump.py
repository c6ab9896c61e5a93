"""One rank's dump, as `FlightRecorder::dump` or `dump_json` in torch's c10d writes it."""

import enum
import io
import json
import math
import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar

_T = TypeVar("_T")

MOST_RANKS = 1 << 20
_NO_PEER = MOST_RANKS  # In no group. Only NCCL's own entries name a message's peer.
# A file that is younger than a call's timeout by more than this was copied or dumped much later.
_SLOWEST_DUMP_SECONDS = 120
_NEARLY = 0.95  # A file's time comes from a coarser clock than a call's.

_NAME = re.compile(r"(?:(?P<backend>\w+):)?(?P<op>\S*)(?: \d+(?:->|<-)(?P<peer>\d+))?")
_DTYPES = {"Half": "float16", "Float": "float32", "Double": "float64", "Byte": "uint8"}
_DTYPES |= {"Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"}
_ROOTED = re.compile(r"_?(broadcast|reduce|gather|scatter)(_oop)?")
_NOT_THE_USERS = re.compile(
    r"-packages/(torch|deepspeed|accelerate|mixcomm)/"
    r"|(^|/)torch/(distributed/|autograd/|nn/|optim/|utils/|_)"
    r"|/lib(64)?/python3[.\dt]*/(?!site-packages/|dist-packages/)|^<frozen "
    r"|^(\?\?)?$|\.(c|cc|cpp|cu|h|hpp|so)$"  # C++ frames, with TORCH_FR_CPP_STACK=1.
)


class State(enum.Enum):
    FINISHED = enum.auto()
    OPEN = enum.auto()
    # Gloo retires a call that failed just as one that finished, so these two are inferred.
    TIMED_OUT = enum.auto()
    """The rank did nothing more for the whole timeout."""
    LAST = enum.auto()
    """The rank made no later call, so this one may have raised."""


@dataclass(slots=True, eq=False)
class Call:
    group: str
    number: int
    """Among the group's collectives."""
    batch: int
    """Among its sends and receives, of which a batch shares one."""
    op: str
    peer: int | None
    """For a send or a receive, as a rank within the group."""
    dtype: str
    shapes: list[list[int]]
    site: str
    created: float
    """Unix time."""
    waited_s: float | None
    """From then until the dump, if the file's time tells."""
    state: State

    @property
    def count(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def needs_all(self) -> bool:
        """Whether it can finish on one rank only once all have entered it."""
        return self.peer is None and not _ROOTED.fullmatch(self.op)

    def __str__(self) -> str:
        if not self.shapes or self.op == "barrier":
            return self.op
        more = f" and {len(self.shapes) - 1} more" * (len(self.shapes) > 1)
        return f"{self.op} of {self.dtype}{self.shapes[0]}{more}"


@dataclass(frozen=True)
class Dump:
    written: float
    calls: list[Call]
    """In the order made."""
    wrapped: bool
    """Whether earlier calls were overwritten."""
    backends: set[str]
    groups: dict[str, str]
    """The description of each group that has calls, by its name."""
    members: dict[str, list[int]]
    """By group. Gloo has only "", which is the whole world unless the rank is in a subgroup."""
    skips_a_group: bool
    """Whether the numbering of its subgroups shows one without calls."""

    def first_open(self) -> Call | None:
        return next((call for call in self.calls if call.state is State.OPEN), None)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"it asks for {module}.{name}, and no class is loaded from a dump")


def read_dump(path: Path) -> Dump:
    """Raises `ValueError` for a file that is not a whole dump."""
    try:
        written, data = path.stat().st_mtime, path.read_bytes()
        is_json = data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
        return _parse(
            json.loads(data) if is_json else _PlainUnpickler(io.BytesIO(data)).load(), written
        )
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise ValueError(f"{path} is damaged, or from too old a torch: it lacks {error}") from None
    except Exception as error:  # Unpickling damaged bytes may raise anything.
        raise ValueError(f"{path} is damaged: {str(error)[:200] or repr(error)}") from None


def _parse(document: Any, written: float) -> Dump:
    members = {
        _typed(name, str): _parse_ranks(group["ranks"])
        for name, group in _typed(document, dict)["pg_config"].items()
    }
    entries = _typed(document.get("entries", []), list)
    # After destroy_process_group, a new group may take the name of an old one.
    ids = [(entry["process_group"][0], _typed(entry.get("pg_id", 0), int)) for entry in entries]
    latest = dict(ids)
    current = [
        entry for entry, (name, id_) in zip(entries, ids, strict=True) if id_ == latest[name]
    ]
    groups = (entry["process_group"] for entry in current)
    made = max([*latest.values(), *map(int, document.get("pg_status", ()))], default=0)
    return Dump(
        written,
        list(_parse_calls(current, written)),
        bool(entries and entries[0].get("record_id")),
        {backend for entry in current if (backend := _parse_name(entry["profiling_name"])[0])},
        {_typed(name, str): _typed(description, str) for name, description in groups},
        members,
        skips_a_group=len(set(latest.values()) - {0}) < made,
    )


def _parse_calls(entries: list[Any], written: float) -> Iterator[Call]:
    # NCCL's coalesced calls have no state of their own. An entry without tensors closes the batch.
    batches = {_batch(entry): entry for entry in entries if _closes_batch(entry)}
    has_events = any(entry["state"] == "completed" for entry in entries)
    last_step = _last_step(entries)
    for index, entry in enumerate(entries):
        if _closes_batch(entry):
            continue
        created, timeout = entry["time_created_ns"] / 1e9, entry["timeout_ms"] / 1e3
        waited_s = (
            written - created if written - created < timeout + _SLOWEST_DUMP_SECONDS else None
        )
        idle_s = waited_s or 0
        if index + 1 < len(entries):
            idle_s = entries[index + 1]["time_created_ns"] / 1e9 - created

        progress = batches.get(_batch(entry), entry)
        backend, op, peer = _parse_name(entry["profiling_name"])
        if progress["state"] == "completed":
            state = State.FINISHED
        elif not progress["retired"] or (has_events and backend != "gloo"):
            state = State.OPEN
        elif idle_s >= _NEARLY * timeout:
            state, waited_s = State.TIMED_OUT, timeout
        else:
            state = State.LAST if index >= last_step else State.FINISHED

        side = "output" if op == "scatter" else "input"  # Only its root has an input.
        dtype = _typed(next(iter(entry[f"{side}_dtypes"]), ""), str)
        yield Call(
            entry["process_group"][0],
            _typed(entry["collective_seq_id"], int),
            _typed(entry["p2p_seq_id"], int),
            op,
            peer,
            _DTYPES.get(dtype) or dtype.lower(),
            [[_typed(size, int) for size in shape] for shape in entry[f"{side}_sizes"]],
            _site(entry.get("frames", ())),
            created,
            waited_s and max(waited_s, 0),
            state,
        )


def _last_step(entries: list[Any]) -> int:
    """Where the calls begin that one error could have ended: the last, or DDP's last buckets."""
    start = len(entries) - 1
    frames = entries[-1].get("frames") if entries else None
    if frames and "backward" in frames[0]["name"]:
        while start and entries[start - 1].get("frames") == frames:
            if entries[start - 1]["input_sizes"] == entries[-1]["input_sizes"]:
                break  # The last bucket of the step before.
            start -= 1
    return start


def _batch(entry: Any) -> tuple[str, int, int]:
    return entry["process_group"][0], entry["collective_seq_id"], entry["p2p_seq_id"]


def _closes_batch(entry: Any) -> bool:
    return entry["profiling_name"].endswith("coalesced") and not entry["input_sizes"]


@cache
def _parse_name(name: str) -> tuple[str, str, int | None]:
    """The backend, op and peer in "nccl:all_reduce" or "nccl:recv 1<-0"."""
    parts = _NAME.match(name)
    assert parts
    op = "barrier" if parts["op"] == "all_reduce_barrier" else parts["op"]
    peer = int(parts["peer"] or _NO_PEER) if op in ("send", "recv") else None
    return parts["backend"] or "", op, peer


def _parse_ranks(listed: Any) -> list[int]:
    ranks = _typed(json.loads(listed) if isinstance(listed, str) else listed, list)
    if not all(0 <= _typed(rank, int) < MOST_RANKS for rank in ranks):
        raise ValueError("a group has an impossible rank")
    return ranks


def _site(frames: Any) -> str:
    """The innermost "file:line" outside the libraries."""
    for frame in frames:
        if _is_users(frame["filename"]):
            return f"{frame['filename']}:{_typed(frame['line'], int)}"
    return ""


@cache
def _is_users(filename: str) -> bool:
    return not _NOT_THE_USERS.search(filename)


def _typed(value: Any, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"it has a {type(value).__name__} in place of a {kind.__name__}")
    return value
