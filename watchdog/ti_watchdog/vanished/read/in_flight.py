"""The rows that are in flight and what they defer on, so that a lost row's last state is known."""

from collections.abc import Iterable
from itertools import islice
from sys import intern
from typing import NamedTuple

from cachetools import LRUCache

from ti_watchdog.checks import batched
from ti_watchdog.metadb.batches import (
    FIELD,
    RECORD,
    as_text,
    counted_pack,
    counted_records,
    hash_of,
    pack,
    read_packed,
    records,
    whole,
)
from ti_watchdog.metadb.dag_runs import IN_FLIGHT, RunName
from ti_watchdog.metadb.source import Source
from ti_watchdog.vanished.model import MOST_SCHEDULED, NewId, TaskName
from ti_watchdog.vanished.read.rows import Detail, identity_of_row, row_fields

MOST_TASKS = 20_000
TRIGGERS_PER_POLL = 1000

CLASSES = 'SELECT id, classpath FROM "trigger" {by_id} WHERE id IN :ids'
"""When a task is first seen deferred, for up to 1,000 tasks a poll: the class of its trigger."""

IDS_PER_QUERY = 2000

# One equality for each state: with stale statistics, MySQL reads a whole index for a range of it.
IDS_BY_STATE = "SELECT {columns}"
"""Each poll on Airflow 3: the ids of the rows in flight, from an index, and the new deferrals."""

IN_STATE = "task_instance ti {index} WHERE ti.state = '{state}' AND {live}"
FIRST_IN_STATE = "(SELECT ti.id FROM {rows} LIMIT :most) ti"
DEFERRED_ANEW = """task_instance ti {index}
WHERE ti.trigger_id > :trigger_id AND CONCAT(ti.state) = 'deferred' AND {live}"""
COLUMN = "(SELECT {packed} FROM {rows})"

ROWS_BY_ID = """
SELECT COUNT(*), {packed} FROM task_instance ti {index} {regions} WHERE ti.id IN :ids AND {live}
"""
"""Each poll on Airflow 3, for up to 2,000 at a time: those of the rows that have changed."""

ROWS_IN_FLIGHT = """
SELECT COUNT(*), {packed} FROM task_instance ti {index} WHERE ti.state IN :states
UNION ALL SELECT COUNT(*), {packed} FROM (
    SELECT dag_id, run_id, task_id, map_index, state, try_number, trigger_id
    FROM task_instance {index} WHERE state = 'scheduled' LIMIT :most) ti
"""
"""Each poll on Airflow 2: the rows in flight."""


class _TriggerClasses:
    """What each task defers on, noted in time: a lost row's trigger is gone too."""

    def __init__(self) -> None:
        self.by_task: LRUCache[TaskName, str] = LRUCache(MOST_TASKS)
        self._unread: dict[TaskName, int] = {}

    def saw(self, task: TaskName, trigger_id: int) -> None:
        if self.by_task.get(task) is None:  # Unlike `in`, this counts as a use.
            self._unread[task] = trigger_id

    def read(self, source: Source) -> None:
        """Each deferral gets one try, so that a read that keeps failing cannot stop every poll."""
        tasks = list(islice(self._unread, TRIGGERS_PER_POLL))
        ids = {task: self._unread.pop(task) for task in tasks}
        if ids and source.schema.has("trigger", "classpath"):
            sql = CLASSES.format(by_id=source.schema.using_primary_key)
            found = dict(source.rows(sql, ids=sorted(ids.values())))
            self.by_task.update({task: found[each] for task, each in ids.items() if each in found})


class _Row(NamedTuple):
    run: RunName
    record: str
    hash: int
    """Its part of its run's checksum."""


