"""Airflow's long-running components, from their heartbeats."""

from dataclasses import dataclass
from datetime import timedelta

from ti_watchdog.incident import Json
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import as_utc

COMPONENTS = {
    "SchedulerJob": "scheduler",
    "TriggererJob": "triggerer",
    "DagProcessorJob": "dag-processor",
}

LIVE_JOBS = """
SELECT id, job_type, hostname, latest_heartbeat FROM job {index}
WHERE job_type IN :types AND latest_heartbeat > :since AND end_date IS NULL ORDER BY id
"""
FRESHEST_HEARTBEAT = "SELECT MAX(latest_heartbeat) FROM job WHERE job_type = :job_type"


@dataclass(frozen=True, slots=True)
class Job:
    id: int
    component: str
    hostname: str | None
    heartbeat_age: float

    def to_json(self) -> Json:
        return {
            "id": self.id,
            "component": self.component,
            "hostname": self.hostname,
            "heartbeat_age_seconds": round(self.heartbeat_age, 1),
        }


def live_jobs(snapshot: Snapshot, heartbeat_limit: timedelta) -> list[Job]:
    rows = snapshot.rows(
        LIVE_JOBS.format(index=snapshot.schema.using("job_type_heart")),
        types=list(COMPONENTS),
        since=snapshot.now - heartbeat_limit,
    )
    return [
        Job(job_id, COMPONENTS[job_type], hostname, snapshot.age(as_utc(heartbeat)))
        for job_id, job_type, hostname, heartbeat in rows
    ]


def freshest_heartbeat_ages(snapshot: Snapshot) -> dict[str, float]:
    """By component, for those that have ever run. Negative if Airflow's clock is ahead."""
    return {
        component: snapshot.age(as_utc(heartbeat))
        for job_type, component in COMPONENTS.items()
        if (heartbeat := snapshot.value(FRESHEST_HEARTBEAT, job_type=job_type))
    }
