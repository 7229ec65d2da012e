"""Airflow's deliberate deletes: does one of them account for this row?"""

from datetime import datetime, timedelta
from typing import NamedTuple

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import NO_STATE, UNMAPPED, Key
from ti_watchdog.vanished.read.log import Operation
from ti_watchdog.vanished.read.traces import DAG_DELETES, UI_ROW_DELETES, UI_RUN_DELETE
from ti_watchdog.vanished.terms import Removal

# A request is logged before it is carried out.
REQUEST_LEAD = timedelta(seconds=30)
SAME_REQUEST = timedelta(seconds=2)
# A delete that names no row is taken for this one's only if we saw the row this recently.
RECENT_SIGHTING = timedelta(minutes=2)
# `db clean` commits a run's rows before the run itself.
CLEAN_UP_DURATION = timedelta(minutes=15)
OLD_RUN = timedelta(days=1)
STARTS_EARLY = ("always", "one_success", "one_failed", "one_done")


class Doubt(NamedTuple):
    """An ordinary removal can be neither shown nor ruled out."""

    reason: str


class Unjudged(NamedTuple):
    reason: str


Excuse = Removal | Doubt | Unjudged | None

UNNAMED_DELETE = Doubt("Someone deleted task instances in the UI; the log does not say which.")
MAYBE_CLEANED = Doubt("A clean-up ran after the run ended, and may have reached this row.")
CLEANING = Doubt("A clean-up has just begun, and may be about to delete this old run.")
AGED_OUT = Unjudged("rows are missing, and it is older than the oldest entry of the log")


def find_excuse(case: Case, key: Key) -> Excuse:
    excuses = [_superseded(case, key), _no_longer_mapped(case, key), _db_clean(case, key)]
    if case.is_airflow_2:
        excuses += [_task_removed(case, key), _subdag_deleted(case, key), _ui_delete(case, key)]
    found = [excuse for excuse in excuses if excuse]
    return min(found, key=lambda excuse: not isinstance(excuse, Removal), default=None)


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
    row = case.remembered(key)
    has_left = case.structure.current and not case.task(key.task_id)
    if has_left and not (row and row.state == "success") and not case.lost_trigger(key):
        return Removal.TASK_REMOVED
    return None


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
    seen_at = _seen_at(case, key)
    if any(each.task_id for each in matching) or (seen_at and case.now - seen_at < RECENT_SIGHTING):
        return Removal.UI_DELETE
    return UNNAMED_DELETE


def _deletes_since(case: Case, key: Key) -> list[Operation]:
    """Those that were asked for while the row may still have been there."""
    last_event = [event.at for event in case.events_of(key)[-1:]]
    since = max(_seen_at(case, key) or case.born_at, *last_event, case.born_at) - REQUEST_LEAD
    return [each for each in case.traces.deletes if each.at >= since]


def _seen_at(case: Case, key: Key) -> datetime | None:
    return case.recollection.seen_at if case.recollection and case.remembered(key) else None


def _db_clean(case: Case, key: Key) -> Excuse:
    """It deletes every row that started before its cut-off, which is not readable."""
    ended_at = case.run.ended_at
    if ended_at is None:
        is_cleaning = any(
            case.now - at < CLEAN_UP_DURATION and at - case.born_at > OLD_RUN
            for at in case.traces.clean_ups
        )
        is_spared = not is_cleaning or case.lost_trigger(key) or _earlier_row_survives(case, key)
        return None if is_spared else CLEANING
    is_logged = any(at > ended_at for at in case.traces.clean_ups)
    if not (is_logged or _has_aged_out(case, ended_at)) or _earlier_row_survives(case, key):
        return None
    if not is_logged:
        return MAYBE_CLEANED if case.remembered(key) else AGED_OUT
    if case.ended_deferred(key) and not _was_marked_since(case, key):
        return None if _child_never_ran(case, key) else MAYBE_CLEANED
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
    task = case.task(key.task_id)
    has_one_graph = len(case.structure.versions) == 1 and not key.iteration
    if task and has_one_graph and task.trigger_rule not in STARTS_EARLY:
        for parent in filter(None, map(case.rows.get, _rows_of(task.upstream))):
            # A parent starts after its child if it runs again, or if the child was forced.
            is_forced = any(e.at < (parent.start_date or case.now) for e in case.events_of(key))
            if parent.try_number <= 1 and not is_forced:
                return True
    started_after = case.born_after
    # In a pruned log the first `running` that is left may be a resumption.
    if (start := _logged_start(case, key)) and not _is_log_pruned(case, case.born_after):
        started_after = start
    survivors = (case.first_start, case.traces.earlier_runs_started)
    return any(start and start < started_after for start in survivors)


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


def _child_never_ran(case: Case, key: Key) -> bool:
    task = case.task(key.task_id)
    children = filter(None, map(case.rows.get, _rows_of(task.downstream if task else ())))
    return any(child.state == NO_STATE for child in children)


def _logged_start(case: Case, key: Key) -> datetime | None:
    events = case.events_of(key)
    last_try = [event for event in events if event.try_number == events[-1].try_number]
    return last_try[0].at if last_try and last_try[0].name == "running" else None


def _rows_of(task_ids: tuple[str, ...]) -> list[Key]:
    """One row stands for a mapped task."""
    return [Key(task_id, index) for task_id in task_ids for index in (UNMAPPED, 0)]
