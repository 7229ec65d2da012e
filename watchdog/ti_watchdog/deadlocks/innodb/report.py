"""A deadlock report as the server wrote it.

Statements and record bytes can hold task arguments, so they stay out of every `repr`. Only
`explain` turns a report into something that may be shown or stored.
"""

from dataclasses import dataclass, field
from datetime import datetime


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
    """A record lock, or a table lock if it has no index."""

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


@dataclass(slots=True)
class Report:
    """`occurred_at` is naive where the text is in the server's local time and names no zone."""

    occurred_at: datetime | None = None
    victim: int | None = None
    transactions: list[Transaction] = field(default_factory=list)
    # MariaDB also names the locks of transactions that the report does not list.
    other_locks: list[Lock] = field(default_factory=list)
    search_too_deep: bool = False
    unparsed: list[str] = field(default_factory=list, repr=False)
    has_title: bool = False
    position: int = 0

    @property
    def locks(self) -> list[Lock]:
        """Every lock, those waited for first."""
        waited = [each.waits_for for each in self.transactions if each.waits_for]
        held = [lock for each in self.transactions for lock in each.holds]
        return waited + held + self.other_locks

    @property
    def has_detail(self) -> bool:
        """Whether any transaction can be told from those of other deadlocks."""
        return any(each.trx_id or each.thread_id for each in self.transactions)

    @property
    def is_headings_only(self) -> bool:
        return bool(self.transactions) and not self.has_detail and not self.unparsed
