"""A DAG's structure, how many rows each mapped task must have, and the versions that a run used."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

# What a version costs in memory by itself, and how many shared tasks cost as much as one.
VERSION_SIZE, SHARED_TASKS_PER_TASK = 3, 8


@dataclass(frozen=True, slots=True)
class Output:
    """The size of what another task returned."""

    task_id: str


@dataclass(frozen=True, slots=True)
class Combined:
    combine: Callable[[Sequence[int]], int]
    parts: tuple["Length", ...]


Length = int | Output | Combined | None
"""None where the serialized DAG has a form that we do not know."""


def product(*parts: Length) -> Length:
    return parts[0] if len(parts) == 1 else Combined(math.prod, parts)


def parse_expand_input(expand_input: Any) -> Length:
    """Keep the sizes of an expansion's arguments and none of their values."""
    match expand_input:
        case {"type": "dict-of-lists", "value": {"__var": dict(arguments)}} if arguments:
            return product(*map(_size_of_argument, arguments.values()))
        case {"type": "list-of-dicts", "value": argument}:
            return _size_of_argument(argument)
    return None


def evaluate(length: Length, sizes: Mapping[str, int]) -> int | None:
    match length:
        case Output(task_id):
            return sizes.get(task_id)
        case Combined(combine, parts):
            values = [value for part in parts if (value := evaluate(part, sizes)) is not None]
            return combine(values) if values and len(values) == len(parts) else None
    return length


def producers(length: Length) -> Iterator[str]:
    match length:
        case Output(task_id):
            yield task_id
        case Combined(_, parts):
            for part in parts:
                yield from producers(part)


def _size_of_argument(argument: Any) -> Length:
    match argument:
        case list():
            return len(argument)
        case {"__type": "dict" | "tuple" | "set", "__var": dict() | list() as items}:
            return len(items)
        case {"__type": "xcomref", "__var": reference}:
            return _size_of_reference(reference)
    return None


def _size_of_reference(reference: Any) -> Length:
    match reference:
        case {"type": "map", "arg": source}:
            return _size_of_reference(source)
        case {"type": "zip", "args": list(sources)}:
            combine = max if "fillvalue" in reference else min
            return Combined(combine, tuple(map(_size_of_reference, sources)))
        case {"type": "concat", "args": list(sources)}:
            return Combined(sum, tuple(map(_size_of_reference, sources)))
        case {"task_id": str(task_id), "key": "return_value"} if not reference.get("type"):
            return Output(task_id)
    return None


class Triggers(NamedTuple):
    """What a TriggerDagRunOperator starts."""

    dag_id: str
    run_id: str | None
    """A template, which is never shown."""
    is_fixed: bool
    """Each try asks for the same run, by its id or by its date."""


class Task(NamedTuple):
    downstream: tuple[str, ...]
    upstream: tuple[str, ...]
    trigger_rule: str
    is_mapped: bool
    """By itself, or as a member of a mapped group."""
    length: Length
    loop: str | None
    has_limit: bool
    """While such a task is unfinished, Airflow does not fail a run that cannot go on."""
    is_subdag: bool
    is_setup: bool
    is_teardown: bool
    is_empty: bool
    """The scheduler marks it successful without running anything."""
    clears_other_dags: bool
    """In Airflow 2, clearing it clears tasks of another DAG too."""
    mapped_group: str | None
    """Within a mapped group, each index depends only on the same index of its parents."""
    retries: int
    operator: str
    is_sensor: bool
    starts_deferred: bool
    """Its trigger does the work, and no worker logs a start."""
    can_skip: bool
    """A branch or a short circuit. Airflow 2 does not say, so there its name decides."""
    depends_on_past: bool
    waits_for_downstream: bool
    triggers: Triggers | None


Period = tuple[float, float]
"""The first and the last logical date for which a task gets a row."""


