"""What removed a lost row, from its residue."""

from datetime import datetime, timedelta
from typing import NamedTuple

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.terms import Cause

# A clean-up that began longer than this before a loss is at most a possible cause.
CLEAN_UP_REACH = timedelta(hours=1)


class Causes(NamedTuple):
    likely: Cause
    possible_clean_up: datetime | None = None
    """When a `db clean` began that may have deleted the trigger instead."""


def find_causes(case: Case, key: Key) -> Causes:
    deferred_at = _deferred_since(case, key)
    if deferred_at is None:
        return Causes(Cause.UNKNOWN)
    since, lost_by = deferred_at, case.run.ended_at
    if seen_at := case.seen_at(key):
        since, lost_by = max(since, seen_at - CLEAN_UP_REACH), case.now
    clean_ups = [at for at in case.traces.clean_ups if since <= at <= (lost_by or case.now)]
    if not clean_ups or _older_trigger_survives(case, key, deferred_at):
        return Causes(Cause.TRIGGER_CASCADE)
    if lost_by and lost_by - max(clean_ups) <= CLEAN_UP_REACH:
        return Causes(Cause.DB_CLEAN_CASCADE)
    # Nothing dates the loss: it came with the deferral, or with the clean-up.
    return Causes(Cause.TRIGGER_CASCADE, max(clean_ups))


def _older_trigger_survives(case: Case, key: Key, deferred_at: datetime) -> bool:
    """`db clean` takes triggers by age, in every DAG, so it would have taken that one too."""
    if (first := case.traces.first_trigger) is None:
        return False
    if trigger_id := case.lost_trigger(key):
        return first.id < trigger_id
    return first.at is not None and first.at < deferred_at


def _deferred_since(case: Case, key: Key) -> datetime | None:
    """The earliest that its last deferral can have begun. None if it did not go with a trigger."""
    row = case.remembered(key)
    if row and row.trigger_id in case.traces.surviving_triggers:
        return None
    events = list(case.events_of(key))
    while key in case.rows and events and events[-1].name != "deferred":
        events.pop()  # These are the new row's.
    if events and events[-1].name == "deferred":
        return events[-1].at
    # Some releases log `running` and the final state, but no deferral.
    has_ended = bool(events) and events[-1].name != "running"
    return case.born_at if case.lost_trigger(key) and not has_ended else None
