"""What a person should know before saying yes to a plan."""

from collections.abc import Iterator, Set

from ti_watchdog.metadb.release import Release, named_release
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.graph import Scope
from ti_watchdog.vanished.plan.steps import Plan, named

# The releases on which `make e2e` takes these steps.
TRIED_ON = ("2.11.2", "3.0.6", "3.1.7", "3.3.1", "3.4.0")


def cautions(case: Case, plan: Plan, scopes: Set[Scope], unasked: Set[Key]) -> Iterator[str]:
    if not plan.steps:
        return
    if scopes:
        tasks = {name for scope in scopes for name in (scope.setup, *scope.teardowns)}
        yield f"Setup and teardown run again around the lost work: {named(tasks)}."
    if unasked:
        yield f"Airflow creates all missing rows at once, so these run too: {named(unasked)}."
    if plan.changes_code:
        yield "The run moves to the DAG's latest version, and so to its newer code."
    if case.dag.is_paused:
        yield "The DAG is paused, so nothing runs until someone unpauses it."
    if case.dag.is_stale:
        yield "Airflow no longer finds the DAG's file, so nothing runs until that is back."
    if untried := _untried(plan.release):
        yield untried


def _untried(release: Release) -> str | None:
    tried = next((name for name in TRIED_ON if named_release(name).is_within(release)), None)
    if tried is None:
        return f"These steps have not been run on Airflow {release}."
    if release.is_exact:
        return None
    return (
        f"These steps have been run on Airflow {tried}. Yours may be another with the same schema."
    )
