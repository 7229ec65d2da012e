"""Metrics of the check for incomplete runs."""

from ti_watchdog.checks import Metric, Readings
from ti_watchdog.incident import Confidence, Kind
from ti_watchdog.incomplete.evidence import Cause
from ti_watchdog.store.damage import open_by_cause
from ti_watchdog.store.store import Store

INCOMPLETE = Metric(
    "incomplete_runs",
    "gauge",
    "Runs that succeeded without some work, failed with no failed task, or can never end.",
    ("cause",),
)

METRICS = (INCOMPLETE,)


def from_store(store: Store) -> Readings:
    counts = open_by_cause(store, Kind.INCOMPLETE)
    return {INCOMPLETE: {(cause.value,): counts[cause, Confidence.CONFIRMED] for cause in Cause}}
