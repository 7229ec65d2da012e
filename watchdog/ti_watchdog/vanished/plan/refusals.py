"""How each release gives a task its row back, and the runs for which no safe steps exist."""

from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum, auto

from ti_watchdog.metadb.dag_runs import ACTIVE_RUN, UNMAPPED
from ti_watchdog.metadb.structure import Task, ancestors, descendants
from ti_watchdog.vanished.detect.case import STARTS_EARLY, Case, TriggeredRun
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.graph import RowGraph
from ti_watchdog.vanished.plan.steps import (
    AwaitEnd,
    CannotPlanError,
    Clear,
    Decision,
    MarkRun,
    Step,
    StepAside,
    named,
    restarts,
)

NEW_RUN = "Start a new run of the DAG with the same configuration, and leave this one as it is."
NEEDS_A_CHANGE = (
    "Airflow 3.0 creates a missing task's row only when the DAG has a new version. "
    "Publish a changed DAG, wait until Airflow shows the new version, and then use "
    "`ti-watchdog recover`. A new description is change enough. "
    "Look the lost task's job up first: in every run that is still active, "
    "the new version starts that task again without asking."
)

BY_HAND = "Start a new run of the DAG, or mend this one by hand."
PAUSE_IT_YOURSELF = (
    "Pause the DAG yourself at a time when that does no harm, recover the run, and unpause it."
)
STARTS_AT_ONCE = "Airflow starts such a row in the moment that it creates it."
MARK_STARTS_TOO_SOON = (
    "A mark would start a failed task before the lost index of its mapped group is back. "
    f"Give --rerun in place of --done, if that is safe. Otherwise: {BY_HAND}"
)
NO_ROW_FOR_THE_FIRST_CLEAR = (
    "The run has lost both a task and an index of a mapped group that must wait for it, "
    f"and no steps are known for that. {BY_HAND}"
)


class Way(Enum):
    NOT_NEEDED = auto()
    BY_SCHEDULER = auto()
    """It checks an active run whenever none of its tries names the DAG's latest version."""
    ON_LATEST_VERSION = auto()
    BY_DRY_RUN = auto()
    BY_MARKING_A_ROW = auto()
    """Airflow 2's dry run needs a row with no index."""
    BY_MARKING_THE_RUN = auto()


def row_for_a_dry_run(case: Case) -> Key | None:
    usable = (
        key
        for key in case.rows
        if key.map_index == UNMAPPED and (task := case.task(key.task_id)) and not task.is_subdag
    )
    return min(usable, default=None)


def _can_clear_on_latest(case: Case) -> bool:
    return bool(case.rows) and case.release.first >= (3, 1, 0)


def way_back(case: Case, marks_new_rows: bool = False) -> Way:
    """The scheduler starts a row as it creates it, which leaves no time for a mark."""
    if case.is_airflow_2:
        if row_for_a_dry_run(case):
            return Way.BY_DRY_RUN
        return Way.BY_MARKING_A_ROW if case.rows else Way.BY_MARKING_THE_RUN
    is_checked = not case.run.is_pinned and (case.dag.has_newer_version or not case.rows)
    if _can_clear_on_latest(case) and (
        not is_checked or (marks_new_rows and not case.run.is_active)
    ):
        return Way.ON_LATEST_VERSION
    if is_checked:
        return Way.BY_SCHEDULER
    if not case.run.is_pinned:
        raise CannotPlanError(NEEDS_A_CHANGE)
    raise CannotPlanError(
        "The run is tied to a version of its DAG bundle, "
        f"and Airflow has no call that would create its missing row. {NEW_RUN}"
    )


def require_a_way(case: Case, lost_tasks: Set[str], changes_code: bool) -> None:
    own = case.structure.current
    target = case.dag.newer if changes_code and case.dag.has_newer_version else own
    if not (own and target):
        raise CannotPlanError(
            f"The DAG cannot be read, so it is not known what depends on the row. {BY_HAND}"
        )
    if dropped := lost_tasks - (own.tasks.keys() & target.tasks.keys()):
        raise CannotPlanError(
            f"The DAG no longer has {named(dropped)}, so Airflow cannot run it. "
            "If its work is still needed, do it by hand."
        )
    if case.structure.is_subdag:
        raise CannotPlanError(
            "This run is a SubDAG's, and no steps have been tried on one. "
            "Start a new run of the parent DAG, or mend this one by hand."
        )
    if case.is_airflow_2 and case.run.run_type == "backfill":
        raise CannotPlanError(
            "Airflow 2's scheduler does not run a backfill's tasks, so a clear would leave this "
            f"run queued for good. {BY_HAND}"
        )


