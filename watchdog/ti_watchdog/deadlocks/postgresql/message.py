"""Makes a report of the fields of one "deadlock detected" message."""

import re
from dataclasses import dataclass, field

from ti_watchdog.deadlocks.postgresql.origin import Origin
from ti_watchdog.deadlocks.report import MAX_STATEMENT, Lock, Report, Transaction

_MODE = r"(?:Access|Row|Share|Update|Exclusive){1,3}Lock"
# Process 11 waits for ShareLock on transaction 754; blocked by process 22.
WAIT = re.compile(
    rf"Process (?P<pid>\d{{1,10}}) waits for (?P<mode>{_MODE}) on "
    r"(?P<target>[\w ,./()\[\]]{1,200}); blocked by process (?P<blocker>\d{1,10})(?:\.|$)"
)
# Prozess 11 wartet auf ShareLock-Sperre auf Transaktion 754; blockiert von Prozess 22.
TRANSLATED_WAIT = re.compile(
    rf"(?=.{{0,300}}?(?P<mode>{_MODE}))\D{{0,30}}(?P<pid>\d{{1,10}})"
    r"(?P<target>\D.{1,300}?\D)(?P<blocker>\d{1,10})\D{0,40}$"
)
# Process 11: UPDATE task_instance SET ...
_STATEMENT_START = re.compile(r"\s*[^\W\d]{2,20}\s?(?P<pid>\d{1,10})\s?[:\uff1a] ?")
# while updating tuple (0,1) in relation "task_instance"
_RELATION = re.compile(r'while [^"\n]{1,100} relation "(?P<table>[\w$ -]{1,63})"')
_SCOPES = (
    ("transaction", "transaction"),
    ("tuple", "record"),
    ("relation", "table"),
    ("advisory", "advisory"),
)
# track_activity_query_size is nearly always a multiple of this, and holds a closing zero byte.
_ACTIVITY_UNIT = 1024
_LONGEST_CHARACTER = 4


@dataclass(slots=True)
class Message:
    origin: Origin
    position: int = 0
    detail: str = field(default="", repr=False)
    hint: str = field(default="", repr=False)
    context: str = field(default="", repr=False)
    statement: str = field(default="", repr=False)
    is_finished: bool = True


def report_of(message: Message) -> Report:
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
        is_finished=message.is_finished,
    )


def waiting(pid: int, mode: str, target: str, blocker_pid: int, table: str = "") -> Transaction:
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


def is_cycle(sides: list[Transaction]) -> bool:
    pids = [each.thread_id for each in sides]
    return len(sides) > 1 and [each.blocker_pid for each in sides] == [*pids[1:], pids[0]]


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
        sides.append(waiting(int(match["pid"]), match["mode"], target, int(match["blocker"])))
        if sides[-1].blocker_pid == sides[0].thread_id:
            break
    by_pid = {side.thread_id: side for side in sides}
    for side in sides:
        holder, lock = by_pid.get(side.blocker_pid), side.waits_for
        if holder and lock and lock.target and lock.scope == "transaction":
            holder.trx_id = lock.target.rpartition(" ")[2]
    return sides


def _add_statements(sides: list[Transaction], lines: list[str]) -> None:
    """They come in the order of the waits, so a line of a statement is not taken for the next."""
    statements: list[list[str]] = []
    for line in lines:
        start = _STATEMENT_START.match(line) if len(statements) < len(sides) else None
        if start and int(start["pid"]) == sides[len(statements)].thread_id:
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
