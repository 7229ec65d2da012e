"""What a person should know before saying yes to a plan."""

from collections.abc import Iterator

from ti_watchdog.metadb.release import Release, named_release
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.selection import Selection
from ti_watchdog.vanished.plan.steps import Plan, named, named_with

# The releases on which `make e2e` takes these steps.
TRIED_ON = ("2.11.2", "3.0.6", "3.1.7", "3.3.2", "3.4.1")


def cautions(case: Case, plan: Plan, chosen: Selection, has_paused: bool) -> Iterator[str]:
    if chosen.scopes:
        tasks = chosen.setups_and_teardowns - {key.task_id for key in chosen.marks}
        yield f"Setup and teardown run again around the lost work: {named(tasks)}."
    if unasked := chosen.starting - set(plan.lost):
        yield f"Airflow creates all missing rows at once, so these run too: {named(unasked)}."
    yield from _stored_state(case, chosen)
    yield from _results(case, chosen)
    if failed := unrelated_failures(case, chosen.rows | chosen.done.keys()):
        yield f"{named(failed)} failed for another reason, and will stay failed."
    if plan.changes_code:
        yield "The run moves to the DAG's latest version, and so to its newer code."
    if has_paused:
        yield "An interrupted `recover` has left the DAG paused. Do not unpause it by hand."
    elif case.dag.is_paused:
        yield "The DAG is paused and stays so: nothing runs until someone unpauses it."
    if case.dag.is_stale:
        yield "Airflow no longer finds the DAG's file, so nothing runs until that is back."
    if untried := _untried(plan.release):
        yield untried


def unrelated_failures(case: Case, mended: set[Key]) -> list[Key]:
    return [key for key, row in case.rows.items() if row.state == "failed" and key not in mended]


def _stored_state(case: Case, chosen: Selection) -> Iterator[str]:
    """From Airflow 3.3, that decides what a durable operator does when it starts again."""
    asked = chosen.choices.keys() - chosen.marks.keys() - chosen.following
    again = {key for key in asked if (task := case.task(key.task_id)) and not task.is_setup}
    stored = case.surroundings.with_stored_state
    if case.release.first < (3, 3, 0):
        return
    if stored is None:
        yield (
            "The account may not read task_state_store, so it is not known "
            "whether a task that starts again attaches to its job or submits anew."
        )
        return
    if attaching := again & stored:
        yield (
            f"{named_with(attaching, 'keeps its', 'keep their')} stored state, so a durable "
            "operator attaches to its job, or skips the work if that job has succeeded."
        )
    if anew := again - stored:
        lack = named_with(anew, "has", "have")
        yield f"{lack} no stored state to attach to a job by, and will submit anew."


def _results(case: Case, chosen: Selection) -> Iterator[str]:
    def has_children(key: Key) -> bool:
        task = case.task(key.task_id)
        return bool(task and task.downstream)

    if done := [key for key in chosen.done if has_children(key)]:
        yield f"{named(done)} will have no XCom, so a later task that pulls one finds nothing."
    for key in chosen.done:
        if (run := case.surroundings.triggered.get(key.task_id)) and run.state == "failed":
            yield f"{key} is marked successful although {run}, which it triggered, has failed."
    if case.release.first >= (3, 4, 0):
        kept = {key for key, state in chosen.put_back.items() if state == "success"}
        if hidden := kept - case.surroundings.without_xcoms:
            yield f"The XComs of {named(hidden)} stay with its earlier try, hidden from tasks."


def _untried(release: Release) -> str | None:
    tried = next((name for name in TRIED_ON if named_release(name).is_within(release)), None)
    if tried is None:
        return f"These steps have not been run on Airflow {release}."
    if release.is_exact:
        return None
    return (
        f"These steps have been run on Airflow {tried}. Yours may be another with the same schema."
    )
