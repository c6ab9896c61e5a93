"""This process's place in a running job, and the changes of that job's members."""

import contextlib
import logging
import os
from collections.abc import Sequence

from mixcomm._bootstrap import exits
from mixcomm._runtime import lifetime
from mixcomm._runtime.context import Context
from mixcomm._runtime.shrink import shrink
from mixcomm.communicator import Communicator
from mixcomm.elastic._admission import Admission, Process, Roster
from mixcomm.elastic._registry import Registry, fingerprint
from mixcomm.elastic._server import Address, JoinServer, key_for
from mixcomm.errors import CommError

log = logging.getLogger("mixcomm.elastic")
finished_jobs: set[str] = set()
"""The tokens of the jobs that this process has left in good order."""

# A new process asks all of those in the record at once.
_MOST_PUBLISHED = 16


class Membership:
    def __init__(
        self,
        context: Context,
        roster: Roster,
        process: Process,
        server: JoinServer,
        registry: Registry,
    ) -> None:
        self.roster, self.server = roster, server
        self.world_rank = context.group.world_ranks[context.group.rank]
        self._process, self._registry = process, registry
        self._adopt(context)

    def vacancies(self) -> int:
        return len(self.roster.slots) - len(set(self.roster.slots) & set(self.world_ranks))

    def change(self, candidates: Sequence[tuple[int, Address]] = ()) -> None:
        """Go on without the ranks that have been lost. If none has, let in `candidates`."""
        table = self.context.table
        admission = Admission(self._process, self.server, self.roster, list(candidates), table)
        self._adopt(shrink(self.context, admission))
        self.report(admission.change, logging.WARNING)

    def report(self, event: str, level: int) -> None:
        """One rank's line is enough for the job's output."""
        text = f"mixcomm: {event}"
        if endpoints := self._process.sockets.address["endpoints"]:
            ip, port = next(
                (e for e in endpoints if e[0] == self.context.control.address), endpoints[0]
            )
            text += f"; join at {f'[{ip}]' if ':' in ip else ip}:{port}"
        # Newcomers have the highest world ranks, and do not see the change that lets them in.
        log.log(level if self.world_rank == min(self.world_ranks) else logging.INFO, text)

    def close(self, error: BaseException | None) -> None:
        """`error` is what this process is going down with, if anything."""
        if error is not None:
            self.context.abandon_calls(error)
        if job_has_ended := not lifetime.is_failure(error):
            exits.note_closed([os.environ.get("RANK")])
            finished_jobs.add(self.roster.token)
        with contextlib.suppress(CommError):  # Every step that it could concern has committed.
            self.context.close()
        self._registry.close(job_has_ended)
        self.server.stop(job_has_ended)
        self._process.sockets.close()

    def _adopt(self, context: Context) -> None:
        self.context, self.comm = context, Communicator(context)
        self.world_ranks = names = self.comm.world_ranks
        lifetime.forget(context)
        context.group.watch_heartbeats(context.settings.heartbeat_timeout, required=True)
        roster, hosts = self.roster, context.control.hosts
        roster.addresses = {name: roster.addresses[name] for name in names}
        members = list(roster.addresses.values())
        record = {
            "token": roster.token,
            "key": fingerprint(key_for(context.settings, roster.token)),
            "generation": context.group.id,
            "members": members[:: -(-len(members) // _MOST_PUBLISHED)],
            "failure_marker": exits.failure_marker(),
            "ended": False,
        }
        is_first_here = self.comm.local_rank == 0
        self._registry.publish(record, for_job=self.comm.rank == 0, for_host=is_first_here)
        if is_first_here:
            here = hosts[self.comm.rank]
            exits.note_members(
                m["session"] for m, h in zip(members, hosts, strict=True) if h == here
            )
