"""Metrics of what this Airflow is exposed to."""

from collections.abc import Mapping

from ti_watchdog.checks import Labels, Metric
from ti_watchdog.doctor.exposure import Exposed, exposures
from ti_watchdog.doctor.site import Site

EXPOSURE = Metric(
    "exposure",
    "gauge",
    "1 for whether this Airflow is exposed to an upstream fault: yes, possibly or no.",
    ("fault", "exposed"),
)
EXPOSURE_OBSERVED = Metric(
    "exposure_observed",
    "gauge",
    "1 if every clean-up was seen in the statement digests; 0 if the release had to stand in.",
)
GUARD_ACTIVE = Metric(
    "guard_active",
    "gauge",
    "1 if the process runs only the guard's clean-up; absent while none of its own is seen.",
    ("process",),
)

METRICS = (EXPOSURE, EXPOSURE_OBSERVED, GUARD_ACTIVE)


def exposure_readings(site: Site) -> dict[Metric, Mapping[Labels, float]]:
    return {
        EXPOSURE: {
            (fault, answer.value): exposure.exposed is answer
            for fault, exposure in exposures(site).items()
            for answer in Exposed
        },
        EXPOSURE_OBSERVED: {(): not site.unseen} if site.dialect == "mysql" else {},
        GUARD_ACTIVE: {
            (process.value,): site.is_guarded(process)
            for process, running in site.running.items()
            if running
        },
    }
