"""Puts line breaks back where they were, in a text that lost them or was wrapped."""

import re
from collections import Counter
from collections.abc import Callable

from ti_watchdog.deadlocks.innodb.lines import LOG_PREFIX
from ti_watchdog.deadlocks.postgresql.message import WAIT
from ti_watchdog.deadlocks.postgresql.parser import LABELS

NARROWEST_WRAP = 60

# Two lines that have run together, and the second on its own. If a text has both, the first is
# only quoted in a statement.
_SIGNS = (
    (r", ACTIVE .{0,400}? thread id \d", r"(?:MySQL|MariaDB) thread id \d"),
    (r"blocked by process \d+\. ?Process \d+ waits", r"Process \d+ waits"),
    (r"restarting transaction.{0,20}?\[SQL: ", r"\[SQL: "),
)
# Each is too long for one line of 80 columns.
_LONG_LINE = re.compile(
    rf"RECORD LOCKS space id \d+ page no \d+ n bits \d+ index .{{1,200}}? of table .{{1,300}}? "
    rf"trx id [\w ]+? lock[_ ]mode \w|{WAIT.pattern}"
    r"|1213.{1,20}Deadlock found when trying to get lock; try restarting transaction"
    r"|ransactions deadlock detected, dumping detailed information"
    r"|LONG SEARCH IN THE LOCK TABLE WAITS-FOR GRAPH, WE WILL ROLL BACK FOLLOWING"
)
_LOGGED = LOG_PREFIX.pattern.replace("?P<time>", "?:")
_WHOLE_LINE = (
    rf"(?:{_LOGGED} ?)?(?:\*{{1,3}} ?)?(?:\(\d+\) )?(?:TRANSACTION:|HOLDS THE LOCK\(S\):"
    r"|WAITING FOR THIS LOCK TO BE GRANTED:|CONFLICTING WITH:|WE ROLL BACK TRANSACTION \(\d+\))"
    r"|LATEST DETECTED DEADLOCK|-{4,}|={4,}|```"
    # The session's state, such as "update", stands between its user and its statement.
    r"""|(?:MySQL|MariaDB) thread id \d[^'"`]{0,400}?(?= (?:/?\*|RECORD LOCKS|(?i:"""
    r"(?:select|insert|replace|delete|call|with|commit)\b"
    r"|update (?!update |insert |replace |select |delete |/\*))))"
)
_LINE_START = (
    rf"{_LOGGED}|(?<!-)TRANSACTION [\w ()]{{1,45}}, ACTIVE|mysql tables in use \d|Trx id counter"
    r"|(?:LOCK WAIT )?(?<!\d)\d+ lock struct\(s\)|(?:MySQL|MariaDB) thread id \d|RECORD LOCKS space"
    r"|TABLE LOCK table|Record lock, heap no|(?<!\d)\d{1,4}: (?:len \d|SQL NULL|SQL DEFAULT)"
    rf"""|(?:\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d[^'"]{{0,200}}?)?(?:{LABELS}): """
    r"(?:Process \d+ waits)?"
    r"|\[SQL: |\[parameters: |\(Background on this|The above exception was"
    r"""|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} \w+,"""
)
_PARTS = re.compile(rf"(?P<whole>{_WHOLE_LINE})|{_LINE_START}|Process \d+(?: waits for |: )")
# Between two entries of PostgreSQL's jsonlog.
NEXT_ENTRY = re.compile(r'(?<=\}) *(?=\{"timestamp":)')


def split_run_together(lines: list[str]) -> list[str]:
    """A web page shows a text that is not marked as code with one line for each paragraph."""
    text = "\n".join(_tidy(line) for line in lines if not line.startswith("{"))
    for together, alone in _SIGNS:
        if re.search(together, text) and not re.search(f"(?m)^{alone}", text):
            return _split(lines)
    return lines


def join_wrapped(lines: list[str]) -> list[str]:
    """A terminal breaks a line at its last column, and a mail program at the space before."""
    widths = Counter(width for line in lines if (width := _width(line)) >= NARROWEST_WRAP)
    if not widths:
        return lines
    ((last_column, _),) = widths.most_common(1)
    at_the_column = _joined(lines, "", lambda line, _: _width(line) == last_column)
    at_spaces = _joined(lines, " ", _may_have_wrapped)
    best = max(lines, at_the_column, at_spaces, key=_long_lines)
    return lines if best is lines else _split(best)


def _may_have_wrapped(line: str, following: str) -> bool:
    words = following.split(None, 1)
    return bool(words) and _width(line) + 1 + len(words[0]) > NARROWEST_WRAP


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
            return NEXT_ENTRY.sub("\n", line)
        return _PARTS.sub(lambda part: "\n" + part[0] + "\n" * bool(part["whole"]), line)

    pieces = (piece.strip() for line in lines for piece in broken(_tidy(line)).split("\n"))
    return list(filter(None, pieces))


def _tidy(line: str) -> str:
    return " ".join(line.split())


def _width(line: str) -> int:
    return len(line.expandtabs())
