"""Airflow's deliberate deletes, `db clean` among them: does one of them account for this row?"""

from collections.abc import Iterable
from datetime import datetime, timedelta

from ti_watchdog.metadb.dag_runs import NO_STATE, UNMAPPED
from ti_watchdog.metadb.schema import Release
from ti_watchdog.vanished.detect.case import STARTS_EARLY, Case
from ti_watchdog.vanished.detect.expected import Doubt, Excuse, Unjudged
from ti_watchdog.vanished.evidence import Removal
from ti_watchdog.vanished.model import (
    CLEAN_UP_DURATION,
    DAG_DELETES,
    UI_ROW_DELETES,
    UI_RUN_DELETE,
    Key,
    Operation,
    Row,
)

# A request is logged before it is carried out.
REQUEST_LEAD = timedelta(seconds=30)
SAME_REQUEST = timedelta(seconds=2)
# A delete that names no row is taken for this one's only if we saw the row this recently.
RECENT_SIGHTING = timedelta(minutes=2)

UNNAMED_DELETE = Doubt("Someone deleted task instances in the UI; the log does not say which.")
LEFT_THE_DAG = Doubt("The task has left the DAG, so Airflow 2's SLA check may have deleted it.")
IN_FLIGHT = Doubt("An ordinary removal could account for it, but the row was last seen in flight.")

OLD_RUN = timedelta(days=1)
# Clearing a long history can take hours, and with `--skip-archive` nothing shows that it goes on.
HISTORY, LONG_CLEAN_UP_DURATION = timedelta(days=7), timedelta(hours=6)
WITH_BATCHES = Release((3, 1, 0), None)
# `--dag-ids` and `--exclude-dag-ids`. Whether they were given is not readable either.
WITH_DAG_FILTER = Release((3, 2, 0), None)

MAYBE_CLEANED = Doubt("A clean-up ran after the run ended, and may have reached this row.")
ONLY_IF_FILTERED = Doubt(
    "A clean-up ran after the run ended, but it left this row's events and older rows of other "
    "DAGs. It took this row only if it was limited to some DAGs and tables."
)
BEFORE_A_CLEAR = Doubt("A clean-up ran before the run was cleared, and may have reached this row.")
CLEANING = Doubt("A clean-up had just begun, and may have been about to delete this old run.")
IN_BATCHES = Doubt("A clean-up may still have been at work; its batches take rows in no set order.")
AGED_OUT = Unjudged("rows are missing, and it is older than the oldest entry of the log")


def find_excuse(case: Case, key: Key) -> Excuse:
    excuses = [_superseded(case, key), _no_longer_mapped(case, key)]
    cleaned = _db_clean_excuse(case, key)
    excuses.append(_unless_in_flight(case, key, cleaned) if case.remembered(key) else cleaned)
    # Those may have come before an upgrade, unless a poll has seen the row since.
    if case.is_airflow_2 or (case.run.began_on_airflow_2 and not case.remembered(key)):
        for find in (_task_removed, _subdag_deleted, _ui_delete):
            excuses.append(_unless_in_flight(case, key, find(case, key)))
    found = [excuse for excuse in excuses if excuse]
    return min(found, key=lambda excuse: not isinstance(excuse, Removal), default=None)


def _unless_in_flight(case: Case, key: Key, excuse: Excuse) -> Excuse:
    """Nothing ties these removals to one row, and a real loss takes a row that is in flight."""
    return IN_FLIGHT if isinstance(excuse, Removal) and case.was_in_flight(key) else excuse


def _superseded(case: Case, key: Key) -> Excuse:
    if not case.archived:
        return None
    tries = case.archived.get(key)
    if tries is None and key.map_index == UNMAPPED:
        tries = case.archived.get(key._replace(map_index=0))
    superseded = [each for each in tries or () if each.is_superseded]
    if not superseded or not tries:
        return None
    # The row that took a superseded one's place can be lost like any other.
    if row := case.remembered(key):
        return Removal.SUPERSEDED if any(each.id_tail == row.id_tail for each in tries) else None
    archived_at = max(each.archived_at or case.now for each in superseded)
    ran_since = any(e.name == "running" and e.at > archived_at for e in case.events_of(key))
    return None if ran_since else Removal.SUPERSEDED


