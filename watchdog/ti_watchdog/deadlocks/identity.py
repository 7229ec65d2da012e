"""A deadlock's id. The facts that make it can never change: stored ids depend on them."""

import re

from ti_watchdog.deadlocks.report import Report
from ti_watchdog.deadlocks.sql.masking import mask_unknown_text
from ti_watchdog.deadlocks.sql.statements import read_statement
from ti_watchdog.incident import Kind, incident_id


def report_id(report: Report) -> str:
    """The same in every source, although one may lack the time and the victim."""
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
    return incident_id(Kind.DEADLOCK, *facts)


def _of_postgresql(report: Report) -> list[str]:
    """Only numbers count, as the words are translated."""
    waits = sorted(
        "/".join([str(side.thread_id), *re.findall(r"\d+", side.waits_for.target or "")])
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
