"""The daemon's periodic audit. It queues damaged runs for the poll, which owns their incidents."""

import time
from collections import Counter
from collections.abc import Iterator

from ti_watchdog.checks import Findings, StoredState
from ti_watchdog.config.settings import Settings
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.timestamps import utc_now
from ti_watchdog.vanished.audit.scan import Step, audit
from ti_watchdog.vanished.catch_up import CatchUp
from ti_watchdog.vanished.damaged_runs import DamagedRunQueue
from ti_watchdog.vanished.metrics import EXPLAINED, LAST_AUDIT, UNJUDGED
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.read.runs import required_tables
from ti_watchdog.vanished.terms import Removal
from ti_watchdog.vanished.watch.saved import load_reported

CHECK_NAME = "audit"
CLEANED_KEY = "cleaned"
# Of each poll interval, so that an audit never takes a whole core of the server.
SHARE_OF_TIME = 0.25


class AuditCheck:
    def __init__(
        self,
        database: MetadataDatabase,
        settings: Settings,
        reader: CaseReader,
        damaged_runs: DamagedRunQueue,
        catch_up: CatchUp,
    ) -> None:
        self._database = database
        self._settings = settings
        self._reader = reader
        self._damaged_runs = damaged_runs
        self._catch_up = catch_up
        self._begun_in = 0
        self._steps: Iterator[Step] | None = None
        self._due_at = 0.0
        self._is_unannounced = False
        self._unjudged: Counter[str] = Counter()
        self._last_unjudged: Counter[str] = Counter()
        self._cleaned: dict[str, int] = {}

    def poll(self, store: StoredState) -> Iterator[Findings]:
        """Go on with the audit for a slice of time. An error starts it afresh at the next poll."""
        yield from self._announcement()
        steps, self._steps = self._steps, None
        if steps is None:
            # Also between audits, so that this check's state is as true as the others'.
            with self._database.snapshot() as snapshot:
                snapshot.schema.require(*required_tables(snapshot.schema))
            if time.monotonic() < self._due_at and not self._catch_up.needs_audit:
                return
            self._begun_in = self._catch_up.round
            since = snapshot.now - self._settings.vanished.audit_window
            steps = audit(self._database, self._reader, since)
            self._unjudged, self._cleaned = Counter(), {}
        deadline = time.monotonic() + self._settings.poll.interval.total_seconds() * SHARE_OF_TIME
        for step in steps:
            self._note(step, store)
            if time.monotonic() > deadline:
                self._steps = steps
                return
        yield self._conclusion(store)
        self._last_unjudged = self._unjudged
        self._due_at = time.monotonic() + self._settings.vanished.audit_interval.total_seconds()
        self._catch_up.audited(self._begun_in)
        self._is_unannounced = True
        yield from self._announcement()

    def _announcement(self) -> Iterator[Findings]:
        """Alerts take a finished audit to mean that its losses show in the metrics."""
        if self._is_unannounced and self._damaged_runs.is_empty:
            yield Findings(readings={LAST_AUDIT: {(): utc_now().timestamp()}})
            self._is_unannounced = False

    def _note(self, step: Step, store: StoredState) -> None:
        self._unjudged.update(reason for _, reason in step.unjudged)
        if step.judged:
            case, verdict = step.judged
            if verdict.losses and load_reported(store, case.run.ref).news_in(verdict, case):
                self._damaged_runs.add(case.run.ref.id)
            if cleaned := Counter(verdict.explained.values())[Removal.DB_CLEAN]:
                self._cleaned[case.run.ref.group] = cleaned

    def _conclusion(self, store: StoredState) -> Findings:
        findings = Findings(save={CLEANED_KEY: self._cleaned})
        counted = store.saved(CHECK_NAME, CLEANED_KEY) or {}
        findings.counts[EXPLAINED, (Removal.DB_CLEAN.value,)] = sum(
            max(rows - counted.get(run, 0), 0) for run, rows in self._cleaned.items()
        )
        findings.readings[UNJUDGED] = {(): self._unjudged.total()}
        if self._unjudged and self._unjudged != self._last_unjudged:
            details = {"reasons": dict(self._unjudged), "hint": "ti-watchdog audit names them"}
            findings.events.append(("runs_unjudged", details))
        return findings
