"""Reads the structure of stored DAGs, each document once.

A document also holds the arguments of its tasks. None gets past this module.
"""

import math
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from sys import intern
from typing import Any, NamedTuple

from cachetools import LRUCache

from ti_watchdog.errors import UnreadRunError
from ti_watchdog.metadb.batches import Steps
from ti_watchdog.metadb.serialized_dags import (
    UNREADABLE,
    decode,
    fetch_stored,
    list_stored,
    operators_of,
)
from ti_watchdog.metadb.source import Source
from ti_watchdog.metadb.structure import (
    Period,
    Structure,
    Task,
    Triggers,
    parse_expand_input,
    producers,
    product,
)

TASK_FIELDS = (
    *("task_id", "_task_type", "downstream_task_ids", "trigger_rule", "retries", "subdag"),
    *("_is_mapped", "_expand_input_attr", "expand_input", "op_kwargs_expand_input"),
    *("depends_on_past", "max_active_tis_per_dag", "max_active_tis_per_dagrun"),
    *("is_setup", "is_teardown", "_is_empty", "task_type", "_operator_name", "start_from_trigger"),
    *("_is_sensor", "deps", "_can_skip_downstream", "wait_for_downstream"),
    *("trigger_dag_id", "trigger_run_id", "logical_date", "execution_date"),
)
# What marks a sensor in Airflow 2.
SENSORS_DEP = "airflow.ti_deps.deps.ready_to_reschedule.ReadyToRescheduleDep"
# BranchPythonOperator, _ShortCircuitDecoratedOperator
SKIPPING_OPERATOR = re.compile("Branch|ShortCircuit|LatestOnly")
# airflow.timetables.assets.AssetOrTimeSchedule, asset-alias
ON_ASSETS = re.compile("asset|dataset", re.IGNORECASE)
# {{ logical_date }} or 2026-01-05, but not NOTSET
GIVEN_DATE = re.compile(r"\{\{|^\d")

CACHED_TASKS = 50_000

VersionName = tuple[str, str]
"""Its key and its hash. Airflow rewrites a version in place, hence the hash."""

MOST_TASKS_HELD = 250_000
TOO_MANY_VERSIONS = "its DAG versions have too many different tasks to hold in memory"

LATEST_VERSION = """
SELECT CONCAT(v.id) FROM dag_version v {join} serialized_dag s ON s.dag_version_id = v.id
WHERE v.dag_id = :dag_id ORDER BY v.version_number DESC LIMIT 1
"""
"""For a run that has no DAG version, may have lost a row or has an incident: its DAG's newest."""

# Before Airflow 3.4 this table has no index by DAG.
LATEST_DOCUMENT = """
SELECT CONCAT(dag_version_id) FROM serialized_dag
WHERE dag_id = :dag_id AND created_at = (
    SELECT MAX(created_at) FROM serialized_dag WHERE dag_id = :dag_id)
"""
"""The same, if the account may not read `dag_version`."""


class DagParser:
    """Builds the tasks once for a series of versions that differ only in dates or arguments."""

    def __init__(self) -> None:
        self._outline: object = None
        self._tasks: dict[str, Task] = {}

    def parse(self, data: object, compressed: bytes | memoryview | None) -> Structure | None:
        """None if it cannot be read."""
        try:
            return self._structure(decode(data, compressed))
        except UNREADABLE:
            return None

    def _structure(self, document: Any) -> Structure:
        dag = document["dag"]
        defaults = (document.get("client_defaults") or {}).get("tasks") or {}
        operators = [_with_defaults(each, defaults) for each in operators_of(document)]
        root = dag.get("task_group") or dag.get("_task_group") or {}
        outline = [tuple(map(each.get, TASK_FIELDS)) for each in operators], root
        if outline != self._outline:
            self._tasks, self._outline = _tasks(*outline), outline
        tasks, (usual, others) = self._tasks, _periods(dag, operators)
        dynamic = frozenset(name for name, task in tasks.items() if task.is_mapped or task.loop)
        return Structure(
            tasks,
            float(_plain(dag.get("dagrun_timeout")) or 0),
            dynamic,
            frozenset(name for each in dynamic for name in producers(tasks[each].length)),
            dict(self._subdags(operators)),
            usual,
            others,
            _is_scheduled_on_assets(dag),
        )

    def _subdags(self, operators: Sequence[Any]) -> Iterator[tuple[str, Structure]]:
        for operator in operators:
            if dag := operator.get("subdag"):
                dag = dag.get("__var", dag)
                subdag = DagParser()._structure({"dag": dag})
                yield dag["_dag_id"], subdag
                yield from subdag.subdags.items()


