"""Turns a log that was exported newest first the right way round.

The order of a report's parts shows that better than its times do, which are often all the same.
"""

import re
from collections import Counter
from itertools import pairwise

_PART = re.compile(
    r"(?P<title>ransactions deadlock detected|ERROR: +(?:40P01: )?deadlock detected)"
    r"|(?P<transaction>\(\d+\) TRANSACTION:)|(?P<holds>HOLDS THE LOCK)"
    r"|(?P<waiting>WAITING FOR THIS)|(?P<conflict>CONFLICTING WITH)|(?P<victim>WE ROLL BACK)"
    r"|(?P<detail>DETAIL: +Process \d+ waits)"
    r"|(?P<hint>HINT: )|(?P<context>CONTEXT: )|(?P<statement>STATEMENT: )"
    r"|(?P<active>TRANSACTION [\w ()]+, ACTIVE)|(?P<counts>\d lock struct\(s\))"
    r"|(?P<thread>thread id \d)|(?P<wait>^\s*Process \d+ waits)|(?P<query>^\s*Process \d+:)"
    r"|(?P<error>Deadlock found when)|(?P<sql>^\s*\[SQL: )|(?P<parameters>^\s*\[parameters: )"
)
# Parts that follow each other within one message of the log, and in one message after another.
_IN_A_MESSAGE = (
    *pairwise(("active", "counts", "thread")),
    *pairwise(("detail", "wait", "query")),
    *pairwise(("error", "sql", "parameters")),
)
_OF_MESSAGES = (
    *pairwise(("title", "transaction", "holds", "waiting", "victim")),
    *pairwise(("waiting", "conflict", "victim")),
    *pairwise(("title", "detail", "hint", "context", "statement")),
)
_STARTS_A_MESSAGE = {part for pair in _OF_MESSAGES for part in pair}
_TIME = re.compile(r"\s*\d{4}-\d\d-\d\d[T ]")


def oldest_first(lines: list[str]) -> list[str]:
    parts = [(found := _PART.search(line, 0, 400)) and found.lastgroup for line in lines]
    if _runs_backwards([part for part in parts if part], _IN_A_MESSAGE):
        return lines[::-1]
    if not _runs_backwards([part for part in parts if part in _STARTS_A_MESSAGE], _OF_MESSAGES):
        return lines
    messages: list[list[str]] = [[]]
    for line, part in zip(lines, parts, strict=True):
        if part in _STARTS_A_MESSAGE or _TIME.match(line):
            messages.append([])
        messages[-1].append(line)
    return [line for message in reversed(messages) for line in message]


def _runs_backwards(parts: list[str], order: tuple[tuple[str, str], ...]) -> bool:
    seen = Counter(pairwise(parts))
    return sum(seen[second, first] - seen[first, second] for first, second in order) > 0
