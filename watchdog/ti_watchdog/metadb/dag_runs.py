"""DAG runs in one form for every release of Airflow, and what people have asked of them."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from sys import intern
from typing import NamedTuple

from ti_watchdog.metadb.batches import FIELD, pack, read_packed, text_or_empty
from ti_watchdog.metadb.schema import Schema
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc

NO_STATE = "none"
UNMAPPED = -1
LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
IN_FLIGHT = (
    "scheduled",
    "queued",
    "running",
    "deferred",
    "restarting",
    "up_for_retry",
    "up_for_reschedule",
    "awaiting_input",
)
FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
FAILED = ("failed", "upstream_failed")
ACTIVE_RUN = ("queued", "running")

# Events of Airflow's log.
CLEAN_UP = "cli_cleanup_tables"
API_CLEARS = ("post_clear_task_instances", "clear_dag_run")
CLEARS = (
    *(prefix + name for name in API_CLEARS for prefix in ("", "api.", "ui.")),
    *("clear_dag_runs", "clear_dag_run_partitions", "cli_task_clear"),
    *("clear", "dagrun_clear", "action_clear", "action_clear_downstream"),
)

IDS_PER_QUERY = 20_000

# One equality for each state: PostgreSQL has a partial index for each, and with stale statistics
# MySQL reads a whole index for a range of it.
ACTIVE_RUNS = """
SELECT COUNT(*), {packed} FROM (
    SELECT id FROM dag_run {index} WHERE state = 'running'
    UNION ALL SELECT id FROM dag_run {index} WHERE state = 'queued') active
"""
"""Each poll: the ids of the runs that are queued or running."""

RUNS = "SELECT COUNT(*), {packed} FROM dag_run {index} WHERE id IN :ids"
"""For runs that are new, changed or audited: their state, dates and DAG version."""

# No date of dag_run that a clear moves has an index, so the window is read in ranges of ids.
RUNS_IN_WINDOW = """
SELECT COUNT(*), {packed} FROM dag_run
WHERE id >= :first AND id < :after
  AND (state IN ('queued', 'running') OR :everything = 1
       OR end_date >= :since OR start_date >= :since
       OR (end_date IS NULL AND updated_at >= :since))
"""
"""The runs of a period: for an audit among 20,000 ids at a time, for the first polls 2,000."""

NEXT_ID = "SELECT MIN(id) FROM dag_run WHERE id >= :first"
"""After each such range: where the next begins."""

# Only `extra` names the tasks, and a request may name several runs or DAGs.
# The count keeps PostgreSQL from walking back through the whole log.
LAST_REQUEST = """
SELECT MAX(dttm), COUNT(*) FROM log {index}
WHERE event IN :events AND dttm >= :since AND dttm <= :until
  AND COALESCE(dag_id, '~') IN (:dag_id, '~') AND COALESCE({run_id}, :run_id) = :run_id
"""
"""For a run in doubt: when someone last asked for a clear, a mark or a clean-up that may be its."""

RunName = tuple[str, str]
"""The DAG id and the run id."""


class RunRef(NamedTuple):
    id: int
    dag_id: str
    run_id: str

    @property
    def name(self) -> RunName:
        return self.dag_id, self.run_id

    @property
    def group(self) -> str:
        """Stored with its incidents, so what goes into it can never change."""
        facts = json.dumps([self.id, self.dag_id, self.run_id])
        return "run:" + hashlib.sha256(facts.encode()).hexdigest()[:20]


@dataclass(frozen=True, slots=True)
class Run:
    ref: RunRef
    state: str | None
    run_type: str
    logical_date: datetime | None
    start_date: datetime | None
    end_date: datetime | None
    updated_at: datetime | None
    born_at: datetime | None
    """Its creation, or where Airflow does not keep that, its latest queueing or start, if any."""
    born_after: datetime | None
    """No later than its creation, even if a clear has moved `born_at`."""
    was_cleared: bool
    version: str | None
    """The DAG version that it was created with; in Airflow 2, the DAG's hash."""
    is_pinned: bool = False
    """It has a bundle version, so the scheduler keeps it on its own code."""
    queued_at: datetime | None = None
    began_on_airflow_2: bool = False
    is_test: bool = False
    """Airflow 3 made it for `dags test`. Airflow 2 does not say."""
    decided_at: datetime | None = field(default=None, compare=False)
    """When the scheduler last began to look at it, which it does at each of its loops."""

    @property
    def has_lost_its_version(self) -> bool:
        """Deleting a DAG version takes it out of the runs that were created with it."""
        return self.version is None and not (self.began_on_airflow_2 or self.is_test)

    @property
    def may_have_been_cleared(self) -> bool:
        """Airflow 2.7 does not count clears."""
        return self.was_cleared or self.born_after != self.born_at

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_RUN

    @property
    def ended_at(self) -> datetime | None:
        return None if self.is_active else self.end_date or self.updated_at


