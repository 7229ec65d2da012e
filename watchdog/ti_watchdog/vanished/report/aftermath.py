"""What a run's missing rows have done to it, and to other runs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ti_watchdog.metadb.dag_runs import FAILED, FINISHED, NO_STATE
from ti_watchdog.metadb.structure import Task
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.evidence import MOST_INDEXES_IN_GRAPH, Impact, Outcome, RunGraph
from ti_watchdog.vanished.model import HAS_RUN, Key, Row, first_start
from ti_watchdog.vanished.plan.graph import SATISFIED_BY, scope_of

# A task's start is by its worker's clock, and its asset events may be by another.
CLOCK_TOLERANCE = timedelta(seconds=10)

MOST_NAMED = 50


class TaskSet(Collection[str]):
    """Names in order, held as one bit each, so that hundreds of large sets cost little."""

    def __init__(self, bits: int, names: Sequence[str], places: Mapping[str, int]) -> None:
        self._bits, self._names, self._places = bits, names, places

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __contains__(self, name: object) -> bool:
        place = self._places.get(name) if isinstance(name, str) else None
        return place is not None and bool(self._bits >> place & 1)

    def __iter__(self) -> Iterator[str]:
        bits = self._bits
        while bits:
            lowest = bits & -bits
            yield self._names[lowest.bit_length() - 1]
            bits ^= lowest


class Reach:
    """What lies downstream of each task, worked out once however many tasks are lost.

    As `structure.descendants`, along the paths on which every task passes `through`.
    """

    def __init__(self, tasks: Mapping[str, Task], through: Callable[[str], bool]) -> None:
        self._tasks, self._through = tasks, through
        self._names = sorted(tasks)
        self._places = {name: place for place, name in enumerate(self._names)}
        self._bits: dict[str, int] = {}

    def below(self, *task_ids: str) -> TaskSet:
        bits = 0
        for task_id in self._tasks.keys() & task_ids:
            self._work_out(task_id)
            bits |= self._bits[task_id]
        return TaskSet(bits, self._names, self._places)

    def _work_out(self, top: str) -> None:
        """Children first, and without recursion, as a chain can be thousands of tasks long."""
        pending: list[tuple[str, list[str] | None]] = [(top, None)]
        while pending:
            task_id, children = pending.pop()
            if children is not None:
                for child in children:
                    self._bits[task_id] |= self._bits[child] | 1 << self._places[child]
            elif task_id not in self._bits:
                self._bits[task_id] = 0
                downstream = self._tasks[task_id].downstream
                children = [c for c in downstream if c in self._tasks and self._through(c)]
                pending += [(task_id, children), *((child, None) for child in children)]


class StartedRun(NamedTuple):
    dag_id: str
    run_id: str


class Aftermath:
    def __init__(self, case: Case, missing: Collection[Key], undone: Collection[str]) -> None:
        """`undone` names the tasks that lost a row before it had done its work."""
        self.case = case
        self._missing = missing
        self._undone = undone
        self._tasks = case.tasks
        self.rows_by_task: dict[str, dict[Key, Row]] = {}
        for key, row in case.rows.items():
            self.rows_by_task.setdefault(key.task_id, {})[key] = row
        self._states = {
            task_id: Counter(row.state for row in rows.values())
            for task_id, rows in self.rows_by_task.items()
        }

    @cached_property
    def state_counts(self) -> dict[str, int]:
        return dict(sorted(Counter(row.state for row in self.case.rows.values()).items()))

    @cached_property
    def outcome(self) -> Outcome:
        if self.case.run.is_active:
            return Outcome.STRANDED if self._can_never_end() else Outcome.RUN_ACTIVE
        if self.case.run.state == "success":
            return Outcome.SILENT_SUCCESS
        has_failed_task = any(state in self.state_counts for state in FAILED)
        return Outcome.FAILED if has_failed_task else Outcome.FAILED_WITHOUT_FAILED_TASK

    def ran_without(self, *task_ids: str) -> TaskSet:
        return self._ran.below(*(each for each in task_ids if each in self._undone))

    def stranded_by(self, *task_ids: str) -> TaskSet:
        return self._stranded.below(*task_ids)

    def started_runs(self) -> list[StartedRun]:
        """The runs that assets started, from tasks that ran past any of the holes."""
        holed = {key.task_id for key in self._missing}
        emitters = set()
        for task_id in self._undone:
            ran = filter(self.ran_without(task_id).__contains__, self._started)
            redone_at = None if task_id in holed else self._end_of(task_id)
            emitters |= {t for t in ran if not redone_at or self._start_of(t) < redone_at}
        return self.started_by(emitters)

    def started_by(self, task_ids: Collection[str]) -> list[StartedRun]:
        """The runs that the assets of these tasks started, but not those of their earlier tries."""
        started = self._started.items()
        return sorted({run for task_id, runs in started if task_id in task_ids for run in runs})

    def graph(self) -> RunGraph:
        lost: dict[str, list[int]] = {}
        for key in sorted(self._missing):
            lost.setdefault(key.task_id, []).append(key.map_index)
        ran = self.ran_without(*lost)
        graph: RunGraph = {
            "tasks": [
                {
                    "task_id": task_id,
                    "downstream": sorted(task.downstream) if task else [],
                    "states": dict(self._states.get(task_id, {})),
                    "lost": lost.get(task_id, [])[:MOST_INDEXES_IN_GRAPH],
                    "mapped": bool(task and task.is_mapped),
                    "ran_without_upstream": task_id in ran,
                    "stranded": task_id in self._blocked,
                }
                for task_id in sorted({*self._tasks, *self._states, *lost})
                for task in [self._tasks.get(task_id)]
            ]
        }
        for drawn in graph["tasks"]:
            if len(drawn["lost"]) == MOST_INDEXES_IN_GRAPH:
                drawn["lost_total"] = len(lost[drawn["task_id"]])
        return graph

    @cached_property
    def _started(self) -> dict[str, list[StartedRun]]:
        consumers = self.case.consumers or ()
        starts = {task_id: self._start_of(task_id) for task_id in {c.emitted_by for c in consumers}}
        started: dict[str, list[StartedRun]] = {}
        for dag_id, run_id, task_id, emitted_at in consumers:
            if emitted_at >= starts[task_id] - CLOCK_TOLERANCE:
                started.setdefault(task_id, []).append(StartedRun(dag_id, run_id))
        return started

    def _start_of(self, task_id: str) -> datetime:
        return first_start(self.rows_by_task.get(task_id, {})) or self.case.now

    def _end_of(self, task_id: str) -> datetime | None:
        """None unless all its rows have succeeded."""
        if self._states_of(task_id) != {"success"}:
            return None
        ends = (row.end_date for row in self.rows_by_task[task_id].values())
        return max(filter(None, ends), default=None)

    def _can_never_end(self) -> bool:
        """Airflow fails a run that cannot go on, unless a waiting task has a limit."""
        structure = self.case.structure.current
        if self.case.run.state != "running" or not structure or structure.timeout:
            return False
        unfinished = {name for name, states in self._states.items() if states.keys() - FINISHED}
        return unfinished <= self._blocked and any(self._tasks[n].has_limit for n in unfinished)

    @cached_property
    def _blocked(self) -> set[str]:
        """Tasks that wait, directly or not, for a task that has no row."""
        holes = {key.task_id for key in self._missing} - self._states.keys()
        blocked = {name for task_id in holes for name in self._waiting_for_a_setup(task_id)}
        pending = [child for task_id in holes | blocked for child in self._children(task_id)]
        while pending:
            task_id = pending.pop()
            unfinished = self._states_of(task_id).difference(FINISHED)
            is_waiting = task_id not in blocked and unfinished == {NO_STATE}
            if is_waiting and self._is_held_up(self._tasks[task_id], holes, blocked):
                blocked.add(task_id)
                pending += self._children(task_id)
        return blocked

    def _waiting_for_a_setup(self, hole: str) -> set[str]:
        """A task waits for its setups, also where they are not its parents."""
        tasks = self._tasks
        if not (hole in tasks and tasks[hole].is_setup):
            return set()
        return {
            name
            for name in scope_of(tasks, hole).users.difference(self._children(hole))
            if self._states_of(name) == {NO_STATE}
            and not (tasks[name].is_teardown or tasks[name].trigger_rule == "always")
        }

    def _is_held_up(self, task: Task, holes: set[str], blocked: set[str]) -> bool:
        if task.trigger_rule == "always":
            return False
        # With any mapped parent Airflow counts rows instead of tasks, and so misses a hole.
        counts_rows = any(self._tasks[name].is_mapped for name in task.upstream)
        stuck = {n for n in task.upstream if n in blocked or (n in holes and not counts_rows)}
        if satisfying := SATISFIED_BY.get(task.trigger_rule):
            others = {s for name in set(task.upstream) - stuck for s in self._states_of(name)}
            return bool(stuck) and others <= set(FINISHED) - satisfying
        return bool(stuck)

    @cached_property
    def _ran(self) -> Reach:
        states = self._states
        return Reach(self._tasks, lambda child: not HAS_RUN.isdisjoint(states.get(child, ())))

    @cached_property
    def _stranded(self) -> Reach:
        return Reach(self._tasks, self._blocked.__contains__)

    def _children(self, task_id: str) -> list[str]:
        task = self._tasks.get(task_id)
        return [child for child in task.downstream if child in self._tasks] if task else []

    def _states_of(self, task_id: str) -> set[str]:
        return set(self._states.get(task_id, ()))


def no_impact(case: Case) -> Impact:
    return {
        "ran_without_upstream": [],
        "ran_without_upstream_total": 0,
        "stranded": [],
        "stranded_total": 0,
        "can_never_end": False,
        "holds_max_active_runs_slot": False,
        "max_active_runs": case.dag.max_active_runs,
    }


def impact_of(aftermath: Aftermath, task_id: str) -> Impact:
    impact = _of_tasks_that_ran(aftermath, aftermath.ran_without(task_id))
    stranded = aftermath.stranded_by(task_id)
    impact["stranded"], impact["stranded_total"] = list(islice(stranded, MOST_NAMED)), len(stranded)
    can_never_end = aftermath.outcome is Outcome.STRANDED
    impact["can_never_end"] = impact["holds_max_active_runs_slot"] = can_never_end
    return impact


def once_back(aftermath: Aftermath, earlier: Impact, not_rerun: Collection[str]) -> Impact:
    """What the hole did stays on record, but it no longer holds the run up."""
    impact = with_runs_started_earlier(_of_tasks_that_ran(aftermath, not_rerun), earlier)
    ran = sorted({*earlier["ran_without_upstream"], *not_rerun})
    impact["ran_without_upstream"] = ran[:MOST_NAMED]
    impact["ran_without_upstream_total"] = max(len(ran), earlier["ran_without_upstream_total"])
    impact["stranded"], impact["stranded_total"] = earlier["stranded"], earlier["stranded_total"]
    return impact


def with_runs_started_earlier(impact: Impact, earlier: Impact) -> Impact:
    """Clearing the task that started a run does not take that run back."""
    if not (before := earlier.get("started_runs")):
        return impact
    runs = {StartedRun(**each) for each in (*before, *(impact.get("started_runs") or ()))}
    total = max(each.get("started_runs_total", 0) for each in (impact, earlier))
    return _with_runs(impact, runs, max(total, len(runs)))


def _of_tasks_that_ran(aftermath: Aftermath, ran: Collection[str]) -> Impact:
    """`ran` is in order."""
    impact = no_impact(aftermath.case)
    impact["ran_without_upstream"] = list(islice(ran, MOST_NAMED))
    impact["ran_without_upstream_total"] = len(ran)
    if ran and aftermath.case.consumers is None:
        return {**impact, "started_runs": None}
    runs = aftermath.started_by(ran)
    return _with_runs(impact, runs, len(runs)) if runs else impact


def _with_runs(impact: Impact, runs: Collection[StartedRun], total: int) -> Impact:
    named = sorted(runs)[:MOST_NAMED]
    return {
        **impact,
        "started_runs": [{"dag_id": dag_id, "run_id": run_id} for dag_id, run_id in named],
        "started_runs_total": total,
    }
