"""A poll's second step: what each of the chosen runs needs.

A glance costs a fingerprint, which comes from an index. Few runs need any more than that.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from ti_watchdog.checks import Findings
from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.batches import Batches
from ti_watchdog.metadb.dag_runs import ACTIVE_RUN, UNMAPPED
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import iso, utc_now
from ti_watchdog.vanished.detect.memory import first_indexes, is_only_retries
from ti_watchdog.vanished.evidence import Removal
from ti_watchdog.vanished.read import runs
from ti_watchdog.vanished.read.bookmarks import check_database, check_run
from ti_watchdog.vanished.read.rows import ROWS_PER_PIECE, why_unread
from ti_watchdog.vanished.read.runs import Glance
from ti_watchdog.vanished.watch.choose import ROWS_PER_GLANCE, Chosen
from ti_watchdog.vanished.watch.handover import forgotten
from ti_watchdog.vanished.watch.run import (
    ENDED_RUN_WATCH,
    Ended,
    Need,
    Seen,
    WatchedRun,
    Watchlist,
    discard_ended,
    discard_rows,
    save_ended,
    save_run,
)

# A stamp reads each row of its run, so a larger run lets turns pass.
STAMPED_ROWS_PER_TURN = 2000
# A run's dates move at each loop of the scheduler.
WORTH_SAVING = attrgetter("state", "fingerprint", "in_flight")

Close = Callable[[Seen, Removal], Iterator[Findings]]
"""Resolves the incidents of a deleted run, and forgets it."""


def glance(
    source: Source, watchlist: Watchlist, chosen: Chosen, close: Close
) -> Iterator[Findings]:
    """Gives each run its need. The findings save what was seen of those that need nothing."""
    now, in_turn = iso(source.now), []
    let_go_before = iso(source.now - ENDED_RUN_WATCH)
    sized = ((run, run.last_row_count) for run in chosen.runs)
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
            if run.id not in glances:
                run.is_named = run.has_logged_a_new_row = False
                discard_ended(findings, run.id)
                continue
            _note(run, glances[run.id], chosen, now)
            need = _need(run, watchlist, chosen)
            run.is_named = run.has_logged_a_new_row = False
            if run.is_hopeless and not run.seen.is_live:
                _leave_to_audits(run, findings)
            elif need is not Need.NOTHING:
                _make_due(run, need, chosen)
            elif run.saved:
                _save_if_changed(run, findings)
                if run.id in chosen.followed_closely:
                    in_turn.append(run)
                else:
                    run.settle()
            elif run.ended and run.ended.seen_at < let_go_before:
                discard_ended(findings, run.id)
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


def _need(run: WatchedRun, watchlist: Watchlist, chosen: Chosen) -> Need:
    before, seen = run.saved, run.seen
    if run.is_from_audit:
        return Need.VERDICT
    if not before:
        ended = None if run.is_wanted or seen.is_live else run.ended
        return Need.NOTHING if ended and ended.fingerprint == seen.fingerprint else Need.SCREENING
    if seen.row_count < before.row_count:
        return Need.VERDICT
    if run.is_waiting or run.has_logged_a_new_row or before.is_unfinished:
        return Need.VERDICT if seen.is_followed else Need.SCREENING
    if _may_have_other_keys(before, seen, chosen) or _has_expanded(run, before, watchlist):
        return Need.VERDICT if seen.is_followed else Need.KEYS
    is_touched = run.is_named or seen.updated_at != before.updated_at
    has_moved_on = seen.state != before.state or (is_touched and seen.state not in ACTIVE_RUN)
    return _need_to_follow(seen) if seen.is_followed and has_moved_on else Need.NOTHING


def _may_have_other_keys(before: Seen, seen: Seen, chosen: Chosen) -> bool:
    if seen.fingerprint != before.fingerprint:
        new_ids = chosen.new_ids.get(seen.ref.name, ())
        if not is_only_retries(before.fingerprint, seen.fingerprint, new_ids):
            return True
    return before.state in ACTIVE_RUN and seen.state not in ACTIVE_RUN


def _has_expanded(run: WatchedRun, before: Seen, watchlist: Watchlist) -> bool:
    """Index 0 keeps its placeholder's id, so with the others lost no fingerprint changes."""
    if run.seen.in_flight == before.in_flight or not (now := first_indexes(run.seen.in_flight)):
        return False
    return any(
        iteration or watchlist.highest_indexes(run).get(task_id, UNMAPPED) == UNMAPPED
        for task_id, iteration in now - first_indexes(before.in_flight)
    )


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
    save_ended(findings, run.id, Ended(run.seen.fingerprint, run.seen.seen_at))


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
