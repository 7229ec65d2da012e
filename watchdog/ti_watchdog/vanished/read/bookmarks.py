"""How far the last poll got in the database's history: to find what is new, and what was undone."""

from dataclasses import dataclass, field, replace
from datetime import timedelta

from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import as_utc, iso
from ti_watchdog.vanished.model import RunName
from ti_watchdog.vanished.read import log, runs

MOST_NEW_RUNS = 1000
MOST_NEW_LOG_ENTRIES = 20_000
MOST_GAPS = 1000
# An id is taken before its transaction commits, so a skipped one can still appear.
GAP_LIFETIME = timedelta(minutes=2)
# More than a corrected clock would step back.
HEARTBEAT_TOLERANCE = timedelta(seconds=2)

FRESHEST_SCHEDULER = """
SELECT id, latest_heartbeat FROM job {index}
WHERE job_type = 'SchedulerJob' AND latest_heartbeat IS NOT NULL
ORDER BY latest_heartbeat DESC LIMIT 1
"""
"""Each poll: the latest heartbeat of a scheduler."""

HEARTBEAT = "SELECT latest_heartbeat FROM job WHERE id = :id"
"""Each poll, and before a loss is reported: whether that heartbeat has moved back in time."""


@dataclass(frozen=True, slots=True)
class Bookmarks:
    """Saved under these field names, so they are part of the state format."""

    run: int
    """Runs up to this id have been looked at, except for `gaps`."""
    log: int
    gaps: list[tuple[int, str]] = field(default_factory=list)
    last_entry: tuple[int, str | None] | None = None
    heartbeat: tuple[int, str] | None = None
    polled_at: str | None = None


def place_bookmarks(snapshot: Snapshot) -> Bookmarks:
    """At the present. What came before is the audit's."""
    last = log.last_entry(snapshot)
    index = snapshot.schema.using("job_type_heart")
    schedulers = snapshot.rows(FRESHEST_SCHEDULER.format(index=index))
    return Bookmarks(
        run=runs.last_id(snapshot),
        log=last.id if last else 0,
        last_entry=(last.id, iso(last.at)) if last else None,
        heartbeat=(schedulers[0][0], iso(as_utc(schedulers[0][1]))) if schedulers else None,
        polled_at=iso(snapshot.now),
    )


def read_news(snapshot: Snapshot, since: Bookmarks) -> tuple[set[int], set[RunName], Bookmarks]:
    """New runs, runs that the log has named, and the bookmarks after them.

    These find a run that starts and ends, or is cleared and ends, between two polls.
    """
    present = place_bookmarks(snapshot)
    new = runs.ids_after(snapshot, since.run, MOST_NEW_RUNS) if present.run > since.run else []
    through_run = new[-1] if new else present.run
    expiry = iso(snapshot.now - GAP_LIFETIME)
    waiting = {run: noticed for run, noticed in since.gaps if noticed > expiry}
    late = runs.existing_ids(snapshot, waiting)
    skipped = set(range(max(since.run, through_run - MOST_GAPS) + 1, through_run)) - set(new)
    gaps = [(run, noticed) for run, noticed in waiting.items() if run not in late]
    gaps += [(run, iso(snapshot.now)) for run in sorted(skipped)]
    through_log = min(present.log, since.log + MOST_NEW_LOG_ENTRIES)
    named = log.runs_logged(snapshot, since.log, through_log) if through_log > since.log else set()
    return (
        {*new, *late},
        named,
        replace(present, run=through_run, log=through_log, gaps=gaps[-MOST_GAPS:]),
    )


def sign_of_rewind(snapshot: Snapshot, since: Bookmarks) -> str | None:
    """A clean-up takes the oldest records. Only a restore or a lagging replica takes the newest."""
    if since.last_entry:
        entry_id, written_at = since.last_entry
        if entry := log.entry(snapshot, entry_id):
            if iso(entry.at) != written_at:
                return "a log entry has been replaced by another"
        elif (last := log.last_entry(snapshot)) and last.id < entry_id:
            return "the newest log entries are gone"
    if since.heartbeat:
        job, beat_at = since.heartbeat
        beat_now = as_utc(snapshot.value(HEARTBEAT, id=job))
        if beat_now and beat_now < as_utc(beat_at) - HEARTBEAT_TOLERANCE:
            return "a scheduler's heartbeat has moved back"
    return None
