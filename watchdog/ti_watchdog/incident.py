"""The one shape that checks produce and that the log, the API and exports show."""

import hashlib
import json
from dataclasses import dataclass, field, fields
from datetime import datetime
from enum import StrEnum
from typing import Any, Self

from ti_watchdog.timestamps import as_utc, iso

SCHEMA_VERSION = 1

Json = dict[str, Any]


class Kind(StrEnum):
    VANISHED = "vanished_task_instance"
    ORPHANED = "orphaned_trigger"
    DEADLOCK = "deadlock"


class Status(StrEnum):
    OPEN = "open"
    RESOLVED = "resolved"
    ACKNOWLEDGED = "acknowledged"


class Confidence(StrEnum):
    CONFIRMED = "confirmed"
    SUSPECTED = "suspected"


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident:
    id: str
    kind: Kind
    status: Status = Status.OPEN
    confidence: Confidence = Confidence.CONFIRMED
    detected_at: datetime
    summary: str
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    map_index: int | None = None
    cause: str | None = None
    outcome: str | None = None
    group: str | None = None
    """What like incidents share: a lost row's run, an orphan's cause, a deadlock's signature."""
    resolution: str | None = None

    # The store keeps these five; a check leaves them alone.
    occurrence: int = 1
    opened_at: datetime | None = None
    updated_at: datetime | None = None
    resolved_at: datetime | None = None
    acknowledgement: Json | None = None

    evidence: Json = field(default_factory=dict)

    def to_json(self) -> Json:
        values = {name: getattr(self, name) for name in FIELD_NAMES}
        values.update({name: iso(values[name]) for name in TIME_FIELDS})
        values.update({name: values[name].value for name in ("kind", "status", "confidence")})
        return {"schema_version": SCHEMA_VERSION, **values}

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
    """Derive an id from the facts alone, so that every copy of the daemon gives the same one."""
    digest = hashlib.sha256(json.dumps([kind.value, *what_happened]).encode()).hexdigest()
    # The letter keeps YAML and spreadsheets from reading an id as a number.
    return f"{kind.value[0]}-{digest[:20]}"
