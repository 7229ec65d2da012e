"""The runs for which no safe steps exist. Each function raises `CannotPlanError` for those."""

from collections.abc import Set

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.graph import Scope
from ti_watchdog.vanished.plan.steps import CannotPlanError, named

BY_HAND = "Start a new run of the DAG, or mend this one by hand."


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


def require_no_setup(scopes: Set[Scope], situation: str) -> None:
    if scopes:
        raise CannotPlanError(
            f"Here {situation}, which takes two clears. "
            f"The setup {named({scope.setup for scope in scopes})} "
            f"or its teardown would run between them. {BY_HAND}"
        )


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