def _is_scheduled_on_assets(dag: Any) -> bool:
    dag_id = dag.get("dag_id") or dag.get("_dag_id")
    needs = (each for each in dag.get("dag_dependencies") or () if each.get("target") == dag_id)
    kinds = [each.get("dependency_type") for each in needs]
    return bool(ON_ASSETS.search(str([(dag.get("timetable") or {}).get("__type"), *kinds])))


def _with_defaults(operator: Any, defaults: Any) -> Any:
    partial = operator.get("partial_kwargs")
    return {**defaults, **operator, **(partial or {})} if defaults or partial else operator


def _tasks(outlines: Sequence[tuple[Any, ...]], root: Any) -> dict[str, Task]:
    operators = {intern(each[0]): dict(zip(TASK_FIELDS, each, strict=True)) for each in outlines}
    groups = dict(_enclosing_groups(root, ()))
    upstream: dict[str, list[str]] = {}
    for name, fields in operators.items():
        for child in fields["downstream_task_ids"] or ():
            upstream.setdefault(child, []).append(name)
    return {
        name: _task(fields, groups.get(name, ()), upstream.get(name, []))
        for name, fields in operators.items()
    }


def _enclosing_groups(group: Any, outer: tuple[Any, ...]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    for kind, child in (group.get("children") or {}).values():
        if kind == "operator":
            yield child, (*outer, group)
        else:
            yield from _enclosing_groups(child, (*outer, group))


def _task(fields: dict[str, Any], groups: tuple[Any, ...], upstream: list[str]) -> Task:
    mapped_groups = [group for group in groups if group.get("is_mapped")]
    inputs = [group.get("expand_input") for group in mapped_groups]
    if fields["_is_mapped"]:
        inputs.append(fields.get(fields["_expand_input_attr"] or "expand_input"))
    loops = [group["_group_id"] for group in groups if group.get("loop")]
    class_name = str(fields["task_type"] or fields["_task_type"] or "")
    return Task(
        downstream=tuple(map(intern, fields["downstream_task_ids"] or ())),
        upstream=tuple(upstream),
        trigger_rule=intern(str(_plain(fields["trigger_rule"]) or "all_success")),
        is_mapped=bool(inputs),
        length=product(*map(parse_expand_input, inputs)) if inputs else None,
        loop=loops[-1] if loops else None,
        has_limit=bool(fields["depends_on_past"])
        or fields["max_active_tis_per_dag"] is not None
        or fields["max_active_tis_per_dagrun"] is not None,
        is_subdag=fields["subdag"] is not None,
        is_setup=bool(fields["is_setup"]),
        is_teardown=bool(fields["is_teardown"]),
        is_empty=bool(fields["_is_empty"]),
        clears_other_dags=fields["subdag"] is not None
        or fields["_task_type"] == "ExternalTaskMarker",
        mapped_group=mapped_groups[0]["_group_id"] if mapped_groups and len(inputs) == 1 else None,
        retries=retries if isinstance(retries := fields["retries"], int) else 0,
        operator=intern(str(fields["_operator_name"] or class_name)),
        is_sensor=bool(fields["_is_sensor"]) or SENSORS_DEP in (fields["deps"] or ()),
        starts_deferred=bool(fields["start_from_trigger"]),
        can_skip=bool(fields["_can_skip_downstream"] or SKIPPING_OPERATOR.search(class_name)),
        depends_on_past=bool(fields["depends_on_past"] or fields["wait_for_downstream"]),
        waits_for_downstream=bool(fields["wait_for_downstream"]),
        triggers=None if inputs else _triggers(fields),
    )


def _triggers(fields: dict[str, Any]) -> Triggers | None:
    dag_id, run_id = fields["trigger_dag_id"], fields["trigger_run_id"]
    if not isinstance(dag_id, str):
        return None
    date = str(_plain(fields["logical_date"] or fields["execution_date"]))
    is_fixed = bool(run_id or GIVEN_DATE.search(date))
    return Triggers(dag_id, run_id if isinstance(run_id, str) else None, is_fixed)


def _periods(dag: Any, operators: Sequence[Any]) -> tuple[Period, dict[str, Period]]:
    """That of most tasks, and those of the others."""
    of_dag = _period(_dates(dag), (-math.inf, math.inf))
    dates = list(map(_dates, operators))
    counts = Counter(dates)
    periods = {each: _period(each, of_dag) for each in counts}
    usual = periods[counts.most_common(1)[0][0]] if counts else of_dag
    return usual, {
        intern(operator["task_id"]): periods[each]
        for operator, each in zip(operators, dates, strict=True)
        if periods[each] != usual
    }


def _dates(fields: Any) -> tuple[Any, Any]:
    return _plain(fields.get("start_date")), _plain(fields.get("end_date"))


def _period(dates: tuple[Any, Any], within: Period) -> Period:
    (start, end), (first, last) = dates, within
    return max(float(start), first) if start else first, min(float(end), last) if end else last


def _plain(value: Any) -> Any:
    return value.get("__var") if isinstance(value, dict) else value


@dataclass(slots=True)
class _Versions:
    structures: dict[VersionName, Structure | None] = field(default_factory=dict)
    last_added: Structure | None = None
    size: int = 0


class StructureCache:
    """Safe to share between threads. The versions of a DAG share the tasks that are alike."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_dag: LRUCache[str, _Versions] = LRUCache(
            CACHED_TASKS, lambda each: min(each.size, CACHED_TASKS)
        )

    def get(self, dag_id: str, name: VersionName) -> Structure | None:
        """None if its document could not be read. Raises `KeyError` if it is not here."""
        with self._lock:
            return self._by_dag[dag_id].structures[name]

    def add(
        self, dag_id: str, name: VersionName, structure: Structure | None
    ) -> tuple[Structure | None, int]:
        """Returns the structure to use in its place, and what that costs, counted in tasks."""
        with self._lock:
            versions = self._by_dag.get(dag_id)
            if versions is None or versions.size > CACHED_TASKS // 2:
                versions = _Versions()
            size = 1
            if structure:
                structure, size = structure.sharing_with(versions.last_added)
                versions.last_added = structure
            versions.structures[name] = structure
            versions.size += size
            self._by_dag[dag_id] = versions
            return structure, size


class Record(NamedTuple):
    key: str
    """The version's id, or in Airflow 2 the DAG's."""
    dag_id: str
    dag_hash: str
    created_at: datetime | None
    updated_at: datetime
    structure: Structure | None = None
    """None if the document cannot be read."""


class VersionReader:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._cache = StructureCache()

    def read(self, source: Source, keys: Collection[str]) -> Steps[dict[str, Record]]:
        """By key, those that exist."""
        found, tasks_held, parser = {}, 0, DagParser()
        # In order of age, so that each can share tasks with the one before.
        for listed in sorted(list_stored(source, keys), key=attrgetter("dag_id", "updated_at")):
            try:
                structure = self._cache.get(listed.dag_id, (listed.key, listed.dag_hash))
                found[listed.key] = Record(*listed, structure)
            except KeyError:
                for stored, document in fetch_stored(source, listed.key):
                    name = stored.key, stored.dag_hash
                    structure, size = self._cache.add(stored.dag_id, name, parser.parse(*document))
                    found[listed.key] = Record(*stored, structure)
                    tasks_held += size
                yield
            if tasks_held > MOST_TASKS_HELD:
                raise UnreadRunError(TOO_MANY_VERSIONS)
        return found


def latest_version(source: Source, dag_id: str) -> str | None:
    sql = LATEST_DOCUMENT
    if source.schema.has("dag_version"):
        sql = LATEST_VERSION.format(join=source.join_in_order)
    version: str | None = source.value(sql, dag_id=dag_id)
    return version
