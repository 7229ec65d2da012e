"""Turns a report into an incident. Nothing that leaves this module holds a secret."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, tzinfo
from typing import cast

from ti_watchdog.deadlocks.evidence import (
    DeadlockedParty,
    DeadlockEvidence,
    Engine,
    LockedRow,
    LockFacts,
    is_recognised,
)
from ti_watchdog.deadlocks.report import (
    FROM_CLIENT,
    UNKNOWN_DATABASE,
    Lock,
    Report,
    Transaction,
    completeness,
    gaps_of,
    report_id,
)
from ti_watchdog.deadlocks.signatures import NO_DETAIL, UNPARSED, advice_for, signature_of
from ti_watchdog.deadlocks.sql.attribution import Statement, read_statement
from ti_watchdog.deadlocks.sql.masking import AIRFLOW_TABLES, CUT_MARK, mask_unknown_text
from ti_watchdog.incident import Confidence, Incident, Kind, Status
from ti_watchdog.timestamps import iso
from ti_watchdog.words import enumerated

SERVERS = {"innodb": "InnoDB", "postgresql": "PostgreSQL"}
LOCKS_SHOWN = 10
# InnoDB itself gives up on longer chains. Past this, who blocks whom is not worked out.
LONGEST_CYCLE = 200


def explain(
    report: Report,
    detected_at: datetime,
    source: str,
    server_zone: tzinfo | None = None,
    is_airflow_2: bool | None = None,
) -> Incident[DeadlockEvidence]:
    """Without `server_zone`, a time that names no zone is taken as UTC, and marked."""
    statements = [
        read_statement(each.statement, is_airflow_2, report.engine, each.is_statement_cut)
        for each in report.transactions
    ]
    if report.has_detail:
        signature = signature_of([each.operation for each in statements])
    else:
        signature = NO_DETAIL if report.is_headings_only else UNPARSED
    tables = [*(lock.table for lock in report.locks), *(each.table for each in statements[:1])]
    table = next(filter(None, tables), None)
    task = _locked_task(report.locks) or _named_task(statements)
    may_be_elsewhere = (
        source != "text"
        and (report.engine, report.database) == ("postgresql", None)
        and table not in AIRFLOW_TABLES
        and not any(each.components for each in statements)
    )
    is_local_time = report.occurred_at is not None and report.occurred_at.tzinfo is None
    incident: Incident[DeadlockEvidence] = Incident(
        id=report_id(report),
        kind=Kind.DEADLOCK,
        status=Status.RESOLVED,
        # With no detail, it may belong to another application on the same server.
        confidence=Confidence.SUSPECTED
        if may_be_elsewhere or not (report.has_detail or report.is_from_client)
        else Confidence.CONFIRMED,
        detected_at=detected_at,
        summary="",
        dag_id=task.get("dag_id"),
        run_id=task.get("run_id"),
        task_id=task.get("task_id"),
        map_index=task.get("map_index"),
        group=signature,
        evidence={
            "occurred_at": iso(report.moment(server_zone)),
            "time_zone_assumed": is_local_time and server_zone is None,
            "signature": signature,
            "table": table,
            "victim": report.victim,
            "transactions": [
                _transaction(transaction, statement, report)
                for transaction, statement in zip(report.transactions, statements, strict=True)
            ],
            "other_locks": [_lock(lock) for lock in report.other_locks[:LOCKS_SHOWN]],
            "advice": [],
            "source": source,
            "parsed": completeness(report),
            "unparsed_lines": [mask_unknown_text(line) for line in report.unparsed],
            "engine": report.engine,
            "gaps": [*gaps_of(report), *[UNKNOWN_DATABASE] * may_be_elsewhere],
        },
    )
    return worded(incident)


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
        "blocked_by": transaction.blocker_pid or _blocker(transaction, report),
    }


def _blocker(waiter: Transaction, report: Report) -> int | None:
    """The place of the transaction that this one waits for."""
    wanted = waiter.waits_for
    if wanted is None or report.engine == "postgresql" or len(report.transactions) > LONGEST_CYCLE:
        return None
    others = {place: t for place, t in enumerate(report.transactions, 1) if t is not waiter}
    for place, other in others.items():
        if any(wanted.overlaps(held) for held in other.holds[:LOCKS_SHOWN]):
            return place
    # MySQL 5.7 leaves out what the first transaction holds.
    return next(iter(others)) if len(others) == 1 else None


def _lock(lock: Lock) -> LockFacts:
    facts: LockFacts = {
        "schema": lock.schema,
        "table": lock.table,
        "index": lock.index,
        "mode": lock.mode,
        "scope": lock.scope,
        "rows": lock.rows,
    }
    if lock.target:
        facts["target"] = lock.target
    return facts


def _locked_task(locks: Iterable[Lock]) -> LockedRow:
    """The whole names of the first locked row that has any. A name cut short would mislead."""
    for row in (row for lock in locks for row in lock.rows):
        if "dag_id" in row:
            whole = {name: each for name, each in row.items() if not str(each).endswith(CUT_MARK)}
            return cast(LockedRow, whole)
    return {}


def _named_task(statements: list[Statement]) -> LockedRow:
    """Where no record is shown, the row of the first statement that names one."""
    rows = (each.named_row() for each in statements if each.table in ("task_instance", "dag_run"))
    return next((row for row in rows if "dag_id" in row), LockedRow())


def worded(incident: Incident[DeadlockEvidence]) -> Incident[DeadlockEvidence]:
    """With the summary and the advice that its evidence calls for."""
    found = incident.evidence
    return replace(
        incident, summary=_summary(found), evidence={**found, "advice": advice_for(found)}
    )


def _summary(found: DeadlockEvidence) -> str:
    engine, victim = found.get("engine", "innodb"), found["victim"]
    parties = [
        side["description"] if is_recognised(side) else _unnamed(side, place, engine)
        for place, side in enumerate(found["transactions"], 1)
    ]
    if found["signature"] in (NO_DETAIL, UNPARSED):
        if engine == "postgresql" or FROM_CLIENT in found.get("gaps", ()):
            return "A deadlock, of which the text shows no statement."
        if found["signature"] == NO_DETAIL:
            return f"Deadlock of {len(parties)} transactions; the server logged no detail."
        return "A deadlock report could not be parsed; its redacted lines are kept."
    if len(parties) == 1:
        who = f"involving {parties[0]}"
    elif len(parties) <= 3:
        who = f"between {enumerated(parties)}"
    else:
        who = f"among {len(parties)} transactions"
    where = f" on {found['table']}" if found["table"] else ""
    if not victim:
        return f"Deadlock{where} {who}."
    if len(parties) == 1:
        return f"Deadlock{where} {who}, which {SERVERS[engine]} rolled back."
    return f"Deadlock{where} {who}; {SERVERS[engine]} rolled back {parties[victim - 1]}."


def _unnamed(side: DeadlockedParty, place: int, engine: Engine) -> str:
    if engine == "postgresql" and side["thread_id"]:
        return f"process {side['thread_id']}"
    return f"transaction {side['trx_id'] or place}"
