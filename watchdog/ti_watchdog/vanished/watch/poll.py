"""One poll, from top to bottom: choose runs, read, judge, reconcile with what is stored, report."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from datetime import timedelta

from ti_watchdog.checks import Findings, StoredState, batched
from ti_watchdog.errors import (
    LockedError,
    OverLimitError,
    StateError,
    UnpermittedError,
    UnreachableError,
)
from ti_watchdog.incident import Confidence
from ti_watchdog.metadb.batches import LONE_TIMEOUTS_IN_A_ROW
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.timestamps import utc_now
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.judge import Verdict
from ti_watchdog.vanished.metrics import WATCHED_ROWS, WATCHED_RUNS
from ti_watchdog.vanished.model import Key, RunRef
from ti_watchdog.vanished.read.bookmarks import Bookmarks
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.read.runs import read_runs
from ti_watchdog.vanished.reconcile import Reported, reconcile
from ti_watchdog.vanished.report.findings import RunReport, of_deleted_run
from ti_watchdog.vanished.report.incidents import loss_id
from ti_watchdog.vanished.terms import Resolution
from ti_watchdog.vanished.watch import rewind, saved
from ti_watchdog.vanished.watch.choose import RunChooser
from ti_watchdog.vanished.watch.rewind import RewindError
from ti_watchdog.vanished.watch.sift import Deleted, Sieve, ToJudge
from ti_watchdog.vanished.watch.transactions import transactions
from ti_watchdog.vanished.watch.watchlist import Watchlist

ENDS_THE_POLL = (UnreachableError, UnpermittedError, LockedError, StateError, RewindError)


@dataclass(slots=True)
class Poll:
    database: MetadataDatabase
    reader: CaseReader
    store: StoredState
    watchlist: Watchlist
    suspected_expiry: timedelta
    failures: dict[int, Exception] = field(default_factory=dict)
    """Runs that could not be read. One of them must not blind us to the others."""

    def run(self, chooser: RunChooser, flagged: Set[int]) -> Iterator[Findings]:
        with self.database.snapshot() as snapshot:
            chosen = chooser.choose(snapshot, self.watchlist, flagged)
        for step in Sieve(self.database, self.reader, self.watchlist, chosen, self.failures).sift():
            match step:
                case Findings():
                    yield step
                case Deleted(run):
                    stored = self.store.followed_in_group(run.group)
                    yield from map(of_deleted_run, batched(stored))
                case ToJudge(run=watched):
                    try:
                        yield from self._read_judge_and_report(step, chosen.bookmarks)
                    except Exception as error:
                        self._set_aside(watched.ref, error)
        yield self._closing(chosen.bookmarks)

    def _read_judge_and_report(self, step: ToJudge, bookmarks: Bookmarks) -> Iterator[Findings]:
        run = step.run
        reported = saved.load_reported(self.store, run.ref)
        case = self._read(step, reported, bookmarks)
        if case is None:
            return  # Deleted just now. The next poll will see that.
        verdict = reported.judge(case)
        now, expired = utc_now(), self._expired(run.ref, verdict, reported)
        changes = reconcile(case, verdict, reported, expired, self.suspected_expiry, now)
        report = RunReport(case, reported, changes, now)
        yield from transactions(self.store, report, run, self.watchlist.runs.get(run.ref.id))

    def _read(self, step: ToJudge, reported: Reported, bookmarks: Bookmarks) -> Case | None:
        ref, recollection = step.run.ref, self.watchlist.recollect(step.run)
        is_routine = step.is_routine and not reported.unproven
        settled = {*reported.missing, *reported.excused} if is_routine else None
        with self.database.snapshot() as snapshot:
            found = read_runs(snapshot, [ref.id])
            if not found or found[0].ref != ref:
                return None
            case = self.reader.read_case(snapshot, found[0], recollection, settled)
            if case.difference.needs_evidence:
                rewind.check_database(snapshot, bookmarks)
        rewind.check_rows(case)
        return case

    def _expired(self, run: RunRef, verdict: Verdict, reported: Reported) -> set[Key]:
        return {
            loss.key
            for loss in verdict.losses
            if loss.confidence is Confidence.SUSPECTED
            and loss.key not in reported.missing
            and (stored := self.store.get(loss_id(run, loss.key)))
            and stored.resolution == Resolution.EXPIRED
        }

    def _set_aside(self, run: RunRef, error: Exception) -> None:
        """Raises the error if it would meet the other runs too."""
        if isinstance(error, ENDS_THE_POLL):
            raise error
        self.failures[run.id] = error
        timeouts = sum(isinstance(each, OverLimitError) for each in self.failures.values())
        if timeouts > LONE_TIMEOUTS_IN_A_ROW:
            raise error

    def _closing(self, bookmarks: Bookmarks) -> Findings:
        if self.failures and self.watchlist.bookmarks:
            # It stands for when every live run was last seen, and some were not.
            bookmarks = replace(bookmarks, polled_at=self.watchlist.bookmarks.polled_at)
        findings = Findings()
        saved.save_bookmarks(findings, bookmarks)
        live = [run for run in self.watchlist.runs.values() if run.is_live]
        findings.readings[WATCHED_RUNS] = {(): len(live)}
        findings.readings[WATCHED_ROWS] = {(): sum(run.row_count for run in live)}
        return findings
