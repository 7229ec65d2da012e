"""The DAG versions of runs, and how sure it is that a run used them."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace
from datetime import datetime, timedelta

from ti_watchdog.metadb.batches import Steps
from ti_watchdog.metadb.dag_runs import Run
from ti_watchdog.metadb.schema import Schema
from ti_watchdog.metadb.source import Source
from ti_watchdog.metadb.structure import DagToday, RunStructure, Structure, Version
from ti_watchdog.metadb.versions import Record, VersionReader, latest_version
from ti_watchdog.timestamps import as_utc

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

OUTDATED_VERSIONS = """
SELECT CONCAT(id) FROM dag_version v WHERE id IN :keys AND version_number < (
    SELECT MAX(version_number) FROM dag_version later WHERE later.dag_id = v.dag_id)
"""
"""For such runs: which of those versions are not their DAG's newest."""

DAG_SETTINGS = "SELECT {columns} FROM dag WHERE dag_id = :dag_id"
"""For a run that may have lost a row or has an incident: what holds back its DAG's runs."""

LAST_PARSED = "SELECT last_parsed_time FROM dag WHERE dag_id = :dag_id"
"""For a SubDAG's run that is under five minutes old: whether its file has been read since."""

# A clear can move a run and all its rows to a new version without adding that version's tasks.
EARLIER_VERSIONS = """
SELECT DISTINCT dr.id, CONCAT(h.dag_version_id) FROM dag_run dr {by_id}
{join} {table} h {index} ON h.dag_id = dr.dag_id AND h.run_id = dr.run_id
WHERE dr.id IN :ids AND h.dag_version_id IS NOT NULL {archived}
"""
"""For runs that are new, changed or audited: the DAG versions of their earlier tries."""


class StructureReader:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._versions = VersionReader()

    def read(
        self, source: Source, runs: Sequence[Run], of_rows: Mapping[int, Set[str]]
    ) -> Steps[dict[int, RunStructure]]:
        """By `dag_run.id`, like `of_rows`, which has the versions that each run's rows name."""
        if not runs:
            return {}
        if not source.schema.has_versions:
            names = {name for run in runs for name in (run.ref.dag_id, *_parents(run))}
            dags = yield from self._versions.read(source, names)
            return {run.ref.id: _of_airflow_2(source, run, dags) for run in runs}
        named = {run.ref.id: {*of_rows[run.ref.id], run.version or ""} - {""} for run in runs}
        for run_id, version in _earlier_versions(source, list(named)):
            named[run_id].add(version)
        found = yield from self._versions.read(source, set().union(*named.values()))
        outdated = _outdated(source, found.keys())
        today = {}
        for dag_id in {run.ref.dag_id for run in runs if not found.keys() & named[run.ref.id]}:
            today[dag_id] = yield from self._of_version(source, latest_version(source, dag_id))
        return {
            run.ref.id: _by_versions(run, named[run.ref.id], found, outdated)
            or RunStructure((), today[run.ref.dag_id], _why_no_version(run))
            for run in runs
        }

    def dag_today(
        self, source: Source, dag_id: str, structures: Mapping[int, RunStructure]
    ) -> Steps[dict[int, DagToday]]:
        """For runs of that DAG, by `dag_run.id`."""
        sql = DAG_SETTINGS.format(columns=", ".join(dag_settings(source.schema)))
        limit, *flags = next(iter(source.rows(sql, dag_id=dag_id)), (None, False, False, False))
        is_paused, is_stale, is_draining = map(bool, flags)
        newer: dict[int, Structure | None]
        if source.schema.has_versions:
            latest = latest_version(source, dag_id)
            older = [
                run for run, each in structures.items() if latest and latest not in each.version_ids
            ]
            newer = dict.fromkeys(
                older, (yield from self._of_version(source, latest)) if older else None
            )
        else:
            newer = {
                run: each.current
                for run, each in structures.items()
                if each.unjudged == DAG_CHANGED
            }
        return {
            run: DagToday(limit, is_paused, is_stale, run in newer, newer.get(run), is_draining)
            for run in structures
        }

    def _of_version(self, source: Source, version: str | None) -> Steps[Structure | None]:
        found = yield from self._versions.read(source, [version] if version else [])
        return next((record.structure for record in found.values()), None)


