"""Undoes what terminals, editors, web pages and log services do to a deadlock report.

`mend` takes off one wrapping after another, such as an export or a prefix on every line.
Then it puts line breaks back, and turns a log that is newest first the right way round.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from ti_watchdog.deadlocks.exports import (
    CSV_HEADER,
    ESCAPED_REPORT,
    JSON_START,
    LEFTOVER,
    Warn,
    is_json,
    messages_in_csv,
    messages_in_json,
    unescaped,
)
from ti_watchdog.deadlocks.innodb.parser import LOG_PREFIX
from ti_watchdog.deadlocks.postgresql.parser import LABELS, WAIT, is_deadlock_record
from ti_watchdog.deadlocks.tracebacks import dated

_LOOK_ALIKES = str.maketrans(
    {"\xa0": " ", "\u2007": " ", "\u202f": " ", "\u3000": " ", "\ufeff": None, "\u200b": None}
)
_CURLY_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[mK]")
_LINE_END = re.compile(r"\r\r?\n|\n|\r(?!\\n)")

# What rsyslog makes of a tab.
_SYSLOG_TAB = "#011"
_MOST_WRAPPINGS = 8

_NARROWEST_WRAP, _WIDEST_WRAP = 60, 300

# Two lines that have run together, and the second on its own. If a text has both, the first is
# only quoted in a statement.
_SIGNS = (
    (r", ACTIVE .{0,400}? thread id \d", r"(?:MySQL|MariaDB) thread id \d"),
    (r"blocked by process \S+?\. ?Process \S+ waits", r"Process \S+ waits"),
    (r"restarting transaction.{0,1000}?\[SQL: ", r"\[SQL: "),
)
# Each is too long for one line of 80 columns.
_LONG_LINE = re.compile(
    rf"RECORD LOCKS space id \d+ page no \d+ n bits \d+ index .{{1,200}}? of table .{{1,300}}? "
    rf"trx id [\w ]+? lock[_ ]mode \w|{WAIT.pattern}(?<=\.)"
    r"|1213.{1,20}Deadlock found when trying to get lock; try restarting transaction"
    r"|ransactions deadlock detected, dumping detailed information"
    r"|LONG SEARCH IN THE LOCK TABLE WAITS-FOR GRAPH, WE WILL ROLL BACK FOLLOWING"
)
_LOGGED = LOG_PREFIX.pattern.replace("?P<time>", "?:")
_OWN_PREFIX = re.compile(rf"\s*{_LOGGED}\Z")
_WHOLE_LINE = (
    rf"(?:{_LOGGED} ?)?(?:(?:\\?\*){{1,3}} ?)?(?:\(\d+\) )?(?:TRANSACTION:|HOLDS THE LOCK\(S\):"
    r"|WAITING FOR THIS LOCK TO BE GRANTED:|CONFLICTING WITH:|WE ROLL BACK TRANSACTION \(\d+\))"
    r"|LATEST DETECTED DEADLOCK|-{4,}|={4,}|```"
    # The session's state, such as "update", stands between its user and its statement.
    r"""|(?:MySQL|MariaDB) thread id \d[^'"`]{0,400}?(?= (?:[/\\]?\*|RECORD LOCKS|(?i:"""
    r"(?:select|insert|replace|delete|call|with|commit)\b"
    r"|update (?!update |insert |replace |select |delete |/\*))))"
)
_LINE_START = (
    rf"{_LOGGED}|(?<!-)TRANSACTION [\w ()]{{1,45}}, ACTIVE|mysql tables in use \d|Trx id counter"
    r"|(?:LOCK WAIT )?(?<!\d)\d+ lock struct\(s\)|(?:MySQL|MariaDB) thread id \d|RECORD LOCKS space"
    r"|TABLE LOCK table|Record lock, heap no|(?<!\d)\d{1,4}: (?:len \d|SQL NULL|SQL DEFAULT)"
    rf"""|(?:\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d[^'"]{{0,200}}?)?(?:{LABELS}): """
    r"(?:Process \S+ waits)?"
    r"|\[SQL: |\[parameters: |\(Background on this|The above exception was"
    r"""|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} \w+,"""
)
_LINE_PARTS = re.compile(
    rf"(?P<whole>{_WHOLE_LINE})|{_LINE_START}|Process [^\s:]+(?: waits for |: )"
)
# Between two entries of PostgreSQL's jsonlog.
_NEXT_ENTRY = re.compile(r'(?<=\}) *(?=\{"timestamp":)')

