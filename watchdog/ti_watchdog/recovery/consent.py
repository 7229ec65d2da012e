"""Holds what is about to happen against what a person was shown."""

from collections import Counter
from collections.abc import Set

from ti_watchdog.incident import Json
from ti_watchdog.recovery.damaged_run import Look
from ti_watchdog.vanished.model import FINISHED, UNMAPPED, Key
from ti_watchdog.vanished.plan.steps import Clear, MarkRow, MarkRun, Plan, Write, is_covered, named


def beyond_what_was_shown(plan: Plan, shown: Plan) -> str | None:
    """How a plan from a later look does more, if it does."""
    announced = shown.announced
    repeats = {*shown.reruns, *shown.lost}
    more = {key for key in plan.announced if not is_covered(key, announced)}
    more |= {key for key in plan.reruns if not is_covered(key, repeats)}
    if more:
        return f"it would now run {named(more)} too"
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


def was_overtaken(step: Write, planned: Look, now: Look, marked: Set[Key], is_first: bool) -> bool:
    """Whether someone else has acted since the plan was made, so the step could repeat work."""
    before, after = planned.case, now.case
    is_elsewhere = (before.run.state, before.run.end_date) != (after.run.state, after.run.end_date)
    if is_first and (is_elsewhere or planned.lost != now.lost):
        return True
    match step:
        case Clear(nothing_runs=True) if after.run.is_active:
            return True
        case Clear(targets):
            changing = set(targets)
        case MarkRow(key):
            changing = {key}
        case _:
            return False
    return any(
        key not in after.rows or after.rows[key][:3] != row[:3]
        for key, row in before.rows.items()
        if row.state in FINISHED and is_covered(key, changing) and key not in marked
    )
