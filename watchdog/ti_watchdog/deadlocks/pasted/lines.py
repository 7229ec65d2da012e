"""The lines of a text that passed through people's hands, as they were first written."""

import re
from collections.abc import Iterable, Iterator

from ti_watchdog.deadlocks.pasted.breaks import NEXT_ENTRY, join_wrapped, split_run_together
from ti_watchdog.deadlocks.pasted.decoding import Warn
from ti_watchdog.deadlocks.pasted.exports import messages_in_csv, messages_in_json
from ti_watchdog.deadlocks.pasted.order import oldest_first
from ti_watchdog.deadlocks.pasted.prefixes import ANCHOR, without_prefixes
from ti_watchdog.deadlocks.postgresql.parser import SQLSTATE

_LOOK_ALIKES = str.maketrans(
    {"\xa0": " ", "\u2007": " ", "\u202f": " ", "\u3000": " ", "\ufeff": None, "\u200b": None}
)
_CURLY_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[mK]")
_LINE_END = re.compile(r"\r\r?\n|[\r\n]")

# What rsyslog makes of a tab.
_SYSLOG_TAB = "#011"
_MOST_WRAPPINGS = 3

# ...\n*** (1) TRANSACTION:\nTRANSACTION 18706, ACTIVE 0 sec
# ...blocked by process 22.\nProcess 22 waits for
_ESCAPED_REPORT = re.compile(
    r"\\n(?:\s|\\t){0,8}"
    r"(?:\*\*\* |RECORD LOCKS |TRANSACTION |mysql tables in|Process \d+ waits|\[SQL: )"
)
_FIRST_LINE = re.compile(
    r"(?<!\d)\d{4}-\d\d-\d\d[T ]|\*\*\* \(1\) TRANSACTION|(?<!-)TRANSACTION \w{1,20}, ACTIVE"
)
_BEFORE_A_STATEMENT = re.compile(r"query id|Process \d+ waits|\[SQL: ")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_ESCAPES = {"n": "\n", "r": "", "t": "\t", "\\": "\\", '"': '"', "/": "/"}


def pasted_lines(text: str, warn: Warn) -> list[str]:
    text = _COLOUR.sub("", text).translate(_LOOK_ALIKES).replace(_SYSLOG_TAB, "\t")
    if "'" not in text:
        text = text.translate(_CURLY_QUOTES)
    lines = _lines_of(messages_in_csv(_lines_of([NEXT_ENTRY.sub("\n", text.rstrip())]), warn))
    if lines[0].startswith('{"') and not lines[0].rstrip().endswith("}"):
        lines = join_wrapped(lines)
    # A statement may quote JSON or escaped text. If the report has real lines, none is rewritten.
    for _ in range(_MOST_WRAPPINGS):
        if any(ANCHOR.match(line.lstrip()) and not _ESCAPED_REPORT.search(line) for line in lines):
            break
        messages = _lines_of(messages_in_json(lines, warn))
        before, lines = lines, [inner for line in messages for inner in _unescaped(line)]
        if lines == before:
            break
    lines = oldest_first(join_wrapped(without_prefixes(split_run_together(lines))))
    # In a file, only the server indents with a tab. Here the whole text may have been.
    return [f" {line[1:]}" if line.startswith("\t") else line for line in lines]


def _lines_of(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in _LINE_END.split(text)] or [""]


def _unescaped(line: str) -> Iterator[str]:
    is_jsonlog = line.startswith("{") and SQLSTATE in line
    if is_jsonlog or not _ESCAPED_REPORT.search(line):
        yield line
        return
    first, *others = _unescape(line).split("\n")
    # What leads up to the text, such as other columns or a key, is not part of its first line.
    start = _FIRST_LINE.search(first)
    yield first[start.start() :] if start else first
    yield from others


def _unescape(line: str) -> str:
    # Python's repr escapes every quote. Elsewhere \' belongs to a statement's own literal,
    # and removing that backslash would turn the inside of the literal out.
    before = _BEFORE_A_STATEMENT.search(line)
    first_quote = line.find("'", before.start() if before else 0)
    escapes = _ESCAPES | {"'": "'"} if line[first_quote - 1 : first_quote] == "\\" else _ESCAPES

    def replace(match: re.Match[str]) -> str:
        escaped = match[1]
        if len(escaped) > 1:
            code = int(escaped[1:], 16)
            return "\ufffd" if 0xD800 <= code <= 0xDFFF else chr(code)
        return escapes.get(escaped, match[0])

    return _ESCAPE.sub(replace, line)