@dataclass(frozen=True, slots=True)
class Structure:
    tasks: Mapping[str, Task]
    timeout: float
    """The seconds that a run may take, or 0 for no limit."""
    dynamic_tasks: frozenset[str]
    """Those that may need more than one row."""
    producers: frozenset[str]
    subdags: Mapping[str, "Structure"]
    """By DAG id, at any depth. Airflow 2 stores a SubDAG only inside its parent."""
    # Not in the tasks: a DAG that starts "now" has new dates, and nothing else, at each parse.
    usual_period: Period
    other_periods: Mapping[str, Period]
    is_scheduled_on_assets: bool

    def runs_on(self, task_id: str, logical_date: datetime | None) -> bool:
        first, last = self.other_periods.get(task_id, self.usual_period)
        return logical_date is None or first <= logical_date.timestamp() <= last

    def sharing_with(self, other: "Structure | None") -> tuple["Structure", int]:
        """The same with what it can use of `other`, and what is left of its size, in tasks."""
        size = VERSION_SIZE + len(self.other_periods)
        size += sum(len(each.tasks) for each in self.subdags.values())
        if other is None:
            return self, size + len(self.tasks)
        if self.tasks is other.tasks or self.tasks == other.tasks:
            shared = replace(self, tasks=other.tasks, dynamic_tasks=other.dynamic_tasks)
            return replace(shared, producers=other.producers), size
        own = {name: task for name, task in self.tasks.items() if task != other.tasks.get(name)}
        tasks = {name: own.get(name) or other.tasks[name] for name in self.tasks}
        return replace(self, tasks=tasks), size + len(own) + len(tasks) // SHARED_TASKS_PER_TASK


@dataclass(frozen=True, slots=True)
class Version:
    structure: Structure
    changed_at: datetime | None = None
    """When the same record last took a new structure. None if it never has."""
    created_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class RunStructure:
    versions: tuple[Version, ...] = ()
    """Those that the run is known to have used, oldest first."""
    current: Structure | None = None
    """The newest of these or, if there is none, the DAG as it is today."""
    unjudged: str | None = None
    """Why there are no versions, or not all."""
    version_ids: frozenset[str] = frozenset()
    """Every version that the run or one of its tries names."""
    presumed: str | None = None
    """Why the run may never have had all the rows that `versions` call for."""
    may_be_outdated: bool = False
    """The run may come from an edit of the DAG that the database has yet to show."""
    is_subdag: bool = False
    may_have_moved_on: bool = False
    """It may have used another version too, which only a lost row named."""
    tied: Version | None = None
    """The version by which the scheduler judges the run, if that is certain."""

    @property
    def names_every_task(self) -> bool:
        return bool(self.versions) and not (
            self.unjudged or self.presumed or self.may_have_moved_on
        )

    @property
    def distinct(self) -> Iterable[Structure]:
        """One for all the versions that have the same tasks."""
        return {id(each.structure.tasks): each.structure for each in self.versions}.values()

    @property
    def producers(self) -> set[str]:
        return {name for each in self.distinct for name in each.producers}

    def was_added(self, task_id: str) -> bool:
        """Whether the run began without the task, and is now tied to a version that has it."""
        has_it = self.tied is not None and task_id in self.tied.structure.tasks
        return has_it and task_id not in self.versions[0].structure.tasks

    def producers_of(self, task_ids: Collection[str]) -> set[str]:
        forms = (each.tasks.get(name) for each in self.distinct for name in task_ids)
        return {name for task in forms if task for name in producers(task.length)}

    def consumers_of(self, task_ids: Set[str]) -> set[str]:
        return {
            name
            for each in (self.distinct if task_ids else ())
            for name in each.dynamic_tasks
            if not task_ids.isdisjoint(producers(each.tasks[name].length))
        }


@dataclass(frozen=True, slots=True)
class DagToday:
    """What a run meets when it is started again."""

    max_active_runs: int | None = None
    is_paused: bool = False
    is_stale: bool = False
    """Its file is gone, or no longer defines it."""
    has_newer_version: bool = False
    newer: Structure | None = None
    """That version, if it can be read."""
    is_draining: bool = False


def descendants(
    tasks: Mapping[str, Task],
    task_ids: Iterable[str],
    through: Callable[[str], bool] = lambda task_id: True,
) -> set[str]:
    """The tasks downstream of `task_ids`, along paths on which every task passes `through`."""
    reached: set[str] = set()
    pending = [task_id for task_id in task_ids if task_id in tasks]
    while pending:
        for child in tasks[pending.pop()].downstream:
            if child in tasks and child not in reached and through(child):
                reached.add(child)
                pending.append(child)
    return reached


def ancestors(
    tasks: Mapping[str, Task],
    task_ids: Iterable[str],
    through: Callable[[str], bool] = lambda task_id: True,
) -> set[str]:
    reached: set[str] = set()
    pending = list(task_ids)
    while pending:
        new = set(filter(through, tasks[pending.pop()].upstream)) - reached
        reached |= new
        pending += new
    return reached
