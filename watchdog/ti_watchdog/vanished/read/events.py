"""The events that Airflow's `log` table holds of a run's rows, and that outlive them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from sys import intern
from typing import ClassVar, NamedTuple

from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.batches import FIELD, Steps, pack, records, whole
from ti_watchdog.metadb.dag_runs import UNMAPPED, Run
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.detect.judge import lacks_row
from ti_watchdog.vanished.model import HIGHEST_INDEX, LIFECYCLE, Event, Events, Indexes, Key

ENTRIES_SAMPLED = 200
# A task can outlive its run, and Airflow's clock can be ahead of the server's.
LATE_EVENTS = timedelta(hours=6)

EVENTS_WITHOUT_RUN_ID = """
SELECT COUNT(*) FROM (
    SELECT event, run_id, map_index FROM log {index} WHERE dttm >= :since ORDER BY dttm LIMIT :most
) e WHERE event IN :events AND map_index IS NOT NULL AND run_id IS NULL
"""
"""For runs of Airflow 2 that no structure covers: whether the log gives only a run's date."""

EVENTS_PER_PAGE = 10_000
MOST_KEYS = 30_000
TOO_MANY_EVENTS = "these runs have too many events to be read together"

# A request's audit row has no map index, even where its event is called `success`.
TASK_EVENTS = """
SELECT COUNT(*), MIN(task_id), {packed} FROM (
    SELECT id, dttm, event, try_number, map_index, task_id, {run_column} AS run FROM log {index}
    WHERE dag_id = :dag_id AND task_id IN :tasks AND {run_column} IN :runs AND map_index <= :top
      AND dttm BETWEEN :since AND :until AND event IN :events
    ORDER BY task_id DESC, {run_column} DESC, map_index DESC, try_number DESC, id DESC
    LIMIT :most) e
"""
"""For a run that may have lost a row: the events of the tasks in question, 10,000 at a time."""

LOGGED_KEYS = """
SELECT DISTINCT {run_column}, task_id, map_index FROM log {index}
WHERE dag_id = :dag_id AND task_id IN :tasks AND {run_column} IN :runs
  AND dttm BETWEEN :since AND :until AND event IN :events AND map_index IS NOT NULL
LIMIT :most
"""
"""Where a DAG's structure cannot say which rows a run had: those that the log names."""

LOGGED_TASKS = "SELECT DISTINCT task_id FROM log {index} WHERE dag_id = :dag_id"
"""For runs whose tasks no structure names in full: every task of their DAG that the log names."""

# Only MySQL skips through an index by itself.
LOGGED_TASKS_BY_SKIPPING = """
WITH RECURSIVE tasks (task_id) AS (
    SELECT MIN(task_id) FROM log WHERE dag_id = :dag_id
    UNION ALL
    SELECT (SELECT MIN(task_id) FROM log WHERE dag_id = :dag_id AND task_id > tasks.task_id)
    FROM tasks WHERE tasks.task_id IS NOT NULL)
SELECT task_id FROM tasks
"""
"""For such runs: the same tasks, with one look into the index for each."""

ENTRIES_PER_PAGE = 10_000
MOST_READ_IN_VAIN_FROM_EACH_END = 100_000
# Entries get their ids only roughly in the order of their times.
ENTRIES_AT_AN_EDGE = 1000

IDS_OF_PERIOD = """
SELECT MIN(id), MAX(id) FROM (
    SELECT id FROM (SELECT id FROM log {index} WHERE dttm BETWEEN :since AND :until
                    ORDER BY dttm LIMIT :most) oldest
    UNION ALL
    SELECT id FROM (SELECT id FROM log {index} WHERE dttm BETWEEN :since AND :until
                    ORDER BY dttm DESC LIMIT :most) newest) edges
"""
"""Before Airflow 2.10, for runs that may have lost a row: the ids of the log during those runs."""

ENTRIES_OF_DAG = """
SELECT COUNT(*), MIN(id), MAX(id), MIN(dttm), COUNT(CASE WHEN {is_event} THEN 1 END), {packed}
FROM (SELECT id, dttm, event, map_index, task_id, {run_column} AS run FROM log {index}
      WHERE dag_id = :dag_id AND id BETWEEN :first AND :last ORDER BY id {order} LIMIT :most) e
"""
"""For such runs: their events among 10,000 entries of their DAG, up to 200,000 of other runs."""

IS_EVENT = """run IN :runs AND dttm BETWEEN :since AND :until AND event IN :events
AND map_index IS NOT NULL AND task_id IS NOT NULL"""


@dataclass(frozen=True, slots=True)
class Question:
    """The keys of a run whose events matter: all that have no row, and a few that have one."""

    indexes: Indexes
    keys: Set[Key] = frozenset()
    whole_tasks: Set[str] = frozenset()

    def __contains__(self, key: Key) -> bool:
        return lacks_row(key, self.indexes) or key in self.keys or key.task_id in self.whole_tasks

    def highest_index(self, task_id: str, top: int) -> int | None:
        indexes = range(top, UNMAPPED - 1, -1)
        return next((index for index in indexes if Key(task_id, index) in self), None)


