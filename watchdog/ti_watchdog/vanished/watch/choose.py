"""A poll's first two steps: which runs to glance at, and what each of them then needs.

A glance costs a fingerprint, which comes from an index. Few runs need any more than that.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from operator import attrgetter

from ti_watchdog.checks import Findings
from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.batches import Batches
from ti_watchdog.metadb.dag_runs import ACTIVE_RUN, RunName, active_runs
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc, iso, utc_now
from ti_watchdog.vanished.detect.memory import is_only_retries, may_have_expanded
from ti_watchdog.vanished.evidence import Removal
from ti_watchdog.vanished.model import NewId
from ti_watchdog.vanished.read import runs
from ti_watchdog.vanished.read.bookmarks import Bookmarks, check_database, check_run, read_news
from ti_watchdog.vanished.read.in_flight import InFlightReader
from ti_watchdog.vanished.read.rows import ROWS_PER_PIECE, why_unread
from ti_watchdog.vanished.read.runs import Glance
from ti_watchdog.vanished.watch.handover import forgotten
from ti_watchdog.vanished.watch.run import (
    Need,
    Seen,
    WatchedRun,
    Watchlist,
    discard_rows,
    save_run,
)

# Runs with incidents take turns, so that the cost of a poll does not grow with their number.
MOST_FOLLOWED_CLOSELY = 20
MOST_FOLLOWED_AT_REST = 50
MOST_READ_AGAIN = 10
# After a run ends, its assets go on starting other runs, ever more rarely.
JUST_ENDED = timedelta(seconds=30)
LONGEST_PAUSE = timedelta(hours=1)

# These come from an index, so one query takes many more of them than of rows.
ROWS_PER_GLANCE = 100_000
# A stamp reads each row of its run, so a larger run lets turns pass.
STAMPED_ROWS_PER_TURN = 2000
# A run's dates move at each loop of the scheduler.
WORTH_SAVING = attrgetter("state", "fingerprint", "in_flight")

Close = Callable[[Seen, Removal], Iterator[Findings]]
"""Resolves the incidents of a deleted run, and forgets it."""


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


class RunChooser:
    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self.in_flight = InFlightReader()
        self._closely: deque[int] = deque()
        self._at_rest: deque[int] = deque()
        self._rested: deque[int] = deque()

    def choose(self, source: Source, flagged: Set[int], at_work: Set[WatchedRun]) -> Chosen:
        """Runs that a job is `at_work` on are left for a later poll, as are those that pause."""
        watchlist, since = self._watchlist, self._watchlist.bookmarks
        waiting = watchlist.waiting()
        pausing = {run for run in waiting if run.polls_to_wait}
        for run in pausing:
            run.polls_to_wait -= 1
        source.schema.require(*runs.required_tables(source.schema))
        new, logged, bookmarks = read_news(source, since)
        active = active_runs(source)
        in_flight = self.in_flight.read(source)
        saved = {key: run.saved for key, run in watchlist.runs.items() if run.saved}
        live = {seen.ref.name: key for key, seen in saved.items() if seen.is_live}
        for key in runs.ids_by_name(source, (logged | in_flight.keys()) - live.keys()):
            watchlist.record_of(key).is_named = True
        closely = _next_in_turn(self._closely, saved, MOST_FOLLOWED_CLOSELY, _may_change)
        has_rested = partial(_has_rested, source.now)
        closely |= _next_in_turn(self._rested, saved, MOST_READ_AGAIN, has_rested)
        at_rest = _next_in_turn(self._at_rest, saved, MOST_FOLLOWED_AT_REST, _is_at_rest)
        wanted = (key for key, run in watchlist.runs.items() if run.is_named or run.is_waiting)
        ids = {*active, *live.values(), *new, *flagged, *wanted, *closely, *at_rest}
        records = map(watchlist.record_of, sorted(ids))
        chosen = [run for run in records if run not in at_work and run not in pausing]
        return Chosen(chosen, in_flight, self.in_flight.new_ids, closely, flagged, bookmarks)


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


def glance(source: Source, chosen: Chosen, close: Close) -> Iterator[Findings]:
    """Gives each run its need. The findings save what was seen of those that need nothing."""
    now, in_turn = iso(source.now), []
    sized = ((run, run.saved.row_count if run.saved else 0) for run in chosen.runs)
    for batch in (batches := Batches(sized, ROWS_PER_GLANCE)):
        try:
            glances = runs.read_glances(source, [run.id for run in batch])
        except OverLimitError as error:
            if not batches.split(error):
                batch[0].is_from_audit |= batch[0].id in chosen.flagged
                batch[0].could_not_read(why_unread(error))
            continue
        for run in batch:
            run.is_from_audit |= run.id in chosen.flagged
            if run.id not in glances:
                run.settle()
        if deleted := [run for run in batch if _is_deleted(run.saved, glances.get(run.id))]:
            yield from _forget(source, chosen, deleted, glances, close)
        findings = Findings()
        for run in batch:
            is_named, run.is_named = run.is_named, False
            if run.id not in glances:
                continue
            _note(run, glances[run.id], chosen, now)
            if run.is_hopeless and not run.seen.is_live:
                _leave_to_audits(run, findings)
            elif (need := _need(run, chosen, is_named)) is not Need.NOTHING:
                _make_due(run, need, chosen)
            else:
                _save_if_changed(run, findings)
                if run.id in chosen.followed_closely:
                    in_turn.append(run)
        yield findings
    if in_turn:
        yield _compare_stamps(source, chosen, in_turn)


def _note(run: WatchedRun, found: Glance, chosen: Chosen, now: str) -> None:
    ref, incarnation, state, updated_at, fingerprint = found
    before, in_flight = run.saved, chosen.in_flight.get(ref.name, "")
    if before:
        check_run(before.updated_at, updated_at)
    following = (before.is_followed, before.has_suspicion) if before else (False, False)
    run.seen = Seen(ref, incarnation, state, fingerprint, in_flight, now, updated_at, *following)
    run.bookmarks = chosen.bookmarks


def _need(run: WatchedRun, chosen: Chosen, is_named: bool) -> Need:
    before, seen = run.saved, run.seen
    if run.is_from_audit:
        return Need.VERDICT
    if not before or run.is_waiting or _may_have_other_keys(before, seen, chosen):
        return Need.VERDICT if seen.is_followed else Need.KEYS
    is_touched = is_named or seen.updated_at != before.updated_at
    has_moved_on = seen.state != before.state or (is_touched and seen.state not in ACTIVE_RUN)
    return _need_to_follow(seen) if seen.is_followed and has_moved_on else Need.NOTHING


def _may_have_other_keys(before: Seen, seen: Seen, chosen: Chosen) -> bool:
    if seen.fingerprint != before.fingerprint:
        new_ids = chosen.new_ids.get(seen.ref.name, ())
        if not is_only_retries(before.fingerprint, seen.fingerprint, new_ids):
            return True
    has_ended = before.state in ACTIVE_RUN and seen.state not in ACTIVE_RUN
    return has_ended or may_have_expanded(before.in_flight, seen.in_flight)


def _need_to_follow(seen: Seen) -> Need:
    return Need.VERDICT if seen.has_suspicion else Need.UPDATE


def _make_due(run: WatchedRun, need: Need, chosen: Chosen) -> None:
    run.wait_for(need)
    chosen.due.append(run)


def _save_if_changed(run: WatchedRun, findings: Findings) -> None:
    if WORTH_SAVING(run.seen) != WORTH_SAVING(run.saved):
        save_run(findings, run.seen)


def _leave_to_audits(run: WatchedRun, findings: Findings) -> None:
    run.settle()
    if run.saved:
        save_run(findings, run.saved._replace(state=run.seen.state, in_flight=""))


def _is_deleted(before: Seen | None, now: Glance | None) -> bool:
    if before is None:
        return False
    return now is None or (now.ref, now.incarnation) != (before.ref, before.incarnation)


def _forget(
    source: Source,
    chosen: Chosen,
    deleted: Sequence[WatchedRun],
    glances: Mapping[int, Glance],
    close: Close,
) -> Iterator[Findings]:
    check_database(source, chosen.bookmarks)
    last_seen = {run: run.saved for run in deleted if run.saved}
    dags = runs.known_dags(source, {seen.ref.dag_id for seen in last_seen.values()})
    findings = Findings(rests_on_absence=True)
    for run, seen in last_seen.items():
        namesake = glances.get(run.id)
        removal = Removal.RUN_DELETED if seen.ref.dag_id in dags else Removal.DAG_DELETED
        if not seen.is_followed:
            findings.absorb(forgotten(seen, removal))
        elif namesake is None:
            run.seen, run.removal = seen, removal
            _make_due(run, Need.CLOSING, chosen)
        elif namesake.ref == seen.ref:
            # Before Airflow 3.2 a clear looks the same as a namesake, so let the rows decide.
            discard_rows(findings, seen._replace(incarnation=namesake.incarnation))
        else:
            yield from close(seen, removal)  # At once, as another run has its id.
    yield findings


def _compare_stamps(source: Source, chosen: Chosen, in_turn: Iterable[WatchedRun]) -> Findings:
    """A run with incidents, and no new loss, is read again only if its stamp has changed."""
    now = utc_now()
    outdated: list[WatchedRun] = []
    ready: list[WatchedRun] = []
    for run in in_turn:
        if run.stamp_valid_until is None or run.stamp_valid_until <= now:
            outdated.append(run)
            continue
        run.turns_passed += 1
        if run.turns_passed * STAMPED_ROWS_PER_TURN >= run.seen.row_count:
            (outdated if run.stamp is None else ready).append(run)
    stamped, rows = [], 0
    for run in sorted(ready, key=lambda each: -each.turns_passed):
        if rows < ROWS_PER_PIECE:
            stamped.append(run)
            rows += run.seen.row_count
    stamps, findings = stamps_of(source, stamped), Findings()
    for run in stamped:
        run.turns_passed = 0
        if stamps.get(run.id) != run.stamp:
            outdated.append(run)
        elif not run.seen.is_live:
            save_run(findings, run.seen)  # Its pauses count from when it was last seen.
    for run in outdated:
        _make_due(run, _need_to_follow(run.seen), chosen)
    return findings


def stamps_of(source: Source, watched: Iterable[WatchedRun]) -> dict[int, str]:
    """A run that is too large for one query has none, and is read in pieces instead."""
    ids = [run.id for run in watched if run.seen.row_count <= ROWS_PER_PIECE]
    try:
        return runs.read_stamps(source, ids) if ids else {}
    except OverLimitError:
        return {}
