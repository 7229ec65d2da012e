"""Finds deadlock reports in a log's lines. Each line shows its format: stderr, csvlog or jsonlog.

It can start at any line, even one in the middle of another message.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pydantic_core

from ti_watchdog.deadlocks.postgresql.message import (
    TRANSLATED_WAIT,
    WAIT,
    Message,
    is_cycle,
    report_of,
)
from ti_watchdog.deadlocks.postgresql.origin import Origin, origin_of, read_prefix
from ti_watchdog.deadlocks.report import Report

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
            yield report_of(message)
    yield from stderr.finish(is_at_the_end=True)


def is_deadlock_entry(entry: dict[str, Any]) -> bool:
    return any(entry.get(key) == SQLSTATE for key in _JSON_KEYS["code"])


def _from_json(line: str, position: int) -> Message | None:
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


def _from_csv(first: str, position: int, remaining: Iterator[tuple[int, str]]) -> Message | None:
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


def _message(fields: dict[str, str], position: int, has_port: bool) -> Message:
    if has_port:
        fields["host"] = re.sub(r":\d+$", "", fields["host"])
    texts = (fields[name] for name in ("detail", *_KEPT))
    detail, hint, context, statement = texts
    return Message(origin_of(**fields), position, detail, hint, context, statement)


class _Stderr:
    """Each field starts a line with the prefix and a label, and its other lines with a tab."""

    def __init__(self, prefix: str | None) -> None:
        self._prefix = prefix
        self._start(None, 0)

    def _start(self, origin: Origin | None, position: int, needs_cycle: bool = False) -> None:
        self.is_reading = origin is not None
        self._origin, self._position, self._needs_cycle = origin, position, needs_cycle
        self._fields: dict[str, list[str]] = {}
        self._field: list[str] | None = None
        self._size = 0
        self._is_indented = False

    def feed(self, line: str, position: int) -> Iterator[Report]:
        if not self.is_reading and WAIT.match(line.lstrip(" ")):  # Someone copied no more.
            self._start(Origin(), position, needs_cycle=True)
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
        is_detail = is_wait or is_translated
        if is_title or (is_detail and (not self.is_reading or self._fields)):
            yield from self.finish()
            origin = read_prefix(line[: labelled.start()], self._prefix)
            self._start(origin, position, needs_cycle=bool(is_translated))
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
        message = Message(
            self._origin, self._position, detail, hint, context, statement, is_finished
        )
        report = report_of(message)
        # With no label that we know, only the cycle shows that this is a report from its start.
        is_deadlock = not self._needs_cycle or is_cycle(report.transactions)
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
        if (is_indented or may_go_on) and self._size < MAX_MESSAGE and not line.startswith("```"):
            self._field.append(line.removeprefix("\t"))
        else:
            self._field = None
