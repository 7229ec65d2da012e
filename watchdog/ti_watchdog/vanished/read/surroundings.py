"""Reads what a run's plan must know beyond its rows, and the runs that its assets started.

No XCom's value, no stored state's value and no asset event's `extra` is read.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.dag_runs import IN_FLIGHT, NO_STATE, UNMAPPED, RunRef
from ti_watchdog.metadb.schema import Schema
from ti_watchdog.metadb.source import Source
from ti_watchdog.metadb.structure import Triggers
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.detect.case import (
    Backfill,
    Case,
    LastTry,
    Rival,
    Surroundings,
    TriggeredRun,
)
from ti_watchdog.vanished.model import Consumer, Key, Rows, first_start
from ti_watchdog.vanished.read.rows import require_few_seeks

MOST_KEYS = 500
MOST_RIVALS = 200
MOST_CANDIDATES = 20
MOST_WITH_STATE = 10_000
# Between the times that two of Airflow's processes give to one act.
SAME_MOMENT = timedelta(seconds=10)
# payments_{{ ds }}
EXPRESSION = re.compile(r"\{\{\s*(.*?)\s*\}\}")

TRIES = """
SELECT run_id, task_id, map_index, event, MIN(dttm), MAX(dttm) FROM log {index}
WHERE dag_id = :dag_id AND task_id IN :tasks AND run_id IN :runs AND map_index IN :indexes
  AND event IN ('running', 'deferred', 'success', 'skipped', 'failed') AND dttm >= :since
GROUP BY task_id, run_id, map_index, try_number, event
"""
"""For a run that lacks rows: whether and when up to 500 of them had begun."""

MARKED_TASKS = """
SELECT task_id, MAX(dttm) FROM log {index}
WHERE dag_id = :dag_id AND task_id IN :tasks AND run_id = :run_id AND map_index IS NULL
  AND event IN ('patch_task_instance', 'api.patch_task_instance',
                'api.post_set_task_instances_state')
GROUP BY task_id
"""
"""For a damaged run with skipped rows: whether a person skipped them."""

STORED_STATE = """
SELECT DISTINCT dag_run_id, task_id, {index_column} FROM task_state_store
WHERE dag_run_id IN :ids LIMIT :most
"""
"""For a damaged run: which tasks have stored state to resume from. No key or value is read."""

WITH_XCOMS = """
SELECT ti.task_id FROM task_instance ti {by_key}
{join} xcom_v2 x ON x.task_instance_id = ti.id
WHERE ti.dag_id = :dag_id AND ti.task_id IN :tasks AND ti.run_id = :run_id AND ti.working_set = TRUE
UNION SELECT task_id FROM xcom_v1 WHERE dag_run_id = :id AND task_id IN :tasks
"""
"""For a damaged run: which of up to 500 tasks have XComs, which Airflow 3.4 hides in a clear."""

RUN_NAMED = "SELECT run_id, state FROM dag_run WHERE dag_id = :dag_id AND run_id = :run_id"
"""For a damaged run with a task that triggers a DAG under a fixed run id: that run."""

RUNS_QUEUED = """
SELECT run_id, state FROM dag_run WHERE dag_id = :dag_id AND queued_at BETWEEN :since AND :until
LIMIT :most
"""
"""For such a task with any other run id: that DAG's runs from the time that the task ran."""

BACKFILL = """
SELECT b.id, b.is_paused, b.completed_at, b.max_active_runs FROM dag_run dr
JOIN backfill b ON b.id = dr.backfill_id WHERE dr.id = :id
"""
"""For a damaged run of a backfill: whether that backfill would let it start again."""

LATER_SUCCESS = """
SELECT id FROM dag_run WHERE dag_id = :dag_id AND {date} > :date AND state = 'success' LIMIT 1
"""
"""For a damaged run with a task that depends on its past: whether later runs have got past it."""

ACTIVE_RUNS = """
SELECT dr.id, dr.run_id, dr.state, dr.{date}, {backfill}, EXISTS (
    SELECT 1 FROM task_instance ti {by_run}
    WHERE ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id AND ti.state IN :in_flight AND {is_live})
FROM dag_run dr WHERE dr.dag_id = :dag_id AND dr.state IN ('queued', 'running') AND dr.id <> :id
ORDER BY dr.state DESC, dr.id LIMIT :most
"""
"""If they have not: up to 200 runs that compete with it for a place among the active ones."""

WAITING_FOR_THE_PAST = """
SELECT DISTINCT ti.run_id, ti.task_id FROM task_instance ti {by_key}
WHERE ti.dag_id = :dag_id AND ti.task_id IN :tasks AND ti.run_id IN :run_ids AND ti.state IS NULL
  AND {is_live}
"""
"""For those runs: which of their tasks that depend on the past have yet to start."""

