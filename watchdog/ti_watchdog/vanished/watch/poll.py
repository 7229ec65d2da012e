"""A poll, from top to bottom: choose, glance, read, judge, reconcile, hand over."""

import time
from collections.abc import Iterator, Mapping, Sequence, Set
from datetime import timedelta
from functools import partial

from ti_watchdog.checks import Findings, StoredState
from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import OverLimitError
from ti_watchdog.incident import Confidence
from ti_watchdog.metadb.batches import Batches, Steps
from ti_watchdog.metadb.dag_runs import ACTIVE_RUN, RunRef, read_runs
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc, iso, utc_now
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.judge import Verdict
from ti_watchdog.vanished.detect.memory import Recollection, compare
from ti_watchdog.vanished.evidence import Removal, Resolution
from ti_watchdog.vanished.metrics import EXPLAINED, LONGEST_WAIT, WATCHED_ROWS, WATCHED_RUNS
from ti_watchdog.vanished.model import Key, Rows, unpack_rows
from ti_watchdog.vanished.read.bookmarks import Bookmarks, check_database, check_rows
from ti_watchdog.vanished.read.cases import CaseReader, read_together
from ti_watchdog.vanished.read.rows import ROWS_PER_PIECE, Detail, read_rows
from ti_watchdog.vanished.reconcile import Reported, reconcile
from ti_watchdog.vanished.report.incidents import loss_id
from ti_watchdog.vanished.watch.choose import Rota, RunChooser
from ti_watchdog.vanished.watch.glance import glance, stamps_of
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
from ti_watchdog.vanished.watch.turns import ENDS_THE_POLL, Job, Step, Turns

