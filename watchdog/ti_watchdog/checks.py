"""What checks and the rest of the daemon tell each other: findings, and each check's health.

A check reads, decides and yields findings. Timing, errors, storage, logging and the export of
metrics are the runner's work.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum
from itertools import islice
from typing import Any, Literal, Protocol, TypeVar

from ti_watchdog.incident import Confidence, Incident, Json, Kind
from ti_watchdog.timestamps import utc_now

Labels = tuple[str, ...]
Item = TypeVar("Item")

INCIDENTS_PER_BATCH = 250

# What is dear to read, or not urgent, is read only at some polls.
POLLS_PER_REVIEW, LONGEST_PAUSE = 6, timedelta(seconds=30)

PULSE_SECONDS = 1
PULSE_LIMIT_SECONDS = 30
# A check is current for three intervals, and a little longer so that short intervals do not flap.
CURRENT_INTERVALS = 3
CURRENT_SLACK_SECONDS = 5


class CheckState(StrEnum):
    OK = "ok"
    FAILING = "failing"
    UNPERMITTED = "unpermitted"
    UNSUPPORTED = "unsupported"
    DISABLED = "disabled"


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    """Without the `airflow_watchdog_` prefix; a counter's name ends in `_total`."""
    kind: Literal["counter", "gauge"]
    help: str
    labels: Labels = ()
    starts_at_zero: tuple[Labels, ...] = ()
    """Series that exist before their first event, so that it shows as an increase."""


Readings = dict[Metric, Mapping[Labels, float]]


@dataclass(slots=True)
class Findings:
    """One batch of a poll's results. What is stored is stored in one transaction."""

    incidents: list[Incident] = field(default_factory=list)
    """Each in the state that it should now have. Repeating an unchanged one does nothing."""
    refreshed: list[Incident] = field(default_factory=list)
    """Stored incidents with newer details, which are saved but are not worth telling a sink."""
    save: dict[str, Any] = field(default_factory=dict)
    """JSON values for this check's later polls, by key. Their form is part of the state format."""
    discard: list[str] = field(default_factory=list)
    """Keys of saved values that are no longer needed."""
    counts: Counter[tuple[Metric, Labels]] = field(default_factory=Counter)
    """Increments of counters that the store keeps across restarts."""
    readings: Readings = field(default_factory=dict)
    """Gauges and the server's own counters. Each replaces all series of its metric."""
    graphs: dict[str, Mapping[str, object]] = field(default_factory=dict)
    """A run's task graph by incident group: stored once, however many rows the run lost."""
    plans: dict[str, Mapping[str, object]] = field(default_factory=dict)
    """A run's recovery by group. Stored incidents that had the one before now have this one."""
    events: list[tuple[str, Json]] = field(default_factory=list)
    """Warnings for the log that are no incident: a name and its fields."""
    rests_on_absence: bool = False
    """It resolves or forgets what the database no longer has, which is all in an empty one."""

    @property
    def has_any_to_store(self) -> bool:
        saved = self.save, self.discard, self.counts, self.graphs, self.plans
        return any((self.incidents, self.refreshed, *saved))

    def forget(self, *keys: str) -> None:
        """Discard saved values, also if this batch was to save them."""
        for key in keys:
            self.save.pop(key, None)
        self.discard += keys

    def absorb(self, later: "Findings") -> None:
        """Make two batches one transaction."""
        self.incidents += later.incidents
        self.refreshed += later.refreshed
        self.forget(*later.discard)
        self.save |= later.save
        self.counts += later.counts
        self.readings |= later.readings
        self.graphs |= later.graphs
        self.plans |= later.plans
        self.events += later.events
        self.rests_on_absence |= later.rests_on_absence


