"""Sessions on PostgreSQL. Nothing is set for longer than a transaction, because PgBouncer hands
the same server session to Airflow afterwards."""

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

from sqlalchemy import NullPool, create_engine

from ti_watchdog.errors import (
    DatabaseError,
    LockedError,
    ReadTimeoutError,
    UnpermittedError,
    UnreachableError,
)
from ti_watchdog.metadb.source import APPLICATION_NAME, LOCK_WAIT_SECONDS, Session, Values

BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"
# Statements that are sent in one message share a transaction, which ends with the last.
READ_ONLY = "SET TRANSACTION READ ONLY;"
# Each query is written for an index, which stale statistics must not make the planner give up.
PREPARE = f"""
SELECT set_config('statement_timeout', :_statement, true),
       set_config('idle_in_transaction_session_timeout', :_idle, true),
       set_config('lock_timeout', '{LOCK_WAIT_SECONDS}s', true),
       set_config('TimeZone', 'UTC', true),
       set_config('DateStyle', 'ISO', true),
       set_config('enable_seqscan', 'off', true),
       set_config('enable_hashjoin', 'off', true),
       set_config('enable_mergejoin', 'off', true),
       set_config('jit', 'off', true),
       set_config('max_parallel_workers_per_gather', '0', true),
       set_config('search_path',
                  COALESCE(quote_ident(:_schema), current_setting('search_path')), true);
"""
# The session's own DateStyle is back before a time is parsed, and JSON is parsed by its reader.
READ_AS_TEXT = ("timestamptz", "timestamp", "json", "jsonb")


class PostgreSQLSession(Session):
    dialect = "postgresql"
    clock = "clock_timestamp()"
    columns_query = """
        SELECT c.relname, a.attname
        FROM pg_catalog.pg_class c JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid
        WHERE c.relkind IN ('r', 'p') AND a.attnum > 0 AND NOT a.attisdropped
          AND c.relnamespace <> 'pg_catalog'::regnamespace AND pg_table_is_visible(c.oid)
          AND has_column_privilege(c.oid, a.attnum, 'SELECT')
    """

    _hang_guard: "_HangGuard"

    def connect(self) -> None:
        tls = self.settings.tls
        options = dict(self.url.query)
        if "ssl" in options:  # asyncpg's name
            options["sslmode"] = options.pop("ssl")
        arguments: dict[str, Any] = {
            "application_name": APPLICATION_NAME,
            "connect_timeout": math.ceil(self.settings.socket_timeout.total_seconds()),
            "sslmode": tls.mode or (tls.ca_file and "verify-full"),
            "sslrootcert": tls.ca_file,
            "sslcert": tls.cert_file,
            "sslkey": tls.key_file,
        }
        arguments = {name: str(value) for name, value in arguments.items() if value}
        engine = create_engine(
            self.url.set(query=options),
            poolclass=NullPool,
            isolation_level="AUTOCOMMIT",
            use_native_hstore=False,
            # Prepared statements would be left behind in a pooled session.
            connect_args={**arguments, "prepare_threshold": None},
        )
        self.connection = engine.connect()
        driver = self.connection.connection.driver_connection
        patience = self.seconds + self.settings.socket_timeout.total_seconds()
        self._hang_guard = _HangGuard(driver, patience)
        _adapt(driver)
        self.server_version = ".".join(map(str, engine.dialect.server_version_info or ()))

    def begin(self) -> None:
        self._hang_guard.arm()
        self.fetch(BEGIN + PREPARE, self._limits)

    def limit_statements(self, seconds: float) -> None:
        self.connection.exec_driver_sql(f"SET LOCAL statement_timeout = {_milliseconds(seconds)}")

    def end(self) -> None:
        self.connection.exec_driver_sql("ROLLBACK")
        self._hang_guard.disarm()

    def fetch_alone(self, sql: str, values: Values) -> Sequence[Any]:
        self._hang_guard.arm()
        try:
            return self.fetch(READ_ONLY + PREPARE + sql, {**values, **self._limits})
        finally:
            self._hang_guard.disarm()

    def close(self) -> None:
        if hasattr(self, "_hang_guard"):
            self._hang_guard.close()
        super().close()

    def classify(self, error: BaseException) -> DatabaseError:
        code: str | None = getattr(error, "sqlstate", None)
        message = str(error).partition("\n")[0]
        if code == "42501":
            return UnpermittedError(message, code)
        if code == "55P03":
            return LockedError(message, code)
        if code == "57014":
            return ReadTimeoutError(message, code)
        if code is None or code.startswith(("08", "28", "57P", "53300", "25P03")):
            return UnreachableError(message, code)
        return DatabaseError(message, code)

    @property
    def _limits(self) -> Values:
        return {
            "_statement": _milliseconds(self.seconds),
            "_idle": _milliseconds(self.seconds + 1),
            "_schema": self.settings.schema_name,
        }


class _HangGuard:
    """libpq has no read time-out, so a timer shuts the socket of a server that went quiet.

    To start a timer takes as long as a query, so one serves all the queries until it is due.
    """

    def __init__(self, driver: Any, seconds: float) -> None:
        self._driver, self._seconds = driver, seconds
        self._lock = threading.Lock()
        self._deadline: float | None = None
        self._timer: threading.Timer | None = None

    def arm(self) -> None:
        with self._lock:
            self._deadline = time.monotonic() + self._seconds
            self._timer = self._timer or self._started(self._seconds)

    def disarm(self) -> None:
        self._deadline = None

    def close(self) -> None:
        with self._lock:
            self._deadline = None
            if self._timer:
                self._timer.cancel()

    def _started(self, seconds: float) -> threading.Timer:
        timer = threading.Timer(seconds, self._look)
        timer.daemon = True
        timer.start()
        return timer

    def _look(self) -> None:
        with self._lock:
            self._timer = None
            if (deadline := self._deadline) is None:
                return
            if (left := deadline - time.monotonic()) > 0:
                self._timer = self._started(left)
                return
            with (
                contextlib.suppress(Exception),
                socket.socket(fileno=os.dup(self._driver.fileno())) as line,
            ):
                line.shutdown(socket.SHUT_RDWR)


def _adapt(driver: Any) -> None:
    """Let one message carry several statements, of which only the last gives the result."""
    # Not at the top: only those who use PostgreSQL should pay for the driver's memory.
    from psycopg import ClientCursor
    from psycopg.types.string import TextLoader

    class Cursor(ClientCursor[Any]):
        def execute(self, *arguments: Any, **options: Any) -> Self:
            super().execute(*arguments, **options)
            while self.nextset():
                pass
            return self

    driver.cursor_factory = Cursor
    for name in READ_AS_TEXT:
        driver.adapters.register_loader(name, TextLoader)


def _milliseconds(seconds: float) -> str:
    return str(math.ceil(seconds * 1000))
