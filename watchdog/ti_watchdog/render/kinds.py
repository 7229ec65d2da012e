"""The view of each kind of incident, its runbook, and its sections in any format."""

import glob
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, assert_never

from ti_watchdog import words
from ti_watchdog.deadlocks.view import DeadlockView
from ti_watchdog.incident import WORK_GONE_WRONG, Confidence, Incident, Kind, Status, Work
from ti_watchdog.incomplete.view import IncompleteView
from ti_watchdog.timestamps import as_utc
from ti_watchdog.triggers.model import OrphanCause
from ti_watchdog.triggers.view import OrphanView
from ti_watchdog.vanished.evidence import Outcome, as_loss
from ti_watchdog.vanished.view import LossView
from ti_watchdog.view import IncidentView, Section, Step

RUNBOOKS = "docs/runbooks.md"
IS_OVER = "an-incident-that-is-over"

BY_OUTCOME: dict[str | None, str] = {
    Outcome.SILENT_SUCCESS: "airflowrunsucceededwithlostwork",
    Outcome.STRANDED: "airflowruncanneverend",
    Outcome.RECORD_ONLY: "airflowtaskrecordlost",
}
LEFTOVERS = (OrphanCause.STALE_TRIGGER_ID, OrphanCause.UNREFERENCED_TRIGGER)

SEE_THE_PLAN = (
    "Read the plan for this run, from a fresh look at it. This changes nothing. "
    "Run it where the watchdog runs, and add its {} if it has one."
)
APPLY = (
    "Carry the plan out, with Airflow's address and your user name in place of URL and NAME. "
    "It asks before it sends anything, and checks each step."
)


def view_class(kind: Kind) -> type[IncidentView[Any]]:
    match kind:
        case Kind.VANISHED:
            return LossView
        case Kind.ORPHANED:
            return OrphanView
        case Kind.DEADLOCK:
            return DeadlockView
        case Kind.INCOMPLETE:
            return IncompleteView
    assert_never(kind)  # A kind that is left out above fails `make lint`.


def view_of(incident: Incident) -> IncidentView[Mapping[str, object]]:
    return view_class(incident.kind)(incident)


TITLES = {kind: view_class(kind).title for kind in Kind}


class Row(NamedTuple):
    """An incident in a list."""

    id: str
    opened: str
    kind: str
    status: str
    confidence: str
    subject: str
    run_id: str
    verdict: str


def row_of(incident: Incident) -> Row:
    view = view_of(incident)
    # A mass loss repeats all but the id and the task, and a report holds every row at once.
    return Row(
        incident.id,
        sys.intern(words.moment(incident.opened_at or incident.detected_at)),
        view.title,
        incident.shown_status.value,
        incident.confidence.value,
        view.subject(),
        sys.intern(incident.run_id or ""),
        sys.intern(view.verdict()),
    )


def runbook_of(incident: Incident) -> str:
    """Its address, relative to the overview's."""
    return f"{RUNBOOKS}#{_section(incident)}"


def _section(incident: Incident) -> str:
    match incident.kind:
        case Kind.VANISHED:
            return _of_a_loss(incident)
        case Kind.ORPHANED:
            return _of_an_orphan(incident)
        case Kind.DEADLOCK:
            return "a-deadlock"
        case Kind.INCOMPLETE:
            return IS_OVER if incident.status is Status.RESOLVED else "airflowrunincomplete"
    assert_never(incident.kind)


def _of_a_loss(incident: Incident) -> str:
    work = incident.evidence.get("work")
    if work in WORK_GONE_WRONG:
        return "airflowlostworknotredone"
    if work == Work.RUNNING:
        return "work-that-is-under-way"
    if incident.status is Status.RESOLVED or incident.outcome == Outcome.RECREATED:
        return IS_OVER
    if incident.confidence is Confidence.SUSPECTED:
        return "a-suspected-loss"
    return BY_OUTCOME.get(incident.outcome, "airflowtaskinstancevanished")


def _of_an_orphan(incident: Incident) -> str:
    if incident.status is Status.RESOLVED:
        return IS_OVER
    if incident.cause == OrphanCause.STALLED_TRIGGERER:
        return "airflowtriggererstalled"
    if incident.cause == OrphanCause.WATCHER_WITHOUT_TRIGGER:
        return "airflowassetwatcherwithouttrigger"
    if incident.cause in LEFTOVERS:
        return "a-leftover-trigger"
    if incident.confidence is Confidence.SUSPECTED:
        return "a-suspected-orphan"
    return "airflowdeferredtasksstranded"


def sections(incident: Incident, state_dir: Path | None = None) -> list[Section]:
    every = _all(incident, state_dir)
    return [each for each in every if each.facts or each.paragraphs or each.code]


def recover_steps(incident: Incident, state_dir: Path | None) -> list[Step]:
    """The id keeps them to this incident's run. `--dag` spares the database the other DAGs."""
    if not view_of(incident).steps():
        return []
    dag = shlex.quote(glob.escape(incident.dag_id or ""))
    command = f"ti-watchdog recover {incident.id} --dag={dag}"
    if state_dir:
        command += f" --state-dir {shlex.quote(str(state_dir))}"
        to_add = "`--config` or `--db-url`"
    else:
        # With no state to name the run, the search must reach back to it.
        ended = as_utc(as_loss(incident).evidence["run"]["end_date"] or incident.detected_at)
        command += f" --since {ended:%Y-%m-%d}"
        to_add = "`--state-dir`, `--config` or `--db-url`"
    return [
        Step(SEE_THE_PLAN.format(to_add), command),
        Step(APPLY, f"{command} --apply --airflow-url URL --airflow-user NAME"),
    ]


def numbered(steps: Iterable[Step]) -> Iterator[tuple[int | None, Step]]:
    """One without a command is a remark on those that follow."""
    numbers = count(1)
    return ((next(numbers) if step.command else None, step) for step in steps)


def _all(incident: Incident, state_dir: Path | None) -> Iterator[Section]:
    view = view_of(incident)
    yield Section("", [*view.identity(), *view.impact()])
    yield Section("Evidence", view.facts())
    yield Section("Timeline (UTC)", [(words.moment(at), text) for at, text, _ in view.timeline()])
    yield from view.details()
    yield Section("What to do", paragraphs=view.advice())
    yield Section("Before you recover", view.reruns(), view.cautions())
    yield from _steps("Recovery", recover_steps(incident, state_dir))
    yield from _steps("Or by hand", view.steps())


def _steps(title: str, steps: Iterable[Step]) -> Iterator[Section]:
    for place, (number, step) in enumerate(numbered(steps)):
        yield Section(
            "" if place else title,
            paragraphs=[f"{number}. {step.text}" if number else step.text],
            code=step.command.split("\n") if step.command else (),
            language="sh",
        )
