"""The evidence of an orphaned trigger.

The field names are public. A field that is added must be `NotRequired`: stored incidents lack it.
"""

from typing import Annotated, NotRequired

from typing_extensions import TypedDict

from ti_watchdog.incident import (
    DagId,
    Host,
    InSchema,
    LiveJob,
    Name,
    Plain,
    RunId,
    TaskId,
    Time,
    TriggerClass,
)
from ti_watchdog.triggers.model import Doubt, WaitReason


class TriggerFacts(TypedDict):
    id: int
    classpath: TriggerClass | None
    created_at: Time | None
    triggerer_id: int | None
    queue: Annotated[str, Name("queue")] | None
    team_name: Annotated[str, Name("team")] | None


class WaitingTask(TypedDict):
    state: Plain | None
    trigger_timeout: Time | None


class TriggererFacts(TypedDict):
    id: int
    hostname: Host | None
    last_heartbeat_at: Time | None
    """As it was when the orphan was reported."""
    ended_at: Time | None
    is_owner: bool
    """False if the orphan has no triggerer, and this is the one that was heard last."""


class LateTask(TypedDict):
    dag_id: DagId
    run_id: RunId
    task_id: TaskId
    deferred_at: Time
    usual_seconds: float


class StallFacts(TypedDict):
    deferrals: int
    """That the triggerer holds and can start."""
    late: int
    oldest_late: list[LateTask]
    """At most 10."""


class WatcherFacts(TypedDict):
    asset: Annotated[str, Name("asset")]
    names: list[Annotated[str, Name("watcher")]]
    """The watcher's. Several, if the database does not show which of them lacks a trigger."""
    classpath: TriggerClass
    dag_parsed_at: Time | None


class OrphanEvidence(TypedDict):
    trigger_id: int | None
    trigger: TriggerFacts | None
    task_instance: WaitingTask | None
    first_seen_at: Time
    seen_at: NotRequired[Time]
    """When this evidence was read. Like first_seen_at, it is by the database's clock."""
    grace_seconds: float
    reason: Annotated[Plain, InSchema(enum=[WaitReason.UNSERVED_QUEUE, *Doubt])] | None
    """Why it may be intended, or may be no orphan."""
    jobs: list[LiveJob]
    triggerer: NotRequired[TriggererFacts | None]
    """Null if the database knows of none."""
    stall: NotRequired[StallFacts]
    """Only of a stalled triggerer."""
    watcher: NotRequired[WatcherFacts]
    """Only of a watcher without a trigger."""
    advice: NotRequired[list[Plain]]
    """What to do, in order. Do not parse it."""
