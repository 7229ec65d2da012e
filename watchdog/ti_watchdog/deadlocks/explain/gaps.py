"""How much of a deadlock its report shows, and why no more."""

from collections.abc import Iterator

from ti_watchdog.deadlocks.evidence import Completeness
from ti_watchdog.deadlocks.postgresql.message import is_cycle
from ti_watchdog.deadlocks.report import Report
from ti_watchdog.words import counted

FROM_CLIENT = "This is the error that the losing side got. It does not show the other's statement."
NO_STATEMENT = "The error is not followed by `[SQL: ...]`, so the losing statement is not known."
NO_DETAIL = (
    "The message has no DETAIL: the server's log_error_verbosity is terse, or those lines were "
    "not copied."
)
NO_CYCLE = "The text ends or is damaged inside the list of waits."
NO_STATEMENTS = "A statement is missing: the text ends early, or the server did not know it."
CUT_STATEMENT = "The server cut a statement off at track_activity_query_size."
ONE_SIDE = "The text has only one side of the deadlock: the rest of the report is cut off."
NO_START = "The start of a transaction is missing: the text begins inside the report."
NO_WAIT = "The lock that a transaction waits for is missing: the text is cut off or damaged there."
UNKNOWN_DATABASE = (
    "It may be another database's: log_line_prefix has no %d, and its sessions have ended."
)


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
            yield NO_DETAIL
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
