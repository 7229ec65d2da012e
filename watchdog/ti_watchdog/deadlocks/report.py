"""A deadlock report as it was written, in one form for every server and source.

Statements and record bytes can hold task arguments, so they stay out of every `repr`. Only
`explain` turns a report into something that may be shown or stored.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo

from ti_watchdog.deadlocks.evidence import Engine

# InnoDB cuts a statement at about 3,000 characters. Nothing that names one comes later than this.
MAX_STATEMENT = 16_000


@dataclass(frozen=True, slots=True)
class Field:
    """One column of an index record. InnoDB prints at most the first 30 bytes."""

    data: bytes = field(repr=False)
    cut: bool = False


@dataclass(slots=True)
class Record:
    """A locked index record. `fields` is keyed by position; SQL NULL is None."""

    heap_no: int
    field_count: int | None
    fields: dict[int, Field | None] = field(default_factory=dict)


@dataclass(slots=True)
class Lock:
    """InnoDB's record lock, its table lock if it has no index, or any lock of PostgreSQL's."""

    schema: str | None
    table: str
    index: str | None
    mode: str
    scope: str
    trx_id: str
    waiting: bool
    page: tuple[int, int] | None = None
    records: dict[int, Record] = field(default_factory=dict)
    """By their number in the page."""
    target: str | None = None
    """What is locked, in PostgreSQL's words."""

    def overlaps(self, other: "Lock") -> bool:
        """Whether both locks are on one thing, as far as the report shows."""
        if (self.schema, self.table, self.page) != (other.schema, other.table, other.page):
            return False
        if not self.records or not other.records:
            return True
        return not self.records.keys().isdisjoint(other.records.keys())


@dataclass(slots=True)
class Transaction:
    trx_id: str | None = None
    thread_id: int | None = None
    query_id: int | None = None
    active_seconds: int | None = None
    row_locks: int | None = None
    host: str | None = None
    user: str | None = None
    statement: str | None = field(default=None, repr=False)
    holds: list[Lock] = field(default_factory=list)
    waits_for: Lock | None = None
    blocker_pid: int | None = None
    """PostgreSQL names it. InnoDB's is worked out from the locks."""
    is_statement_cut: bool = False


@dataclass(slots=True)
class Report:
    """`occurred_at` is naive where the text does not show which zone its time is in."""

    occurred_at: datetime | None = None
    victim: int | None = None
    transactions: list[Transaction] = field(default_factory=list)
    # MariaDB also names the locks of transactions that the report does not list.
    other_locks: list[Lock] = field(default_factory=list)
    search_too_deep: bool = False
    unparsed: list[str] = field(default_factory=list, repr=False)
    has_title: bool = False
    position: int = 0
    engine: Engine = "innodb"
    database: str | None = None
    """PostgreSQL's, if it is known. InnoDB's locks name their schemas."""
    is_from_client: bool = False
    """It is the error that the victim got, and not the server's own report."""
    is_finished: bool = False
    """Nothing that is written after it can still belong to it."""

    def moment(self, server_zone: tzinfo | None) -> datetime | None:
        if self.occurred_at is None or self.occurred_at.tzinfo:
            return self.occurred_at
        return self.occurred_at.replace(tzinfo=server_zone or UTC)

    @property
    def locks(self) -> list[Lock]:
        """Every lock, those waited for first."""
        waited = [each.waits_for for each in self.transactions if each.waits_for]
        held = [lock for each in self.transactions for lock in each.holds]
        return waited + held + self.other_locks

    @property
    def has_detail(self) -> bool:
        """Whether any transaction can be told from those of other deadlocks."""
        return any(each.trx_id or each.thread_id or each.statement for each in self.transactions)

    @property
    def is_headings_only(self) -> bool:
        return bool(self.transactions) and not self.has_detail and not self.unparsed
