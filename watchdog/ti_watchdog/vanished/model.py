"""A run's rows and what outlives a row, in one form for every release of Airflow."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from sys import intern
from typing import NamedTuple

from ti_watchdog.checks import batched
from ti_watchdog.metadb.batches import FIELD, RECORD, each_record
from ti_watchdog.metadb.dag_runs import IN_FLIGHT, UNMAPPED
from ti_watchdog.timestamps import as_utc
from ti_watchdog.words import task_name

HIGHEST_INDEX = 2**31 - 1
# Airflow schedules all the rows of a mapped task at once. The others' numbers have limits.
MOST_SCHEDULED = 20_000
NO_WORK_LEFT = ("success", "skipped")
HAS_RUN = frozenset({"success", "failed", *IN_FLIGHT})

# Events of Airflow's log.
LIFECYCLE = [
    "running",
    "deferred",
    "success",
    "failed",
    "skipped",
    "up_for_retry",
    "up_for_reschedule",
    "awaiting_input",
]
REQUEUE = "stuck in queued reschedule"
# Airflow 2 only. Its run list logs `action_muldelete` too, beside `dagrun.delete`.
UI_ROW_DELETES = ("taskinstance.delete", "action_muldelete")
UI_RUN_DELETE = "dagrun.delete"
DAG_DELETES = ("delete", "delete_dag", "api.delete_dag", "ui.delete_dag", "cli_dag_delete")

# Airflow logs the start of a clean-up, and not its end. It counts as at work for this long.
CLEAN_UP_DURATION = timedelta(minutes=30)


class Key(NamedTuple):
    """A task instance within its run."""

    task_id: str
    map_index: int = UNMAPPED
    iteration: int = 0
    """The pass of a loop, from 1. Always 0 before Airflow 3.4."""

    def __str__(self) -> str:
        iteration = f" (pass {self.iteration})" if self.iteration else ""
        return task_name(self.task_id, self.map_index) + iteration


class Row(NamedTuple):
    state: str
    try_number: int
    id_tail: str
    """The random end of the row's id, which changes with each try. Empty in Airflow 2."""
    trigger_id: int | None
    details: str = f"{FIELD * 4}-1"
    """Four dates and `max_tries`, left in one text to save memory in a large run."""

    @property
    def started(self) -> str:
        return self.details.partition(FIELD)[0]

    @property
    def ended(self) -> str:
        return self.details.split(FIELD, 2)[1]

    @property
    def updated(self) -> str:
        return self.details.split(FIELD, 3)[2]

    @property
    def start_date(self) -> datetime | None:
        return as_utc(self.started or None)

    @property
    def end_date(self) -> datetime | None:
        return as_utc(self.ended or None)

    @property
    def updated_at(self) -> datetime | None:
        return as_utc(self.updated or None)

    @property
    def scheduled_at(self) -> datetime | None:
        """None in Airflow 2."""
        return as_utc(self.details.split(FIELD)[3] or None)

    @property
    def max_tries(self) -> int:
        return int(self.details.rpartition(FIELD)[2])


Rows = dict[Key, Row]
Indexes = dict[tuple[str, int], set[int]]
"""The map indexes that have a row, by task and iteration."""
Highest = dict[str, int]
"""The highest map index, by task."""
Sizes = dict[tuple[str, int], int]
"""The size of each producer's output, by task and iteration."""


class NewId(NamedTuple):
    """A row in flight whose id changed between two polls, with its packed record at each."""

    old_record: str
    record: str
    checksum_change: int


TaskName = tuple[str, str]
"""The DAG id and the task id."""


def unpack_rows(packed: str, like: Rows | None = None) -> Rows:
    """Read records of a `Row`'s fields, with or without its details, and then its key.

    Keys and rows that are also in `like` are taken from there, and so cost no memory again.
    """
    if not like:
        return dict(_each_row(packed))
    rows: dict[Key, Row | None] = dict.fromkeys(like)
    for key, row in _each_row(packed):
        rows[key] = same if (same := like.get(key)) and same[:4] == row[:4] else row
    return {key: row for key, row in rows.items() if row}


def _each_row(packed: str) -> Iterator[tuple[Key, Row]]:
    for record in each_record(packed):
        fields, index, iteration, task_id = record.rsplit(FIELD, 3)
        state, tries, id_tail, trigger_id, *details = fields.split(FIELD, 4)
        row = Row(intern(state), int(tries), id_tail, int(trigger_id) or None, *details)
        yield Key(intern(task_id), int(index), int(iteration)), row


def pack_rows(rows: Iterable[tuple[Key, Row]]) -> str:
    """Write rows, without their dates, as the server would."""
    records = (
        FIELD.join(
            map(str, (*row[:3], row.trigger_id or 0, key.map_index, key.iteration, key.task_id))
        )
        for key, row in rows
    )
    return RECORD.join(map(RECORD.join, batched(records)))  # A join lists all that it is given.


def unpack_indexes(packed: str) -> Indexes:
    """Read only the keys."""
    indexes: Indexes = {}
    for record in each_record(packed):
        index, iteration, task_id = record.rsplit(FIELD, 3)[-3:]
        indexes.setdefault((task_id, int(iteration)), set()).add(int(index))
    return indexes


def unpack_highest(packed: str) -> Highest:
    highest: Highest = {}
    for record in each_record(packed):
        index, _, task_id = record.rsplit(FIELD, 3)[-3:]
        highest[intern(task_id)] = max(int(index), highest.get(task_id, UNMAPPED))
    return highest


def row_count(fingerprint: str) -> int:
    return int(fingerprint.partition(":")[0] or 0)


def indexes_of(keys: Iterable[Key]) -> Indexes:
    indexes: Indexes = {}
    for task_id, index, iteration in keys:
        indexes.setdefault((task_id, iteration), set()).add(index)
    return indexes


def tasks_run_again(rows: Rows) -> set[str]:
    return {key.task_id for key, row in rows.items() if row.try_number > 1}


def first_start(rows: Rows) -> datetime | None:
    # Every server writes times so that text order is time order.
    return as_utc(min(filter(None, (row.started for row in rows.values())), default=None))


class Event(NamedTuple):
    at: datetime
    name: str
    try_number: int | None


Events = dict[Key, list[Event]]


class Operation(NamedTuple):
    """Something that a person or a job asked for. It shows intent, not success."""

    at: datetime
    name: str
    dag_id: str | None
    task_id: str | None
    run_id: str | None


class Entry(NamedTuple):
    id: int
    at: datetime | None


class ArchivedTry(NamedTuple):
    id_tail: str
    is_superseded: bool
    archived_at: datetime | None


class Consumer(NamedTuple):
    """Another run, which an asset event of one of this run's tasks started."""

    dag_id: str
    run_id: str
    emitted_by: str
    emitted_at: datetime


@dataclass(frozen=True, slots=True)
class Traces:
    clean_ups: tuple[datetime, ...] = ()
    has_fresh_batch: bool = False
    """`db clean --batch-size` has lately made an archive table."""
    deletes: tuple[Operation, ...] = ()
    first_log_entry: Entry | None = None
    earlier_runs_started: datetime | None = None
    """The earliest start among the rows of the DAG's few runs before this one."""
    other_dags_started: datetime | None = None
    """The same among some rows of other DAGs' runs of that time. Read only after a clean-up."""
    surviving_triggers: frozenset[int] = frozenset()
    first_trigger: Entry | None = None
    subdags_with_run: frozenset[str] = frozenset()
