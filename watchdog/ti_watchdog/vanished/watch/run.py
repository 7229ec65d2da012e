"""The one record of a watched run, and how it is saved.

The keys, the field names and the order within each list are part of the state format.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from cachetools import LRUCache

from ti_watchdog.checks import Findings, StoredState
from ti_watchdog.metadb.batches import RECORD, each_record
from ti_watchdog.metadb.dag_runs import ACTIVE_RUN, IN_FLIGHT, RunName, RunRef
from ti_watchdog.timestamps import as_utc, iso
from ti_watchdog.vanished.detect.memory import Recollection, overlay
from ti_watchdog.vanished.evidence import Removal
from ti_watchdog.vanished.metrics import CHECK_NAME, UNSTORED_PREFIX
from ti_watchdog.vanished.model import (
    MOST_SCHEDULED,
    Highest,
    Key,
    Rows,
    row_count,
    unpack_highest,
    unpack_rows,
)
from ti_watchdog.vanished.read.bookmarks import Bookmarks
from ti_watchdog.vanished.reconcile import Missing, Reported
from ti_watchdog.vanished.report.incidents import loss_id

# Each is followed by the run's id, but for EXCUSED: that outlives the watch, and takes its group.
RUN, ROWS, FOLLOWED, EXCUSED = "run/", "rows/", "followed/", "excused/"
# There can be many, so they stay in the store, on shelves that the polls read in turn.
ENDED, SHELVES = "ended/{shelf}/", 54
BOOKMARKS, UNREAD = "bookmarks", "unread"

ENDED_RUN_WATCH = timedelta(days=1)
LONGEST_PAUSE_IN_POLLS = 60
# After this many attempts, which take about half an hour, a run that has ended is left to audits.
ATTEMPTS_ONCE_ENDED = 12
SHARED_SHAPES = 256


class Seen(NamedTuple):
    """A run as a poll saw it."""

    ref: RunRef
    incarnation: str
    state: str | None
    fingerprint: str
    in_flight: str
    """Packed rows."""
    seen_at: str
    updated_at: str | None
    is_followed: bool = False
    """It has incidents that are not resolved, or whose work is not settled."""
    has_suspicion: bool = False

    @property
    def is_live(self) -> bool:
        """Counted at every poll."""
        return self.state in ACTIVE_RUN or bool(self.in_flight)

    @property
    def row_count(self) -> int:
        return row_count(self.fingerprint)

    @property
    def is_unfinished(self) -> bool:
        """Its fingerprint has no checksum, and so matches none that a poll will read."""
        return not self.fingerprint.partition(":")[2]


class Ended(NamedTuple):
    """What is kept of a run that has been let go, to see for a day whether its rows change."""

    fingerprint: str
    seen_at: str


class Need(Enum):
    """What a glance at a run leaves to do."""

    NOTHING = auto()
    KEYS = auto()
    """Its fingerprint has changed, and its keys will show whether it may have lost a row."""
    SCREENING = auto()
    """It may lack a row that no poll has seen, even if its keys are the same."""
    VERDICT = auto()
    UPDATE = auto()
    """Nothing points to a new loss, but its incidents may be out of date."""
    CLOSING = auto()
    """It has been deleted, and has incidents."""


@dataclass(slots=True, eq=False)
class WatchedRun:
    """All that the polls hold of one run. Its rows and its losses stay in the store."""

    id: int
    saved: Seen | None = None
    """As the store has it. Only `Watchlist.stored` sets it, so the two cannot differ."""

    # From the latest glance. There is no other while a job works on the run.
    seen: Seen = field(init=False)
    bookmarks: Bookmarks = field(init=False)
    removal: Removal = Removal.RUN_DELETED
    """Only for `Need.CLOSING`."""

    # Why to look at it.
    ended: Ended | None = None
    """It had been let go, and has its turn."""
    is_named: bool = False
    """It is not live, but the log or a row in flight has named it since the latest glance."""
    has_logged_a_new_row: bool = False
    """Since the latest glance, the log has shown a row that is not among its saved ones."""
    is_from_audit: bool = False
    highest: Highest | None = None
    """Of its saved rows, once `Watchlist.highest_indexes` has looked."""

    # Whatever goes wrong with the work on it, the need stays until it is `settle`d.
    need: Need = Need.NOTHING
    waiting_since: float = 0
    unread_reason: str | None = None
    failures: int = 0
    polls_to_wait: int = 0

    # When a run with incidents is worth reading again.
    stamp: str | None = None
    """From before it was last read, so that any later change shows. None means at each turn."""
    stamp_valid_until: datetime | None = None
    turns_passed: int = 0

    @property
    def is_waiting(self) -> bool:
        return self.need is not Need.NOTHING

    @property
    def last_row_count(self) -> int:
        known = self.saved or self.ended
        return row_count(known.fingerprint) if known else 0

    @property
    def is_wanted(self) -> bool:
        return self.is_named or self.has_logged_a_new_row or self.is_waiting

    @property
    def is_hopeless(self) -> bool:
        return self.failures >= ATTEMPTS_ONCE_ENDED

    def wait_for(self, need: Need) -> None:
        if not self.is_waiting:
            self.waiting_since = time.monotonic()
        self.need = need

    def could_not_read(self, reason: str) -> None:
        """The next poll tries again. After that the pauses grow, to spare the server."""
        self.wait_for(Need.KEYS)
        self.polls_to_wait = min(2 * self.failures**2, LONGEST_PAUSE_IN_POLLS)
        self.failures += 1
        self.unread_reason = reason

    def settle(self) -> None:
        self.need, self.unread_reason = Need.NOTHING, None
        self.failures = self.polls_to_wait = 0
        if self.saved:
            self.seen = self.saved  # Two for each run would take memory for nothing.


class Watchlist:
    """The records, by `dag_run.id`. What is saved takes effect in them once it is `stored`."""

    def __init__(self, store: StoredState, longest_wait: timedelta) -> None:
        """`longest_wait` is how long the polls may only count an active run's rows."""
        self._store, self._longest_wait = store, longest_wait
        self.runs = {seen.ref.id: WatchedRun(seen.ref.id, seen) for seen in load_runs(store)}
        self.bookmarks = load_bookmarks(store)
        self._shapes: LRUCache[int, Highest] = LRUCache(SHARED_SHAPES)

    def record_of(self, run_id: int) -> WatchedRun:
        if run_id not in self.runs:
            self.runs[run_id] = WatchedRun(run_id)
        return self.runs[run_id]

    def waiting(self) -> list[WatchedRun]:
        return [run for run in self.runs.values() if run.is_waiting]

    def drop_finished(self) -> None:
        self.runs = {key: run for key, run in self.runs.items() if run.saved or run.is_waiting}

    def stored(self, findings: Findings) -> None:
        for key in findings.discard:
            if key.startswith(RUN):
                self.record_of(int(key.removeprefix(RUN))).saved = None
            elif key.startswith(ROWS):
                self.record_of(int(key.removeprefix(ROWS))).highest = None
            elif key == BOOKMARKS:
                self.bookmarks = None
        for key, value in findings.save.items():
            if key.startswith(RUN):
                self.record_of(value.ref.id).saved = value
            elif key.startswith(ROWS):
                self.record_of(int(key.removeprefix(ROWS))).highest = None
            elif key == BOOKMARKS:
                self.bookmarks = Bookmarks(**value)

    def ended_on(self, shelves: Iterable[int]) -> Iterator[tuple[int, Ended]]:
        for prefix in (ENDED.format(shelf=shelf) for shelf in shelves):
            for key, value in self._store.saved_under(CHECK_NAME, prefix):
                yield int(key.removeprefix(prefix)), Ended(*value)

    def has_let_go(self, run_id: int) -> bool:
        return self._store.saved(CHECK_NAME, _ended_key(run_id)) is not None

    def highest_indexes(self, run: WatchedRun) -> Highest:
        """Runs of one DAG mostly have the same, and then share them."""
        if run.highest is None:
            saved_rows = self._store.saved(CHECK_NAME, f"{ROWS}{run.id}")
            highest = unpack_highest(saved_rows["rows"] if saved_rows else "")
            alike = self._shapes.setdefault(hash(frozenset(highest.items())), highest)
            run.highest = alike if alike == highest else highest
        return run.highest

    def note_events(self, logged: Mapping[RunName, Sequence[Key]]) -> None:
        """A row that is made and lost between two polls changes neither count nor checksum."""
        for run in self.runs.values():
            if run.saved and (keys := logged.get(run.saved.ref.name)):
                highest = self.highest_indexes(run)
                run.has_logged_a_new_row |= any(
                    key.task_id not in highest or key.map_index > highest[key.task_id]
                    for key in keys
                )

    def unfinished(self, run: WatchedRun) -> Seen:
        """The run as it was last saved, marked to be read again and as not seen since."""
        before = run.saved or run.seen
        return before._replace(fingerprint=f"{before.row_count}:", seen_at=self._seen_at(before))

    def recollect(self, run: WatchedRun, now: Rows) -> Recollection | None:
        """The run's rows as earlier polls saw them, and those that this poll found in flight.

        Those were read a moment ago, so one of them can be gone already.
        It shares what it can with the rows that the run has `now`.
        """
        saved_rows = run.saved and self._store.saved(CHECK_NAME, f"{ROWS}{run.id}")
        if not (run.saved and saved_rows):
            return None
        in_flight = unpack_rows(run.saved.in_flight)
        rows = overlay(unpack_rows(saved_rows["rows"], now), in_flight)
        seen_at = as_utc(self._seen_at(run.saved))
        only_counted_for = timedelta(0) if now.keys() <= rows.keys() else self._longest_wait
        newcomers = {k: row for k, row in unpack_rows(run.seen.in_flight).items() if k not in rows}
        rows |= newcomers
        return Recollection(
            rows,
            frozenset((*in_flight, *newcomers)),
            seen_at,
            max(seen_at - only_counted_for, as_utc(run.saved.seen_at)),
            as_utc(saved_rows["read_at"]),
            as_utc(saved_rows["newest_update"]),
        )

    def without_rows(self) -> Findings:
        """Forget what was seen, and keep only which runs to look at."""
        findings = Findings(discard=[BOOKMARKS], rests_on_absence=True)
        for run in self.runs.values():
            if run.saved:
                discard_rows(findings, run.saved)
        return findings

    def _seen_at(self, saved: Seen) -> str:
        """A poll that finds a live run unchanged does not save it again."""
        is_seen_by_each_poll = saved.is_live and not saved.is_unfinished
        last_poll = self.bookmarks.polled_at if self.bookmarks and is_seen_by_each_poll else None
        return max(saved.seen_at, last_poll or "")


