"""An all-gather through a store, which nothing left there by an earlier job can confuse.

Rank 0 posts the *roll*, with a fresh nonce, the *call*. Each other rank posts an *answer* that
repeats the call and adds a fresh nonce of its own, and answers again if the call changes. Rank 0
believes only answers to its call; the others believe only a roll that lists their nonce. The roll
says who is still absent and any objection so far, and at last holds either all the values or the
error that all raise.

No count of earlier meetings enters the keys, so ranks can meet again after any failure. Other
versions must be able to read the roll and the answers, to report the difference.
"""

import contextlib
import hmac
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from mixcomm._bootstrap import wire
from mixcomm._bootstrap.stores import Store
from mixcomm._bootstrap.wire import Note
from mixcomm.errors import CommError, CommTimeoutError, MismatchError, PeerLostError, name_ranks

# A poll sleeps for a tenth of the time waited so far, within these bounds.
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.0005, 0.05
# Once the meeting is bound to fail, how long rank 0 waits for more ranks to come and be told.
_LATECOMER_SECONDS = 3.0
# How long rank 0 then keeps the error posted for those that have not read it.
_LINGER_SECONDS = 1.0


class RollCall:
    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        secret: bytes,
        timeout: float,
        deadline: float,
        finished: Callable[[], list[int]],
    ) -> None:
        """`finished` lists the ranks that are known to have exited."""
        self._finished = finished
        self._store = store
        self._rank = rank
        self._size = size
        self._secret = secret
        self._timeout = timeout
        self._deadline = deadline
        self._round = 0
        self._posted: dict[str, Note] = {}

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value. If one rank's value is a CommError, all raise it."""
        self._round += 1
        entry: Note = {"nonce": os.urandom(16).hex()}
        if isinstance(value, CommError):
            entry["error"] = wire.error_note(value)
        else:
            entry["value"] = value
        return self._call(entry) if self._rank == 0 else self._answer(entry)

    def close(self) -> None:
        """Take this rank's notes out of the store, and close it."""
        for key in self._posted:
            with contextlib.suppress(CommError):
                if not self._overwritten(key):
                    self._store.remove(key)
        self._posted.clear()
        self._store.close()

    def _call(self, entry: Note) -> list[Any]:
        key, call = self._key(0), entry["nonce"]
        came = {0: self._with_terms(entry, call)}
        roll: Note = {"nonce": call, "size": self._size}
        deadline, error, has_twin = self._deadline, None, False
        for now in _polls():
            if self._overwritten(key):
                came[0]["error"] = wire.error_note(self._twin_error())
                # Post again, and stay a while, so that our twin finds out too.
                del self._posted[key]
                has_twin = True
            present = {rank: e for rank, e in self._read_answers().items() if e["call"] == call}
            came |= {rank: e for rank, e in present.items() if "error" not in came.get(rank, ())}
            unseen = [rank for rank in range(self._size) if rank not in came]
            # A rank that came and gave up is to blame only when it alone is lacking.
            absent = unseen or [rank for rank in range(1, self._size) if rank not in present]
            roll |= {"heard": [e["nonce"] for e in came.values()], "absent": absent}
            if error := _objection(came):
                roll["objection"] = wire.error_note(error)
                deadline = min(deadline, now + _LATECOMER_SECONDS)
            elif not absent:
                values = [came[rank].get("value") for rank in range(self._size)]
                self._post(key, roll | {"values": values})
                self._store.flush(self._deadline)
                return values
            elif error := self._exit_error():
                break
            if now > deadline or (error and not unseen and not has_twin):
                break
            self._post(key, roll)
        error = error or self._timeout_error(roll["absent"])
        self._post(key, roll | {"error": wire.error_note(error)})
        self._linger(roll["heard"])
        raise error

    def _answer(self, entry: Note) -> list[Any]:
        key, deadline = self._key(self._rank), self._deadline
        absent, hint, objection = [0], "", None
        for now in _polls():
            lost = self._exit_error()  # First, so that a reason which it left is read below.
            posted = self._store.get(self._key(0))
            roll = wire.decode(posted, nonce=str, size=int, heard=list, absent=list)
            if roll and entry["nonce"] in roll["heard"]:
                if "error" in roll:
                    raise wire.noted_error(roll["error"])
                if isinstance(values := roll.get("values"), list) and len(values) == self._size:
                    return values
                absent, hint = [r for r in range(self._size) if r in roll["absent"]], ""
                objection = roll.get("objection", objection)
            elif roll and roll["size"] != self._size:
                hint = f"; a job of size {roll['size']} was seen there, but ours is {self._size}"
            elif roll and "values" in roll:
                hint = f"; a job met there without us: do two processes claim rank {self._rank}?"
            if self._overwritten(key):
                objection = entry["error"] = wire.error_note(self._twin_error())
            if objection:
                deadline = min(deadline, now + _LATECOMER_SECONDS + _LINGER_SECONDS)
            elif lost:
                raise lost
            if now > deadline:
                break
            if roll:
                self._post(key, self._with_terms(entry, roll["nonce"]))
        objection = objection or entry.get("error")
        raise wire.noted_error(objection) if objection else self._timeout_error(absent, hint)

    def _linger(self, heard: list[str]) -> None:
        """Keep the roll up until those on it have withdrawn their answers."""
        deadline = time.monotonic() + _LINGER_SECONDS
        for now in _polls():
            answers = self._read_answers().values()
            if now > deadline or not any(answer["nonce"] in heard for answer in answers):
                return

    def _with_terms(self, entry: Note, call: str) -> Note:
        """Add what all ranks must agree on."""
        fingerprint = hmac.digest(self._secret, b"fingerprint" + call.encode(), "sha256")[:4]
        terms = {"version": wire.WIRE_VERSION, "size": self._size, "secret": fingerprint.hex()}
        return entry | terms | {"call": call}

    def _read_answers(self) -> dict[int, Note]:
        answers = {}
        for rank in range(1, self._size):
            posted = self._store.get(self._key(rank))
            answer = wire.decode(posted, call=str, nonce=str, version=int, size=int, secret=str)
            if answer:
                answers[rank] = answer
        return answers

    def _key(self, rank: int) -> str:
        return f"round{self._round}-rank{rank}"

    def _post(self, key: str, note: Note) -> None:
        if self._posted.get(key) != note:
            self._posted[key] = dict(note)
            self._store.put(key, wire.encode(note))

    def _overwritten(self, key: str) -> bool:
        """Whether another process has posted under this rank's key since we did."""
        if key not in self._posted:
            return False
        note = wire.decode(self._store.get(key), nonce=str)
        return note is not None and note["nonce"] != self._posted[key]["nonce"]

    def _exit_error(self) -> CommError | None:
        if gone := self._finished():
            return PeerLostError(f"{name_ranks(gone)} exited without joining this init", gone)
        return None

    def _twin_error(self) -> CommError:
        return MismatchError(
            f"two processes claim rank {self._rank} in {self._store}: each rank needs a number "
            "of its own, and each job a store of its own",
            [self._rank],
        )

    def _timeout_error(self, absent: list[int], hint: str = "") -> CommError:
        verb = "come to" if self._round == 1 else "finish"
        return CommTimeoutError(
            f"{name_ranks(absent)} of {self._size} did not {verb} init within "
            f"{self._timeout:g} s, meeting in {self._store}{hint}",
            absent,
        )


def _objection(entries: dict[int, Note]) -> CommError | None:
    """Return the reason why these ranks cannot form a job, if there is one."""
    for term, subject in (
        ("version", "run different versions of mixcomm"),
        ("size", "disagree on the job's size"),
        ("secret", "have different secrets (MIXCOMM_SECRET)"),
    ):
        camps = defaultdict(list)
        for rank, entry in sorted(entries.items()):
            camps[entry[term]].append(rank)
        if len(camps) > 1:
            label = {"version": "wire version {}", "size": "size {}", "secret": "one"}[term]
            listing = "; ".join(f"{label.format(v)} on {name_ranks(r)}" for v, r in camps.items())
            majority = next((r for r in camps.values() if 2 * len(r) > len(entries)), [])
            return MismatchError(f"ranks {subject}: {listing}", entries.keys() - majority)
    reports = (entry["error"] for _, entry in sorted(entries.items()) if "error" in entry)
    return next(map(wire.noted_error, reports), None)


def _polls() -> Iterator[float]:
    """Yield the time, at once and then at growing intervals."""
    start = time.monotonic()
    while True:
        yield time.monotonic()
        pause = (time.monotonic() - start) / 10
        time.sleep(min(max(pause, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS))
