"""Whether a mended run would get its turn, or would queue for ever behind runs that wait for it."""

from collections.abc import Iterator, Sequence, Set

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.plan.refusals import BY_HAND
from ti_watchdog.vanished.plan.steps import (
    AwaitEnd,
    CannotPlanError,
    Clear,
    MarkRun,
    Step,
    StepAside,
    named,
    restarts,
)


def make_room(case: Case, affected: Set[str], steps: Sequence[Step]) -> Iterator[Step]:
    """`affected` are the tasks that will be unfinished once the `steps` have been taken."""
    keeps_its_slot = case.run.state == "running" and not {AwaitEnd(), MarkRun("failed")} & {*steps}
    if keeps_its_slot or not (restarts(steps) or case.run.state == "queued"):
        return
    backfill, rivals = case.surroundings.backfill, case.surroundings.rivals or ()
    if backfill and backfill.is_paused and steps:
        remedy = (
            f"That backfill has ended, so Airflow refuses to unpause it. {BY_HAND}"
            if backfill.is_completed
            else "Unpause that backfill, and then recover the run."
        )
        raise CannotPlanError(
            f"The run belongs to backfill {backfill.id}, which is paused or was cancelled, "
            f"so it would stay queued. {remedy}"
        )
    limit = (backfill or case.dag).max_active_runs
    running = [rival for rival in rivals if rival.is_running]
    held_up = _held_up_by(case, affected)
    blockers = [rival for rival in running if rival.waiting & held_up]
    in_line = [rival for rival in rivals if not rival.is_running and rival.waiting & held_up]
    # Airflow starts a run that is new or cleared before any other, whatever their dates.
    is_cleared = any(isinstance(step, Clear) and step.requeues for step in steps)
    ahead = len(running) + (0 if is_cleared else len(in_line))
    if limit is None or ahead < limit or len(blockers) + len(in_line) < limit:
        return
    if in_line or len(blockers) > limit or blockers[-1].is_at_work:
        if not steps:
            return
        waiting = named([rival.ref.run_id for rival in (*blockers, *in_line)])
        remedy = (
            "Raise max_active_runs until all those runs fit beside it"
            if in_line or len(blockers) > limit
            else "Let that run come to its wait"
        )
        raise CannotPlanError(
            f"The run would queue for ever: max_active_runs is {limit}, and {waiting} would hold "
            f"the slots while waiting for it through depends_on_past. {remedy}, then recover it."
        )
    yield StepAside(blockers[-1].ref)


def _held_up_by(case: Case, affected: Set[str]) -> set[str]:
    """The tasks that a later run cannot start before this run has finished the `affected` ones."""
    tasks = case.tasks
    return {
        name
        for name, task in tasks.items()
        if (task.depends_on_past and name in affected)
        or (task.waits_for_downstream and not affected.isdisjoint(task.downstream))
    }
