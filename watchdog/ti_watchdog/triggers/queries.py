"""Triggers, and the rows that refer to them. `kwargs` is never read."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from ti_watchdog.errors import UnpermittedError
from ti_watchdog.metadb.jobs import Job, live_jobs
from ti_watchdog.metadb.packed import FIELD, pack, read_packed, records, text_or_empty, whole
from ti_watchdog.metadb.schema import Schema
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import as_utc

TRIGGERS = 'SELECT COUNT(*), {packed} FROM "trigger"'
DEFERRALS = """
SELECT COUNT(*), {packed}, MIN(ti.trigger_timeout),
       MIN(CASE WHEN ti.trigger_id IS NULL THEN ti.updated_at END)
FROM task_instance ti {index} WHERE ti.state = 'deferred' AND {live}
"""
HOLDERS = "SELECT COUNT(*) FROM task_instance {index} WHERE trigger_id IS NOT NULL"
ROWS = """
SELECT COUNT(*), {packed} FROM task_instance ti {index} {regions}
{join} dag_run dr ON dr.dag_id = ti.dag_id AND dr.run_id = ti.run_id
WHERE {condition} AND {live}
"""
NOT_DEFERRED = "ti.trigger_id IS NOT NULL AND (ti.state IS NULL OR ti.state <> 'deferred')"
TROUBLED = """
ti.state = 'deferred' AND (ti.trigger_timeout < :now
    OR NOT EXISTS (SELECT 1 FROM "trigger" t WHERE t.id = ti.trigger_id))
"""
HOLDING = "ti.trigger_id IN :ids"
OTHER_HOLDERS = 'SELECT DISTINCT trigger_id FROM "{table}" WHERE trigger_id IS NOT NULL'
CREATED = 'SELECT created_date FROM "trigger" WHERE id = :id'
DETAILS = """
SELECT t.id, t.classpath, t.created_date, j.latest_heartbeat, j.end_date
FROM "trigger" t LEFT JOIN job j ON j.id = t.triggerer_id WHERE t.id IN :ids
"""


class Trigger(NamedTuple):
    owner: int
    """The triggerer's job id, or 0."""
    queue: str
    team: str


class TaskRow(NamedTuple):
    run: int
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    iteration: int
    state: str | None
    trigger_id: int | None
    trigger_timeout: datetime | None
    updated_at: datetime | None


class TriggerDetails(NamedTuple):
    classpath: str
    created_at: datetime
    owner_heartbeat: datetime | None
    owner_ended_at: datetime | None


@dataclass(frozen=True, slots=True)
class Survey:
    """One snapshot's view of all triggers."""

    now: datetime
    triggers: dict[int, Trigger]
    awaited: set[int]
    """Ids that a deferred task, an asset watcher or a callback is waiting on."""
    rows: list[TaskRow]
    """Only those whose trigger id or time-out is out of order."""
    jobs: list[Job]
    deferred: int
    oldest_deferral: datetime | None


def survey(snapshot: Snapshot, heartbeat_limit: timedelta) -> Survey:
    schema = snapshot.schema
    holders = holder_tables(schema)
    triggers = _triggers(snapshot)
    sql = DEFERRALS.format(
        packed=pack(snapshot, "COALESCE(ti.trigger_id, 0) || ''"),
        index=schema.using_state_index,
        live=schema.live(),
    )
    deferred, packed, first_timeout, oldest_without_trigger = snapshot.rows(sql)[0]
    trigger_ids = records(whole(packed, deferred))
    deferred_on = set(map(int, trigger_ids))
    rows = []
    by_trigger = schema.using("ti_trigger_id")
    if snapshot.value(HOLDERS.format(index=by_trigger)) > deferred - trigger_ids.count("0"):
        rows += _rows(snapshot, NOT_DEFERRED, by_trigger)
    if not deferred_on <= triggers.keys() or (
        first_timeout and as_utc(first_timeout) < snapshot.now
    ):
        rows += _rows(snapshot, TROUBLED, schema.using_state_index, now=snapshot.now)
    # Each deferral makes a new trigger, so the lowest id is the oldest deferral.
    first = min(deferred_on & triggers.keys(), default=None)
    starts = [first and snapshot.value(CREATED, id=first), oldest_without_trigger]
    others = (
        row[0] for table in holders for row in snapshot.rows(OTHER_HOLDERS.format(table=table))
    )
    return Survey(
        now=snapshot.now,
        triggers=triggers,
        awaited=deferred_on.union(others),
        rows=rows,
        jobs=live_jobs(snapshot, heartbeat_limit),
        deferred=deferred,
        oldest_deferral=min((as_utc(start) for start in starts if start), default=None),
    )