# These start their lines, so whatever stands before them was added later.
_ANCHOR = re.compile(
    r"(?:MySQL|MariaDB)\s+thread\s+id\s+\d|RECORD\s+LOCKS\s+space\s"
    r"|(?<!-)TRANSACTION\s+\w+,\s+ACTIVE|Process\s+\S+\s+waits\s|\[SQL:\s"
)
# PostgreSQL's first wait follows a label, or other columns of a record.
_BEFORE_FIRST_WAIT = re.compile(r'(?i:DETAIL):$|[,:]"$|^\{')
_NO_PREFIX = re.compile(rf'{_BEFORE_FIRST_WAIT.pattern}|"|\\n|eadlock')
# It can be told without an anchor.
_KUBECTL = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z")
_MOST_PIECES = 4
_FEWEST_PREFIXED, _MOST_PREFIX_WORDS = 3, 10
_PART = re.compile(
    r"thread id \d|RECORD LOCKS space|, ACTIVE \d|waits for \w+Lock|\[SQL: |WE ROLL BACK"
    r"|HOLDS THE LOCK|WAITING FOR THIS"
)
_BEFORE_A_PART = re.compile(
    r"^(?:MySQL |MariaDB |-*TRANSACTION [\w ()]+|[\\* ]*(?:\(\d+\) )?)\Z"
    r"|(?:^|(?i:DETAIL): )Process \S+ \Z"
)
_FRAGMENT = re.compile(r"trx id |lock[_ ]mode |; hex |query id |blocked by|DETAIL: +Process")
_BEFORE_A_FRAGMENT = re.compile(
    rf"^(?:RECORD LOCKS |TABLE LOCK |\d+: ?len |\w+ thread id )|{WAIT.pattern}(?:$|\")"
    r"|Process holding"
)
_LONGEST_LINE = 5000
_HEADING = re.compile(r"\*\*\* (?:\(\d+\) )?[A-Z]{2}|LATEST DETECTED DEADLOCK|deadlock detected")
_MAX_PREFIX = 200
_MAX_PREFIX_SHAPES = 16
_CHANGING = re.compile(
    r"(\d+)|(\s+)|\b(Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b|."
)

