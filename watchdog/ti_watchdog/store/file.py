"""The SQLite file under the store: connections, transactions and errors."""

import contextlib
import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, BinaryIO

from ti_watchdog.errors import DamagedStateError, StateError
from ti_watchdog.store.migrations import FORMAT_VERSION, format_version, migrate

FILE_NAME, LOCK_NAME = "state.sqlite3", "daemon.lock"
BUSY_SECONDS = 10


class Access(Enum):
    READ = auto()
    """Changes nothing in the directory, and sees an older format as today's."""
    WRITE = auto()
    """Migrates the file too, unless an older daemon runs on it: that one would go blind."""
    OWN = auto()
    """Creates and migrates the file. It is for the daemon that holds the directory's lock."""


def lock_directory(directory: Path) -> BinaryIO | None:
    """It is held until the file is closed. None if a daemon holds it."""
    lock = os.fdopen(os.open(directory / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o660), "rb")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        lock.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return lock


class StateFile:
    """Safe to share between threads, each of which gets a connection of its own."""

    def __init__(self, directory: Path, access: Access) -> None:
        self.path = directory.absolute() / FILE_NAME
        self.is_damaged = False
        self._access = access
        self._local = threading.local()
        # SQLite's busy handler polls, and would let a busy writer starve the others.
        self._write_lock = threading.Lock()
        with self._errors():
            if access is not Access.OWN and not self.path.exists():
                raise StateError(
                    f"no state in {self.path.parent}: pass the daemon's directory as --state-dir"
                )
            connection = self._connection()
            is_older = format_version(connection, str(self.path)) < FORMAT_VERSION
            if is_older and access is Access.OWN:
                self._migrate(connection)
            elif is_older:
                if (lock := lock_directory(self.path.parent)) is None:
                    raise StateError(
                        f"an older ti-watchdog is running on {self.path.parent}: "
                        "use that release's command, or upgrade the daemon first"
                    )
                with lock:
                    self._migrate(connection)

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        with self._errors():
            return self._connection().execute(sql, parameters).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._write_lock, self._errors():
            connection = self._connection()
            connection.execute("BEGIN IMMEDIATE")
            try:
                yield connection
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """This thread's queries see the file as the first of them did. No writer waits for that."""
        self.query("BEGIN")
        try:
            yield
        finally:
            if (
                connection := getattr(self._local, "connection", None)
            ) and connection.in_transaction:
                self.query("ROLLBACK")

    def verify(self) -> None:
        """Read the whole file, so that damage shows now and not in the middle of an incident."""
        if (verdict := self.query("PRAGMA quick_check(1)")[0][0]) != "ok":
            self.is_damaged = True
            raise DamagedStateError(f"{self.path} is damaged: {' '.join(verdict.split())}")

    def close(self) -> None:
        """Close the calling thread's connection."""
        if connection := self._local.__dict__.pop("connection", None):
            connection.close()

    def _migrate(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        connection.execute("PRAGMA journal_mode = WAL")
        with self.transaction():
            migrate(connection, str(self.path))

    def _connection(self) -> sqlite3.Connection:
        connection: sqlite3.Connection | None = getattr(self._local, "connection", None)
        if self._access is Access.READ:
            return self._reader(connection)
        if connection is None:
            connection = sqlite3.connect(self.path, timeout=BUSY_SECONDS, isolation_level=None)
            self._local.connection = connection
            # A power cut may lose the last commits, saved values and incidents together; the next
            # poll then finds the same things again.
            connection.execute("PRAGMA synchronous = NORMAL")
            # Small, as each thread has its own and the kernel has one too.
            connection.execute("PRAGMA cache_size = -256")
            connection.execute("PRAGMA journal_size_limit = 16777216")
            connection.execute("PRAGMA temp_store = MEMORY")  # The root may be read-only.
        return connection

    def _reader(self, connection: sqlite3.Connection | None) -> sqlite3.Connection:
        """SQLite would create a log beside a file that has none, or fail where it may not.

        So a file at rest is read as one that cannot change, until it has changed after all.
        """
        status = self.path.stat()
        is_at_rest = not Path(f"{self.path.resolve()}-wal").exists()
        as_found = (status.st_mtime_ns, status.st_size) if is_at_rest else None
        if connection and self._local.as_found in (None, as_found):
            return connection
        self.close()
        uri = f"{self.path.as_uri()}?mode=ro&immutable={int(is_at_rest)}"
        connection = sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, uri=True)
        self._local.connection, self._local.as_found = connection, as_found
        if format_version(connection, str(self.path)) < FORMAT_VERSION:
            with contextlib.closing(connection) as older:
                # With no name it is a temporary file, which goes when it is closed.
                connection = self._local.connection = sqlite3.connect("", isolation_level=None)
                older.backup(connection)
            self._local.as_found = None
            migrate(connection, str(self.path))
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute("PRAGMA query_only = ON")
        return connection

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StateError(f"cannot use {self.path}: {error.strerror}") from None
        except sqlite3.Error as error:
            self.close()  # A connection opened while the file was read-only would stay so.
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                self.is_damaged = True
                raise DamagedStateError(f"{self.path} is damaged: {error}") from None
            raise StateError(f"cannot use {self.path}: {error}") from None
