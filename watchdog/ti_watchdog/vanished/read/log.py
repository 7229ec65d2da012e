"""What was done to runs, by Airflow's `log` table and by what a delete leaves behind.

The log's `extra` column is never read.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from ti_watchdog.metadb.batches import FIELD, pack, read_packed
from ti_watchdog.metadb.dag_runs import CLEAN_UP, Run, RunName, RunRef
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.model import (
    CLEAN_UP_DURATION,
    DAG_DELETES,
    LIFECYCLE,
    REQUEUE,
    UI_ROW_DELETES,
    UI_RUN_DELETE,
    Entry,
    Key,
    Operation,
    Traces,
)

MOST_OPERATIONS = 1000

# A request's entry has no map index, which keeps this away from the events of a large task.
LAST_MARKED = """
SELECT run_id, task_id, MAX(dttm) FROM log
WHERE dag_id = :dag_id AND run_id IN :runs AND map_index IS NULL
  AND (task_id IN :tasks AND event = 'patch_task_instance'
       OR task_id IS NULL AND event = 'patch_dag_run')
GROUP BY run_id, task_id
"""
"""For a run that may have lost a row: when someone last set a state by hand."""


LAST_REQUEUED = """
SELECT task_id, map_index, MAX(dttm) FROM log {index}
WHERE event = :event AND dttm >= :since AND dag_id = :dag_id AND run_id = :run_id
GROUP BY task_id, map_index
"""
"""For a run in which a mapped task may lack its last rows: those that were stuck in `queued`."""

# `+ 0` keeps PostgreSQL from walking back through the whole log.
OPERATIONS = """
SELECT dttm, event, dag_id, task_id, {run_id} FROM log {index}
WHERE event IN :events AND dttm >= :since ORDER BY id + 0 DESC LIMIT :most
"""
"""For a run that may have lost a row: clean-ups and deletes that were logged since it began."""

FIRST_ENTRY = "SELECT id, dttm FROM log ORDER BY id LIMIT 1"
"""For a run that may have lost a row: how far back the log reaches."""

RUNS_LOGGED = """
SELECT COUNT(*), {packed} FROM log l {index}
WHERE l.id > :after AND l.id <= :through AND l.dag_id IS NOT NULL AND l.run_id IS NOT NULL
"""
"""When the log has grown, for up to 20,000 entries a poll: the runs and rows that they name."""

RUNS_LOGGED_BY_DATE = """
SELECT COUNT(*), {packed} FROM log l {index}
{join} dag_run dr ON dr.dag_id = l.dag_id AND dr.execution_date = l.execution_date
WHERE l.id > :after AND l.id <= :through
"""
"""When the log has grown and has no run ids: the same, by the dates that it names."""

TASK_OF_EVENT = """
COALESCE(CASE WHEN l.event IN :events AND l.map_index IS NOT NULL THEN l.task_id END, '')"""

# _airflow_deleted__task_instance__20260105100003, or with __b2 after it for a batch
ARCHIVE_TABLE = re.compile(r"_airflow_deleted__task_instance__(\d{14})(?:__b\d+)?")
EARLIER_RUNS_READ = 3
EARLIER_ROWS_READ = 10_000
NEIGHBOURS_READ = 20
NEIGHBOURS_ROWS_READ = 2000

BATCH_ARCHIVE = "SELECT 1 FROM ({tables}) archives WHERE {is_recent} LIMIT 1"
"""For a run that may have lost a row: whether `db clean` has lately archived a batch."""

# The schema that we hold is minutes old, and on PostgreSQL lacks the tables that we may not read.
TABLE_NAMES = {
    "mysql": "SELECT table_name AS name FROM information_schema.tables"
    " WHERE table_schema = DATABASE()",
    "postgresql": "SELECT relname AS name FROM pg_catalog.pg_class WHERE pg_table_is_visible(oid)",
    "sqlite": "SELECT name FROM sqlite_master",
}

EARLIER_RUNS = (
    "SELECT run_id FROM dag_run WHERE dag_id = :dag_id AND id < :id ORDER BY id DESC LIMIT :most"
)
"""For such a run that a clean-up may have reached: the three runs of its DAG before it."""

EARLIEST_START = """
SELECT MIN(start_date) FROM (
    SELECT start_date FROM task_instance {index} WHERE dag_id = :dag_id AND run_id IN :run_ids
    LIMIT :most) survivors
