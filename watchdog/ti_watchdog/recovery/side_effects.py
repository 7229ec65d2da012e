"""What a plan means beyond its run: later runs, other DAGs, assets, callbacks and XComs.

Only `recover` reads this. Of a serialized DAG it keeps nothing but names of tasks and DAGs.
"""

import json
import re
from collections.abc import Iterator, Set
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

from cachetools import LRUCache

from ti_watchdog.metadb.dag_runs import IN_FLIGHT
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.serialized_dags import UNREADABLE, decode, fetch_stored, operators_of
from ti_watchdog.metadb.versions import latest_version
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import HAS_RUN
from ti_watchdog.vanished.plan.steps import AwaitEnd, Plan, Why, named, named_with, restarts

MOST_LATER_RUNS, LATER_RUNS_READ = 100, 1000
MOST_ANSWERS_KEPT = 32
MOST_TASKS = 200
MOST_WAITING = 1000
MOST_DAGS_KEPT = 256
# on_success_callback, or from Airflow 3.1 has_on_success_callback
CALLBACK = re.compile(r"(?:has_)?on_\w+_callback")
# xcom_pull(task_ids='extract', or XComArg(<Task(BashOperator): extract>), or "task_id": "extract"
PULL = re.compile(
    r"""xcom_pull\((?:task_ids=)?\\?['"]([\w.-]+)|XComArg\(<[^:]*: ([\w.-]+)>"""
    r"""|"task_id": "([\w.-]+)\""""
)

LATER_RUNS = """
SELECT dr.id, dr.{date}, dr.run_id FROM dag_run dr
WHERE dr.dag_id = :dag_id AND {is_later} AND EXISTS (
    SELECT 1 FROM task_instance ti {by_key}
    WHERE ti.dag_id = dr.dag_id AND ti.task_id IN :tasks AND ti.run_id = dr.run_id
      AND ti.state IN :states AND {is_live})
ORDER BY dr.id LIMIT :most
"""
"""For each plan, or several of one DAG: up to 1,000 later runs that have run its tasks."""

BY_DATE = "(dr.{date} > :date OR dr.{date} IS NULL AND dr.id > :id)"
BY_ID = "dr.id > :id"

WAITING_FOR_DAGS = """
SELECT dag_id, run_id, task_id FROM task_instance ti {by_state}
WHERE state IN :states AND {is_live}
  AND (operator LIKE '%ExternalTask%' OR operator LIKE '%TriggerDag%') LIMIT :most
"""
"""Once: up to 1,000 tasks in flight that may be waiting for another DAG."""

OUTLETS_AND_CONSUMERS = """
SELECT o.task_id, a.{name}, s.dag_id FROM task_outlet_{asset}_reference o
JOIN {asset} a ON a.id = o.{asset}_id
LEFT JOIN dag_schedule_{asset}_reference s ON s.{asset}_id = o.{asset}_id
WHERE o.dag_id = :dag_id LIMIT :most
"""
"""For each DAG with a plan: the assets of its tasks, and the DAGs that are scheduled on them."""

TRIGGER_CLASS = """
SELECT t.classpath FROM task_instance ti {by_state} {join} "trigger" t ON t.id = ti.trigger_id
WHERE ti.state = 'deferred' AND ti.dag_id = :dag_id AND ti.task_id = :task_id AND {is_live} LIMIT 1
"""
"""For each lost task that had begun: what its other rows are deferred on. No kwargs are read."""


class SideEffects(NamedTuple):
    later_runs: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()


class _Dated(NamedTuple):
    id: int
    date: datetime | None
    run_id: str

    def is_later_than(self, other: "_Dated") -> bool:
        """As `BY_DATE` and `BY_ID`."""
        return self.date > other.date if self.date and other.date else self.id > other.id


class _LaterRuns(NamedTuple):
    than: _Dated
    runs: list[_Dated]
    read_at: datetime

    def of(self, run: _Dated) -> tuple[str, ...] | None:
        """The runs after a later one are among these. None if these do not settle it."""
        first = self.than
        follows = (
            bool(run.date) == bool(first.date) and run.id > first.id and run.is_later_than(first)
        )
        later = (each.run_id for each in self.runs if each.is_later_than(run))
        names = tuple(islice(later, MOST_LATER_RUNS))
        is_enough = len(self.runs) < LATER_RUNS_READ or len(names) == MOST_LATER_RUNS
        return names if run == first or (follows and is_enough) else None