MOST_ASSETS = 500
MOST_CONSUMERS = 5000
# A task's dates come from its worker's clock, and an event's may not.
CLOCK_MARGIN = timedelta(minutes=5)

OUTLETS = """
SELECT DISTINCT {asset}_id FROM task_outlet_{asset}_reference WHERE dag_id = :dag_id LIMIT :most
"""
"""For a run that may have lost a row or has an incident: the assets that its DAG updates."""

# No table says which task updates an alias.
BEHIND_ALIASES = """
SELECT DISTINCT {asset}_id FROM {asset}_alias_{asset} ORDER BY {asset}_id DESC LIMIT :most
"""
"""For such a run: the newest assets that any task has updated through an alias."""

# Events have no index by their source, only by asset and time.
CONSUMERS = """
SELECT dr.dag_id, dr.run_id, e.source_task_id, MAX(e."timestamp") FROM {asset}_event e {index}
{join} dagrun_{asset}_event c ON c.event_id = e.id
{join} dag_run dr ON dr.id = c.dag_run_id
WHERE e.{asset}_id IN :assets AND e."timestamp" BETWEEN :since AND :until
  AND e.source_dag_id = :dag_id AND e.source_run_id = :run_id AND dr.id <> :id
GROUP BY dr.dag_id, dr.run_id, e.source_task_id LIMIT :most
"""
"""For such a run, if there are such assets: the runs that its tasks' events have started."""

LAST_CONSUMER = """
CASE WHEN EXISTS (SELECT 1 FROM task_outlet_{asset}_reference o WHERE o.dag_id = dr.dag_id)
{through_alias} THEN (SELECT MAX(dag_run_id) FROM dagrun_{asset}_event) END
"""
HAS_ALIASES = "OR EXISTS (SELECT 1 FROM {asset}_alias_{asset})"


class _Logged(NamedTuple):
    """The events of one name in one try of a row."""

    last: datetime
    first: datetime
    key: Key
    event: str


def read_surroundings(
    source: Source, cases: Sequence[Case], missing: Sequence[Collection[Key]]
) -> Iterator[Surroundings]:
    """For runs of one DAG, each with the rows that it lacks."""
    asked = [sorted(key for key in keys if not key.iteration)[:MOST_KEYS] for keys in missing]
    stored_state = _with_stored_state(source, cases)
    for case, keys, logged in zip(cases, asked, _logged(source, cases, asked), strict=True):
        last_tries, backfill = _last_tries(logged), _backfill(source, case)
        yield Surroundings(
            last_tries,
            _never_began(case, keys, logged),
            _skipped_by_hand(source, case),
            None if stored_state is None else stored_state[case.run.ref.id],
            _without_xcoms(source, case),
            dict(_triggered_runs(source, case, last_tries)),
            backfill,
            _rivals(source, case, backfill),
        )


def _logged(
    source: Source, cases: Sequence[Case], asked: Sequence[Sequence[Key]]
) -> Iterator[list[_Logged]]:
    """For each run, in order of time."""
    wanted = [
        {*keys, *_witness(case)} if keys else set() for case, keys in zip(cases, asked, strict=True)
    ]
    by_run: dict[str, list[_Logged]] = {case.run.ref.run_id: [] for case in cases}
    if (every := set[Key]().union(*wanted)) and _has_log_index(source):
        tasks, indexes = sorted({k.task_id for k in every}), sorted({k.map_index for k in every})
        require_few_seeks(cases, tasks, indexes)
        for run_id, task_id, index, event, first, last in source.rows(
            TRIES.format(index=source.schema.using("idx_log_task_instance")),
            dag_id=cases[0].run.ref.dag_id,
            runs=list(by_run),
            tasks=tasks,
            indexes=indexes,
            since=min(case.born_after for case in cases),
        ):
            logged = _Logged(as_utc(last), as_utc(first), Key(task_id, index), event)
            by_run.get(run_id, []).append(logged)
    for case, keys, found in zip(cases, wanted, by_run.values(), strict=True):
        if len(cases) > 1 and any(each.first < case.born_after for each in found):
            raise OverLimitError("a deleted run had the name of one of these")
        yield sorted(each for each in found if each.key in keys)


def _witness(case: Case) -> list[Key]:
    """If the first row that ran is not in the log, its silence about another means nothing."""
    started = (
        (row.started, key)
        for key, row in case.rows.items()
        if row.state == "success" and row.started < row.ended and not key.iteration
    )
    return [key for _, key in filter(None, [min(started, default=None)])]


