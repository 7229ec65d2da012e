"""The one shape that checks produce and that the log, the API and exports show.

Every text field, here and in each kind's evidence, says what it holds. Anonymizing and the JSON
Schema both go by these marks, and a test refuses a field that is a bare `str`.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from enum import Enum, StrEnum, auto
from typing import Annotated, Any, Generic, NotRequired, Self

from typing_extensions import (
    TypedDict,  # Before Python 3.12, pydantic reads only this one.
    TypeVar,
)

from ti_watchdog.timestamps import as_utc, iso

SCHEMA_VERSION = 1

Json = dict[str, Any]
# With no kind named, the evidence cannot be looked into without a cast.
Evidence = TypeVar(
    "Evidence", bound=Mapping[str, object], default=Mapping[str, object], covariant=True
)


@dataclass(frozen=True, slots=True)
class Name:
    """One of the site's own names. An anonymized export has a stand-in, such as `dag_1`."""

    of: str
    unless: re.Pattern[str] | None = None
    """Names that Airflow made, and that say nothing about their owner."""
    may_have_index: bool = False
    """As in `load[3]`, or `load (pass 2)`."""


@dataclass(frozen=True, slots=True)
class Dropped:
    """Quotes names in more ways than can be found again, so an anonymized export leaves it out."""

    empty: object


class Text(Enum):
    PLAIN = auto()
    """Holds no name: a term, a time, or a sentence that is always the same."""
    PROSE = auto()
    """May quote names. An anonymized export drops it, and the kind's view words it anew."""
    SQL = auto()
    OF_TABLE = auto()
    """The name of a table or of an index. It is the site's own unless Airflow's schema has it."""


Mark = Name | Dropped | Text


class InSchema:
    """More keywords for a field's JSON Schema."""

    def __init__(self, **keywords: object) -> None:
        self._keywords = keywords

    def __get_pydantic_json_schema__(self, field: Any, describe: Callable[[Any], Any]) -> Any:
        return describe(field) | self._keywords


DAG, TASK = Name("dag"), Name("task")
# scheduled__2026-01-05T02:00:00+00:00, or its first 30 bytes from InnoDB. The random letters that
# Airflow 3 may add cannot be told from a person's word.
_AIRFLOWS_RUN = re.compile(
    r"(?:scheduled|manual|backfill|asset_materialization|(?:asset|dataset|operator)_triggered)__"
    r"(?:\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{6})?[+-]\d\d:\d\d"
    r"|\d{4}-\d\d-\d\dT(?:\d\d(?::\d\d:\d\d(?:[.+-]\d{0,2})?)?)?…)"
)
RUN = Name("run", _AIRFLOWS_RUN)
# airflow.providers.http.triggers.http.HttpTrigger. A company's own provider may live there too.
_AIRFLOWS_CLASS = re.compile(
    r"airflow\.(?:triggers|providers\.(?:airbyte|amazon|apache|cncf|common|databricks|dbt|google"
    r"|http|microsoft|openai|redis|sftp|snowflake|ssh|standard))\.[\w.]+"
)

Plain = Annotated[str, Text.PLAIN]
Prose = Annotated[str, Text.PROSE]
Time = Annotated[Plain, InSchema(format="date-time")]
DagId = Annotated[str, DAG]
RunId = Annotated[str, RUN]
TaskId = Annotated[str, TASK]
Host = Annotated[str, Name("host")]
User = Annotated[str, Name("user")]
TriggerClass = Annotated[str, Name("class", unless=_AIRFLOWS_CLASS)]


class LiveJob(TypedDict):
    """A scheduler, triggerer or DAG processor that was alive."""

    id: int
    component: Plain
    hostname: Host | None
    heartbeat_age_seconds: float
    """When the evidence was read. Negative if the job's clock was ahead of the database's."""
    heartbeat_at: NotRequired[Time]


class Kind(StrEnum):
    VANISHED = "vanished_task_instance"
    ORPHANED = "orphaned_trigger"
    DEADLOCK = "deadlock"
    INCOMPLETE = "incomplete_run"

    @property
    def short_name(self) -> str:
        return self.partition("_")[0]

    @property
    def letter(self) -> str:
        """With which its ids start."""
        return "r" if self is Kind.INCOMPLETE else self[0]

    @property
    def is_event(self) -> bool:
        """It is over by the time it is seen, so it is stored as resolved and never changes."""
        return self is Kind.DEADLOCK


class Status(StrEnum):
    OPEN = "open"
    RESOLVED = "resolved"
    ACKNOWLEDGED = "acknowledged"


class Confidence(StrEnum):
    CONFIRMED = "confirmed"
    SUSPECTED = "suspected"


class Work(StrEnum):
    """What became of a lost row's work, once the row is back."""

    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CHILDREN_NOT_RERUN = "children_not_rerun"
    STALLED = "stalled"


