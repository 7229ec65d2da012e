"""Reads a deadlock from the error that its victim got, as Airflow's own log has it.

SQLAlchemy adds the statement to the driver's message. The parameters after it are never read.
"""

import ast
import contextlib
import re
from collections.abc import Iterator
from datetime import datetime

from ti_watchdog.deadlocks.postgresql.origin import parse_time
from ti_watchdog.deadlocks.postgresql.parser import parse_log
from ti_watchdog.deadlocks.report import MAX_STATEMENT, Report, Transaction

# MySQLdb.OperationalError: (1213, 'Deadlock found when trying to get lock; try restarting ...')
# sqlalchemy.exc.OperationalError: (psycopg2.errors.DeadlockDetected) deadlock detected
_ERROR = re.compile(
    r"(?P<innodb>\b1213\b.{0,20}Deadlock found)"
    r"|DeadlockDetected(?:Error)?\W{1,4}(?:deadlock detected|$)"
    r"|(?:OperationalError|TransactionRollbackError)\W{1,3}deadlock detected"
)
# Python prints the driver's error, and then SQLAlchemy's for the same deadlock.
_CHAINED = re.compile(r"The above exception was|During handling of the above")
# A session that is used after its rollback raises the same deadlock again.
_REPEATED = "Original exception was"
_STATEMENT = re.compile(r"\s*\[SQL:\s?(.*)")
_AFTER_STATEMENT = re.compile(r"\s*(?:\[parameters:|\(Background on|```)")
# [2026-01-05T10:00:03.120+0000] {scheduler_job_runner.py:1016} ERROR - ...
_LOG_LINE = re.compile(r"\s*\[?\d{4}-\d\d-\d\d[T ,]")
LONGEST_MESSAGE_LINES = 500


def parse_tracebacks(lines: list[str]) -> Iterator[Report]:
    """A report's position is the number of its first line."""
    report: Report | None = None
    logged_at: datetime | None = None
    is_chained = False
    for number, line in enumerate(lines):
        if _LOG_LINE.match(line):
            logged_at = parse_time(line[:50])
        is_chained |= bool(_CHAINED.search(line))
        if line.startswith("{") or (error := _ERROR.search(line)) is None:
            continue
        message = _message_after(lines, number)
        found = _of_innodb() if error["innodb"] else _of_postgresql(message)
        found.occurred_at, found.position, found.is_from_client = logged_at, number, True
        statement = found.transactions[0].statement = _statement_in(message)
        if report is None:
            report = found
        elif is_chained and not report.transactions[0].statement:
            report = found if statement else report
        elif not (_REPEATED in line or is_chained) or statement not in (
            None,
            report.transactions[0].statement,
        ):
            yield report
            report = found
        is_chained = False
    if report:
        yield report


def _message_after(lines: list[str], number: int) -> list[str]:
    message = []
    for place in range(number + 1, min(number + LONGEST_MESSAGE_LINES, len(lines))):
        line = lines[place]
        if _AFTER_STATEMENT.match(line) or _LOG_LINE.match(line) or _ERROR.search(line):
            break
        message.append(line)
    return message


def _of_innodb() -> Report:
    return Report(victim=1, transactions=[Transaction()])


def _of_postgresql(message: list[str]) -> Report:
    untold = Report(victim=1, transactions=[Transaction()], engine="postgresql")
    return next(parse_log((0, f"{line}\n") for line in message), untold)


def _statement_in(message: list[str]) -> str | None:
    statement: list[str] = []
    for line in message:
        if statement:
            statement.append(line)
        elif start := _STATEMENT.match(line):
            statement.append(start[1])
        elif _CHAINED.search(line) or "Traceback (most recent" in line:
            break
        if statement and line.rstrip().endswith("]"):
            break
    text = "\n".join(statement).strip().removesuffix("]")[:MAX_STATEMENT]
    if re.match(r"""u?['"]""", text):  # Before 1.3, SQLAlchemy wrote it as Python's literal.
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            text = str(ast.literal_eval(text))
    return text or None
