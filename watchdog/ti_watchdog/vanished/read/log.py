"""Airflow's `log` table, which outlives a row. Its `extra` column is never read."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from ti_watchdog.metadb.packed import FIELD, pack, read_packed
from ti_watchdog.metadb.schema import Schema
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.model import Key, Run, RunName
from ti_watchdog.vanished.residue import CLEARS, Entry, Event, Operation

LIFECYCLE = [
    "running",
    "deferred",
    "success",
    "failed",
    "skipped",
    "up_for_retry",
    "up_for_reschedule",
    "awaiting_input",
]
# Events only ever add evidence, so a run that has more is still judged soundly on these.
MOST_EVENTS = 60_000
MOST_OPERATIONS = 1000
# A task can outlive its run, and Airflow's clock can be ahead of the server's.
LATE_EVENTS = timedelta(hours=6)

# A request's audit row has no map index, even where its event is called `success`.
TASK_EVENTS = """
SELECT COUNT(*), {packed} FROM (
    SELECT dttm, event, {try_number} AS try_number, map_index, task_id FROM log {index}
    WHERE dag_id = :dag_id AND task_id IN :tasks AND {run_column} = :run
      AND dttm BETWEEN :since AND :until AND event IN :events AND map_index IS NOT NULL
    LIMIT :most) e
"""
"""For a run that may have lost a row: the logged events of the tasks in question."""

LOGGED_KEYS = """
SELECT DISTINCT {run_column}, task_id, map_index FROM log {index}
WHERE dag_id = :dag_id AND task_id IN :tasks AND {run_column} IN :runs
  AND dttm BETWEEN :since AND :until AND event IN :events AND map_index IS NOT NULL
"""
"""Where a DAG's structure cannot say which rows a run had: those that the log names."""

LAST_MARKED = """
SELECT task_id, MAX(dttm) FROM log
WHERE dag_id = :dag_id AND run_id = :run_id
  AND (task_id IN :tasks AND event = 'patch_task_instance'
       OR task_id IS NULL AND event = 'patch_dag_run')
GROUP BY task_id
"""
"""For a run that may have lost a row: when someone last set a state by hand."""

# Only `extra` names the tasks, and a request may name several runs or DAGs.
LAST_CLEARED = """
SELECT MAX(dttm) FROM log {index}
WHERE event IN :events AND dttm >= :since
  AND COALESCE(dag_id, '~') IN (:dag_id, '~') AND COALESCE({run_id}, :run_id) = :run_id
"""
"""For a missing row that had succeeded: when someone last cleared tasks that may be its run's."""

OPERATIONS = """
SELECT dttm, event, dag_id, task_id, {run_id} FROM log {index}
WHERE event IN :events AND dttm >= :since ORDER BY id DESC LIMIT :most
"""
"""For a run that may have lost a row: clean-ups and deletes that were logged since it began."""

FIRST_ENTRY = "SELECT id, dttm FROM log ORDER BY id LIMIT 1"
"""For a run that may have lost a row: how far back the log reaches."""

LAST_ENTRY = "SELECT id, dttm FROM log ORDER BY id DESC LIMIT 1"
"""Each poll: the newest log entry."""

ENTRY = "SELECT id, dttm FROM log WHERE id = :id"
"""Each poll, and before a loss is reported: whether the newest entry seen is still there."""

RUNS_LOGGED = """
SELECT DISTINCT dag_id, run_id FROM log
WHERE id > :after AND id <= :through AND dag_id IS NOT NULL AND run_id IS NOT NULL
"""
"""When the log has grown, for up to 20,000 entries a poll: the runs that they name."""

RUNS_LOGGED_BY_DATE = """
SELECT DISTINCT dr.dag_id, dr.run_id FROM log l
JOIN dag_run dr ON dr.dag_id = l.dag_id AND dr.execution_date = l.execution_date
WHERE l.id > :after AND l.id <= :through
"""
"""When the log has grown and has no run ids: the runs with the dates that it names."""


def task_events(
    snapshot: Snapshot, run: Run, tasks: Collection[str], since: datetime
) -> dict[Key, list[Event]]:
    """Oldest first. `since` leaves out a deleted run that had the same name."""
    if not tasks:
        return {}
    schema = snapshot.schema
    sql = TASK_EVENTS.format(
        packed=pack(snapshot, "dttm", "event", "try_number", "map_index", "task_id"),
        try_number="COALESCE(try_number, -1)" if schema.has("log", "try_number") else "-1",
        run_column=_run_column(schema),
        index=schema.using("idx_log_task_instance"),
    )
    found = read_packed(
        snapshot,
        sql,
        dag_id=run.ref.dag_id,
        tasks=list(tasks),
        run=_run_value(schema, run),
        since=since,
        until=_until(snapshot, [run]),
        events=LIFECYCLE,
        most=MOST_EVENTS,
    )
    events: dict[Key, list[Event]] = {}
    for record in found:
        at, name, tries, index, task_id = record.split(FIELD)
        event = Event(as_utc(at), name, int(tries) if tries != "-1" else None)
        events.setdefault(Key(task_id, int(index)), []).append(event)
    return {key: sorted(each, key=lambda event: event.at) for key, each in events.items()}


