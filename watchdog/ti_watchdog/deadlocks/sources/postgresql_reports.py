"""PostgreSQL's two sources of reports: its log, and a cycle that it has yet to break."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter

from ti_watchdog.deadlocks import metrics
from ti_watchdog.deadlocks.postgresql.message import set_activity, waiting
from ti_watchdog.deadlocks.postgresql.parser import parse_log
from ti_watchdog.deadlocks.progress import CaptureProgress
from ti_watchdog.deadlocks.report import Report
from ti_watchdog.deadlocks.sources.log_file import LogFile
from ti_watchdog.deadlocks.sources.log_series import series_at
from ti_watchdog.deadlocks.sources.postgresql_server import PostgreSQLServer
from ti_watchdog.deadlocks.sources.postgresql_sessions import (
    Session,
    SessionLock,
    read_locks,
    read_sessions,
)
from ti_watchdog.metadb.source import Source

# In a longer queue for locks, asking who blocks whom would add to the server's trouble.
MOST_WAITERS = 50
LARGEST_PID = 2**31 - 1
_DATABASE_ID = re.compile(r"of database (\d+)|advisory lock \[(\d+)")


@dataclass
class ServerLog:
    name = metrics.LOG_FILE
    source: Source
    server: PostgreSQLServer
    file: LogFile

    def read(self, progress: CaptureProgress) -> Iterator[list[Report]]:
        log = series_at(self.file.path, self.server.log_destinations) or self.file
        for reports in log.follow(progress, partial(parse_log, prefix=self.server.log_prefix)):
            pids = {side.thread_id or 0 for report in reports for side in report.transactions}
            real = [pid for pid in pids if 0 < pid <= LARGEST_PID]
            sessions = read_sessions(self.source, real, with_blockers=False)
            for report in reports:
                self._fill_in(report, sessions)
            yield reports

    def _fill_in(self, report: Report, sessions: Mapping[int, Session]) -> None:
        """The log covers every database, and may not say whose a deadlock is."""
        for lock in report.locks:
            # Catalogs that all databases share are in database 0.
            if (match := _DATABASE_ID.search(lock.target or "")) and int(match[1] or match[2]):
                is_ours = int(match[1] or match[2]) == self.server.database_id
                report.database = self.server.database if is_ours else match[0]
        for side in report.transactions:
            if session := sessions.get(side.thread_id or 0):
                report.database = report.database or session.database
                side.user, side.host = side.user or session.user, side.host or session.host


@dataclass
class Activity:
    name = metrics.ACTIVITY
    source: Source
    server: PostgreSQLServer
    waiters: list[int]

    def read(self, progress: CaptureProgress) -> Iterator[list[Report]]:
        if not 2 <= len(self.waiters) <= MOST_WAITERS:
            return
        sessions = read_sessions(self.source, self.waiters, with_blockers=True)
        if not any(_cycles({pid: session.blockers for pid, session in sessions.items()})):
            return
        # The server untangles a cycle that runs through the order of a queue: that is no deadlock.
        locks = read_locks(self.source, sessions, with_held=True)
        wanted = {lock.pid: lock for lock in locks if not lock.is_granted}
        held = {(lock.pid, lock.target) for lock in locks if lock.is_granted}
        holders = {
            pid: [other for other in sessions[pid].blockers if (other, lock.target) in held]
            for pid, lock in wanted.items()
        }
        yield [self._report(cycle, sessions, wanted) for cycle in _cycles(holders)]

    def _report(
        self, cycle: list[int], sessions: Mapping[int, Session], wanted: Mapping[int, SessionLock]
    ) -> Report:
        report = Report(engine="postgresql", database=self.server.database)
        for pid, blocker in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
            session, lock = sessions[pid], wanted[pid]
            side = waiting(pid, lock.mode, lock.target, blocker, lock.table or "")
            set_activity(side, session.query)
            side.user, side.host, side.trx_id = session.user, session.host, session.trx_id
            side.active_seconds = session.active_seconds
            report.transactions.append(side)
        starts = (wanted[pid].waiting_since or sessions[pid].query_start for pid in cycle)
        report.occurred_at = max(filter(None, starts), default=self.server.now)
        return report


def _cycles(blockers: Mapping[int, list[int]]) -> Iterator[list[int]]:
    """In each, a process waits for the next. No process is in two."""
    left = dict(blockers)
    while True:
        try:
            TopologicalSorter(left).prepare()
        except CycleError as error:
            cycle = error.args[1][:0:-1]
        else:
            return
        yield cycle
        left = {pid: others for pid, others in left.items() if pid not in cycle}
