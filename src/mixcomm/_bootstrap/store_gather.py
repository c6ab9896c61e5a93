"""An all-gather through a store, which nothing left there by an earlier job can confuse.

Rank 0 posts a *summary*, with a fresh nonce, the *challenge*. Each other rank posts a *reply* that
repeats the challenge and adds a fresh nonce of its own, and replies again if the challenge changes.
Rank 0 accepts only replies to its challenge; the others accept only a summary that lists their
nonce. The summary says who is still absent and any error so far, and at last holds either all the
values or the error that all raise.

No count of earlier attempts enters the keys, so ranks can try again after any failure. Other
versions must be able to read the summary and the replies, to report the difference, so their JSON
keys are fixed: "call" holds the challenge, and "objection" the error so far.
"""

import contextlib
import hmac
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from mixcomm import _core
from mixcomm._bootstrap import wire
from mixcomm._bootstrap.stores import Store
from mixcomm._bootstrap.wire import JsonObject
from mixcomm.errors import CommError, CommTimeoutError, MismatchError, PeerLostError, name_ranks

# A poll sleeps for a tenth of the time waited so far, within these bounds.
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.0005, 0.05
# Once the all-gather is bound to fail, how long rank 0 waits for more ranks to come and be told.
_LATE_RANK_SECONDS = 3.0
# How long rank 0 then keeps the error posted for those that have not read it.
LINGER_SECONDS = 1.0


