"""Metrics of the check for orphaned triggers."""

from ti_watchdog.checks import Metric, Readings
from ti_watchdog.incident import Kind
from ti_watchdog.store.counts import confirmed_by_cause
from ti_watchdog.store.store import Store
from ti_watchdog.triggers.terms import OrphanCause

ORPHANED = Metric(
    "orphaned_triggers", "gauge", "Orphans that have outlasted their grace period.", ("cause",)
)
UNASSIGNED = Metric(
    "unassigned_triggers",
    "gauge",
    "Triggers that wait for a triggerer for a reason that may be intended.",
    ("reason",),
)
DEFERRED = Metric("deferred_task_instances", "gauge", "Task instances that are deferred.")
OLDEST_DEFERRAL = Metric("oldest_deferral_seconds", "gauge", "Age of the oldest deferral.")
HEARTBEAT_AGE = Metric(
    "heartbeat_age_seconds", "gauge", "Age of the component's freshest heartbeat.", ("component",)
)

METRICS = (ORPHANED, UNASSIGNED, DEFERRED, OLDEST_DEFERRAL, HEARTBEAT_AGE)


def from_store(store: Store) -> Readings:
    counts = confirmed_by_cause(store, Kind.ORPHANED)
    return {ORPHANED: {(cause.value,): counts.get(cause.value, 0) for cause in OrphanCause}}
