"""Finds deadlock reports in a log's lines. Each line shows its format: stderr, csvlog or jsonlog.

It can start at any line, even one in the middle of another message. Each format gives the fields of
one "deadlock detected" message, and `_report_of` makes the report from those.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache
from typing import Any, NamedTuple

import pydantic_core

from ti_watchdog.deadlocks.report import ANY_ID, MAX_STATEMENT, Lock, Report, Transaction, is_cycle

SQLSTATE = "40P01"
TITLE = "deadlock detected"
# Below the csv module's limit for one field.
MAX_MESSAGE = 128_000
_MAX_PREFIX = 600

LABELS = (
    "ERROR|FATAL|PANIC|LOG|WARNING|NOTICE|INFO|DEBUG|DETAIL|HINT|CONTEXT|STATEMENT|QUERY|LOCATION"
)
# 2026-01-05 10:00:03.120 UTC [11] DETAIL:  Process 11 waits for ...
# In this order: as the server writes it, as a web page or a Java client shows it, and translated.
_LABELLED = (
    re.compile(rf"(?P<label>{LABELS}):  "),
    re.compile(rf"(?P<label>{LABELS}|^\s*(?:Detail|Hint)): "),
    re.compile(r"(?P<label>)(?<![^\W\d])[^\W\d]{2,30}\s?:  "),
)
_TITLE = re.compile(rf"\s*(?:{SQLSTATE}: +)?{TITLE}\b")
_KEPT = ("hint", "context", "statement")
_SKIPPED = ("query", "location")
# 2026-01-05 10:00:03.120 UTC,"airflow","airflow",11,"10.0.0.5:41404",...,ERROR,40P01,
CSV_START = re.compile(
    rf'\s*"?\d{{4}}-\d\d-\d\d [^,]{{8,30}},.{{0,{_MAX_PREFIX}}}?,"?{SQLSTATE}"?,'
)
_CSV_COLUMNS = {"time": 0, "user": 1, "database": 2, "pid": 3, "host": 4}
_CSV_COLUMNS |= {"detail": 14, "hint": 15, "context": 18, "statement": 19}
# jsonlog's name for each, and then that of CloudNativePG, which writes csvlog's columns as JSON.
_JSON_KEYS = {
    "code": ("state_code", "sql_state_code"),
    "time": ("timestamp", "log_time"),
    "user": ("user", "user_name"),
    "database": ("dbname", "database_name"),
    "pid": ("pid", "process_id"),
    "host": ("remote_host", "connection_from"),
    "detail": ("detail",),
    "hint": ("hint",),
    "context": ("context",),
    "statement": ("statement", "query"),
}

_MODE = r"(?:Access|Row|Share|Update|Exclusive){1,3}Lock"
_OBJECT = r"[\w,/()\[\]<>{}*#?$-]{1,60}"
# Process 11 waits for ShareLock on transaction 754; blocked by process 22.
WAIT = re.compile(
    rf"Process (?P<pid>{ANY_ID}) waits for (?P<mode>{_MODE}) on "
    rf"(?P<target>(?:[a-z_.]{{2,30}} ){{1,3}}{_OBJECT}(?: of [a-z]{{2,20}} {_OBJECT}){{0,3}}); "
    rf"blocked by process (?P<blocker>{ANY_ID})(?:\.|$)"
)
# Prozess 11 wartet auf ShareLock-Sperre auf Transaktion 754; blockiert von Prozess 22.
TRANSLATED_WAIT = re.compile(
    r"(?!.{0,300}?(?:waits for|blocked by))"
    rf"(?=.{{0,300}}?(?P<mode>{_MODE}))\D{{0,30}}(?P<pid>\d{{1,10}})"
    r"(?P<target>\D.{1,300}?\D)(?P<blocker>\d{1,10})\D{0,40}$"
)
# Process 11: UPDATE task_instance SET ...
_STATEMENT_START = re.compile(
    rf"\s*(?:Process (?P<word>{ANY_ID})|[^\W\d]{{2,20}}\s?(?P<pid>\d{{1,10}}))\s?[:\uff1a] ?"
)
# while updating tuple (0,1) in relation "task_instance"
_RELATION = re.compile(r'while [^"\n]{1,100} relation "(?P<table>[\w$ -]{1,63})"')
_TRANSACTION = re.compile(r"transaction (\d+)")
_SCOPES = (
    ("transaction", "transaction"),
    ("tuple", "record"),
    ("relation", "table"),
    ("advisory", "advisory"),
)
# track_activity_query_size is nearly always a multiple of this, and holds a closing zero byte.
_ACTIVITY_UNIT = 1024
_LONGEST_CHARACTER = 4

# 2026-01-05 10:00:03.120 CET
_TIME = re.compile(
    r"(?P<time>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?)"
    r"(?: ?(?P<zone>[A-Z]{1,5}(?![A-Za-z])|[+-]\d\d(?::?\d\d)?))?"
)
# Hours east of UTC. Those with several meanings, such as CST, IST and PST, are left out.
_ZONES = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "BST": 1, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2},
    **{"SAST": 2, "EEST": 3, "MSK": 3, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"NZST": 12, "NZDT": 13, "EDT": -4, "EST": -5, "MDT": -6, "MST": -7, "PDT": -7},
}
_ANY_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)? (?:[A-Za-z]+|[+-]\d+)"
# The escapes of log_line_prefix. Any other may stand for anything.
_ESCAPES = {
    "m": ("time", _ANY_TIME),
    "t": ("time", _ANY_TIME),
    "n": ("epoch", r"\d{1,10}\.\d{3}"),
    "p": ("pid", r"\d{1,10}"),
    "u": ("user", r".{0,63}?"),
    "d": ("database", r"[^@]{0,63}?"),
    "h": ("host", r"[\w.:\[\]-]{0,255}?"),
    "r": ("host", r"[\w.:\[\]-]{0,255}?(?:\(\d+\))?"),
}
# Those of Debian, RDS and Cloud SQL, for a text that comes without its server.
_COMMON_PREFIXES = ("%m [%p] %u@%d ", "%t:%r:%u@%d:[%p]:", "%m [%p]: [%l-1] db=%d,user=%u ")
_BRACKETED_PID = re.compile(r"\[(\d{1,10})\]")
_ACCOUNT_PART = re.compile(r"[\w.:@\[\]-]{1,255}")


class _Origin(NamedTuple):
    """When a message was logged, and for which session."""

    time: datetime | None = None
    pid: int | None = None
    user: str | None = None
    host: str | None = None
    database: str | None = None


@dataclass(slots=True)
class _Message:
    origin: _Origin
    position: int = 0
    detail: str = field(default="", repr=False)
    hint: str = field(default="", repr=False)
    context: str = field(default="", repr=False)
    statement: str = field(default="", repr=False)
    is_finished: bool = True


def parse_log(lines: Iterable[tuple[int, str]], prefix: str | None = None) -> Iterator[Report]:
    """Every report, with the position that came with its first line. No text makes this raise.

    The lines keep their line ends. `prefix` is the server's log_line_prefix, if that is known.
    """
    stderr, remaining = _Stderr(prefix), iter(lines)
    for position, line in remaining:
        message = None
        if SQLSTATE in line and line.lstrip(" ").startswith("{"):
            message = _from_json(line, position)
        elif SQLSTATE in line and line[0] != "\t" and CSV_START.match(line):
            message = _from_csv(line, position, remaining)
        elif stderr.is_reading or "Lock" in line or TITLE in line:
            yield from stderr.feed(line.rstrip("\r\n"), position)
        if message:
            yield from stderr.finish()
            yield _report_of(message)
    yield from stderr.finish(is_at_the_end=True)


def is_deadlock_entry(entry: dict[str, Any]) -> bool:
    return any(entry.get(key) == SQLSTATE for key in _JSON_KEYS["code"])


def is_deadlock_record(line: str) -> bool:
    """Whether it starts one in jsonlog or csvlog."""
    return SQLSTATE in line and (line.lstrip(" ").startswith("{") or bool(CSV_START.match(line)))


def _from_json(line: str, position: int) -> _Message | None:
    try:
        # A line with a huge statement comes cut, and the detail stands before the statement.
        entry = pydantic_core.from_json(line.encode(errors="replace"), allow_partial=True)
    except ValueError:
        return None
    if isinstance(entry.get("record"), dict):
        entry = entry["record"]
    if not is_deadlock_entry(entry):
        return None
    fields = {
        name: str(next(filter(None, map(entry.get, keys)), "")) for name, keys in _JSON_KEYS.items()
    }
    return _message(fields, position, has_port="connection_from" in entry)


def _from_csv(first: str, position: int, remaining: Iterator[tuple[int, str]]) -> _Message | None:
    record, quotes, size = [first], first.count('"'), len(first)
    while quotes % 2 and size < MAX_MESSAGE and (more := next(remaining, None)):
        record.append(more[1])
        quotes, size = quotes + more[1].count('"'), size + len(more[1])
    try:
        row = next(csv.reader(["".join(record)[:MAX_MESSAGE].strip()]))
    except csv.Error:
        return None
    fields = {name: "".join(row[place : place + 1]) for name, place in _CSV_COLUMNS.items()}
    message = _message(fields, position, has_port=True)
    message.is_finished = quotes % 2 == 0 or size >= MAX_MESSAGE
    return message


def _message(fields: dict[str, str], position: int, has_port: bool) -> _Message:
    if has_port:
        fields["host"] = re.sub(r":\d+$", "", fields["host"])
    texts = (fields[name] for name in ("detail", *_KEPT))
    detail, hint, context, statement = texts
    return _Message(_origin_of(**fields), position, detail, hint, context, statement)


class _Stderr:
    """Each field starts a line with the prefix and a label, and its other lines with a tab."""

    def __init__(self, prefix: str | None) -> None:
        self._prefix = prefix
        self._start(None, 0)

    def _start(self, origin: _Origin | None, position: int, needs_cycle: bool = False) -> None:
        self.is_reading = origin is not None
        self._origin, self._position, self._needs_cycle = origin, position, needs_cycle
        self._fields: dict[str, list[str]] = {}
        self._field: list[str] | None = None
        self._size = 0
        self._is_indented = self._has_title = False

    def feed(self, line: str, position: int) -> Iterator[Report]:
        if not self.is_reading and WAIT.match(line.lstrip(" ")):  # Someone copied no more.
            self._start(_Origin(), position, needs_cycle=True)
            self._field = self._fields["detail"] = []
        goes_on = line.startswith("\t") or line.lstrip().startswith("Process ")
        found = (each.search(line, 0, _MAX_PREFIX) for each in _LABELLED)
        if (labelled := None if goes_on else next(filter(None, found), None)) is None:
            self._go_on(line)
            return
        label, text = labelled["label"].strip().lower(), line[labelled.end() :]
        is_title = label == "error" and _TITLE.match(text)
        is_wait = label == "detail" and WAIT.match(" ".join(text[:1000].split()))
        # Some languages leave the label as it is.
        is_translated = not is_wait and label in ("detail", "") and TRANSLATED_WAIT.match(text)
        is_unknown = label == "detail" and self.is_reading and not self._fields
        is_detail = is_wait or is_translated or is_unknown
        if is_title or (is_detail and (not self.is_reading or self._fields)):
            yield from self.finish()
            origin = _read_prefix(line[: labelled.start()], self._prefix)
            self._start(origin, position, needs_cycle=bool(is_translated))
            self._has_title = bool(is_title)
        elif not is_detail and (label not in (*_KEPT, *_SKIPPED) or label in self._fields):
            yield from self.finish()
        if self.is_reading and not is_title:
            self._field = self._fields.setdefault("detail" if is_detail else label, [text])

    def finish(self, is_at_the_end: bool = False) -> Iterator[Report]:
        if self._origin is None:
            return
        texts = ("\n".join(self._fields.get(name, ())) for name in ("detail", *_KEPT))
        detail, hint, context, statement = texts
        is_finished = not is_at_the_end or bool(statement)
        message = _Message(
            self._origin, self._position, detail, hint, context, statement, is_finished
        )
        report = _report_of(message)
        # With no label that we know, only the cycle shows that this is a report from its start.
        is_deadlock = is_cycle(report.transactions) or (
            not self._needs_cycle and (self._has_title or bool(report.locks))
        )
        self._start(None, 0)
        if is_deadlock:
            yield report

    def _go_on(self, line: str) -> None:
        if self._field is None or not (line.strip() or line.startswith("\t")):
            return
        is_indented = line[0].isspace()
        self._is_indented |= is_indented
        self._size += len(line)
        # Pasting can remove every indent. Then only the detail is sure to be followed by a label.
        may_go_on = not self._is_indented and self._field is self._fields.get("detail")
        if (
            (is_indented or may_go_on)
            and self._size < MAX_MESSAGE
            and not line.lstrip().startswith("```")
        ):
            self._field.append(line.removeprefix("\t"))
        else:
            self._field = None


def _report_of(message: _Message) -> Report:
    lines = message.detail.split("\n")
    sides = _waits(lines)
    _add_statements(sides, lines)
    is_from_client = bool(sides and message.hint) and not any(each.statement for each in sides)
    sides = sides or [Transaction(thread_id=message.origin.pid)]
    victim = sides[0]  # The process that finds a deadlock is the one that gives way.
    victim.user, victim.host = message.origin.user, message.origin.host
    if victim.waits_for and (relation := _RELATION.match(message.context.lstrip())):
        victim.waits_for.table = relation["table"]
    _use_whole_statement(victim, message.statement)
    return Report(
        message.origin.time,
        victim=1,
        transactions=sides,
        position=message.position,
        engine="postgresql",
        database=message.origin.database,
        is_from_client=is_from_client,
        has_unknown_detail=bool(message.detail.strip()) and not victim.waits_for,
        is_redacted=any(each.named and each.thread_id is None for each in sides),
        is_finished=message.is_finished,
    )


def waiting(
    pid: int | None, mode: str, target: str, blocker_pid: int | None, table: str = ""
) -> Transaction:
    scope = next((scope for start, scope in _SCOPES if target.startswith(start)), "other")
    lock = Lock(None, table, None, mode, scope, trx_id="", waiting=True, target=target)
    return Transaction(thread_id=pid, waits_for=lock, blocker_pid=blocker_pid)


def set_activity(side: Transaction, query: str | None) -> None:
    """Give it the statement that PostgreSQL's list of sessions has for it."""
    # In angle brackets the server says why it has none.
    if query and query.strip() and not query.startswith("<"):
        side.statement = query.strip()[:MAX_STATEMENT]
        room_left = -len(query.encode(errors="replace")) % _ACTIVITY_UNIT
        side.is_statement_cut = 0 < room_left <= _LONGEST_CHARACTER


