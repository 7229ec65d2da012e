"""Metrics of deadlocks and lock waits."""

from ti_watchdog.checks import Metric

SOURCES = LOG_FILE, LOG_TABLE, STATUS, ACTIVITY = (
    "error_log_file",
    "error_log_table",
    "status",
    "activity",
)

INNODB_DEADLOCKS = Metric(
    "innodb_deadlocks_total", "counter", "Deadlocks by the server's own count, in all schemas."
)
POSTGRESQL_DEADLOCKS = Metric(
    "postgresql_deadlocks_total", "counter", "Deadlocks in this database by the server's own count."
)
REPORTS = Metric(
    "deadlock_reports_total",
    "counter",
    "Deadlocks in Airflow's schema that were captured. Those from before start-up do not count.",
    ("table", "signature"),
    starts_at_zero=(
        ("task_instance", "trigger_cleanup_vs_timeout_sweep"),
        ("task_instance", "trigger_cleanup_vs_trigger_event"),
        ("task_instance", "trigger_cleanup_vs_queueing"),
    ),
)
UNCAPTURED = Metric(
    "uncaptured_deadlocks_total",
    "counter",
    "Deadlocks that the server counted and for which no report was seen.",
    starts_at_zero=((),),
)
OTHER_SCHEMAS = Metric(
    "other_schema_deadlocks_total",
    "counter",
    "Deadlocks captured in other schemas or databases of the server. Their text is not kept.",
    starts_at_zero=((),),
)
SOURCE_UP = Metric(
    "deadlock_source_up", "gauge", "Whether this source of deadlock reports is read.", ("source",)
)
LOCK_WAITS = Metric("lock_waits", "gauge", "Transactions that wait for a lock on Airflow's tables.")
OLDEST_LOCK_WAIT = Metric(
    "oldest_lock_wait_seconds", "gauge", "Age of the longest such wait; 0 when there is none."
)
LOCK_WAIT_TIMEOUTS = Metric(
    "lock_wait_timeouts_total",
    "counter",
    "Row lock waits that ended in error 1205, by the server's own count, in all schemas.",
)

METRICS = (
    INNODB_DEADLOCKS,
    POSTGRESQL_DEADLOCKS,
    REPORTS,
    UNCAPTURED,
    OTHER_SCHEMAS,
    SOURCE_UP,
    LOCK_WAITS,
    OLDEST_LOCK_WAIT,
    LOCK_WAIT_TIMEOUTS,
)
