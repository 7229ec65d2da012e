"""Removes a prefix that every line carries: syslog's, Compose's, kubectl's, a quote mark."""

import re

# These start their lines, so whatever stands before them was added later.
ANCHOR = re.compile(
    r"(?:MySQL|MariaDB)\s+thread\s+id\s+\d|RECORD\s+LOCKS\s+space\s"
    r"|(?<!-)TRANSACTION\s+\w+,\s+ACTIVE|Process\s+\d+\s+waits\s|\[SQL:\s"
)
# PostgreSQL's first wait follows a label, or other columns of a record.
_BEFORE_FIRST_WAIT = re.compile(r'(?i:DETAIL):$|[,:]"$|^\{')
_HEADING = re.compile(r"\*\*\* (?:\(\d+\) )?[A-Z]{2}|LATEST DETECTED DEADLOCK|deadlock detected")
_MAX_PREFIX = 200
_MAX_PREFIX_SHAPES = 16
_CHANGING = re.compile(
    r"(\d+)|(\s+)|\b(Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b|."
)


def without_prefixes(lines: list[str]) -> list[str]:
    shapes: dict[str, None] = {}
    for line in lines:
        if anchor := ANCHOR.search(line, 0, _MAX_PREFIX + 50):
            prefix = line[: anchor.start()].strip()
            if not prefix:
                return lines
            if not _BEFORE_FIRST_WAIT.search(prefix):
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
