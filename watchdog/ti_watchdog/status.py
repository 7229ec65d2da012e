"""What the daemon knows about its own health, for the probes, the metrics and the pages."""

import threading
import time
from collections.abc import Mapping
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
    def __init__(self, interval: timedelta) -> None:
        self._current_for = CURRENT_INTERVALS * interval.total_seconds() + CURRENT_SLACK_SECONDS
        self._lock = threading.Lock()
        self._checks: dict[str, CheckStatus] = {}
        self._succeeded_at: dict[str, float] = {}
        self._readings: Readings = {}
        self._last_pulse = time.monotonic()
        self.is_database_up = False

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
                self._succeeded_at[name] = time.monotonic()

    def publish(self, readings: Mapping[Metric, Mapping[Labels, float]]) -> None:
        with self._lock:
            self._readings.update(readings)

    def pulse(self) -> None:
        self._last_pulse = time.monotonic()

    def readings(self) -> Readings:
        with self._lock:
            return dict(self._readings)

    def checks(self) -> list[CheckStatus]:
        """A check that hangs has no error to show, so its silence is what makes it failing."""
        with self._lock:
            return [
                replace(status, state=CheckState.FAILING, detail="its poll is overdue")
                if status.state is CheckState.OK
                and time.monotonic() - self._succeeded_at[name] > self._current_for
                else status
                for name, status in self._checks.items()
            ]

    @property
    def is_alive(self) -> bool:
        """The scheduler still turns, whatever the database does."""
        return time.monotonic() - self._last_pulse < PULSE_LIMIT_SECONDS

    @property
    def is_ready(self) -> bool:
        """Every check that can run is current, and at least one can."""
        states = {status.state for status in self.checks()}
        return CheckState.OK in states and CheckState.FAILING not in states
