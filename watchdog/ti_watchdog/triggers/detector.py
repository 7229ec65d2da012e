"""Which triggers and trigger ids are out of order right now. Most such states soon pass."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

from ti_watchdog.config.settings import Settings
from ti_watchdog.metadb.jobs import SURELY_DEAD_AFTER, USUAL_HEARTBEAT_LIMIT, Job
from ti_watchdog.timestamps import iso
from ti_watchdog.triggers.model import (
    Doubt,
    OrphanCause,
    Room,
    Stall,
    Survey,
    TaskRow,
    Trigger,
    WaitReason,
    Watcher,
)

Identity = tuple[str | int | None, ...]
# The triggers of one that has died are not left to a survivor that holds fewer than this.
SMALLEST_LIKELY_CAPACITY = 10

# As Airflow allows a job that has no threshold of its own.
BEATS_ALLOWED = 2.1
# A longer pause between two heartbeats was an outage.
SLOWEST_PACE = timedelta(minutes=10)
# People choose round capacities, and a load seldom rests on such a number by chance.
ROUND_CAPACITY = 50
GAP_ALLOWED_IN_POLLS, GAP_ALWAYS_ALLOWED = 3, timedelta(minutes=1)


class Orphan(NamedTuple):
    cause: OrphanCause
    trigger_id: int | None
    row: TaskRow | None = None
    wait_reason: WaitReason | None = None
    stall: Stall | None = None
    doubt: Doubt | None = None
    watcher: Watcher | None = None

    @property
    def reason(self) -> Doubt | WaitReason | None:
        return self.doubt or self.wait_reason

    @property
    def is_only_suspected(self) -> bool:
        """A queue may be unserved on purpose, and late deferrals may only wait for late data."""
        return self.reason is not None or self.stall is not None

    @property
    def identity(self) -> Identity:
        """What happened. The incident's id is made of it, so it can never change."""
        if self.stall:
            return self.cause.value, self.stall.triggerer.id
        if watcher := self.watcher:
            return self.cause.value, watcher.dag_id, watcher.asset, *watcher.names
        if (row := self.row) is None:
            return self.cause.value, self.trigger_id
        task = row.run, row.dag_id, row.run_id, row.task_id, row.map_index, row.iteration
        return self.cause.value, self.trigger_id, *task


def find_orphans(survey: Survey, sweeps_null_states: bool) -> Iterator[Orphan]:
    for row in survey.rows:
        for cause in _causes(survey, row, sweeps_null_states):
            yield Orphan(cause, row.trigger_id, row)
    referenced = survey.awaited | {row.trigger_id for row in survey.rows}
    live = survey.live_triggerers - survey.silent
    lanes = _Lanes(survey)
    for trigger_id, trigger in survey.triggers.items():
        if trigger_id not in referenced:
            yield Orphan(OrphanCause.UNREFERENCED_TRIGGER, trigger_id)
        elif trigger.owner not in live and trigger_id in survey.awaited:
            reason, doubt = lanes.why_unowned(trigger)
            yield Orphan(OrphanCause.UNOWNED_TRIGGER, trigger_id, wait_reason=reason, doubt=doubt)


def worth_reporting(orphans: Iterable[Orphan]) -> list[Orphan]:
    """A trigger that waits for a full triggerer is only counted."""
    return [each for each in orphans if each.reason is not WaitReason.AT_CAPACITY]


def _causes(survey: Survey, row: TaskRow, sweeps_null_states: bool) -> Iterator[OrphanCause]:
    if row.trigger_id is None:
        yield OrphanCause.DEFERRED_WITHOUT_TRIGGER
    elif row.trigger_id not in survey.triggers:
        yield OrphanCause.DANGLING_TRIGGER_ID
    # A cleared task keeps its trigger id until it is scheduled, for ever if its DAG is paused.
    elif row.state != "deferred" and (row.state or sweeps_null_states):
        yield OrphanCause.STALE_TRIGGER_ID
    if row.state == "deferred" and row.trigger_timeout and row.trigger_timeout < survey.now:
        yield OrphanCause.OVERDUE_TIMEOUT


