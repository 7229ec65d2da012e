"""The DAG versions of runs, and how sure it is that a run used them."""

import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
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
VERSION_DELETED = "its DAG version was deleted"
TEST_RUN = "it is a test run, which may have been given other code than the stored DAG"
NO_HASH = (
    "Airflow 2 does not record the code of a backfill or a test run, "
    "which may have been given only some of the tasks"
)
DAG_CHANGED = "its DAG has changed since, and Airflow 2 keeps only the current structure"
DAG_GONE = "its serialized DAG is gone"
DAG_UNREADABLE = "its serialized DAG could not be read"
# A worker makes a SubDAG's run from its own file, and may have an edit before the database has.
EDIT_LAG = timedelta(minutes=5)

RECORDS_BY_VERSION = """
SELECT dag_version_id || '', dag_hash, created_at, last_updated FROM serialized_dag
WHERE dag_version_id IN :keys
"""
"""For runs that are new, changed or audited: the hashes of their DAG versions."""

OUTDATED_VERSIONS = """
SELECT id || '' FROM dag_version v WHERE id IN :keys AND version_number < (
    SELECT MAX(version_number) FROM dag_version later WHERE later.dag_id = v.dag_id)
"""
"""For such runs: which of those versions are not their DAG's newest."""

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
"""For runs that are new, changed or audited: the hashes of their DAGs, or of a SubDAG's parents."""

LAST_PARSED = "SELECT last_parsed_time FROM dag WHERE dag_id = :dag_id"
"""For a SubDAG's run that is under five minutes old: whether its file has been read since."""

DOCUMENT = "SELECT data, data_compressed FROM serialized_dag WHERE {column} = :key"
"""For a hash that is not cached: the serialized DAG. Only its structure is kept."""

# A clear can move a run and all its rows to a new version without adding that version's tasks.
EARLIER_VERSIONS = """
SELECT DISTINCT dr.id, h.dag_version_id || '' FROM dag_run dr
{join} {table} h ON h.dag_id = dr.dag_id AND h.run_id = dr.run_id
WHERE dr.id IN :ids AND h.dag_version_id IS NOT NULL {archived}
"""
"""For runs that are new, changed or audited: the DAG versions of their earlier tries."""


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
            CACHED_TASKS, lambda each: min(each.size + 10, CACHED_TASKS) if each else 1
        )

    def read(
        self, snapshot: Snapshot, runs: Sequence[Run], rows: Mapping[int, PackedRows]
    ) -> dict[int, RunStructure]:
        if not runs:
            return {}
        if not snapshot.schema.has_versions:
            names = {name for run in runs for name in (run.ref.dag_id, *_parents(run))}
            dags = _records(snapshot, RECORDS_BY_DAG, names)
            return {run.ref.id: self._of_airflow_2(snapshot, run, dags) for run in runs}
        named = {run.ref.id: {*rows[run.ref.id].versions, run.version or ""} - {""} for run in runs}
        for run_id, version in _earlier_versions(snapshot, list(named)):
            named[run_id].add(version)
        found = _records(snapshot, RECORDS_BY_VERSION, set().union(*named.values()))
        outdated = _outdated(snapshot, found.keys())
        today = {
            dag_id: self._latest(snapshot, dag_id)
            for dag_id in {run.ref.dag_id for run in runs if not found.keys() & named[run.ref.id]}
        }
        return {
            run.ref.id: self._by_versions(snapshot, run, named[run.ref.id], found, outdated)
            or RunStructure((), today[run.ref.dag_id], _why_no_version(run))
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

    def _of_airflow_2(
        self, snapshot: Snapshot, run: Run, dags: Mapping[str, _Record]
    ) -> RunStructure:
        if (record := dags.get(run.ref.dag_id)) is None:
            return self._of_subdag(snapshot, run, [dags[n] for n in _parents(run) if n in dags])
        structure = self._structure(snapshot, record)
        if structure is None:
            return RunStructure(unjudged=DAG_UNREADABLE)
        as_today = RunStructure((Version(structure, record.updated_at),), structure)
        if record.dag_hash == run.version:
            return as_today
        if run.version is None and record.updated_at <= (run.ended_at or record.updated_at):
            return replace(as_today, presumed=NO_HASH)
        return RunStructure((), structure, DAG_CHANGED)

    def _of_subdag(self, snapshot: Snapshot, run: Run, parents: list[_Record]) -> RunStructure:
        """Its run has no hash, so only dates can tie it to what its parent holds today."""
        for record in parents:
            parent = self._structure(snapshot, record)
            if parent is None:
                return RunStructure(unjudged=DAG_UNREADABLE)
            if structure := parent.subdags.get(run.ref.dag_id):
                break
        else:
            return RunStructure(unjudged=DAG_GONE)
        # It begins as running, so only a clear queues it, and that moves its start.
        born = run.born_after if run.queued_at else run.born_at
        if born is None or record.updated_at > born:
            return RunStructure((), structure, DAG_CHANGED, is_subdag=True)
        may_be_outdated = False
        if snapshot.now - born < EDIT_LAG:
            parsed_at: datetime | None = snapshot.value(LAST_PARSED, dag_id=record.key)
            may_be_outdated = parsed_at is not None and as_utc(parsed_at) < born
        return RunStructure(
            (Version(structure),),
            structure,
            presumed=NO_HASH if run.run_type == "backfill" else None,
            may_be_outdated=may_be_outdated,
            is_subdag=True,
        )

    def _by_versions(
        self,
        snapshot: Snapshot,
        run: Run,
        named: set[str],
        found: Mapping[str, _Record],
        outdated: set[str],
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
            reason = _why_no_version(run) if len(records) < len(named) else DAG_UNREADABLE
            return RunStructure((), current, reason, frozenset(named))
        # Airflow 3 can give a migrated run's rows a version, and not add that version's tasks.
        presumed = _why_no_version(run) if run.began_on_airflow_2 else None
        return RunStructure(
            tuple(versions),
            current,
            VERSION_DELETED if run.has_lost_its_version else None,
            frozenset(named),
            presumed=TEST_RUN if run.is_test else presumed,
            may_have_moved_on=len(named) > 1 or (named <= outdated and not run.is_pinned),
        )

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


def _parents(run: Run) -> list[str]:
    """The DAGs that may hold this run's as a SubDAG, whose id is always `parent.task`."""
    parts = run.ref.dag_id.split(".") if run.version is None else []
    return [".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]


def _why_no_version(run: Run) -> str:
    if run.has_lost_its_version:
        return VERSION_DELETED
    if run.version:
        return DAG_GONE
    return TEST_RUN if run.is_test else NO_VERSION


def _records(snapshot: Snapshot, sql: str, keys: Collection[str]) -> dict[str, _Record]:
    return {
        key: _Record(key, dag_hash, as_utc(created), as_utc(updated))
        for key, dag_hash, created, updated in (snapshot.rows(sql, keys=list(keys)) if keys else ())
    }


def _outdated(snapshot: Snapshot, keys: Collection[str]) -> set[str]:
    if not (keys and snapshot.schema.has("dag_version")):
        return set()
    return {key for (key,) in snapshot.rows(OUTDATED_VERSIONS, keys=list(keys))}


def _earlier_versions(snapshot: Snapshot, ids: list[int]) -> Sequence[tuple[int, str]]:
    schema = snapshot.schema
    sql = EARLIER_VERSIONS.format(
        join=snapshot.join_in_order,
        table="task_instance" if schema.has_regions else "task_instance_history",
        archived="AND h.working_set IS NULL" if schema.has_regions else "",
    )
    return snapshot.rows(sql, ids=ids)
