"""The runs that are watched. Their rows stay in the store until something changes."""

from ti_watchdog.checks import Findings, StoredState
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.detect.memory import Recollection, overlay
from ti_watchdog.vanished.model import unpack_rows
from ti_watchdog.vanished.read.bookmarks import Bookmarks
from ti_watchdog.vanished.watch import saved
from ti_watchdog.vanished.watch.saved import WatchedRun


class Watchlist:
    """Changes go into `Findings`, and take effect here once those are `stored`."""

    def __init__(self, store: StoredState) -> None:
        self._store = store
        self.runs = {run.ref.id: run for run in saved.load_runs(store)}
        self.bookmarks = saved.load_bookmarks(store)

    def stored(self, findings: Findings) -> None:
        for key in findings.discard:
            if key.startswith(saved.RUN):
                self.runs.pop(int(key.removeprefix(saved.RUN)), None)
            elif key == saved.BOOKMARKS:
                self.bookmarks = None
        for key, value in findings.save.items():
            if key.startswith(saved.RUN):
                run = saved.decode_run(value)
                self.runs[run.ref.id] = run
            elif key == saved.BOOKMARKS:
                self.bookmarks = Bookmarks(**value)

    def recollect(self, run: WatchedRun) -> Recollection | None:
        """The run's rows as earlier polls saw them, and those that this poll found in flight.

        Those were read a moment ago, so one of them can be gone already.
        """
        before = self.runs.get(run.ref.id)
        keys = before and saved.load_rows(self._store, before.ref)
        if before is None or keys is None:
            return None
        in_flight = unpack_rows(before.in_flight)
        rows = overlay(unpack_rows(keys.packed), in_flight)
        newcomers = {key: row for key, row in unpack_rows(run.in_flight).items() if key not in rows}
        last_poll = self.bookmarks.polled_at if self.bookmarks and before.is_live else None
        return Recollection(
            rows | newcomers,
            frozenset((*in_flight, *newcomers)),
            as_utc(max(before.seen_at, last_poll or "")),
            keys.read_at,
            keys.newest_update,
        )

    def without_rows(self) -> Findings:
        """Forget what was seen, and keep only which runs to look at."""
        findings = Findings(discard=[saved.BOOKMARKS])
        for run in self.runs.values():
            saved.discard_rows(findings, run)
        return findings