def _waits(lines: list[str]) -> list[Transaction]:
    sides: list[Transaction] = []
    for line in filter(None, (" ".join(line[:1000].split()) for line in lines)):
        if match := WAIT.match(line):
            target = match["target"]
        elif match := TRANSLATED_WAIT.match(line):
            numbers = re.findall(r"\d+", match["target"])
            target = f"{'transaction' if len(numbers) == 1 else 'lock'} {', '.join(numbers)}"
        else:
            break
        pid, blocker = match["pid"], match["blocker"]
        names = [each.named for each in sides if each.named]
        # Each wait is the last one's blocker's. Any other line is not of this report.
        if names and names[-1][1] != pid:
            break
        closes = bool(names) and blocker == names[0][0]
        if match.re is WAIT and not closes and not match[0].endswith("."):
            break  # The text may end inside the number.
        sides.append(waiting(_number(pid), match["mode"], target, _number(blocker)))
        sides[-1].named = pid, blocker
        if closes and pid != blocker:  # One word may stand for every process.
            break
    holders = [*sides[1:], *sides[:1] * is_cycle(sides)] if sides else []
    for side, holder in zip(sides, holders, strict=False):
        if (lock := side.waits_for) and (held := _TRANSACTION.fullmatch(lock.target or "")):
            holder.trx_id = held[1]
    return sides


