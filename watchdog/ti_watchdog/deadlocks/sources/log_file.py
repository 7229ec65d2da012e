"""Follows the server's error log file, through rotation and our own restarts."""

import contextlib
import glob
import hashlib
import os
import stat
from collections.abc import Iterator
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ti_watchdog.deadlocks.innodb.parser import parse_positioned
from ti_watchdog.deadlocks.innodb.report import Report

BATCH_REPORTS = 100
LONGEST_LINE = 65536
# More than one report: in a storm, reports differ in little but their ids.
FINGERPRINT_BYTES = 32768


class Position(NamedTuple):
    inode: int = 0
    offset: int = 0
    fingerprint: str = ""
    """Of the bytes just before the offset. It finds the file again under another name."""


class Batch(NamedTuple):
    reports: list[Report]
    position: Position
    has_more: bool = False


class LogFile:
    """Every method may raise `OSError`."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.expanduser(path))
        # Held open between reads, so that a rotated file can be finished even if it is deleted.
        self._file: BufferedReader | None = None
        self._size_last_time = -1

    def close(self) -> None:
        if self._file:
            self._file.close()

    __del__ = close

    def end(self) -> Position:
        file = self._hold(_open(self.path))
        return _position(file, _size(file))

    def read(self, position: Position) -> Batch:
        file = self._find(position)
        if file is None:
            return self._start_over()
        is_left_behind = self._has_successor(file)
        size = _size(file)
        is_growing = size != self._size_last_time and not is_left_behind
        self._size_last_time = size
        lines = _Lines(file, position.offset)
        reports = list(islice(filter(_is_deadlock, parse_positioned(lines)), BATCH_REPORTS + 1))
        has_more = len(reports) > BATCH_REPORTS
        # Only the victim's line shows that the server has finished writing a report.
        if has_more or (reports and reports[-1].victim is None and is_growing):
            return Batch(reports[:-1], _position(file, reports[-1].position), has_more)
        if is_left_behind and not reports:
            return self._start_over()
        return Batch(reports, _position(file, lines.offset), is_left_behind)

    def _start_over(self) -> Batch:
        return Batch([], _position(self._hold(_open(self.path)), 0), has_more=True)

    def _find(self, position: Position) -> BufferedReader | None:
        if self._file and _continues(self._file, position):
            return self._file
        for path in (self.path, *sorted(self.path.parent.glob(f"{glob.escape(self.path.stem)}*"))):
            with contextlib.suppress(OSError):
                file = _open(path)
                if _continues(file, position):
                    return self._hold(file)
                file.close()
        return None

    def _has_successor(self, file: BufferedReader) -> bool:
        """The server keeps writing to a renamed file until it is told to open the new one."""
        try:
            current = self.path.stat()
        except FileNotFoundError:
            if os.fstat(file.fileno()).st_nlink == 0 and _size(file) == self._size_last_time:
                raise
            return False
        return current.st_size > 0 and not os.path.samestat(current, os.fstat(file.fileno()))

    def _hold(self, file: BufferedReader) -> BufferedReader:
        self.close()
        self._file, self._size_last_time = file, -1
        return file


class _Lines:
    """Whole lines with their offsets. `offset` is where the next one starts."""

    def __init__(self, file: BufferedReader, offset: int) -> None:
        self._file = file
        self.offset = offset

    def __iter__(self) -> Iterator[tuple[int, str]]:
        # A buffer of its own, since the file may have been rewritten under an older one.
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(self.offset)
            while line := file.readline(LONGEST_LINE):
                if not line.endswith(b"\n") and len(line) < LONGEST_LINE:
                    return
                start, self.offset = self.offset, self.offset + len(line)
                yield start, line.lstrip(b"\0").decode(errors="replace")


def _is_deadlock(report: Report) -> bool:
    """With innodb_status_output on, the log also lists transactions that are not deadlocked."""
    return report.has_title or any(each.active_seconds is not None for each in report.transactions)


def _open(path: Path) -> BufferedReader:
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(0, "not a regular file")
    return path.open("rb")


def _size(file: BufferedReader) -> int:
    return os.fstat(file.fileno()).st_size


def _position(file: BufferedReader, offset: int) -> Position:
    length = min(offset, FINGERPRINT_BYTES)
    before = os.pread(file.fileno(), length, offset - length)
    return Position(os.fstat(file.fileno()).st_ino, offset, hashlib.sha256(before).hexdigest()[:16])


def _continues(file: BufferedReader, position: Position) -> bool:
    here = _position(file, position.offset)
    return here.fingerprint == position.fingerprint if position.offset else here == position