class StoredState(Protocol):
    """What a check may read of the store. It writes only by yielding findings."""

    def get(self, incident_id: str) -> Incident | None: ...

    def unresolved(self, kind: Kind) -> dict[str, Confidence]: ...

    def followed_in_group(self, group: str) -> Iterator[Incident]: ...

    def unsettled_in_group(self, group: str) -> set[str]: ...

    def saved(self, check: str, key: str) -> Any: ...

    def saved_under(self, check: str, prefix: str) -> Iterator[tuple[str, Any]]: ...


class Check(Protocol):
    def poll(self, store: StoredState) -> Iterator[Findings]:
        """Read the database once and yield what was found, in batches that fit in memory.

        When a `yield` returns, that batch is stored: only then may the check's own caches move
        on. Never yield inside a snapshot, which would hold it open while the disk is slow.
        """
        ...


def polls_per_review(interval: timedelta) -> int:
    return min(POLLS_PER_REVIEW, LONGEST_PAUSE // interval)


def batched(items: Iterable[Item], size: int = INCIDENTS_PER_BATCH) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


@dataclass(frozen=True, slots=True)
class CheckStatus:
    name: str
    state: CheckState = CheckState.FAILING
    detail: str | None = "has not finished a poll yet"
    last_success: datetime | None = None
    duration: float = 0.0
    errors: int = 0


class StatusBoard:
    def __init__(self, interval: timedelta, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._current_for = CURRENT_INTERVALS * interval.total_seconds() + CURRENT_SLACK_SECONDS
        self._lock = threading.Lock()
        self._checks: dict[str, CheckStatus] = {}
        self._succeeded_at: dict[str, float] = {}
        self._readings: Readings = {}
        self._answers: dict[str, tuple[bool, float]] = {}
        self._last_pulse = clock()
        self.has_caught_up: Callable[[], bool] = lambda: False
        """Whether the losses that no poll saw happen have been looked for, and stored."""

    def add(self, status: CheckStatus) -> None:
        with self._lock:
            self._checks[status.name] = status

    def record(self, name: str, state: CheckState, detail: str | None, duration: float) -> None:
        with self._lock:
            before = self._checks[name]
            self._checks[name] = replace(
                before,
                state=state,
                detail=detail,
                duration=duration,
                last_success=utc_now() if state is CheckState.OK else before.last_success,
                errors=before.errors + (state is CheckState.FAILING),
            )
            if state is CheckState.OK:
                self._succeeded_at[name] = self._clock()

    def record_answer(self, name: str, is_database_up: bool) -> None:
        with self._lock:
            self._answers[name] = is_database_up, self._clock()

    def publish(self, readings: Mapping[Metric, Mapping[Labels, float]]) -> None:
        with self._lock:
            self._readings.update(readings)

    def pulse(self) -> None:
        self._last_pulse = self._clock()

    def readings(self) -> Readings:
        with self._lock:
            return dict(self._readings)

    def checks(self) -> list[CheckStatus]:
        """A check that hangs has no error to show, so its silence is what makes it failing."""
        with self._lock:
            return [
                replace(status, state=CheckState.FAILING, detail="its poll is overdue")
                if status.state is CheckState.OK
                and self._clock() - self._succeeded_at[name] > self._current_for
                else status
                for name, status in self._checks.items()
            ]

    @property
    def is_database_up(self) -> bool:
        """It answers some check. One that hangs has no say while another still reports."""
        with self._lock:
            answers = list(self._answers.values())
        newest = max((at for _, at in answers), default=0.0)
        return any(is_up and newest - at <= self._current_for for is_up, at in answers)

    @property
    def is_alive(self) -> bool:
        """The scheduler still turns, whatever the database does."""
        return self._clock() - self._last_pulse < PULSE_LIMIT_SECONDS

    @property
    def is_ready(self) -> bool:
        return is_ready(self.checks())


def is_ready(checks: Iterable[CheckStatus]) -> bool:
    """Every check that can run is current, and at least one can."""
    states = {status.state for status in checks}
    return CheckState.OK in states and CheckState.FAILING not in states