class InFlightReader:
    """Keeps the rows, and reads one again only when an index shows that it has changed."""

    def __init__(self) -> None:
        self._classes = _TriggerClasses()
        self.trigger_classes = self._classes.by_task
        self._rows: dict[str, _Row] = {}
        self._ids: dict[str, set[str]] = {state: set() for state in IN_FLIGHT}
        self._with_stale_trigger: set[str] = set()
        self._touched: dict[RunName, set[str]] = {}
        """The records of the runs that have changed since they were packed."""
        self._packed: dict[RunName, str] = {}
        self._highest_trigger = 0
        self._highest_at_polls: list[int] = []
        self.new_ids: dict[RunName, list[NewId]] = {}
        """Rows that the last read found under another id than the read before."""

    @property
    def is_whole(self) -> bool:
        return len(self._ids["scheduled"]) < MOST_SCHEDULED

    def read(self, source: Source) -> dict[RunName, str]:
        """Packed rows, by DAG and run id."""
        self.new_ids = {}
        if source.schema.has("task_instance", "id"):
            self._read_changed(source)
        else:
            self._read_all(source)
        self._classes.read(source)
        while self._touched:
            run, of_run = self._touched.popitem()
            if of_run:
                self._packed[run] = RECORD.join(sorted(of_run))
            else:
                self._packed.pop(run, None)
        self._touched.clear()  # It would keep the size that it had at the first read.
        return self._packed

    def _read_all(self, source: Source) -> None:
        """Where a row has no id, its whole text serves as one."""
        sql = ROWS_IN_FLIGHT.format(
            packed=_packed_row(source, "''", "0"), index=source.schema.using_state_index
        )
        states = [state for state in IN_FLIGHT if state != "scheduled"]
        parts = source.rows(sql, states=states, most=MOST_SCHEDULED)
        found = {text for count, packed in parts for text in records(whole(packed, count))}
        self._remove(self._rows.keys() - found)
        for text in found - self._rows.keys():
            self._add(text, _parsed(text)[1])

    def _read_changed(self, source: Source) -> None:
        *by_state, deferrals = self._read_ids(source)
        left, changed = set(), set(self._with_stale_trigger)
        for held, found in zip(self._ids.values(), map(set, by_state), strict=True):
            left |= held - found
            changed |= found - held
        for row_id, _, trigger_id in (each.partition(FIELD) for each in deferrals):
            if row_id not in self._rows or _trigger_id(self._rows[row_id]) != int(trigger_id):
                changed.add(row_id)
        earlier = self._remove(left | (changed & self._rows.keys()))
        schema = source.schema
        sql = ROWS_BY_ID.format(
            packed=_packed_row(source, "ti.id", hash_of(source, identity_of_row(source))),
            index=schema.using_primary_key,
            regions=schema.region_join,
            live=schema.live(),
        )
        for ids in batched(sorted(changed), IDS_PER_QUERY):
            for row_id, row in map(_parsed, read_packed(source, sql, ids=ids)):
                self._add(row_id, row)
                if earlier and (old := earlier.get(_place(row))) and old.hash != row.hash:
                    new_id = NewId(old.record, row.record, row.hash - old.hash)
                    self.new_ids.setdefault(row.run, []).append(new_id)
        self._highest_at_polls = [*self._highest_at_polls[-1:], self._highest_trigger]

    def _read_ids(self, source: Source) -> list[list[str]]:
        schema, row_id = source.schema, as_text(source, "ti.id")
        index, live = schema.using_state_index, schema.live()
        rows = {state: IN_STATE.format(index=index, state=state, live=live) for state in IN_FLIGHT}
        rows["scheduled"] = FIRST_IN_STATE.format(rows=rows["scheduled"])
        packed = counted_pack(source, row_id)
        columns = [COLUMN.format(packed=packed, rows=each) for each in rows.values()]
        deferred = DEFERRED_ANEW.format(index=schema.using("ti_trigger_id"), live=live)
        columns.append(
            COLUMN.format(packed=counted_pack(source, row_id, "ti.trigger_id"), rows=deferred)
        )
        # A row that defers again has a newer trigger than any from two polls ago. One that took
        # longer to commit was seen running meanwhile. Only SQLite hands out an old id again.
        floor = 0 if source.dialect == "sqlite" else min(self._highest_at_polls, default=0)
        sql = IDS_BY_STATE.format(columns=", ".join(columns))
        return list(
            map(counted_records, source.rows(sql, trigger_id=floor, most=MOST_SCHEDULED)[0])
        )

    def _add(self, row_id: str, row: _Row) -> None:
        state = row.record.partition(FIELD)[0]
        if state not in self._ids:
            return  # It has ended since its id was read.
        self._rows[row_id] = row
        self._ids[state].add(row_id)
        self._records_of(row.run).add(row.record)
        if trigger_id := _trigger_id(row):
            self._highest_trigger = max(self._highest_trigger, trigger_id)
            if state == "deferred":
                self._classes.saw((row.run[0], row.record.rpartition(FIELD)[2]), trigger_id)
            else:
                self._with_stale_trigger.add(row_id)

    def _records_of(self, run: RunName) -> set[str]:
        if run not in self._touched:
            self._touched[run] = set(records(self._packed.get(run, "")))
        return self._touched[run]

    def _remove(self, ids: Iterable[str]) -> dict[tuple[RunName, str], _Row]:
        removed = {}
        for row_id in ids:
            row = self._rows.pop(row_id)
            self._ids[row.record.partition(FIELD)[0]].remove(row_id)
            self._with_stale_trigger.discard(row_id)
            self._records_of(row.run).discard(row.record)
            removed[_place(row)] = row
        return removed


def _packed_row(source: Source, row_id: str, row_hash: str) -> str:
    fields = row_fields(source, Detail.STATES)
    return pack(source, *fields, row_id, row_hash, "ti.dag_id", "ti.run_id")


def _parsed(text: str) -> tuple[str, _Row]:
    *fields, row_id, row_hash, dag_id, run_id = text.split(FIELD, 10)
    return row_id, _Row((intern(dag_id), intern(run_id)), FIELD.join(fields), int(row_hash))


def _trigger_id(row: _Row) -> int:
    return int(row.record.split(FIELD, 4)[3])


def _place(row: _Row) -> tuple[RunName, str]:
    """Its run and its key."""
    return row.run, row.record.split(FIELD, 4)[4]
