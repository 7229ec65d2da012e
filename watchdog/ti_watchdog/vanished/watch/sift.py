"""One poll's walk over its runs: a fingerprint of each, keys where it changed, evidence rarely."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from ti_watchdog.checks import Findings, StoredState
from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import (
    DatabaseError,
    LockedError,
    OverLimitError,
    StateError,
    UnpermittedError,
    UnreachableError,
)
from ti_watchdog.metadb.batches import LARGEST_BATCH, LONE_TIMEOUTS_IN_A_ROW, read_in_batches
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import as_utc, iso, utc_now
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.memory import (
    compare,
    has_gone_back,
    is_only_retries,
    may_have_expanded,
)
from ti_watchdog.vanished.metrics import EXPLAINED
from ti_watchdog.vanished.model import ACTIVE_RUN, pack_rows, unpack_rows
from ti_watchdog.vanished.read import runs
from ti_watchdog.vanished.read.bookmarks import Bookmarks, sign_of_rewind
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.read.in_flight import NewId, RunName
from ti_watchdog.vanished.read.rows import Detail, PackedRows, read_rows
from ti_watchdog.vanished.reconcile import Casework, close_deleted_run
from ti_watchdog.vanished.terms import Removal
from ti_watchdog.vanished.watch import watchlist as memory
from ti_watchdog.vanished.watch.watchlist import Watched, Watchlist

# More than the clocks of two schedulers can differ while Airflow still works.
UPDATE_TOLERANCE = timedelta(seconds=30)
ENDS_THE_POLL = (UnreachableError, UnpermittedError, LockedError, StateError)


class RewindError(DatabaseError):
    """The database shows an earlier time than it did, so memory would accuse it wrongly."""


@dataclass(frozen=True, slots=True)
class Route:
    runs: list[int]
    in_flight: Mapping[RunName, str]
    new_ids: Mapping[RunName, Sequence[NewId]]
    followed_closely: set[int]
    referred: set[int]
    bookmarks: Bookmarks


class Patrol:
    def __init__(
        self,
        database: MetadataDatabase,
        settings: Settings,
        examiner: CaseReader,
        store: StoredState,
        watchlist: Watchlist,
        route: Route,
    ) -> None:
        self._database = database
        self._settings = settings
        self._examiner = examiner
        self._store = store
        self._watchlist = watchlist
        self._route = route
        self.failures: dict[int, Exception] = {}
        """Runs that could not be read. One of them must not blind us to the others."""

    def walk(self) -> Iterator[Findings]:
        changed: list[Watched] = []
        due: list[Watched] = []
        for ids, (pulses, now) in read_in_batches(
            self._database, self._route.runs, _read_pulses, self._too_large, LARGEST_BATCH
        ):
            yield from self._close_deleted(ids, pulses)
            findings = Findings()
            for pulse in pulses.values():
                self._sort(pulse, now, findings, changed, due)
            yield findings
        for batch, (rows, now) in read_in_batches(
            self._database, changed, _read_keys, lambda run: self._too_large(run.ref.id)
        ):
            findings, suspects = self._compare_and_screen(batch, rows, now)
            yield findings
            for run in suspects:
                yield from self._try_to_inspect(run, is_routine=False)
        for run in due:
            yield from self._try_to_inspect(run, is_routine=not run.has_suspicion)

    def _sort(
        self,
        pulse: runs.Pulse,
        now: str,
        kept: Findings,
        changed: list[Watched],
        due: list[Watched],
    ) -> None:
        before, name = self._watchlist.runs.get(pulse.ref.id), pulse.ref[1:]
        in_flight = self._route.in_flight.get(name, "")
        run = Watched(*pulse[:3], pulse.fingerprint, in_flight, now, pulse.updated_at)
        if before is None:
            changed.append(run)
            return
        if _has_moved_back(before.updated_at, run.updated_at):
            raise RewindError("a run's last update has moved back")
        if before.is_followed:
            run = run._replace(is_followed=True, has_suspicion=before.has_suspicion)
        has_same_keys = run.fingerprint == before.fingerprint or is_only_retries(
            before.fingerprint, run.fingerprint, self._route.new_ids.get(name, ())
        )
        has_same_keys &= not may_have_expanded(before.in_flight, in_flight)
        has_ended = before.state in ACTIVE_RUN and run.state not in ACTIVE_RUN
        is_referred = run.ref.id in self._route.referred and not run.is_followed
        has_moved_on = run.is_followed and run.state != before.state
        if not has_same_keys or has_ended or is_referred:
            changed.append(run)
        elif has_moved_on or run.ref.id in self._route.followed_closely:
            due.append(run)
        elif (run.state, run.fingerprint, in_flight) != (
            before.state,
            before.fingerprint,
            before.in_flight,
        ):
            memory.keep(kept, run)

    def _close_deleted(
        self, ids: Sequence[int], pulses: dict[int, runs.Pulse]
    ) -> Iterator[Findings]:
        deleted = [
            before
            for run in ids
            if (before := self._watchlist.runs.get(run))
            and (run not in pulses or pulses[run][:2] != before[:2])
        ]
        if not deleted:
            return
        with self._database.snapshot() as snapshot:
            self._check_for_rewind(snapshot)
            dags = runs.known_dags(snapshot, {run.ref.dag_id for run in deleted})
        findings = Findings()
        for run in deleted:
            if run.is_followed and run.ref.id in pulses and pulses[run.ref.id].ref == run.ref:
                # Before Airflow 3.2 a clear looks the same as a namesake, so let the rows decide.
                memory.forget_rows(
                    findings, run._replace(incarnation=pulses[run.ref.id].incarnation)
                )
                continue
            if run.is_followed:
                yield from close_deleted_run(self._store, run.ref)
            removal = Removal.RUN_DELETED if run.ref.dag_id in dags else Removal.DAG_DELETED
            findings.counts[EXPLAINED, (removal.value,)] += run.row_count
            memory.drop(findings, run.ref)
            memory.keep_excused(findings, run.ref, set())
        yield findings

    def _compare_and_screen(
        self, batch: Sequence[Watched], rows: dict[int, PackedRows], now: str
    ) -> tuple[Findings, list[Watched]]:
        suspects, to_screen, expansions = [], [], {}
        for run in batch:
            before = self._watchlist.runs.get(run.ref.id)
            recollection = before and self._watchlist.recollect(before, run.in_flight)
            current = unpack_rows(rows[run.ref.id].text) if recollection else {}
            difference = compare(recollection.rows if recollection else {}, current)
            expansions[run.ref.id] = len(difference.expanded)
            if difference.needs_inspection or run.is_followed or run.ref.id in self._route.referred:
                suspects.append(run)
            elif not (
                recollection
                and run.state in ACTIVE_RUN
                and recollection.rows.keys() == current.keys()
            ):
                to_screen.append(run.ref.id)
        flagged = self._screen(to_screen, rows)
        suspects += [run for run in batch if run.ref.id in flagged]
        findings = Findings()
        for run in set(batch) - set(suspects):
            if run.ref.id not in self.failures:
                packed = rows[run.ref.id]
                run = run._replace(fingerprint=packed.fingerprint, seen_at=now)
                memory.keep_rows(findings, run, packed.text, packed.newest_update)
                findings.counts[EXPLAINED, (Removal.EXPANSION.value,)] += expansions[run.ref.id]
        return findings, suspects

    def _screen(self, ids: list[int], rows: dict[int, PackedRows]) -> set[int]:
        def read(snapshot: Snapshot, batch: Sequence[int]) -> list[int]:
            screenings = self._examiner.screen(snapshot, runs.read_runs(snapshot, batch), rows)
            return [run for run, screening in screenings.items() if screening.may_lack_rows]

        batches = read_in_batches(self._database, ids, read, self._too_large, LARGEST_BATCH)
        return {run for _, flagged in batches for run in flagged}

    def _try_to_inspect(self, run: Watched, is_routine: bool) -> Iterator[Findings]:
        try:
            yield from self._inspect(run, is_routine)
        except (*ENDS_THE_POLL, RewindError):
            raise
        except Exception as error:
            self.failures[run.ref.id] = error
            timeouts = [each for each in self.failures.values() if isinstance(each, OverLimitError)]
            if len(timeouts) > LONE_TIMEOUTS_IN_A_ROW:
                raise

    def _inspect(self, run: Watched, is_routine: bool) -> Iterator[Findings]:
        before = self._watchlist.runs.get(run.ref.id)
        recollection = self._watchlist.recollect(before, run.in_flight) if before else None
        followed = self._watchlist.followed(run.ref)
        excused = self._watchlist.excused(run.ref)
        with self._database.snapshot() as snapshot:
            found = runs.read_runs(snapshot, [run.ref.id])
            if not found or found[0].ref != run.ref:
                return  # Deleted just now. The next poll will see that.
            settled = {*followed.missing, *excused} if is_routine else None
            case = self._examiner.inspect(snapshot, found[0], recollection, settled)
            if case.difference.needs_inspection:
                self._check_for_rewind(snapshot)
        if recollection and has_gone_back(recollection, case.difference, case.rows):
            raise RewindError("a task instance has returned to an earlier try")
        expiry = self._settings.vanished.suspected_expiry
        casework = Casework(self._store, case, followed, excused, expiry, utc_now())

        # If a crash comes between two batches, this much makes the next poll finish the work.
        findings = Findings()
        memory.keep(findings, (before or run)._replace(fingerprint="", is_followed=True))
        memory.keep_followed(findings, run.ref, replace(followed, progress="unfinished"))
        for batch in casework.batches():
            if findings.incidents:
                yield findings
                findings = Findings()
            findings.absorb(batch)
        findings.absorb(casework.closing())
        memory.keep_followed(findings, run.ref, casework.followed)
        if casework.excused != excused:
            memory.keep_excused(findings, run.ref, casework.excused)
        _keep_inspected(findings, run, case, casework)
        yield findings

    def _check_for_rewind(self, snapshot: Snapshot) -> None:
        """A later snapshot may be on a new connection, and so on another server."""
        if sign := sign_of_rewind(snapshot, self._route.bookmarks):
            raise RewindError(sign)

    def _too_large(self, run: int) -> None:
        self.failures[run] = OverLimitError(
            f"the run with id {run} is too large for database.transaction_timeout or the server"
        )


def _has_moved_back(before: str | None, now: str | None) -> bool:
    if not before or not now or now >= before:
        return False
    return as_utc(now) < as_utc(before) - UPDATE_TOLERANCE


def _read_pulses(snapshot: Snapshot, ids: Sequence[int]) -> tuple[dict[int, runs.Pulse], str]:
    return {pulse.ref.id: pulse for pulse in runs.read_pulses(snapshot, ids)}, iso(snapshot.now)


def _read_keys(snapshot: Snapshot, batch: Sequence[Watched]) -> tuple[dict[int, PackedRows], str]:
    return read_rows(snapshot, [run.ref.id for run in batch], Detail.STATES), iso(snapshot.now)


def _keep_inspected(findings: Findings, run: Watched, case: Case, casework: Casework) -> None:
    missing = casework.followed.missing
    run = run._replace(
        state=case.run.state,
        fingerprint=case.packed.fingerprint,
        seen_at=iso(case.now),
        is_followed=bool(missing),
        has_suspicion=any(each.suspected_since for each in missing.values()),
    )
    memory.keep_rows(findings, run, pack_rows(case.rows.items()), case.packed.newest_update)
