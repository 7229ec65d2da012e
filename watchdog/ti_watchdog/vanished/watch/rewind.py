"""Notices a database that shows an earlier time than it did: a restore, or a lagging replica."""

from datetime import timedelta

from ti_watchdog.errors import DatabaseError
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.memory import has_gone_back
from ti_watchdog.vanished.read.bookmarks import Bookmarks, sign_of_rewind

# More than the clocks of two schedulers can differ while Airflow still works.
UPDATE_TOLERANCE = timedelta(seconds=30)


class RewindError(DatabaseError):
    """The memory witness would accuse this database wrongly. The message names the sign."""


def check_database(snapshot: Snapshot, bookmarks: Bookmarks) -> None:
    """Needed in each snapshot that accuses: it may be on a new connection, to another server."""
    if sign := sign_of_rewind(snapshot, bookmarks):
        raise RewindError(sign)


def check_run(updated_before: str | None, updated_now: str | None) -> None:
    if not updated_before or not updated_now or updated_now >= updated_before:
        return
    if as_utc(updated_now) < as_utc(updated_before) - UPDATE_TOLERANCE:
        raise RewindError("a run's last update has moved back")


def check_rows(case: Case) -> None:
    if case.recollection and has_gone_back(case.recollection, case.difference, case.rows):
        raise RewindError("a task instance has returned to an earlier try")
