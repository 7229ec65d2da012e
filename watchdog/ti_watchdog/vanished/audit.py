"""Looks for lost rows in past runs, which no poll has seen whole: by structure and residue alone.

The command reports what it finds. The daemon flags such runs for the poll, which owns incidents.
"""

import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from ti_watchdog.checks import Findings, StoredState
from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import InterruptedReadError, OverLimitError
from ti_watchdog.incident import Confidence
from ti_watchdog.metadb.batches import LARGEST_BATCH, Batches, Steps
from ti_watchdog.metadb.dag_runs import RunRef, read_runs, runs_in_window
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import utc_now
from ti_watchdog.vanished.check import CatchUp
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.judge import Verdict, judge
from ti_watchdog.vanished.evidence import LossIncident, Outcome, Removal, RunGraph
from ti_watchdog.vanished.metrics import EXPLAINED, LAST_AUDIT, UNJUDGED
from ti_watchdog.vanished.read.cases import CaseReader, read_together
from ti_watchdog.vanished.read.rows import (
    ROWS_PER_PIECE,
    Detail,
    count_rows,
    joined,
    pieces_of_run,
    read_rows,
    why_unread,
)
from ti_watchdog.vanished.read.runs import required_tables
from ti_watchdog.vanished.read.screening import Screening
from ti_watchdog.vanished.report.aftermath import Aftermath
from ti_watchdog.vanished.report.incidents import IncidentWriter
from ti_watchdog.vanished.watch.run import load_reported, load_unread

# Only the keys of these are read.
ROWS_PER_BATCH = 2 * ROWS_PER_PIECE

MOST_GRAPHS = 500

CHECK_NAME = "audit"
CLEANED_KEY, UNJUDGED_KEY = "cleaned", "unjudged"
MOST_UNJUDGED_NAMED = 1000
# Of each poll interval, so that an audit never takes a whole core of the server.
SHARE_OF_TIME = 0.25


@dataclass(slots=True)
class Step:
    """What one step added to the audit."""

    runs_in_all: int
    runs: int = 0
    rows: int = 0
    unjudged: list[tuple[RunRef, str]] = field(default_factory=list)
    judged: tuple[Case, Verdict] | None = None
    left_to_the_caller: RunRef | None = None

    def add(self, case: Case | None) -> None:
        if case:
            self.judged = case, (verdict := judge(case))
            if verdict.unjudged:
                self.unjudged.append((case.run.ref, verdict.unjudged))


class Scan:
    """Of the runs that are active or ended after `since`, of wanted DAGs."""

    def __init__(
        self,
        database: MetadataDatabase,
        reader: CaseReader,
        since: datetime | None,
        is_wanted: Callable[[str], bool] = lambda dag_id: True,
        judges_large_runs: bool = True,
    ) -> None:
        self._database = database
        self._reader = reader
        self._since = since
        self._is_wanted = is_wanted
        self._judges_large_runs = judges_large_runs
        self._next_id: int | None = 0
        self._by_dag: dict[str, array[int]] = {}
        self._ids = array("q")
        self._done = 0

    def steps(self) -> Iterator[Step]:
        """After an error, a new call goes on from the batch of runs that was under way."""
        for step in self._steps():
            yield step or Step(len(self._ids))

    def _steps(self) -> Iterator[Step | None]:
        yield from self._list_the_runs()
        while ids := self._ids[self._done : self._done + LARGEST_BATCH]:
            counts = yield from self._count_rows(list(ids))
            sized = ((run, counts.get(run, 0)) for run in ids)
            for batch in (batches := Batches(sized, ROWS_PER_BATCH)):
                step = Step(len(self._ids), len(batch), sum(counts.get(run, 0) for run in batch))
                try:
                    screenings = yield from self._screen(batch, counts)
                except OverLimitError as error:
                    if batches.split(error):
                        continue
                    screenings, step.unjudged = {}, self._named(batch, error)
                suspects = []
                for run, screening in screenings.items():
                    if screening.may_lack_rows:
                        suspects.append((run, counts.get(run.id, 0)))
                    elif screening.unjudged:
                        step.unjudged.append((run, screening.unjudged))
                for group in read_together(suspects):
                    yield from self._judge(group, counts)
                self._done += len(batch)
                yield step

    def _list_the_runs(self) -> Steps[None]:
        while self._next_id is not None:
            with self._reading() as source:
                found, self._next_id = runs_in_window(source, self._since, self._next_id)
            for run_id, dag_id in found:
                self._by_dag.setdefault(dag_id, array("q")).append(run_id)
            yield
        # DAG by DAG, so that each structure is read once and the server's index pages are reused.
        for dag_id in sorted(filter(self._is_wanted, self._by_dag)):
            self._ids += self._by_dag.pop(dag_id)
        self._by_dag.clear()

    def _count_rows(self, ids: list[int]) -> Steps[dict[int, int]]:
        counts: dict[int, int] = {}
        for batch in (batches := Batches(((run, 0) for run in ids), 0)):
            try:
                with self._reading() as source:
                    counts |= count_rows(source, batch)
            except OverLimitError as error:
                if not batches.split(error):
                    counts[batch[0]] = ROWS_PER_BATCH + 1  # Too many to count, so it goes alone.
            yield
        return counts

    def _screen(self, ids: list[int], counts: dict[int, int]) -> Steps[dict[RunRef, Screening]]:
        with self._reading() as source:
            found = read_runs(source, ids)
            if len(found) == 1:
                run, pieces = found[0].ref, []
                self._reader.require_room_for(count := counts.get(run.id, 0))
                for piece in pieces_of_run(source, run, count, Detail.KEYS):
                    pieces.append(piece)
                    yield
                rows = {run.id: joined(pieces)}
            else:
                rows = read_rows(source, ids, Detail.KEYS)
            screenings = yield from self._reader.screen(source, found, rows)
        return {run.ref: screenings[run.ref.id] for run in found}

    def _judge(self, runs: list[RunRef], counts: dict[int, int]) -> Iterator[Step | None]:
        cases: dict[int, Case | None] = {}
        if len(runs) > 1:
            with suppress(OverLimitError), self._reading() as source:  # Then each is read alone.
                cases = yield from self._reader.read_cases(source, runs)
        for run in runs:
            step = Step(len(self._ids))
            if run.id in cases:
                step.add(cases.pop(run.id))
            elif counts.get(run.id, 0) > ROWS_PER_PIECE and not self._judges_large_runs:
                step.left_to_the_caller = run
            else:
                try:
                    with self._reading() as source:
                        step.add((yield from self._reader.read_case(source, run)))
                except OverLimitError as error:
                    step.unjudged.append((run, why_unread(error)))
            yield step

    def _named(self, ids: list[int], error: OverLimitError) -> list[tuple[RunRef, str]]:
        with self._reading() as source:
            return [(run.ref, why_unread(error)) for run in read_runs(source, ids)]

    @contextmanager
    def _reading(self) -> Iterator[Source]:
        with self._database.reading() as source:
            source.schema.require(*required_tables(source.schema))
            yield source


