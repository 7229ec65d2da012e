"""A deadlock report in one form for every server and source, its id, and what it lacks.

Statements and record bytes can hold task arguments, so they stay out of every `repr`. Only
`explain` turns a report into something that may be shown or stored.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo

from ti_watchdog.deadlocks.evidence import Completeness, Engine, LockedRow
from ti_watchdog.deadlocks.sql.attribution import read_statement
from ti_watchdog.deadlocks.sql.masking import mask_unknown_text
from ti_watchdog.incident import Kind, incident_id
from ti_watchdog.words import counted

# InnoDB cuts a statement at about 3,000 characters. Nothing that names one comes later than this.
MAX_STATEMENT = 16_000

# An id, or what a person has put in its place before sharing the text: pid_A, <redacted>, ***.
ANY_ID = r"[\w<>\[\]{}*#?$-]{1,30}"

# The gaps that a report can have. They are stored, and the advice goes by two of them.
FROM_CLIENT = "This is the error that the losing side got. It does not show the other's statement."
NO_STATEMENT = "The error is not followed by `[SQL: ...]`, so the losing statement is not known."
NO_DETAIL_LINES = (
    "The message has no DETAIL: the server's log_error_verbosity is terse, or those lines were "
    "not copied."
)
UNKNOWN_DETAIL = "The message's DETAIL has a form that is not known: it was edited or damaged."
NO_CYCLE = "The text ends or is damaged inside the list of waits."
NO_STATEMENTS = "A statement is missing: the text ends early, or the server did not know it."
CUT_STATEMENT = "The server cut a statement off at track_activity_query_size."
ONE_SIDE = "The text has only one side of the deadlock: the rest of the report is cut off."
NO_START = "The start of a transaction is missing: the text begins inside the report."
NO_WAIT = "The lock that a transaction waits for is missing: the text is cut off or damaged there."
UNKNOWN_DATABASE = (
    "It may be another database's: log_line_prefix has no %d, and its sessions have ended."
)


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
    rows: list[LockedRow] = field(default_factory=list)
    """The identifiers in the first few records, as far as they could be decoded."""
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
    named: tuple[str, str] | None = field(default=None, repr=False)
    """Its process and its blocker as PostgreSQL's report has them, which may be in words."""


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
    has_unknown_detail: bool = False
    is_redacted: bool = False
    """Words stand in the place of its ids, and may stand for others in the next report."""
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


def report_id(report: Report) -> str:
    """The same in every source, although one may lack the time and the victim.

    The facts that make it can never change: stored ids depend on them.
    """
    if report.engine == "postgresql" and report.locks:
        facts = _of_postgresql(report)
    elif report.engine == "postgresql" or report.is_from_client:
        victim = report.transactions[0]
        statement = read_statement(victim.statement, engine=report.engine).masked
        facts = [report.engine, f"{victim.thread_id}/{statement}", *_when(report)]
    elif any(each.trx_id or each.thread_id for each in report.transactions):
        # Transaction ids alone would not do: those of read-only transactions are reused.
        facts = sorted(f"{t.trx_id}/{t.thread_id}/{t.query_id}" for t in report.transactions)
    else:
        facts = [str(report.occurred_at), *map(mask_unknown_text, report.unparsed)]
    if report.is_redacted and not report.is_from_client:
        facts += _when(report)
    return incident_id(Kind.DEADLOCK, *facts)


def _of_postgresql(report: Report) -> list[str]:
    """Only numbers count, as the words are translated."""
    parts = r"\S+" if report.is_redacted else r"\d+"
    waits = sorted(
        "/".join([str(side.thread_id), *re.findall(parts, side.waits_for.target or "")])
        for side in report.transactions
        if side.waits_for
    )
    # The same two sessions can deadlock on the same tables again, but not on one transaction.
    is_unique = any(lock.scope == "transaction" for lock in report.locks)
    return [report.engine, *waits, *([] if is_unique or report.is_from_client else _when(report))]


def _when(report: Report) -> list[str]:
    """A log may give only the second, or no time at all."""
    is_exact = report.occurred_at and report.occurred_at.microsecond
    return [str(report.occurred_at), *([] if is_exact else [str(report.position)])]


def completeness(report: Report) -> Completeness:
    if not report.has_detail and not report.is_from_client:
        return "headings" if report.is_headings_only else "failed"
    return "partial" if any(gap != CUT_STATEMENT for gap in gaps_of(report)) else "complete"


def gaps_of(report: Report) -> Iterator[str]:
    sides = report.transactions
    if report.is_from_client:
        yield FROM_CLIENT
        if not sides[0].statement:
            yield NO_STATEMENT
    elif report.engine == "postgresql":
        if not report.locks:
            yield UNKNOWN_DETAIL if report.has_unknown_detail else NO_DETAIL_LINES
        elif not is_cycle(sides):
            yield NO_CYCLE
        elif not all(each.statement for each in sides):
            yield NO_STATEMENTS
        if any(each.is_statement_cut for each in sides):
            yield CUT_STATEMENT
    elif report.has_detail:
        if len(sides) == 1 and not report.search_too_deep:
            yield ONE_SIDE
        elif not all(each.waits_for for each in sides):
            yield NO_WAIT
        if not all(each.trx_id for each in sides):
            yield NO_START
        if report.unparsed:
            yield f"{counted(len(report.unparsed), 'line')} had a form that is not known."


def is_cycle(sides: list[Transaction]) -> bool:
    pids, blockers = zip(
        *(each.named or (each.thread_id, each.blocker_pid) for each in sides), strict=True
    )
    return len(sides) > 1 and blockers == (*pids[1:], pids[0])
