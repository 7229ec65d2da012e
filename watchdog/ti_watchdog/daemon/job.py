"""The wrapper around all scheduled work, whose errors the scheduler would swallow."""

import time
from collections.abc import Callable

from structlog.typing import FilteringBoundLogger

from ti_watchdog.delivery.trouble import Trouble

LONGEST_PAUSE_IN_TURNS = 8


class Job:
    def __init__(
        self,
        name: str,
        work: Callable[[], object],
        interval: float,
        log: FilteringBoundLogger,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        pauses = interval, interval * LONGEST_PAUSE_IN_TURNS
        self._trouble = Trouble(log.bind(job=name), "job", pauses, clock)
        self._work = work
        self._interval = interval
        self._turns_to_skip = 0

    def run(self) -> None:
        if self._turns_to_skip:
            self._turns_to_skip -= 1
            return
        try:
            self._work()
        except Exception as error:
            self._trouble.failed(error)
            self._turns_to_skip = round(self._trouble.pause / self._interval) - 1
        else:
            self._trouble.succeeded()
