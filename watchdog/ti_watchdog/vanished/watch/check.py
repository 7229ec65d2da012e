"""The check for vanished task instances: chooses the runs of a poll, and survives a rewind."""

import time
from collections.abc import Iterator
from dataclasses import replace

from ti_watchdog.checks import Findings, StoredState
from ti_watchdog.config.settings import Settings
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.vanished.damaged_runs import DamagedRunQueue
from ti_watchdog.vanished.metrics import REWINDS, WATCHED_ROWS, WATCHED_RUNS
from ti_watchdog.vanished.model import ACTIVE_RUN
from ti_watchdog.vanished.read import runs
from ti_watchdog.vanished.read.bookmarks import place_bookmarks, read_news, sign_of_rewind
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.read.in_flight import InFlightReader
from ti_watchdog.vanished.watch.sift import Patrol, RewindError, Route
from ti_watchdog.vanished.watch.watchlist import Watchlist, keep_bookmarks

# Runs with incidents take turns, so that the cost of a poll does not grow with their number.
MOST_FOLLOWED_CLOSELY = 20
MOST_FOLLOWED_AT_REST = 50
MOST_REFERRED = 100
# Replicas behind one address can go back and forth. That is still one event.
ONE_REWIND_SECONDS = 300


class VanishedCheck:
    def __init__(
        self,
        database: MetadataDatabase,
        settings: Settings,
        examiner: CaseReader,
        referrals: DamagedRunQueue,
    ) -> None:
        self._database = database
        self._settings = settings
        self._examiner = examiner
        self._referrals = referrals
        self._in_flight = InFlightReader()
        self._failed: set[int] = set()
        self._watchlist: Watchlist | None = None
        self._rewound_at = -float("inf")

    def poll(self, store: StoredState) -> Iterator[Findings]:
        self._watchlist = watchlist = self._watchlist or Watchlist(store)
        for findings in self._poll(store, watchlist):
            yield findings
            watchlist.stored(findings)

    def _poll(self, store: StoredState, watchlist: Watchlist) -> Iterator[Findings]:
        try:
            yield from self._patrol(store, watchlist)
        except RewindError as rewind:
            findings = watchlist.without_sightings()
            if time.monotonic() - self._rewound_at > ONE_REWIND_SECONDS:
                findings.counts[REWINDS, ()] += 1
                findings.events.append(("database_went_back_in_time", {"sign": str(rewind)}))
            yield findings
            self._rewound_at = time.monotonic()
            yield from self._patrol(store, watchlist)

    def _patrol(self, store: StoredState, watchlist: Watchlist) -> Iterator[Findings]:
        route = self._plan(watchlist)
        patrol = Patrol(self._database, self._settings, self._examiner, store, watchlist, route)
        yield from patrol.walk()
        self._referrals.settle(route.referred)
        self._failed = set(patrol.failures)
        bookmarks = route.bookmarks
        if patrol.failures and watchlist.bookmarks:
            bookmarks = replace(bookmarks, polled_at=watchlist.bookmarks.polled_at)
        closing = Findings()
        keep_bookmarks(closing, bookmarks)
        live = [watched for watched in watchlist.runs.values() if watched.is_live]
        closing.readings[WATCHED_RUNS] = {(): len(live)}
        closing.readings[WATCHED_ROWS] = {(): sum(watched.row_count for watched in live)}
        yield closing
        for failure in patrol.failures.values():
            raise failure

    def _plan(self, watchlist: Watchlist) -> Route:
        with self._database.snapshot() as snapshot:
            snapshot.schema.require(*runs.required_tables(snapshot.schema))
            if watchlist.bookmarks is None:
                new, named, bookmarks = (
                    set[int](),
                    set[tuple[str, str]](),
                    place_bookmarks(snapshot),
                )
            elif sign := sign_of_rewind(snapshot, watchlist.bookmarks):
                raise RewindError(sign)
            else:
                new, named, bookmarks = read_news(snapshot, watchlist.bookmarks)
            active = runs.active_runs(snapshot)
            in_flight = self._in_flight.read(snapshot)
            live = {run.ref[1:]: run.ref.id for run in watchlist.runs.values() if run.is_live}
            others = runs.ids_by_name(snapshot, (named | in_flight.keys()) - live.keys())
        referred = self._referrals.newest(MOST_REFERRED) | self._failed
        closely = watchlist.next_in_turn(
            "closely",
            MOST_FOLLOWED_CLOSELY,
            lambda run: run.is_followed and (run.state in ACTIVE_RUN or run.has_suspicion),
        )
        at_rest = watchlist.next_in_turn("at rest", MOST_FOLLOWED_AT_REST, lambda r: not r.is_live)
        return Route(
            sorted({*active, *live.values(), *others, *new, *referred, *closely, *at_rest}),
            in_flight,
            self._in_flight.new_ids,
            closely,
            referred,
            bookmarks,
        )
