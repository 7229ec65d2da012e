"""JSON Lines on stdout. A reader that stalls holds up nothing but the lines themselves."""

import contextlib
import os
import queue
import select
import threading
import time
from collections.abc import Callable

import structlog
from structlog.typing import FilteringBoundLogger, Processor

WriteLine = Callable[[str], None]

QUEUED_LINES = 1000


class Stdout:
    """Writes whole lines, unbuffered, so that a line is out when the call returns."""

    def __init__(self, descriptor: int = 1) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()

    def __call__(self, line: str) -> None:
        data = memoryview(f"{line}\n".encode())
        with self._lock:
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])


class BackgroundWriter:
    """For the daemon's own messages: when the queue is full they are dropped, not waited for."""

    def __init__(self, write: WriteLine) -> None:
        self._write = write
        self._lines: queue.Queue[str] = queue.Queue(QUEUED_LINES)
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def __call__(self, line: str) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _run(self) -> None:
        while True:
            line = self._lines.get()
            with contextlib.suppress(OSError):
                self._write(line)
            self._lines.task_done()


class _LineLogger:
    def __init__(self, write: WriteLine) -> None:
        self.debug = self.info = self.warning = self.error = self.critical = write


def json_logger(write: WriteLine, *, stamped: bool = True) -> FilteringBoundLogger:
    stamps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
    ]
    logger: FilteringBoundLogger = structlog.wrap_logger(
        _LineLogger(write),
        processors=[*(stamps if stamped else []), structlog.processors.JSONRenderer()],
        wrapper_class=structlog.make_filtering_bound_logger(0),
    ).bind()
    return logger
