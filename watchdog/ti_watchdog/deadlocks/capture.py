"""What the polls of both servers share: each deadlock becomes one incident, from whichever source.

The server's own count is held against the reports that were seen, so that none is missed silently.
"""

import time
from collections.abc import Generator, Iterator, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta, tzinfo
from pathlib import Path
from typing import Any, Protocol

from ti_watchdog.checks import Findings, Readings, StoredState
from ti_watchdog.deadlocks import metrics
from ti_watchdog.deadlocks.evidence import LockWait
from ti_watchdog.deadlocks.explain import explain
from ti_watchdog.deadlocks.report import Report, report_id
from ti_watchdog.deadlocks.sql.shape import ARCHIVE
from ti_watchdog.timestamps import utc_now

RECENT_IDS = 100
# The status text rounds a deadlock's time down to the second.
SAME_MOMENT_SECONDS = 1.1

CHECK = "deadlocks"
SAVED_PROGRESS = "ledger"
ROUNDING = timedelta(seconds=2)
INCIDENTS_PER_BATCH = 100

# A look can hold up the server's locking, so looks may take a tenth of the time.
REST_PER_BUSY_SECOND = 9
# Looking ends this long before the next poll, which would otherwise be skipped.
HANDOVER_SECONDS = 0.05


@dataclass(slots=True)
class CaptureProgress:
    """How far each source has been read, and how many counted deadlocks still lack a report.

    It is saved under these field names, so they are part of the state format.
    """

    server_count: int | None = None
    owed: int = 0
    """Counted by the server in this poll, less the reports seen. A report may come first."""
    overdue: int = 0
    """Still owed from the poll before. A log file gets that long to catch up."""
    status_id: str | None = None
    """The status text shows it until the next deadlock, which may be after retention drops it."""
    recent_ids: list[str] = field(default_factory=list)
    """Of other schemas' deadlocks, which the store does not hold."""
    unmatched_times: list[float] = field(default_factory=list)
    """Of deadlocks seen in the status text whose headings are yet to be seen in the log."""
    log_table_read_until: str | None = None
    log_file_position: list[Any] | None = None
    """The inode, the offset and the fingerprint of a `Position`, in that order."""
    log_series: dict[str, list[Any]] = field(default_factory=dict)
    """By file name: the same three, and when the file had last been changed."""
    log_series_done_until: int | None = None
    """A file that is not listed there, and was last changed by then, has been read."""
    captured_at: float = 0.0
    """When a report was last seen, by the server's clock."""

    def count(self, server_count: int) -> int:
        """Take the server's count, and return how many deadlocks are new."""
        before, self.server_count = self.server_count, server_count
        if before is None:
            return 0
        # A restarted server counts from 0.
        new = server_count - before if server_count >= before else server_count
        self.owed += new
        return new

    def captured(self, now: datetime) -> None:
        self.captured_at = now.timestamp()
        if self.overdue:
            self.overdue -= 1
        else:
            self.owed -= 1

    def settle(self, most_ahead: int | None) -> int:
        """End a poll, and return how many deadlocks are now given up on.

        Of the reports that the server has not counted yet, `most_ahead` may still be. None is all.
        """
        uncaptured, self.overdue = self.overdue, max(self.owed, 0)
        self.owed = min(self.owed if most_ahead is None else max(self.owed, -most_ahead), 0)
        return uncaptured

    def note_elsewhere(self, report_id: str) -> None:
        self.recent_ids = [*self.recent_ids, report_id][-RECENT_IDS:]

    def expect_headings(self, occurred_at: datetime) -> None:
        self.unmatched_times = [*self.unmatched_times[-1:], occurred_at.timestamp()]

    def claim_headings(self, logged_at: datetime) -> bool:
        """Whether headings logged at this time are those of a deadlock seen in the status text."""
        for seen in reversed(self.unmatched_times):
            if 0 <= logged_at.timestamp() - seen < SAME_MOMENT_SECONDS:
                self.unmatched_times.remove(seen)
                return True
        return False


class ReportSource(Protocol):
    @property
    def name(self) -> str:
        """One of `metrics.SOURCES`."""

    def read(self, progress: CaptureProgress) -> Iterator[list[Report]]:
        """The reports that are new, oldest first, in batches that fit in memory.

        It moves `progress` on before each batch, and the two are stored together.
        It may raise `OSError` and `DatabaseError`.
        """


class ServerFacts(Protocol):
    @property
    def now(self) -> datetime: ...

    @property
    def zone(self) -> tzinfo:
        """That of the times in its reports."""

    @property
    def counts_elsewhere(self) -> bool:
        """Whether its count includes the deadlocks of other applications."""

    def is_elsewhere(self, report: Report) -> bool:
        """Whether the deadlock is known to be in a schema or database other than Airflow's."""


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
        table = incident.evidence["table"] or "unknown"
        # Each run of `db clean` makes archive tables with new names.
        labels = (ARCHIVE if table.startswith(ARCHIVE) else table, incident.evidence["signature"])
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


def rest(interval: float, busy: float, deadline: float) -> Generator[Findings, None, bool]:
    """Wait for the next look. Returns False at once if that would end after the deadline."""
    seconds = max(interval, busy * REST_PER_BUSY_SECOND)
    if time.monotonic() + seconds + busy > deadline:
        return False
    # A long rest is taken in parts, so that the daemon can stop meanwhile.
    for _ in range(int(seconds)):
        time.sleep(1)
        yield Findings()
    time.sleep(seconds % 1)
    return True