"""
"""For such a run: whether older rows of those runs survive, among 10,000."""

NEIGHBOURS = """
SELECT id FROM (SELECT id FROM dag_run {index} WHERE id < :id ORDER BY id DESC LIMIT :most) earlier
UNION ALL
SELECT id FROM (SELECT id FROM dag_run {index} WHERE id > :id ORDER BY id LIMIT :most) later
"""
"""For such a run: the 20 runs before it, and the 20 after."""

EARLIEST_START_ELSEWHERE = """
SELECT MIN(start_date) FROM (
    SELECT ti.start_date FROM dag_run dr
    {join} task_instance ti {index} ON ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id
    WHERE dr.id IN :ids AND dr.dag_id <> :dag_id LIMIT :most) survivors
"""
"""For such a run: whether older rows of other DAGs have survived, among 2,000 at most."""

SURVIVING_TRIGGERS = 'SELECT id FROM "trigger" WHERE id IN :ids'
"""For a missing row that was deferred: whether its trigger is gone too."""

FIRST_TRIGGER = 'SELECT id, created_date FROM "trigger" ORDER BY id LIMIT 1'
"""For a run that may have lost a row: the oldest trigger that is left."""

SUBDAG_RUNS = "SELECT dag_id FROM dag_run WHERE dag_id IN :dag_ids AND run_id = :run_id"
"""For a missing row of a SubDAG's operator: whether the SubDAG still has its run."""


def last_marked(
    source: Source, runs: Sequence[RunRef], tasks: Collection[str]
) -> dict[str, dict[str, datetime]]:
    """When someone last set a task's or the run's state, which logs no event of the row itself.

    By run id, for runs of one DAG.
    """
    marked: dict[str, dict[str, datetime]] = {run.run_id: {} for run in runs}
    if not tasks or not source.schema.has_versions:
        return marked
    rows = source.rows(LAST_MARKED, dag_id=runs[0].dag_id, runs=list(marked), tasks=list(tasks))
    for run_id, task_id, at in sorted(rows, key=lambda row: as_utc(row[2])):
        marked.get(run_id, {}).update(dict.fromkeys([task_id] if task_id else tasks, as_utc(at)))
    return marked


def last_requeued(source: Source, run: Run, since: datetime) -> dict[Key, datetime]:
    sql = LAST_REQUEUED.format(index=source.schema.using("idx_log_event"))
    rows = source.rows(
        sql, event=REQUEUE, since=since, dag_id=run.ref.dag_id, run_id=run.ref.run_id
    )
    return {Key(task_id, index): as_utc(at) for task_id, index, at in rows}


def operations(source: Source, names: Collection[str], since: datetime) -> list[Operation]:
    sql = OPERATIONS.format(
        run_id=source.schema.column_or_null("log", "run_id"),
        index=source.schema.using("idx_log_event"),
    )
    rows = source.rows(sql, events=list(names), since=since, most=MOST_OPERATIONS)
    return [Operation(as_utc(at), *rest) for at, *rest in rows]


def _first_entry(source: Source) -> Entry | None:
    rows = source.rows(FIRST_ENTRY)
    return Entry(rows[0][0], as_utc(rows[0][1])) if rows else None


def runs_logged(source: Source, after: int, through: int) -> dict[RunName, list[Key]]:
    """Each with the rows that have an event."""
    has_run_ids = source.schema.has("log", "run_id")
    run_id = "l.run_id" if has_run_ids else "dr.run_id"
    sql = (RUNS_LOGGED if has_run_ids else RUNS_LOGGED_BY_DATE).format(
        packed=pack(source, TASK_OF_EVENT, "COALESCE(l.map_index, -1)", "l.dag_id", run_id),
        index=source.schema.using_primary_key,
        join=source.join_in_order,
    )
    logged: dict[RunName, list[Key]] = {}
    for record in set(read_packed(source, sql, after=after, through=through, events=LIFECYCLE)):
        task_id, index, dag_id, name = record.split(FIELD, 3)
        keys = logged.setdefault((dag_id, name), [])
        if task_id:
            keys.append(Key(task_id, int(index)))
    return logged