def require_no_failed_setup(task: Task, key: Key) -> None:
    if task.is_setup or task.is_teardown:
        raise CannotPlanError(f"Airflow would clear {key} too, which has failed. {BY_HAND}")


def require_to_wait_for(setup: str, running: Set[str], tasks: Mapping[str, Task]) -> None:
    children = {name: tasks[name] for name in tasks[setup].downstream if name in running}
    if eager := [
        name
        for name, task in children.items()
        if task.trigger_rule in STARTS_EARLY and len(task.upstream) > 1
    ]:
        raise CannotPlanError(
            f"The setup {setup} has to run again, and {named(eager)} would not wait for it, "
            f"because of its trigger rule. {BY_HAND}"
        )


def require_teardowns_to_wait(graph: RowGraph, running: Set[str]) -> None:
    """A teardown waits only for its parents, so a finished task between hides one that runs."""
    for scope in graph.scopes:
        for teardown in sorted(scope.teardowns & running):
            above = ancestors(graph.tasks, [teardown])
            awaited = ancestors(graph.tasks, [teardown], running.__contains__)
            if hidden := (scope.users & running & above) - awaited:
                between = (descendants(graph.tasks, hidden) & above) - running
                raise CannotPlanError(
                    f"The teardown {teardown} would not wait for {named(hidden)}, because what "
                    f"lies between them does not run: {named(between)}. "
                    f"If that is due to --done, leave the flag out. Otherwise: {BY_HAND}"
                )


def why_not_paused(case: Case) -> str | None:
    structure = case.dag.newer or case.structure.current
    if structure and structure.is_scheduled_on_assets:
        return "it is scheduled on assets, and a paused DAG misses their events"
    return "it is draining, which a pause would end" if case.dag.is_draining else None


def needs_a_pause(case: Case, to_keep_order: bool = False) -> str:
    harm = "a later run could pass this one" if to_keep_order else "a task could start too soon"
    return (
        f"Unless the DAG is paused for a moment {harm}, but {why_not_paused(case)}. "
        f"{PAUSE_IT_YOURSELF}"
    )


def why_not_again(task: Task | None, run: TriggeredRun | None) -> str | None:
    if task and task.triggers and task.triggers.is_fixed and run:
        return f"It has triggered {run}, and would fail because that run exists."
    return None


def why_not_done(case: Case, key: Key, way: Way, can_hold: bool) -> str | None:
    task, run = case.task(key.task_id), case.surroundings.triggered.get(key.task_id)
    if task and task.can_skip and task.downstream:
        return "It decides which tasks are skipped, so without its decision they would all run."
    if run and run.state in ACTIVE_RUN:
        return f"It waited for {run}, which is still {run.state}: let that end first."
    if key in case.rows:
        return None
    if key.map_index != UNMAPPED or (task and task.is_mapped):
        return STARTS_AT_ONCE
    if way is Way.BY_SCHEDULER and (case.run.is_active or not _can_clear_on_latest(case)):
        return STARTS_AT_ONCE
    return None if can_hold else needs_a_pause(case)


def not_an_option(key: Key, obstacles: Mapping[Decision, str | None]) -> str:
    cannot = (
        f"--{each} is not possible for {key}. {why}" for each, why in obstacles.items() if why
    )
    instead = [f"--{each} {key.task_id}" for each, why in obstacles.items() if not why]
    give = f"Give {instead[0]}, or do" if instead else "Or do"
    return f"{' '.join(cannot)} {give} what is left by hand and acknowledge the incident."


def require_no_side_effects(case: Case, lost_tasks: Set[str], cleared: Set[Key]) -> None:
    cleared_tasks = {key.task_id for key in cleared}
    tasks = {name: task for name in {*lost_tasks, *cleared_tasks} if (task := case.task(name))}
    if looped := {name for name, task in tasks.items() if task.loop}:
        raise CannotPlanError(
            f"No steps are known for a task in a loop: {named(looped)}. {BY_HAND}"
        )
    reaching = {name for name in tasks.keys() & cleared_tasks if tasks[name].clears_other_dags}
    if reaching and case.is_airflow_2:
        raise CannotPlanError(
            f"Clearing {named(reaching)} would clear tasks of another DAG too. {BY_HAND}"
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