def _last_tries(logged: Sequence[_Logged]) -> dict[Key, LastTry]:
    tries = {
        each.key: LastTry(each.first, None, each.event)
        for each in logged
        if each.event == "running"
    }
    for last, _, key, event in logged:
        if (known := tries.get(key)) and last >= known.started_at:
            deferred_at = last if event == "deferred" else known.deferred_at
            tries[key] = LastTry(known.started_at, deferred_at, event)
    return tries


def _never_began(case: Case, keys: Collection[Key], logged: Sequence[_Logged]) -> set[Key]:
    named = {each.key for each in logged}
    silent = set(keys) - named
    if not (silent and named.intersection(_witness(case))):
        return set()
    return {k for k in silent if (task := case.task(k.task_id)) and not task.starts_deferred}


def _skipped_by_hand(source: Source, case: Case) -> set[Key]:
    skipped = {key: row for key, row in case.rows.items() if row.state == "skipped"}
    if not (skipped and _has_log_index(source)):
        return set()
    sql = MARKED_TASKS.format(index=source.schema.using("idx_log_task_instance"))
    tasks = sorted({key.task_id for key in skipped})[:MOST_KEYS]
    marks = {task_id: as_utc(at) for task_id, at in source.rows(sql, **_name(case), tasks=tasks)}
    return {
        key
        for key, row in skipped.items()
        if (marked := marks.get(key.task_id))
        and any(at and abs(at - marked) < SAME_MOMENT for at in (row.end_date, row.updated_at))
    }


def _with_stored_state(source: Source, cases: Sequence[Case]) -> dict[int, set[Key]] | None:
    keys: dict[int, set[Key]] = {case.run.ref.id: set() for case in cases}
    if not source.schema.has("task_state_store"):
        return None if cases[0].release.first >= (3, 3, 0) else keys
    sql = STORED_STATE.format(index_column=source.schema.index_column)
    rows = source.rows(sql, ids=list(keys), most=MOST_WITH_STATE)
    if len(rows) == MOST_WITH_STATE and len(cases) > 1:
        raise OverLimitError("these runs have too much stored state to be read together")
    for run, *key in rows:
        keys[run].add(Key(*key))
    return keys


def _without_xcoms(source: Source, case: Case) -> set[Key]:
    schema = source.schema
    if not (schema.has("xcom_v1") and schema.has("xcom_v2")):
        return set()
    tasks = sorted(
        key.task_id
        for key, row in case.rows.items()
        if row.state == "success" and key.map_index == UNMAPPED and not key.iteration
    )[:MOST_KEYS]
    sql = WITH_XCOMS.format(by_key=schema.using_key_index, join=source.join_in_order)
    rows = source.rows(sql, **_name(case), id=case.run.ref.id, tasks=tasks) if tasks else ()
    return set(map(Key, set(tasks) - {task_id for (task_id,) in rows}))


def _triggered_runs(
    source: Source, case: Case, last_tries: Mapping[Key, LastTry]
) -> Iterator[tuple[str, TriggeredRun]]:
    tasks = case.tasks
    triggering = [(name, task.triggers) for name, task in tasks.items() if task.triggers]
    for task_id, triggers in triggering[:MOST_CANDIDATES]:
        row, last_try = case.rows.get(Key(task_id)), last_tries.get(Key(task_id))
        parts = _run_id_parts(triggers, case)
        if len(parts) == 1:
            found = source.rows(RUN_NAMED, dag_id=triggers.dag_id, run_id=parts[0])
        elif row and (row.state == NO_STATE or not row.started):
            continue
        else:
            began = last_try.started_at if last_try else row.start_date if row else None
            ended = last_try.deferred_at if last_try else row.end_date if row else None
            found = source.rows(
                RUNS_QUEUED,
                dag_id=triggers.dag_id,
                since=(began or case.born_after) - SAME_MOMENT,
                until=(ended or case.run.ended_at or case.now) + SAME_MOMENT,
                most=MOST_CANDIDATES,
            )
        pattern = ".*".join(map(re.escape, parts))
        matching = [each for each in found if re.fullmatch(pattern, each[0])]
        if len(matching) == 1:
            yield task_id, TriggeredRun(triggers.dag_id, *matching[0])


def _run_id_parts(triggers: Triggers, case: Case) -> list[str]:
    """The text around each expression of the template that we cannot work out."""
    run, date = case.run.ref, case.run.logical_date
    values = {"run_id": run.run_id, "dag_run.run_id": run.run_id, "dag.dag_id": run.dag_id}
    values |= {"ds": f"{date:%Y-%m-%d}", "ds_nodash": f"{date:%Y%m%d}"} if date else {}
    if not triggers.run_id or "{%" in triggers.run_id:
        return ["", ""]
    return EXPRESSION.sub(lambda match: values.get(match[1], "\0"), triggers.run_id).split("\0")


