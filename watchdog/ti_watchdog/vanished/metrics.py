"""Metrics of the check for vanished task instances."""

from collections.abc import Mapping

from ti_watchdog.checks import Labels, Metric
from ti_watchdog.incident import Kind
from ti_watchdog.store.store import Store
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.terms import Cause, Removal

CHECK_NAME = "vanished"
LAST_LOSS_KEY = "last_loss"

OPEN_BY_DAG = """
SELECT dag_id, outcome, confidence, COUNT(*), MAX(opened_at) FROM incidents
WHERE kind = ? AND status = 'open'
GROUP BY confidence, dag_id, outcome ORDER BY confidence, MIN(opened_at)
"""

VANISHED = Metric(
    "vanished_task_instances_total",
    "counter",
    "Confirmed losses of a task instance.",
    ("cause",),
    tuple((cause.value,) for cause in Cause),
)
OPEN = Metric(
    "open_vanished_task_instances",
    "gauge",
    "Lost task instances that are neither back nor acknowledged.",
    ("dag_id", "outcome", "confidence"),
)
LAST_VANISHED = Metric(
    "last_vanished_timestamp_seconds", "gauge", "When a loss was last confirmed; 0 if never."
)
DAG_LAST_VANISHED = Metric(
    "dag_last_vanished_timestamp_seconds",
    "gauge",
    "When the DAG's newest open, confirmed loss was found.",
    ("dag_id",),
)
EXPLAINED = Metric(
    "explained_removals_total",
    "counter",
    "Task instances that Airflow removed on purpose.",
    ("reason",),
    tuple((reason.value,) for reason in Removal),
)
REWINDS = Metric(
    "database_rewinds_total", "counter", "Times the database went back in time.", (), ((),)
)
WATCHED_RUNS = Metric("watched_runs", "gauge", "Runs that each poll reads.")
WATCHED_ROWS = Metric("watched_task_instances", "gauge", "Task instances of the watched runs.")
UNJUDGED = Metric("unjudged_runs", "gauge", "Runs that the last audit could not judge.")
LAST_AUDIT = Metric(
    "last_audit_timestamp_seconds", "gauge", "When the daemon last finished auditing its window."
)

METRICS = (
    VANISHED,
    OPEN,
    LAST_VANISHED,
    DAG_LAST_VANISHED,
    EXPLAINED,
    REWINDS,
    WATCHED_RUNS,
    WATCHED_ROWS,
    UNJUDGED,
    LAST_AUDIT,
)


def from_store(store: Store) -> dict[Metric, Mapping[Labels, float]]:
    counts: dict[Labels, float] = {}
    newest: dict[Labels, float] = {}
    rows = store.file.query(OPEN_BY_DAG, (Kind.VANISHED.value,))
    for dag_id, outcome, confidence, count, opened_at in rows:
        counts[dag_id, outcome, confidence] = count
        if confidence == "confirmed":
            newest[dag_id,] = max(newest.get((dag_id,), 0), as_utc(opened_at).timestamp())
    last_loss = store.recall(CHECK_NAME, LAST_LOSS_KEY) or 0
    return {OPEN: counts, DAG_LAST_VANISHED: newest, LAST_VANISHED: {(): last_loss}}
