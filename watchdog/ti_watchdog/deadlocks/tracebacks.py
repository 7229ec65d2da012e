"""Reads a deadlock from the error that its victim got, as Airflow's own log has it.

SQLAlchemy adds the statement to the driver's message. The parameters after it are only compared.
"""

import ast
import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from ti_watchdog.deadlocks.postgresql.parser import WAIT, parse_log, parse_time
from ti_watchdog.deadlocks.report import MAX_STATEMENT, Report, Transaction

# MySQLdb.OperationalError: (1213, 'Deadlock found when trying to get lock; try restarting ...')
# sqlalchemy.exc.OperationalError: (psycopg2.errors.DeadlockDetected) deadlock detected
# A proxy such as Vitess puts its own words after the number.
_ERROR = re.compile(
    r"(?P<innodb>\b1213\b(?:.{0,20}|, \S.{0,200}?)Deadlock found)"
    r"|DeadlockDetected(?:Error)?\W{1,4}(?:deadlock detected|$)"
    r"|(?:OperationalError|TransactionRollbackError)\W{1,3}deadlock detected"
)
_STATEMENT = re.compile(r"\s*\[SQL:\s?(.*)")
_PARAMETERS = re.compile(r"(?<=\]) *\[parameters:")
_AFTER_STATEMENT = re.compile(r"\s*(?:\[parameters:|\(Background on|```)")
# [2026-01-05T10:00:03.120+0000] {scheduler_job_runner.py:1016} ERROR - ...
_LOG_LINE = re.compile(r"\s*\[?\d{4}-\d\d-\d\d[T ,]")
# pymysql.err.OperationalError: (1305, 'SAVEPOINT sa_savepoint_2 does not exist')
_NEXT_ERROR = re.compile(r"Traceback \(most recent|^\s*[\w.]+(?:Error|Exception): ")
# Mar  2 09:15:07
_SYSLOG_TIME = re.compile(r"\b[A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d")
_UNKNOWN_YEAR = 1904  # A leap year.
# What `dated` adds. It has no space, so that it stays with the error however lines are mended.
_DATE = re.compile("\ue000([\\dT:.+-]{19,32})\ue001")
LONGEST_MESSAGE_LINES = 500
REPEATS_WITHIN = timedelta(minutes=1)


class _Error(NamedTuple):
    report: Report
    parameters: str
    at: datetime | None
    """It may lack its year, and then only tells two errors apart."""

    @property
    def statement(self) -> str | None:
        return self.report.transactions[0].statement


def dated(text: str, wrapper: str) -> str:
    """Keep the time of a prefix or of an export's entry, for the errors in the text that it held.

    A server's report has its own time, but a traceback has only that of what is around it.
    """
    if "eadlock" not in text or _DATE.search(text) or not (at := _time_in(wrapper)):
        return text
    return _ERROR.sub(lambda error: f"\ue000{at.isoformat()}\ue001{error[0]}", text)


def undated(line: str) -> str:
    return _DATE.sub("", line) if "\ue000" in line else line


def _time_in(wrapper: str) -> datetime | None:
    if epoch := re.fullmatch(r"(1\d{9})(\d{3})?", wrapper):
        return datetime.fromtimestamp(int(epoch[1]), UTC) + timedelta(
            milliseconds=int(epoch[2] or 0)
        )
    if (at := parse_time(wrapper)) is None and (stamp := _SYSLOG_TIME.search(wrapper)):
        with contextlib.suppress(ValueError):
            return datetime.strptime(f"{_UNKNOWN_YEAR} {stamp[0]}", "%Y %b %d %H:%M:%S")  # noqa: DTZ007
    return at


def parse_tracebacks(lines: list[str]) -> Iterator[Report]:
    """One deadlock is printed as the driver's error, as SQLAlchemy's, and wherever it is raised
    again. A report's position is the number of its first line."""
    last: _Error | None = None
    for error in _errors(lines):
        if last and not _may_be_one(last, error):
            yield last.report
            last = None
        if last is None or (error.statement and not last.statement):
            last = error
    if last:
        yield last.report


def _errors(lines: list[str]) -> Iterator[_Error]:
    logged_at: datetime | None = None
    end = 0
    for number, line in enumerate(lines):
        if _LOG_LINE.match(line):
            logged_at = parse_time(line[:50])
        error = None if line.startswith('{"') else _ERROR.search(line)
        # The error may be in a framework's own words, or its first line may not have been copied.
        if not error and (number < end or not _is_a_wait(line)):
            continue
        start = number + bool(error)
        message = _message_from(lines, start)
        end, statement = start + len(message), statement_in(message)
        if not (error or statement):
            continue
        report = _of_innodb() if error and error["innodb"] else _of_postgresql(message)
        at = _time_of(line, logged_at)
        report.occurred_at = at if at and at.year != _UNKNOWN_YEAR else None
        report.position, report.is_from_client = number, True
        report.transactions[0].statement = statement
        report.transactions[0].is_statement_cut = bool(statement) and not _is_closed(message)
        after = lines[min(end, len(lines) - 1)].strip()
        yield _Error(report, after if after.startswith("[parameters:") else "", at)


def _is_closed(message: list[str]) -> bool:
    return any(line.rstrip().endswith("]") or _PARAMETERS.search(line) for line in message)


def _is_a_wait(line: str) -> bool:
    return "Lock" in line and bool(WAIT.match(line.strip().removeprefix("DETAIL:").lstrip()))


def _time_of(line: str, logged_at: datetime | None) -> datetime | None:
    """The last line with a time may be long before it, if the traceback was printed without one."""
    around = None
    if date := _DATE.search(line):
        with contextlib.suppress(ValueError):
            around = datetime.fromisoformat(date[1])
    if around and logged_at and around.year != _UNKNOWN_YEAR and _are_apart(around, logged_at):
        return around
    return logged_at or around


def _are_apart(first: datetime, second: datetime) -> bool:
    since, until = (each.replace(tzinfo=each.tzinfo or UTC) for each in (first, second))
    return abs(until - since) > REPEATS_WITHIN


def _may_be_one(first: _Error, second: _Error) -> bool:
    if first.at and second.at and _are_apart(first.at, second.at):
        return False
    if first.report.locks and second.report.locks:
        return first.report.locks == second.report.locks
    if first.statement and second.statement:
        return (first.statement, first.parameters) == (second.statement, second.parameters)
    return True


def _message_from(lines: list[str], start: int) -> list[str]:
    message = []
    for place in range(start, min(start + LONGEST_MESSAGE_LINES, len(lines))):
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


def statement_in(message: list[str]) -> str | None:
    statement: list[str] = []
    for line in message:
        if statement:
            statement.append(line)
        elif start := _STATEMENT.match(line):
            statement.append(start[1])
        elif _NEXT_ERROR.search(line):
            break
        if statement and line.rstrip().endswith("]"):
            break
    text = _PARAMETERS.split("\n".join(statement))[0].strip().removesuffix("]")[:MAX_STATEMENT]
    if re.match(r"""u?['"]""", text):  # Before 1.3, SQLAlchemy wrote it as Python's literal.
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            text = str(ast.literal_eval(text))
    return text or None
