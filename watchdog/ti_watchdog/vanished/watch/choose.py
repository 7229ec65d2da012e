"""A poll's first step: which runs are worth a glance.

An active run is only counted, from an index, unless something in it has moved or it has its turn.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial

from ti_watchdog.checks import Findings
from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.batches import Batches
from ti_watchdog.metadb.dag_runs import RunName, active_runs, runs_in_window
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc, iso
from ti_watchdog.vanished.model import NewId
from ti_watchdog.vanished.read import runs
from ti_watchdog.vanished.read.bookmarks import Bookmarks, read_news
from ti_watchdog.vanished.read.in_flight import InFlightReader
from ti_watchdog.vanished.read.rows import count_rows
from ti_watchdog.vanished.watch.run import (
    ENDED_RUN_WATCH,
    SHELVES,
    Ended,
    Seen,
    WatchedRun,
    Watchlist,
    save_ended,
)

# Each run has a glance this often, whatever else happens.
ACTIVE_ROUND, ENDED_ROUND = timedelta(seconds=30), timedelta(minutes=5)
# Shorter intervals make the rounds quicker, and a poll's share of the runs no smaller.
SHORTEST_TURN = timedelta(seconds=5)
# A poll that comes no later than this still stands for one turn.
LATENESS = 1.1
# No date of a run has an index, so those that ended before the first poll are sought by id.
IDS_LISTED_PER_POLL = 2000

# Runs with incidents take turns, so that the cost of a poll does not grow with their number.
MOST_FOLLOWED_CLOSELY = 20
MOST_FOLLOWED_AT_REST = 50
MOST_READ_AGAIN = 10
# After a run ends, its assets go on starting other runs, ever more rarely.
JUST_ENDED = timedelta(seconds=30)
LONGEST_PAUSE = timedelta(hours=1)

# These come from an index, so one query takes many more of them than of rows.
ROWS_PER_GLANCE = 100_000


@dataclass(frozen=True, slots=True)
class Chosen:
    runs: list[WatchedRun]
    in_flight: Mapping[RunName, str]
    """Packed rows."""
    new_ids: Mapping[RunName, Sequence[NewId]]
    followed_closely: Set[int]
    """Their incidents can change while their rows do not."""
    flagged: Set[int]
    """The audit found a loss in them."""
    bookmarks: Bookmarks
    due: list[WatchedRun] = field(default_factory=list)
    """Once they have had their `glance`: those that need a job."""


class Rota:
    """Gives each run its turn by its id. The bookmarks count the turns, so no restart skips one."""

    def __init__(self, interval: timedelta) -> None:
        self._length = max(interval, SHORTEST_TURN)
        self._longest = self._length * LATENESS
        self.turn = self._taken = 0

    @property
    def longest_wait(self) -> timedelta:
        """From an active run's last glance to the poll before its next."""
        return (self._turns_in(ACTIVE_ROUND) - 1) * self._length

    def advance(self, since: Bookmarks | None, now: datetime) -> None:
        """A poll also takes the turns of those that were missed."""
        waited = now - as_utc(since.polled_at) if since and since.polled_at else timedelta(0)
        self._taken = max(math.ceil(waited / self._longest), 1)
        self.turn = (since.turn if since else 0) + self._taken

    def among(self, ids: Iterable[int], round_length: timedelta) -> set[int]:
        turns, turn, taken = self._turns_in(round_length), self.turn, self._taken
        return {run for run in ids if (turn - run) % turns < taken}

    def _turns_in(self, round_length: timedelta) -> int:
        return max(round_length // self._longest, 1)


class RunChooser:
    def __init__(self, watchlist: Watchlist, rota: Rota, audit_window: timedelta) -> None:
        self._watchlist, self._rota = watchlist, rota
        self._listed_for = min(audit_window, ENDED_RUN_WATCH)
        self.in_flight = InFlightReader()
        self._closely: deque[int] = deque()
        self._at_rest: deque[int] = deque()
        self._rested: deque[int] = deque()

    def choose(
        self, source: Source, flagged: Set[int], at_work: Set[WatchedRun]
    ) -> Generator[Findings, None, Chosen]:
        """Runs that a job is `at_work` on are left for a later poll, as are those that pause."""
        watchlist, since = self._watchlist, self._watchlist.bookmarks
        pausing = {run for run in watchlist.waiting() if run.polls_to_wait}
        for run in pausing:
            run.polls_to_wait -= 1
        source.schema.require(*runs.required_tables(source.schema))
        new, logged, bookmarks = read_news(source, since)
        self._rota.advance(since, source.now)
        active = set(active_runs(source))
        unlisted = yield from self._list_ended_runs(source, bookmarks, active)
        bookmarks = replace(bookmarks, turn=self._rota.turn, unlisted=unlisted)
        in_flight = self.in_flight.read(source)
        saved = {key: run.saved for key, run in watchlist.runs.items() if run.saved}
        live = {seen.ref.name: key for key, seen in saved.items() if seen.is_live}
        for key in runs.ids_by_name(source, (logged.keys() | in_flight.keys()) - live.keys()):
            watchlist.record_of(key).is_named = True
        watchlist.note_events(logged)
        closely = self._followed_closely(saved, source.now)
        ids = {*new, *flagged, *closely, *self._with_a_turn(saved, live.values())}
        ids.update(key for key, run in watchlist.runs.items() if run.is_wanted)
        ids.update(live[name] for name in logged.keys() & live.keys())
        still = [saved[key] for key in active.intersection(live.values()) - ids]
        ids |= {*active, *live.values()} - self._unchanged(source, still, in_flight)
        records = map(watchlist.record_of, sorted(ids))
        chosen = [run for run in records if run not in at_work and run not in pausing]
        return Chosen(chosen, in_flight, self.in_flight.new_ids, closely, flagged, bookmarks)

    def _list_ended_runs(
        self, source: Source, now: Bookmarks, active: Set[int]
    ) -> Generator[Findings, None, int]:
        """Those that ended before the first poll, newest first. Returns the new `unlisted`."""
        since, watchlist = self._watchlist.bookmarks, self._watchlist
        top = since.unlisted if since and since.unlisted is not None else now.run
        if top <= 0 or not self._listed_for:
            return 0
        rest = top - IDS_LISTED_PER_POLL
        found, _ = runs_in_window(source, source.now - self._listed_for, rest + 1, top - rest)
        findings = Findings()
        for key, _ in found:
            if key not in active and not watchlist.has_let_go(key):
                save_ended(findings, key, Ended("", iso(source.now)))
        yield findings
        return rest

    def _followed_closely(self, saved: Mapping[int, Seen], now: datetime) -> set[int]:
        changing = _next_in_turn(self._closely, saved, MOST_FOLLOWED_CLOSELY, _may_change)
        rested = _next_in_turn(self._rested, saved, MOST_READ_AGAIN, partial(_has_rested, now))
        return changing | rested

    def _with_a_turn(self, saved: Mapping[int, Seen], live: Iterable[int]) -> set[int]:
        ended = dict(self._watchlist.ended_on(self._rota.among(range(SHELVES), ENDED_ROUND)))
        for key, each in ended.items():
            self._watchlist.record_of(key).ended = each
        return {
            *ended,
            *self._rota.among(live, ACTIVE_ROUND),
            *self._rota.among(saved, ENDED_ROUND),
            *_next_in_turn(self._at_rest, saved, MOST_FOLLOWED_AT_REST, _is_at_rest),
        }

    def _unchanged(
        self, source: Source, active: Iterable[Seen], in_flight: Mapping[RunName, str]
    ) -> set[int]:
        """Those with as many rows as before, and the same ones in flight."""
        if not self.in_flight.is_whole:
            return set()
        before = {
            seen.ref.id: seen.row_count
            for seen in active
            if seen.in_flight == in_flight.get(seen.ref.name, "") and not seen.is_unfinished
        }
        counts: dict[int, int] = {}
        with contextlib.suppress(OverLimitError):  # The glance finds out which run is to blame.
            for ids in Batches(before.items(), ROWS_PER_GLANCE):
                counts |= count_rows(source, ids)
        return {key for key, _ in counts.items() & before.items()}


def _next_in_turn(
    turns: deque[int], saved: Mapping[int, Seen], most: int, is_due: Callable[[Seen], bool]
) -> set[int]:
    if not turns:
        turns.extend(key for key, seen in saved.items() if is_due(seen))
    return {turns.popleft() for _ in range(min(most, len(turns)))} & saved.keys()


def _may_change(run: Seen) -> bool:
    return run.is_followed and (run.is_live or run.has_suspicion)


def _has_rested(now: datetime, run: Seen) -> bool:
    """The pause between two looks at an ended run doubles each time."""
    if not run.is_followed or run.is_live:
        return False
    seen_at = as_utc(run.seen_at)
    quiet_for = seen_at - as_utc(run.updated_at) if run.updated_at else LONGEST_PAUSE
    return quiet_for < JUST_ENDED or now - seen_at >= min(quiet_for, LONGEST_PAUSE)


def _is_at_rest(run: Seen) -> bool:
    return not run.is_live
