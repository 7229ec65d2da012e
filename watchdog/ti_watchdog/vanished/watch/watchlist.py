"""What the check remembers of its runs. Their keys stay in the store until something changes."""

from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import NamedTuple

from ti_watchdog.checks import Findings, StoredState
from ti_watchdog.metadb.packed import RECORD, records
from ti_watchdog.timestamps import as_utc, iso
from ti_watchdog.vanished.detect.memory import Recollection, overlay
from ti_watchdog.vanished.metrics import CHECK_NAME
from ti_watchdog.vanished.model import ACTIVE_RUN, IN_FLIGHT, Key, RunRef, unpack_rows
from ti_watchdog.vanished.read.bookmarks import Bookmarks

RUN, ROWS, FOLLOWED, EXCUSED = "run/", "rows/", "followed/", "excused/"
BOOKMARKS = "bookmarks"


class Watched(NamedTuple):
    ref: RunRef
    incarnation: str
    state: str | None
    fingerprint: str
    in_flight: str
    """Packed rows."""
    seen_at: str
    updated_at: str | None
    is_followed: bool = False
    """It has incidents that are not resolved."""
    has_suspicion: bool = False

    @property
    def is_live(self) -> bool:
        """Read at every poll."""
        return self.state in ACTIVE_RUN or bool(self.in_flight)

    @property
    def row_count(self) -> int:
        return int(self.fingerprint.partition(":")[0] or 0)


class Missing(NamedTuple):
    """A row that has an unresolved incident."""

    suspected_since: str | None
    had_succeeded: bool


@dataclass(frozen=True, slots=True)
class Followed:
    missing: dict[Key, Missing]
    progress: str = ""
    """A digest of what its incidents say about the run, to leave them alone while it holds."""


class Watchlist:
    """Changes go into `Findings`, and take effect here once those are `stored`."""

    def __init__(self, store: StoredState) -> None:
        self._store = store
        self._turns: dict[str, deque[int]] = {}
        self.runs = {
            saved[0][0]: Watched(RunRef(*saved[0]), *saved[1:])
            for _, saved in store.saved_under(CHECK_NAME, RUN)
        }
        saved = store.saved(CHECK_NAME, BOOKMARKS)
        self.bookmarks = Bookmarks(**saved) if saved else None

    def stored(self, findings: Findings) -> None:
        for key in findings.discard:
            if key.startswith(RUN):
                self.runs.pop(int(key.removeprefix(RUN)), None)
            elif key == BOOKMARKS:
                self.bookmarks = None
        for key, value in findings.save.items():
            if key.startswith(RUN):
                self.runs[value.ref.id] = value
            elif key == BOOKMARKS:
                self.bookmarks = Bookmarks(**value)

    def next_in_turn(self, name: str, most: int, is_due: Callable[[Watched], bool]) -> set[int]:
        """Up to `most` of the runs that are due, so that each gets its turn."""
        turns = self._turns.setdefault(name, deque())
        if not turns:
            turns.extend(run for run, watched in self.runs.items() if is_due(watched))
        return {turns.popleft() for _ in range(min(most, len(turns)))} & self.runs.keys()

    def recollect(self, watched: Watched, in_flight_now: str) -> Recollection | None:
        """`in_flight_now` was read earlier in this poll, so a row of it can be gone already."""
        saved = self._store.saved(CHECK_NAME, f"{ROWS}{watched.ref.id}")
        if saved is None:
            return None
        in_flight = unpack_rows(watched.in_flight)
        rows = overlay(unpack_rows(saved["rows"]), in_flight)
        newcomers = {key: row for key, row in unpack_rows(in_flight_now).items() if key not in rows}
        last_poll = self.bookmarks.polled_at if self.bookmarks and watched.is_live else None
        return Recollection(
            rows | newcomers,
            frozenset((*in_flight, *newcomers)),
            as_utc(max(watched.seen_at, last_poll or "")),
            as_utc(saved["read_at"]),
            as_utc(saved["newest_update"]),
        )

    def followed(self, run: RunRef) -> Followed:
        saved = self._store.saved(CHECK_NAME, f"{FOLLOWED}{run.id}")
        if saved is None:
            return Followed({})
        missing = {Key(*each[:3]): Missing(*each[3:]) for each in saved["missing"]}
        return Followed(missing, saved["progress"])

    def excused(self, run: RunRef) -> set[Key]:
        return {Key(*key) for key in self._store.saved(CHECK_NAME, EXCUSED + run.group) or ()}

    def without_sightings(self) -> Findings:
        """Forget what was seen, and keep only which runs to look at."""
        findings = Findings(discard=[BOOKMARKS])
        for watched in self.runs.values():
            forget_rows(findings, watched)
        return findings


def keep(findings: Findings, watched: Watched) -> None:
    """A run that has ended, and has been checked since, is let go unless it has incidents."""
    if watched.is_live or watched.is_followed:
        findings.save[f"{RUN}{watched.ref.id}"] = watched
    else:
        drop(findings, watched.ref)


def keep_rows(
    findings: Findings, watched: Watched, packed: str, newest_update: datetime | None
) -> None:
    in_flight = RECORD.join(sorted(each for each in records(packed) if each.startswith(IN_FLIGHT)))
    findings.save[f"{ROWS}{watched.ref.id}"] = {
        "rows": packed,
        "read_at": watched.seen_at,
        "newest_update": iso(newest_update),
    }
    keep(findings, watched._replace(in_flight=in_flight))


def forget_rows(findings: Findings, watched: Watched) -> None:
    findings.discard.append(f"{ROWS}{watched.ref.id}")
    keep(findings, watched._replace(fingerprint="", in_flight="", updated_at=None))


def keep_followed(findings: Findings, run: RunRef, followed: Followed) -> None:
    if followed.progress:
        findings.save[f"{FOLLOWED}{run.id}"] = {
            "missing": [[*key, *each] for key, each in followed.missing.items()],
            "progress": followed.progress,
        }
    else:
        findings.absorb(Findings(discard=[f"{FOLLOWED}{run.id}"]))


def keep_excused(findings: Findings, run: RunRef, keys: set[Key]) -> None:
    if keys:
        findings.save[EXCUSED + run.group] = sorted(keys)
    else:
        findings.discard.append(EXCUSED + run.group)


def keep_bookmarks(findings: Findings, bookmarks: Bookmarks) -> None:
    findings.save[BOOKMARKS] = asdict(bookmarks)


def drop(findings: Findings, run: RunRef) -> None:
    findings.absorb(Findings(discard=[f"{prefix}{run.id}" for prefix in (RUN, ROWS, FOLLOWED)]))