WORK_GONE_WRONG = (Work.FAILED, Work.CHILDREN_NOT_RERUN, Work.STALLED)
WORK_UNSETTLED = (Work.RUNNING, *WORK_GONE_WRONG)


class Damage(StrEnum):
    """What still needs doing about a lost task instance, the gravest first."""

    LOST_WORK = "lost_work"
    WORK_GONE_WRONG = "work_gone_wrong"
    WORK_UNDER_WAY = "work_under_way"
    LOST_RECORD = "lost_record"


class ShownStatus(StrEnum):
    """`Status` follows the row, and this follows the work too. People see this one."""

    OPEN = "open"
    UNDONE = "undone"
    ACKNOWLEDGED = "acknowledged"
    RESOLVED = "resolved"


class Acknowledgement(TypedDict):
    at: Time
    by: User
    note: Annotated[str | None, Dropped(None)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident(Generic[Evidence]):
    """The field names are public, and the docstrings become the JSON Schema's descriptions."""

    id: Plain
    """The same on every copy of the daemon and after a restart."""
    kind: Kind
    status: Status = Status.OPEN
    confidence: Confidence = Confidence.CONFIRMED
    detected_at: datetime
    summary: Prose
    """One sentence for a person. Do not parse it."""
    dag_id: DagId | None = None
    run_id: RunId | None = None
    task_id: TaskId | None = None
    map_index: int | None = None
    cause: Plain | None = None
    outcome: Plain | None = None
    group: Plain | None = None
    """What like incidents share: a lost row's run, a deadlock's signature, or else the cause."""
    resolution: Plain | None = None

    # The store keeps these six; a check leaves them alone.
    deployment: Annotated[str, Name("deployment")] | None = None
    """The setting `airflow.name`. Two deployments can give the same id to different incidents."""
    occurrence: Annotated[int, InSchema(minimum=1)] = 1
    """Goes up each time it reopens."""
    opened_at: datetime | None = None
    """When it last opened or was confirmed. Null, like the next two, if it was never stored."""
    updated_at: datetime | None = None
    resolved_at: datetime | None = None
    acknowledgement: Acknowledgement | None = None

    evidence: Evidence

    @property
    def has_unsettled_work(self) -> bool:
        return self.evidence.get("work") in WORK_UNSETTLED

    @property
    def has_undone_work(self) -> bool:
        """It has gone wrong, and no later attempt has finished it."""
        return self.evidence.get("work") in WORK_GONE_WRONG or "had_gone_wrong" in self.evidence

    @property
    def damage(self) -> Damage | None:
        """What still needs doing about a lost task instance.

        Null if nothing does, if it is acknowledged or only suspected, and for other kinds.
        """
        if self.kind is not Kind.VANISHED or self.confidence is Confidence.SUSPECTED:
            return None
        if self.status is Status.OPEN:
            return Damage.LOST_RECORD if self.outcome == "record_only" else Damage.LOST_WORK
        if self.acknowledgement or not self.has_unsettled_work:
            return None
        is_running = self.evidence["work"] == Work.RUNNING
        return Damage.WORK_UNDER_WAY if is_running else Damage.WORK_GONE_WRONG

    @property
    def shown_status(self) -> ShownStatus:
        if self.status is not Status.RESOLVED or not self.has_undone_work:
            return ShownStatus(self.status)
        if self.acknowledgement:
            return ShownStatus.ACKNOWLEDGED
        return ShownStatus.UNDONE if self.damage else ShownStatus.RESOLVED

    def to_json(self) -> Json:
        values = {name: getattr(self, name) for name in FIELD_NAMES}
        values.update({name: iso(values[name]) for name in TIME_FIELDS})
        values.update({name: values[name].value for name in ("kind", "status", "confidence")})
        damage = self.damage
        return {"schema_version": SCHEMA_VERSION, **values, "damage": damage and damage.value}

    @classmethod
    def from_json(cls, document: Json) -> Self:
        values = {name: document[name] for name in FIELD_NAMES if name in document}
        values.update({name: as_utc(values[name]) for name in TIME_FIELDS if name in values})
        values["kind"] = Kind(values["kind"])
        values["status"] = Status(values["status"])
        values["confidence"] = Confidence(values["confidence"])
        return cls(**values)


FIELD_NAMES = tuple(each.name for each in fields(Incident))
TIME_FIELDS = ("detected_at", "opened_at", "updated_at", "resolved_at")


def incident_id(kind: Kind, *what_happened: str | int | None) -> str:
    """Derive an id from the facts alone, so that every copy of the daemon gives the same one.

    Which facts a kind passes, and in which order, can never change: stored ids depend on it.
    """
    digest = hashlib.sha256(json.dumps([kind.value, *what_happened]).encode()).hexdigest()
    # The letter keeps YAML and spreadsheets from reading an id as a number.
    return f"{kind.letter}-{digest[:20]}"
