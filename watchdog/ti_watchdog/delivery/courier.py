"""Carries changes from the store to a sink, at least once, on a thread of the sink's own."""

import threading
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from structlog.typing import FilteringBoundLogger

from ti_watchdog.errors import StateError, WatchdogError
from ti_watchdog.store.directory import StateDirectory
from ti_watchdog.store.outbox import Change
from ti_watchdog.store.store import Store

BATCH_SIZE = 50
IDLE_SECONDS = 1.0
LONGEST_BACKOFF_SECONDS = 60.0


class DeliveryError(WatchdogError):
    """A sink could not take a change. The message holds no URL, which may be a secret."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Sink(Protocol):
    name: str

    def deliver(self, changes: Sequence[Change]) -> None:
        """Take the changes or raise. Also called with none, about once a second."""

    def flush(self) -> None:
        """Called when the daemon stops."""


@runtime_checkable
class GatheringSink(Protocol):
    """Joins many changes into one message, and so reads the queue at a pace of its own."""

    name: str

    def drain(self, store: Store, is_last_round: bool) -> None:
        """Send what is ready and mark it delivered, or raise. Called about once a second."""


class Courier:
    def __init__(
        self, sink: Sink | GatheringSink, state: StateDirectory, log: FilteringBoundLogger
    ) -> None:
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
        backoff = 0.0
        while True:
            is_last_round = self._stopping.is_set()
            self._news.clear()
            try:
                self._deliver_pending(is_last_round)
                if backoff:
                    self._log.info("delivery_recovered", sink=self._sink.name)
                backoff = 0.0
            except StateError:
                pass  # The checks report it.
            except Exception as error:
                asked_for = error.retry_after if isinstance(error, DeliveryError) else None
                backoff = min(max(asked_for or backoff * 2, IDLE_SECONDS), LONGEST_BACKOFF_SECONDS)
                self._log.error(
                    "delivery_failed",
                    sink=self._sink.name,
                    error=str(error) if isinstance(error, DeliveryError) else type(error).__name__,
                    retry_in_seconds=backoff,
                )
                self._stopping.wait(backoff)
                self._news.set()
            if is_last_round:
                return
            self._news.wait(IDLE_SECONDS)

    def _deliver_pending(self, is_last_round: bool) -> None:
        store = self._state.store()
        if isinstance(self._sink, GatheringSink):
            self._sink.drain(store, is_last_round)
            return
        while True:
            changes = store.outbox.pending(self._sink.name, BATCH_SIZE)
            self._sink.deliver(changes)
            if not changes:
                break
            store.outbox.mark_delivered(self._sink.name, changes[-1].seq)
        if is_last_round:
            self._sink.flush()
