"""What became of a lost row's work once the row is back, and whether it has stalled."""

from bisect import bisect_left
from collections.abc import Iterable, Set
from datetime import datetime
from functools import cache, lru_cache, partial
from typing import NamedTuple

from ti_watchdog.incident import Work
from ti_watchdog.metadb.dag_runs import FAILED, FINISHED, IN_FLIGHT, LONG_AGO, NO_STATE, Run
from ti_watchdog.metadb.structure import ancestors
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import HAS_RUN, Key, Row, Rows
from ti_watchdog.vanished.plan.graph import RowGraph

# A cleared row keeps its old start date until it runs again.
HAS_STARTED = HAS_RUN - {"scheduled", "queued"}

AT_WORK = frozenset(IN_FLIGHT) - {"scheduled", "queued"}


class WorkState(NamedTuple):
    work: Work
    not_rerun: tuple[str, ...]
    """Tasks downstream that went on without the row, and have not been cleared since."""
    to_redo: frozenset[Key]
    """The rows that will not come right by themselves."""


class Works:
    """Of one run. The indexes of a task mostly have the same rows below them, and share those."""

    def __init__(self, case: Case, left_alone: Set[str] = frozenset()) -> None:
        self._graph, self._run = RowGraph(case, left_alone), case.run
        self._below = lru_cache(maxsize=4)(partial(_Below, self._graph, case.run))

    def of(self, key: Key, had_finished: bool = False) -> WorkState:
        """If the lost row `had_finished`, its children had its results: only its rerun counts."""
        graph, run, rows = self._graph, self._run, self._graph.rows
        own = graph.standing_for(key)
        is_over = all(rows[each].state in FINISHED for each in own)
        ended = max((rows[each].ended for each in own), default="") if is_over else None
        undone = {each for each in own if _is_given_up(graph, each, run)}
        undone |= {path for each in own for path in _paths_not_reopened(graph, each)}
        if had_finished:
            undone = {each for each in undone if rows[each].state == "failed"}
            is_over = is_over or not run.is_active
        has_place = not had_finished and key.task_id in graph.tasks
        below = self._below(graph.place(key) if has_place else None).given(ended)
        work = Work.FAILED if undone else below.work if is_over else Work.RUNNING
        return WorkState(work, below.not_rerun, below.to_redo | undone if undone else below.to_redo)


def all_to_redo(states: Iterable[WorkState]) -> set[Key]:
    return set().union(*{state.to_redo for state in states})


class _Below:
    """The rows that depend on one place in the run."""

    def __init__(self, graph: RowGraph, run: Run, place: Key | None) -> None:
        rows = {key: graph.rows[key] for key in graph.dependants([place] if place else ())}
        self._left_waiting = set() if run.is_active else set(filter(graph.waits, rows))
        self._failed = {key for key, row in rows.items() if row.state == "failed"}
        self._is_over = all(row.state in FINISHED for row in rows.values())
        self._gone_on = sorted(
            (row.started if row.state in HAS_STARTED else row.updated, key)
            for key, row in rows.items()
            if _went_on(row, run)
        )
        self._undated = bisect_left(self._gone_on, True, key=lambda each: bool(each[0]))
        self._state = lru_cache(maxsize=4)(self._with_too_early)

    def given(self, parent_ended: str | None) -> WorkState:
        """`parent_ended` is None while it works. Every server writes times so that they sort."""
        if parent_ended is None:
            return self._state(0, len(self._gone_on))
        early = bisect_left(self._gone_on, parent_ended, key=lambda each: each[0])
        return self._state(self._undated, early)

    def _with_too_early(self, first: int, after: int) -> WorkState:
        too_early = {key for _, key in self._gone_on[first:after]}
        if too_early or self._left_waiting:
            work = Work.CHILDREN_NOT_RERUN
        elif self._failed:
            work = Work.FAILED
        else:
            work = Work.DONE if self._is_over else Work.RUNNING
        not_rerun = tuple(sorted({key.task_id for key in too_early}))
        return WorkState(work, not_rerun, frozenset(too_early | self._left_waiting | self._failed))