def _number(pid: str) -> int | None:
    return int(pid) if re.fullmatch(r"\d{1,10}", pid) else None


def _add_statements(sides: list[Transaction], lines: list[str]) -> None:
    """They come in the order of the waits, so a line of a statement is not taken for the next."""
    statements: list[list[str]] = []
    for line in lines:
        start = _STATEMENT_START.match(line) if len(statements) < len(sides) else None
        named = start and sides[len(statements)].named
        if start and named and (start["word"] or start["pid"]) == named[0]:
            statements.append([line[start.end() :]])
        elif statements:
            statements[-1].append(line)
    for side, statement in zip(sides, statements, strict=False):
        set_activity(side, "\n".join(statement))


def _use_whole_statement(victim: Transaction, statement: str) -> None:
    """The detail has only the start of a long one."""
    start, whole = "".join((victim.statement or "").split()), "".join(statement.split())
    if whole.startswith(start) and whole:
        victim.statement, victim.is_statement_cut = statement.strip()[:MAX_STATEMENT], False


def _origin_of(**fields: object) -> _Origin:
    """From texts that may be absent, empty or nonsense."""
    time, pid, user, host, database = (str(fields.get(name) or "") for name in _Origin._fields)
    host = host.partition("(")[0]  # The port follows.
    return _Origin(
        parse_time(time),
        _number(pid),
        user if _ACCOUNT_PART.fullmatch(user) else None,
        host if _ACCOUNT_PART.fullmatch(host) else None,
        database or None,
    )


