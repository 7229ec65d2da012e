"""Reads deadlock reports from status text and error logs, in one pass over the lines."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from re import Match

from ti_watchdog.deadlocks.innodb import lines as grammar
from ti_watchdog.deadlocks.report import MAX_STATEMENT, Lock, Record, Report, Transaction

MAX_UNPARSED_LINES = 40
# Every column that identifies a row comes early in its record.
_FIELDS_KEPT = 16
RECORDS_WITH_FIELDS = 5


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
        line = grammar.tidy(raw)
        logged = grammar.LOG_PREFIX.match(line)
        self._logged_at = grammar.parse_time(logged["time"]) if logged else None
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
        elif not grammar.IGNORED.match(line) and len(self._report.unparsed) < MAX_UNPARSED_LINES:
            self._report.unparsed.append(line)

    def finish(self) -> None:
        self._end_statement()
        if report := self._report:
            self._assign_conflicting(report)
            # Only the victim's line shows that the server has finished writing a report.
            report.is_finished = report.victim is not None
            self._finished.append(report)
        self._reset()

    def _read_boundary(self, line: str) -> bool:
        """Lines that open or close a report, or a part of one."""
        title = line.startswith(grammar.STATUS_TITLE) or (
            self._statement is None and line.endswith(grammar.STATUS_TITLE)
        )
        if title or grammar.LOG_TITLE.match(line):
            self.finish()
            self._open().has_title = True
        elif grammar.OTHER_SECTION.match(line) or line == grammar.END_OF_STATUS:
            self.finish()
            self._in_other_section = line != grammar.END_OF_STATUS
        elif heading := grammar.HEADING.match(line):
            self._read_heading(heading)
        elif victim := grammar.VICTIM.match(line):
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
        stamp = grammar.TIMESTAMP.match(line)
        rest = line[stamp.end() :] if stamp else line
        too_deep = rest.startswith(grammar.TOO_DEEP)
        if not too_deep and (stamp is None or rest):
            return False
        if self._report and self._report.transactions:
            self.finish()
        if stamp:
            self._logged_at = grammar.parse_time(stamp["time"])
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
        if match := grammar.TRANSACTION.match(line):
            self._read_transaction(match)
        elif line.startswith(grammar.LOCK_START):
            self._end_statement()
            self._open()
            self._lock = grammar.parse_lock(line)
            if self._lock is None:
                return False
            self._place_lock(self._lock)
        elif match := grammar.FIELD.match(line):
            # Even out of place this is a record's bytes, never a part of a statement.
            self._end_statement()
            records = self._lock.records if self._lock else {}
            if 0 < len(records) <= RECORDS_WITH_FIELDS and int(match["place"]) < _FIELDS_KEPT:
                next(reversed(records.values())).fields[int(match["place"])] = grammar.parse_field(
                    match
                )
        elif match := grammar.RECORD.match(line):
            self._end_statement()
            if self._lock:
                count = int(match["count"]) if match["count"] else None
                self._lock.records[int(match["heap"])] = Record(int(match["heap"]), count)
        elif self._statement is not None:
            return False
        elif self._report and (match := grammar.LOCK_COUNTS.match(line)):
            self._transaction().row_locks = int(match["rows"]) if match["rows"] else None
        elif match := grammar.THREAD.match(line):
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
        transaction.thread_id = int(match["thread"])
        transaction.query_id = int(match["query"]) if match["query"] else None
        transaction.host, transaction.user = grammar.parse_client(match["client"] or "")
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
