"""Sessions on SQLite."""

import sqlite3
import time
import zlib
from datetime import datetime
from pathlib import Path

from sqlalchemy import NullPool, create_engine

from ti_watchdog.errors import DatabaseError, LockedError, ReadTimeoutError, UnreachableError
from ti_watchdog.metadb.session import LOCK_WAIT_SECONDS, Session
from ti_watchdog.timestamps import utc_now

STEPS_BETWEEN_CLOCK_CHECKS = 100_000


class SQLiteSession(Session):
    dialect = "sqlite"
    columns_query = """
        SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
        WHERE t.type = 'table'
    """
    server_version = sqlite3.sqlite_version

    _deadline = float("inf")

    def connect(self) -> None:
        engine = create_engine(
            "sqlite://", creator=self._open, poolclass=NullPool, isolation_level="AUTOCOMMIT"
        )
        self.connection = engine.connect()

    def begin(self, seconds: float) -> datetime:
        self.limit_statements(seconds)
        self.connection.exec_driver_sql("BEGIN")
        return utc_now()

    def limit_statements(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def end(self) -> None:
        self._deadline = float("inf")
        self.connection.exec_driver_sql("ROLLBACK")

    def classify(self, error: BaseException) -> DatabaseError:
        name: str = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            return LockedError(str(error), name)
        if name.startswith("SQLITE_INTERRUPT"):
            return ReadTimeoutError(str(error), name)
        if name.startswith(("SQLITE_CANTOPEN", "SQLITE_NOTADB")):
            return UnreachableError(str(error), name)
        return DatabaseError(str(error), name)

    def _open(self) -> sqlite3.Connection:
        file = Path(self.url.database or "").absolute().as_uri()
        connection = sqlite3.connect(
            f"{file}?mode=ro", uri=True, timeout=LOCK_WAIT_SECONDS, check_same_thread=False
        )
        connection.create_function("crc32", 1, lambda text: zlib.crc32(text.encode()))
        connection.set_progress_handler(
            lambda: time.monotonic() > self._deadline, STEPS_BETWEEN_CLOCK_CHECKS
        )
        return connection