# A poll that overran its interval would make the next one be skipped.
SHARE_OF_INTERVAL = 0.8
# With a very short interval, most of the time would go to starting polls.
LEAST_SECONDS = 2
# A run with more is judged apart, so that no other DAG's runs wait for its documents.
FEW_VERSIONS = 3
# A run by itself takes as much memory as this many rows.
LEAST_ROWS_OF_A_RUN = 50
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
        self._rota = Rota(settings.poll.interval)
        self.watchlist = Watchlist(store, self._rota.longest_wait)
        self._chooser = RunChooser(self.watchlist, self._rota, self._settings.audit_window)
        self._turns = Turns(self._settings.max_run_rows)
        self._unread: dict[int, str] | None = None

    @property
    def failure(self) -> Exception | None:
        """Of a job in the last poll, which went on with the others."""
        return self._turns.failure

    def forget_the_database(self) -> Findings:
        self._chooser = RunChooser(self.watchlist, self._rota, self._settings.audit_window)
        self._turns = Turns(self._settings.max_run_rows)
        return self.watchlist.without_rows()

    def poll(self, flagged: Set[int]) -> Iterator[Findings]:
        """The audit has found a loss in the `flagged` runs."""
        deadline = time.monotonic() + self._seconds
        with self._database.reading() as source:
            chosen = yield from self._chooser.choose(source, flagged, self._turns.runs)
            yield from glance(source, self.watchlist, chosen, self._close)
            for job in self._turns.in_order(self._jobs(chosen.due), deadline):
                yield from self._turns.take(job)
            unread = {r.id: r.unread_reason for r in self.watchlist.waiting() if r.unread_reason}
            findings = self._closing(chosen.bookmarks)
            if unread != self._unread:
                findings.absorb(self._naming(source, unread))
        yield findings
        self._unread = unread

    def _jobs(self, due: Sequence[WatchedRun]) -> Iterator[Job]:
        changed: list[WatchedRun] = []
        suspects: list[WatchedRun] = []
        for run in due:
            if run.need in (Need.KEYS, Need.SCREENING):
                (suspects if run.seen.row_count > ROWS_PER_PIECE else changed).append(run)
            elif run.need is Need.CLOSING:
                yield Job({run}, 0, self._close(run.seen, run.removal))
            else:
                suspects.append(run)
        yield from self._jobs_to_judge(suspects)
        sizes = ((run, max(run.seen.row_count, LEAST_ROWS_OF_A_RUN)) for run in changed)
        sized = sorted(sizes, key=lambda each: each[1])
        for batch in Batches(sized, ROWS_PER_PIECE):
            rows = sum(run.seen.row_count for run in batch)
            yield Job(set(batch), rows, self._compare_keys(batch))

    def _jobs_to_judge(self, runs: Sequence[WatchedRun]) -> Iterator[Job]:
        """For runs that have incidents, or may have lost a row."""
        by_ref = {run.seen.ref: run for run in runs}
        rows = {run: max(run.seen.row_count, (run.saved or run.seen).row_count) for run in runs}
        for refs in read_together((ref, rows[run]) for ref, run in by_ref.items()):
            group = [by_ref[ref] for ref in refs]
            steps = self._judge_together(group) if len(group) > 1 else self._judge(group)
            yield Job(set(group), sum(map(rows.__getitem__, group)), steps)

    def _judge_together(self, group: list[WatchedRun]) -> Iterator[Step]:
        """One attempt. Each run that it leaves gets a job, so that no run can hide another."""
        try:
            yield from self._judge(group)
        except ENDS_THE_POLL:
            raise
        except Exception:
            pass  # It comes again in the job of the run that is to blame.
        for run in group:
            yield from self._jobs_to_judge([run])

    def _judge(self, group: list[WatchedRun]) -> Iterator[Step]:
        """Takes each run out of the `group` once its verdict is stored."""
        runs = {run.id: run for run in group}
        reported = {run.id: load_reported(self._store, run.seen.ref) for run in group}
        with self._database.reading() as source:
            stamps = stamps_of(source, group)
            cases = yield from self._read_cases(source, runs, reported)
            if any(case and case.difference.needs_evidence for case in cases.values()):
                check_database(source, group[0].bookmarks)
        findings, lives = Findings(), {}
        for key, case in cases.items():
            if case is None:
                continue  # Deleted just now. The next poll will see that.
            check_rows(case)
            run, verdict = runs[key], reported[key].judge(case)
            yield None
            handover = self._handover(case, verdict, reported[key])
            unfinished = self.watchlist.unfinished(run)
            findings.absorb((yield from handover.transactions(self._store, run.seen, unfinished)))
            if case.surroundings.depend_on_other_runs:
                stamps.pop(key, None)
            lives[run] = handover.now + self._stamp_life(handover)
        yield findings
        for run, valid_until in lives.items():
            run.stamp, run.stamp_valid_until, run.turns_passed = stamps.get(run.id), valid_until, 0
        group[:] = (run for run in group if run.id not in cases)

    def _read_cases(
        self, source: Source, runs: Mapping[int, WatchedRun], reported: Mapping[int, Reported]
    ) -> Steps[dict[int, Case | None]]:
        def recollect(key: int, rows: Rows) -> Recollection | None:
            return self.watchlist.recollect(runs[key], rows)

        refs = [run.seen.ref for run in runs.values()]
        updated = (key for key, run in runs.items() if run.need is Need.UPDATE)
        settled = {key: {*reported[key].missing, *reported[key].excused} for key in updated}
        if len(refs) > 1:
            return (yield from self._reader.read_cases(source, refs, recollect, settled))
        case = yield from self._reader.read_case(source, refs[0], recollect, settled)
        return {refs[0].id: case}

    def _handover(self, case: Case, verdict: Verdict, reported: Reported) -> Handover:
        settings, now = self._settings, utc_now()
        expired = self._expired(case.run.ref, verdict, reported)
        changes = reconcile(case, verdict, reported, expired, settings.suspected_expiry, now)
        classes = self._chooser.in_flight.trigger_classes
        return Handover(case, reported, changes, now, settings.stalled_after, classes)

    def _compare_keys(self, changed: Sequence[WatchedRun]) -> Iterator[Step]:
        """The job for many small runs at once. It starts another for each that may lack a row."""
        left = {run.id: run for run in changed}
        with self._database.reading() as source:
            for ids in (batches := Batches(((run.id, 0) for run in changed), ROWS_PER_PIECE)):
                try:
                    yield from self._screen(source, left, [key for key in ids if key in left])
                except OverLimitError as error:
                    if not batches.split(error) and ids[0] in left:
                        # That reads it in pieces.
                        yield from self._jobs_to_judge([left.pop(ids[0])])

    def _screen(
        self, source: Source, left: dict[int, WatchedRun], ids: list[int]
    ) -> Iterator[Step]:
        """Takes each run out of `left` as it is saved, or gets a job of its own."""
        rows = read_rows(source, ids, Detail.STATES) if ids else {}
        suspects, to_screen, expansions = [], [], {}
        for key, packed in rows.items():
            run = left[key]
            current = unpack_rows(packed.text) if run.saved else {}
            recollection = self.watchlist.recollect(run, current)
            difference = compare(recollection.rows if recollection else {}, current)
            expansions[key] = len(difference.expanded)
            has_same_keys = recollection and recollection.rows.keys() == current.keys()
            is_as_before = has_same_keys and run.seen.state in ACTIVE_RUN
            needs_screening = run.need is Need.SCREENING or not is_as_before
            has_many_versions = len(packed.versions) > FEW_VERSIONS
            if difference.needs_evidence or (needs_screening and has_many_versions):
                suspects.append(left.pop(key))
            elif needs_screening:
                to_screen.append(key)
        yield from self._jobs_to_judge(suspects)
        if to_screen:
            screenings = yield from self._reader.screen(source, read_runs(source, to_screen), rows)
            lacking = [left.pop(key) for key, each in screenings.items() if each.may_lack_rows]
            yield from self._jobs_to_judge(lacking)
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
        for run in watchlist.runs.values():
            is_left = run.is_waiting or run.has_logged_a_new_row
            if is_left and run.saved and not run.saved.is_unfinished:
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