_REPORT_PART = re.compile(
    r"(?P<title>ransactions deadlock detected|ERROR: +(?:40P01: )?deadlock detected)"
    r"|(?P<transaction>\(\d+\) TRANSACTION:)|(?P<holds>HOLDS THE LOCK)"
    r"|(?P<waiting>WAITING FOR THIS)|(?P<conflict>CONFLICTING WITH)|(?P<victim>WE ROLL BACK)"
    r"|(?P<detail>DETAIL: +Process \S+ waits)"
    r"|(?P<hint>HINT: )|(?P<context>CONTEXT: )|(?P<statement>STATEMENT: )"
    r"|(?P<active>TRANSACTION [\w ()]+, ACTIVE)|(?P<counts>\d lock struct\(s\))"
    r"|(?P<thread>thread id \d)|(?P<wait>^\s*Process \S+ waits)|(?P<query>^\s*Process [^\s:]+:)"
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


class Mended(NamedTuple):
    lines: list[str]
    is_as_given: bool
    """If not, a line that cannot be read may be our doing."""
    is_illegible: bool


def mend(text: str, warn: Warn) -> Mended:
    given = lines = _cleaned([text.rstrip()])
    is_unread_csv = bool(CSV_HEADER.match(text))
    for _ in range(_MOST_WRAPPINGS):
        inner = messages_in_csv(lines, warn)
        is_unread_csv &= inner is lines
        if inner is lines:
            inner = next((each for each in _peeled(lines, warn) if each != lines), lines)
        if inner is lines:
            break
        lines = _cleaned(inner)
    rebroken = _join_wrapped(_split_run_together(lines))
    # Backwards, a statement's later lines come before its first, and have joined another's.
    is_scrambled = rebroken is not lines and _has_lines_backwards(_parts(rebroken))
    lines = _oldest_first(rebroken)
    # In a file, only the server indents with a tab. Here the whole text may have been.
    untabbed = [f" {line[1:]}" if line.startswith("\t") else line for line in lines]
    return Mended(untabbed, len(lines) == len(given), is_unread_csv or is_scrambled)


def is_out_of_place(line: str) -> bool:
    """Whether it has a part of a report where no parser looks for one."""
    line = " ".join(line[:_LONGEST_LINE].split())
    if is_deadlock_record(line):
        return False
    logged = LOG_PREFIX.match(line)
    line = line[logged.end() :] if logged else line
    if LEFTOVER.search(line) or (_FRAGMENT.search(line) and not _BEFORE_A_FRAGMENT.search(line)):
        return True
    starts = (part.start() for part in _PART.finditer(line))
    return any(not _BEFORE_A_PART.search(line, 0, start) for start in starts)


def _peeled(lines: list[str], warn: Warn) -> Iterator[list[str]]:
    """The lines without their outermost wrapping, for each kind that it may be of."""
    # A statement may quote JSON or escaped text. If the report has real lines, none is rewritten.
    has_real_lines = any(_ANCHOR.match(line.lstrip()) and not _is_encoded(line) for line in lines)
    if all(line[0].isspace() for line in lines if line):
        yield textwrap.dedent("\n".join(lines)).split("\n")
    if all(line.startswith(">") for line in lines):
        yield _split_at_prefixes(lines)
        yield [line[1:].removeprefix(" ") for line in lines]
    yield _fenced(lines)
    if not is_json(lines):
        yield _rejoined(lines)
        yield list(_rejoined_here_and_there(lines))
    if not has_real_lines:
        yield list(messages_in_json(lines, warn))
        yield [inner for line in lines for inner in unescaped(line)]
    yield _split_at_prefixes(lines)
    yield _without_prefixes(lines)


def _fenced(lines: list[str]) -> list[str]:
    """Markdown's one block of code, unless the prose around it has a part of a report too."""
    fences = [place for place, line in enumerate(lines) if line.startswith("```")]
    if len(fences) != 2 or any(map(_PART.search, lines[: fences[0]] + lines[fences[1] :])):
        return lines
    inside = lines[fences[0] + 1 : fences[1]]
    return inside if any(map(_PART.search, inside)) else lines


def _is_encoded(line: str) -> bool:
    return bool(ESCAPED_REPORT.search(line))


def _cleaned(texts: Iterable[str]) -> list[str]:
    text = _COLOUR.sub("", "\n".join(texts)).translate(_LOOK_ALIKES).replace(_SYSLOG_TAB, "\t")
    if "'" not in text:
        text = text.translate(_CURLY_QUOTES)
    return _LINE_END.split(_NEXT_ENTRY.sub("\n", text))


def _split_run_together(lines: list[str]) -> list[str]:
    """A web page shows a text that is not marked as code with one line for each paragraph."""
    text = "\n".join(_tidy(line) for line in lines if not line.startswith("{"))
    for together, alone in _SIGNS:
        if re.search(together, text) and not re.search(f"(?m)^{alone}", text):
            return _split(lines)
    return lines


def _join_wrapped(lines: list[str]) -> list[str]:
    """A terminal breaks a line at its last column, and a mail program at the space before."""
    widths = Counter(width for line in lines if (width := _width(line)) >= _NARROWEST_WRAP)
    if not widths:
        return lines
    ((last_column, _),) = widths.most_common(1)
    at_the_column = _joined(lines, "", lambda line, _: _width(line) == last_column)
    at_spaces = _joined(lines, " ", _may_have_wrapped)
    best = max(lines, at_the_column, at_spaces, key=_long_lines)
    return lines if best is lines else _split(best)


def _may_have_wrapped(line: str, following: str) -> bool:
    words = following.split(None, 1)
    return bool(words) and _width(line) + 1 + len(words[0]) > _NARROWEST_WRAP


def _joined(lines: list[str], glue: str, goes_on: Callable[[str, str], bool]) -> list[str]:
    pairs = zip(lines, [*lines[1:], ""], strict=True)
    return "".join(line + (glue if goes_on(line, after) else "\n") for line, after in pairs).split(
        "\n"
    )


def _long_lines(lines: list[str]) -> int:
    return sum(len(_LONG_LINE.findall(_tidy(line))) for line in lines)


def _split(lines: list[str]) -> list[str]:
    def broken(line: str) -> str:
        if line.startswith("{"):
            return _NEXT_ENTRY.sub("\n", line)
        return _LINE_PARTS.sub(lambda part: "\n" + part[0] + "\n" * bool(part["whole"]), line)

    pieces = (piece.strip() for line in lines for piece in broken(_tidy(line)).split("\n"))
    return list(filter(None, pieces))


def _tidy(line: str) -> str:
    return " ".join(line.split())


def _width(line: str) -> int:
    return len(line.expandtabs())


def _rejoined(lines: list[str]) -> list[str]:
    """JSON or escaped text that was wrapped. Its own line breaks are all still in it."""
    if len(lines) < 2 or not _NARROWEST_WRAP <= max(map(_width, lines)) <= _WIDEST_WRAP:
        return lines
    glue, is_full = _wrapping_of(lines)
    text = glue.join(map(str.strip, lines) if glue else lines)
    if JSON_START.match(lines[0]):
        return [text] if any(map(_has_an_open_string, lines[:-1])) else lines
    is_wrapped = sum(not is_full(*pair) for pair in pairwise(lines)) <= 1 + len(lines) // 10
    return _joined(lines, glue, is_full) if is_wrapped and _is_encoded(text) else lines


def _rejoined_here_and_there(lines: list[str]) -> Iterator[str]:
    """An escaped text that a terminal broke, among lines that it did not."""
    place = 0
    while place < len(lines):
        end, width = place + 1, len(lines[place])
        if _NARROWEST_WRAP <= width <= _WIDEST_WRAP:
            while end < len(lines) and len(lines[end]) == width:
                end += 1
            pieces = lines[place : end + 1]
            text = "".join(pieces)
            is_escaped = "\\n" in text and _is_encoded(text) and not is_json(pieces[:1])
            if is_escaped and (len(pieces) > 2 or _long_lines([text]) > _long_lines(pieces)):
                yield text
                place = end + 1
                continue
        yield from lines[place:end]
        place = end


def _has_an_open_string(line: str) -> bool:
    return re.sub(r"\\.", "", line).count('"') % 2 == 1


def _wrapping_of(lines: list[str]) -> tuple[str, Callable[[str, str], bool]]:
    """If they were all wrapped: what stood at each break, and whether a line may end at one."""
    widths = Counter(map(_width, lines))
    widest = max(widths)
    nearly = sum(widths[widest - short] for short in range(1, 6))
    if widths[widest] > max(2 * nearly, len(lines) > 2):
        return "", lambda line, _: _width(line) == widest
    # A word that is too long for any line stands alone, and sticks out.
    widest = max((_width(line) for line in lines if " " in line.strip()), default=widest)

    def is_full(line: str, following: str) -> bool:
        words = following.split(None, 1)
        return bool(words) and _width(line) + len("  ") + len(words[0]) > widest

    return " ", is_full


def _prefixes(lines: list[str]) -> Iterator[str]:
    """What stands before each anchor. It is empty for a line that has no prefix."""
    for line in lines:
        if anchor := _ANCHOR.search(line, 0, _MAX_PREFIX + 50):
            own = LOG_PREFIX.search(line, 0, anchor.start())
            prefix = line[: (own or anchor).start()].strip()
            if not (_NO_PREFIX.search(prefix) or _LINE_PARTS.search(prefix)):
                yield prefix


def _without_prefixes(lines: list[str]) -> list[str]:
    """Such as syslog's, Compose's or kubectl's."""
    prefixes = list(_prefixes(lines))
    has_bare_lines = "" in prefixes
    may_be_wrapped = _NARROWEST_WRAP <= max(map(_width, lines)) <= _WIDEST_WRAP
    if may_be_wrapped:  # A long prefix pushes an anchor into the next line.
        unwrapped = filter(None, _prefixes(_joined(lines, *_wrapping_of(lines))))
        for prefix in sorted(unwrapped, key=len)[:1]:
            shape = re.compile(_CHANGING.sub(_generalise, prefix))
            if _MOST_PIECES * sum(bool(shape.match(line)) for line in lines) >= len(lines):
                prefixes.append(prefix)
    found = dict.fromkeys(filter(None, prefixes))
    shapes = list(dict.fromkeys(_CHANGING.sub(_generalise, each) for each in found))
    del shapes[_MAX_PREFIX_SHAPES:]
    if not shapes and all(map(_KUBECTL.match, lines)):
        shapes = [_KUBECTL.pattern]
    if not shapes:
        return lines
    pattern = re.compile(r"\s*+(?:" + "|".join(sorted(shapes, key=len, reverse=True)) + ") ?")
    count = sum(bool(pattern.match(line)) for line in lines)
    if count < (_FEWEST_PREFIXED if has_bare_lines else min(2, len(lines))):
        return lines
    if count < len(lines) and may_be_wrapped:
        glue, is_full = _wrapping_of(lines)
        rests = [pair for pair in pairwise(lines) if pair[1].strip() and not pattern.match(pair[1])]
        if 2 * sum(is_full(*pair) for pair in rests) > len(rests):
            lines = _joined(lines, glue, lambda a, b: is_full(a, b) and not pattern.match(b))
            has_bare_lines = False
    stripped = []
    for line in lines:
        if LOG_PREFIX.match(line) and _HEADING.search(line):
            stripped.append(line)  # A collector's time can look like the server's own.
        elif prefixed := pattern.match(line):
            stripped.append(dated(line[prefixed.end() :], prefixed[0]))
        elif has_bare_lines or _HEADING.search(line):
            stripped.append(line)
        # Any other line is another program's, in a merged log.
    return stripped


def _split_at_prefixes(lines: list[str]) -> list[str]:
    """Lines that ran together with their prefixes. The first words show what those look like."""
    text = "\n".join(lines)
    anchors = list(islice(_ANCHOR.finditer(text), _MAX_PREFIX_SHAPES))
    starts = [text.rfind("\n", 0, each.start()) for each in anchors]
    if len(lines) > 1 and len(set(starts)) == len(starts):
        return lines
    before = [text[max(each.start() - _MAX_PREFIX, 0) : each.start()].rstrip() for each in anchors]
    before = [_OWN_PREFIX.sub("", each) for each in before if not _BEFORE_FIRST_WAIT.search(each)]
    words = text[:_MAX_PREFIX].split()
    for count in range(min(len(words), _MOST_PREFIX_WORDS), 0, -1) if before else ():
        shape = _CHANGING.sub(_generalise, " ".join(words[:count]))
        if all(re.search(rf"(?:^|\s){shape}\Z", each) for each in before):
            return re.sub(rf"[ \t]+(?={shape}(?:\s|$))", "\n", text).split("\n")
    return lines


def _generalise(match: re.Match[str]) -> str:
    digits, space, calendar_word = match.groups()
    if digits:
        return r"\d++"
    if space:
        return r"\s*+"
    return r"[A-Z][a-z]{2}" if calendar_word else re.escape(match[0])


def _oldest_first(lines: list[str]) -> list[str]:
    """The order of a report's parts shows it better than its times, which are often all one."""
    parts = _parts(lines)
    if _has_lines_backwards(parts):
        return lines[::-1]
    if not _runs_backwards([part for part in parts if part in _STARTS_A_MESSAGE], _OF_MESSAGES):
        return lines
    messages: list[list[str]] = [[]]
    for line, part in zip(lines, parts, strict=True):
        if part in _STARTS_A_MESSAGE or _TIME.match(line):
            messages.append([])
        messages[-1].append(line)
    return [line for message in reversed(messages) for line in message]


def _parts(lines: list[str]) -> list[str | None]:
    found = (_REPORT_PART.search(line, 0, 400) for line in lines)
    return [each.lastgroup if each else None for each in found]


def _has_lines_backwards(parts: list[str | None]) -> bool:
    return _runs_backwards([part for part in parts if part], _IN_A_MESSAGE)


def _runs_backwards(parts: list[str], order: tuple[tuple[str, str], ...]) -> bool:
    seen = Counter(pairwise(parts))
    return sum(seen[second, first] - seen[first, second] for first, second in order) > 0
