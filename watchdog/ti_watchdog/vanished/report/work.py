"""What became of a lost row's work, once the row is back."""

from typing import NamedTuple

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import FAILED, FINISHED, HAS_RUN, NO_STATE, Key, Row, Run
from ti_watchdog.vanished.plan.graph import RowGraph
from ti_watchdog.vanished.terms import Work

# A cleared row keeps its old start date until it runs again.
HAS_STARTED = HAS_RUN - {"scheduled", "queued"}


class WorkState(NamedTuple):
    work: Work
    not_rerun: tuple[str, ...]
    """Tasks downstream that went on without the row, and have not been cleared since."""
    to_redo: frozenset[Key]
    """The rows that will not come right by themselves."""


def work_of(case: Case, key: Key, had_finished: bool = False) -> WorkState:
    """If the lost row `had_finished`, its children had its results, and only its rerun counts."""
    graph, run, rows = RowGraph(case), case.run, case.rows
    own, below = graph.standing_for(key), graph.dependants(() if had_finished else [key])
    is_over = all(rows[each].state in FINISHED for each in own)
    ended = max((rows[each].ended for each in own), default="") if is_over else None
    undone = {each for each in own if _is_given_up(rows[each], run)}
    if had_finished:
        undone = {each for each in undone if rows[each].state == "failed"}
        is_over = is_over or not run.is_active
    too_early = {each for each in below if _went_on_without(rows[each], ended, run)}
    left_waiting = set() if run.is_active else set(filter(graph.waits, below))
    failed = {each for each in below if rows[each].state in FAILED}
    if undone:
        work = Work.FAILED
    elif not is_over:
        work = Work.RUNNING
    elif too_early or left_waiting:
        work = Work.CHILDREN_NOT_RERUN
    elif failed:
        work = Work.FAILED
    else:
        work = Work.DONE if all(rows[each].state in FINISHED for each in below) else Work.RUNNING
    not_rerun = tuple(sorted({each.task_id for each in too_early}))
    return WorkState(work, not_rerun, frozenset(undone | too_early | left_waiting | failed))


def _is_given_up(row: Row, run: Run) -> bool:
    """Marking a run failed skips the rows that wait."""
    return (
        row.state in FAILED
        or (row.state == "skipped" and run.state == "failed")
        or (row.state == NO_STATE and not run.is_active)
    )


def _went_on_without(child: Row, parent_ended: str | None, run: Run) -> bool:
    """`parent_ended` is None while it works. Every server writes times so that they sort."""
    is_early = parent_ended is None or "" < child.started < parent_ended
    if child.state == "skipped":
        # Another parent can skip it at any time, so it counts only if it predates the restart.
        restarted, skipped = run.start_date, child.end_date
        return is_early and (restarted is None or (skipped is not None and skipped < restarted))
    return is_early and child.state in HAS_STARTED
