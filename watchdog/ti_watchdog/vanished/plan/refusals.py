"""The runs and the choices for which no safe steps exist, and what a person can do instead."""

from collections.abc import Mapping, Set

from ti_watchdog.vanished.detect.case import STARTS_EARLY, Case
from ti_watchdog.vanished.model import ACTIVE_RUN, UNMAPPED, Key
from ti_watchdog.vanished.plan.choices import Decision
from ti_watchdog.vanished.plan.graph import RowGraph
from ti_watchdog.vanished.plan.restoring import Way, can_clear_on_latest
from ti_watchdog.vanished.plan.steps import CannotPlanError, named
from ti_watchdog.vanished.structure import Task, ancestors, descendants
from ti_watchdog.vanished.surroundings import TriggeredRun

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


def require_a_way(case: Case, lost_tasks: Set[str], changes_code: bool) -> None:
    own = case.structure.current
    target = case.dag.newer if changes_code and case.dag.has_newer_version else own
    if not (own and target):
        raise CannotPlanError(
            f"The DAG cannot be read, so it is not known what depends on the row. {BY_HAND}"
        )
    if dropped := lost_tasks - (own.tasks.keys() & target.tasks.keys()):
        raise CannotPlanError(
            f"The DAG no longer has {named(dropped)}, so Airflow cannot create its row. "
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
    if way is Way.BY_SCHEDULER and (case.run.is_active or not can_clear_on_latest(case)):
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
