"""What an incident shows to a person. Each kind says so once, in a subclass beside its check.

The pages, the terminal, Markdown and Slack all take their words from here.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import ClassVar, Generic, NamedTuple, cast

from ti_watchdog import words
from ti_watchdog.incident import Confidence, Evidence, Incident, LiveJob, Status
from ti_watchdog.timestamps import as_utc

Fact = tuple[str, str]
Moment = tuple[datetime | str | None, str]

# A heartbeat can also come between reading the clock and reading the jobs.
CLOCK_TOLERANCE = timedelta(seconds=5)


class Event(NamedTuple):
    at: datetime
    text: str
    is_finding: bool


class Step(NamedTuple):
    text: str
    command: str | None


class Remedy(NamedTuple):
    text: str
    run_on: tuple[str, ...]
    """The releases of Airflow on which it has been run."""

    def __str__(self) -> str:
        if not self.run_on:
            return f"{self.text} This step has not been run on a real Airflow."
        releases = words.enumerated(self.run_on)
        return f"{self.text} This step has been run on Airflow {releases}, and on no other release."


class Section(NamedTuple):
    """A part of an incident as text. An empty title continues the section before."""

    title: str
    facts: Sequence[Fact] = ()
    paragraphs: Sequence[str] = ()
    code: Sequence[str] = ()
    language: str = ""


class IncidentView(ABC, Generic[Evidence]):
    """A kind must give its title, its check, its evidence's type, its facts and its sentences."""

    title: ClassVar[str]
    check: ClassVar[str]
    """The name of the check that finds it, and keeps it up to date."""
    evidence_type: ClassVar[type]
    causes: ClassVar[Sequence[str]] = ()
    outcomes: ClassVar[Sequence[str]] = ()
    resolutions: ClassVar[Sequence[str]] = ()
    terms: ClassVar[Mapping[str, str]] = {}
    """Words for those causes, outcomes and resolutions whose names do not read well enough."""
    detection: ClassVar[str] = "Reported"
    """What the timeline calls the moment at which the incident was opened."""
    others_in_group: ClassVar[str] = "like this"
    has_task_page: ClassVar[bool] = True
    """Whether Airflow's UI has a page for the incident's task instance."""

    def __init__(self, incident: Incident) -> None:
        self.incident = incident
        self.evidence = cast(Evidence, incident.evidence)

    @abstractmethod
    def facts(self) -> list[Fact]:
        """The evidence."""

    @abstractmethod
    def reworded(self) -> Incident:
        """With each `Prose` field made anew from the other fields."""

    def summary(self) -> str:
        return self.incident.summary

    def subject(self) -> str:
        """What the incident is about, in a few words."""
        incident = self.incident
        return f"{incident.dag_id} / {self.task_name()}" if incident.task_id else self.thing()

    def thing(self) -> str:
        """The subject of an incident that names no task."""
        return self.incident.dag_id or ""

    def headline(self) -> str:
        """The title, unless this incident is milder than others of its kind."""
        return self.title

    def is_warning(self) -> bool:
        """Whether it wants a look, but not at once."""
        incident = self.incident
        return incident.status is Status.OPEN and incident.confidence is Confidence.SUSPECTED

    def note(self) -> str | None:
        """Who has dealt with it, and how. It comes before all else."""
        if not (acknowledged := self.incident.acknowledgement):
            return None
        note = f": {acknowledged['note']}" if acknowledged["note"] else ""
        return f"Acknowledged by {acknowledged['by']}{note}"

    def task_name(self) -> str:
        return words.task_name(self.incident.task_id, self.incident.map_index)

    def verdict(self) -> str:
        """What matters most about it."""
        return self.term(self.incident.outcome or self.incident.cause)

    def detail(self) -> str | None:
        """The same as one term, for a table."""
        return self.incident.outcome or self.incident.cause or self.incident.group

    def dag_in_totals(self) -> str:
        return self.incident.dag_id or ""

    def group_summary(self, count: int) -> str:
        """For a message about this incident and others of its group."""
        return f"{words.counted(count, self.title.lower())}: {self.incident.group}."

    def group_facts(self, some: Sequence[Incident], count: int) -> list[Fact]:
        """For that message. `some` are the first of the `count`."""
        return []

    def identity(self) -> list[Fact]:
        incident = self.incident
        return known(
            ("Deployment", incident.deployment),
            ("DAG", incident.dag_id),
            ("Run", incident.run_id),
            ("Task", self.task_name()),
        )

    def impact(self, most_names: int | None = None) -> list[Fact]:
        incident = self.incident
        return known(("Cause", self.term(incident.cause)), ("Outcome", self.term(incident.outcome)))

    def moments(self) -> Iterable[Moment]:
        """What the evidence adds to the timeline. One with no time is left out."""
        return ()

    def timeline(self) -> list[Event]:
        events = (Event(as_utc(at), text, marked) for at, text, marked in self._events() if at)
        return sorted(events, key=lambda event: event.at)

    def details(self) -> Iterable[Section]:
        """Evidence that does not fit in a line."""
        return ()

    def advice(self) -> Sequence[str]:
        return ()

    def steps(self) -> Sequence[Step]:
        """Of the recovery."""
        return ()

    def cautions(self) -> Sequence[str]:
        """What to know before the first step."""
        return ()

    def reruns(self) -> list[Fact]:
        """What those steps would run again."""
        return []

    def airflow_release(self) -> str | None:
        return None

    def term(self, name: str | None) -> str:
        return words.sentence(self.terms.get(name or "") or (name or "").replace("_", " "))

    def _events(self) -> Iterator[tuple[datetime | str | None, str, bool]]:
        incident = self.incident
        yield from ((at, text, False) for at, text in self.moments())
        if incident.kind.is_event:
            return
        yield incident.detected_at, self.detection, True
        if incident.occurrence > 1:
            yield incident.opened_at, f"It happened again (occurrence {incident.occurrence})", True
        if acknowledged := incident.acknowledgement:
            yield acknowledged["at"], self.note() or "", False
        resolution = self.term(incident.resolution).lower()
        yield incident.resolved_at, f"Resolved: {resolution}" if resolution else "Resolved", False


def known(*facts: tuple[str, str | int | None]) -> list[Fact]:
    """Those that have a value."""
    return [(label, str(value)) for label, value in facts if value]


def job_facts(jobs: Iterable[LiveJob], incident: Incident) -> Iterator[Fact]:
    for job in jobs:
        age = timedelta(seconds=job["heartbeat_age_seconds"])
        if "heartbeat_at" in job:
            when = words.moment_in_utc(job["heartbeat_at"])
        else:
            reported_at = incident.opened_at or incident.detected_at
            when = f"about {words.moment_in_utc(reported_at - age)}"
        if age < -CLOCK_TOLERANCE:
            when += f", by a clock about {-age.total_seconds():,.0f} s ahead of the database's"
        heartbeat = f"sent a heartbeat at {when}"
        yield words.sentence(job["component"]), words.joined(job["hostname"], heartbeat)
