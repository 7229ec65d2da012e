"""The evidence of a deadlock, and of a long lock wait.

The field names are public. A field that is added must be `NotRequired`: stored incidents lack it.
"""

from typing import Annotated, Literal, NotRequired

from typing_extensions import TypedDict

from ti_watchdog.incident import DagId, Host, InSchema, Name, Plain, RunId, TaskId, Text, Time, User

COMPONENTS = [
    *("scheduler", "triggerer", "api-server", "worker", "dag-processor"),
    *("webserver", "cli", "unknown"),
]

Completeness = Literal["complete", "partial", "headings", "failed"]
Engine = Literal["innodb", "postgresql"]
OfTable = Annotated[str, Text.OF_TABLE]


class LockedRow(TypedDict, total=False):
    """The identifiers that the index record holds. A value that InnoDB cut short ends in …."""

    id: Plain
    dag_id: DagId
    run_id: RunId
    task_id: TaskId
    map_index: int
    dag_run_id: int
    trigger_id: int | None
    state: Plain | None


class LockFacts(TypedDict):
    schema: Annotated[str, Name("schema")] | None
    table: OfTable
    """Empty where PostgreSQL does not name it."""
    index: OfTable | None
    mode: Plain
    scope: Plain
    rows: list[LockedRow]
    target: NotRequired[Plain]
    """What is locked, in PostgreSQL's words, such as `transaction 754`."""


class StatementFacts(TypedDict):
    statement: Annotated[str, Text.SQL] | None
    """With every value masked but identifiers and states."""
    component: Annotated[Plain, InSchema(enum=COMPONENTS)]
    """The one that usually sends it."""
    other_components: NotRequired[list[Plain]]
    """Those that send the same statement. Only the session's host can tell which it was."""
    operation: Plain
    description: Plain


class Party(StatementFacts):
    """A transaction in a deadlock, or on either side of a lock wait."""

    trx_id: Plain | None
    thread_id: int | None
    """On PostgreSQL, the process id."""
    host: Host | None
    user: User | None
    active_seconds: int | None
    row_locks: int | None


class DeadlockedParty(Party):
    holds: list[LockFacts]
    waits_for: LockFacts | None
    blocked_by: int | None
    """On InnoDB a place in transactions, from 1. On PostgreSQL a process id."""


class Blocker(Party):
    idle: bool
    guessed: bool
    """The server did not name it, so it is the oldest transaction that holds a lock."""


class LockWait(TypedDict):
    seen_at: Time
    waited_seconds: int
    table: OfTable | None
    waiter: Party
    blocker: Blocker | None
    engine: NotRequired[Engine]


class DeadlockEvidence(TypedDict):
    occurred_at: Time | None
    time_zone_assumed: bool
    signature: Plain
    table: OfTable | None
    victim: int | None
    """A place in transactions, from 1."""
    transactions: list[DeadlockedParty]
    other_locks: list[LockFacts]
    advice: list[Plain]
    source: Plain
    parsed: Completeness
    unparsed_lines: list[Plain]
    """With all but InnoDB's and Airflow's own words masked."""
    engine: NotRequired[Engine]
    """If it is absent, innodb."""
    gaps: NotRequired[list[Plain]]
    """What the report lacks, and why."""
    before_start: NotRequired[bool]
    """It happened before the daemon started. A saved text gives neither this nor lock_waits."""
    lock_waits: NotRequired[list[LockWait]]


def is_recognised(statement: StatementFacts) -> bool:
    """A stored statement of the guard's has an operation and no component."""
    return statement["operation"] != "unknown"
