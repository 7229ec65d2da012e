"""Turns a report into an incident. Nothing that leaves this module holds a secret."""

from collections.abc import Iterable
from datetime import UTC, datetime, tzinfo
from itertools import islice
from typing import cast

from ti_watchdog.deadlocks.evidence import (
    Completeness,
    DeadlockedParty,
    DeadlockEvidence,
    LockedRow,
    LockFacts,
)
from ti_watchdog.deadlocks.explain import signatures
from ti_watchdog.deadlocks.innodb.parser import RECORDS_WITH_FIELDS
from ti_watchdog.deadlocks.innodb.records import decode_record
from ti_watchdog.deadlocks.innodb.report import Lock, Report, Transaction
from ti_watchdog.deadlocks.sql.attribution import UNKNOWN
from ti_watchdog.deadlocks.sql.masking import CUT_MARK, mask_unknown_text
from ti_watchdog.deadlocks.sql.statements import Statement, read_statement
from ti_watchdog.incident import Confidence, Incident, Kind, Status, incident_id
from ti_watchdog.timestamps import iso

LOCKS_SHOWN = 10
# InnoDB itself gives up on longer chains. Past this, who blocks whom is not worked out.
LONGEST_CYCLE = 200


def report_id(report: Report) -> str:
    """The same in every source, although one may lack the time and the victim.

    Transaction ids alone would not do: those of read-only transactions are reused.
    """
    if report.has_detail:
        facts = sorted(f"{t.trx_id}/{t.thread_id}/{t.query_id}" for t in report.transactions)
    else:
        facts = [str(report.occurred_at), *map(mask_unknown_text, report.unparsed)]
    return incident_id(Kind.DEADLOCK, *facts)


def occurred_at(report: Report, server_zone: tzinfo | None) -> datetime | None:
    moment = report.occurred_at
    if moment is None or moment.tzinfo:
        return moment
    return moment.replace(tzinfo=server_zone or UTC)


def explain(
    report: Report,
    detected_at: datetime,
    source: str,
    server_zone: tzinfo | None = None,
    is_airflow_2: bool | None = None,
) -> Incident[DeadlockEvidence]:
    """Without `server_zone`, a time that names no zone is taken as UTC, and marked."""
    statements = [read_statement(each.statement, is_airflow_2) for each in report.transactions]
    operations = [statement.operation for statement in statements]
    if report.has_detail:
        signature = signatures.signature_of(operations)
    else:
        signature = signatures.NO_DETAIL if report.is_headings_only else signatures.UNPARSED
    table = next((lock.table for lock in report.locks), None)
    task = _locked_task(report.locks)
    is_local_time = report.occurred_at is not None and report.occurred_at.tzinfo is None
    return Incident(
        id=report_id(report),
        kind=Kind.DEADLOCK,
        status=Status.RESOLVED,
        # With no detail, it may belong to another application on the same server.
        confidence=Confidence.CONFIRMED if report.has_detail else Confidence.SUSPECTED,
        detected_at=detected_at,
        summary=_summary(report, statements, table),
        dag_id=task.get("dag_id"),
        run_id=task.get("run_id"),
        task_id=task.get("task_id"),
        map_index=task.get("map_index"),
        group=signature,
        evidence={
            "occurred_at": iso(occurred_at(report, server_zone)),
            "time_zone_assumed": is_local_time and server_zone is None,
            "signature": signature,
            "table": table,
            "victim": report.victim,
            "transactions": [
                _transaction(transaction, statement, report)
                for transaction, statement in zip(report.transactions, statements, strict=True)
            ],
            "other_locks": [_lock(lock) for lock in report.other_locks[:LOCKS_SHOWN]],
            "advice": list(signatures.advice_for(signature, operations)),
            "source": source,
            "parsed": _completeness(report),
            "unparsed_lines": [mask_unknown_text(line) for line in report.unparsed],
        },
    )


def _transaction(transaction: Transaction, statement: Statement, report: Report) -> DeadlockedParty:
    return {
        "trx_id": transaction.trx_id,
        "thread_id": transaction.thread_id,
        **statement.as_evidence(),
        "host": transaction.host,
        "user": transaction.user,
        "active_seconds": transaction.active_seconds,
        "row_locks": transaction.row_locks,
        "holds": [_lock(lock) for lock in transaction.holds[:LOCKS_SHOWN]],
        "waits_for": _lock(transaction.waits_for) if transaction.waits_for else None,
        "blocked_by": _blocker(transaction, report),
    }


def _blocker(waiter: Transaction, report: Report) -> int | None:
    """The place of the transaction that this one waits for."""
    wanted = waiter.waits_for
    if wanted is None or len(report.transactions) > LONGEST_CYCLE:
        return None
    others = {place: t for place, t in enumerate(report.transactions, 1) if t is not waiter}
    for place, other in others.items():
        if any(wanted.overlaps(held) for held in other.holds[:LOCKS_SHOWN]):
            return place
    # MySQL 5.7 leaves out what the first transaction holds.
    return next(iter(others)) if len(others) == 1 else None


def _lock(lock: Lock) -> LockFacts:
    return {
        "schema": lock.schema,
        "table": lock.table,
        "index": lock.index,
        "mode": lock.mode,
        "scope": lock.scope,
        "rows": _rows(lock),
    }


def _rows(lock: Lock) -> list[LockedRow]:
    records = islice(lock.records.values(), RECORDS_WITH_FIELDS)
    return [row for record in records if (row := decode_record(lock.table, lock.index, record))]


def _locked_task(locks: Iterable[Lock]) -> LockedRow:
    """The whole names of the first locked row that has any. A name cut short would mislead."""
    for row in (row for lock in locks for row in _rows(lock)):
        if "dag_id" in row:
            whole = {name: each for name, each in row.items() if not str(each).endswith(CUT_MARK)}
            return cast(LockedRow, whole)
    return {}


def _completeness(report: Report) -> Completeness:
    if not report.has_detail:
        return "headings" if report.is_headings_only else "failed"
    is_whole = (
        (len(report.transactions) > 1 or report.search_too_deep)
        and all(each.trx_id and each.waits_for for each in report.transactions)
        and not report.unparsed
    )
    return "complete" if is_whole else "partial"


def _summary(report: Report, statements: list[Statement], table: str | None) -> str:
    if report.is_headings_only:
        return f"Deadlock of {len(statements)} transactions; the server logged no detail."
    if not report.has_detail:
        return "A deadlock report could not be parsed; its redacted lines are kept."
    parties = [
        f"transaction {transaction.trx_id or place}"
        if statement.operation is UNKNOWN
        else statement.operation.description
        for place, (transaction, statement) in enumerate(
            zip(report.transactions, statements, strict=True), 1
        )
    ]
    if len(parties) == 1:
        who = f"involving {parties[0]}"
    elif len(parties) <= 3:
        who = f"between {', '.join(parties[:-1])} and {parties[-1]}"
    else:
        who = f"among {len(parties)} transactions"
    where = f" on {table}" if table else ""
    victim = f"; InnoDB rolled back {parties[report.victim - 1]}" if report.victim else ""
    return f"Deadlock{where} {who}{victim}."