class _DagFacts(NamedTuple):
    has_callbacks: bool = False
    with_callbacks: Set[str] = frozenset()
    pulls: Set[tuple[str, str]] = frozenset()
    """Each task, with a task whose XCom its arguments name."""
    waits_for: Set[tuple[str, str]] = frozenset()
    """Each task, with another DAG that it senses or triggers."""


class SideEffectReader:
    def __init__(self, database: MetadataDatabase) -> None:
        self._database = database
        self._later: LRUCache[tuple[str, ...], _LaterRuns] = LRUCache(MOST_ANSWERS_KEPT)
        self._facts = lru_cache(MOST_DAGS_KEPT)(self._read_facts)
        self._outlets = lru_cache(MOST_DAGS_KEPT)(self._read_outlets)
        self.trigger_class = lru_cache(MOST_DAGS_KEPT)(self._read_trigger_class)

    def read(self, case: Case, plan: Plan) -> SideEffects:
        if not plan.steps:
            return SideEffects()
        done = {mark.key.task_id for mark in plan.owed_marks if mark.why is Why.IT_IS_DONE}
        running = {key.task_id for key in plan.announced} - done
        later_runs = self._later_runs(case, running)
        again = {key.task_id for key in set(plan.reruns) - set(plan.lost)}
        cautions = [
            *self._xcoms(plan, done),
            *self._assets(plan, running, again, done),
            *self._callbacks(plan, again, case.run.is_active and AwaitEnd() not in plan.steps),
            *self._waiting_elsewhere(plan),
        ]
        if later_runs:
            overwrite = f"Later runs have run these tasks since: {named(later_runs)}."
            cautions.insert(0, f"{overwrite} This run's older data may overwrite theirs.")
        return SideEffects(later_runs, tuple(cautions))

    def _xcoms(self, plan: Plan, done: Set[str]) -> Iterator[str]:
        pulls = self._facts(plan.run.dag_id).pulls
        for task_id in sorted(done):
            if readers := {reader for reader, source in pulls if source == task_id} - done:
                need = named_with(readers, "needs", "need")
                yield f"{need} the XCom of {task_id}, which was lost with its row."

    def _assets(
        self, plan: Plan, running: Set[str], again: Set[str], done: Set[str]
    ) -> Iterator[str]:
        outlets = self._outlets(plan.run.dag_id)
        for tasks, sentence in (
            (again, "Asset events fire again: {assets}{consumers}."),
            (running - again, "Asset events fire, late: {assets}{consumers}."),
            (done, "A mark fires no asset event. Create it in Airflow for {assets}{consumers}."),
        ):
            if assets := {asset for task_id, asset, _ in outlets if task_id in tasks}:
                dags = {dag for task_id, _, dag in outlets if task_id in tasks and dag}
                consumers = f", on which {named_with(dags, 'is', 'are')} scheduled" if dags else ""
                yield sentence.format(assets=named(assets), consumers=consumers)

    def _callbacks(self, plan: Plan, again: Set[str], is_active: bool) -> Iterator[str]:
        facts = self._facts(plan.run.dag_id)
        if tasks := facts.with_callbacks & again:
            yield f"The callbacks of {named(tasks)} fire again."
        if facts.has_callbacks and restarts(plan.steps) and not is_active:
            yield "The DAG's own callback fires again when the run ends."

    def _waiting_elsewhere(self, plan: Plan) -> Iterator[str]:
        dag_id = plan.run.dag_id
        waiting = [
            f"{other}.{task_id} (run {run_id})"
            for other, run_id, task_id in self._waiting_for_dags
            if other != dag_id and (task_id, dag_id) in self._facts(other).waits_for
        ]
        if waiting:
            yield f"Waiting for this DAG, and perhaps for this run: {named(waiting)}."

    def _later_runs(self, case: Case, tasks: Set[str]) -> tuple[str, ...]:
        ref, names = case.run.ref, sorted(tasks)[:MOST_TASKS]
        run, key = _Dated(ref.id, case.run.logical_date, ref.run_id), (ref.dag_id, *names)
        if not names:
            return ()
        known = self._later.get(key)
        if not known or known.read_at < case.now or known.of(run) is None:
            known = self._later[key] = self._read_later_runs(ref.dag_id, run, names)
        return known.of(run) or ()

    def _read_later_runs(self, dag_id: str, run: _Dated, tasks: list[str]) -> _LaterRuns:
        with self._database.reading() as source:
            schema = source.schema
            sql = LATER_RUNS.format(
                date=schema.logical_date,
                is_later=BY_DATE.format(date=schema.logical_date) if run.date else BY_ID,
                by_key=schema.using_key_index,
                is_live=schema.live(),
            )
            date = {"date": run.date} if run.date else {}
            values = {"dag_id": dag_id, "id": run.id, "most": LATER_RUNS_READ, **date}
            rows = source.rows(sql, **values, tasks=tasks, states=sorted(HAS_RUN))
        later = [_Dated(key, as_utc(at), name) for key, at, name in rows]
        return _LaterRuns(run, later, source.now)

    @cached_property
    def _waiting_for_dags(self) -> list[tuple[str, str, str]]:
        with self._database.reading() as source:
            schema = source.schema
            sql = WAITING_FOR_DAGS.format(by_state=schema.using_state_index, is_live=schema.live())
            return sorted(set(map(tuple, source.rows(sql, states=[*IN_FLIGHT], most=MOST_WAITING))))

    def _read_outlets(self, dag_id: str) -> list[tuple[str, str, str | None]]:
        with self._database.reading() as source:
            asset, name = ("asset", "name") if source.schema.has_versions else ("dataset", "uri")
            tables = (asset, f"task_outlet_{asset}_reference", f"dag_schedule_{asset}_reference")
            if not all(map(source.schema.has, tables)):
                return []
            sql = OUTLETS_AND_CONSUMERS.format(asset=asset, name=name)
            rows = source.rows(sql, dag_id=dag_id, most=MOST_WAITING)
        return [(task_id, _without_secrets(name), dag) for task_id, name, dag in rows]

    def _read_trigger_class(self, dag_id: str, task_id: str) -> str | None:
        with self._database.reading() as source:
            schema = source.schema
            sql = TRIGGER_CLASS.format(
                by_state=schema.using_state_index, join=source.join_in_order, is_live=schema.live()
            )
            classpath: str | None = source.value(sql, dag_id=dag_id, task_id=task_id)
        return classpath

    def _read_facts(self, dag_id: str) -> _DagFacts:
        with self._database.reading() as source:
            key = latest_version(source, dag_id) if source.schema.has_versions else dag_id
            stored = fetch_stored(source, key) if key else []
        try:
            return _facts_of(decode(*stored[0][1]))
        except UNREADABLE:
            return _DagFacts()


def _facts_of(document: Any) -> _DagFacts:
    defaults = (document.get("client_defaults") or {}).get("tasks") or {}
    tasks = {
        each["task_id"]: {**defaults, **each, **(each.get("partial_kwargs") or {})}
        for each in operators_of(document)
    }
    return _DagFacts(
        _has_callbacks(document["dag"]),
        {name for name, fields in tasks.items() if _has_callbacks(fields)},
        {
            (name, source)
            for name, fields in tasks.items()
            for source in map("".join, PULL.findall(json.dumps(fields, ensure_ascii=False)))
            if source != name and source in tasks
        },
        {
            (name, other)
            for name, fields in tasks.items()
            if isinstance(
                other := fields.get("external_dag_id") or fields.get("trigger_dag_id"), str
            )
        },
    )


def _has_callbacks(fields: dict[str, Any]) -> bool:
    return any(value and CALLBACK.fullmatch(name) for name, value in fields.items())


def _without_secrets(uri: str) -> str:
    """An asset's name is its URI by default, and Airflow 2.7 lets that hold a password."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", uri)