def load_runs(store: StoredState) -> Iterator[Seen]:
    return (Seen(RunRef(*ref), *rest) for _, (ref, *rest) in store.saved_under(CHECK_NAME, RUN))


def save_run(findings: Findings, seen: Seen) -> None:
    """A run that has ended, and has been checked since, is let go unless it has incidents."""
    if seen.is_live or seen.is_followed:
        findings.save[f"{RUN}{seen.ref.id}"] = seen
    else:
        discard_run(findings, seen.ref)
        save_ended(findings, seen.ref.id, Ended(seen.fingerprint, seen.seen_at))


def save_ended(findings: Findings, run_id: int, ended: Ended) -> None:
    findings.save[_ended_key(run_id)] = ended


def discard_ended(findings: Findings, run_id: int) -> None:
    findings.forget(_ended_key(run_id))


def _ended_key(run_id: int) -> str:
    return f"{ENDED.format(shelf=run_id % SHELVES)}{run_id}"


def discard_run(findings: Findings, run: RunRef) -> None:
    findings.forget(*(f"{prefix}{run.id}" for prefix in (RUN, ROWS, FOLLOWED, UNSTORED_PREFIX)))


def save_run_with_rows(
    findings: Findings, seen: Seen, packed: str, newest_update: datetime | None
) -> None:
    in_flight = [each for each in each_record(packed) if each.startswith(IN_FLIGHT)]
    if len(in_flight) > MOST_SCHEDULED:
        in_flight = [each for each in in_flight if not each.startswith("scheduled")]
    findings.save[f"{ROWS}{seen.ref.id}"] = {
        "rows": packed,
        "read_at": seen.seen_at,
        "newest_update": iso(newest_update),
    }
    save_run(findings, seen._replace(in_flight=RECORD.join(sorted(in_flight))))


