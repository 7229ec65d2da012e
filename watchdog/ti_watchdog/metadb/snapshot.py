"""One short, consistent, read-only view of the metadata database."""

import time
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from sqlalchemy import TextClause, bindparam, text
from sqlalchemy.exc import DBAPIError

from ti_watchdog.errors import ReadTimeoutError
from ti_watchdog.metadb.schema import Schema
from ti_watchdog.metadb.session import Session
from ti_watchdog.timestamps import as_utc

# The server's statement limit is tightened only when it is this far off, which saves round trips.
LIMIT_SLACK_SECONDS = 0.25


class Snapshot:
    schema: Schema
    was_replaced = False
    """As `MetadataDatabase.was_replaced`."""

    def __init__(self, session: Session, seconds: float) -> None:
        self._session = session
        self._limit = seconds
        self._deadline = time.monotonic() + seconds
        self.dialect = session.dialect
        self.is_mariadb = session.is_mariadb
        self.server_version = session.server_version
        self.now = session.begin(seconds)
        """The server's clock, against which every age is measured."""

    def rows(self, sql: str, /, **parameters: object) -> Sequence[Any]:
        """Run a query. Write `:name` for a value, `IN :name` for a list, and quote as `"name"`."""
        lists = tuple(name for name, value in parameters.items() if isinstance(value, list))
        values = {name: self._bound(value) for name, value in parameters.items()}
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise ReadTimeoutError("a read took longer than database.transaction_timeout")
        try:
            if remaining < self._limit - LIMIT_SLACK_SECONDS:
                self._session.limit_statements(remaining)
                self._limit = remaining
            return self._session.connection.execute(_statement(sql, lists), values).all()
        except DBAPIError as error:
            raise self._session.classify(error.orig or error) from None

    def value(self, sql: str, /, **parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, **parameters)
        return rows[0][0] if rows else None

    @property
    def join_in_order(self) -> str:
        """SQL for a join that MySQL must not start from the other table."""
        return "STRAIGHT_JOIN" if self.dialect == "mysql" else "JOIN"

    def age(self, moment: datetime) -> float:
        return (self.now - moment).total_seconds()

    def _bound(self, value: object) -> object:
        if isinstance(value, list):
            return [self._bound(item) for item in value]
        if isinstance(value, datetime) and self.dialect != "postgresql":
            return as_utc(value).replace(tzinfo=None).isoformat(" ", "microseconds")
        return value


@lru_cache(maxsize=256)
def _statement(sql: str, lists: tuple[str, ...]) -> TextClause:
    return text(sql).bindparams(*(bindparam(name, expanding=True) for name in lists))