class LossAudit:
    """A whole audit as a stream of incidents, with the totals that it adds up on the way."""

    def __init__(self, keep_graphs: bool) -> None:
        self._keep_graphs = keep_graphs
        self.runs = 0
        self.rows = 0
        self.lost: Counter[tuple[str, str, Confidence]] = Counter()
        """By DAG, outcome and confidence."""
        self.damaged_runs: Counter[tuple[str, str, Confidence]] = Counter()
        self.explained: Counter[str] = Counter()
        self.unjudged: defaultdict[str, list[RunRef]] = defaultdict(list)
        self.graphs: dict[str, RunGraph] = {}

    @property
    def confirmed(self) -> int:
        return sum(count for key, count in self.lost.items() if key[-1] is Confidence.CONFIRMED)

    @property
    def records_only(self) -> int:
        """How many of the confirmed had finished their work."""
        wanted = Outcome.RECORD_ONLY, Confidence.CONFIRMED
        return sum(count for key, count in self.lost.items() if key[1:] == wanted)

    def incidents(
        self,
        database: MetadataDatabase,
        settings: Settings,
        since: datetime | None,
        is_wanted: Callable[[str], bool] = lambda dag_id: True,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Iterator[LossIncident]:
        for step in Scan(database, CaseReader(settings), since, is_wanted).steps():
            self.runs += step.runs
            self.rows += step.rows
            for run, reason in step.unjudged:
                self.unjudged[reason].append(run)
            if step.judged:
                yield from self._add_verdict(*step.judged)
            on_progress(self.runs, step.runs_in_all)

    def _add_verdict(self, case: Case, verdict: Verdict) -> Iterator[LossIncident]:
        self.explained.update(removal.value for removal in verdict.explained.values())
        missing = {loss.key: case.lost_only_its_record(loss.key) for loss in verdict.losses}
        undone = {key.task_id for key, is_record_only in missing.items() if not is_record_only}
        aftermath = Aftermath(case, missing, undone)
        writer = IncidentWriter(aftermath, utc_now(), missing, back={})
        if missing and self._keep_graphs and len(self.graphs) < MOST_GRAPHS:
            self.graphs[case.run.ref.group] = aftermath.graph()
        totals = Counter(
            (case.run.ref.dag_id, writer.outcome(loss.key).value, loss.confidence)
            for loss in verdict.losses
        )
        self.lost.update(totals)
        self.damaged_runs.update(totals.keys())
        return map(writer.opened, verdict.losses)


class Unjudged(NamedTuple):
    """Runs in which a loss would not be found. Saved as a list, so part of the state format."""

    total: int
    named: list[tuple[str, str, str]]
    """The newest, each as its DAG, its run id and the reason."""


def load_unjudged(store: StoredState, has_audit: bool) -> Unjudged:
    """Those that the polls cannot read, and those that the last audit could not judge."""
    saved = store.saved(CHECK_NAME, UNJUDGED_KEY) if has_audit else None
    total, audited = saved or (0, [])
    reasons = {(run["dag_id"], run["run_id"]): run["reason"] for run in load_unread(store)}
    reasons |= {(dag_id, run_id): reason for dag_id, run_id, reason in audited}
    return Unjudged(
        total - len(audited) + len(reasons), [(*run, why) for run, why in reasons.items()]
    )


class AuditCheck:
    def __init__(
        self,
        database: MetadataDatabase,
        settings: Settings,
        reader: CaseReader,
        catch_up: CatchUp,
    ) -> None:
        self._database = database
        self._settings = settings
        self._reader = reader
        self._catch_up = catch_up
        self._begun_in = 0
        self._scan: Scan | None = None
        self._steps: Iterator[Step] | None = None
        self._due_at = 0.0
        self._is_unannounced = False
        self._unjudged: dict[RunRef, str] = {}
        self._last_unjudged: Counter[str] = Counter()
        self._cleaned: dict[str, int] = {}

    def poll(self, store: StoredState) -> Iterator[Findings]:
        """Go on with the audit for a slice of time. After an error the next poll resumes it."""
        yield from self._announcement()
        deadline = time.monotonic() + self._settings.poll.interval.total_seconds() * SHARE_OF_TIME
        # Also between audits, so that this check's state is as true as the others'.
        with self._database.reading() as source:
            source.schema.require(*required_tables(source.schema))
            if self._scan is None or self._begun_in != self._catch_up.round:
                if time.monotonic() < self._due_at and not self._catch_up.needs_audit:
                    return
                self._scan, self._steps = self._new_scan(source.now), None
            steps, self._steps = self._steps or self._scan.steps(), None
            try:
                for step in steps:
                    self._note(step, store)
                    if time.monotonic() > deadline:
                        self._steps = steps
                        return
            except InterruptedReadError:
                return
        yield self._conclusion(store)
        self._scan, self._last_unjudged = None, Counter(self._unjudged.values())
        self._due_at = time.monotonic() + self._settings.vanished.audit_interval.total_seconds()
        self._catch_up.audited(self._begun_in)
        self._is_unannounced = True
        yield from self._announcement()

    def _new_scan(self, now: datetime) -> Scan:
        self._begun_in = self._catch_up.round
        self._unjudged, self._cleaned = {}, {}
        since = now - self._settings.vanished.audit_window
        # A poll may be reading the same large run, and two copies would double the memory.
        return Scan(self._database, self._reader, since, judges_large_runs=False)

    def _announcement(self) -> Iterator[Findings]:
        """Alerts take a finished audit to mean that its losses show in the metrics."""
        if self._is_unannounced and not self._catch_up.has_flagged_runs:
            yield Findings(readings={LAST_AUDIT: {(): utc_now().timestamp()}})
            self._is_unannounced = False

    def _note(self, step: Step, store: StoredState) -> None:
        self._unjudged |= dict(step.unjudged)
        if step.left_to_the_caller:
            self._catch_up.flag(step.left_to_the_caller.id)
        if step.judged:
            case, verdict = step.judged
            if verdict.losses and load_reported(store, case.run.ref).news_in(verdict, case):
                self._catch_up.flag(case.run.ref.id)
            if cleaned := Counter(verdict.explained.values())[Removal.DB_CLEAN]:
                self._cleaned[case.run.ref.group] = cleaned

    def _conclusion(self, store: StoredState) -> Findings:
        newest = sorted(self._unjudged.items(), reverse=True)[:MOST_UNJUDGED_NAMED]
        unjudged = Unjudged(len(self._unjudged), [(*run.name, why) for run, why in newest])
        findings = Findings(save={CLEANED_KEY: self._cleaned, UNJUDGED_KEY: unjudged})
        counted = store.saved(CHECK_NAME, CLEANED_KEY) or {}
        findings.counts[EXPLAINED, (Removal.DB_CLEAN.value,)] = sum(
            max(rows - counted.get(run, 0), 0) for run, rows in self._cleaned.items()
        )
        findings.readings[UNJUDGED] = {(): len(self._unjudged)}
        if self._unjudged and (reasons := Counter(self._unjudged.values())) != self._last_unjudged:
            details = {"reasons": dict(reasons), "hint": "ti-watchdog audit names them"}
            findings.events.append(("runs_unjudged", details))
        return findings
