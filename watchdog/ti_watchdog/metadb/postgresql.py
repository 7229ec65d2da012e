"""Sessions on PostgreSQL. Nothing is set for longer than a transaction, because PgBouncer hands
the same server session to Airflow afterwards."""

import contextlib
import math
import os
import socket
import threading
from datetime import datetime
from typing import Any

from sqlalchemy import NullPool, create_engine, text

from ti_watchdog.errors import (
    DatabaseError,
    LockedError,
    ReadTimeoutError,
    UnpermittedError,
    UnreachableError,
)
from ti_watchdog.metadb.session import APPLICATION_NAME, LOCK_WAIT_SECONDS, Session
from ti_watchdog.timestamps import as_utc

BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
PREPARE = text(f"""
SELECT clock_timestamp(),
       set_config('statement_timeout', :statement, true),
       set_config('idle_in_transaction_session_timeout', :idle, true),
       set_config('lock_timeout', '{LOCK_WAIT_SECONDS}s', true),
       set_config('TimeZone', 'UTC', true),
       set_config('DateStyle', 'ISO', true),
       set_config('jit', 'off', true),
       set_config('max_parallel_workers_per_gather', '0', true),
       set_config('search_path',
                  COALESCE(quote_ident(:schema), current_setting('search_path')), true)
""")


class PostgreSQLSession(Session):
    dialect = "postgresql"
    columns_query = """
        SELECT c.relname, a.attname
        FROM pg_catalog.pg_class c JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid
        WHERE c.relkind IN ('r', 'p') AND a.attnum > 0 AND NOT a.attisdropped
          AND c.relnamespace <> 'pg_catalog'::regnamespace AND pg_table_is_visible(c.oid)
          AND has_column_privilege(c.oid, a.attnum, 'SELECT')
    """

    _hang_guard: threading.Timer | None = None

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
        self.server_version = ".".join(map(str, engine.dialect.server_version_info or ()))

    def begin(self, seconds: float) -> datetime:
        self._guard_against_hang(seconds + self.settings.socket_timeout.total_seconds())
        self.connection.exec_driver_sql(BEGIN)
        limits = {"statement": _milliseconds(seconds), "idle": _milliseconds(seconds + 1)}
        row = self.connection.execute(PREPARE, {**limits, "schema": self.settings.schema_name})
        now: datetime = row.one()[0]
        return as_utc(now)

    def limit_statements(self, seconds: float) -> None:
        self.connection.exec_driver_sql(f"SET LOCAL statement_timeout = {_milliseconds(seconds)}")

    def end(self) -> None:
        self.connection.exec_driver_sql("ROLLBACK")
        self._stand_guard_down()

    def close(self) -> None:
        self._stand_guard_down()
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

    def _guard_against_hang(self, seconds: float) -> None:
        """libpq has no read time-out, so a timer shuts the socket of a server that went quiet."""
        driver: Any = self.connection.connection.driver_connection

        def shut_socket() -> None:
            with contextlib.suppress(Exception), socket.socket(fileno=os.dup(driver.fileno())) as s:
                s.shutdown(socket.SHUT_RDWR)

        self._hang_guard = threading.Timer(seconds, shut_socket)
        self._hang_guard.daemon = True
        self._hang_guard.start()

    def _stand_guard_down(self) -> None:
        if self._hang_guard:
            self._hang_guard.cancel()


def _milliseconds(seconds: float) -> str:
    return str(math.ceil(seconds * 1000))
