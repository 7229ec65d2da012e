"""Holds what is about to happen against what a person was shown."""

from collections import Counter
from collections.abc import Sequence

from ti_watchdog.incident import Json
from ti_watchdog.recovery.damaged_run import Look
from ti_watchdog.vanished.model import FINISHED, IN_FLIGHT, UNMAPPED, Key
from ti_watchdog.vanished.plan.steps import (
    Clear,
    ForgetState,
    MarkRow,
    MarkRun,
    Pause,
    Plan,
    StepAside,
    Unpause,
    Write,
    is_covered,
    named,
)


def beyond_what_was_shown(plan: Plan, shown: Plan) -> str | None:
    """How a plan from a later look does more, if it does."""
    announced = shown.announced
    repeats = {*shown.reruns, *shown.lost}
    more = {key for key in plan.announced if not is_covered(key, announced)}
    more |= {key for key in plan.reruns if not is_covered(key, repeats)}
    if more:
        return f"it would now run {named(more)} too"
    if plan.needs_choice:
        return f"it now needs a choice about {named([each.key for each in plan.needs_choice])}"
    for step in plan.steps:
        if isinstance(step, StepAside) and step not in shown.steps:
            return f"the run {step.run.run_id} would now have to make room for it"
    if plan.changes_code and not shown.changes_code:
        return "it would now move to a newer version of its DAG"
    for mark in (MarkRun("failed"), MarkRun("success")):
        if mark in plan.steps and mark not in shown.steps:
            return f"it would now have to be marked {mark.state}"
    return None


def beyond_the_clear(plan: Plan, clear: Clear, dry_run: Json) -> str | None:
    """The rows that Airflow would clear and the step does not name, if there are any."""
    targets = set(clear.targets)
    unnamed = Counter(key.task_id for key in targets)
    more: set[str] = set()
    for row in dry_run["task_instances"]:
        key = Key(row["task_id"], row.get("map_index", UNMAPPED))
        if (row["dag_id"], row["dag_run_id"]) != plan.run.name:
            more.add(f"{key} in {row['dag_id']}, run {row['dag_run_id']}")
        elif is_covered(key, targets):
            continue
        elif "map_index" not in row and unnamed[key.task_id]:
            unnamed[key.task_id] -= 1  # Airflow 2 gives no index, so its rows can only be counted.
        elif "map_index" not in row and key.task_id in unnamed:
            more.add(f"more indexes of {key}")
        else:
            more.add(str(key))
    return named(more) if more else None


def was_overtaken(step: Write, planned: Look, now: Look, sent: Sequence[Write]) -> bool:
    """Whether someone else has acted since the plan was made, so the step could repeat work."""
    before, after = planned.case, now.case
    marked = {each.key for each in sent if isinstance(each, MarkRow)}
    is_first = all(isinstance(each, Pause | ForgetState) for each in sent)
    is_held = (before.dag.is_paused or Pause() in sent) and Unpause() not in sent
    is_elsewhere = (before.run.state, before.run.end_date) != (after.run.state, after.run.end_date)
    if is_first and (is_elsewhere or planned.lost != now.lost):
        return True
    match step:
        case Pause():
            return after.dag.is_paused
        case Unpause():
            return bool(now.damage.owed)
        case StepAside(run):
            rivals = after.surroundings.rivals or ()
            return not any(r.ref == run and r.is_running and not r.is_at_work for r in rivals)
        case MarkRow() if step.is_owed:
            return False
        case _ if is_held and not after.dag.is_paused:
            return True
        case Clear(nothing_runs=True) if after.run.is_active:
            return True
        case Clear(targets):
            changing = set(targets)
        case MarkRow(key):
            changing = {key}
        case _:
            return False
    is_at_work = any(
        row.state in IN_FLIGHT and is_covered(key, changing) for key, row in after.rows.items()
    )
    return is_at_work or any(
        key not in after.rows or after.rows[key][:3] != row[:3]
        for key, row in before.rows.items()
        if row.state in FINISHED and is_covered(key, changing) and key not in marked
    )
