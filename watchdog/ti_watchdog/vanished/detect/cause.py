"""What removed a lost row, from its residue."""

from datetime import datetime, timedelta

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.terms import Cause

# A clean-up that began longer than this before a loss is not taken for its cause.
CLEAN_UP_REACH = timedelta(hours=1)


def find_cause(case: Case, key: Key) -> Cause:
    deferred_at = _deferred_since(case, key)
    if deferred_at is None:
        return Cause.UNKNOWN
    trigger_id, first_trigger = case.lost_trigger(key), case.traces.first_trigger
    lost_by = case.now if case.remembered(key) else case.run.ended_at
    # `db clean` takes triggers by age, so it would have taken any older one too.
    if lost_by is None or (trigger_id and first_trigger and first_trigger < trigger_id):
        return Cause.TRIGGER_CASCADE
    since = max(deferred_at, lost_by - CLEAN_UP_REACH)
    is_cleaned = any(since <= at <= lost_by for at in case.traces.clean_ups)
    return Cause.DB_CLEAN_CASCADE if is_cleaned else Cause.TRIGGER_CASCADE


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
