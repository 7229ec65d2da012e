"""Everything that was read about one run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from ti_watchdog.metadb.dag_runs import ACTIVE_RUN, FINISHED, IN_FLIGHT, NO_STATE, Run, RunRef
from ti_watchdog.metadb.jobs import Job
from ti_watchdog.metadb.schema import Release
from ti_watchdog.metadb.structure import DagToday, RunStructure, Structure, Task, descendants
from ti_watchdog.vanished.detect.expected import Expectation
from ti_watchdog.vanished.detect.memory import Difference, Recollection
from ti_watchdog.vanished.model import (
    NO_WORK_LEFT,
    ArchivedTry,
    Consumer,
    Event,
    Indexes,
    Key,
    Row,
    Rows,
    Sizes,
    Traces,
)

NOT_STARTED = (NO_STATE, "scheduled", "queued")
STARTS_EARLY = ("always", "one_success", "one_failed", "one_done")
# Their REST API logs no clear, and that of a run which is still active changes none of its dates.
WITH_UNLOGGED_CLEARS = Release((2, 0, 0), (2, 9, 0))

# A run that is emptied midway succeeds too, but whenever that happens.
PROMPT_END = timedelta(seconds=10)


class LastTry(NamedTuple):
    """Of a missing row, by the log."""

    started_at: datetime
    deferred_at: datetime | None
    last_event: str


class Rival(NamedTuple):
    """Another active run that counts against the same limit of active runs."""

    ref: RunRef
    is_running: bool
    is_at_work: bool
    waiting: frozenset[str]
    """Its tasks that have yet to start, and that depend on this run's through their past."""


class Backfill(NamedTuple):
    id: int
    is_paused: bool
    is_completed: bool
    max_active_runs: int


