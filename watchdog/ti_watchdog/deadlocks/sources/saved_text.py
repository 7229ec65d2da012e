"""Undoes what terminals, editors and log collectors do to a deadlock report."""

import codecs
import json
import re
from collections.abc import Iterator

from ti_watchdog.errors import WatchdogError

MAX_INPUT_BYTES = 32 * 1024 * 1024

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_LOOK_ALIKES = str.maketrans(
    {"\xa0": " ", "\u2007": " ", "\u202f": " ", "\u3000": " ", "\ufeff": None, "\u200b": None}
)
_CURLY_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[mK]")
_LINE_END = re.compile(r"\r\r?\n|[\r\n]")

# The server starts these lines itself, so whatever stands before them was added later.
_ANCHOR = re.compile(
    r"(?:MySQL|MariaDB)\s+thread\s+id\s+\d|RECORD\s+LOCKS\s+space\s|(?<!-)TRANSACTION\s+\w+,\s+ACTIVE"
)
_HEADING = re.compile(r"\*\*\* (?:\(\d+\) )?[A-Z]{2}|LATEST DETECTED DEADLOCK|deadlock detected")
_MAX_PREFIX = 200
_MAX_PREFIX_SHAPES = 16
_CHANGING = re.compile(
    r"(\d+)|(\s+)|\b(Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b|."
)

# ...\n*** (1) TRANSACTION:\nTRANSACTION 18706, ACTIVE 0 sec
_ESCAPED_REPORT = re.compile(r"\\n\s{0,8}(?:\*\*\* |RECORD LOCKS |TRANSACTION |mysql tables in)")
_FIRST_LINE = re.compile(
    r"(?<!\d)\d{4}-\d\d-\d\d[T ]|\*\*\* \(1\) TRANSACTION|(?<!-)TRANSACTION \w{1,20}, ACTIVE"
)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_ESCAPES = {"n": "\n", "r": "", "t": "\t", "\\": "\\", '"': '"', "/": "/"}
_MESSAGE_KEYS = ("log", "message", "MESSAGE", "textPayload", "Status", "msg")


def decode(data: bytes) -> str:
    """The text of a saved file, whichever Unicode encoding it was saved in."""
    if len(data) > MAX_INPUT_BYTES:
        raise WatchdogError(
            f"the input is larger than {MAX_INPUT_BYTES >> 20} MiB; "
            "pass a part of it, for example with `tail -c 30M FILE | ti-watchdog deadlocks -`"
        )
    if data.startswith(_COMPRESSED):
        raise WatchdogError("the input is compressed; unpack it first")
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    head = data[:400]
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if head[offset::2].count(0) > len(head) * 0.4:
            return data.decode(encoding, "replace")
    return data.decode("utf-8", "replace")


def pasted_lines(text: str) -> list[str]:
    """The lines of a text that passed through people's hands, as the server wrote them."""
    text = _COLOUR.sub("", text).translate(_LOOK_ALIKES)
    if "'" not in text:
        text = text.translate(_CURLY_QUOTES)
    lines = _LINE_END.split(text)
    # A statement may quote JSON or escaped text. If the report has real lines, none is rewritten.
    for _ in range(3):
        if any(_ANCHOR.match(line.lstrip()) and not _ESCAPED_REPORT.search(line) for line in lines):
            return lines
        unwrapped = [inner for line in lines for inner in _unwrap(line)]
        if unwrapped == lines:
            break
        lines = unwrapped
    return _without_prefixes(lines)


def _unwrap(line: str) -> Iterator[str]:
    if (message := _json_message(line)) is not None:
        yield from _LINE_END.split(message.removesuffix("\n"))
    elif _ESCAPED_REPORT.search(line):
        first, *others = _unescape(line).split("\n")
        # What leads up to the text, such as other columns or a key, is not part of its first line.
        start = _FIRST_LINE.search(first)
        yield first[start.start() :] if start else first
        yield from others
    else:
        yield line


def _json_message(line: str) -> str | None:
    if not line.startswith("{"):
        return None
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    for key in _MESSAGE_KEYS:
        if isinstance(message := entry.get(key), str):
            # MySQL's own JSON log keeps the time apart from the message.
            return f"{entry.get('time')} 0 [Note] {message}" if "err_code" in entry else message
    return None


def _unescape(line: str) -> str:
    # Python's repr escapes every quote. Elsewhere \' belongs to a statement's own literal,
    # and removing that backslash would turn the inside of the literal out.
    first_quote = line.find("'", max(line.find("query id"), 0))
    escapes = _ESCAPES | {"'": "'"} if line[first_quote - 1 : first_quote] == "\\" else _ESCAPES

    def replace(match: re.Match[str]) -> str:
        escaped = match[1]
        if len(escaped) > 1:
            code = int(escaped[1:], 16)
            return "\ufffd" if 0xD800 <= code <= 0xDFFF else chr(code)
        return escapes.get(escaped, match[0])

    return _ESCAPE.sub(replace, line)


def _without_prefixes(lines: list[str]) -> list[str]:
    """Remove a prefix that every line carries: syslog's, Compose's, kubectl's, a quote mark."""
    shapes: dict[str, None] = {}
    for line in lines:
        if anchor := _ANCHOR.search(line, 0, _MAX_PREFIX + 50):
            prefix = line[: anchor.start()].strip()
            if not prefix:
                return lines
            shapes[_CHANGING.sub(_generalise, prefix)] = None
            if len(shapes) == _MAX_PREFIX_SHAPES:
                break
    if not shapes:
        return lines
    pattern = re.compile(r"\s*+(?:" + "|".join(shapes) + ")")
    stripped = []
    for line in lines:
        if prefixed := pattern.match(line):
            stripped.append(line[prefixed.end() :])
        elif _HEADING.search(line):
            stripped.append(line)
        # Any other line is another program's, in a merged log.
    return stripped


def _generalise(match: re.Match[str]) -> str:
    digits, space, calendar_word = match.groups()
    if digits:
        return r"\d++"
    if space:
        return r"\s*+"
    return r"[A-Z][a-z]{2}" if calendar_word else re.escape(match[0])
