"""The causes of an incomplete run, and its evidence.

The field names are public. A field that is added must be `NotRequired`: stored incidents lack it.
"""

from enum import StrEnum
from typing import Annotated

from typing_extensions import TypedDict

from ti_watchdog.incident import InSchema, Plain, TaskId, Time


class Cause(StrEnum):
    TASK_REMOVED_UNFINISHED = "task_removed_unfinished"
    TASK_NEVER_RAN = "task_never_ran"
    TASK_NEVER_CREATED = "task_never_created"
    FAILED_WITHOUT_FAILED_TASK = "failed_without_failed_task"
    DAG_VERSION_GONE = "dag_version_gone"
    DAG_GONE = "dag_gone"


class Resolution(StrEnum):
    MENDED = "mended"
    RUN_DELETED = "run_deleted"


class Obstacle(StrEnum):
    """Why a task waited in vain for one upstream of it."""

    REMOVED = "removed"
    OUTSIDE_ITS_DATES = "outside_its_dates"
    NEVER_CREATED = "never_created"
    NO_RESULT = "no_result"


class IncompleteRun(TypedDict):
    id: int
    state: Plain | None
    run_type: Plain
    logical_date: Time | None
    queued_at: Time | None
    start_date: Time | None
    end_date: Time | None


class UndoneTask(TypedDict):
    task_id: TaskId
    map_index: int | None
    """The lowest of the rows concerned. Null if the task has no row."""
    rows: int
    state: Plain | None
    """For a task that was removed after it began, the state that it had before."""
    had_begun: bool
    started_at: Time | None
    """From Airflow 3.4, null for a task that waits for another try."""


class Blocker(TypedDict):
    task_id: TaskId
    map_index: int | None
    obstacle: Annotated[Plain, InSchema(enum=list(Obstacle))]


class Obstruction(TypedDict):
    """What kept the first of `tasks` from starting."""

    trigger_rule: Plain
    upstream_states: dict[str, int]
    blocker: Blocker | None
    """Null if the rows do not show which dependency was unmet."""


class UnparsedDag(TypedDict):
    last_parsed_at: Time | None
    has_import_errors: bool


class IncompleteEvidence(TypedDict):
    airflow_release: Plain
    run: IncompleteRun
    states: dict[str, int]
    """How many of the run's rows were in each."""
    tasks: list[UndoneTask]
    """At most 20. Empty if the whole run is held up."""
    tasks_total: int
    obstruction: Obstruction | None
    """Only of a run that failed."""
    dag: UnparsedDag | None
    """Only of a DAG that is no longer parsed."""
    advice: list[Plain]
    """What to do, in order. Do not parse it."""