def _no_longer_mapped(case: Case, key: Key) -> Excuse:
    """Airflow 3.4 then makes index 0 the task's plain row, and marks the other indexes removed."""
    is_renamed = key.map_index == 0 and key._replace(map_index=UNMAPPED) in case.rows
    forms = (version.structure.tasks.get(key.task_id) for version in case.structure.versions)
    is_plain = any(task and not task.is_mapped for task in forms)
    return Removal.EXPANSION if is_renamed and is_plain and case.archived is not None else None


def _task_removed(case: Case, key: Key) -> Excuse:
    """The SLA check deletes the unsuccessful rows of tasks that have left the DAG."""
    if not case.structure.current or case.task(key.task_id) or case.lost_trigger(key):
        return None
    if row := case.remembered(key):
        return None if row.state == "success" else Removal.TASK_REMOVED
    last_events = {event.name for event in case.events_of(key)[-1:]}
    if "success" in last_events and case.has_no_known_clear(key):
        return None
    return LEFT_THE_DAG if last_events & {"running", "deferred"} else Removal.TASK_REMOVED


def _subdag_deleted(case: Case, key: Key) -> Excuse:
    subdag_id = f"{case.run.ref.dag_id}.{key.task_id}"
    task = case.task(key.task_id)
    is_logged = any(
        each.name in DAG_DELETES and each.dag_id == subdag_id for each in _deletes_since(case, key)
    )
    # Airflow 2.7 does not log a delete through its REST API.
    is_gone = task and task.is_subdag and subdag_id not in case.traces.subdags_with_run
    return Removal.SUBDAG_DELETED if is_logged or is_gone else None


def _ui_delete(case: Case, key: Key) -> Excuse:
    deletes = _deletes_since(case, key)
    of_runs = [each.at for each in deletes if each.name == UI_RUN_DELETE]
    matching = [
        each
        for each in deletes
        if each.name in UI_ROW_DELETES
        and each.dag_id in (None, case.run.ref.dag_id)
        and each.run_id in (None, case.run.ref.run_id)
        and each.task_id in (None, key.task_id)
        and not any(abs(each.at - at) <= SAME_REQUEST for at in of_runs)
    ]
    if not matching:
        return None
    seen_at = case.seen_at(key)
    if any(each.task_id for each in matching) or (seen_at and case.now - seen_at < RECENT_SIGHTING):
        return Removal.UI_DELETE
    return UNNAMED_DELETE


def _deletes_since(case: Case, key: Key) -> list[Operation]:
    """Those that were asked for while the row may still have been there."""
    last_event = [event.at for event in case.events_of(key)[-1:]]
    since = max(_gone_after(case, key) or case.born_at, *last_event, case.born_at) - REQUEST_LEAD
    return [each for each in case.traces.deletes if each.at >= since]


def _gone_after(case: Case, key: Key) -> datetime | None:
    """An index that no poll has seen was made after the last poll that saw its placeholder."""
    return case.seen_at(key) or case.seen_at(key._replace(map_index=UNMAPPED))


def _db_clean_excuse(case: Case, key: Key) -> Excuse:
    """It deletes every row that started before its cut-off, which is not readable."""
    ended_at = case.run.ended_at
    excuse = _since_the_end(case, key, ended_at) if ended_at else _while_active(case, key)
    return excuse or _before_the_last_clear(case, key) or _between_batches(case, key)


def doubt_of_a_new_id(case: Case, key: Key) -> Doubt | None:
    """Between two polls a clean-up can take a row, and a clear have it made anew."""
    seen_at = case.seen_at(key) or case.born_after
    return BEFORE_A_CLEAR if _was_cleaned_and_cleared_since(case, seen_at) else None


