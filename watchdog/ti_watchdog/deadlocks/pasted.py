"""Explains the deadlocks in a saved or pasted text, with no database at hand."""

import gzip
import re
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator
from io import BytesIO
from itertools import chain

import webencodings

from ti_watchdog.deadlocks.evidence import DeadlockEvidence, Engine
from ti_watchdog.deadlocks.explain import explain
from ti_watchdog.deadlocks.exports import Warn
from ti_watchdog.deadlocks.innodb.parser import parse_positioned
from ti_watchdog.deadlocks.postgresql.parser import parse_log
from ti_watchdog.deadlocks.repair import is_out_of_place, mend
from ti_watchdog.deadlocks.report import Report, Transaction, completeness, is_cycle, report_id
from ti_watchdog.deadlocks.sql.attribution import UNKNOWN, read_statement
from ti_watchdog.deadlocks.tracebacks import (
    LONGEST_MESSAGE_LINES,
    parse_tracebacks,
    statement_in,
    undated,
)
from ti_watchdog.errors import WatchdogError
from ti_watchdog.incident import Incident
from ti_watchdog.timestamps import utc_now
from ti_watchdog.words import counted

MAX_INPUT_BYTES = 32 * 1024 * 1024
_GZIP = b"\x1f\x8b"

_FORMS = (
    "Expected the output of SHOW ENGINE INNODB STATUS, a log of MySQL, MariaDB or PostgreSQL, "
    "or a traceback with error 1213 or `deadlock detected`."
)
GARBLED = (
    "The lines were joined, wrapped or escaped in a way that cannot be undone for sure. "
    "Pass the text as the server or Airflow wrote it."
)
_MAY_STRAY = re.compile(
    ' id |LOCK|ACTIVE|waits for|SQL:|WE ROLL|mode |; hex |blocked by|DETAIL:|":'
)
_OF_A_STATEMENT = re.compile('SQL:|":')
_LINES_BEFORE = 5
_LONGEST_EXCERPT = 1_000_000
# What is left of a report or its wrapping in a statement, outside the literals, which are masked.
_NO_SQL = re.compile(r"\*\*\* (?:\(|WAITING)|LOCK\(S\)|WAITING FOR THIS|RECORD LOCKS|\\")
_LOGS_WAITS = (
    "The server keeps no report of who held the lock, but `ti-watchdog run` logs each wait that "
    "outlasts deadlocks.long_lock_wait as `lock_wait`, with its blocker."
)
# What a text that has no report may be instead. The first match wins.
_INSTEAD = {
    r"\A\s*\Z": "It is empty.",
    r"INNODB MONITOR OUTPUT": (
        "It is InnoDB's status text without the part LATEST DETECTED DEADLOCK: the server has had "
        "no deadlock since it started, or that part was not copied."
    ),
    r"Process \S+ waits for \w+Lock": (
        "It has a part of PostgreSQL's report, or one whose columns a spreadsheet has changed. "
        "Pass the log as the server wrote it."
    ),
    r"detected deadlock while waiting": (
        "It has the line that log_lock_waits adds. The report itself is the next message of that "
        "process, `ERROR:  deadlock detected`."
    ),
    r"SAVEPOINT\s+\S+\s+does\s+not\s+exist": (
        "It shows error 1305, a lost savepoint, which usually follows a deadlock: InnoDB has "
        "rolled the whole transaction back. Look for error 1213 higher in the same traceback and "
        "pass all of it, or pass the output of SHOW ENGINE INNODB STATUS."
    ),
    r"(?s)statement\s+timeout.{0,400}?while\s+\w+\s+(?:\w+\s+)?tuple": (
        f"It shows a wait for a row lock that statement_timeout ended{{where}}. {_LOGS_WAITS}"
    ),
    r"Lock wait timeout exceeded|still waiting for \w+Lock|due to lock timeout": (
        f"It shows a long wait for a lock{{where}}. {_LOGS_WAITS}"
    ),
    r"due to statement timeout|maximum statement execution time|max_statement_time exceeded": (
        "It shows a statement that ran out of time{where}, because it was slow or waited for a "
        f"lock. {_LOGS_WAITS}"
    ),
    r"could not obtain lock on|NOWAIT is set": (
        "It shows a lock that was taken and that a statement would not wait for{where}. "
        "Nothing waited, so there is no report and no blocker to look for."
    ),
    r"current transaction is aborted|due to a previous exception during flush": (
        "It shows what follows an earlier error in the same transaction, which may have been a "
        "deadlock. Look for the first error higher in the same log, and pass all of it."
    ),
    r"Task deadlock|[Dd]eadlock; marking run|tasks (?:are )?deadlocked": (
        "Airflow's own word `deadlock` means that no task of a run can start, which a lost task "
        "instance can cause. `ti-watchdog audit` finds those."
    ),
    r"(?i:deadlock)": f"It mentions a deadlock, but in another form. {_FORMS}",
}


def decode(data: bytes, warn: Warn) -> str:
    """UTF-8, unless a byte order mark says UTF-16. With or without gzip."""
    _check_size(data, "the input", "tail -c 30M FILE")
    if data.startswith(_GZIP):
        data = _unpack(data, warn)
        _check_size(data, "unpacked, the input", "zcat FILE | tail -c 30M")
    return webencodings.decode(data, "utf-8")[0]


