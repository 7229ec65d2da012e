"""How a task that has no row at all gets one again, by release."""

from enum import Enum, auto

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import UNMAPPED, Key
from ti_watchdog.vanished.plan.steps import CannotPlanError

NEW_RUN = "Start a new run of the DAG with the same configuration, and leave this one as it is."


class Way(Enum):
    NOT_NEEDED = auto()
    BY_SCHEDULER = auto()
    """It checks an active run whenever none of its tries names the DAG's latest version."""
    AFTER_A_CHANGE = auto()
    """The same, once someone has published such a version. Airflow 3.0 has no other way."""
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


def way_back(case: Case) -> Way:
    if case.is_airflow_2:
        if row_for_a_dry_run(case):
            return Way.BY_DRY_RUN
        return Way.BY_MARKING_A_ROW if case.rows else Way.BY_MARKING_THE_RUN
    if not case.run.is_pinned and (case.dag.has_newer_version or not case.rows):
        return Way.BY_SCHEDULER
    if case.rows and case.release.first >= (3, 1, 0):
        return Way.ON_LATEST_VERSION
    if not case.run.is_pinned:
        return Way.AFTER_A_CHANGE
    raise CannotPlanError(
        "The run is tied to a version of its DAG bundle, "
        f"and Airflow has no call that would create its missing row. {NEW_RUN}"
    )
