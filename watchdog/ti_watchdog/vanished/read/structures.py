"""The DAG versions of runs, and the sizes that their mapped tasks expand over."""

import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from cachetools import LRUCache

from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.model import Run
from ti_watchdog.vanished.read.rows import PackedRows
from ti_watchdog.vanished.structure import (
    DagToday,
    RunStructure,
    Structure,
    Version,
    parse_structure,
)

CACHED_TASKS = 50_000
NO_VERSION = "it has no DAG version, as with runs migrated from Airflow 2"
DAG_CHANGED = "its DAG has changed since, and Airflow 2 keeps only the current structure"
DAG_GONE = "its serialized DAG is gone"
DAG_UNREADABLE = "its serialized DAG could not be read"

RECORDS_BY_VERSION = """
SELECT dag_version_id || '', dag_hash, created_at, last_updated FROM serialized_dag
WHERE dag_version_id IN :keys
"""
"""For runs that are new, changed or audited: the hashes of their DAG versions."""

LATEST_VERSION = """
SELECT dag_version_id || '' FROM serialized_dag
WHERE dag_id = :dag_id AND created_at = (
    SELECT MAX(created_at) FROM serialized_dag WHERE dag_id = :dag_id)
"""
"""For a run that has no DAG version, may have lost a row or has an incident: its DAG's newest."""

DAG_SETTINGS = "SELECT max_active_runs, {is_paused}, {is_stale} FROM dag WHERE dag_id = :dag_id"
"""For a run that may have lost a row or has an incident: what holds back its DAG's runs."""

RECORDS_BY_DAG = (
    "SELECT dag_id, dag_hash, NULL, last_updated FROM serialized_dag WHERE dag_id IN :keys"
)
"""For runs that are new, changed or audited: the hashes of their DAGs."""

DOCUMENT = "SELECT data, data_compressed FROM serialized_dag WHERE {column} = :key"
"""For a hash that is not cached: the serialized DAG. Only its structure is kept."""

# A clear can move a run and all its rows to a new version without adding that version's tasks.
EARLIER_VERSIONS = """
SELECT DISTINCT dr.id, h.dag_version_id || '' FROM dag_run dr
{join} {table} h ON h.dag_id = dr.dag_id AND h.run_id = dr.run_id
WHERE dr.id IN :ids AND h.dag_version_id IS NOT NULL {archived}
"""
"""For runs that are new, changed or audited: the DAG versions of their earlier tries."""

SIZES_IN_TASK_MAP = """
SELECT dr.id, m.task_id, m.length FROM dag_run dr
JOIN task_map m ON m.dag_id = dr.dag_id AND m.run_id = dr.run_id
WHERE dr.id IN :ids AND m.task_id IN :tasks AND m.map_index = -1
"""
"""For such runs with mapped tasks: the length of what each task expands over."""

# A mapped producer's size is the number of its results. No value is read.
SIZES_IN_XCOM = """
SELECT dag_run_id, task_id, CASE WHEN MAX(map_index) >= 0 THEN COUNT(*) ELSE MAX({length}) END
FROM {table} WHERE dag_run_id IN :ids AND task_id IN :tasks AND "key" = 'return_value'
GROUP BY dag_run_id, task_id
"""
"""For such runs with mapped tasks: how many results there are. No value is read."""

SIZES_IN_XCOM_V2 = """
SELECT dr.id, ti.task_id,
       CASE WHEN MAX(ti.region_index) >= 0 THEN COUNT(*) ELSE MAX(x.mapped_length) END
FROM dag_run dr
JOIN task_instance ti ON ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id
JOIN xcom_v2 x ON x.task_instance_id = ti.id AND x."key" = 'return_value'
WHERE dr.id IN :ids AND ti.task_id IN :tasks AND ti.working_set = TRUE
GROUP BY dr.id, ti.task_id
"""
"""For such runs with mapped tasks: the same count, from Airflow 3.4's table."""


class _Record(NamedTuple):
    key: str
    dag_hash: str
    created_at: datetime | None
    updated_at: datetime