def _read_prefix(prefix: str, setting: str | None) -> _Origin:
    """Only the server's own `setting` can say for sure which word is the database."""
    for candidate in _COMMON_PREFIXES if setting is None else (setting,):
        if match := _pattern(candidate.lstrip()).fullmatch(prefix.lstrip()):
            origin = _origin_of(**match.groupdict())
            if epoch := match.groupdict().get("epoch"):
                return origin._replace(time=datetime.fromtimestamp(float(epoch), UTC))
            return origin
    pid = _BRACKETED_PID.search(prefix)
    return _origin_of(time=prefix, pid=pid and pid[1])


def parse_time(text: str) -> datetime | None:
    """The first time in the text. It is naive if its zone is not known."""
    if (match := _TIME.search(text)) is None:
        return None
    zone = match["zone"] or ""
    try:
        moment = datetime.fromisoformat(match["time"] + (zone if zone[:1] in "+-" else ""))
    except ValueError:
        return None
    if zone in _ZONES:
        moment = moment.replace(tzinfo=timezone(timedelta(hours=_ZONES[zone])))
    return moment if 1970 < moment.year < 9999 else None


@lru_cache(maxsize=8)
def _pattern(setting: str) -> re.Pattern[str]:
    named: set[str] = set()

    def translate(part: re.Match[str]) -> str:
        padding, letter = part.groups()
        if letter is None or letter == "%":
            return re.escape(part[0][-1])
        if letter == "q":  # It only ends the prefix of processes that have no session.
            return ""
        name, pattern = _ESCAPES.get(letter, ("", r".{0,100}?"))
        if name and name not in named:
            named.add(name)
            pattern = f"(?P<{name}>{pattern})"
        return f" *{pattern} *" if padding else pattern

    return re.compile(re.sub(r"%(-?\d+)?(.)|.", translate, setting, flags=re.DOTALL))
