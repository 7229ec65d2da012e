"""Since when nothing has happened to the unfinished work of a row that is back."""

from collections.abc import Iterable
from datetime import datetime
from functools import cache, lru_cache
from typing import NamedTuple

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import FINISHED, IN_FLIGHT, LONG_AGO, Key
from ti_watchdog.vanished.plan.graph import RowGraph
from ti_watchdog.vanished.structure import ancestors

AT_WORK = frozenset(IN_FLIGHT) - {"scheduled", "queued"}


class _Activity(NamedTuple):
    is_at_work: bool
    moved_at: datetime


class Idleness:
    """Of one run. The indexes of a task mostly have the same rows around them, and share those."""

    def __init__(self, case: Case) -> None:
        self._graph, self._rows, run = RowGraph(case), case.rows, case.run
        # Not the run's `updated_at`, which the scheduler touches at each loop.
        dates = filter(None, (run.queued_at, run.start_date))
        self._of_run = _Activity(False, max(dates, default=LONG_AGO))
        self._of_all = cache(lambda: self._of_rows(case.rows))
        self._of_task = cache(lambda task_id: self._of_rows(self._graph.of_task(task_id)))
        self._above = cache(self._above_tasks)
        self._below = lru_cache(maxsize=4)(
            lambda place: self._with_upstream(self._graph.dependants([place]))
        )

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

    def _with_upstream(self, keys: set[Key]) -> _Activity:
        waiting = frozenset(key.task_id for key in keys if self._rows[key].state not in FINISHED)
        return _together([self._of_rows(keys), self._above(waiting)])

    def _above_tasks(self, task_ids: frozenset[str]) -> _Activity:
        """Finished ones too: the wait for a slot begins only when the last parent ends."""
        return _together(map(self._of_task, ancestors(self._graph.tasks, task_ids)))

    def _of_rows(self, keys: Iterable[Key]) -> _Activity:
        rows = (self._rows[key] for key in keys)
        return _together(
            _Activity(row.state in AT_WORK, row.updated_at or row.end_date or LONG_AGO)
            for row in rows
        )


def _together(parts: Iterable[_Activity]) -> _Activity:
    """One that is at work outranks any date."""
    return max(parts, default=_Activity(False, LONG_AGO))