def active_runs(source: Source) -> list[int]:
    index = source.schema.using("idx_dag_run_running_dags")
    sql = ACTIVE_RUNS.format(packed=pack(source, "CONCAT(id)"), index=index)
    return list(map(int, read_packed(source, sql)))


def read_runs(source: Source, ids: Collection[int]) -> list[Run]:
    schema = source.schema
    optional = partial(schema.column_or_null, "dag_run")
    columns = (
        schema.logical_date,
        *("start_date", "end_date", "updated_at", "queued_at", optional("created_at")),
        "last_scheduling_decision",
        *("state", "run_type", optional("clear_number"), optional("triggered_by")),
        "created_dag_version_id" if schema.has_versions else "dag_hash",
        f"CASE WHEN {optional('bundle_version')} IS NOT NULL THEN 'pinned' END",
    )
    packed = pack(source, *map(text_or_empty, columns), "id", "dag_id", "run_id")
    sql = RUNS.format(packed=packed, index=schema.using_primary_key)
    return [_run(record, schema) for record in read_packed(source, sql, ids=list(ids))]


def _run(record: str, schema: Schema) -> Run:
    *fields, run, dag_id, run_id = record.split(FIELD, 15)
    dates = (as_utc(each or None) for each in fields[:7])
    logical, start, end, updated, queued, created, decided = dates
    state, run_type, clears, triggered_by, version, is_pinned = fields[7:]
    # `dags test` passes the logical date off as the start.
    true_start = None if start == logical and not queued else start
    born = min(filter(None, (created, queued, true_start)), default=None)
    is_first_birth = created or clears == "0"
    born_after = born if is_first_birth else min(filter(None, (born, logical)), default=None)
    return Run(
        RunRef(int(run), dag_id, run_id),
        *(state or None, run_type, logical, start, end, updated, born, born_after),
        was_cleared=bool(int(clears or 0)),
        version=version or None,
        is_pinned=bool(is_pinned),
        queued_at=queued,
        # Airflow 3 says who triggered each run of its own, and leaves migrated ones blank.
        began_on_airflow_2=not (schema.has_versions and (version or triggered_by)),
        is_test=triggered_by == "TEST",
        decided_at=decided,
    )


def runs_in_window(
    source: Source, since: datetime | None, first: int, span: int = IDS_PER_QUERY
) -> tuple[list[tuple[int, str]], int | None]:
    """The id and DAG of each such run among some ids, and the first id after them."""
    found = read_packed(
        source,
        RUNS_IN_WINDOW.format(packed=pack(source, "id", "dag_id")),
        first=first,
        after=first + span,
        since=since or source.now,
        everything=int(since is None),
    )
    runs = [
        (int(run), intern(dag_id)) for run, _, dag_id in (each.partition(FIELD) for each in found)
    ]
    return runs, source.value(NEXT_ID, first=first + span)


def last_request(
    source: Source,
    run: RunRef,
    events: Collection[str],
    since: datetime,
    until: datetime | None = None,
) -> datetime | None:
    """A logged request shows intent, not success."""
    sql = LAST_REQUEST.format(
        run_id=source.schema.column_or_null("log", "run_id"),
        index=source.schema.using("idx_log_event"),
    )
    asked_at: datetime | None = source.value(
        sql,
        events=list(events),
        since=since,
        until=until or source.now + timedelta(days=365),
        dag_id=run.dag_id,
        run_id=run.run_id,
    )
    return as_utc(asked_at)
