"""Which database the checks are reading.

An empty stand-in, in which all would seem well, must not pass for the one that was watched.
And two Airflows can give the same incident ids, so each message names the database that it is from.
"""

import hashlib
from datetime import datetime, timedelta
from typing import NamedTuple

from ti_watchdog.checks import Findings
from ti_watchdog.errors import DatabaseError, EmptyDatabaseError, NotAirflowError
from ti_watchdog.metadb.dag_runs import CLEAN_UP
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.jobs import SURELY_DEAD_AFTER, live_jobs
from ti_watchdog.metadb.source import Source
from ti_watchdog.store.store import Store
from ti_watchdog.timestamps import as_utc, iso, utc_now
from ti_watchdog.vanished.read.bookmarks import Dated, dated
from ti_watchdog.vanished.watch.run import load_bookmarks

LANDMARK_KEY = "landmark"
# Then it is taken to have come for good: soon if a scheduler works on it, and in the end anyway.
PATIENCE_WITH_A_SCHEDULER, PATIENCE = timedelta(hours=1), timedelta(days=1)
EMPTY = (
    "the database is empty, and is not the one that was watched: check the URL, "
    "or trigger a DAG run if it has come for good"
)

NEWEST = "SELECT (SELECT MAX(id) FROM dag_run), {entry}"
"""Each poll of each check, and before it forgets anything: whether the database has any run."""

NEWEST_ENTRY = """
(SELECT CONCAT(id, ' ', COALESCE(CONCAT(dttm), '')) FROM log ORDER BY id DESC LIMIT 1)"""

ENTRIES_FROM = "SELECT id, dttm, event FROM log WHERE id >= :first ORDER BY id LIMIT 1000"
"""When the last run is gone: whether the log goes on from where it was."""

ANY_ROW = "SELECT MAX(dag_id) FROM task_instance"
"""When an empty database has got its first run: whether it has task instances too."""

FIRST_TEMPLATE = "SELECT created_at FROM log_template ORDER BY id LIMIT 1"
"""At the first poll, and at each that reports an incident: when this Airflow was set up.

That tells its messages from another Airflow's. Nothing in Airflow changes or deletes the row.
"""

FIRST_RUN = "SELECT COALESCE(queued_at, start_date) FROM dag_run ORDER BY id LIMIT 1"
"""In its place if `log_template` is empty or hidden, until there is an answer to keep."""


class Landmark(NamedTuple):
    """The watched database's newest log entry. Saved as a list, so part of the state format."""

    entry: int = 0
    written_at: str | None = None
    missed_since: str | None = None
    """When a stand-in was first found."""


def require_same_database(database: MetadataDatabase, store: Store, check: str) -> None:
    """The check fails, and so changes nothing, while an empty database stands in."""

    def save(landmark: Landmark | None) -> None:
        store.commit(check, Findings(save={LANDMARK_KEY: list(landmark or ())}))

    saved = store.saved(check, LANDMARK_KEY)
    if saved is not None:
        known = Landmark(*saved) if saved else None
    else:  # A check that has not polled yet goes by what the one for lost rows has seen.
        bookmarks = load_bookmarks(store)
        known = Landmark(*bookmarks.last_entry or ()) if bookmarks and bookmarks.run else None
    try:
        found = _landmark(database, known)
    except NotAirflowError:
        if known and not known.missed_since:
            save(known._replace(missed_since=iso(utc_now())))
        raise
    if found != known or (found and not saved):
        save(found)
    if found and found.missed_since:
        raise EmptyDatabaseError(EMPTY)


def renew_identity(database: MetadataDatabase, store: Store) -> None:
    """It comes from a row, so it is the same at any address, on a replica and after a failover."""
    known, moment = store.identity, None
    try:
        with database.snapshot() as source:
            if source.schema.has("log_template", "created_at"):
                moment = source.value(FIRST_TEMPLATE)
            # `airflow db clean` takes the first run away, so that one is asked for only once.
            moment = moment or (None if known else source.value(FIRST_RUN))
    except DatabaseError:
        if known is None:
            raise
        return  # What has been found must not wait for the database to come back.
    if moment:
        identity = f"db-{hashlib.sha256(iso(as_utc(moment)).encode()).hexdigest()[:12]}"
        if identity != known:
            store.keep_identity(identity)


def _landmark(database: MetadataDatabase, known: Landmark | None) -> Landmark | None:
    """None if there is nothing that an empty database could make us forget."""
    with database.reading() as source:
        run, entry = _newest(source)
    if known is None or (run and not known.missed_since):
        return Landmark(*entry or ()) if run else None
    # Only a doubtful one is worth the round trips of a snapshot.
    with database.snapshot() as source:
        run, entry = _newest(source)
        is_the_same = _log_goes_on_from(source, known)
        # A restore fills `dag_run` before `task_instance`.
        if source.value(ANY_ROW) is not None if run else is_the_same:
            if is_the_same and known.missed_since:
                database.was_replaced = False  # Its own file is back.
            return Landmark(*entry or ())
        since = known.missed_since or iso(utc_now())
        if _has_come_for_good(source, as_utc(since)):
            return None
    return known._replace(missed_since=since)


def _newest(source: Source) -> tuple[int | None, Dated | None]:
    """The newest run's id, and the newest log entry if the account may read it."""
    sql = NEWEST.format(entry=NEWEST_ENTRY if source.schema.has("log") else "NULL")
    run, entry = source.rows(sql)[0]
    return run, dated(entry)


def _log_goes_on_from(source: Source, known: Landmark) -> bool:
    """It has that entry still, or a later one of a delete or a clean-up. A new log has neither."""
    rows = source.rows(ENTRIES_FROM, first=known.entry) if source.schema.has("log") else ()
    if rows and rows[0][0] == known.entry:
        return bool(iso(as_utc(rows[0][1])) == known.written_at)
    return any(event == CLEAN_UP or "delete" in (event or "") for *_, event in rows)


def _has_come_for_good(source: Source, since: datetime) -> bool:
    waited = utc_now() - since
    if PATIENCE_WITH_A_SCHEDULER <= waited < PATIENCE and source.schema.has("job"):
        return any(job.component == "scheduler" for job in live_jobs(source, SURELY_DEAD_AFTER))
    return waited >= PATIENCE