class EventSearch(ABC):
    """Of some runs of one DAG, each with its question by `dag_run.id`."""

    is_indexed: ClassVar[bool] = False

    def __init__(
        self,
        source: Source,
        runs: Sequence[Run],
        questions: Mapping[int, Question],
        since: datetime,
        may_be_old: bool,
    ) -> None:
        """`since` leaves out a deleted run that had the same name.

        If the runs `may_be_old`, an earlier release of Airflow may have logged their events.
        """
        self.source, self.runs, self.questions = source, runs, questions
        self.dag_id = runs[0].ref.dag_id
        has_run_ids = source.schema.has("log", "run_id")
        self._is_by_date = not has_run_ids or (may_be_old and self._lack_run_ids(since))
        date = "logical_date" if source.schema.has("log", "logical_date") else "execution_date"
        self.run_column = date if self._is_by_date else "run_id"
        self.by_name = {self.name_of(run): run.ref.id for run in runs}
        has_no_end = self.is_indexed and not self._is_by_date
        ends = (source.now if has_no_end else run.ended_at or source.now for run in runs)
        self.bounds = {"dag_id": self.dag_id, "since": since, "until": max(ends) + LATE_EVENTS}
        self.unread_until: datetime | None = None
        """If a stretch of the log was too long to search, when it ends."""

    @abstractmethod
    def tasks(self) -> Steps[set[str]]:
        """Those that may have events."""

    @abstractmethod
    def events(self, tasks: Collection[str]) -> Steps[dict[int, Events]]:
        """Those in question, oldest first. Raises if the runs have too many to read together."""

    @abstractmethod
    def runs_with_events(self, tasks: Collection[str]) -> Steps[set[int]]:
        """The runs that may have events in question."""

    def name_of(self, run: Run) -> str | datetime | None:
        return run.logical_date if self._is_by_date else run.ref.run_id

    def run_named(self, name: str | datetime) -> int | None:
        return self.by_name.get(as_utc(name) if self._is_by_date else name)

    def _lack_run_ids(self, since: datetime) -> bool:
        """Before Airflow 2.9 the log named a run only by its date."""
        if not all(run.began_on_airflow_2 for run in self.runs):
            return False
        sql = EVENTS_WITHOUT_RUN_ID.format(index=self.source.schema.using("idx_log_dttm"))
        return bool(self.source.value(sql, since=since, most=ENTRIES_SAMPLED, events=LIFECYCLE))


def _event_of(at: str, name: str, try_number: int = -1) -> Event:
    return Event(as_utc(at), intern(name), None if try_number < 0 else try_number)


def search_events(
    source: Source,
    runs: Sequence[Run],
    questions: Mapping[int, Question],
    since: datetime,
    may_be_old: bool,
) -> EventSearch:
    """The index by task came with this column, in Airflow 2.10."""
    kind = IndexedSearch if source.schema.has("log", "try_number") else OldLogSearch
    return kind(source, runs, questions, since, may_be_old)


class IndexedSearch(EventSearch):
    is_indexed = True

    def tasks(self) -> Steps[set[str]]:
        sql = LOGGED_TASKS_BY_SKIPPING
        if self.source.dialect == "mysql":
            sql = LOGGED_TASKS.format(**self._parts)
        rows = self.source.rows(sql, dag_id=self.dag_id)
        yield
        return {task_id for (task_id,) in rows if task_id}

    def events(self, tasks: Collection[str]) -> Steps[dict[int, Events]]:
        events: dict[int, Events] = {run: {} for run in self.questions}
        pending = [(set(tasks), HIGHEST_INDEX)] if tasks else []
        while pending:
            names, top = pending.pop()
            pages, cut_task = self._page(names, top)
            if cut_task is not None:
                pending += self._after(pages[self.runs[0].ref.id], names, cut_task)
            for run, page in pages.items():
                question = self.questions[run]
                events[run] |= {key: each for key, each in page.items() if key in question}
            yield
        return events

    def runs_with_events(self, tasks: Collection[str]) -> Steps[set[int]]:
        if not tasks:
            return set()
        rows = self.source.rows(
            LOGGED_KEYS.format(**self._parts),
            tasks=sorted(tasks),
            runs=list(self.by_name),
            events=LIFECYCLE,
            most=MOST_KEYS,
            **self.bounds,
        )
        yield
        if len(rows) == MOST_KEYS:
            return set(self.questions)
        logged = ((self.run_named(name), Key(task_id, index)) for name, task_id, index in rows)
        return {run for run, key in logged if run is not None and key in self.questions[run]}

    @property
    def _parts(self) -> dict[str, str]:
        index = self.source.schema.using("idx_log_task_instance")
        return {"run_column": self.run_column, "index": index}

    def _page(self, tasks: set[str], top: int) -> tuple[dict[int, Events], str | None]:
        """From the last task and index down. If the page is full, also the task that it cuts."""
        fields = "id", "dttm", "event", "COALESCE(try_number, -1)", "map_index", "task_id", "run"
        count, last_task, packed = self.source.rows(
            TASK_EVENTS.format(packed=pack(self.source, *fields), **self._parts),
            tasks=sorted(tasks),
            runs=list(self.by_name),
            top=top,
            events=LIFECYCLE,
            most=EVENTS_PER_PAGE,
            **self.bounds,
        )[0]
        if count == EVENTS_PER_PAGE and len(self.runs) > 1:
            raise OverLimitError(TOO_MANY_EVENTS)
        pages: dict[int, Events] = {run: {} for run in self.questions}
        entries = [record.split(FIELD, 6) for record in records(whole(packed, count))]
        entries.sort(key=lambda each: (as_utc(each[1]), int(each[0])))
        for _, at, name, tries, index, task_id, run_name in entries:
            if (run := self.run_named(run_name)) is not None:
                events = pages[run].setdefault(Key(task_id, int(index)), [])
                events.append(_event_of(at, name, int(tries)))
        return pages, last_task if count == EVENTS_PER_PAGE else None

    def _after(self, page: Events, tasks: set[str], cut_task: str) -> list[tuple[set[str], int]]:
        """What a lone run's full page leaves to read. A row that it may have cut is taken out."""
        pending = []
        if rest := tasks - {key.task_id for key in page}:
            pending.append((rest, HIGHEST_INDEX))
        top = min(key.map_index for key in page if key.task_id == cut_task)
        if len(page) > 1:
            del page[Key(cut_task, top)]
        else:
            top -= 1  # One row fills the page, and its newest events will do.
        if (wanted := self.questions[self.runs[0].ref.id].highest_index(cut_task, top)) is not None:
            pending.append(({cut_task}, wanted))
        return pending


