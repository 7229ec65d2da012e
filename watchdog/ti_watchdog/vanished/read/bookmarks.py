"""How far the last poll got in the database's history: to find what is new, and what was undone."""

from dataclasses import dataclass, field, replace
from datetime import timedelta

from ti_watchdog.errors import DatabaseError
from ti_watchdog.metadb.dag_runs import RunName
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc, iso
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.memory import has_gone_back
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.read import log, runs

MOST_NEW_RUNS = 1000
MOST_NEW_LOG_ENTRIES = 20_000
MOST_GAPS = 1000
# An id is taken before its transaction commits, so a skipped one can still appear.
GAP_LIFETIME = timedelta(minutes=2)
# More than a corrected clock would step back.
HEARTBEAT_TOLERANCE = timedelta(seconds=2)

PRESENT = """
SELECT (SELECT MAX(id) FROM dag_run),
       (SELECT CONCAT(id, ' ', COALESCE(CONCAT(dttm), '')) FROM log ORDER BY id DESC LIMIT 1),
       (SELECT CONCAT(id, ' ', latest_heartbeat) FROM job {index}
        WHERE job_type = 'SchedulerJob' AND latest_heartbeat IS NOT NULL
        ORDER BY latest_heartbeat DESC LIMIT 1),
       (SELECT CONCAT(id, ' ', COALESCE(CONCAT(dttm), '')) FROM log WHERE id = :entry),
       (SELECT CONCAT(id, ' ', latest_heartbeat) FROM job
        WHERE id = :job AND latest_heartbeat IS NOT NULL)
"""
"""Each poll, and before a loss is reported: the newest run, log entry and heartbeat."""


Dated = tuple[int, str | None]
"""An id and a time."""

# More than the clocks of two schedulers can differ while Airflow still works.
UPDATE_TOLERANCE = timedelta(seconds=30)


@dataclass(frozen=True, slots=True)
class Bookmarks:
    """Saved under these field names, so they are part of the state format."""

    run: int
    """Runs up to this id have been looked at, except for `gaps`."""
    log: int
    gaps: list[tuple[int, str]] = field(default_factory=list)
    last_entry: Dated | None = None
    heartbeat: Dated | None = None
    polled_at: str | None = None
    turn: int = 0
    """How many turns the runs have been given."""
    unlisted: int | None = None
    """Runs up to this id have yet to be searched for those that ended before the first poll."""


class RewindError(DatabaseError):
    """The database does not go on from the last poll, as after a restore, a reset or on a replica.

    The memory witness would accuse it wrongly. The message names the sign.
    """


def read_news(
    source: Source, since: Bookmarks | None
) -> tuple[set[int], dict[RunName, list[Key]], Bookmarks]:
    """New runs, the runs and rows that the log has named, and the bookmarks after them.

    These find a run that starts and ends, or is cleared and ends, between two polls.
    With no bookmarks there is no news: what came before is the audit's.
    """
    present = check_database(source, since)
    if since is None:
        return set(), {}, present
    new = runs.ids_after(source, since.run, MOST_NEW_RUNS) if present.run > since.run else []
    through_run = new[-1] if new else present.run
    expiry = iso(source.now - GAP_LIFETIME)
    waiting = {run: noticed for run, noticed in since.gaps if noticed > expiry}
    late = runs.existing_ids(source, waiting)
    skipped = set(range(max(since.run, through_run - MOST_GAPS) + 1, through_run)) - set(new)
    gaps = [(run, noticed) for run, noticed in waiting.items() if run not in late]
    gaps += [(run, iso(source.now)) for run in sorted(skipped)]
    through_log = min(present.log, since.log + MOST_NEW_LOG_ENTRIES)
    named = log.runs_logged(source, since.log, through_log) if through_log > since.log else {}
    return (
        {*new, *late},
        named,
        replace(present, run=through_run, log=through_log, gaps=gaps[-MOST_GAPS:]),
    )


def dated(text: str | None) -> Dated | None:
    if text is None:
        return None
    row_id, _, at = text.partition(" ")
    return int(row_id), iso(as_utc(at or None))


def _sign_of_rewind(
    since: Bookmarks, last_entry: Dated | None, entry: Dated | None, heartbeat: Dated | None
) -> str | None:
    """A clean-up takes the oldest records. Only a restore or a lagging replica takes the newest.

    `entry` and `heartbeat` are those of `since`, as they are now.
    """
    if since.last_entry:
        entry_id, written_at = since.last_entry
        if entry and entry[1] != written_at:
            return "a log entry has been replaced by another"
        if not entry and last_entry and last_entry[0] < entry_id:
            return "the newest log entries are gone"
    beat_at, beat_now = (as_utc(each[1]) if each else None for each in (since.heartbeat, heartbeat))
    if beat_at and beat_now and beat_now < beat_at - HEARTBEAT_TOLERANCE:
        return "a scheduler's heartbeat has moved back"
    return None


def check_database(source: Source, since: Bookmarks | None) -> Bookmarks:
    """Needed in each read that accuses: it may be on a new connection, to another server.

    Returns bookmarks at the present.
    """
    if since and source.was_replaced:
        raise RewindError("the SQLite file has been replaced")
    since = since or Bookmarks(0, 0)
    last_run, *texts = source.rows(
        PRESENT.format(index=source.schema.using("job_type_heart")),
        entry=since.last_entry[0] if since.last_entry else 0,
        job=since.heartbeat[0] if since.heartbeat else 0,
    )[0]
    last_entry, heartbeat, earlier_entry, earlier_heartbeat = map(dated, texts)
    if sign := _sign_of_rewind(since, last_entry, earlier_entry, earlier_heartbeat):
        raise RewindError(sign)
    log_id = last_entry[0] if last_entry else 0
    return Bookmarks(last_run or 0, log_id, [], last_entry, heartbeat, iso(source.now))


def check_run(updated_before: str | None, updated_now: str | None) -> None:
    if not updated_before or not updated_now or updated_now >= updated_before:
        return
    if as_utc(updated_now) < as_utc(updated_before) - UPDATE_TOLERANCE:
        raise RewindError("a run's last update has moved back")


def check_rows(case: Case) -> None:
    if case.recollection and has_gone_back(case.recollection, case.difference, case.rows):
        raise RewindError("a task instance has returned to an earlier try")
    if case.difference.needs_evidence and _was_created_again(case):
        raise RewindError("a run has been created again under the same id")


def _was_created_again(case: Case) -> bool:
    """After `airflow db reset` ids begin again, and a scheduled run gets the same name."""
    before, born_after = case.recollection, case.run.born_after
    if not (before and before.newest_update and born_after) or case.run.was_cleared:
        return False
    # One time is by the server's clock and the other by Airflow's, and either may be ahead.
    known_until = max(before.seen_at, before.newest_update)
    # Before Airflow 3.2 a run that is queued again looks newly born, but its rows do not.
    updates = [row.updated_at or known_until for row in case.rows.values()]
    return bool(updates) and min(born_after, *updates) > known_until
