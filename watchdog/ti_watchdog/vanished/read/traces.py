"""Traces of what may have removed a run's rows: clean-ups, deletes by hand, triggers."""

import re
from collections.abc import Collection
from datetime import UTC, datetime

from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.model import Run
from ti_watchdog.vanished.read import log
from ti_watchdog.vanished.residue import (
    CLEAN_UP,
    DAG_DELETES,
    UI_ROW_DELETES,
    UI_RUN_DELETE,
    Traces,
)

# _airflow_deleted__task_instance__20260105100003
ARCHIVE_TABLE = re.compile(r"_airflow_deleted__task_instance__(\d{14})")
EARLIER_RUNS_READ = 3

EARLIER_RUNS = (
    "SELECT run_id FROM dag_run WHERE dag_id = :dag_id AND id < :id ORDER BY id DESC LIMIT :most"
)
"""For a run that may have lost a row: the three runs of its DAG before it."""

EARLIEST_START = """
SELECT MIN(start_date) FROM task_instance {index} WHERE dag_id = :dag_id AND run_id IN :run_ids
"""
"""For a run that may have lost a row: whether older rows of those runs have survived."""

SURVIVING_TRIGGERS = 'SELECT id FROM "trigger" WHERE id IN :ids'
"""For a missing row that was deferred: whether its trigger is gone too."""

FIRST_TRIGGER = 'SELECT MIN(id) FROM "trigger"'
"""For a run that may have lost a row: the oldest trigger that is left."""

SUBDAG_RUNS = "SELECT dag_id FROM dag_run WHERE dag_id IN :dag_ids AND run_id = :run_id"
"""For a missing row of a SubDAG's operator: whether the SubDAG still has its run."""


def read_traces(
    snapshot: Snapshot,
    run: Run,
    since: datetime,
    trigger_ids: Collection[int],
    subdag_ids: Collection[str],
) -> Traces:
    deletes = () if snapshot.schema.has_versions else (*UI_ROW_DELETES, UI_RUN_DELETE, *DAG_DELETES)
    logged = log.operations(snapshot, (CLEAN_UP, *deletes), since)
    triggers = snapshot.rows(SURVIVING_TRIGGERS, ids=list(trigger_ids)) if trigger_ids else []
    subdags = subdag_ids and snapshot.rows(
        SUBDAG_RUNS, dag_ids=list(subdag_ids), run_id=run.ref.run_id
    )
    return Traces(
        clean_ups=(*(each.at for each in logged if each.name == CLEAN_UP), *_archivings(snapshot)),
        deletes=tuple(each for each in logged if each.name != CLEAN_UP),
        first_log_entry=log.first_entry(snapshot),
        earlier_runs_started=_earlier_runs_started(snapshot, run),
        surviving_triggers=frozenset(row[0] for row in triggers),
        first_trigger=snapshot.value(FIRST_TRIGGER),
        subdags_with_run=frozenset(row[0] for row in subdags),
    )


def _archivings(snapshot: Snapshot) -> list[datetime]:
    """A clean-up with a cut-off in the future removes its own log row, but not its archive."""
    return [
        datetime.strptime(match[1], "%Y%m%d%H%M%S").replace(microsecond=999_999, tzinfo=UTC)
        for match in map(ARCHIVE_TABLE.fullmatch, snapshot.schema.columns)
        if match
    ]


def _earlier_runs_started(snapshot: Snapshot, run: Run) -> datetime | None:
    dag_id = run.ref.dag_id
    earlier = snapshot.rows(EARLIER_RUNS, dag_id=dag_id, id=run.ref.id, most=EARLIER_RUNS_READ)
    if not earlier:
        return None
    sql = EARLIEST_START.format(index=snapshot.schema.using("ti_dag_run"))
    started: datetime | None = snapshot.value(
        sql, dag_id=dag_id, run_ids=[row[0] for row in earlier]
    )
    return as_utc(started)