class _Page(NamedTuple):
    entries: int
    in_vain: int
    first_id: int
    last_id: int
    began_at: datetime


class OldLogSearch(EventSearch):
    """Before Airflow 2.10 the log has no index by task or by run.

    This pages through the DAG's entries of the runs' time. Those of other runs are read in vain, so
    past a limit it keeps to the two ends, where a run's first and last events are.
    """

    _found: dict[int, dict[Key, list[tuple[int, Event]]]] | None = None

    def tasks(self) -> Steps[set[str]]:
        found = yield from self._scan()
        return {key.task_id for events in found.values() for key in events}

    def events(self, tasks: Collection[str]) -> Steps[dict[int, Events]]:
        found = (yield from self._scan()) if tasks else {}
        if self.unread_until and len(self.runs) > 1:
            raise OverLimitError(TOO_MANY_EVENTS)
        return {
            run: {
                key: [event for _, event in sorted(each, key=lambda pair: (pair[1].at, pair[0]))]
                for key, each in found.get(run, {}).items()
                if key.task_id in tasks
            }
            for run in self.questions
        }

    def runs_with_events(self, tasks: Collection[str]) -> Steps[set[int]]:
        found = (yield from self._scan()) if tasks else {}
        if self.unread_until:
            return set(self.questions)
        return {run for run, keys in found.items() if any(key.task_id in tasks for key in keys)}

    def _scan(self) -> Steps[dict[int, dict[Key, list[tuple[int, Event]]]]]:
        """One pass serves every question."""
        if self._found is not None:
            return self._found
        self._found = {}
        sql = IDS_OF_PERIOD.format(index=self.source.schema.using("idx_log_dttm"))
        first, last = self.source.rows(sql, most=ENTRIES_AT_AN_EDGE, **self.bounds)[0]
        newest_begin_at = None
        for order in ("DESC", "ASC") if first is not None else ():
            in_vain = 0
            while in_vain < MOST_READ_IN_VAIN_FROM_EACH_END:
                page = self._read_page(first, last, order)
                yield
                if page.entries < ENTRIES_PER_PAGE:
                    return self._found
                in_vain += page.in_vain
                if order == "DESC":
                    last, newest_begin_at = page.first_id - 1, page.began_at
                else:
                    first = page.last_id + 1
        self.unread_until = newest_begin_at
        return self._found

    def _read_page(self, first: int, last: int, order: str) -> _Page:
        assert self._found is not None
        fields = "id", "dttm", "event", "map_index", "task_id", "run"
        sql = ENTRIES_OF_DAG.format(
            is_event=IS_EVENT,
            packed=pack(self.source, *fields, only=IS_EVENT),
            run_column=self.run_column,
            index=self.source.schema.using("idx_log_dag"),
            order=order,
        )
        entries, first_id, last_id, began_at, count, packed = self.source.rows(
            sql,
            first=first,
            last=last,
            runs=list(self.by_name),
            events=LIFECYCLE,
            most=ENTRIES_PER_PAGE,
            **self.bounds,
        )[0]
        for record in records(whole(packed, count)):
            entry_id, at, name, index, task_id, run_name = record.split(FIELD, 5)
            run, key = self.run_named(run_name), Key(task_id, int(index))
            if run is not None and key in self.questions[run]:
                events = self._found.setdefault(run, {}).setdefault(key, [])
                events.append((int(entry_id), _event_of(at, name)))
        return _Page(entries, entries - count, first_id, last_id, as_utc(began_at))
