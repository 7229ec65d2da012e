"""Which runs have ended or are passed by, and what their rows and the log say of them."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from ti_watchdog.incomplete.evidence import Cause, UnparsedDag
from ti_watchdog.incomplete.judge import (
    REMOVED,
    UNFINISHED_TRY,
    Block,
    Ending,
    RemovedRow,
    Tally,
    Traces,
)
from ti_watchdog.metadb.batches import checksum, concat, text_or_empty
from ti_watchdog.metadb.dag_runs import CLEAN_UP, CLEARS, NO_STATE, UNMAPPED, RunRef, last_request
from ti_watchdog.metadb.run_structures import dag_settings
from ti_watchdog.metadb.schema import Schema
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc, iso

MOST_NEW_RUNS, MOST_NEW_LOG_ENTRIES = 1000, 20_000
MOST_REMOVED_ROWS = 500

# Airflow 2 logs a request to its API under one of three names, by who sent it.
API_PREFIXES = ("", "api.", "ui.")
RUN_MARKS = (
    *(prefix + "update_dag_run_state" for prefix in API_PREFIXES),
    *("patch_dag_run", "bulk_dag_runs", "dagrun_success", "dagrun_failed", "dagrun.edit"),
    *("action_set_success", "action_set_failed"),
)
TASK_MARKS = tuple(
    prefix + name
    for name in (
        "patch_task_instance",
        "patch_mapped_task_instance",
        "post_set_task_instances_state",
    )
    for prefix in API_PREFIXES
)
TASK_EVENTS = ("success", "skipped", *UNFINISHED_TRY, *TASK_MARKS)
# A request is logged before it is carried out, and a try's last event after its end.
REQUEST_LEAD, EVENT_LAG = timedelta(seconds=30), timedelta(seconds=5)

NEWEST = "SELECT (SELECT MAX(id) FROM dag_run), (SELECT MAX(id) FROM log)"
"""At every sixth poll: whether there are new runs or log entries."""

ENDED_UNSEEN = """
SELECT id FROM dag_run {by_id}
WHERE id > :after_run AND id <= :through_run AND state IN ('success', 'failed')
UNION
SELECT (SELECT dr.id FROM dag_run dr
        WHERE dr.dag_id = l.dag_id AND dr.{name} = l.{name} AND dr.state IN ('success', 'failed'))
FROM (SELECT DISTINCT dag_id, {name} FROM log {by_id}
      WHERE id > :after_log AND id <= :through_log) l
"""
"""When there are: those of the new runs, and of the runs that the entries name, that have ended."""

PASSED_BY = """
SELECT dr.id, dr.dag_id, dr.last_scheduling_decision, dr.queued_at, dr.due_at,
       d.dag_id IS NULL OR {is_stale}, d.is_paused, d.last_parsed_time, d.has_import_errors,
       dr.state = 'running' OR (dr.run_type <> 'backfill' AND d.max_active_runs > (
           SELECT COUNT(*) FROM dag_run other
           WHERE other.dag_id = dr.dag_id AND other.state = 'running'))
FROM (SELECT {columns} FROM dag_run {index} WHERE state = 'running' AND {is_the_schedulers}
      UNION ALL
      SELECT {columns} FROM dag_run {index} WHERE state = 'queued' AND {is_the_schedulers}) dr
LEFT JOIN dag d ON d.dag_id = dr.dag_id
WHERE d.dag_id IS NULL OR {is_stale} OR dr.lacks_its_version
"""
"""At every sixth poll: active runs whose DAG is no longer parsed, or whose version is gone."""


OF_AN_ACTIVE_RUN = """id, dag_id, state, run_type, last_scheduling_decision, queued_at,
{due_at} AS due_at, {lacks_its_version} AS lacks_its_version"""

# The highest rank decides, so in a red run a failed row outweighs those that never started.
WORTH_A_LOOK = """
SELECT dr.id FROM dag_run dr {by_id}
WHERE dr.id IN :ids AND dr.state IN ('success', 'failed') AND 1 = (
    SELECT MAX(CASE
        WHEN dr.state = 'failed' AND ti.state = 'failed' THEN 2
        WHEN dr.state = 'failed' AND ti.state = 'upstream_failed' OR ti.state IS NULL THEN 1
        WHEN dr.state = 'failed' THEN 0
        WHEN ti.state IN ('removed', 'scheduled', 'up_for_retry', 'up_for_reschedule') THEN 1
        WHEN {may_have_moved} THEN 1 ELSE 0 END)
    FROM task_instance ti {index} WHERE ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id AND {live})
"""
"""For runs that have just ended, or are audited: the few whose rows do not fit their outcome."""

STAMPS = """
SELECT dr.id, (SELECT {rows} FROM task_instance ti {index}
               WHERE ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id AND {live}),
       dr.state, dr.end_date, dr.dag_id, dr.run_id
FROM dag_run dr {by_id} WHERE dr.id IN :ids
"""
"""For those, and in turn for runs with incidents: whether a state has changed."""

TALLIES = """
SELECT ti.task_id, ti.state, COUNT(*), MIN({map_index}), MAX({map_index}), MIN(ti.start_date),
       MAX(ti.updated_at), MAX(COALESCE(ti.try_number, 0)), {version}
