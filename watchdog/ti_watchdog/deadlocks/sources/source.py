"""What a source of deadlock reports and the server behind it must offer, on any database."""

from collections.abc import Iterator
from datetime import datetime, tzinfo
from typing import Protocol

from ti_watchdog.deadlocks.progress import CaptureProgress
from ti_watchdog.deadlocks.report import Report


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
