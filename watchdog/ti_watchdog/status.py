"""What the daemon knows about its own health, for the probes, the metrics and the pages."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from ti_watchdog.checks import CheckState, Labels, Metric, Readings
from ti_watchdog.timestamps import utc_now

PULSE_SECONDS = 1
PULSE_LIMIT_SECONDS = 30
# A check is current for three intervals, and a little longer so that short intervals do not flap.
CURRENT_INTERVALS = 3
CURRENT_SLACK_SECONDS = 5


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