def _backfill(source: Source, case: Case) -> Backfill | None:
    if case.run.run_type != "backfill" or not source.schema.has("backfill"):
        return None
    rows = source.rows(BACKFILL, id=case.run.ref.id)
    found = (Backfill(each, bool(paused), bool(ended), most) for each, paused, ended, most in rows)
    return next(found, None)


def _rivals(source: Source, case: Case, backfill: Backfill | None) -> list[Rival] | None:
    schema, run, date = source.schema, case.run.ref, case.run.logical_date
    tasks = case.tasks
    ordered = [name for name, task in tasks.items() if task.depends_on_past]
    column = schema.logical_date
    if not (ordered and date) or source.rows(
        LATER_SUCCESS.format(date=column), dag_id=run.dag_id, date=date
    ):
        return None
    sql = ACTIVE_RUNS.format(
        date=column,
        backfill=schema.column_or_null("dag_run", "backfill_id", "dr"),
        by_run=schema.using_run_index,
        is_live=schema.live(),
    )
    rows = source.rows(
        sql, dag_id=run.dag_id, id=run.id, in_flight=list(IN_FLIGHT), most=MOST_RIVALS
    )
    rows = [row for row in rows if row[4] == (backfill.id if backfill else None)]
    waiting: dict[str, set[str]] = {}
    if later := [row[1] for row in rows if row[3] and as_utc(row[3]) > date]:
        sql = WAITING_FOR_THE_PAST.format(by_key=schema.using_key_index, is_live=schema.live())
        for run_id, task_id in source.rows(
            sql, dag_id=run.dag_id, tasks=ordered[:MOST_KEYS], run_ids=later
        ):
            waiting.setdefault(run_id, set()).add(task_id)
    return [
        Rival(
            RunRef(each, run.dag_id, run_id),
            state == "running",
            bool(is_at_work),
            frozenset(waiting.get(run_id, ())),
        )
        for each, run_id, state, _, _, is_at_work in rows
    ]


def _name(case: Case) -> dict[str, str]:
    return {"dag_id": case.run.ref.dag_id, "run_id": case.run.ref.run_id}


def _has_log_index(source: Source) -> bool:
    """From Airflow 2.10, which also added this column."""
    return source.schema.has("log", "try_number")


def asset_tables(schema: Schema) -> tuple[str, ...]:
    """Without these, an incident cannot name the runs that its run started."""
    asset = _word(schema)
    tables = f"task_outlet_{asset}_reference", f"{asset}_event", f"dagrun_{asset}_event"
    return (*tables, f"{asset}_alias_{asset}") if _has_aliases(schema) else tables


def mark_of_consumers(schema: Schema) -> str:
    """SQL for a value that changes when an event of the run `dr` may have started another."""
    if not all(map(schema.has, asset_tables(schema))):
        return "NULL"
    asset = _word(schema)
    through_alias = HAS_ALIASES.format(asset=asset) if _has_aliases(schema) else ""
    return LAST_CONSUMER.format(asset=asset, through_alias=through_alias)


def read_assets(source: Source, dag_id: str) -> list[int] | None:
    """Those that the DAG may update. None if the account may not read their events."""
    schema, asset = source.schema, _word(source.schema)
    if not all(map(schema.has, asset_tables(schema))):
        return None
    assets = [*source.rows(OUTLETS.format(asset=asset), dag_id=dag_id, most=MOST_ASSETS)]
    if _has_aliases(schema):
        assets += source.rows(BEHIND_ALIASES.format(asset=asset), most=MOST_ASSETS)
    return sorted({row[0] for row in assets})


def read_consumers(
    source: Source, run: RunRef, rows: Rows, assets: list[int] | None
) -> list[Consumer] | None:
    if not assets:
        return None if assets is None else []
    schema, asset = source.schema, _word(source.schema)
    since = first_start(rows)
    until = as_utc(max(filter(None, (row.ended for row in rows.values())), default=None))
    if since is None or until is None:
        return []  # A task emits its events as it ends.
    found = source.rows(
        CONSUMERS.format(
            asset=asset,
            index=schema.using(f"idx_{asset}_id_timestamp"),
            join=source.join_in_order,
        ),
        assets=assets,
        since=since - CLOCK_MARGIN,
        until=until + CLOCK_MARGIN,
        dag_id=run.dag_id,
        run_id=run.run_id,
        id=run.id,
        most=MOST_CONSUMERS,
    )
    return [Consumer(dag_id, run_id, task_id, as_utc(at)) for dag_id, run_id, task_id, at in found]


def _word(schema: Schema) -> str:
    return "asset" if schema.has_versions else "dataset"


def _has_aliases(schema: Schema) -> bool:
    """From 2.10, which also added this column. The alias tables themselves may be hidden."""
    return schema.has("log", "try_number")