def explain_text(text: str, warn: Warn = lambda _: None) -> list[Incident[DeadlockEvidence]]:
    """One incident for each deadlock, from the fullest of its reports."""
    lines, is_as_given, is_illegible = mend(text, warn)
    plain = list(map(undated, lines))
    found = chain(
        parse_positioned(enumerate(plain)),
        parse_log((number, f"{line}\n") for number, line in enumerate(plain)),
        parse_tracebacks(lines),
    )
    reports: dict[str, Report] = {}
    for report in sorted(found, key=lambda each: each.position):
        identity = report_id(report)
        reports[identity] = max(reports.get(identity, report), report, key=_fullness)
    whole = list(_whole(reports.values()))
    garbled = set(map(id, whole if is_illegible else _garbled(whole, plain, is_as_given)))
    if garbled:
        warn(f"{counted(len(garbled), 'report')} could not be read. {GARBLED}")
    legible = (each for each in whole if id(each) not in garbled)
    now = utc_now()
    return [explain(each, each.moment(None) or now, "text") for each in legible]


def why_none(text: str) -> str:
    """For a text in which `explain_text` finds nothing. It raises if that is no text at all."""
    if "\0" in text.lstrip("\0"):  # A log that was truncated in place starts with them.
        raise WatchdogError(
            "the input is not text: unpack an archive, or save the report as text in UTF-8"
        )
    mended = "\n".join(mend(text, lambda _: None).lines) if len(text) < _LONGEST_EXCERPT else ""
    for sign, cause in _INSTEAD.items():
        for form in (mended, text) if mended.strip() else (text,):
            if found := list(re.finditer(sign, form)):
                # The driver's error comes first, and only SQLAlchemy's has the statement.
                return cause.format(where=_where(form[found[-1].start() :]))
    return _FORMS


def _where(error: str) -> str:
    statement = statement_in(error.splitlines()[1:LONGEST_MESSAGE_LINES])
    engine: Engine = "postgresql" if re.match("statement|due to|could not", error) else "innodb"
    read = read_statement(statement, engine=engine)
    if read.operation is UNKNOWN:
        return ""
    return f", in {read.operation.description} ({read.component}: {read.operation.function})"


def _fullness(report: Report) -> tuple[bool, int, bool, int]:
    statements = sum(bool(each.statement) for each in report.transactions)
    return report.victim is not None, statements, report.occurred_at is not None, len(report.locks)


def _garbled(reports: list[Report], lines: list[str], is_as_given: bool) -> Iterator[Report]:
    """Those that lack a part which is there but could not be read, unlike one that is cut off."""
    starts = sorted({each.position for each in reports})
    for report in reports:
        if not is_as_given and any(_has_leftovers(each, report) for each in report.transactions):
            yield report
        elif _lacks_a_part(report):
            following = bisect_right(starts, report.position)
            end = starts[following] if following < len(starts) else len(lines)
            near = filter(_MAY_STRAY.search, lines[max(report.position - _LINES_BEFORE, 0) : end])
            if report.is_from_client and not _lacks_a_wait(report):
                near = filter(_OF_A_STATEMENT.search, near)
            if any(map(is_out_of_place, near)) or (not is_as_given and len(report.unparsed) > 1):
                yield report


def _has_leftovers(side: Transaction, report: Report) -> bool:
    if not _NO_SQL.search(side.statement or ""):
        return False
    return bool(_NO_SQL.search(read_statement(side.statement, engine=report.engine).masked or ""))


def _lacks_a_wait(report: Report) -> bool:
    return report.engine == "postgresql" and not is_cycle(report.transactions)


def _lacks_a_part(report: Report) -> bool:
    if report.is_from_client:
        victim = report.transactions[0]
        return _lacks_a_wait(report) or not victim.statement or victim.is_statement_cut
    return completeness(report) != "complete"


def _whole(reports: Collection[Report]) -> Iterator[Report]:
    """A piece of a report is no second deadlock, if the text has all of it elsewhere.

    An export can also put another process's line between PostgreSQL's first line and its detail.
    """
    most_sides: Counter[object] = Counter()
    for report in reports:
        for side in report.transactions:
            for mark in _marks(report, side):
                most_sides[mark] = max(most_sides[mark], _extent(report))
    for report in reports:
        marks = [mark for side in report.transactions[:1] for mark in _marks(report, side)]
        if not _lacks_a_part(report) or all(most_sides[mark] <= _extent(report) for mark in marks):
            yield report


def _extent(report: Report) -> int:
    return sum(1 + bool(each.waits_for) for each in report.transactions)


def _marks(report: Report, side: Transaction) -> Iterator[object]:
    """What a side has in no other deadlock."""
    if side.thread_id and side.query_id:
        yield side.thread_id, side.query_id, side.trx_id
    elif side.thread_id and report.engine == "postgresql":
        if report.occurred_at or not report.locks:
            yield side.thread_id, report.occurred_at
        if side.waits_for and side.waits_for.scope == "transaction":
            yield side.thread_id, side.waits_for.target


def _check_size(data: bytes, what: str, part: str) -> None:
    if len(data) > MAX_INPUT_BYTES:
        raise WatchdogError(
            f"{what} is larger than {MAX_INPUT_BYTES >> 20} MiB; "
            f"pass a part of it, for example with `{part} | ti-watchdog deadlocks -`"
        )


def _unpack(data: bytes, warn: Warn) -> bytes:
    unpacked = bytearray()
    try:
        with gzip.GzipFile(fileobj=BytesIO(data)) as file:
            while len(unpacked) <= MAX_INPUT_BYTES and (piece := file.read1()):
                unpacked += piece
    except (EOFError, OSError, zlib.error) as error:
        cause = f"the gzip file is {'cut off' if isinstance(error, EOFError) else 'damaged'}"
        if not unpacked:
            raise WatchdogError(cause) from None
        warn(f"{cause}; only its first {len(unpacked):,} bytes were read.")
    return bytes(unpacked)
