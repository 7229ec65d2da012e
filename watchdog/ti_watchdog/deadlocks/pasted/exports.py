"""Takes the logged messages out of JSON and CSV, as log services and collectors export them."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import takewhile

import pydantic_core

from ti_watchdog.deadlocks.pasted.decoding import Warn
from ti_watchdog.deadlocks.postgresql.parser import is_deadlock_entry

_MESSAGE_KEYS = frozenset({"log", "message", "@message", "textpayload", "status", "msg"})
# A collector may put a time or a name in front of each JSON line.
_JSON_LINE = re.compile(r'[^{}\'"]{0,200}(\{".*\}),?\s*|(\[\s*[\[{"].*\])\s*')
_JSON_START = re.compile(r'\s*(?:\[\s*)*[\[{]\s*(?:"|$)')


def messages_in_csv(lines: list[str], warn: Warn) -> list[str]:
    """The lines themselves, unless the first is a header that names a column of messages."""
    if (column := _message_column(lines[0])) is None:
        return lines
    try:
        rows = list(csv.reader(f"{line}\n" for line in lines[1:]))
    except csv.Error as error:
        warn(f"the CSV is read as plain text: {error}.")
        return lines
    return [row[column] for row in rows if len(row) > column]


def messages_in_json(lines: list[str], warn: Warn) -> Iterator[str]:
    """A line that is no JSON stays as it is, and so does a deadlock in PostgreSQL's jsonlog."""
    if (document := _parse("\n".join(lines))) is not None:
        yield from _messages(document)
        return
    remaining = iter(lines)
    for line in remaining:
        whole = _JSON_LINE.fullmatch(line)
        if whole and (document := _parse(whole[1] or whole[2])) is not None:
            yield from _messages(document)
        elif line.strip() in ("{", "[", "[{"):
            yield from _of_indented(line, remaining, warn)
        elif line is lines[-1] and _JSON_START.match(line):
            yield from _of_cut(line, warn)
        else:
            yield line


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
        yield text


def _parse(text: str, allow_partial: bool = False) -> object:
    if not _JSON_START.match(text):
        return None
    try:
        return pydantic_core.from_json(text.encode(errors="replace"), allow_partial=allow_partial)
    except ValueError:
        return None


def _messages(value: object, is_message: bool = False) -> Iterator[str]:
    if isinstance(value, str):
        # A traceback can stand under any name.
        if is_message or "deadlock" in value.lower():
            yield value.removesuffix("\n")
    elif isinstance(value, list):
        for each in value:
            yield from _messages(each)
    elif isinstance(value, dict):
        if is_deadlock_entry(value):
            yield json.dumps(value)
        elif "err_code" in value:  # MySQL's own JSON log keeps the time apart from the message.
            yield f"{value.get('time')} 0 [Note] {value.get('msg')}"
        else:
            for key, each in value.items():
                # CloudWatch Logs Insights gives {"field": "@message", "value": ...}.
                name = str(value.get("field")) if key == "value" else key
                yield from _messages(each, name.lower() in _MESSAGE_KEYS)


def _message_column(header: str) -> int | None:
    names = [name.strip(' "').lower() for name in header[:2000].split(",")]
    if len(names) < 2 or not all(re.fullmatch(r"[\w@.\[\] /-]{1,100}", name) for name in names):
        return None
    return next(
        (place for place, name in enumerate(names) if name in _MESSAGE_KEYS - {"status"}), None
    )
