"""A poll's second step: from the chosen runs to the few that may have lost a row.

Each run costs a fingerprint. Keys are read only where that has changed.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ti_watchdog.checks import Findings
from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.batches import LARGEST_BATCH, read_in_batches
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import iso
from ti_watchdog.vanished.detect.memory import compare, is_only_retries, may_have_expanded
from ti_watchdog.vanished.metrics import EXPLAINED
from ti_watchdog.vanished.model import ACTIVE_RUN, RunRef, unpack_rows
from ti_watchdog.vanished.read import runs
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.read.rows import Detail, PackedRows, read_rows
from ti_watchdog.vanished.read.runs import Glance
from ti_watchdog.vanished.terms import Removal
from ti_watchdog.vanished.watch import rewind, saved
from ti_watchdog.vanished.watch.choose import ChosenRuns
from ti_watchdog.vanished.watch.saved import WatchedRun
from ti_watchdog.vanished.watch.watchlist import Watchlist


class ToJudge(NamedTuple):
    run: WatchedRun
    is_routine: bool
    """Nothing points to a new loss: only its incidents may need an update."""


class Deleted(NamedTuple):
    """A run that has incidents, and is gone."""

    run: RunRef


class Sieve:
    def __init__(
        self,
        database: MetadataDatabase,
        reader: CaseReader,
        watchlist: Watchlist,
        chosen: ChosenRuns,
        failures: dict[int, Exception],
    ) -> None:
        """A run that is too large to read goes into `failures`, and the others go on."""
        self._database = database
        self._reader = reader
        self._watchlist = watchlist
        self._chosen = chosen
        self._failures = failures
        self._changed: list[WatchedRun] = []
        self._due: list[WatchedRun] = []

    def sift(self) -> Iterator[Findings | ToJudge | Deleted]:
        """The findings save what was seen of the runs that need nothing more."""
        for ids, (glances, now) in read_in_batches(
            self._database, self._chosen.ids, _read_glances, self._too_large, LARGEST_BATCH
        ):
            yield from self._deleted(ids, glances)
            findings = Findings()
            for glance in glances.values():
                self._sort_by_fingerprint(glance, now, findings)
            yield findings
        for batch, (rows, now) in read_in_batches(
            self._database, self._changed, _read_keys, lambda run: self._too_large(run.ref.id)
        ):
            findings, suspects = self._sort_by_keys(batch, rows, now)
            yield findings
            yield from (ToJudge(run, is_routine=False) for run in suspects)
        yield from (ToJudge(run, is_routine=not run.has_suspicion) for run in self._due)

    def _deleted(
        self, ids: Sequence[int], glances: Mapping[int, Glance]
    ) -> Iterator[Findings | Deleted]:
        deleted = [
            before
            for run in ids
            if (before := self._watchlist.runs.get(run)) and not _is_same(before, glances.get(run))
        ]
        if not deleted:
            return
        with self._database.snapshot() as snapshot:
            rewind.check_database(snapshot, self._chosen.bookmarks)
            dags = runs.known_dags(snapshot, {run.ref.dag_id for run in deleted})
        findings = Findings()
        for run in deleted:
            namesake = glances.get(run.ref.id)
            if run.is_followed and namesake and namesake.ref == run.ref:
                # Before Airflow 3.2 a clear looks the same as a namesake, so let the rows decide.
                saved.discard_rows(findings, run._replace(incarnation=namesake.incarnation))
                continue
            if run.is_followed:
                yield Deleted(run.ref)
            removal = Removal.RUN_DELETED if run.ref.dag_id in dags else Removal.DAG_DELETED
            findings.counts[EXPLAINED, (removal.value,)] += run.row_count
            saved.discard_run(findings, run.ref)
            saved.save_excused(findings, run.ref, set())
        yield findings

    def _sort_by_fingerprint(self, glance: Glance, now: str, findings: Findings) -> None:
        chosen, ref = self._chosen, glance.ref
        run = WatchedRun(
            ref=ref,
            incarnation=glance.incarnation,
            state=glance.state,
            fingerprint=glance.fingerprint,
            in_flight=chosen.in_flight.get(ref.name, ""),
            seen_at=now,
            updated_at=glance.updated_at,
        )
        if (before := self._watchlist.runs.get(ref.id)) is None:
            self._changed.append(run)
            return
        rewind.check_run(before.updated_at, run.updated_at)
        if before.is_followed:
            run = run._replace(is_followed=True, has_suspicion=before.has_suspicion)
        has_same_keys = run.fingerprint == before.fingerprint or is_only_retries(
            before.fingerprint, run.fingerprint, chosen.new_ids.get(ref.name, ())
        )
        has_same_keys &= not may_have_expanded(before.in_flight, run.in_flight)
        has_ended = before.state in ACTIVE_RUN and run.state not in ACTIVE_RUN
        is_touched = run.state not in ACTIVE_RUN and (
            run.updated_at != before.updated_at or ref.id in chosen.named
        )
        has_moved_on = run.is_followed and (run.state != before.state or is_touched)
        if not has_same_keys or has_ended or ref.id in chosen.flagged:
            self._changed.append(run)
        elif has_moved_on or ref.id in chosen.followed_closely:
            self._due.append(run)
        elif (
            run.state != before.state
            or run.fingerprint != before.fingerprint
            or run.in_flight != before.in_flight
        ):
            saved.save_run(findings, run)

    def _sort_by_keys(
        self, batch: Sequence[WatchedRun], rows: Mapping[int, PackedRows], now: str
    ) -> tuple[Findings, list[WatchedRun]]:
        suspects, to_screen, expansions = [], [], {}
        for run in batch:
            recollection = self._watchlist.recollect(run)
            current = unpack_rows(rows[run.ref.id].text) if recollection else {}
            difference = compare(recollection.rows if recollection else {}, current)
            expansions[run.ref.id] = len(difference.expanded)
            if difference.needs_evidence or run.is_followed or run.ref.id in self._chosen.flagged:
                suspects.append(run)
            elif not (
                recollection
                and run.state in ACTIVE_RUN
                and recollection.rows.keys() == current.keys()
            ):
                to_screen.append(run.ref.id)
        may_lack_rows = self._screen(to_screen, rows)
        suspects += [run for run in batch if run.ref.id in may_lack_rows]
        findings = Findings()
        for run in set(batch) - set(suspects):
            if run.ref.id not in self._failures:
                packed = rows[run.ref.id]
                run = run._replace(fingerprint=packed.fingerprint, seen_at=now)
                saved.save_run_with_rows(findings, run, packed.text, packed.newest_update)
                findings.counts[EXPLAINED, (Removal.EXPANSION.value,)] += expansions[run.ref.id]
        return findings, suspects

    def _screen(self, ids: list[int], rows: Mapping[int, PackedRows]) -> set[int]:
        def read(snapshot: Snapshot, batch: Sequence[int]) -> list[int]:
            screenings = self._reader.screen(snapshot, runs.read_runs(snapshot, batch), rows)
            return [run for run, screening in screenings.items() if screening.may_lack_rows]

        batches = read_in_batches(self._database, ids, read, self._too_large, LARGEST_BATCH)
        return {run for _, flagged in batches for run in flagged}

    def _too_large(self, run: int) -> None:
        self._failures[run] = OverLimitError(
            f"the run with id {run} is too large for database.transaction_timeout or the server"
        )


def _is_same(before: WatchedRun, now: Glance | None) -> bool:
    return now is not None and (now.ref, now.incarnation) == (before.ref, before.incarnation)


def _read_glances(snapshot: Snapshot, ids: Sequence[int]) -> tuple[dict[int, Glance], str]:
    return {each.ref.id: each for each in runs.read_glances(snapshot, ids)}, iso(snapshot.now)


def _read_keys(
    snapshot: Snapshot, batch: Sequence[WatchedRun]
) -> tuple[dict[int, PackedRows], str]:
    return read_rows(snapshot, [run.ref.id for run in batch], Detail.STATES), iso(snapshot.now)
