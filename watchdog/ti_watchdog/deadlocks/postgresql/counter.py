"""PostgreSQL's own count of deadlocks. It describes them only in its log."""

from ti_watchdog.metadb.snapshot import Snapshot

DEADLOCKS = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"
"""Each poll: the server's count of deadlocks."""


def count_deadlocks(snapshot: Snapshot) -> int:
    count: int = snapshot.value(DEADLOCKS)
    return count
