"""The summary that `MIXCOMM_LOG=1` prints when the job ends. It is no collective."""

import contextlib
import json
import time

from mixcomm import _core
from mixcomm._tracing.summary import Totals, format_summary, merge
from mixcomm.errors import name_ranks

# Seconds. Ranks that end together do so well within this, and a longer wait would look like a hang.
_LONGEST_WAIT = 2.0
_PAUSE = 0.002


class FinalSummary:
    """Each rank sends its log to the first as it closes, and that one prints what has come."""

    def __init__(self, group: _core.Group) -> None:
        self.is_due = False
        self.is_replaced = False
        """Whether the job goes on in another communicator."""
        self.is_patient = True
        """False for a rank that is going down with an error."""
        self._group = group
        self._inherited: list[Totals] = []
        self._printed: list[Totals] | None = None

    def take_over(self, earlier: "FinalSummary") -> None:
        """From the communicator that this one replaces."""
        self.is_due, self._inherited = earlier.is_due, earlier.totals()

    def note_printed(self) -> None:
        self._printed = self._news()

    def report(self) -> None:
        """While the communicator closes."""
        if not self.is_due or self.is_replaced:
            return
        group = self._group
        _core.poll_here()  # A call on a GPU is logged when it is seen to have ended.
        if group.rank != 0:
            group.set_value(_key(group.rank), json.dumps(self.totals()).encode(), to=0)
        elif self.totals() and self._news() != self._printed:
            text = self._format(self._collect())
            with contextlib.suppress(OSError, ValueError):  # The output may have been closed.
                print(text, flush=True)

    def report_if_replaced(self) -> None:
        """For when the communicator that was to replace this one could not start after all."""
        if self.is_replaced:
            self.is_replaced = False
            self.report()

    def totals(self) -> list[Totals]:
        return self._inherited + self._group.recorder.totals()

    def _news(self) -> list[Totals]:
        """A barrier on the way out is no reason to print a table again."""
        return [totals for totals in self.totals() if totals[0] != "barrier"]

    def _collect(self) -> list[bytes | None]:
        group, deadline = self._group, time.monotonic() + _LONGEST_WAIT
        peers = range(1, group.size)
        for peer in peers:
            while self.is_patient and not group.failed and time.monotonic() < deadline:
                if group.has_left(peer) or group.get_value(_key(peer), False):
                    break
                time.sleep(_PAUSE)
        return [group.get_value(_key(peer), False) for peer in peers]

    def _format(self, of_peers: list[bytes | None]) -> str:
        text = format_summary(merge([self.totals(), *map(json.loads, filter(None, of_peers))]))
        peers = zip(self._group.world_ranks[1:], of_peers, strict=True)
        if missing := [rank for rank, log in peers if log is None]:
            text += f"\nmixcomm: this leaves out {name_ranks(missing)}, whose log had not arrived."
        return text


def _key(rank: int) -> str:
    return f"final_summary/{rank}"
