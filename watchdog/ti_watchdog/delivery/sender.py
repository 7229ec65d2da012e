"""Sends the outbox's changes to a sink, at least once, on a thread of the sink's own."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from ti_watchdog.errors import StateError, WatchdogError, describe_bug
from ti_watchdog.store.directory import StateDirectory
from ti_watchdog.store.outbox import Change
from ti_watchdog.store.store import Store

if TYPE_CHECKING:  # Commands import this module too, and need not load the library.
    from structlog.typing import FilteringBoundLogger

BATCH_SIZE = 50
IDLE_SECONDS = 1.0
LONGEST_BACKOFF_SECONDS = 60.0

REMINDER_SECONDS = 300


class DeliveryError(WatchdogError):
    """A sink could not take a change. The message holds no URL, which may be a secret."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.is_repeat = False
        """The same message has failed before."""


class Postponed(Exception):  # noqa: N818
    """The daemon is stopping, and a message's turn has not come. It stays in the queue."""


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

    def drain(self, store: Store, is_last_round: bool) -> DeliveryError | None:
        """Send what is ready and mark it delivered, or raise. Called about once a second.

        Returns the failure of a message that waits for another try, and holds up no other.
        """

    def stop_waiting(self) -> None:
        """From now on `drain` raises `Postponed` where it would wait. Called on another thread."""


class Pause(NamedTuple):
    seconds: float
    ends_on_news: bool


class Cursor:
    """How far a sink has come. A store that cannot note it neither stops the sink nor repeats it.

    It is of one store, because a replaced store numbers its changes afresh.
    """

    def __init__(self, store: Store, sink: str) -> None:
        self.store = store
        self._sink = sink
        self.taken_through = 0
        self._saved_through = 0
        self._is_failing = False

    def advance(self, through_seq: int) -> None:
        """Saves at once, unless that has been failing: each try can wait long for a lock."""
        self.taken_through = through_seq
        if not self._is_failing:
            try:
                self.save()
            except StateError:
                self._is_failing = True  # The `save` that ends the round raises it.

    def save(self) -> None:
        if self.taken_through > self._saved_through:
            self.store.outbox.mark_delivered(self._sink, self.taken_through)
        self._saved_through, self._is_failing = self.taken_through, False


class Backoff:
    """Paces work that fails in the background, and tells of it.

    It logs `NAME_failed` once for each cause, with reminders, and `NAME_recovered` at the end.
    """

    def __init__(
        self,
        log: "FilteringBoundLogger",
        name: str,
        pauses: tuple[float, float],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`pauses` are the shortest and the longest, in seconds."""
        self._log = log
        self._name = name
        self._shortest, self._longest = pauses
        self._clock = clock
        self._logged_at: dict[str, float] = {}
        self.pause = 0.0
        """How long to wait before the next try."""

    def failed(self, error: Exception, pause: float | None = None) -> None:
        """The pause doubles up to the longest, unless one is given."""
        self.pause = max(pause or min(self.pause * 2, self._longest), self._shortest)
        cause = str(error) if isinstance(error, WatchdogError) else describe_bug(error)
        now = self._clock()
        self._logged_at = {
            k: at for k, at in self._logged_at.items() if now - at < REMINDER_SECONDS
        }
        if cause not in self._logged_at:
            self._logged_at[cause] = now
            self._log.error(f"{self._name}_failed", error=cause, retry_in_seconds=self.pause)

    def succeeded(self) -> None:
        if self._logged_at:
            self._log.info(f"{self._name}_recovered")
        self._logged_at, self.pause = {}, 0.0


class OutboxSender:
    def __init__(
        self, sink: Sink | GatheringSink, state: StateDirectory, log: "FilteringBoundLogger"
    ) -> None:
        self._sink = sink
        self._state = state
        pauses = IDLE_SECONDS, LONGEST_BACKOFF_SECONDS
        self._backoff = Backoff(log.bind(sink=sink.name), "delivery", pauses)
        self._cursor: Cursor | None = None
        self._news = threading.Event()
        self._stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"sink-{sink.name}", daemon=True)

    def wake(self) -> None:
        self._news.set()

    def stop(self) -> None:
        """Ask for one last round; the caller decides how long to wait for the thread."""
        self._stopping.set()
        self._news.set()
        if isinstance(self._sink, GatheringSink):
            self._sink.stop_waiting()

    def run_once(self, is_last_round: bool = False) -> Pause:
        """One round. Returns how long to wait for the next."""
        try:
            waiting = self._deliver_pending(is_last_round)
        except Postponed:
            return Pause(0, ends_on_news=True)
        except Exception as error:
            self._backoff.failed(error, self._pause_asked_for(error))
            # News shows that the store can be written again, but says nothing of a sink.
            return Pause(self._backoff.pause, ends_on_news=isinstance(error, StateError))
        if waiting:
            self._backoff.failed(waiting, waiting.retry_after)
        else:
            self._backoff.succeeded()
        return Pause(IDLE_SECONDS, ends_on_news=True)

    def _run(self) -> None:
        while True:
            is_last_round = self._stopping.is_set()
            self._news.clear()
            pause = self.run_once(is_last_round)
            if is_last_round:
                return
            if not self._stopping.is_set():
                (self._news if pause.ends_on_news else self._stopping).wait(pause.seconds)

    def _pause_asked_for(self, error: Exception) -> float | None:
        if not isinstance(error, DeliveryError) or error.retry_after is None:
            return None
        doubled = min(self._backoff.pause * 2, LONGEST_BACKOFF_SECONDS)
        return max(error.retry_after, doubled if error.is_repeat else IDLE_SECONDS)

    def _deliver_pending(self, is_last_round: bool) -> DeliveryError | None:
        store = self._state.store()
        if isinstance(self._sink, GatheringSink):
            return self._sink.drain(store, is_last_round)
        if self._cursor is None or self._cursor.store is not store:
            self._cursor = Cursor(store, self._sink.name)
        cursor = self._cursor
        while True:
            changes = store.outbox.pending(self._sink.name, BATCH_SIZE, cursor.taken_through)
            self._sink.deliver(changes)
            if not changes:
                break
            cursor.advance(changes[-1].seq)
        if is_last_round:
            self._sink.flush()
        cursor.save()
        return None
