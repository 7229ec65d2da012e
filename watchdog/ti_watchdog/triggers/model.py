"""Triggers, the rows that refer to them and their orphans, in one form for every release."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from ti_watchdog.metadb.jobs import Job

CLEARED = "cleared"


class OrphanCause(StrEnum):
    DANGLING_TRIGGER_ID = "dangling_trigger_id"
    DEFERRED_WITHOUT_TRIGGER = "deferred_without_trigger"
    STALE_TRIGGER_ID = "stale_trigger_id"
    UNREFERENCED_TRIGGER = "unreferenced_trigger"
    UNOWNED_TRIGGER = "unowned_trigger"
    OVERDUE_TIMEOUT = "overdue_timeout"
    NO_DAG_VERSION = "no_dag_version"
    TASK_NOT_IN_DAG_VERSION = "task_not_in_dag_version"
    STALLED_TRIGGERER = "stalled_triggerer"
    WATCHER_WITHOUT_TRIGGER = "watcher_without_trigger"


class WaitReason(StrEnum):
    """Why a trigger may rightly have no triggerer."""

    AT_CAPACITY = "at_capacity"
    UNSERVED_QUEUE = "unserved_queue"


class Doubt(StrEnum):
    """Why an orphan may be none, for all that the database shows."""

    MAY_BE_FULL = "triggerers_may_be_full"
    MAY_BE_ALIVE = "heartbeat_may_be_slow"
    MAY_START_IT = "release_may_start_it"
    MAY_AWAIT_A_PARSE = "dag_may_await_a_parse"


class Room(Enum):
    """Whether a triggerer can take another trigger."""

    SOME = auto()
    NONE = auto()
    NOT_KNOWN = auto()


class Stillness(Enum):
    """Whether a triggerer with late deferrals has ended none for the whole grace period."""

    SHOWN = auto()
    UNKNOWN = auto()
    """Only watching it for longer can tell."""
    TOO_SHORT = auto()


class Trigger(NamedTuple):
    owner: int
    """The triggerer's job id, or 0."""
    queue: str
    team: str

    @property
    def lane(self) -> tuple[str, str]:
        return self.queue, self.team


class TaskRow(NamedTuple):
    run: int
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    iteration: int
    state: str | None
    trigger_id: int | None
    trigger_timeout: datetime | None
    updated_at: datetime | None


class Triggerer(NamedTuple):
    id: int
    hostname: str | None
    started_at: datetime | None
    heartbeat: datetime | None
    ended_at: datetime | None
    has_failed: bool


class TriggerDetails(NamedTuple):
    classpath: str
    created_at: datetime
    owner: Triggerer | None


class Deferral(NamedTuple):
    trigger_id: int
    owner: int
    since: datetime
    classpath: str
    operator: str
    dag_id: str
    task_id: str
    run_id: str

    @property
    def task(self) -> tuple[str, str]:
        return self.dag_id, self.task_id


class LateDeferral(NamedTuple):
    deferral: Deferral
    usual: timedelta


class Endings(NamedTuple):
    """What the rows of recent runs say about deferrals that have just ended."""

    was_found: bool
    is_complete: bool


class Stall(NamedTuple):
    triggerer: Triggerer
    deferrals: int
    late: list[LateDeferral]
    stillness: Stillness


class Watcher(NamedTuple):
    """One that a DAG declares, and that has no trigger."""

    dag_id: str
    asset: str
    names: tuple[str, ...]
    """Several, if the rows do not show which of them it is."""
    classpath: str
    parsed_at: datetime | None
    missing_since: datetime | None = None


@dataclass(frozen=True, slots=True)
class Survey:
    """One snapshot's view of all triggers."""

    now: datetime
    triggers: dict[int, Trigger]
    awaited: set[int]
    """Ids that a deferred task, an asset watcher or a callback is waiting on."""
    rows: list[TaskRow]
    """Only those whose trigger id or time-out is out of order."""
    jobs: list[Job]
    heartbeat_ages: dict[str, float]
    """By component."""
    deferred: int
    oldest_deferral: datetime | None
    timing_out: dict[int, datetime]
    """By trigger, the time-outs that may pass before the next poll."""
    heartbeats: dict[int, datetime] = field(default_factory=dict)
    """Of the triggerers that were lately heard, also of those that are taken for dead."""
    silent: frozenset[int] = frozenset()
    """Triggerers among the `jobs` that are dead, unless their heartbeats are slow."""
    room: dict[int, Room] = field(default_factory=dict)
    """By triggerer."""

    @property
    def held_by_undeferred(self) -> set[int]:
        """Ids that rows still hold after their deferrals."""
        return {row.trigger_id for row in self.rows if row.trigger_id and row.state != "deferred"}

    @property
    def live_triggerers(self) -> set[int]:
        return {job.id for job in self.jobs if job.is_triggerer}
