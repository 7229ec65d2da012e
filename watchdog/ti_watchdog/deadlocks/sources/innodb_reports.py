"""InnoDB's three sources of reports. Two of them can repeat what the status text showed."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from ti_watchdog.deadlocks import metrics
from ti_watchdog.deadlocks.identity import report_id
from ti_watchdog.deadlocks.progress import CaptureProgress
from ti_watchdog.deadlocks.report import Report
from ti_watchdog.deadlocks.sources.log_file import LogFile
from ti_watchdog.deadlocks.sources.server import Server, read_latest, read_log_table
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.timestamps import as_utc


@dataclass
class StatusText:
    name = metrics.STATUS
    database: MetadataDatabase
    server: Server
    seconds: float = 0.0
    """How long the server took to answer."""

    def read(self, progress: CaptureProgress) -> Iterator[list[Report]]:
        with self.database.reading(airflow_schema=False) as source:
            started = time.monotonic()
            report = read_latest(source)
            self.seconds = time.monotonic() - started
        if report is None or report_id(report) == progress.status_id:
            return
        progress.status_id = report_id(report)
        # With no state, the log is read from now on, and so this report's headings never are.
        if (moment := report.moment(self.server.zone)) and progress.log_table_read_until:
            progress.expect_headings(moment)
        yield [report]


@dataclass
class LogTable:
    """Read it after the status text: what is logged by `server.now` was offered there first."""

    name = metrics.LOG_TABLE
    database: MetadataDatabase
    server: Server

    def read(self, progress: CaptureProgress) -> Iterator[list[Report]]:
        after = as_utc(progress.log_table_read_until) or self.server.now
        reports = read_log_table(self.database, after, self.server.now)
        yield _not_in_status(reports, progress, self.server)


@dataclass
class ErrorLog:
    name = metrics.LOG_FILE
    file: LogFile
    server: Server

    def read(self, progress: CaptureProgress) -> Iterator[list[Report]]:
        for reports in self.file.follow(progress):
            yield _not_in_status(reports, progress, self.server)


def _not_in_status(
    reports: list[Report], progress: CaptureProgress, server: Server
) -> list[Report]:
    def was_in_status(report: Report) -> bool:
        if not report.is_headings_only:
            return report_id(report) == progress.status_id
        moment = report.moment(server.zone)
        return moment is not None and progress.claim_headings(moment)

    # Of several in one second, the status text showed the last.
    return [report for report in reversed(reports) if not was_in_status(report)][::-1]