def discard_rows(findings: Findings, seen: Seen) -> None:
    findings.forget(f"{ROWS}{seen.ref.id}")
    save_run(findings, seen._replace(fingerprint="", in_flight="", updated_at=None))


def load_reported(store: StoredState, run: RunRef) -> Reported:
    excused = {Key(*key) for key in store.saved(CHECK_NAME, EXCUSED + run.group) or ()}
    if (followed := store.saved(CHECK_NAME, f"{FOLLOWED}{run.id}")) is None:
        return Reported({}, excused, "")
    missing = {Key(*each[:3]): Missing(*each[3:]) for each in followed["missing"]}
    back = {Key(*key): was_record_only for *key, was_record_only in followed["back"]}
    # Retention ends the following, when it drops an incident.
    unsettled = store.unsettled_in_group(run.group) if back else set()
    back = {key: each for key, each in back.items() if loss_id(run, key) in unsettled}
    return Reported(missing, excused, followed["progress"], back)


def save_reported(findings: Findings, run: RunRef, reported: Reported) -> None:
    """Without its `excused`, which seldom change."""
    if not reported.digest:
        findings.forget(f"{FOLLOWED}{run.id}")
        return
    findings.save[f"{FOLLOWED}{run.id}"] = {
        "missing": [[*key, *each] for key, each in reported.missing.items()],
        "progress": reported.digest,
        "back": [[*key, each] for key, each in reported.back.items()],
    }


def save_excused(findings: Findings, run: RunRef, keys: Set[Key]) -> None:
    if keys:
        findings.save[EXCUSED + run.group] = sorted(keys)
    else:
        findings.forget(EXCUSED + run.group)


def load_unread(store: StoredState) -> list[dict[str, str]]:
    """The runs that could not be read, each with its `dag_id`, its `run_id` and the `reason`."""
    return store.saved(CHECK_NAME, UNREAD) or []


def save_unread(findings: Findings, runs: list[dict[str, str]]) -> None:
    if runs:
        findings.save[UNREAD] = runs
    else:
        findings.forget(UNREAD)


def load_bookmarks(store: StoredState) -> Bookmarks | None:
    value = store.saved(CHECK_NAME, BOOKMARKS)
    return Bookmarks(**value) if value else None


def save_bookmarks(findings: Findings, bookmarks: Bookmarks) -> None:
    findings.save[BOOKMARKS] = asdict(bookmarks)