class _Lanes:
    """The database does not say which queue or team a triggerer serves, but its triggers do."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._loads: Counter[int] = Counter()
        self._servers: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
        for trigger, count in Counter(survey.triggers.values()).items():
            if trigger.owner in survey.room:
                self._loads[trigger.owner] += count
                self._servers[trigger.lane].add(trigger.owner)

    def why_unowned(self, trigger: Trigger) -> tuple[WaitReason | None, Doubt | None]:
        if trigger.owner in self._survey.silent:
            return None, Doubt.MAY_BE_ALIVE
        if not (servers := self._servers.get(trigger.lane)):
            was_never_served = any(trigger.lane) and not trigger.owner
            return WaitReason.UNSERVED_QUEUE if was_never_served else None, None
        room = self._survey.room
        if any(room[each] is Room.SOME for each in servers):
            return None, None
        unsure = [self._loads[each] for each in servers if room[each] is Room.NOT_KNOWN]
        if trigger.owner and any(load < SMALLEST_LIKELY_CAPACITY for load in unsure):
            return None, None
        return WaitReason.AT_CAPACITY, Doubt.MAY_BE_FULL if unsure else None


def longest_gap(settings: Settings) -> timedelta:
    """After a longer one between two polls, too much may have begun and ended unseen."""
    return max(GAP_ALLOWED_IN_POLLS * settings.poll.interval, GAP_ALWAYS_ALLOWED)


class Habit(NamedTuple):
    """Saved as a list, so its order is part of the state format."""

    pace: int | None = None
    """The shortest pause between two heartbeats, in seconds."""
    peak: int = 0
    """The most triggers that it has held."""
    is_capacity: bool = False
    """It has filled up to its peak again, and left other triggers waiting."""


class Triggerers:
    """Whether a triggerer is alive, and whether it has room.

    Both depend on Airflow's settings, which the database does not hold. So they are learnt from
    what each triggerer does, unless our own settings give them.

    For one survey, with what was learnt up to the `last`.
    """

    def __init__(
        self,
        settings: Settings,
        habits: Mapping[str, Sequence[Any]] | None = None,
        last: Survey | None = None,
    ) -> None:
        self._settings = settings.triggers
        self._longest_gap = longest_gap(settings)
        self._habits = {name: Habit(*each) for name, each in (habits or {}).items()}
        self._last = last

    @property
    def habits(self) -> dict[str, list[Any]]:
        """To be saved."""
        return {name: list(each) for name, each in self._habits.items()}

    @property
    def longest_silence(self) -> timedelta:
        """No job that has been silent for longer can be alive."""
        return self._settings.heartbeat_limit or BEATS_ALLOWED * SLOWEST_PACE

    def assess(self, survey: Survey) -> Survey:
        """Learn from it, and leave it the jobs that may be alive, with their room."""
        loads: Counter[int] = Counter()
        for trigger, count in Counter(survey.triggers.values()).items():
            loads[trigger.owner] += count
        last = self._last
        if last and not timedelta(0) <= survey.now - last.now <= self._longest_gap:
            last = None
        triggerers = [job for job in survey.jobs if job.is_triggerer]
        self._habits = {
            _name(job): self._learnt(job, loads[job.id], last, survey) for job in triggerers
        }
        jobs = [job for job in survey.jobs if job.heartbeat_age < self._limit(job).total_seconds()]
        return replace(
            survey,
            jobs=jobs,
            heartbeats={job.id: job.heartbeat for job in triggerers},
            silent=frozenset(job.id for job in jobs if self._is_silent(job)),
            room={job.id: self._room(job, loads[job.id]) for job in jobs if job.is_triggerer},
        )

    def _learnt(self, job: Job, load: int, last: Survey | None, survey: Survey) -> Habit:
        pace, peak, is_capacity = self._habits.get(_name(job), Habit())
        if last and (pause := _pause_before_its_heartbeat(job, last)):
            pace = min(pace or pause, pause)
        if load > peak:
            return Habit(pace, load)
        if last and load == peak and not is_capacity:
            is_capacity = _has_left_some_waiting(job, last, survey)
        return Habit(pace, peak, is_capacity)

    def _limit(self, job: Job) -> timedelta:
        if self._settings.heartbeat_limit or not job.is_triggerer:
            return self._settings.heartbeat_limit or USUAL_HEARTBEAT_LIMIT
        if pace := self._habits[_name(job)].pace:
            return max(USUAL_HEARTBEAT_LIMIT, timedelta(seconds=BEATS_ALLOWED * pace))
        return SURELY_DEAD_AFTER

    def _is_silent(self, job: Job) -> bool:
        if self._settings.heartbeat_limit or not job.is_triggerer or self._habits[_name(job)].pace:
            return False
        return job.heartbeat_age >= USUAL_HEARTBEAT_LIMIT.total_seconds()

    def _room(self, job: Job, load: int) -> Room:
        if capacity := self._settings.capacity:
            return Room.NONE if load >= capacity else Room.SOME
        habit = self._habits[_name(job)]
        if load < max(habit.peak, 1):
            return Room.SOME
        return Room.NONE if habit.is_capacity or load % ROUND_CAPACITY == 0 else Room.NOT_KNOWN


def _name(job: Job) -> str:
    """Another database hands out the same ids."""
    return f"{job.id} {iso(job.started_at)}"


def _pause_before_its_heartbeat(job: Job, last: Survey) -> int | None:
    before = last.heartbeats.get(job.id)
    if before is None or job.heartbeat <= before:
        return None
    # A heartbeat that is old when it appears comes from a clock that is behind.
    pause = max((job.heartbeat - before).total_seconds(), job.heartbeat_age)
    return max(round(pause), 1) if pause <= SLOWEST_PACE.total_seconds() else None


def _has_left_some_waiting(job: Job, last: Survey, survey: Survey) -> bool:
    """Whether it took a trigger since the last poll, and not another that waited already."""
    running = last.live_triggerers | {job.id}
    if all(trigger.owner in running for trigger in set(survey.triggers.values())):
        return False
    took_from, waiting_in = set(), set()
    for trigger_id, trigger in survey.triggers.items():
        is_unchanged = last.triggers.get(trigger_id) == trigger
        if trigger.owner == job.id and not is_unchanged:
            took_from.add(trigger.lane)
        elif trigger.owner not in running and is_unchanged and trigger_id in survey.awaited:
            waiting_in.add(trigger.lane)
    return bool(took_from & waiting_in)
