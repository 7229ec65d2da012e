"""Reads deadlock reports from status text and error logs, in one pass over the lines.

Each pattern sits under a line that it matches.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from re import Match

from ti_watchdog.deadlocks.innodb.records import RECORDS_WITH_FIELDS, locked_rows
from ti_watchdog.deadlocks.report import (
    ANY_ID,
    MAX_STATEMENT,
    Field,
    Lock,
    Record,
    Report,
    Transaction,
)

_MAX_UNPARSED_LINES = 40
# Every column that identifies a row comes early in its record.
_FIELDS_KEPT = 16

# Patterns see only the start of a line, with runs of white space made one space.
_MAX_LINE = 1200

_TIME = r"\d{4}-\d\d-\d\d[T ] ?\d?\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_OLD_TIME = r"\d{6} \d?\d:\d\d:\d\d"
_NAME = r'(?:`(?:[^`]|``)*+`|"[^"]*+"|[^\s.`"]++)'

# 2026-06-29T08:31:41.894429Z 0 [Note] [MY-012469] [InnoDB]
# 2026-01-20 14:14:59 2227 [Note] InnoDB:
LOG_PREFIX = re.compile(
    rf"(?P<time>{_TIME}|{_OLD_TIME}) (?:\w+ )?\[(?:Note|Warning|ERROR|Error|System)\] ?"
    r"(?:\[MY-\d+\] ?)?(?:\[\w+\] ?)?(?:InnoDB: ?)?"
)
# 2022-11-25 15:58:22 139815661168384
_TIMESTAMP = re.compile(rf"(?P<time>{_TIME}|{_OLD_TIME})(?: (?:0x)?[0-9a-f]+)? ?")
# LATEST DETECTED DEADLOCK
# Transactions deadlock detected, dumping detailed information.
STATUS_TITLE = "LATEST DETECTED DEADLOCK"
LOG_TITLE = re.compile(r"(?:InnoDB: )?[Tt]ransactions deadlock detected")
_TOO_DEEP = "TOO DEEP OR LONG SEARCH"
# The other sections of the status text. Two of them list transactions that are not deadlocked.
_OTHER_SECTION = re.compile(
    r"(?:BACKGROUND THREAD|SEMAPHORES|LATEST FOREIGN KEY ERROR|TRANSACTIONS|FILE I/O)$"
)
_END_OF_STATUS = "END OF INNODB MONITOR OUTPUT"
# *** (1) WAITING FOR THIS LOCK TO BE GRANTED:
# Markdown takes the stars for emphasis, so a text from a web page may have few or none.
_STARS = r"(?:\\?\*){1,3} ?"
_HEADING = re.compile(
    rf"(?:{_STARS}|(?=\(\d|[A-Z() ]+:))(?:\((?P<place>\d{{1,4}})\) )?"
    r"(?P<what>TRANSACTION|HOLDS THE LOCK|WAITING FOR THIS LOCK|CONFLICTING WITH)"
)
# *** WE ROLL BACK TRANSACTION (2)
_VICTIM = re.compile(rf"(?:{_STARS})?WE ROLL BACK TRANSACTION \((?P<place>\d{{1,4}})\)")
# TRANSACTION 18706, ACTIVE 0 sec starting index read
# MariaDB prints an address, "(0x7f3a5c0e1b80)", for a transaction that has not written.
_TRANSACTION = re.compile(
    r"TRANSACTION (?P<id>[0-9A-Fa-f]{1,20}(?: \d{1,20})?|\(0x[0-9a-f]{1,16}\)"
    rf"|{ANY_ID}(?=, ACTIVE)), "
    r"(?:ACTIVE (?:\(PREPARED\) )?(?P<seconds>\d{1,12}))?"
)
# LOCK WAIT 6 lock struct(s), heap size 1128, 2 row lock(s)
_LOCK_COUNTS = re.compile(
    r"(?:[A-Z]+ ){0,2}\d+ lock struct\(s\)(?:, heap size \d+, (?P<rows>\d{1,15}) row lock)?"
)
# Lines that carry nothing we report: rules, brackets, Markdown fences, the client's own lines.
_IGNORED = re.compile(r"\W*$|```\w+$|mysql tables in use \d|\d+ rows? in set|Type Name Status$")
# MySQL thread id 24, OS thread handle 1403322, query id 108 localhost 127.0.0.1 root updating
_THREAD = re.compile(
    r"(?:MySQL|MariaDB) thread id (?:(?P<thread>\d{1,20})\b|"
    rf"{ANY_ID}(?=, ))"
    rf"(?:, OS thread handle {ANY_ID})?"
    rf"(?:, query id (?:(?P<query>\d{{1,20}})\b|{ANY_ID}) ?(?P<client>.*))?"
)
_ADDRESS = re.compile(r"\d{1,3}(?:\.\d{1,3}){3}$|[0-9a-f]*:[0-9a-f:.]+$")
_ACCOUNT_PART = re.compile(r"[\w.:@%-]{1,255}$")
# RECORD LOCKS space id 46 page no 7 n bits 264 index ti_state of table `airflow`.`task_instance`
#     trx id 18706 lock_mode X locks rec but not gap waiting
# TABLE LOCK table `db`.`log` trx id 3BF88F886 lock mode AUTO-INC waiting
_LOCK = re.compile(
    r"(?:RECORD LOCKS space id (?P<space>\d{1,12}) page no (?P<page>\d{1,12}) n bits \d+ "
    r"index (?P<index>.{1,200}?) of|TABLE LOCK) "
    rf"table (?:(?P<schema>{_NAME})\.)?(?P<table>{_NAME})(?: /\*[^*]*+\*/)? "
    rf"trx id (?P<trx>{ANY_ID}(?: \d{{1,20}})?) "
    r"lock[_ ]mode (?P<mode>AUTO-INC|IS|IX|S|X)\b(?P<rest>.*)"
)
_LOCK_START = ("RECORD LOCKS ", "TABLE LOCK ")
_SCOPES = (("insert intention", "insert_intention"), ("not gap", "record"), ("gap before", "gap"))
# Record lock, heap no 182 PHYSICAL RECORD: n_fields 2; compact format; info bits 0
_RECORD = re.compile(
    r"Record lock, heap no (?P<heap>\d{1,6})(?: PHYSICAL RECORD: n_fields (?P<count>\d{1,4}))?"
)
# 0: len 30; hex 3031613261...; asc 01a2a...; (total 32 bytes);
# 8: SQL NULL;
_FIELD = re.compile(
    r"(?P<place>\d{1,4}): ?(?:SQL (?:NULL|DEFAULT)|len (?P<length>\d{1,6}); hex (?P<hex>\w*))"
)
_CUT = re.compile(r"\(total \d+ bytes[^)]{0,20}\)|\.\.\.\(truncated\)")


def parse_reports(lines: Iterable[str]) -> Iterator[Report]:
    """Every report in the lines, whole or not. No text makes this raise."""
    return parse_positioned((0, line) for line in lines)


def parse_log(lines: Iterable[tuple[int, str]]) -> Iterator[Report]:
    """With innodb_status_output on, the log also lists transactions that are not deadlocked."""
    for report in parse_positioned(lines):
        if report.has_title or any(each.active_seconds is not None for each in report.transactions):
            yield report


def parse_positioned(lines: Iterable[tuple[int, str]]) -> Iterator[Report]:
    """As `parse_reports`; each report gets the position that came with its first line."""
    parser = _Parser()
    for position, line in lines:
        parser.feed(line, position)
        yield from parser.take_finished()
    parser.finish()
    yield from parser.take_finished()


class _Parser:
    def __init__(self) -> None:
        self._finished: list[Report] = []
        self._line_number = -1
        self._position = 0
        self._logged_at: datetime | None = None
        # A time on a line of its own dates a report that starts right below it.
        self._loose_time: tuple[int, datetime | None] = (0, None)
        self._in_other_section = False
        self._reset()

    def _reset(self) -> None:
        self._report: Report | None = None
        self._has_headings = False
        self._heading: str | None = None
        self._places: dict[int, int] = {}
        self._trx_ids: set[str] = set()
        self._conflicting: list[Lock] = []
        self._lock: Lock | None = None
        self._statement: list[str] | None = None
        self._statement_size = 0

    def take_finished(self) -> list[Report]:
        finished, self._finished = self._finished, []
        return finished

    def feed(self, raw: str, position: int) -> None:
        self._line_number += 1
        self._position = position
        line = " ".join(raw.lstrip()[:_MAX_LINE].split())
        logged = LOG_PREFIX.match(line)
        self._logged_at = _parse_time(logged["time"]) if logged else None
        if logged:
            line = line[logged.end() :]
        if self._read_boundary(line) or self._in_other_section or self._read_body(line):
            return
        if logged or self._report is None:
            # The server's other messages, or the prose around a pasted report.
            return
        if self._statement is not None:
            if self._statement_size < MAX_STATEMENT and not line.startswith("```"):
                self._statement.append(raw.rstrip()[:MAX_STATEMENT])
                self._statement_size += len(raw) + 1
        elif not _IGNORED.match(line) and len(self._report.unparsed) < _MAX_UNPARSED_LINES:
            self._report.unparsed.append(line)

    def finish(self) -> None:
        self._end_statement()
        if report := self._report:
            self._assign_conflicting(report)
            for lock in report.locks:
                lock.rows = locked_rows(lock)
            # Only the victim's line shows that the server has finished writing a report.
            report.is_finished = report.victim is not None
            self._finished.append(report)
        self._reset()

    def _read_boundary(self, line: str) -> bool:
        """Lines that open or close a report, or a part of one."""
        title = line.startswith(STATUS_TITLE) or (
            self._statement is None and line.endswith(STATUS_TITLE)
        )
        if title or LOG_TITLE.match(line):
            self.finish()
            self._open().has_title = True
        elif _OTHER_SECTION.match(line) or line == _END_OF_STATUS:
            self.finish()
            self._in_other_section = line != _END_OF_STATUS
        elif heading := _HEADING.match(line):
            self._read_heading(heading)
        elif victim := _VICTIM.match(line):
            report, place = self._open(), int(victim["place"])
            if not self._places and 0 < place <= len(report.transactions):
                report.victim = place
            else:
                report.victim = self._places.get(place)
            self.finish()
        elif self._statement is None and not self._in_other_section:
            return self._read_time(line)
        else:
            return False
        return True

    def _read_time(self, line: str) -> bool:
        stamp = _TIMESTAMP.match(line)
        rest = line[stamp.end() :] if stamp else line
        too_deep = rest.startswith(_TOO_DEEP)
        if not too_deep and (stamp is None or rest):
            return False
        if self._report and self._report.transactions:
            self.finish()
        if stamp:
            self._logged_at = _parse_time(stamp["time"])
        if too_deep or self._report:
            self._open().search_too_deep |= too_deep
        else:
            self._loose_time = (self._line_number, self._logged_at)
        return True

    def _read_heading(self, heading: Match[str]) -> None:
        self._end_statement()
        self._lock = None
        if heading["what"] == "TRANSACTION":
            place = int(heading["place"] or 1)
            headless = self._report and self._report.transactions and not self._has_headings
            if place in self._places or headless:
                self.finish()
            report = self._open()
            report.transactions.append(Transaction())
            self._places[place] = len(report.transactions)
            if report.search_too_deep:
                report.victim = 1
        self._open()
        self._has_headings = True
        self._heading = heading["what"]

    def _read_body(self, line: str) -> bool:
        if match := _TRANSACTION.match(line):
            self._read_transaction(match)
        elif line.startswith(_LOCK_START):
            self._end_statement()
            self._open()
            self._lock = _parse_lock(line)
            if self._lock is None:
                return False
            self._place_lock(self._lock)
        elif match := _FIELD.match(line):
            # Even out of place this is a record's bytes, never a part of a statement.
            self._end_statement()
            records = self._lock.records if self._lock else {}
            if 0 < len(records) <= RECORDS_WITH_FIELDS and int(match["place"]) < _FIELDS_KEPT:
                next(reversed(records.values())).fields[int(match["place"])] = _parse_field(match)
        elif match := _RECORD.match(line):
            self._end_statement()
            if self._lock:
                count = int(match["count"]) if match["count"] else None
                self._lock.records[int(match["heap"])] = Record(int(match["heap"]), count)
        elif self._statement is not None:
            return False
        elif self._report and (match := _LOCK_COUNTS.match(line)):
            self._transaction().row_locks = int(match["rows"]) if match["rows"] else None
        elif match := _THREAD.match(line):
            self._read_thread(match)
        else:
            return False
        return True

    def _read_transaction(self, match: Match[str]) -> None:
        self._end_statement()
        listed = self._report.transactions if self._report else []
        announced = self._heading == "TRANSACTION" and listed[-1].trx_id is None
        if listed and not announced and (match["id"] in self._trx_ids or self._cycle_is_closed()):
            self.finish()
        if not announced:
            self._open().transactions.append(Transaction())
        transaction = self._transaction()
        transaction.trx_id = match["id"]
        transaction.active_seconds = int(match["seconds"]) if match["seconds"] else None
        self._trx_ids.add(match["id"])
        self._heading, self._lock = None, None

    def _cycle_is_closed(self) -> bool:
        """With no headings (MySQL's default log verbosity), only the locks show a report's end."""
        listed = self._open().transactions
        if len(listed) < 2:
            return False
        first, last = listed[0], listed[-1]
        if not first.holds:
            # MySQL 5.7 lists two transactions, and no lock held by the first.
            return True
        return last.waits_for is not None and last.waits_for.overlaps(first.holds[0])

    def _read_thread(self, match: Match[str]) -> None:
        if self._transaction().thread_id is not None:
            self._open().transactions.append(Transaction())
        transaction = self._transaction()
        transaction.thread_id = int(match["thread"]) if match["thread"] else None
        self._open().is_redacted |= not match["thread"]
        transaction.query_id = int(match["query"]) if match["query"] else None
        transaction.host, transaction.user = _parse_client(match["client"] or "")
        self._statement, self._statement_size = [], 0

    def _place_lock(self, lock: Lock) -> None:
        if self._heading == "CONFLICTING WITH":
            self._conflicting.append(lock)
            return
        transaction = self._transaction()
        transaction.trx_id = transaction.trx_id or lock.trx_id
        if self._heading == "WAITING FOR THIS LOCK" or (self._heading is None and lock.waiting):
            # MySQL lists a request that blocks the next transaction as held, even if it waits.
            if transaction.waits_for:
                transaction.holds.append(transaction.waits_for)
            transaction.waits_for = lock
        else:
            transaction.holds.append(lock)

    def _assign_conflicting(self, report: Report) -> None:
        """MariaDB prints a held lock under each transaction that it blocks, not under its owner."""
        owners = {each.trx_id: each.holds for each in report.transactions}
        # A transaction that has not written is "trx id 0" in its locks, and an address above them.
        readers = [each for each in report.transactions if (each.trx_id or "").startswith("(")]
        if len(readers) == 1:
            owners["0"] = readers[0].holds
        placed = set()
        for lock in self._conflicting:
            key = (lock.trx_id, lock.table, lock.page, lock.mode, lock.scope, tuple(lock.records))
            if key not in placed:
                placed.add(key)
                owners.get(lock.trx_id, report.other_locks).append(lock)

    def _open(self) -> Report:
        self._in_other_section = False
        if self._report is None:
            line_number, moment = self._loose_time
            just_above = self._line_number - line_number <= 2
            self._report = Report(moment if just_above else None, position=self._position)
        self._report.occurred_at = self._report.occurred_at or self._logged_at
        return self._report

    def _transaction(self) -> Transaction:
        listed = self._open().transactions
        if not listed:
            listed.append(Transaction())
        return listed[-1]

    def _end_statement(self) -> None:
        if self._statement is not None:
            text = "\n".join(self._statement).strip()
            self._transaction().statement = text[:MAX_STATEMENT] or None
            self._statement = None


def _parse_time(text: str) -> datetime | None:
    """A time in any form that InnoDB has printed; None if it is no real time."""
    day, _, clock = text.replace("T", " ").partition(" ")
    clock = clock.strip()
    if clock.index(":") == 1:
        clock = "0" + clock
    if "-" not in day:
        day = f"20{day[:2]}-{day[2:4]}-{day[4:]}"
    try:
        moment = datetime.fromisoformat(f"{day}T{clock}")
    except ValueError:
        return None
    return moment if 1970 < moment.year < 9999 else None


def _parse_lock(line: str) -> Lock | None:
    match = _LOCK.match(line)
    if match is None:
        return None
    schema, table = _unquote(match["schema"] or ""), _unquote(match["table"])
    if not schema and "/" in table:
        schema, _, table = table.partition("/")
    on_records = match["index"] is not None
    scope = next((name for words, name in _SCOPES if words in match["rest"]), "next_key")
    return Lock(
        schema=schema or None,
        table=table,
        index=_unquote(match["index"]) if on_records else None,
        mode=match["mode"],
        scope=scope if on_records else "table",
        trx_id=match["trx"],
        waiting="waiting" in match["rest"],
        page=(int(match["space"]), int(match["page"])) if on_records else None,
    )


def _parse_field(match: re.Match[str]) -> Field | None:
    """The bytes of a FIELD line, from its hex: people edit the `asc` part."""
    if match["hex"] is None:
        return None
    try:
        data = bytes.fromhex(match["hex"])
    except ValueError:
        return Field(b"", cut=True)
    return Field(data, cut=len(data) < int(match["length"]) or bool(_CUT.search(match.string)))


def _parse_client(text: str) -> tuple[str | None, str | None]:
    """Host and user from "[host name] [address] user state..."."""
    words = text.split(" ", 3)[:3]
    if len(words) > 1 and _ADDRESS.match(words[1]):
        del words[1]
    if len(words) < 2 or not all(_ACCOUNT_PART.match(word) for word in words[:2]):
        return None, None
    return words[0], words[1]


def _unquote(name: str) -> str:
    if name[:1] in ("`", '"'):
        name = name[1:-1].replace("``", "`")
    return "".join(each if each.isprintable() else "\ufffd" for each in name)
