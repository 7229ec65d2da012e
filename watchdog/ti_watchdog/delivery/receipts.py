"""How far a sink has come. A store that cannot note it neither stops the sink nor repeats it."""

from ti_watchdog.errors import StateError
from ti_watchdog.store.store import Store


class Receipts:
    """Of one store, because a replaced store numbers its changes afresh."""

    def __init__(self, store: Store, sink: str) -> None:
        self.store = store
        self._sink = sink
        self.taken_through = 0
        self._saved_through = 0
        self._is_failing = False

    def note(self, through_seq: int) -> None:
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
