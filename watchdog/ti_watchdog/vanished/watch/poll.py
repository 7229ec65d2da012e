"""A poll, from top to bottom: choose, glance, read, judge, reconcile, hand over."""

import time
from collections.abc import Iterator, Sequence, Set
from datetime import timedelta
from functools import partial

from ti_watchdog.checks import Findings, StoredState
from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import OverLimitError
from ti_watchdog.incident import Confidence
from ti_watchdog.metadb.batches import Batches
from ti_watchdog.metadb.dag_runs import ACTIVE_RUN, RunRef, read_runs
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc, iso, utc_now
from ti_watchdog.vanished.detect.judge import Verdict
from ti_watchdog.vanished.detect.memory import compare
from ti_watchdog.vanished.evidence import Removal, Resolution
from ti_watchdog.vanished.metrics import EXPLAINED, LONGEST_WAIT, WATCHED_ROWS, WATCHED_RUNS
from ti_watchdog.vanished.model import Key, unpack_rows
from ti_watchdog.vanished.read.bookmarks import Bookmarks, check_database, check_rows
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.read.rows import ROWS_PER_PIECE, Detail, read_rows
from ti_watchdog.vanished.reconcile import Reported, reconcile
from ti_watchdog.vanished.report.incidents import loss_id
from ti_watchdog.vanished.watch.choose import RunChooser, glance, stamps_of
from ti_watchdog.vanished.watch.handover import Handover, close_deleted_run
from ti_watchdog.vanished.watch.run import (
    Need,
    WatchedRun,
    Watchlist,
    load_reported,
    save_bookmarks,
    save_run,
    save_run_with_rows,
    save_unread,
)
from ti_watchdog.vanished.watch.turns import Job, Step, Turns

# A poll that overran its interval would make the next one be skipped.
SHARE_OF_INTERVAL = 0.8
# With a very short interval, most of the time would go to starting polls.
LEAST_SECONDS = 2
# A run with more has a job of its own, so that no other waits for its documents.
FEW_VERSIONS = 3
# For what no stamp shows, such as the passing of time.
LONGEST_STAMP_LIFE = timedelta(minutes=10)
# Time alone can settle a suspicion.
STAMP_LIFE_WHILE_SUSPECTED = timedelta(minutes=1)


