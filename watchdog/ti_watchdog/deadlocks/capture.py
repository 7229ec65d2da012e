"""Gathers one poll's deadlocks from every source, so that each becomes one incident."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

from ti_watchdog.checks import Findings, Readings, StoredState
from ti_watchdog.deadlocks import metrics
from ti_watchdog.deadlocks.evidence import LockWait
from ti_watchdog.deadlocks.explain.incidents import explain
from ti_watchdog.deadlocks.identity import report_id
from ti_watchdog.deadlocks.progress import CaptureProgress
from ti_watchdog.deadlocks.report import Report
from ti_watchdog.deadlocks.sources.source import ReportSource, ServerFacts
from ti_watchdog.timestamps import utc_now

CHECK = "deadlocks"
SAVED_PROGRESS = "ledger"
ROUNDING = timedelta(seconds=2)
INCIDENTS_PER_BATCH = 100


@dataclass
class Capture:
    store: StoredState
    server: ServerFacts
    is_airflow_2: bool | None
    started_at: datetime | None
    """By the server's clock. None in the first poll, all of whose finds happened before."""
    lock_waits: list[LockWait]
    captured: int = 0
    findings: Findings = field(default_factory=Findings)

    def __post_init__(self) -> None:
        self._saved = self.store.saved(CHECK, SAVED_PROGRESS)
        self.progress = CaptureProgress(**deepcopy(self._saved) or {})

    def read(self, source: ReportSource) -> Iterator[Findings]:
        """It yields only to keep a long read in bounds. `take_findings` gives the rest."""
        for reports in source.read(self.progress):
            for report in reports:
                self._add(report, source.name)
            if len(self.findings.incidents) >= INCIDENTS_PER_BATCH:
                yield self.take_findings()

    def settle(self, most_ahead: int | None) -> None:
        if uncaptured := self.progress.settle(most_ahead):
            self.findings.counts[metrics.UNCAPTURED, ()] += uncaptured

    def take_findings(self) -> Findings:
        findings, self.findings = self.findings, Findings()
        if (progress := asdict(self.progress)) != self._saved:
            findings.save[SAVED_PROGRESS] = self._saved = progress
        return findings

    def _is_before_start(self, report: Report) -> bool:
        """Such a deadlock must page nobody. A log file that is mounted late may hold many."""
        if self.started_at is None:
            return True
        moment = report.moment(self.server.zone)
        return moment is not None and moment < self.started_at - ROUNDING

    def _add(self, report: Report, source: str) -> None:
        identity = report_id(report)
        if (
            identity in self.progress.recent_ids
            or any(identity == incident.id for incident in self.findings.incidents[-200:])
            or self.store.get(identity)
        ):
            return
        is_elsewhere = self.server.is_elsewhere(report)
        if self.server.counts_elsewhere or not is_elsewhere:
            self.captured += 1
            self.progress.captured(self.server.now)
        before_start = self._is_before_start(report)
        if is_elsewhere:
            self.progress.note_elsewhere(identity)
            self.findings.counts[metrics.OTHER_SCHEMAS, ()] += not before_start
            return
        incident = explain(report, utc_now(), source, self.server.zone, self.is_airflow_2)
        incident.evidence["before_start"] = before_start
        incident.evidence["lock_waits"] = self.lock_waits
        self.findings.incidents.append(incident)
        labels = (incident.evidence["table"] or "unknown", incident.evidence["signature"])
        # Adding 0 creates the series, so that the next such deadlock shows as an increase.
        self.findings.counts[metrics.REPORTS, labels] += not before_start


class SourceHealth:
    """A source that fails is logged once for each cause, and the others go on."""

    def __init__(self) -> None:
        self._errors: dict[str, str] = {}

    def is_up(self, name: str) -> bool:
        return name not in self._errors

    def succeeded(self, name: str) -> None:
        self._errors.pop(name, None)

    def failed(self, name: str, message: str, capture: Capture) -> None:
        if self._errors.get(name) != message:
            fields = {"source": name, "error": message, "hint": "see ti-watchdog doctor"}
            capture.findings.events.append(("deadlock_source_failing", fields))
        self._errors[name] = message

    def read_file(self, source: ReportSource, path: Path, capture: Capture) -> Iterator[Findings]:
        try:
            yield from capture.read(source)
            self.succeeded(source.name)
        except OSError as error:
            self.failed(source.name, f"{path}: {error.strerror}", capture)

    def readings(self, in_use: Mapping[str, bool]) -> Readings:
        return {
            metrics.SOURCE_UP: {(name,): on and self.is_up(name) for name, on in in_use.items()}
        }