FROM task_instance ti {index} {regions}
WHERE ti.dag_id = :dag_id AND ti.run_id = :run_id AND {live} GROUP BY 1, 2, 9
"""
"""For a run that may be incomplete: its rows, summed up by task and state."""

REMOVED_ROWS = """
SELECT ti.task_id, {map_index}, ti.start_date, ti.end_date,
       ti.try_number <= ti.max_tries, {recorded}
FROM task_instance ti {index} {regions}
WHERE ti.dag_id = :dag_id AND ti.run_id = :run_id AND {live} AND ti.state = 'removed'
  AND (ti.start_date IS NOT NULL OR ti.try_number > 1)
ORDER BY ti.end_date IS NOT NULL, ti.try_number DESC, ti.end_date DESC LIMIT :most
"""
"""For a green run with removed rows: up to 500 that may have begun, the likeliest first."""

RECORDED_STATE = """(
SELECT MAX(h.state) FROM task_instance_history h
WHERE h.dag_id = ti.dag_id AND h.task_id = ti.task_id AND h.run_id = ti.run_id
  AND h.map_index = ti.map_index AND h.start_date = ti.start_date)"""

LAST_EVENTS = """
SELECT task_id, map_index, event, MAX(dttm) FROM log {index}
WHERE dag_id = :dag_id AND task_id IN :tasks AND {name} = :run
  AND (map_index IN :indexes OR map_index IS NULL)
  AND event IN :events AND dttm >= :since AND dttm <= :until
