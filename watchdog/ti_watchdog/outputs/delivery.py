"""Carries changes from the store to a sink, at least once, on a thread of the sink's own."""

import threading
from collections.abc import Sequence
from typing import Protocol

from structlog.typing import FilteringBoundLogger

from ti_watchdog.errors import StateError
from ti_watchdog.store.directory import StateDirectory
from ti_watchdog.store.outbox import Change

BATCH_SIZE = 200
IDLE_SECONDS = 1.0
LONGEST_BACKOFF_SECONDS = 60.0


class Sink(Protocol):
    name: str

    def deliver(self, changes: Sequence[Change]) -> None:
        """Take the changes or raise. Also called with none, about once a second."""

    def flush(self) -> None:
        """Called when the daemon stops."""


class Courier:
    def __init__(self, sink: Sink, state: StateDirectory, log: FilteringBoundLogger) -> None:
        self._sink = sink
        self._state = state
        self._log = log
        self._news = threading.Event()
        self._stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"sink-{sink.name}", daemon=True)

    def wake(self) -> None:
        self._news.set()

    def stop(self) -> None:
        """Ask for one last round; the caller decides how long to wait for the thread."""
        self._stopping.set()
        self._news.set()

    def _run(self) -> None:
        backoff = IDLE_SECONDS
        while True:
            is_last_round = self._stopping.is_set()
            self._news.clear()
            try:
                self._deliver_pending()
                if is_last_round:
                    self._sink.flush()
                backoff = IDLE_SECONDS
            except StateError:
                pass  # The checks report it.
            except Exception as error:
                self._log.error("delivery_failed", sink=self._sink.name, error=type(error).__name__)
                self._stopping.wait(backoff)
                backoff = min(backoff * 2, LONGEST_BACKOFF_SECONDS)
            if is_last_round:
                return
            self._news.wait(IDLE_SECONDS)

    def _deliver_pending(self) -> None:
        outbox = self._state.store().outbox
        while True:
            changes = outbox.pending(self._sink.name, BATCH_SIZE)
            self._sink.deliver(changes)
            if not changes:
                return
            outbox.mark_delivered(self._sink.name, changes[-1].seq)