class StructureReader:
    """Safe to share between threads. Airflow rewrites a version in place, hence the hash."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cache: LRUCache[tuple[str, str], Structure | None] = LRUCache(
            CACHED_TASKS, lambda each: min(len(each.tasks) + 10, CACHED_TASKS) if each else 1
        )

    def read(
        self, snapshot: Snapshot, runs: Sequence[Run], rows: Mapping[int, PackedRows]
    ) -> dict[int, RunStructure]:
        if not runs:
            return {}
        if not snapshot.schema.has_versions:
            dags = _records(snapshot, RECORDS_BY_DAG, {run.ref.dag_id for run in runs})
            return {
                run.ref.id: self._by_hash(snapshot, run, dags.get(run.ref.dag_id)) for run in runs
            }
        named = {run.ref.id: {*rows[run.ref.id].versions, run.version or ""} - {""} for run in runs}
        for run_id, version in _earlier_versions(snapshot, list(named)):
            named[run_id].add(version)
        found = _records(snapshot, RECORDS_BY_VERSION, set().union(*named.values()))
        today = {
            dag_id: self._latest(snapshot, dag_id)
            for dag_id in {run.ref.dag_id for run in runs if not found.keys() & named[run.ref.id]}
        }
        return {
            run.ref.id: self._by_versions(snapshot, named[run.ref.id], found)
            or RunStructure((), today[run.ref.dag_id], DAG_GONE if run.version else NO_VERSION)
            for run in runs
        }

    def dag_today(self, snapshot: Snapshot, run: Run, structure: RunStructure) -> DagToday:
        dag_id, column = run.ref.dag_id, snapshot.schema.column_or_null
        is_stale = column("dag", "is_stale")
        if snapshot.schema.has("dag", "is_active"):
            is_stale = "NOT is_active"
        sql = DAG_SETTINGS.format(is_paused=column("dag", "is_paused"), is_stale=is_stale)
        limit, *flags = next(iter(snapshot.rows(sql, dag_id=dag_id)), (None, False, False))
        if snapshot.schema.has_versions:
            latest = snapshot.value(LATEST_VERSION, dag_id=dag_id)
            is_newer = latest is not None and latest not in structure.version_ids
            newer = self._of_version(snapshot, latest) if is_newer else None
        else:
            is_newer = structure.unjudged == DAG_CHANGED
            newer = structure.current if is_newer else None
        return DagToday(limit, bool(flags[0]), bool(flags[1]), is_newer, newer)

    def _by_hash(self, snapshot: Snapshot, run: Run, record: _Record | None) -> RunStructure:
        if record is None:
            return RunStructure(unjudged=DAG_GONE)
        structure = self._structure(snapshot, record)
        if structure is None:
            return RunStructure(unjudged=DAG_UNREADABLE)
        if record.dag_hash != run.version:
            return RunStructure((), structure, DAG_CHANGED)
        return RunStructure((Version(structure, record.updated_at),), structure)

    def _by_versions(
        self, snapshot: Snapshot, named: set[str], found: Mapping[str, _Record]
    ) -> RunStructure | None:
        records = [found[key] for key in named if key in found]
        versions = []
        for record in sorted(records, key=lambda each: (each.created_at, each.key)):
            if structure := self._structure(snapshot, record):
                is_rewritten = record.updated_at - (record.created_at or record.updated_at)
                changed_at = record.updated_at if is_rewritten > timedelta(seconds=1) else None
                versions.append(Version(structure, changed_at))
        if not records:
            return None
        current = versions[-1].structure if versions else None
        if len(versions) < len(named):
            reason = DAG_GONE if len(records) < len(named) else DAG_UNREADABLE
            return RunStructure((), current, reason, frozenset(named))
        return RunStructure(tuple(versions), current, None, frozenset(named))

    def _latest(self, snapshot: Snapshot, dag_id: str) -> Structure | None:
        return self._of_version(snapshot, snapshot.value(LATEST_VERSION, dag_id=dag_id))

    def _of_version(self, snapshot: Snapshot, version: str) -> Structure | None:
        record = _records(snapshot, RECORDS_BY_VERSION, [version] if version else []).get(version)
        return self._structure(snapshot, record) if record else None

    def _structure(self, snapshot: Snapshot, record: _Record) -> Structure | None:
        with self._lock:
            if record[:2] in self._cache:
                return self._cache[record[:2]]
        column = "dag_version_id" if snapshot.schema.has_versions else "dag_id"
        structure = parse_structure(
            *snapshot.rows(DOCUMENT.format(column=column), key=record.key)[0]
        )
        with self._lock:
            self._cache[record[:2]] = structure
        return structure


def size_tables(snapshot: Snapshot) -> tuple[str, ...]:
    """Without these, a lost last index is found only by memory and the log."""
    return ("xcom_v1", "xcom_v2") if snapshot.schema.has_regions else ("task_map", "xcom")


def read_sizes(
    snapshot: Snapshot, structures: Mapping[int, RunStructure]
) -> defaultdict[int, dict[str, int]]:
    """By run, the size of each producer's output."""
    producers = {
        run: names
        for run, structure in structures.items()
        if (names := {name for each in structure.versions for name in each.structure.producers})
    }
    sizes: defaultdict[int, dict[str, int]] = defaultdict(dict)
    if not producers:
        return sizes
    tasks = sorted(set().union(*producers.values()))
    queries = {
        "xcom": SIZES_IN_XCOM.format(table="xcom", length="CAST(NULL AS DECIMAL)"),
        "task_map": SIZES_IN_TASK_MAP,
        "xcom_v1": SIZES_IN_XCOM.format(table="xcom_v1", length="mapped_length"),
        "xcom_v2": SIZES_IN_XCOM_V2,
    }
    for table in filter(snapshot.schema.has, size_tables(snapshot)):
        for run, task_id, size in snapshot.rows(queries[table], ids=list(producers), tasks=tasks):
            if size is not None:
                sizes[run][task_id] = int(size)
    return sizes


def _records(snapshot: Snapshot, sql: str, keys: Collection[str]) -> dict[str, _Record]:
    return {
        key: _Record(key, dag_hash, as_utc(created), as_utc(updated))
        for key, dag_hash, created, updated in (snapshot.rows(sql, keys=list(keys)) if keys else ())
    }


def _earlier_versions(snapshot: Snapshot, ids: list[int]) -> Sequence[tuple[int, str]]:
    schema = snapshot.schema
    sql = EARLIER_VERSIONS.format(
        join=snapshot.join_in_order,
        table="task_instance" if schema.has_regions else "task_instance_history",
        archived="AND h.working_set IS NULL" if schema.has_regions else "",
    )
    return snapshot.rows(sql, ids=ids)
