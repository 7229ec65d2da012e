"""The check for vanished task instances: what lasts from one poll to the next."""

import time
from collections.abc import Iterator

from ti_watchdog.checks import Findings, StoredState
from ti_watchdog.config.settings import Settings
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.vanished.catch_up import CatchUp
from ti_watchdog.vanished.damaged_runs import DamagedRunQueue
from ti_watchdog.vanished.metrics import REWINDS
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.watch.choose import RunChooser
from ti_watchdog.vanished.watch.poll import Poll
from ti_watchdog.vanished.watch.rewind import RewindError
from ti_watchdog.vanished.watch.watchlist import Watchlist

MOST_FROM_THE_AUDIT = 100
# Replicas behind one address can go back and forth. That is still one event.
ONE_REWIND_SECONDS = 300


class VanishedCheck:
    def __init__(
        self,
        database: MetadataDatabase,
        settings: Settings,
        reader: CaseReader,
        damaged_runs: DamagedRunQueue,
        catch_up: CatchUp,
    ) -> None:
        self._database = database
        self._expiry = settings.vanished.suspected_expiry
        self._reader = reader
        self._damaged_runs = damaged_runs
        self._catch_up = catch_up
        self._chooser = RunChooser()
        self._watchlist: Watchlist | None = None
        self._unread: set[int] = set()
        self._rewound_at = -float("inf")

    def poll(self, store: StoredState) -> Iterator[Findings]:
        self._watchlist = watchlist = self._watchlist or Watchlist(store)
        for findings in self._poll_again_after_a_rewind(store, watchlist):
            yield findings
            watchlist.stored(findings)

    def _poll_again_after_a_rewind(
        self, store: StoredState, watchlist: Watchlist
    ) -> Iterator[Findings]:
        try:
            yield from self._poll_once(store, watchlist)
        except RewindError as rewind:
            # No poll has seen the runs that have ended in this database.
            self._catch_up.start_over()
            findings = watchlist.without_rows()
            if time.monotonic() - self._rewound_at > ONE_REWIND_SECONDS:
                findings.counts[REWINDS, ()] += 1
                findings.events.append(("database_went_back_in_time", {"sign": str(rewind)}))
            yield findings
            self._rewound_at = time.monotonic()
            self._database.was_replaced = False
            self._chooser = RunChooser()  # It remembers the rows in flight.
            yield from self._poll_once(store, watchlist)

    def _poll_once(self, store: StoredState, watchlist: Watchlist) -> Iterator[Findings]:
        begun_in = self._catch_up.round
        flagged = self._damaged_runs.newest(MOST_FROM_THE_AUDIT + len(self._unread)) | self._unread
        poll = Poll(self._database, self._reader, store, watchlist, self._expiry)
        yield from poll.run(self._chooser, flagged)
        self._damaged_runs.remove(flagged - poll.failures.keys())
        self._unread = set(poll.failures)
        for failure in poll.failures.values():
            raise failure
        self._catch_up.polled(begun_in)
