"""The evidence of an orphaned trigger.

The field names are public. A field that is added must be `NotRequired`: stored incidents lack it.
"""

import re
from typing import Annotated

from typing_extensions import TypedDict

from ti_watchdog.evidence import InSchema, LiveJob, Name, Plain, Time
from ti_watchdog.triggers.terms import WaitReason

_AIRFLOWS_CLASS = re.compile(r"airflow\.(?:providers|triggers)\.[\w.]+")


class TriggerFacts(TypedDict):
    id: int
    classpath: Annotated[str, Name("class", unless=_AIRFLOWS_CLASS)] | None
    created_at: Time | None
    triggerer_id: int | None
    queue: Annotated[str, Name("queue")] | None
    team_name: Annotated[str, Name("team")] | None


class WaitingTask(TypedDict):
    state: Plain | None
    trigger_timeout: Time | None


class OrphanEvidence(TypedDict):
    trigger_id: int | None
    trigger: TriggerFacts | None
    task_instance: WaitingTask | None
    first_seen_at: Time
    grace_seconds: float
    reason: Annotated[Plain, InSchema(enum=[WaitReason.UNSERVED_QUEUE])] | None
    """Why it may be intended."""
    jobs: list[LiveJob]
