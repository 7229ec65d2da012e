"""What must hold before a plan's first step: a safe Airflow, permissions and the choices."""

from collections.abc import Callable, Sequence
from functools import cache

from ti_watchdog.config.settings import AirflowSettings
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.exposure import Exposed, exposures
from ti_watchdog.metadb.site import read_site
from ti_watchdog.recovery.api import AirflowApi
from ti_watchdog.recovery.permissions import lacking
from ti_watchdog.recovery.survey import Found, Survey
from ti_watchdog.vanished.model import TaskName
from ti_watchdog.vanished.plan.choices import Choice, Decision, Decisions
from ti_watchdog.vanished.plan.steps import ForgetState

Ask = Callable[[TaskName, Sequence[tuple[Found, Choice]]], Decision | None]


def exposure_of(database: MetadataDatabase, settings: AirflowSettings) -> str | None:
    """Why no plan should be applied, if Airflow is known to lose rows still."""
    site = read_site(database, settings)
    exposed, detail = exposures(site)["trigger_cascade"]
    if exposed is not Exposed.YES:
        return None
    unseen = ""
    if obstacle := site.sightings.obstacle:
        unseen = f" A guard would go unseen, because {obstacle}."
    elif site.unseen:
        unseen = " If Airflow has only just started with the guard, try again in three minutes."
    return (
        f"Airflow is exposed, so a task that defers can be lost again: {detail}.{unseen} "
        "Install the guard and check with `ti-watchdog doctor`, or give --unguarded."
    )


def held_back(found: Sequence[Found], obstacle: str | None) -> list[Found]:
    """A run whose DAG was left paused is finished all the same, as that was agreed to before."""
    return [
        each._replace(obstacle=obstacle) if each.has_steps and not each.damaged.has_paused else each
        for each in found
    ]


def permitted(found: Sequence[Found], api: AirflowApi) -> list[Found]:
    """A role can differ by DAG."""
    lacks = cache(lambda dag_id, forgets_state: lacking(api, dag_id, forgets_state))

    def checked(each: Found) -> Found:
        forgets_state = any(isinstance(step, ForgetState) for step in each.plan.steps)
        obstacle = lacks(each.plan.run.dag_id, forgets_state)
        return each._replace(obstacle=obstacle, lacks_permissions=bool(obstacle))

    return [checked(each) if each.has_steps else each for each in found]


def with_choices(found: list[Found], survey: Survey, decisions: Decisions, ask: Ask) -> list[Found]:
    """Asks once for each task of a DAG. An answer can change a plan, and so raise a question."""
    found, asked = list(found), set()
    while True:
        open_choices: dict[TaskName, list[tuple[Found, Choice]]] = {}
        for each in found:
            for choice in each.plan.needs_choice if each.has_steps else ():
                name = each.plan.run.dag_id, choice.key.task_id
                open_choices.setdefault(name, []).append((each, choice))
        if (next_name := next((each for each in open_choices if each not in asked), None)) is None:
            return found
        asked.add(next_name)
        if answer := ask(next_name, open_choices[next_name]):
            decisions = decisions.with_answers({next_name: answer})
            runs = {each.plan.run for each, _ in open_choices[next_name]}
            found = [survey.again(e, decisions) if e.plan.run in runs else e for e in found]
