"""How a task that has no row at all gets one again, by release."""

from enum import Enum, auto

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import UNMAPPED, Key
from ti_watchdog.vanished.plan.steps import CannotPlanError

NEW_RUN = "Start a new run of the DAG with the same configuration, and leave this one as it is."
NEEDS_A_CHANGE = (
    "Airflow 3.0 creates a missing task's row only when the DAG has a new version. "
    "Publish a changed DAG, wait until Airflow shows the new version, and then use "
    "`ti-watchdog recover`. A new description is change enough. "
    "Look the lost task's job up first: in every run that is still active, "
    "the new version starts that task again without asking."
)


class Way(Enum):
    NOT_NEEDED = auto()
    BY_SCHEDULER = auto()
    """It checks an active run whenever none of its tries names the DAG's latest version."""
    ON_LATEST_VERSION = auto()
    BY_DRY_RUN = auto()
    BY_MARKING_A_ROW = auto()
    """Airflow 2's dry run needs a row with no index."""
    BY_MARKING_THE_RUN = auto()


def row_for_a_dry_run(case: Case) -> Key | None:
    usable = (
        key
        for key in case.rows
        if key.map_index == UNMAPPED and (task := case.task(key.task_id)) and not task.is_subdag
    )
    return min(usable, default=None)


def can_clear_on_latest(case: Case) -> bool:
    return bool(case.rows) and case.release.first >= (3, 1, 0)


def way_back(case: Case, marks_new_rows: bool = False) -> Way:
    """The scheduler starts a row as it creates it, which leaves no time for a mark."""
    if case.is_airflow_2:
        if row_for_a_dry_run(case):
            return Way.BY_DRY_RUN
        return Way.BY_MARKING_A_ROW if case.rows else Way.BY_MARKING_THE_RUN
    is_checked = not case.run.is_pinned and (case.dag.has_newer_version or not case.rows)
    if can_clear_on_latest(case) and (
        not is_checked or (marks_new_rows and not case.run.is_active)
    ):
        return Way.ON_LATEST_VERSION
    if is_checked:
        return Way.BY_SCHEDULER
    if not case.run.is_pinned:
        raise CannotPlanError(NEEDS_A_CHANGE)
    raise CannotPlanError(
        "The run is tied to a version of its DAG bundle, "
        f"and Airflow has no call that would create its missing row. {NEW_RUN}"
    )
