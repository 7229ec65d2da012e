"""The task instances of runs, packed as `model.unpack_rows` reads them."""

from collections.abc import Collection
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.packed import (
    FIELD,
    as_text,
    checksum,
    pack,
    read_packed,
    text_or_empty,
    whole,
)
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.model import NO_STATE, Key, Rows, Run, RunRef, tasks_run_again
from ti_watchdog.vanished.residue import ArchivedTry

# A subquery for each run, which MySQL answers a quarter faster than a GROUP BY.
ROWS_OF_RUNS = """
SELECT dr.id, (SELECT {summary} FROM task_instance ti {index} {regions}
               WHERE ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id AND {live})
FROM dag_run dr WHERE dr.id IN :ids
"""
"""For runs that are new, changed or audited: their rows, in one of three degrees of detail."""

ARCHIVED_TRIES = """
SELECT COUNT(*), {packed} FROM task_instance ti {regions}
WHERE ti.dag_id = :dag_id AND ti.run_id = :run_id AND ti.task_id IN :tasks
  AND ti.working_set IS NULL
"""
"""For a run that may have lost a row: the earlier tries of the tasks in question."""

TRIES_IN_HISTORY = """
SELECT task_id, map_index, MAX(try_number) FROM task_instance_history
WHERE dag_id = :dag_id AND run_id = :run_id AND task_id IN :tasks GROUP BY task_id, map_index
"""
"""For a row that has a new id: whether a retry or a clear accounts for that."""

FIRST_START_IN_HISTORY = """
SELECT MIN(start_date) FROM task_instance_history
WHERE dag_id = :dag_id AND run_id = :run_id AND task_id IN :tasks
"""
"""For a cleared run that may have lost a row and has no date of creation: its first try."""


class Detail(Enum):
    KEYS = auto()
    STATES = auto()
    DATES = auto()


class PackedRows(NamedTuple):
    text: str = ""
    fingerprint: str = "0:0"
    newest_update: datetime | None = None
    versions: frozenset[str] = frozenset()


def fingerprint_of_rows(snapshot: Snapshot) -> str:
    """SQL for `count:checksum`, over the primary key. In Airflow 3 that changes with each try."""
    has_id = snapshot.schema.has("task_instance", "id")
    identity = as_text(snapshot, "ti.id") if has_id else "ti.task_id || ':' || ti.map_index"
    return f"COUNT(*) || ':' || {checksum(snapshot, identity)}"


def read_rows(snapshot: Snapshot, ids: Collection[int], detail: Detail) -> dict[int, PackedRows]:
    """By `dag_run.id`, for every id that was asked for."""
    schema = snapshot.schema
    parts = (
        "COUNT(*) || ':'" if detail is Detail.KEYS else fingerprint_of_rows(snapshot),
        "''" if detail is Detail.KEYS else text_or_empty("MAX(ti.updated_at)"),
        f"COALESCE({_distinct_versions(snapshot)}, '')",
        f"COALESCE({pack(snapshot, *row_fields(snapshot, detail))}, '')",
    )
    sql = ROWS_OF_RUNS.format(
        summary=f" || '{FIELD}' || ".join(parts),
        index=schema.using("ti_dag_run"),
        regions=schema.region_join,
        live=schema.live(),
    )
    found = dict.fromkeys(ids, PackedRows())
    for run, summary in snapshot.rows(sql, ids=list(ids)):
        if summary is None:
            raise OverLimitError("a run's rows exceed the server's max_allowed_packet")
        fingerprint, newest, versions, packed = summary.split(FIELD, 3)
        found[run] = PackedRows(
            whole(packed, int(fingerprint.partition(":")[0])),
            fingerprint,
            as_utc(newest or None),
            frozenset(versions.split(",") if versions else ()),
        )
    return found


def archived_tries(
    snapshot: Snapshot, run: RunRef, tasks: Collection[str]
) -> dict[Key, list[ArchivedTry]]:
    """From 3.4, where a trigger's cascade leaves a row's earlier tries behind."""
    if not snapshot.schema.has_regions or not tasks:
        return {}
    fields = _id_tail(snapshot), *map(text_or_empty, ("ti.archived_reason", "ti.updated_at"))
    sql = ARCHIVED_TRIES.format(
        packed=pack(snapshot, *fields, *row_fields(snapshot, Detail.KEYS)),
        regions=snapshot.schema.region_join,
    )
    found = read_packed(snapshot, sql, dag_id=run.dag_id, run_id=run.run_id, tasks=list(tasks))
    tries: dict[Key, list[ArchivedTry]] = {}
    for record in found:
        id_tail, reason, updated, index, iteration, task_id = record.split(FIELD)
        tries.setdefault(Key(task_id, int(index), int(iteration)), []).append(
            ArchivedTry(id_tail, reason == "superseded", as_utc(updated or None))
        )
    return tries


def first_start_in_history(snapshot: Snapshot, run: Run, rows: Rows) -> datetime | None:
    """A clear moves a run's dates, but its earlier tries go only when it is deleted."""
    schema = snapshot.schema
    is_of_use = schema.has("task_instance_history") and not schema.has("dag_run", "created_at")
    tasks = sorted(tasks_run_again(rows))
    if not (is_of_use and run.was_cleared and tasks):
        return None
    started: datetime | None = snapshot.value(
        FIRST_START_IN_HISTORY, dag_id=run.ref.dag_id, run_id=run.ref.run_id, tasks=tasks
    )
    return as_utc(started)


def tries_in_history(snapshot: Snapshot, run: RunRef, tasks: Collection[str]) -> dict[Key, int]:
    """The last try that a retry or a clear recorded. The history dies with its row."""
    if not snapshot.schema.has("task_instance_history") or not tasks:
        return {}
    rows = snapshot.rows(TRIES_IN_HISTORY, dag_id=run.dag_id, run_id=run.run_id, tasks=list(tasks))
    return {Key(task_id, index): last_try for task_id, index, last_try in rows}


def row_fields(snapshot: Snapshot, detail: Detail) -> list[str]:
    fields = []
    if detail is not Detail.KEYS:
        fields += [
            f"COALESCE(ti.state, '{NO_STATE}')",
            "COALESCE(ti.try_number, 0)",
            _id_tail(snapshot),
            "COALESCE(ti.trigger_id, 0)",
        ]
    if detail is Detail.DATES:
        fields += map(text_or_empty, ("ti.start_date", "ti.end_date", "ti.updated_at"))
        has_schedule = snapshot.schema.has("task_instance", "scheduled_dttm")
        fields.append(text_or_empty("ti.scheduled_dttm") if has_schedule else "''")
        fields.append("COALESCE(ti.max_tries, -1)")
    return [*fields, snapshot.schema.map_index, snapshot.schema.iteration, "ti.task_id"]


def _id_tail(snapshot: Snapshot) -> str:
    if not snapshot.schema.has("task_instance", "id"):
        return "''"
    return (
        "substr(ti.id, -8)"
        if snapshot.dialect == "sqlite"
        else f"RIGHT({as_text(snapshot, 'ti.id')}, 8)"
    )


def _distinct_versions(snapshot: Snapshot) -> str:
    if not snapshot.schema.has_versions:
        return "NULL"
    if snapshot.dialect == "postgresql":
        return "string_agg(DISTINCT ti.dag_version_id || '', ',')"
    return "GROUP_CONCAT(DISTINCT ti.dag_version_id)"
