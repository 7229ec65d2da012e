"""Which sources of deadlocks and lock waits can be read, and what is missing."""

from ti_watchdog.config.settings import Settings
from ti_watchdog.deadlocks.check import NO_DEADLOCKS_IN_SQLITE
from ti_watchdog.doctor.finding import Finding
from ti_watchdog.doctor.innodb_locks import innodb_findings
from ti_watchdog.doctor.postgresql_locks import postgresql_findings
from ti_watchdog.metadb.database import MetadataDatabase


def deadlock_findings(database: MetadataDatabase, settings: Settings) -> list[Finding]:
    """Raises `DatabaseError` only if the server does not answer."""
    if not settings.deadlocks.enabled:
        return [Finding("deadlocks", "info", "The check is switched off.")]
    with database.reading(airflow_schema=False) as source:
        if source.dialect == "sqlite":
            return [Finding("deadlocks", "info", f"{NO_DEADLOCKS_IN_SQLITE}.")]
        if source.dialect == "postgresql":
            return postgresql_findings(source, settings.deadlocks)
    return innodb_findings(database, settings.deadlocks.error_log)
