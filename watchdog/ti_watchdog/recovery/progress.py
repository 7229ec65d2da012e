"""What a look says about a run that is being recovered, and what became of it in the end."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple

from ti_watchdog.incident import Work
from ti_watchdog.metadb.dag_runs import FINISHED, NO_STATE
from ti_watchdog.recovery.damaged_run import Look
from ti_watchdog.recovery.survey import Found
from ti_watchdog.vanished.detect.judge import lacks_row
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.curl import EXECUTOR_LAG_SECONDS
from ti_watchdog.vanished.plan.planner import unrelated_failures
from ti_watchdog.vanished.plan.steps import (
    Clear,
    CreateRows,
    MarkRow,
    MarkRun,
    Pause,
    Unpause,
    Why,
    Write,
    is_covered,
    named,
    named_with,
)
from ti_watchdog.vanished.report.work import all_to_redo

# Tasks that were already queued still run in a paused DAG.
AT_REST = timedelta(seconds=10)


class Result(StrEnum):
    RECOVERED = "recovered"
    """The lost work, and what depended on it, are done, and the run has not failed."""
    RUNNING = "running"
    FAILED = "failed"
    REFUSED = "refused"
    """Nothing was sent."""
    NOTHING_TO_DO = "nothing_to_do"


class Ending(NamedTuple):
    result: Result
    detail: str | None = None
    is_api_error: bool = False
    is_final: bool = False
    """The loss is mended, whatever else is wrong with the run."""

    @property
    def leaves_work(self) -> bool:
        return self.result not in (Result.RECOVERED, Result.NOTHING_TO_DO)


def cools_down_at(look: Look) -> datetime | None:
    """From when no late report on an earlier try can fail the rows that the plan starts."""
    case, announced = look.case, look.plan.announced
    ends = (row.end_date for key, row in case.rows.items() if is_covered(key, announced))
    events = (event.at for key in look.lost for event in case.events_of(key)[-1:])
    # Where the log has no events, the run's end is the latest that a row can have been lost.
    latest = max(filter(None, (*ends, *events, case.run.end_date)), default=None)
    return latest and min(latest, case.now) + timedelta(seconds=EXECUTOR_LAG_SECONDS)


def has_rows(look: Look, keys: Iterable[Key]) -> bool:
    return not any(lacks_row(key, look.case.indexes) for key in keys)


def has_failed_since(look: Look, moment: datetime) -> bool:
    """Or has started and been lost once more."""
    rows = (look.case.rows[key] for key in all_to_redo(look.back.values()))
    tries = filter(None, map(look.case.surroundings.last_tries.get, look.lost))
    return any(row.state == "failed" and (row.end_date or moment) > moment for row in rows) or any(
        (each.deferred_at or each.started_at) > moment for each in tries
    )


def shows_effect(step: Write, before: Look, now: Look) -> bool:
    """For the steps whose effect lies in rows that nothing else moves on."""
    match step:
        case CreateRows() | MarkRun("success") | MarkRow(why=Why.TO_CREATE_ROWS):
            holes = (key for key in before.lost if (key.task_id, 0) not in before.case.indexes)
            return has_rows(now, holes)
        case Pause() | Unpause():
            return now.case.dag.is_paused == isinstance(step, Pause)
        case MarkRow(key) if step.is_owed:
            return key not in now.damage.owed
        case Clear() if now.case.dag.is_paused and step.requeues:
            return now.case.run.is_active
        case Clear(targets, requeues=False) if not now.case.run.is_active:
            cleared = set(targets)
            return all(
                row.state == NO_STATE or before.case.run.end_date != now.case.run.end_date
                for key, row in now.case.rows.items()
                if is_covered(key, cleared)
            )
    return True


def ending_of(look: Look, found: Found, is_time_up: bool) -> Ending | None:
    """None while it is worth waiting."""
    case, reruns = look.case, set(found.plan.reruns)
    is_stopped = not case.run.is_active
    # A run that was at work before goes on with tasks that are none of our business.
    is_ours_done = found.is_active and all(
        row.state in FINISHED for key, row in case.rows.items() if is_covered(key, reruns)
    )
    is_held = case.dag.is_paused or case.dag.is_stale
    if look.is_settled and (is_stopped or is_ours_done or is_time_up or is_held):
        return _settled_ending(look)
    moved_at = max(filter(None, (case.newest_update, case.run.updated_at)), default=case.now)
    if not (is_stopped or is_time_up or (is_held and case.now - moved_at > AT_REST)):
        return None
    if why := _why_failed(look, is_stopped):
        return Ending(Result.FAILED, why)
    return Ending(Result.RUNNING, "Its DAG is paused, or its file is gone." if is_held else None)


def _settled_ending(look: Look) -> Ending:
    run, failed = look.case.run, unrelated_failures(look.case, set())
    if run.state == "failed" or (failed and run.is_active):
        why = f"{named_with(failed, 'has', 'have')} failed" if failed else "the run is failed"
        detail = (
            f"The lost work is done, but {why}, which no recovery mends. "
            "Look into that, and clear it in Airflow."
        )
        return Ending(Result.FAILED, detail, is_final=True)
    return Ending(Result.RECOVERED)


def scheduler_beats(look: Look) -> dict[int, datetime]:
    """A scheduler writes its heartbeat between two loops."""
    schedulers = (job for job in look.case.jobs if job.component == "scheduler")
    return {job.id: look.case.now - timedelta(seconds=job.heartbeat_age) for job in schedulers}


def _why_failed(look: Look, is_stopped: bool) -> str | None:
    rows = look.case.rows
    to_redo = all_to_redo(look.back.values())
    if failed := [key for key in to_redo if rows[key].state == "failed"]:
        return f"{named(failed)} failed. Mend the cause, and recover the run again."
    if look.lost and is_stopped:
        return f"The run has ended, and still lacks {named(look.lost)}. Recover it again."
    if is_stopped or any(
        state.work is not Work.RUNNING for state in look.back.values() if state.to_redo
    ):
        have = named_with(to_redo | look.only_marked, "has", "have")
        return f"{have} yet to run. Recover the run again."
    return None
