"""Takes a log's messages out of JSON, CSV and escaped text. Each function undoes one layer."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from itertools import takewhile

import pydantic_core

from ti_watchdog.deadlocks.innodb.parser import LOG_PREFIX
from ti_watchdog.deadlocks.postgresql.parser import is_deadlock_entry, is_deadlock_record
from ti_watchdog.deadlocks.tracebacks import dated

Warn = Callable[[str], object]

# ...\n*** (1) TRANSACTION:\nTRANSACTION 18706, ACTIVE 0 sec
# ...blocked by process 22.\nProcess 22 waits for
ESCAPED_REPORT = re.compile(
    r"\\n(?:\s|\\t){0,8}"
    r"(?:\*\*\* |RECORD LOCKS |TRANSACTION |mysql tables in|Process \S+ waits|\[SQL: )"
    # The same after a prefix.
    r"|\\n.{1,200}?(?:RECORD LOCKS space|thread id \d|Process \S+ waits for|\[SQL: )"
)
_FIRST_LINE = re.compile(
    r"(?<!\d)\d{4}-\d\d-\d\d[T ]|\*\*\* \(1\) TRANSACTION|(?<!-)TRANSACTION \w{1,20}, ACTIVE"
)
_LONGEST_LEAD = 300
_BATCH_MODE = "InnoDB\t\t"
# [('InnoDB', '', '...')]
# Python 3.11.2 gets a possessive repeat wrong if its last round fails midway, so none here can.
_LAST_LITERAL = re.compile(
    r"""((?>(?:[^'"\\]{0,300}+(?:'\w{0,30}'|"\w{0,30}")){0,5})[^'"\\]{0,300}+)(?<![^ (\[])"""
    r"""(?:(')|")((?(2)(?:[^\\']|\\.)*+|(?:[^\\"]|\\.)*+))(?(2)'|")[)\]}, ]*"""
)
_IN_A_REPORT = re.compile(r"thread id \d|Process \S+ waits for|\[SQL: ")
_BEFORE_A_STATEMENT = re.compile(r"query id|Process \S+ waits|\[SQL: ")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-f]{2}|.)")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "/": "/"}

_MESSAGE_KEYS = frozenset({"log", "message", "@message", "textpayload", "status", "msg"})
_TIME_KEYS = frozenset({"timestamp", "@timestamp", "time", "asctime", "date", "ts"})
# A collector may put a time or a name in front of each JSON line.
_JSON_LINE = re.compile(r'[^{}\'"]{0,200}(\{".*\}),?\s*|(\[\s*[\[{"].*\])\s*')
#     "message": "...",
_JSON_MEMBER = re.compile(r'[^"{]{0,200}("[\w@]+": .*?),?\s*')
_BEFORE_A_DOCUMENT = re.compile(r"\s*+(?=\{)")
_LINES_PER_MEMBER = 4
_LINES_ABOVE_A_HEADER = 6
CSV_HEADER = re.compile(
    r'(?is).{0,200}?(?:@|\b)(?:timestamp|time|date)"?,"?@?(?:message|msg)"?(?:\s|\\[rn])'
)
# What is left of an export that could not be read. In a statement a quote would come before it.
LEFTOVER = re.compile(r"""^[^']{0,300}?"(?:log|@?message|textPayload|value|Status)\\*": ?\\*["]""")
JSON_START = re.compile(r'\s*(?:\[\s*)*[\[{]\s*(?:"|$)')


def unescaped(line: str) -> list[str]:
    if is_deadlock_record(line) and line.startswith("{"):
        return [line]
    if (literal := _LAST_LITERAL.fullmatch(line)) and _IN_A_REPORT.search(literal[3]):
        first, *others = _unescape(literal[3], literal[2] == "'").split("\n")
        # As in OperationalError('deadlock detected\\nDETAIL: ...').
        return [literal[1] * ("Error" in literal[1]) + first, *others]
    if not ESCAPED_REPORT.search(line):
        return [line]
    # Python's repr escapes every quote. Elsewhere \' belongs to a statement's own literal,
    # and removing that backslash would turn the inside of the literal out.
    before = _BEFORE_A_STATEMENT.search(line)
    first_quote = line.find("'", before.start() if before else 0)
    first, *others = _unescape(line, line[first_quote - 1 : first_quote] == "\\").split("\n")
    if JSON_START.match(first) or first.startswith(_BATCH_MODE):
        return [first.removeprefix(_BATCH_MODE), *others]
    # What leads up to the text, such as other columns or a key, is not part of its first line.
    start = LOG_PREFIX.search(first, 0, _LONGEST_LEAD) or _FIRST_LINE.search(first)
    return [first[start.start() :] if start else first, *others]


def _unescape(line: str, with_quotes: bool) -> str:
    escapes = _ESCAPES | {"'": "'"} if with_quotes else _ESCAPES

    def replace(match: re.Match[str]) -> str:
        escaped = match[1]
        if len(escaped) > 1:
            code = int(escaped[1:], 16)
            return "\ufffd" if 0xD800 <= code <= 0xDFFF else chr(code)
        return escapes.get(escaped, match[0])

    return _ESCAPE.sub(replace, line)


def messages_in_csv(lines: list[str], warn: Warn) -> list[str]:
    """The lines themselves, unless one of the first is a header that names a column of messages."""
    for place, header in enumerate(lines[:_LINES_ABOVE_A_HEADER]):
        if (column := _column_named(header, _MESSAGE_KEYS - {"status"})) is None:
            continue
        try:
            rows = list(csv.reader(f"{line}\n" for line in lines[place + 1 :]))
        except csv.Error as error:
            warn(f"the CSV is read as plain text: {error}.")
            return lines
        whole = [row for row in rows if len(row) > column]
        if sum(bool("".join(row).strip("` \t")) for row in rows if len(row) <= column) > 1:
            return lines  # Its rows were wrapped.
        when = _column_named(header, _TIME_KEYS)
        times = ("" if when is None else "".join(row[when : when + 1]) for row in whole)
        return [dated(row[column], time) for row, time in zip(whole, times, strict=True)]
    return lines


def is_json(lines: list[str]) -> bool:
    """One document, or one on each line."""
    return _parse("\n".join(lines)) is not None or all(map(_on_one_line, filter(None, lines)))


def messages_in_json(lines: list[str], warn: Warn) -> Iterator[str]:
    """A line that is no JSON stays as it is, and so does a deadlock in PostgreSQL's jsonlog."""
    if (document := _parse("\n".join(lines))) is not None:
        yield from _messages(document)
        return
    members = list(filter(None, map(_JSON_MEMBER.fullmatch, lines)))
    if not JSON_START.match(lines[0]) and _LINES_PER_MEMBER * len(members) > len(lines) > 2:
        yield from _messages_in_members(members)  # It has lost its start, or got a prefix.
        return
    remaining = iter(lines)
    for line in remaining:
        if (document := _on_one_line(line)) is not None:
            before = line.partition("{")[0]
            yield from (dated(message, before) for message in _messages(document))
        elif len(documents := list(_run_together(line))) > 1:
            yield from _messages(documents)
        elif line.strip() in ("{", "[", "[{"):
            yield from _of_indented(line, remaining, warn)
        elif JSON_START.match(line) and is_json(inner := _unescape(line, False).split("\n")):
            yield from inner
        elif (line is lines[-1] or "eadlock" in line) and JSON_START.match(line):
            yield from _of_cut(line, warn)
        else:
            yield line


def _on_one_line(line: str) -> object:
    whole = _JSON_LINE.fullmatch(line)
    return whole and _parse(whole[1] or whole[2])


def _run_together(line: str) -> Iterator[object]:
    """The documents of a line that has several, or none if it has anything else."""
    decoder, documents, place = json.JSONDecoder(), [], 0
    try:
        while gap := _BEFORE_A_DOCUMENT.match(line, place):
            document, place = decoder.raw_decode(line, gap.end())
            documents.append(document)
    except (ValueError, RecursionError):
        return
    if not line[place:].strip():
        yield from documents


def _messages_in_members(members: list[re.Match[str]]) -> Iterator[str]:
    for member in members:
        # CloudWatch Logs Insights has the name on the line before.
        yield from _messages(_parse(f"{{{member[1]}}}".replace('{"value"', '{"message"', 1)))


def _of_indented(first: str, remaining: Iterator[str], warn: Warn) -> Iterator[str]:
    """It ends with the bracket that is indented as its first was."""
    last = first.rstrip().removesuffix(first.strip()) + "".join(
        {"{": "}", "[": "]"}[bracket] for bracket in reversed(first.strip())
    )
    text = "\n".join([first, *takewhile(lambda line: line.rstrip(", ") != last, remaining)])
    document = _parse(text + last)
    yield from _of_cut(text, warn) if document is None else _messages(document)


def _of_cut(text: str, warn: Warn) -> Iterator[str]:
    if document := _parse(text, allow_partial=True):
        warn("the JSON is cut off or damaged; only the entries before that place were read.")
        yield from _messages(document)
    else:
        if "eadlock" in text:
            warn("some JSON that mentions a deadlock is damaged, and may not have been read.")
        yield text


def _parse(text: str, allow_partial: bool = False) -> object:
    if not JSON_START.match(text):
        return None
    try:
        return pydantic_core.from_json(text.encode(errors="replace"), allow_partial=allow_partial)
    except ValueError:
        return None


def _messages(value: object, is_message: bool = False) -> Iterator[str]:
    if isinstance(value, str):
        # A traceback can stand under any name.
        if is_message or "deadlock" in value.lower():
            yield value.encode(errors="replace").decode().removesuffix("\n").removesuffix("\r")
    elif isinstance(value, list):
        # CloudWatch Logs Insights gives an entry as [{"field": "@message", "value": ...}, ...].
        if value and all(isinstance(each, dict) and "field" in each for each in value):
            yield from _messages({str(each["field"]): each.get("value") for each in value})
            return
        for each in value:
            yield from _messages(each)
    elif isinstance(value, dict):
        if is_deadlock_entry(value):
            yield json.dumps(value)
        elif "err_code" in value:  # MySQL's own JSON log keeps the time apart from the message.
            yield f"{value.get('time')} 0 [Note] {value.get('msg')}"
        else:
            when = next((str(each) for key, each in value.items() if key.lower() in _TIME_KEYS), "")
            for key, each in value.items():
                for message in _messages(each, key.lower() in _MESSAGE_KEYS):
                    yield dated(message, when)


def _column_named(header: str, wanted: frozenset[str]) -> int | None:
    names = [name.strip(' "').lower() for name in header[:2000].strip().split(",")]
    if len(names) < 2 or not all(re.fullmatch(r"[\w@.\[\] /-]{1,100}", name) for name in names):
        return None
    return next((place for place, name in enumerate(names) if name in wanted), None)