class Poller:
    def __init__(
        self, database: MetadataDatabase, settings: Settings, reader: CaseReader, store: StoredState
    ) -> None:
        self._database, self._reader, self._store = database, reader, store
        self._settings = settings.vanished
        interval = settings.poll.interval.total_seconds()
        self._seconds = max(interval * SHARE_OF_INTERVAL, LEAST_SECONDS)
        self._close = partial(close_deleted_run, store)
        self.watchlist = Watchlist(store)
        self._chooser = RunChooser(self.watchlist)
        self._turns = Turns(self._settings.max_run_rows)
        self._unread: dict[int, str] | None = None

    @property
    def failure(self) -> Exception | None:
        """Of a job in the last poll, which went on with the others."""
        return self._turns.failure

    def forget_the_database(self) -> Findings:
        self._chooser = RunChooser(self.watchlist)
        self._turns = Turns(self._settings.max_run_rows)
        return self.watchlist.without_rows()

    def poll(self, flagged: Set[int]) -> Iterator[Findings]:
        """The audit has found a loss in the `flagged` runs."""
        deadline = time.monotonic() + self._seconds
        with self._database.reading() as source:
            chosen = self._chooser.choose(source, flagged, self._turns.runs)
            yield from glance(source, chosen, self._close)
            for job in self._turns.in_order(self._jobs(chosen.due), deadline):
                yield from self._turns.take(job)
            unread = {r.id: r.unread_reason for r in self.watchlist.waiting() if r.unread_reason}
            findings = self._closing(chosen.bookmarks)
            if unread != self._unread:
                findings.absorb(self._naming(source, unread))
        yield findings
        self._unread = unread

    def _judge(self, run: WatchedRun) -> Iterator[Step]:
        """The job for one run that has incidents, or may have lost a row."""
        ref, settings = run.seen.ref, self._settings
        reported = load_reported(self._store, ref)
        settled = {*reported.missing, *reported.excused} if run.need is Need.UPDATE else None
        with self._database.reading() as source:
            stamp = stamps_of(source, [run]).get(run.id)
            recollect = partial(self.watchlist.recollect, run)
            case = yield from self._reader.read_case(source, ref, recollect, settled)
            if case is None:
                return  # Deleted just now. The next poll will see that.
            if case.difference.needs_evidence:
                check_database(source, run.bookmarks)
        check_rows(case)
        verdict = reported.judge(case)
        yield None
        now, expired = utc_now(), self._expired(ref, verdict, reported)
        changes = reconcile(case, verdict, reported, expired, settings.suspected_expiry, now)
        classes = self._chooser.in_flight.trigger_classes
        handover = Handover(case, reported, changes, now, settings.stalled_after, classes)
        yield from handover.transactions(self._store, run.seen, self.watchlist.unfinished(run))
        run.stamp = None if case.surroundings.depend_on_other_runs else stamp
        run.stamp_valid_until, run.turns_passed = now + self._stamp_life(handover), 0

    def _jobs(self, due: Sequence[WatchedRun]) -> Iterator[Job]:
        changed = []
        for run in due:
            if run.need is Need.KEYS:
                changed.append(run)
            elif run.need is Need.CLOSING:
                yield Job({run}, 0, self._close(run.seen, run.removal))
            else:
                yield self._job_to_judge(run)
        sized = sorted(((run, run.seen.row_count) for run in changed), key=lambda each: each[1])
        for batch in Batches(sized, ROWS_PER_PIECE):
            rows = sum(run.seen.row_count for run in batch)
            if rows > ROWS_PER_PIECE:
                yield self._job_to_judge(batch[0])
            else:
                yield Job(set(batch), rows, self._compare_keys(batch))

    def _job_to_judge(self, run: WatchedRun) -> Job:
        rows = max(run.seen.row_count, (run.saved or run.seen).row_count)
        return Job({run}, rows, self._judge(run))

    def _compare_keys(self, changed: Sequence[WatchedRun]) -> Iterator[Step]:
        """The job for many small runs at once. It starts another for each that may lack a row."""
        left = {run.id: run for run in changed}
        with self._database.reading() as source:
            for ids in (batches := Batches(((run.id, 0) for run in changed), ROWS_PER_PIECE)):
                try:
                    yield from self._screen(source, left, [key for key in ids if key in left])
                except OverLimitError as error:
                    if not batches.split(error) and ids[0] in left:
                        yield self._job_to_judge(left.pop(ids[0]))  # That reads it in pieces.

    def _screen(
        self, source: Source, left: dict[int, WatchedRun], ids: list[int]
    ) -> Iterator[Step]:
        """Takes each run out of `left` as it is saved, or gets a job of its own."""
        rows = read_rows(source, ids, Detail.STATES) if ids else {}
        to_screen, expansions = [], {}
        for key, packed in rows.items():
            recollection = self.watchlist.recollect(left[key])
            current = unpack_rows(packed.text) if recollection else {}
            difference = compare(recollection.rows if recollection else {}, current)
            expansions[key] = len(difference.expanded)
            has_same_keys = recollection and recollection.rows.keys() == current.keys()
            needs_screening = not (has_same_keys and left[key].seen.state in ACTIVE_RUN)
            has_many_versions = len(packed.versions) > FEW_VERSIONS
            if difference.needs_evidence or (needs_screening and has_many_versions):
                yield self._job_to_judge(left.pop(key))
            elif needs_screening:
                to_screen.append(key)
        if to_screen:
            screenings = yield from self._reader.screen(source, read_runs(source, to_screen), rows)
            for key, screening in screenings.items():
                if screening.may_lack_rows:
                    yield self._job_to_judge(left.pop(key))
        findings, now = Findings(), iso(source.now)
        for key in rows.keys() & left.keys():
            seen = left.pop(key).seen._replace(fingerprint=rows[key].fingerprint, seen_at=now)
            save_run_with_rows(findings, seen, rows[key].text, rows[key].newest_update)
            findings.counts[EXPLAINED, (Removal.EXPANSION.value,)] += expansions[key]
        yield findings

    def _expired(self, run: RunRef, verdict: Verdict, reported: Reported) -> set[Key]:
        return {
            loss.key
            for loss in verdict.losses
            if loss.confidence is Confidence.SUSPECTED
            and loss.key not in reported.missing
            and (stored := self._store.get(loss_id(run, loss.key)))
            and stored.resolution == Resolution.EXPIRED
        }

    def _stamp_life(self, handover: Handover) -> timedelta:
        """How long the run's incidents hold, if its stamp stays the same."""
        case, after = handover.case, handover.after
        lives = [LONGEST_STAMP_LIFE, handover.next_stall_in or LONGEST_STAMP_LIFE]
        if after.back and not case.run.is_active:
            return timedelta(0)  # Retention may drop such an incident. Ended runs get few turns.
        suspicions = filter(None, (each.suspected_since for each in after.missing.values()))
        if oldest := min(suspicions, default=None):
            if case.structure.may_be_outdated:
                return timedelta(0)
            expires_at = as_utc(oldest) + self._settings.suspected_expiry
            lives += [STAMP_LIFE_WHILE_SUSPECTED, expires_at - handover.now]
        return min(lives)

    def _closing(self, bookmarks: Bookmarks) -> Findings:
        findings, watchlist, now = Findings(), self.watchlist, time.monotonic()
        waiting = watchlist.waiting()
        # The bookmarks stand for when every live run was last seen, and these were not.
        for run in waiting:
            if run.saved and not run.saved.is_unfinished:
                save_run(findings, watchlist.unfinished(run))
        save_bookmarks(findings, bookmarks)
        saved = (run.saved for run in watchlist.runs.values() if run.saved)
        live = [seen.row_count for seen in saved if seen.is_live]
        waits = (now - run.waiting_since for run in waiting)
        findings.readings[WATCHED_RUNS] = {(): len(live)}
        findings.readings[WATCHED_ROWS] = {(): sum(live)}
        findings.readings[LONGEST_WAIT] = {(): max(waits, default=0)}
        return findings

    def _naming(self, source: Source, unread: dict[int, str]) -> Findings:
        findings, named = Findings(), []
        for run in read_runs(source, unread) if unread else ():
            ref = run.ref
            named.append({"dag_id": ref.dag_id, "run_id": ref.run_id, "reason": unread[ref.id]})
            if unread[ref.id] != (self._unread or {}).get(ref.id):
                findings.events.append(("run_not_judged", named[-1]))
        save_unread(findings, named)
        return findings
