"""What each kind of server needs to give a read-only snapshot that ends on time."""

from abc import ABC, abstractmethod
from datetime import datetime
from typing import ClassVar, Literal

from sqlalchemy import Connection
from sqlalchemy.engine import URL

from ti_watchdog.config.database import DatabaseSettings
from ti_watchdog.errors import DatabaseError, UnreachableError

Dialect = Literal["mysql", "postgresql", "sqlite"]

APPLICATION_NAME = "ti-watchdog"
LOCK_WAIT_SECONDS = 1


class FileGoneError(UnreachableError):
    """The database's file is absent or empty, so whatever is there later is another database."""


class Session(ABC):
    """One connection. It is in autocommit mode, so transactions are only those begun here."""

    dialect: ClassVar[Dialect]
    columns_query: ClassVar[str]
    """Lists `(table, column)` for Airflow's schema."""
    indexes_query: ClassVar[str | None] = None

    connection: Connection
    is_mariadb = False
    server_version = ""
    file_id: tuple[int, ...] | None = None
    """Which file it reads, if the database is one."""

    def __init__(self, url: URL, settings: DatabaseSettings) -> None:
        self.url = url
        self.settings = settings

    @abstractmethod
    def connect(self) -> None: ...

    @abstractmethod
    def begin(self, seconds: float) -> datetime:
        """Open a snapshot whose statements may take `seconds`, and return the server's time."""

    @abstractmethod
    def limit_statements(self, seconds: float) -> None: ...

    @abstractmethod
    def end(self) -> None: ...

    @abstractmethod
    def classify(self, error: BaseException) -> DatabaseError:
        """Translate the driver's error."""

    def close(self) -> None:
        if hasattr(self, "connection"):
            # Invalidating closes the socket without first trying to roll back over it.
            self.connection.invalidate()
            self.connection.close()
