"""Whether the store holds the losses from before the daemon could see them happen."""

import threading

from ti_watchdog.vanished.damaged_runs import DamagedRunQueue


class CatchUp:
    """It takes a poll, an audit, and the report of every run that the audit has queued.

    Each of the two checks notes `round` as it begins, because only work that began after the
    latest `start_over` counts.
    """

    def __init__(self, damaged_runs: DamagedRunQueue, has_audit: bool) -> None:
        self._damaged_runs = damaged_runs
        self._has_audit = has_audit
        self._lock = threading.Lock()
        self.round = 1
        self._polled = self._audited = self._done = 0

    @property
    def is_done(self) -> bool:
        """Later audits queue the same runs again, and do not undo it."""
        return self._done == self.round

    @property
    def needs_audit(self) -> bool:
        return self._has_audit and self._audited != self.round

    def start_over(self) -> None:
        with self._lock:
            self.round += 1

    def polled(self, begun_in: int) -> None:
        self._polled = begun_in
        self._settle()

    def audited(self, begun_in: int) -> None:
        self._audited = begun_in
        self._settle()

    def _settle(self) -> None:
        with self._lock:
            if self._polled == self.round and not self.needs_audit and self._damaged_runs.is_empty:
                self._done = self.round
