"""Puts the errors that libraries catch on their own threads into the daemon's log."""

import logging
import time
from pathlib import Path

from structlog.typing import FilteringBoundLogger

from ti_watchdog.delivery.trouble import REMINDER_SECONDS
from ti_watchdog.errors import describe_bug

WITH_THREADS = ("apscheduler", "waitress")
# Their errors reach a check, which reports them.
DRIVERS = ("sqlalchemy", "psycopg")


class LibraryLog(logging.Handler):
    """A library's own words are left out: they are not JSON, and may quote a request."""

    def __init__(self, log: FilteringBoundLogger) -> None:
        super().__init__(logging.ERROR)
        self._log = log
        self._logged_at: dict[str, float] = {}

    def attach(self) -> None:
        for library in (*WITH_THREADS, *DRIVERS):
            logging.getLogger(library).addHandler(logging.NullHandler())
        for library in WITH_THREADS:
            logging.getLogger(library).addHandler(self)

    def detach(self) -> None:
        for library in WITH_THREADS:
            logging.getLogger(library).removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        cause = f"error at {Path(record.pathname).name}:{record.lineno}"
        cause = describe_bug(error) if isinstance(error, Exception) else cause
        now = time.monotonic()
        if cause not in self._logged_at or now - self._logged_at[cause] >= REMINDER_SECONDS:
            self._logged_at[cause] = now
            self._log.error("library_error", library=record.name.partition(".")[0], error=cause)