def _was_cleaned_and_cleared_since(case: Case, moment: datetime) -> bool:
    return any(moment < at < (case.run.queued_at or case.born_at) for at in case.traces.clean_ups)


def _before_the_last_clear(case: Case, key: Key) -> Excuse:
    """The run may have been at rest then. It may need the row now, so that is only a doubt."""
    sightings = [case.born_after, *(event.at for event in case.events_of(key)[-1:])]
    if seen_at := _gone_after(case, key):
        sightings.append(seen_at)
    if not _was_cleaned_and_cleared_since(case, max(sightings)):
        return None
    may_be_halfway = case.release.overlaps(WITH_BATCHES) and _clean_ups_at_work(case)
    return BEFORE_A_CLEAR if may_be_halfway or not _earlier_row_survives(case, key) else None


def _between_batches(case: Case, key: Key) -> Excuse:
    """Until the last batch is done, an older row that survives proves nothing."""
    if not case.release.overlaps(WITH_BATCHES) or case.lost_trigger(key):
        return None
    was_waiting = case.ended_deferred(key) and not _was_marked_since(case, key)
    if was_waiting and (case.run.is_active or case.remembered(key)):
        return None
    ended_at = case.run.ended_at
    if ended_at and any(row.state == NO_STATE and not row.started for row in _children(case, key)):
        return None  # The run ended while the child waited for this row, so it was gone by then.
    began = _clean_ups_at_work(case)
    if case.traces.has_fresh_batch or _has_just_lost_its_log(case):
        began.append(case.now)
    is_in_reach = any((ended_at and ended_at < at) or at - case.born_at > OLD_RUN for at in began)
    return IN_BATCHES if is_in_reach else None


def _clean_ups_at_work(case: Case) -> list[datetime]:
    is_history = case.now - (case.run.ended_at or case.born_at) > HISTORY
    duration = LONG_CLEAN_UP_DURATION if is_history else CLEAN_UP_DURATION
    return [at for at in case.traces.clean_ups if case.now - at < duration]


def _has_just_lost_its_log(case: Case) -> bool:
    """With a cut-off in the future, a clean-up takes the whole log, its own entry included."""
    if case.traces.first_log_entry is None:
        return case.logs_task_events and case.first_start is not None
    return _is_log_pruned(
        case, max(case.run.ended_at or case.born_at, case.now - CLEAN_UP_DURATION)
    )


def _while_active(case: Case, key: Key) -> Excuse:
    """`db clean` commits a run's rows before the run itself."""
    is_cleaning = any(at - case.born_at > OLD_RUN for at in _clean_ups_at_work(case))
    if not is_cleaning or case.lost_trigger(key) or _earlier_row_survives(case, key):
        return None
    return None if case.ended_deferred(key) and _needs_two_filters(case, key) else CLEANING


def _since_the_end(case: Case, key: Key, ended_at: datetime) -> Excuse:
    is_logged = any(at > ended_at for at in case.traces.clean_ups)
    if not (is_logged or _has_aged_out(case, ended_at)) or _earlier_row_survives(case, key):
        return None
    if not is_logged:
        return MAYBE_CLEANED if case.remembered(key) else AGED_OUT
    is_unlikely = _needs_two_filters(case, key)
    if case.ended_deferred(key) and not _was_marked_since(case, key):
        has_timeout = case.structure.current and case.structure.current.timeout
        child_never_ran = any(child.state == NO_STATE for child in _children(case, key))
        is_lost = child_never_ran or (is_unlikely and not has_timeout)
        return None if is_lost else MAYBE_CLEANED
    if is_unlikely:
        return ONLY_IF_FILTERED
    return Removal.DB_CLEAN if _started_before_survivors(case, key) else MAYBE_CLEANED


def _was_marked_since(case: Case, key: Key) -> bool:
    return case.marked_at.get(key.task_id, case.born_at) > case.events_of(key)[-1].at


