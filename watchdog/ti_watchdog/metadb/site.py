"""The facts on which exposure is judged: the server, the release, and the clean-ups that run."""

from collections.abc import Mapping
from dataclasses import dataclass

from ti_watchdog.config.settings import AirflowSettings
from ti_watchdog.metadb.cleanups import Form, Process, Sightings, read_sightings
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.release import Release, identify_release, is_newer_than_known
from ti_watchdog.metadb.session import Dialect

FIRST_WITH_SCHEDULER_SWEEP = (3, 1, 0)


@dataclass(frozen=True, slots=True)
class Site:
    dialect: Dialect
    is_mariadb: bool
    server_version: str
    release: Release
    is_newer_than_known: bool
    row_level_locking: bool
    sightings: Sightings
    running: Mapping[Process, Mapping[Form, float]]
    """For each process that has a clean-up in this release. Empty if none was seen lately."""

    @property
    def unseen(self) -> list[Process]:
        return [process for process, forms in self.running.items() if not forms]

    def is_guarded(self, process: Process) -> bool:
        return self.running[process].keys() == {Form.GUARD}


def read_site(database: MetadataDatabase, airflow: AirflowSettings) -> Site:
    sightings = read_sightings(database)
    with database.snapshot() as snapshot:
        release = identify_release(snapshot.schema, airflow.release)
        has_sweep = release.first >= FIRST_WITH_SCHEDULER_SWEEP
        return Site(
            snapshot.dialect,
            snapshot.is_mariadb,
            snapshot.server_version,
            release,
            is_newer_than_known(snapshot.schema, release),
            airflow.row_level_locking,
            sightings,
            {
                process: sightings.running(process, airflow.parsing_cleanup_interval)
                for process in (Process if has_sweep else [Process.TRIGGERER])
            },
        )