class StoreAllGather:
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
        self._posted: dict[str, JsonObject] = {}

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value. If one rank's value is a CommError, all raise it."""
        self._round += 1
        entry: JsonObject = {"nonce": os.urandom(16).hex()}
        if isinstance(value, CommError):
            entry["error"] = wire.error_to_json(value)
        else:
            entry["value"] = value
        return self._gather_on_root(entry) if self._rank == 0 else self._gather_on_peer(entry)

    def close(self) -> None:
        """Take this rank's records out of the store, and close it."""
        for key in self._posted:
            with contextlib.suppress(CommError):
                if not self._overwritten(key):
                    self._store.remove(key)
        self._posted.clear()
        self._store.close()

    def _gather_on_root(self, entry: JsonObject) -> list[Any]:
        key, challenge = self._key(0), entry["nonce"]
        arrived = {0: self._with_job_fields(entry, challenge)}
        summary: JsonObject = {"nonce": challenge, "size": self._size}
        deadline, error, has_duplicate = self._deadline, None, False
        for now in _polls():
            if self._overwritten(key):
                arrived[0]["error"] = wire.error_to_json(self._duplicate_rank_error())
                # Post again, and stay a while, so that the duplicate finds out too.
                del self._posted[key]
                has_duplicate = True
            elif self._store.get(key) is None:  # A server on another rank was not up yet.
                self._posted.pop(key, None)
            present = {
                rank: e for rank, e in self._read_replies().items() if e["call"] == challenge
            }
            arrived |= {
                rank: e for rank, e in present.items() if "error" not in arrived.get(rank, ())
            }
            unseen = [rank for rank in range(self._size) if rank not in arrived]
            # A rank that came and gave up is to blame only when it alone is lacking.
            absent = unseen or [rank for rank in range(1, self._size) if rank not in present]
            summary |= {"heard": [e["nonce"] for e in arrived.values()], "absent": absent}
            if error := _first_error(arrived):
                summary["objection"] = wire.error_to_json(error)
                deadline = min(deadline, now + _LATE_RANK_SECONDS)
            elif not absent:
                values = [arrived[rank].get("value") for rank in range(self._size)]
                self._post(key, summary | {"values": values})
                self._store.flush(self._deadline)
                return values
            elif error := self._exit_error():
                break
            if now > deadline or (error and not unseen and not has_duplicate):
                break
            self._post(key, summary)
        error = error or self._timeout_error(summary["absent"])
        self._post(key, summary | {"error": wire.error_to_json(error)})
        self._linger(set(summary["heard"]))
        raise error

    def _gather_on_peer(self, entry: JsonObject) -> list[Any]:
        key, deadline = self._key(self._rank), self._deadline
        absent, hint, known_error = [0], "", None
        for now in _polls():
            lost = self._exit_error()  # First, so that a reason which it left is read below.
            posted = self._store.get(self._key(0))
            summary = wire.decode(posted, nonce=str, size=int, heard=list, absent=list)
            if summary and entry["nonce"] in summary["heard"]:
                if "error" in summary:
                    raise wire.error_from_json(summary["error"])
                if isinstance(values := summary.get("values"), list) and len(values) == self._size:
                    return values
                listed = {rank for rank in summary["absent"] if isinstance(rank, int)}
                absent, hint = [rank for rank in range(self._size) if rank in listed], ""
                known_error = summary.get("objection", known_error)
            elif summary and summary["size"] != self._size:
                hint = f"; a job of size {summary['size']} was seen there, but ours is {self._size}"
            elif summary and "values" in summary:
                hint = (
                    f"; a job started there without us: do two processes claim rank {self._rank}?"
                )
            if self._overwritten(key):
                known_error = entry["error"] = wire.error_to_json(self._duplicate_rank_error())
            if known_error:
                deadline = min(deadline, now + _LATE_RANK_SECONDS + LINGER_SECONDS)
            elif lost:
                raise lost
            if now > deadline:
                break
            if summary:
                self._post(key, self._with_job_fields(entry, summary["nonce"]))
        known_error = known_error or entry.get("error")
        raise (
            wire.error_from_json(known_error) if known_error else self._timeout_error(absent, hint)
        )

    def _linger(self, heard: set[str]) -> None:
        """Keep the summary posted until the ranks that it lists have removed their replies."""
        deadline = time.monotonic() + LINGER_SECONDS
        for now in _polls():
            replies = self._read_replies().values()
            if now > deadline or not any(reply["nonce"] in heard for reply in replies):
                return

    def _with_job_fields(self, entry: JsonObject, challenge: str) -> JsonObject:
        """Add what all ranks must agree on."""
        fingerprint = hmac.digest(self._secret, b"fingerprint" + challenge.encode(), "sha256")[:4]
        fields = {"version": wire.WIRE_VERSION, "size": self._size, "secret": fingerprint.hex()}
        return entry | fields | {"call": challenge}

    def _read_replies(self) -> dict[int, JsonObject]:
        replies = {}
        for rank in range(1, self._size):
            posted = self._store.get(self._key(rank))
            reply = wire.decode(posted, call=str, nonce=str, version=int, size=int, secret=str)
            if reply:
                replies[rank] = reply
        return replies

    def _key(self, rank: int) -> str:
        return f"round{self._round}-rank{rank}"

    def _post(self, key: str, record: JsonObject) -> None:
        if self._posted.get(key) != record:
            self._posted[key] = dict(record)
            self._store.put(key, wire.encode(record))

    def _overwritten(self, key: str) -> bool:
        """Whether another process has posted under this rank's key since we did."""
        if key not in self._posted:
            return False
        record = wire.decode(self._store.get(key), nonce=str)
        return record is not None and record["nonce"] != self._posted[key]["nonce"]

    def _exit_error(self) -> CommError | None:
        if gone := self._finished():
            return PeerLostError(f"{name_ranks(gone)} exited without joining this init", gone)
        return None

    def _duplicate_rank_error(self) -> CommError:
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


def _first_error(entries: dict[int, JsonObject]) -> CommError | None:
    """Return the reason why these ranks cannot form a job, if there is one."""
    for field, subject in (
        ("version", "run different versions of mixcomm"),
        ("size", "disagree on the job's size"),
        ("secret", "have different secrets (MIXCOMM_SECRET)"),
    ):
        ranks_by_value = defaultdict(list)
        for rank, entry in sorted(entries.items()):
            ranks_by_value[entry[field]].append(rank)
        if len(ranks_by_value) > 1:
            label = {"version": "wire version {}", "size": "size {}", "secret": "one"}[field]
            listing = "; ".join(
                f"{label.format(v)} on {name_ranks(r)}" for v, r in ranks_by_value.items()
            )
            values = {rank: str(entry[field]) for rank, entry in entries.items()}
            return MismatchError(f"ranks {subject}: {listing}", _core.outside_majority(values))
    reports = (entry["error"] for _, entry in sorted(entries.items()) if "error" in entry)
    return next(map(wire.error_from_json, reports), None)


def _polls() -> Iterator[float]:
    """Yield the time, at once and then at growing intervals."""
    start = time.monotonic()
    while True:
        yield time.monotonic()
        pause = (time.monotonic() - start) / 10
        time.sleep(min(max(pause, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS))
