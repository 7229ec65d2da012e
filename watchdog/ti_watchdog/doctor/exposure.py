"""Whether this Airflow has the two upstream faults."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from ti_watchdog.checks import Labels, Metric
from ti_watchdog.config.settings import AirflowSettings
from ti_watchdog.doctor.metrics import EXPOSURE
from ti_watchdog.metadb.release import Release, identify_release
from ti_watchdog.metadb.snapshot import Snapshot

# The trigger clean-up takes a lock from 3.3.1, and checks again before it deletes from 3.4.0.
CASCADE_RELEASES = Release((3, 3, 1), (3, 4, 0))
# The two statements are the same throughout these releases.
DEADLOCK_RELEASES = Release((3, 1, 0), (3, 4, 0))


class Exposed(StrEnum):
    YES = "yes"
    POSSIBLY = "possibly"
    NO = "no"


class Exposure(NamedTuple):
    exposed: Exposed
    detail: str
    fix: str | None = None


def exposures(snapshot: Snapshot, airflow: AirflowSettings) -> dict[str, Exposure]:
    release = identify_release(snapshot.schema, airflow.release)
    return {
        "trigger_cascade": _cascade(snapshot, release, airflow.row_level_locking),
        "deadlock": _deadlock(snapshot, release),
    }


def exposure_readings(
    snapshot: Snapshot, airflow: AirflowSettings
) -> dict[Metric, Mapping[Labels, float]]:
    return {
        EXPOSURE: {
            (fault, answer.value): exposure.exposed is answer
            for fault, exposure in exposures(snapshot, airflow).items()
            for answer in Exposed
        }
    }


def _cascade(snapshot: Snapshot, release: Release, row_level_locking: bool) -> Exposure:
    if not release.overlaps(CASCADE_RELEASES):
        return Exposure(Exposed.NO, "only 3.3.1 and 3.3.2 have the race, and 3.4.0 mends it")
    if snapshot.dialect != "mysql":
        return Exposure(Exposed.NO, "the race is in the statements that Airflow sends to MySQL")
    if snapshot.is_mariadb or not row_level_locking:
        where = "on MariaDB" if snapshot.is_mariadb else "without row-level locking"
        return Exposure(Exposed.NO, f"{where} Airflow omits the lock that causes the race")
    fix = "upgrade to Airflow 3.4.0 or later, which mends it"
    if release.is_within(CASCADE_RELEASES):
        return Exposure(
            Exposed.YES, f"the trigger clean-up of {release} can delete a task's row", fix
        )
    return Exposure(
        Exposed.POSSIBLY,
        "3.3.1 and 3.3.2 have the race and 3.3.0 does not, but they share one schema",
        f"set airflow.release to be sure; {fix}",
    )


def _deadlock(snapshot: Snapshot, release: Release) -> Exposure:
    if snapshot.dialect == "sqlite":
        return Exposure(Exposed.NO, "SQLite has one writer at a time")
    if snapshot.dialect != "mysql":
        return Exposure(Exposed.NO, "it comes from the way that InnoDB locks index ranges")
    if release.is_within(DEADLOCK_RELEASES):
        return Exposure(
            Exposed.YES,
            "the trigger clean-up can deadlock with the scheduler, which ends one of the two",
            "no release is known to mend it; from 3.4.1 the triggerer retries instead of exiting",
        )
    if release.first >= (3, 4, 0):
        detail = "the statements can still collide, but from 3.4.1 the triggerer retries"
    else:
        detail = "this release has similar statements; the fault was reported on 3.2.0"
    return Exposure(Exposed.POSSIBLY, detail)
