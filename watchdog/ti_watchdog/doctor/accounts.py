"""What the database account and the API account lack, and what they have too much of."""

import re
from collections.abc import Callable, Iterator

from ti_watchdog.doctor.finding import Finding
from ti_watchdog.errors import UnpermittedError, WatchdogError
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.mysql_server import grant, read_identity
from ti_watchdog.metadb.source import Snapshot
from ti_watchdog.recovery.api import AirflowApi
from ti_watchdog.recovery.readiness import missing_permissions
from ti_watchdog.triggers.queries import holder_tables
from ti_watchdog.triggers.watchers import watcher_tables
from ti_watchdog.vanished.read.runs import required_tables
from ti_watchdog.vanished.read.screening import size_tables
from ti_watchdog.vanished.read.surroundings import asset_tables

# GRANT SELECT, INSERT ON `airflow`.* TO `watchdog`@`%`
GRANT = re.compile(r"""GRANT (.+) ON [`"]?(.+?)[`"]?\.\S+ TO """)
WRITING = re.compile(r"\b(ALL PRIVILEGES|INSERT|UPDATE|DELETE|DROP|ALTER|CREATE)(?=,| \(|$)")
# Access denied for user 'watchdog'@'%' to database 'airflow'
DENIED_DATABASE = re.compile(r"for user ('.*'@'.*') to database '(.*)'")

MYSQL_GRANTS = "SHOW GRANTS"
"""Whether the account can write."""

POSTGRESQL_IDENTITY = "SELECT quote_ident(current_user), quote_ident(current_schema)"
"""The role and the schema, for the grant that it prints."""

POSTGRESQL_WRITES = """
SELECT DISTINCT privilege FROM pg_catalog.pg_class c,
       unnest(ARRAY['INSERT', 'UPDATE', 'DELETE', 'TRUNCATE']) privilege
WHERE c.relkind IN ('r', 'p') AND c.relnamespace <> 'pg_catalog'::regnamespace
  AND pg_table_is_visible(c.oid) AND has_table_privilege(c.oid, privilege)
"""
"""Whether the role can write."""

API_ACCOUNT = "api_account"
GRANT_IN_AIRFLOW = "Add that to the account's role."


def select_grant(snapshot: Snapshot) -> str:
    """On the whole schema, so that it also covers the tables of the next migration."""
    if snapshot.dialect == "postgresql":
        role, schema = snapshot.rows(POSTGRESQL_IDENTITY)[0]
        return grant(f"SELECT ON ALL TABLES IN SCHEMA {schema}", role)
    account, database = read_identity(snapshot)
    return _mysql_grant(database, account)


def grant_for_denial(message: str) -> str | None:
    """MySQL refuses the connection itself to an account with no grant in the database."""
    match = DENIED_DATABASE.search(message)
    return _mysql_grant(match[2], match[1]) if match else None


def read_access(snapshot: Snapshot) -> Finding:
    schema = snapshot.schema
    fix = None if snapshot.dialect == "sqlite" else select_grant(snapshot)
    try:
        schema.require(*required_tables(schema))
        holder_tables(schema)
    except UnpermittedError as error:
        return Finding("grants", "problem", f"Checks cannot run: {error}.", fix)
    optional = {
        "An audit can miss a mapped task's last index": size_tables(snapshot),
        "An incident cannot name the runs that assets started": asset_tables(schema),
        "An asset watcher that has no trigger is not noticed": watcher_tables(schema),
    }
    lacks = []
    for consequence, tables in optional.items():
        try:
            schema.require(*tables)
        except UnpermittedError as error:
            lacks.append(f"{consequence}: {error}.")
    if lacks:
        return Finding("grants", "warning", " ".join(lacks), fix)
    return Finding("grants", "ok", "Every table that the checks need can be read.")


def write_access(snapshot: Snapshot) -> Finding:
    if snapshot.dialect == "sqlite":
        return Finding("read_only", "ok", "The file is opened read-only.")
    if snapshot.dialect == "postgresql":
        privileges = {row[0] for row in snapshot.rows(POSTGRESQL_WRITES)}
    else:
        privileges = set(_mysql_writes(snapshot))
    if not privileges:
        return Finding("read_only", "ok", "The account cannot write.")
    return Finding(
        "read_only",
        "warning",
        f"The account can write ({', '.join(sorted(privileges))}), though the watchdog never does.",
        "Give the watchdog an account of its own that can only read.",
    )


def _mysql_writes(snapshot: Snapshot) -> Iterator[str]:
    """Only privilege names leave here: MariaDB's lines also hold the password's hash."""
    database = read_identity(snapshot).database
    for (line,) in snapshot.rows(MYSQL_GRANTS):
        if (granted := GRANT.match(line)) and _covers(granted[2], database):
            yield from WRITING.findall(granted[1])


def _covers(pattern: str, database: str) -> bool:
    wildcards = {"*": ".*", "%": ".*", "_": "."}
    parts = (wildcards.get(part, re.escape(part[-1])) for part in re.findall(r"\\?.", pattern))
    return re.fullmatch("".join(parts), database) is not None


def _mysql_grant(database: str, account: str) -> str:
    return grant(f"SELECT ON `{database.replace('`', '``')}`.*", account)


def api_account_finding(
    database: MetadataDatabase, connect: Callable[[bool], AirflowApi]
) -> Finding:
    """Whether `recover --apply` could work with this account of Airflow's API."""
    try:
        with database.reading() as source:
            api = connect(not source.schema.has_versions)
        if not (dags := api.sign_in().get("dags")):
            return Finding(
                API_ACCOUNT,
                "problem",
                "It sees no DAG: it needs can_read on DAGs.",
                GRANT_IN_AIRFLOW,
            )
        dag_id = dags[0]["dag_id"]
        if missing := missing_permissions(api, dag_id):
            return Finding(API_ACCOUNT, "problem", missing, GRANT_IN_AIRFLOW)
    except WatchdogError as error:
        return Finding(API_ACCOUNT, "problem", f"The account could not be checked: {error}")
    detail = f"It may do what `recover --apply` does. That was tried on {dag_id}, changing nothing."
    return Finding(API_ACCOUNT, "ok", detail)