GROUP BY task_id, map_index, event
"""
"""For those rows, and for tasks that a run has gained without a row: what they last did."""


class Bookmarks(NamedTuple):
    """The highest ids that have been looked at."""

    run: int
    log: int


class Stamp(NamedTuple):
    rows: int
    text: str


class Sighting(NamedTuple):
    at: datetime
    event: str


def require_tables(schema: Schema) -> None:
    schema.require("dag", "log", "serialized_dag")
    if schema.has_versions:
        schema.require("dynamic_region" if schema.has_regions else "task_instance_history")


def newest_ids(source: Source) -> Bookmarks:
    return Bookmarks(*(each or 0 for each in source.rows(NEWEST)[0]))


def ended_unseen(source: Source, since: Bookmarks, newest: Bookmarks) -> tuple[set[int], Bookmarks]:
    """Runs that may have begun, or been cleared, and have ended between two polls."""
    through = Bookmarks(
        min(newest.run, since.run + MOST_NEW_RUNS),
        min(newest.log, since.log + MOST_NEW_LOG_ENTRIES),
    )
    if through == since:
        return set(), since
    sql = ENDED_UNSEEN.format(by_id=source.schema.using_primary_key, name=_run_in_log(source))
    rows = source.rows(
        sql,
        after_run=since.run,
        through_run=through.run,
        after_log=since.log,
        through_log=through.log,
    )
    return {run for (run,) in rows if run}, through


def passed_by(source: Source) -> dict[int, Block]:
    """By `dag_run.id`."""
    schema = source.schema
    due_at, lacks_its_version = "execution_date", "1 = 0"
    # A test run has no hash and was never queued. Any other can lose its hash with its DAG.
    is_the_schedulers = "(dag_hash IS NOT NULL OR queued_at IS NOT NULL) AND run_type <> 'backfill'"
    if schema.has_versions:
        due_at = "run_after"
        lacks_its_version = "bundle_version <> '' AND created_dag_version_id IS NULL"
        is_the_schedulers = "(triggered_by IS NULL OR triggered_by <> 'TEST')"
    sql = PASSED_BY.format(
        columns=OF_AN_ACTIVE_RUN.format(due_at=due_at, lacks_its_version=lacks_its_version),
        index=schema.using("idx_dag_run_running_dags"),
        is_the_schedulers=is_the_schedulers,
        is_stale=dag_settings(schema)[2],
    )
    blocks = {}
    for run, dag_id, decided, queued, due, is_gone, *of_dag, has_its_turn in source.rows(sql):
        is_paused, parsed, has_errors = of_dag
        signs = (decided, parsed or queued) if is_gone else (decided, queued, due)
        dag = UnparsedDag(last_parsed_at=iso(as_utc(parsed)), has_import_errors=bool(has_errors))
        blocks[run] = Block(
            Cause.DAG_GONE if is_gone else Cause.DAG_VERSION_GONE,
            dag_id,
            bool(is_paused),
            max((as_utc(at) for at in signs if at), default=None),
            bool(has_its_turn),
            dag if is_gone else None,
        )
    return blocks


def worth_a_look(source: Source, ids: Collection[int]) -> set[int]:
    # A clear can move a run and all its rows to one version, and leave the old one in the history.
    moved = "ti.dag_version_id <> dr.created_dag_version_id OR dr.clear_number > 0"
    sql = WORTH_A_LOOK.format(
        may_have_moved=moved if source.schema.has_versions else "1 = 0", **_of_rows(source.schema)
    )
    return {run for (run,) in source.rows(sql, ids=list(ids))}


def read_stamps(source: Source, ids: Collection[int]) -> dict[int, Stamp]:
    """By `dag_run.id`, of the runs that exist."""
    of_row = concat(source, ":", "ti.task_id", text_or_empty("ti.state"))
    rows = concat(source, ":", "COUNT(*)", checksum(source, of_row))
    sql = STAMPS.format(rows=rows, **_of_rows(source.schema))
    return {
        run: Stamp(int(summary.partition(":")[0]), repr((summary, state, iso(as_utc(end)), *name)))
        for run, summary, state, end, *name in (source.rows(sql, ids=list(ids)) if ids else ())
    }


def read_tallies(source: Source, run: RunRef) -> tuple[list[Tally], set[str]]:
    """And the DAG versions that the rows name."""
    version = text_or_empty(source.schema.column_or_null("task_instance", "dag_version_id", "ti"))
    sql = TALLIES.format(version=version, **_of_rows(source.schema))
    rows = source.rows(sql, dag_id=run.dag_id, run_id=run.run_id)
    tallies = [
        Tally(
            task_id, state or NO_STATE, count, lowest, highest, as_utc(start), as_utc(update), tries
        )
        for task_id, state, count, lowest, highest, start, update, tries, _ in rows
    ]
    return tallies, {row[-1] for row in rows}


def read_traces(source: Source, ending: Ending) -> Traces:
    run, ended_at = ending.run, ending.ended_at
    # To write a note is logged like a mark, but does not touch the run.
    until = max(ended_at, run.updated_at or ended_at) + EVENT_LAG
    if last_request(source, run.ref, RUN_MARKS, ended_at - REQUEST_LEAD, until):
        return Traces(was_marked=True)
    traces, born_at = Traces(), run.born_after or ended_at
    if absent := ending.added_without_a_row:
        # A mapped task that has run has an event of its first index.
        events = _last_events(source, ending, absent, (UNMAPPED, 0), born_at, source.now)
        cleaned_at = last_request(source, run.ref, [CLEAN_UP], born_at)
        traces = Traces(logged={task_id for task_id, _ in events}, cleaned_at=cleaned_at)
    has_removed_rows = run.state == "success" and ending.in_state(REMOVED)
    if has_removed_rows and (removed := _removed_rows(source, ending, born_at)):
        cleared_at = last_request(source, run.ref, CLEARS, born_at, ended_at)
        traces = traces._replace(removed=removed, cleared_at=cleared_at)
    return traces


def _removed_rows(source: Source, ending: Ending, born_at: datetime) -> list[RemovedRow]:
    schema, run = source.schema, ending.run.ref
    recorded = RECORDED_STATE if schema.has("task_instance_history") else "NULL"
    sql = REMOVED_ROWS.format(recorded=recorded, **_of_rows(schema))
    found = source.rows(sql, dag_id=run.dag_id, run_id=run.run_id, most=MOST_REMOVED_ROWS)
    if not found:
        return []
    tasks, indexes, starts, *_ = zip(*found, strict=True)
    since = min(as_utc(at) or born_at for at in starts) - REQUEST_LEAD
    events = _last_events(source, ending, tasks, indexes, since, ending.ended_at + EVENT_LAG)
    rows = []
    for task_id, index, start, end, has_tries_left, in_history in found:
        # A request names no index, so it may have been for this row.
        sightings = filter(None, (events.get((task_id, index)), events.get((task_id, None))))
        at, state = max(sightings, default=(None, in_history))
        dates = as_utc(start), as_utc(end)
        rows.append(RemovedRow(task_id, index, *dates, bool(has_tries_left), state, at))
    return rows


def _last_events(
    source: Source,
    ending: Ending,
    tasks: Sequence[str],
    indexes: Sequence[int],
    since: datetime,
    until: datetime,
) -> dict[tuple[str, int | None], Sighting]:
    """By task and map index."""
    schema, run, name = source.schema, ending.run, _run_in_log(source)
    sql = LAST_EVENTS.format(
        index=schema.using("idx_log_task_instance") or schema.using("idx_log_dttm"), name=name
    )
    rows = source.rows(
        sql,
        dag_id=run.ref.dag_id,
        run=run.ref.run_id if name == "run_id" else run.logical_date,
        tasks=sorted(set(tasks)),
        indexes=sorted(set(indexes)),
        events=list(TASK_EVENTS),
        since=since,
        until=until,
    )
    in_order = sorted(rows, key=lambda row: as_utc(row[3]))
    return {(task, index): Sighting(as_utc(at), event) for task, index, event, at in in_order}


def _run_in_log(source: Source) -> str:
    """The column by which the log names a run."""
    return "run_id" if source.schema.has("log", "run_id") else "execution_date"


def _of_rows(schema: Schema) -> dict[str, str]:
    return {
        "by_id": schema.using_primary_key,
        "index": schema.using("ti_dag_run"),
        "live": schema.live(),
        "regions": schema.region_join,
        "map_index": schema.map_index,
    }
