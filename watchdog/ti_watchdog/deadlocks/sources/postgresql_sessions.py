"""PostgreSQL's sessions and locks as they are now.

`pg_stat_activity` takes no lock, so it is asked first. `pg_locks` and `pg_blocking_pids` hold up
the lock manager for a moment, so they are asked only about sessions that may be waiting.
"""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from ti_watchdog.metadb.session import APPLICATION_NAME
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc

# Of another role's session, an account without pg_read_all_stats sees little but the names.
GLANCE = f"""
SELECT array_agg(pid) FILTER (WHERE wait_event_type = 'Lock'),
       array_agg(pid) FILTER (WHERE backend_start IS NULL),
       COUNT(backend_start) FILTER (WHERE application_name <> '{APPLICATION_NAME}')
FROM pg_catalog.pg_stat_activity
WHERE datname = current_database() AND usesysid IS NOT NULL
"""
"""Each poll, and without the log four times in each `deadlock_timeout`: who waits for a lock."""

SESSIONS = """
SELECT pid, datname, usename, host(client_addr), state, query, query_start,
       EXTRACT(EPOCH FROM clock_timestamp() - xact_start), CAST(backend_xid AS text),
       CASE WHEN :with_blockers THEN pg_blocking_pids(pid) END
FROM pg_catalog.pg_stat_activity WHERE pid IN :pids
"""
"""For a logged deadlock, a long wait, or 2 to 50 waits at once: the sessions and their blockers."""

# waitstart is new in PostgreSQL 14.
LOCKS = """
SELECT pid, granted, mode, locktype, to_jsonb(l) ->> 'waitstart',
       CASE locktype
         WHEN 'transactionid' THEN concat('transaction ', transactionid)
         WHEN 'tuple' THEN concat('tuple (', page, ',', tuple, ') of relation ', relation,
                                  ' of database ', database)
         WHEN 'relation' THEN concat('relation ', relation, ' of database ', database)
         WHEN 'virtualxid' THEN concat('virtual transaction ', virtualxid)
         WHEN 'advisory' THEN concat('advisory lock [', concat_ws(',', database, classid, objid,
                                                                  objsubid), ']')
         ELSE concat_ws(' ', locktype, database, relation, page, transactionid, classid, objid)
       END,
       (SELECT relname FROM pg_catalog.pg_class WHERE oid = l.relation),
       pg_table_is_visible(relation)
FROM pg_catalog.pg_locks l
WHERE pid = ANY(CAST(:pids AS integer[])) AND (NOT granted OR locktype = 'tuple' OR :with_held)
ORDER BY granted LIMIT 10000
"""
"""Each poll while a session waits or cannot be seen, and for a cycle: what is waited for."""


class Glance(NamedTuple):
    waiting: list[int]
    hidden: list[int]
    """Sessions of which the account may not know whether they wait."""
    seen: int
    """How many of the others are not the watchdog's own."""


class Session(NamedTuple):
    pid: int
    database: str | None
    user: str | None
    host: str | None
    is_idle: bool
    query: str | None
    query_start: datetime | None
    active_seconds: int | None
    trx_id: str | None
    blockers: list[int]
    """Those that hold the lock, and those that wait for it further ahead."""


class SessionLock(NamedTuple):
    pid: int
    is_granted: bool
    mode: str
    kind: str
    waiting_since: datetime | None
    target: str
    """In the words of the server's own report."""
    table: str | None
    is_in_another_schema: bool


def glance(source: Source) -> Glance:
    ((waiting, hidden, seen),) = source.rows(GLANCE)
    return Glance(waiting or [], hidden or [], seen)


def read_sessions(source: Source, pids: Collection[int], with_blockers: bool) -> dict[int, Session]:
    rows = source.rows(SESSIONS, pids=sorted(pids), with_blockers=with_blockers) if pids else ()
    return {
        pid: Session(
            pid,
            database,
            user,
            host,
            (state or "").startswith("idle"),
            query,
            as_utc(started),
            None if age is None else max(int(age), 0),
            trx_id,
            blockers or [],
        )
        for pid, database, user, host, state, query, started, age, trx_id, blockers in rows
    }


def read_locks(source: Source, pids: Collection[int], with_held: bool) -> list[SessionLock]:
    """A wait for a transaction gets the table of the row lock that its session holds meanwhile."""
    array = f"{{{','.join(map(str, pids))}}}"
    locks = [
        SessionLock(pid, granted, mode, kind, as_utc(since), target, table, is_visible is False)
        for pid, granted, mode, kind, since, target, table, is_visible in source.rows(
            LOCKS, pids=array, with_held=with_held
        )
    ]
    on_rows = {lock.pid: lock for lock in locks if lock.kind == "tuple"}
    return [
        lock._replace(table=row.table, is_in_another_schema=row.is_in_another_schema)
        if lock.kind == "transactionid" and (row := on_rows.get(lock.pid))
        else lock
        for lock in locks
    ]