class TriggeredRun(NamedTuple):
    dag_id: str
    run_id: str
    state: str | None

    def __str__(self) -> str:
        return f"run {self.run_id} of {self.dag_id}"


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What a run's plan must know beyond the run's own rows."""

    last_tries: Mapping[Key, LastTry] = field(default_factory=dict)
    never_began: Set[Key] = frozenset()
    """Missing rows that the log would show if they had. Any other may have begun."""
    skipped_by_hand: Set[Key] = frozenset()
    with_stored_state: Set[Key] | None = frozenset()
    """From Airflow 3.3, what a durable operator resumes from. None if it cannot be read."""
    without_xcoms: Set[Key] = frozenset()
    """From Airflow 3.4, successful rows that a clear takes nothing from."""
    triggered: Mapping[str, TriggeredRun] = field(default_factory=dict)
    """By the task that started it."""
    backfill: Backfill | None = None
    rivals: Sequence[Rival] | None = None
    """None unless a task depends on its past, and no later run has succeeded."""

    @property
    def depend_on_other_runs(self) -> bool:
        """Then the plan can change while the run and its DAG do not."""
        return (
            self.rivals is not None
            or bool(self.backfill and not self.backfill.is_completed)
            or any(run.state in ACTIVE_RUN for run in self.triggered.values())
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    now: datetime
    release: Release
    run: Run
    born_at: datetime
    rows: Rows
    indexes: Indexes
    fingerprint: str
    newest_update: datetime | None
    first_start: datetime | None
    structure: RunStructure
    sizes: Sizes = field(default_factory=dict)
    expectation: Expectation
    recollection: Recollection | None = None
    difference: Difference = field(default_factory=Difference)
    events: Mapping[Key, Sequence[Event]] = field(default_factory=dict)
    log_unread_until: datetime | None = None
    """Before Airflow 2.10: the end of a stretch of the log that was too long to search."""
    passed_over: Mapping[str, bool] = field(default_factory=dict)
    """Tasks that the scheduler may have finished unlogged, and whether it surely did."""
    marked_at: Mapping[str, datetime] = field(default_factory=dict)
    cleared_at: datetime | None = None
    """The last logged clear that may have been this run's. Read only after a success."""
    archived: Mapping[Key, Sequence[ArchivedTry]] | None = None
    """None before Airflow 3.4."""
    history: Mapping[Key, int] = field(default_factory=dict)
    traces: Traces = field(default_factory=Traces)
    jobs: Sequence[Job] = ()
    dag: DagToday = field(default_factory=DagToday)
    consumers: Sequence[Consumer] | None = ()
    """None if the account may not read them."""
    surroundings: Surroundings = field(default_factory=Surroundings)

    @property
    def is_airflow_2(self) -> bool:
        return self.release.first < (3, 0, 0)

    @property
    def logs_task_events(self) -> bool:
        return not (3, 0, 0) <= self.release.first < (3, 2, 0)

    @property
    def born_after(self) -> datetime:
        return min(self.born_at, self.run.born_after or self.born_at)

    @property
    def tasks(self) -> Mapping[str, Task]:
        return self.structure.current.tasks if self.structure.current else {}

    def task(self, task_id: str) -> Task | None:
        return self.tasks.get(task_id)

    def remembered(self, key: Key) -> Row | None:
        return self.recollection.rows.get(key) if self.recollection else None

    def seen_at(self, key: Key) -> datetime | None:
        recollection = self.recollection
        return recollection.last_seen(key) if recollection and self.remembered(key) else None

    def events_of(self, key: Key) -> Sequence[Event]:
        """The log does not tell a loop's iterations apart."""
        return () if key.iteration else self.events.get(key, ())

    def ended_deferred(self, key: Key) -> bool:
        events = self.events_of(key)
        return bool(events) and events[-1].name == "deferred"

    def was_in_flight(self, key: Key) -> bool:
        """By the later of its last event and the last poll that read it."""
        sightings = [(event.at, event.name) for event in self.events_of(key)[-1:]]
        if self.recollection and (row := self.remembered(key)):
            sightings.append((self.recollection.read_at(key), row.state))
        return bool(sightings) and max(sightings)[1] in IN_FLIGHT

    def last_success(self, key: Key) -> datetime | None:
        """When the row was last known to be successful or skipped, if nothing later denies it."""
        sightings = [(event.at, event.name) for event in self.events_of(key)[-1:]]
        row = self.remembered(key)
        was_in_flight = row and row.state in IN_FLIGHT
        if self.passed_over.get(key.task_id) and self.run.end_date and not was_in_flight:
            sightings.append((self.run.end_date, "skipped"))
        if self.recollection and row:
            sightings.append((self.recollection.read_at(key), row.state))
        at, state = max(sightings, default=(None, None))
        return at if state in NO_WORK_LEFT else None

    def had_succeeded(self, key: Key) -> bool:
        """Where a clear can leave no trace, only a run that ended with its last task rules it out.

        If such a run has no row left, none of them was lost alone while it waited to run again.
        """
        if self.release.overlaps(WITH_UNLOGGED_CLEARS):
            is_emptied = not (self.rows or self.remembered(key))
            if not (is_emptied and _ended_promptly(self.run, self.events)):
                return False
        return self.has_no_known_clear(key)

    def has_no_known_clear(self, key: Key) -> bool:
        """A clear logs no event of the row, so any that may have reached it voids its success."""
        if (succeeded_at := self.last_success(key)) is None:
            return False
        resets = [
            *(self.cleared_at, self.run.queued_at, self.run.start_date, self.log_unread_until),
            self.marked_at.get(key.task_id),
            *(each.archived_at for each in (self.archived or {}).get(key, ())),
        ]
        return all(at <= succeeded_at for at in resets if at)

    def may_have_succeeded(self, key: Key) -> bool:
        """Whether nothing shows how far the row had come. Airflow 3.0 and 3.1 log no events."""
        if self.last_success(key):
            return not self.had_succeeded(key)
        is_unlogged = not (self.logs_task_events or self.events_of(key))
        logs_nothing = key.iteration or is_unlogged
        if not (logs_nothing or key.task_id in self.passed_over):
            return False
        recollection, row = self.recollection, self.remembered(key)
        if not recollection or not row:
            return True
        if key in recollection.in_flight or row.state in FINISHED:
            return False
        return row.state in IN_FLIGHT or recollection.keys_read_at < recollection.seen_at

    def lost_only_its_record(self, key: Key) -> bool:
        return self.had_succeeded(key) and not self.still_needs(key)

    def still_needs(self, key: Key) -> bool:
        """Whether the run misses even a row that had succeeded.

        A child that has yet to start waits for it, or starts without its XComs, which went with it.
        After a parent that runs again, it would have run again too.
        """
        if not self.structure.current:
            return self.run.is_active
        if (task := self.task(key.task_id)) is None:
            return False
        parents = () if task.trigger_rule in STARTS_EARLY else task.upstream
        return any(state in NOT_STARTED for state in self._states(task.downstream, key)) or any(
            state not in FINISHED for state in self._states(parents, key)
        )

    def lost_trigger(self, key: Key) -> int | None:
        """The trigger that the row was last seen with, if that is gone too."""
        row = self.remembered(key)
        is_current = self.recollection and key in self.recollection.in_flight
        if row and is_current and row.trigger_id not in self.traces.surviving_triggers:
            return row.trigger_id
        return None

    def _states(self, task_ids: Iterable[str], beside: Key) -> Iterator[str]:
        for task_id in task_ids:
            for iteration in {0, beside.iteration}:
                for index in self.indexes.get((task_id, iteration), ()):
                    yield self.rows[Key(task_id, index, iteration)].state


def _ended_promptly(run: Run, events: Mapping[Key, Sequence[Event]]) -> bool:
    last = max((each[-1].at for each in events.values()), default=None)
    return bool(last and run.end_date and run.end_date - last <= PROMPT_END)


def passed_over(
    run: Run, structure: Structure | None, events: Mapping[Key, Sequence[Event]]
) -> dict[str, bool]:
    """The tasks of an emptied run that the scheduler finished by itself, which logs no event.

    If all others ended well, this says of each whether it was surely skipped or empty.
    It was if the run ended with its last event, and other work began after the task's turn came.
    """
    ends = {key: each[-1] for key, each in events.items()}
    starts = [event.at for each in events.values() for event in each if event.name == "running"]
    if not (structure and starts and run.state == "success" and run.end_date):
        return {}
    if any(event.name not in NO_WORK_LEFT for event in ends.values()):
        return {}
    last_start = max(starts)
    is_prompt = _ended_promptly(run, events)
    last_tasks = {key.task_id for key, event in ends.items() if event.at >= last_start}
    still_to_come = descendants(structure.tasks, last_tasks)
    unlogged = structure.tasks.keys() - {key.task_id for key in events}
    return {task_id: is_prompt and task_id not in still_to_come for task_id in unlogged}