def dag_settings(schema: Schema) -> tuple[str, ...]:
    """SQL for a DAG's limit of active runs, and for whether it is paused, stale and draining."""
    is_stale = schema.column_or_null("dag", "is_stale")
    if schema.has("dag", "is_active"):
        is_stale = "NOT is_active"
    is_paused, is_draining = (
        schema.column_or_null("dag", f"is_{n}") for n in ("paused", "draining")
    )
    return "max_active_runs", is_paused, is_stale, is_draining


def _of_airflow_2(source: Source, run: Run, dags: Mapping[str, Record]) -> RunStructure:
    if (record := dags.get(run.ref.dag_id)) is None:
        return _of_subdag(source, run, [dags[name] for name in _parents(run) if name in dags])
    if (structure := record.structure) is None:
        return RunStructure(unjudged=DAG_UNREADABLE)
    as_today = RunStructure((Version(structure, record.updated_at),), structure)
    if record.dag_hash == run.version:
        return replace(as_today, tied=as_today.versions[0])
    if run.version is None and record.updated_at <= (run.ended_at or record.updated_at):
        return replace(as_today, presumed=NO_HASH)
    return RunStructure((), structure, DAG_CHANGED)


def _of_subdag(source: Source, run: Run, parents: list[Record]) -> RunStructure:
    """Its run has no hash, so only dates can tie it to what its parent holds today."""
    for record in parents:
        if record.structure is None:
            return RunStructure(unjudged=DAG_UNREADABLE)
        if structure := record.structure.subdags.get(run.ref.dag_id):
            break
    else:
        return RunStructure(unjudged=DAG_GONE)
    # It begins as running, so only a clear queues it, and that moves its start.
    born = run.born_after if run.queued_at else run.born_at
    if born is None or record.updated_at > born:
        return RunStructure((), structure, DAG_CHANGED, is_subdag=True)
    may_be_outdated = False
    if source.now - born < EDIT_LAG:
        parsed_at: datetime | None = source.value(LAST_PARSED, dag_id=record.key)
        may_be_outdated = parsed_at is not None and as_utc(parsed_at) < born
    return RunStructure(
        (Version(structure),),
        structure,
        presumed=NO_HASH if run.run_type == "backfill" else None,
        may_be_outdated=may_be_outdated,
        is_subdag=True,
    )


def _by_versions(
    run: Run, named: set[str], found: Mapping[str, Record], outdated: set[str]
) -> RunStructure | None:
    records = [found[key] for key in named if key in found]
    versions = {}
    for record in sorted(records, key=lambda each: (each.created_at, each.key)):
        if record.structure:
            is_rewritten = record.updated_at - (record.created_at or record.updated_at)
            changed_at = record.updated_at if is_rewritten > timedelta(seconds=1) else None
            versions[record.key] = Version(record.structure, changed_at, record.created_at)
    if not records:
        return None
    newest = next(reversed(versions.values()), None)
    current = newest.structure if newest else None
    if len(versions) < len(named):
        reason = _why_no_version(run) if len(records) < len(named) else DAG_UNREADABLE
        return RunStructure((), current, reason, frozenset(named))
    # Airflow 3 can give a migrated run's rows a version, and not add that version's tasks.
    presumed = _why_no_version(run) if run.began_on_airflow_2 else None
    tied = versions.get(run.version or "") if run.is_pinned else newest
    return RunStructure(
        tuple(versions.values()),
        current,
        VERSION_DELETED if run.has_lost_its_version else None,
        frozenset(named),
        presumed=TEST_RUN if run.is_test else presumed,
        may_have_moved_on=len(named) > 1 or (named <= outdated and not run.is_pinned),
        tied=tied if run.version and not run.is_test else None,
    )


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


def _outdated(source: Source, keys: Collection[str]) -> set[str]:
    if not (keys and source.schema.has("dag_version")):
        return set()
    return {key for (key,) in source.rows(OUTDATED_VERSIONS, keys=list(keys))}


def _earlier_versions(source: Source, ids: list[int]) -> Sequence[tuple[int, str]]:
    schema = source.schema
    sql = EARLIER_VERSIONS.format(
        join=source.join_in_order,
        by_id=schema.using_primary_key,
        index=schema.using_run_index if schema.has_regions else schema.using("idx_tih_dag_run"),
        table="task_instance" if schema.has_regions else "task_instance_history",
        archived="AND h.working_set IS NULL" if schema.has_regions else "",
    )
    return source.rows(sql, ids=ids)
