"""Metrics of what this Airflow is exposed to."""

from ti_watchdog.checks import Metric

EXPOSURE = Metric(
    "exposure",
    "gauge",
    "1 for whether this Airflow is exposed to an upstream fault: yes, possibly or no.",
    ("fault", "exposed"),
)

METRICS = (EXPOSURE,)
