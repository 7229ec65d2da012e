"""Reads one open log file from where the last read stopped."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ti_watchdog.deadlocks.report import Report

BATCH_REPORTS = 100
LONGEST_LINE = 65536
# More than one report: in a storm, reports differ in little but their ids.
FINGERPRINT_BYTES = 32768

Parser = Callable[[Iterable[tuple[int, str]]], Iterator[Report]]


class Position(NamedTuple):
    inode: int = 0
    offset: int = 0
    fingerprint: str = ""
    """Of the bytes just before the offset. It finds the file again under another name."""


class Batch(NamedTuple):
    reports: list[Report]
    position: Position
    has_more: bool = False


def read_batch(file: BufferedReader, offset: int, parse: Parser, is_growing: bool) -> Batch:
    """While the file grows, a report that may be half written is left for the next time."""
    lines = _Lines(file, offset)
    reports = list(islice(parse(lines), BATCH_REPORTS + 1))
    has_more = len(reports) > BATCH_REPORTS
    if has_more or (reports and not reports[-1].is_finished and is_growing):
        return Batch(reports[:-1], position_in(file, reports[-1].position), has_more)
    return Batch(reports, position_in(file, lines.offset))


def open_log(path: Path) -> BufferedReader:
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(0, "not a regular file")
    return path.open("rb")


def size_of(file: BufferedReader) -> int:
    return os.fstat(file.fileno()).st_size


def position_in(file: BufferedReader, offset: int) -> Position:
    length = min(offset, FINGERPRINT_BYTES)
    before = os.pread(file.fileno(), length, offset - length)
    return Position(os.fstat(file.fileno()).st_ino, offset, hashlib.sha256(before).hexdigest()[:16])


def continues(file: BufferedReader, position: Position) -> bool:
    here = position_in(file, position.offset)
    return here.fingerprint == position.fingerprint if position.offset else here == position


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