def _has_aged_out(case: Case, ended_at: datetime) -> bool:
    """The log would show no clean-up even if there was one."""
    if case.traces.first_log_entry is None:
        return not case.rows and case.now - ended_at > OLD_RUN
    return _is_log_pruned(case, ended_at)


def _is_log_pruned(case: Case, moment: datetime) -> bool:
    first = case.traces.first_log_entry
    return first is not None and first.id > 1 and first.at is not None and first.at > moment


def _earlier_row_survives(case: Case, key: Key) -> bool:
    """Among the DAGs that the clean-up must have covered to take this row."""
    survivors = [case.first_start, case.traces.earlier_runs_started]
    started_after = _started_after(case, key)
    if not case.release.overlaps(WITH_DAG_FILTER):
        survivors.append(case.traces.other_dags_started)
    elif not case.ended_deferred(key):
        started_after = case.born_after  # This DAG's log alone may have been pruned.
    return _earlier_parent_survives(case, key) or any(s and s < started_after for s in survivors)


def _needs_two_filters(case: Case, key: Key) -> bool:
    """A clean-up with a DAG filter spares other DAGs' rows, but prunes this DAG's log too."""
    elsewhere = case.traces.other_dags_started
    return bool(elsewhere and _logged_start(case, key) and elsewhere < _started_after(case, key))


def _started_after(case: Case, key: Key) -> datetime:
    """With the earliest events out of reach, the first `running` may be a resumption."""
    is_dated_by_a_row = case.born_at != case.run.born_at
    if _is_log_pruned(case, case.born_after) or is_dated_by_a_row or case.log_unread_until:
        return case.born_after
    return _logged_start(case, key) or case.born_after


def _earlier_parent_survives(case: Case, key: Key) -> bool:
    """A parent starts before its child, unless it ran again, was made anew, or was passed over."""
    task = case.task(key.task_id)
    is_in_order = len(case.structure.versions) == 1 and not (key.iteration or case.run.was_cleared)
    if not task or not is_in_order or task.trigger_rule in STARTS_EARLY:
        return False
    first_event = min((event.at for event in case.events_of(key)), default=case.now)
    survivors = {
        parent.task_id
        for parent in _rows_of(task.upstream)
        if (row := case.rows.get(parent)) and _ran_once_by(row, first_event)
    }
    if case.events_of(key):
        return bool(survivors)
    # It may have been skipped for one parent's sake, before the others began or were cleared.
    is_sure = survivors >= set(task.upstream) and not case.run.may_have_been_cleared
    return bool(survivors) and is_sure


def _ran_once_by(row: Row, moment: datetime) -> bool:
    """Rows that are skipped or marked get one time as start and end, and in no set order."""
    started = row.start_date
    return bool(started and started <= moment and started != row.end_date and row.try_number <= 1)


def _started_before_survivors(case: Case, key: Key) -> bool:
    if case.first_start is None or _is_log_pruned(case, case.born_after):
        return True
    if start := _logged_start(case, key):
        return start <= case.first_start
    task = case.task(key.task_id)
    if task is None:
        return False
    # Either a child is the oldest survivor, or the clean-up took the children too.
    children = [case.rows.get(child) for child in _rows_of(task.downstream)]
    return bool(children) and (
        not any(children) or any(row and row.start_date == case.first_start for row in children)
    )


def _children(case: Case, key: Key) -> Iterable[Row]:
    task = case.task(key.task_id)
    return filter(None, map(case.rows.get, _rows_of(task.downstream if task else ())))


def _logged_start(case: Case, key: Key) -> datetime | None:
    events = case.events_of(key)
    last_try = [event for event in events if event.try_number == events[-1].try_number]
    return last_try[0].at if last_try and last_try[0].name == "running" else None


def _rows_of(task_ids: Iterable[str]) -> list[Key]:
    """One row stands for a mapped task."""
    return [Key(task_id, index) for task_id in task_ids for index in (UNMAPPED, 0)]