def read_traces(
    source: Source, runs: Sequence[Run], since: datetime, trigger_ids: Collection[int]
) -> Traces:
    """Of what may have removed the runs' rows: clean-ups, deletes by hand, triggers."""
    is_any_old = any(run.began_on_airflow_2 for run in runs)
    deletes = (*UI_ROW_DELETES, UI_RUN_DELETE, *DAG_DELETES) if is_any_old else ()
    logged = operations(source, (CLEAN_UP, *deletes), since)
    first_trigger = [Entry(each, as_utc(at)) for each, at in source.rows(FIRST_TRIGGER)]
    triggers = source.rows(SURVIVING_TRIGGERS, ids=list(trigger_ids)) if trigger_ids else []
    return Traces(
        clean_ups=(*(each.at for each in logged if each.name == CLEAN_UP), *_archivings(source)),
        has_fresh_batch=_has_fresh_batch(source),
        deletes=tuple(each for each in logged if each.name != CLEAN_UP),
        first_log_entry=_first_entry(source),
        surviving_triggers=frozenset(row[0] for row in triggers),
        first_trigger=next(iter(first_trigger), None),
    )


def traces_of_run(
    source: Source, shared: Traces, run: Run, since: datetime, subdag_ids: Collection[str]
) -> Traces:
    """Older rows that survive matter only where a clean-up may have reached the run."""
    since, first = min(since, run.ended_at or since), shared.first_log_entry
    may_be_cleaned = any(at > since for at in shared.clean_ups)
    may_have_aged_out = run.ended_at and not (first and first.at and first.at <= run.ended_at)
    is_in_reach = may_be_cleaned or may_have_aged_out
    subdags = subdag_ids and source.rows(
        SUBDAG_RUNS, dag_ids=list(subdag_ids), run_id=run.ref.run_id
    )
    return replace(
        shared,
        clean_ups=tuple(at for at in shared.clean_ups if at >= since),
        deletes=tuple(each for each in shared.deletes if each.at >= since),
        earlier_runs_started=_earlier_runs_started(source, run) if is_in_reach else None,
        other_dags_started=_other_dags_started(source, run) if may_be_cleaned else None,
        subdags_with_run=frozenset(row[0] for row in subdags),
    )


def _archivings(source: Source) -> list[datetime]:
    """A clean-up with a cut-off in the future removes its own log row, but not its archive."""
    return [
        datetime.strptime(match[1], "%Y%m%d%H%M%S").replace(microsecond=999_999, tzinfo=UTC)
        for match in map(ARCHIVE_TABLE.fullmatch, source.schema.columns)
        if match
    ]


def _has_fresh_batch(source: Source) -> bool:
    """Each pattern leaves out the last three digits of the time, and so covers ten minutes."""
    step = timedelta(minutes=10)
    moments = (source.now - back * step for back in range(-1, CLEAN_UP_DURATION // step + 1))
    patterns = {
        f"at_{number}": f"_airflow_deleted__%__{at:%Y%m%d%H}{at.minute // 10}_____b%"
        for number, at in enumerate(moments)
    }
    is_recent = " OR ".join(f"name LIKE :{name}" for name in patterns)
    sql = BATCH_ARCHIVE.format(tables=TABLE_NAMES[source.dialect], is_recent=is_recent)
    return bool(source.rows(sql, **patterns))


def _earlier_runs_started(source: Source, run: Run) -> datetime | None:
    dag_id = run.ref.dag_id
    earlier = source.rows(EARLIER_RUNS, dag_id=dag_id, id=run.ref.id, most=EARLIER_RUNS_READ)
    if not earlier:
        return None
    sql = EARLIEST_START.format(index=source.schema.using("ti_dag_run"))
    started: datetime | None = source.value(
        sql, dag_id=dag_id, run_ids=[row[0] for row in earlier], most=EARLIER_ROWS_READ
    )
    return as_utc(started)


def _other_dags_started(source: Source, run: Run) -> datetime | None:
    sql = NEIGHBOURS.format(index=source.schema.using_primary_key)
    ids = [each for (each,) in source.rows(sql, id=run.ref.id, most=NEIGHBOURS_READ)]
    if not ids:
        return None
    sql = EARLIEST_START_ELSEWHERE.format(
        join=source.join_in_order, index=source.schema.using("ti_dag_run")
    )
    started: datetime | None = source.value(
        sql, ids=ids, dag_id=run.ref.dag_id, most=NEIGHBOURS_ROWS_READ
    )
    return as_utc(started)
