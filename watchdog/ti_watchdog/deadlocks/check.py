"""The daemon's deadlock check."""

from collections.abc import Iterator

from ti_watchdog.checks import Findings
from ti_watchdog.config.settings import Settings
from ti_watchdog.deadlocks import metrics
from ti_watchdog.errors import UnsupportedError
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.store.store import Store

INNODB_COUNT = """
SELECT "count" FROM information_schema.innodb_metrics WHERE name = 'lock_deadlocks'
"""
POSTGRESQL_COUNT = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"


class DeadlockCheck:
    def __init__(self, database: MetadataDatabase, settings: Settings) -> None:
        self._database = database

    def poll(self, store: Store) -> Iterator[Findings]:
        with self._database.snapshot(airflow_schema=False) as snapshot:
            if snapshot.dialect == "sqlite":
                raise UnsupportedError("SQLite has one writer at a time, and so no deadlocks")
            if snapshot.dialect == "postgresql":
                metric, count = metrics.POSTGRESQL_DEADLOCKS, snapshot.value(POSTGRESQL_COUNT)
            else:
                metric, count = metrics.INNODB_DEADLOCKS, snapshot.value(INNODB_COUNT)
        yield Findings(readings={metric: {(): count}})
