"""Which runs are new, and cheap checksums that show whether one has changed."""

from collections.abc import Collection
from sys import intern
from typing import NamedTuple

from ti_watchdog.metadb.batches import FIELD, checksum, concat, pack, read_packed, text_or_empty
from ti_watchdog.metadb.dag_runs import RunName, RunRef
from ti_watchdog.metadb.run_structures import dag_settings
from ti_watchdog.metadb.schema import Schema
from ti_watchdog.metadb.source import Source
from ti_watchdog.vanished.read.rows import fingerprint_of_rows, identity_of_row, of_each_run
from ti_watchdog.vanished.read.surroundings import mark_of_consumers

GLANCES = "SELECT COUNT(*), {packed} FROM dag_run dr {index} WHERE id IN :ids"
"""Each poll, for up to 500 runs at a time: each run's state, and a checksum of its rows."""

IDS_AFTER = "SELECT id FROM dag_run {index} WHERE id > :after ORDER BY id LIMIT :most"
"""When there are new runs: their ids."""

EXISTING_IDS = "SELECT id FROM dag_run WHERE id IN :ids"
"""For two minutes after a run id was skipped: whether its transaction has committed since."""

IDS_BY_NAME = """
SELECT id, dag_id, run_id FROM dag_run WHERE dag_id IN :dag_ids AND run_id IN :run_ids
"""
"""When the log or a row in flight names a run that is not watched: its id."""


KNOWN_DAGS = "SELECT dag_id FROM dag WHERE dag_id IN :dag_ids"
"""When a watched run is gone: whether its DAG was deleted too."""

STAMPS = """
SELECT dr.id, dr.state, dr.start_date, {columns} FROM dag_run dr {by_id} WHERE dr.id IN :ids
"""
"""Each poll, for up to 30 runs with incidents: whether their rows or their DAGs have changed."""

OF_DAG = "(SELECT {value} FROM {table} d WHERE d.dag_id = dr.dag_id)"


class Glance(NamedTuple):
    """What each poll reads of a run."""

    ref: RunRef
    incarnation: str
    """Tells a run from a deleted one with the same id, which only SQLite hands out again."""
    state: str | None
    updated_at: str | None
    fingerprint: str


def required_tables(schema: Schema) -> list[str]:
    """Without one of these, an ordinary removal could look like a loss."""
    tables = ["dag", "job", "log", "serialized_dag", "trigger"]
    if schema.has_regions:
        return [*tables, "dynamic_region"]
    return [*tables, "task_instance_history"] if schema.has_versions else tables


def read_glances(source: Source, ids: Collection[int]) -> dict[int, Glance]:
    schema = source.schema
    fingerprint = of_each_run(source, fingerprint_of_rows(source))
    created_at = schema.column_or_null("dag_run", "created_at")
    incarnation = f"COALESCE({created_at}, queued_at, '')" if source.dialect == "sqlite" else "''"
    nullable = map(text_or_empty, ("state", "updated_at"))
    fields = "id", incarnation, *nullable, fingerprint, "dag_id", "run_id"
    sql = GLANCES.format(packed=pack(source, *fields), index=schema.using_primary_key)
    found = read_packed(source, sql, ids=list(ids))
    glances = {}
    for record in found:
        run, incarnation, state, updated, fingerprint, dag_id, run_id = record.split(FIELD, 6)
        ref = RunRef(int(run), intern(dag_id), intern(run_id))  # Several records keep these.
        glances[ref.id] = Glance(
            ref, incarnation, intern(state) or None, updated or None, fingerprint
        )
    return glances


def ids_after(source: Source, after: int, most: int) -> list[int]:
    sql = IDS_AFTER.format(index=source.schema.using_primary_key)
    return [run for (run,) in source.rows(sql, after=after, most=most)]


def existing_ids(source: Source, ids: Collection[int]) -> set[int]:
    return {run for (run,) in source.rows(EXISTING_IDS, ids=list(ids))} if ids else set()


def ids_by_name(source: Source, names: Collection[RunName]) -> list[int]:
    if not names:
        return []
    dag_ids, run_ids = (sorted(set(column)) for column in zip(*names, strict=True))
    rows = source.rows(IDS_BY_NAME, dag_ids=dag_ids, run_ids=run_ids)
    return [run for run, dag_id, run_id in rows if (dag_id, run_id) in names]


def known_dags(source: Source, dag_ids: Collection[str]) -> set[str]:
    return {dag_id for (dag_id,) in source.rows(KNOWN_DAGS, dag_ids=list(dag_ids))}


def read_stamps(source: Source, ids: Collection[int]) -> dict[int, str]:
    """A stamp changes with anything that a run's incidents depend on.

    By `dag_run.id`.
    """
    schema = source.schema
    version = schema.column_or_null("task_instance", "dag_version_id", "ti")
    fields = identity_of_row(source), "ti.state", "ti.try_number", "ti.end_date", version
    settings = concat(source, ":", *map(text_or_empty, dag_settings(schema)))
    columns = [
        of_each_run(source, checksum(source, concat(source, "", *map(text_or_empty, fields)))),
        OF_DAG.format(value=settings, table="dag"),
        mark_of_consumers(schema),
    ]
    if not schema.has_versions:
        columns += ["dr.dag_hash", OF_DAG.format(value="dag_hash", table="serialized_dag")]
    elif schema.has("dag_version"):
        columns.append(OF_DAG.format(value="MAX(version_number)", table="dag_version"))
    sql = STAMPS.format(columns=", ".join(columns), by_id=schema.using_primary_key)
    return {run: repr(stamp) for run, *stamp in source.rows(sql, ids=list(ids))}