def _is_given_up(graph: RowGraph, key: Key, run: Run) -> bool:
    row = graph.rows[key]
    if row.state == "skipped":
        # Marking a run failed skips the rows that wait. One that skips itself takes some time.
        skipped_itself = row.started < row.ended and not _predates(row.end_date, run)
        is_unexplained = run.state == "failed" and not skipped_itself
    else:
        is_unexplained = row.state in FAILED or (row.state == NO_STATE and not run.is_active)
    return is_unexplained and not (key.task_id in graph.tasks and graph.is_explained(key))


def _paths_not_reopened(graph: RowGraph, key: Key) -> set[Key]:
    """A branch that ran again has skipped the row, and its other paths are skipped from before."""
    task = graph.tasks.get(key.task_id)
    if not task or graph.rows[key].state != "skipped":
        return set()
    return {
        path
        for branch in graph.of_tasks(name for name in task.upstream if graph.tasks[name].can_skip)
        for paths in [graph.of_tasks(graph.tasks[branch.task_id].downstream)]
        if all(graph.rows[each].state == "skipped" for each in paths)
        for path in paths
        if path != key and graph.rows[path].ended < graph.rows[branch].started
        if _predates(graph.rows[path].updated_at, graph.run)
    }


def _predates(moment: datetime | None, run: Run) -> bool:
    """Whether that was before the run's latest start."""
    return run.start_date is None or (moment is not None and moment < run.start_date)


def _went_on(child: Row, run: Run) -> bool:
    if child.state == "skipped":
        # Another parent can skip it at any time, so it counts only if it predates the restart.
        # Its end date would not do: before Airflow 3.4 it keeps that through a clear.
        return _predates(child.updated_at, run)
    return child.state in HAS_STARTED or child.state == "upstream_failed"


class _Activity(NamedTuple):
    is_at_work: bool
    moved_at: datetime


class Idleness:
    """Since when nothing has happened to the unfinished work of a row that is back.

    Of one run. The indexes of a task mostly have the same rows around them, and share those.
    """

    def __init__(self, case: Case) -> None:
        graph, rows, run = RowGraph(case), case.rows, case.run
        # Not the run's `updated_at`, which the scheduler touches at each loop.
        dates = filter(None, (run.queued_at, run.start_date))
        self._of_run = _Activity(False, max(dates, default=LONG_AGO))
        # No cache refers to `self`: in a cycle, the run's rows would wait for the collector.
        of_task = cache(lambda task_id: _of_rows(rows, graph.of_task(task_id)))

        @cache
        def above(task_ids: frozenset[str]) -> _Activity:
            """Finished ones too: the wait for a slot begins only when the last parent ends."""
            return _together(map(of_task, ancestors(graph.tasks, task_ids)))

        def with_upstream(keys: set[Key]) -> _Activity:
            waiting = frozenset(key.task_id for key in keys if rows[key].state not in FINISHED)
            return _together([_of_rows(rows, keys), above(waiting)])

        self._graph, self._with_upstream = graph, with_upstream
        self._of_all = cache(partial(_of_rows, rows, rows))
        self._below = lru_cache(maxsize=4)(lambda place: with_upstream(graph.dependants([place])))

    def since(self, key: Key, had_finished: bool) -> datetime | None:
        """None while a row is at work. If it `had_finished`, its children do not need it."""
        graph, parts = self._graph, [self._of_run]
        if key.task_id not in graph.tasks:
            parts.append(self._of_all())  # It may be waiting for any of them.
        else:
            parts.append(self._with_upstream(graph.standing_for(key)))
            if not had_finished:
                parts.append(self._below(graph.place(key)))
        is_at_work, moved_at = _together(parts)
        return None if is_at_work else moved_at


def _of_rows(rows: Rows, keys: Iterable[Key]) -> _Activity:
    return _together(
        _Activity(row.state in AT_WORK, row.updated_at or row.end_date or LONG_AGO)
        for row in map(rows.__getitem__, keys)
    )


def _together(parts: Iterable[_Activity]) -> _Activity:
    """One that is at work outranks any date."""
    return max(parts, default=_Activity(False, LONG_AGO))