def logged_keys(
    snapshot: Snapshot, runs: Sequence[Run], tasks: Collection[str], since: datetime
) -> dict[int, set[Key]]:
    """By `dag_run.id`, for runs of one DAG."""
    schema = snapshot.schema
    by_value = {_run_value(schema, run): run.ref.id for run in runs}
    rows = snapshot.rows(
        LOGGED_KEYS.format(
            run_column=_run_column(schema), index=schema.using("idx_log_task_instance")
        ),
        dag_id=runs[0].ref.dag_id,
        tasks=list(tasks),
        runs=list(by_value),
        since=since,
        until=_until(snapshot, runs),
        events=LIFECYCLE,
    )
    keys: dict[int, set[Key]] = {}
    for value, task_id, index in rows:
        if run := by_value.get(value if schema.has("log", "run_id") else as_utc(value)):
            keys.setdefault(run, set()).add(Key(task_id, index))
    return keys


def last_marked(snapshot: Snapshot, run: Run, tasks: Collection[str]) -> dict[str, datetime]:
    """When someone last set a task's or the run's state, which logs no event of the row itself."""
    if not tasks or not snapshot.schema.has_versions:
        return {}
    rows = snapshot.rows(
        LAST_MARKED, dag_id=run.ref.dag_id, run_id=run.ref.run_id, tasks=list(tasks)
    )
    marked = {task_id: as_utc(at) for task_id, at in rows}
    times = {task: list(filter(None, (marked.get(task), marked.get(None)))) for task in tasks}
    return {task: max(each) for task, each in times.items() if each}


def last_cleared(snapshot: Snapshot, run: Run, since: datetime) -> datetime | None:
    sql = LAST_CLEARED.format(
        run_id=snapshot.schema.column_or_null("log", "run_id"),
        index=snapshot.schema.using("idx_log_event"),
    )
    cleared_at: datetime | None = snapshot.value(
        sql, events=list(CLEARS), since=since, dag_id=run.ref.dag_id, run_id=run.ref.run_id
    )
    return as_utc(cleared_at)


def operations(snapshot: Snapshot, names: Collection[str], since: datetime) -> list[Operation]:
    sql = OPERATIONS.format(
        run_id=snapshot.schema.column_or_null("log", "run_id"),
        index=snapshot.schema.using("idx_log_event"),
    )
    rows = snapshot.rows(sql, events=list(names), since=since, most=MOST_OPERATIONS)
    return [Operation(as_utc(at), *rest) for at, *rest in rows]


def first_entry(snapshot: Snapshot) -> Entry | None:
    return _entry(snapshot, FIRST_ENTRY)


def last_entry(snapshot: Snapshot) -> Entry | None:
    return _entry(snapshot, LAST_ENTRY)


def entry(snapshot: Snapshot, entry_id: int) -> Entry | None:
    return _entry(snapshot, ENTRY, id=entry_id)


def runs_logged(snapshot: Snapshot, after: int, through: int) -> set[RunName]:
    sql = RUNS_LOGGED if snapshot.schema.has("log", "run_id") else RUNS_LOGGED_BY_DATE
    return {tuple(row) for row in snapshot.rows(sql, after=after, through=through)}


def _entry(snapshot: Snapshot, sql: str, **parameters: object) -> Entry | None:
    rows = snapshot.rows(sql, **parameters)
    return Entry(rows[0][0], as_utc(rows[0][1])) if rows else None


def _until(snapshot: Snapshot, runs: Sequence[Run]) -> datetime:
    """Before Airflow 2.10 the log has no index by run, and only its dates can bound a search."""
    if snapshot.schema.has("log", "try_number"):
        return snapshot.now + LATE_EVENTS
    return max(run.ended_at or snapshot.now for run in runs) + LATE_EVENTS


def _run_column(schema: Schema) -> str:
    return "run_id" if schema.has("log", "run_id") else "execution_date"


def _run_value(schema: Schema, run: Run) -> str | datetime | None:
    return run.ref.run_id if schema.has("log", "run_id") else run.logical_date
