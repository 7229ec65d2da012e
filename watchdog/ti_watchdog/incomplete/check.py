"""The check for incomplete runs: looks at each run as it ends, and follows those with incidents.

A run that may be incomplete is examined at the poll after it was noticed. By then the check for
lost rows has said whether a loss accounts for it.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from ti_watchdog.checks import Findings, StoredState, batched, polls_per_review
from ti_watchdog.config.settings import Settings, VanishedSettings
from ti_watchdog.errors import OverLimitError
from ti_watchdog.incident import Incident, Status
from ti_watchdog.incomplete import queries
from ti_watchdog.incomplete.evidence import Cause, Resolution
from ti_watchdog.incomplete.examine import RUNS_PER_QUERY, Examiner, Result, incomplete_id
from ti_watchdog.incomplete.judge import Block
from ti_watchdog.incomplete.queries import Bookmarks, Stamp
from ti_watchdog.incomplete.view import IncompleteView
from ti_watchdog.metadb.dag_runs import RunRef, active_runs, read_runs, runs_in_window
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.run_structures import StructureReader
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc, iso

CHECK_NAME = "incomplete"
RUN_PREFIX, SWEPT_KEY = "run:", "swept"

# Of each poll interval, so that a backlog never takes a whole core of the server.
SHARE_OF_TIME, LEAST_SECONDS = 0.25, 0.1
RUNS_PER_STEP = 20
# Runs with incidents take turns, so that the cost of a look does not grow with their number.
FOLLOWED_ROWS_PER_LOOK, LEAST_ROWS_OF_A_RUN = 2000, 20
# A run's end is dated by Airflow's clock, and before it is committed.
SWEEP_OVERLAP = timedelta(minutes=5)

UNREAD = Stamp(0, "")
"""Stands for that of a run which is too large to have one."""


class Followed(NamedTuple):
    """A run with incidents, as it was when they were written. Part of the state format."""

    dag_id: str
    run_id: str
    rows: int
    stamp: str


class Sweep:
    """Lists the runs that ended while no poll could see it: at first a window, then what is new."""

    def __init__(self, settings: VanishedSettings) -> None:
        self._settings = settings
        self._due_at = 0.0
        self._is_whole_window = False
        self._period: tuple[str, str] | None = None
        self._ids: deque[int] = deque()
        self._next_id: int | None = None

    @property
    def is_under_way(self) -> bool:
        return self._period is not None

    def start_over(self) -> None:
        self._due_at, self._period, self._is_whole_window = 0.0, None, True

    def next_runs(self, source: Source, store: StoredState) -> list[int] | None:
        """None if it has no more. They are given again until `screened` is called."""
        if self._period is None:
            if not self._settings.audit_window or time.monotonic() < self._due_at:
                return None
            self._begin(source, store)
        if not self._ids and self._next_id is not None:
            found, self._next_id = runs_in_window(source, self._since, self._next_id)
            self._ids.extend(run for run, _ in found)
        if not self._ids and self._next_id is None:
            return None
        return [self._ids[place] for place in range(min(len(self._ids), RUNS_PER_QUERY))]

    def screened(self, ids: Sequence[int]) -> None:
        for _ in ids:
            self._ids.popleft()

    def conclusion(self) -> Iterator[Findings]:
        """For when all that it has listed has been examined."""
        if self._period and not self._ids and self._next_id is None:
            yield Findings(save={SWEPT_KEY: self._period})
            self._period, self._is_whole_window = None, False
            self._due_at = time.monotonic() + self._settings.audit_interval.total_seconds()

    def _begin(self, source: Source, store: StoredState) -> None:
        self._since = start = source.now - self._settings.audit_window
        saved = None if self._is_whole_window else store.saved(CHECK_NAME, SWEPT_KEY)
        if saved and as_utc(saved[0]) <= start:
            self._since = max(start, min(as_utc(saved[1]), source.now) - SWEEP_OVERLAP)
        self._period, self._next_id = (iso(start), iso(source.now)), 0
        self._ids.clear()


class IncompleteCheck:
    def __init__(
        self, database: MetadataDatabase, settings: Settings, structures: StructureReader
    ) -> None:
        self._database, self._settings, self._structures = database, settings, structures
        self._seconds = max(settings.poll.interval.total_seconds() * SHARE_OF_TIME, LEAST_SECONDS)
        self._polls_per_look = polls_per_review(settings.poll.interval)
        self._polls_left = 0
        self._sweep = Sweep(settings.vanished)
        self._bookmarks: Bookmarks | None = None
        self._active: set[int] = set()
        self._to_screen: set[int] = set()
        self._to_examine: set[int] = set()
        self._followed: dict[int, Followed] = {}
        self._turns: deque[int] = deque()
        self._rows_in_hand = 0

    def poll(self, store: StoredState) -> Iterator[Findings]:
        """Nothing here is urgent, so most polls rest unless work is left."""
        self._polls_left -= 1
        if self._polls_left <= 0:
            yield from self._look(store)
            if not (self._to_screen or self._to_examine or self._sweep.is_under_way):
                self._polls_left = self._polls_per_look

    def _look(self, store: StoredState) -> Iterator[Findings]:
        deadline = time.monotonic() + self._seconds
        examiner = Examiner(self._settings, self._structures, partial(_has_lost_rows, store))
        with self._database.reading() as source:
            queries.require_tables(source.schema)
            if self._bookmarks is None:
                self._followed = _load_followed(store)
            self._notice_endings(source)
            blocks = queries.passed_by(source)
            unreported = {run: blocks[run] for run in blocks.keys() - self._followed.keys()}
            proved = examiner.proved(source, unreported)
            blocks = {run: blocks[run] for run in blocks.keys() - (unreported.keys() - proved)}
            self._to_examine |= proved | self._changed(source, blocks)
            for ids in batched(sorted(self._to_examine, reverse=True), RUNS_PER_STEP):
                yield from self._examine(source, store, examiner, ids, blocks)
                if time.monotonic() > deadline:
                    break
            else:
                yield from self._sweep.conclusion()
            self._screen(source, store, examiner, deadline)

    def _notice_endings(self, source: Source) -> None:
        newest = queries.newest_ids(source)
        since = self._bookmarks or newest
        if newest.run < since.run and newest.log < since.log:  # It was restored or replaced.
            self._sweep.start_over()
        active = set(active_runs(source))
        unseen, self._bookmarks = queries.ended_unseen(
            source, Bookmarks(*map(min, since, newest)), newest
        )
        self._to_screen |= (self._active - active) | unseen
        self._active = active

    def _screen(
        self, source: Source, store: StoredState, examiner: Examiner, deadline: float
    ) -> None:
        """A run with incidents goes by its stamp: its DAG may have changed since it ended."""
        for ids in batched(sorted(self._to_screen - self._followed.keys()), RUNS_PER_QUERY):
            self._to_examine |= examiner.screen(source, ids)
            self._to_screen -= set(ids)
            if time.monotonic() > deadline:
                return
        while (swept := self._sweep.next_runs(source, store)) is not None:
            self._to_examine |= examiner.screen(source, set(swept) - self._followed.keys())
            self._sweep.screened(swept)
            if time.monotonic() > deadline:
                return

    def _changed(self, source: Source, blocks: Mapping[int, Block]) -> set[int]:
        """Among those runs with incidents that are active, are in the news, or have their turn."""
        followed = self._followed
        ids = (followed.keys() & (self._active | self._to_screen)) | self._next_in_turn()
        stamps = self._stamps(source, ids, blocks)
        self._to_screen -= ids
        return {
            run
            for run in ids
            if run not in stamps or stamps[run].text not in (UNREAD.text, followed[run].stamp)
        }

    def _next_in_turn(self) -> set[int]:
        """A run with more rows than a look's share uses up those of the looks that follow."""
        self._rows_in_hand = min(self._rows_in_hand, 0) + FOLLOWED_ROWS_PER_LOOK
        self._turns = self._turns or deque(self._followed.keys() - self._active)
        ids = set()
        while self._turns and self._rows_in_hand > 0:
            if followed := self._followed.get(run := self._turns.popleft()):
                self._rows_in_hand -= max(followed.rows, LEAST_ROWS_OF_A_RUN)
                ids.add(run)
        return ids

    def _stamps(
        self, source: Source, ids: Set[int], blocks: Mapping[int, Block]
    ) -> dict[int, Stamp]:
        """Of the runs that exist. An active one's says only what holds it up."""
        stamps = {
            run: Stamp(0, blocks[run].cause.value if run in blocks else "active")
            for run in ids & self._active
        }
        for batch in batched(sorted(ids - self._active), RUNS_PER_QUERY):
            try:
                stamps |= queries.read_stamps(source, batch)
            except OverLimitError:
                stamps |= dict.fromkeys(batch, UNREAD)
        return stamps

    def _examine(
        self,
        source: Source,
        store: StoredState,
        examiner: Examiner,
        ids: list[int],
        blocks: Mapping[int, Block],
    ) -> Iterator[Findings]:
        # First, so that a change during the examination is seen at the run's next turn.
        stamps = self._stamps(source, set(ids), blocks)
        runs = read_runs(source, ids)
        findings, followed, left = Findings(), {}, set()
        for run in self._deleted(ids, {each.ref for each in runs}):
            findings.incidents += _resolved(store, run, Resolution.RUN_DELETED)
            findings.forget(f"{RUN_PREFIX}{run.id}")
            findings.rests_on_absence = True
        for each in runs:
            result = examiner.examine(source, each, blocks.get(each.ref.id))
            if not result.is_final:
                left.add(each.ref.id)
            elif after := self._hand_over(store, result, stamps.get(each.ref.id, UNREAD), findings):
                followed[each.ref.id] = after
        if findings != Findings():
            yield findings
        for key in findings.discard:
            self._followed.pop(int(key.removeprefix(RUN_PREFIX)), None)
        self._followed |= followed
        self._to_examine -= set(ids) - left

    def _deleted(self, ids: Sequence[int], present: Set[RunRef]) -> list[RunRef]:
        refs = (RunRef(run, *self._followed[run][:2]) for run in ids if run in self._followed)
        return [ref for ref in refs if ref not in present]

    def _hand_over(
        self, store: StoredState, result: Result, stamp: Stamp, findings: Findings
    ) -> Followed | None:
        """Returns how the run is to be followed, if it is."""
        run, key = result.run, f"{RUN_PREFIX}{result.run.id}"
        if result.error:
            fields = {"dag_id": run.dag_id, "run_id": run.run_id, "error": str(result.error)}
            findings.events.append(("run_not_examined", fields))
            if run.id not in self._followed:
                return None
        elif run.id in self._followed:
            lasting = {each.id for each in result.incidents}
            over = _resolved(store, run, Resolution.MENDED)
            findings.incidents += [each for each in over if each.id not in lasting]
            findings.forget(key)
        if not (result.incidents or result.error):
            return None
        findings.incidents += result.incidents
        findings.save[key] = followed = Followed(*run.name, *stamp)
        return followed


def _load_followed(store: StoredState) -> dict[int, Followed]:
    saved = store.saved_under(CHECK_NAME, RUN_PREFIX)
    return {int(key.removeprefix(RUN_PREFIX)): Followed(*value) for key, value in saved}


def _has_lost_rows(store: StoredState, run: RunRef) -> bool:
    return any(store.followed_in_group(run.group))


def _resolved(store: StoredState, run: RunRef, resolution: Resolution) -> list[Incident]:
    stored = filter(None, (store.get(incomplete_id(run, cause)) for cause in Cause))
    return [
        IncompleteView(
            replace(each, status=Status.RESOLVED, resolution=resolution.value)
        ).reworded()
        for each in stored
        if each.status is not Status.RESOLVED
    ]