def holder_tables(schema: Schema) -> list[str]:
    """Whatever else has a `trigger_id`. If one were hidden, its triggers would look orphaned."""
    schema.require("trigger", "job", *(["dynamic_region"] if schema.has_regions else []))
    if schema.has("trigger", "queue"):
        schema.require("asset_watcher", "callback")
    elif schema.has_versions and not (schema.has("asset_trigger") or schema.has("asset_watcher")):
        raise UnpermittedError("the account lacks SELECT on asset_trigger")
    return [
        table
        for table in sorted(schema.columns)
        if schema.has(table, "trigger_id")
        and table.isidentifier()
        and not table.startswith(("task_instance", "_"))
    ]


def trigger_details(snapshot: Snapshot, ids: Collection[int]) -> dict[int, TriggerDetails]:
    return {
        trigger_id: TriggerDetails(classpath, as_utc(created), as_utc(beat), as_utc(ended))
        for trigger_id, classpath, created, beat, ended in snapshot.rows(DETAILS, ids=list(ids))
    }


def rows_holding(snapshot: Snapshot, ids: Collection[int]) -> dict[int | None, TaskRow]:
    rows = _rows(snapshot, HOLDING, snapshot.schema.using("ti_trigger_id"), ids=list(ids))
    return {row.trigger_id: row for row in rows}


def _triggers(snapshot: Snapshot) -> dict[int, Trigger]:
    lane = (
        text_or_empty(name) if snapshot.schema.has("trigger", name) else "''"
        for name in ("queue", "team_name")
    )
    sql = TRIGGERS.format(packed=pack(snapshot, "id", "COALESCE(triggerer_id, 0)", *lane))
    alike: dict[str, Trigger] = {}
    triggers = {}
    for record in read_packed(snapshot, sql):
        trigger_id, _, rest = record.partition(FIELD)
        if rest not in alike:
            owner, queue, team = rest.split(FIELD, 2)
            alike[rest] = Trigger(int(owner), queue, team)
        triggers[int(trigger_id)] = alike[rest]
    return triggers


def _rows(snapshot: Snapshot, condition: str, index: str, **parameters: object) -> list[TaskRow]:
    schema = snapshot.schema
    nullable = map(
        text_or_empty, ("ti.state", "ti.trigger_id", "ti.trigger_timeout", "ti.updated_at")
    )
    key = "dr.id", schema.map_index, schema.iteration, "ti.dag_id", "ti.task_id", "ti.run_id"
    sql = ROWS.format(
        packed=pack(snapshot, *nullable, *key),
        index=index,
        regions=schema.region_join,
        join=snapshot.join_in_order,
        condition=condition,
        live=schema.live(),
    )
    found = read_packed(snapshot, sql, **parameters)
    return [_row(*record.split(FIELD, 9)) for record in found]


def _row(*fields: str) -> TaskRow:
    state, trigger_id, timeout, updated, run, index, iteration, dag_id, task_id, run_id = fields
    return TaskRow(
        int(run),
        dag_id,
        run_id,
        task_id,
        int(index),
        int(iteration),
        state or None,
        int(trigger_id) if trigger_id else None,
        as_utc(timeout or None),
        as_utc(updated or None),
    )
