"""Builds the daemon's parts in one place, starts them, and stops them on a signal."""

import contextlib
import ctypes
import logging
import os
import signal
import time
from collections.abc import Callable
from datetime import UTC
from pathlib import Path
from typing import NoReturn

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from structlog.typing import FilteringBoundLogger

from ti_watchdog import __version__
from ti_watchdog.checks import PULSE_SECONDS, StatusBoard
from ti_watchdog.config.settings import Settings
from ti_watchdog.daemon.checks import build_runners
from ti_watchdog.daemon.metrics import build_registry
from ti_watchdog.delivery.log import BackgroundWriter, IncidentLog, WriteLine, json_logger
from ti_watchdog.delivery.sender import REMINDER_SECONDS, Backoff, OutboxSender
from ti_watchdog.delivery.sinks import export_sinks
from ti_watchdog.errors import describe_bug
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.url import unused_options
from ti_watchdog.store.directory import StateDirectory, apply_retention
from ti_watchdog.timestamps import format_duration, utc_now
from ti_watchdog.web.app import WebServer

RETENTION_SECONDS = 60
CLOCK_STEP_SECONDS = 1
# Together well under the 5 s in which a SIGTERM must end the process.
CHECK_STOP_SECONDS = 1.0
SINK_STOP_SECONDS = 1.0
LOG_STOP_SECONDS = 0.5

TICK_SECONDS = 0.1

LONGEST_PAUSE_IN_TURNS = 8

M_ARENA_MAX, M_MMAP_THRESHOLD = -8, -3
LARGE_BUFFER = 128 * 1024

WITH_THREADS = ("apscheduler", "waitress")
# Their errors reach a check, which reports them.
DRIVERS = ("sqlalchemy", "psycopg")


class Daemon:
    def __init__(
        self, settings: Settings, write_line: WriteLine, *, has_open_pages: bool = False
    ) -> None:
        """Raises `ConfigError` for what no retry could mend. Touches no database yet."""
        _keep_the_heap_small()
        self._settings = settings
        deployment = settings.airflow.name
        self._writer = BackgroundWriter(write_line, deployment)
        self.log = json_logger(self._writer, deployment)
        self._library_log = LibraryLog(self.log)
        self.board = StatusBoard(settings.poll.interval)
        sinks = [
            IncidentLog(write_line, settings.log.lines_per_group, deployment=deployment),
            *export_sinks(settings, self.log),
        ]
        self.state = StateDirectory(
            settings.state.dir,
            self.log,
            settings.incidents.acknowledged,
            [sink.name for sink in sinks],
            deployment,
        )
        self._senders = [OutboxSender(sink, self.state, self.log) for sink in sinks]
        self._runners = build_runners(
            settings,
            # A connection for each check, so that a slow one never delays another.
            lambda: MetadataDatabase(settings.database),
            self.state,
            self.board,
            self.log,
            self._wake,
        )
        registry = build_registry(
            self.board, self.state, settings.metrics.max_label_values, deployment
        )
        self.web = WebServer(settings, self.board, self.state, registry, has_open_pages)
        self._scheduler = BackgroundScheduler(timezone=UTC)
        self._clock_offset = time.time() - time.monotonic()

    def start(self) -> None:
        self._library_log.attach()
        self.web.start()
        self.log.info(
            "started",
            version=__version__,
            listen=str(self.web.address),
            state_dir=str(self.state.path),
            interval=format_duration(self._settings.poll.interval),
        )
        for note in unused_options(self._settings.database):
            self.log.warning("url_option_unused", detail=note.text)
        for sender in self._senders:
            sender.thread.start()
        for runner in self._runners:
            self._every(self._settings.poll.interval.total_seconds(), runner.name, runner.run)
        self._every(PULSE_SECONDS, "pulse", self.board.pulse)
        self._every(RETENTION_SECONDS, "retention", self._apply_retention)
        self._scheduler.start()

    def keep_time(self) -> None:
        """The scheduler goes by the wall clock. If that is set back, it would wait it out."""
        offset = time.time() - time.monotonic()
        if offset < self._clock_offset - CLOCK_STEP_SECONDS:
            for job in self._scheduler.get_jobs():
                job.modify(next_run_time=utc_now())
        self._clock_offset = offset

    def stop(self) -> None:
        """Waits only briefly: a thread can be stuck on a socket."""
        self._library_log.detach()
        self._scheduler.shutdown(wait=False)
        for runner in self._runners:
            runner.stop()
        deadline = time.monotonic() + CHECK_STOP_SECONDS
        ended = [runner.join(deadline - time.monotonic()) for runner in self._runners]
        for sender in self._senders:
            sender.stop()
        deadline = time.monotonic() + SINK_STOP_SECONDS
        for sender in self._senders:
            sender.thread.join(max(deadline - time.monotonic(), 0))
            ended.append(not sender.thread.is_alive())
        self.web.stop()
        if all(ended):
            self.state.close()
        self.log.info("stopped")
        self._writer.drain(LOG_STOP_SECONDS)

    def _every(self, seconds: float, name: str, work: Callable[[], object]) -> None:
        self._scheduler.add_executor(ThreadPoolExecutor(1), alias=name)
        self._scheduler.add_job(
            Job(name, work, seconds, self.log).run,
            "interval",
            seconds=seconds,
            executor=name,
            next_run_time=utc_now(),
            coalesce=True,
            misfire_grace_time=None,
        )

    def _wake(self) -> None:
        for sender in self._senders:
            sender.wake()

    def _apply_retention(self) -> None:
        apply_retention(self.state.store(), self._settings.retention)


def serve(
    daemon: Daemon,
    keep_going: Callable[[], bool] = lambda: True,
    clean_up: Callable[[], None] = lambda: None,
) -> NoReturn:
    """Runs the daemon until a signal or a deadline ends it."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _frame: signals.append(number))
    daemon.start()
    try:
        while not signals and keep_going():
            time.sleep(TICK_SECONDS)
            daemon.keep_time()
    finally:
        daemon.stop()
        clean_up()
    # Python would wait for a thread that is stuck on a socket, and is slow to take itself apart.
    # Output is unbuffered and the store is transactional, so nothing is left half done.
    os._exit(0)


class Job:
    """The wrapper around all scheduled work, whose errors the scheduler would swallow."""

    def __init__(
        self,
        name: str,
        work: Callable[[], object],
        interval: float,
        log: FilteringBoundLogger,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        pauses = interval, interval * LONGEST_PAUSE_IN_TURNS
        self._backoff = Backoff(log.bind(job=name), "job", pauses, clock)
        self._work = work
        self._interval = interval
        self._turns_to_skip = 0

    def run(self) -> None:
        if self._turns_to_skip:
            self._turns_to_skip -= 1
            return
        try:
            self._work()
        except Exception as error:
            self._backoff.failed(error)
            self._turns_to_skip = round(self._backoff.pause / self._interval) - 1
        else:
            self._backoff.succeeded()


def _keep_the_heap_small() -> None:
    """glibc gives each thread a heap of its own, and each stays as large as it ever was.

    It also moves large buffers into the heap once one has been freed. There the small texts that
    outlive a poll split up the room that they leave, and the heap grows for hours.
    Call this before any thread starts. With another C library it does nothing.
    """
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_ARENA_MAX, 1)
        mallopt(M_MMAP_THRESHOLD, LARGE_BUFFER)


class LibraryLog(logging.Handler):
    """Puts the errors that libraries catch on their own threads into the daemon's log.

    A library's own words are left out: they are not JSON, and may quote a request.
    """

    def __init__(self, log: FilteringBoundLogger) -> None:
        super().__init__(logging.ERROR)
        self._log = log
        self._logged_at: dict[str, float] = {}

    def attach(self) -> None:
        for library in (*WITH_THREADS, *DRIVERS):
            logging.getLogger(library).addHandler(logging.NullHandler())
        for library in WITH_THREADS:
            logging.getLogger(library).addHandler(self)

    def detach(self) -> None:
        for library in WITH_THREADS:
            logging.getLogger(library).removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        cause = f"error at {Path(record.pathname).name}:{record.lineno}"
        cause = describe_bug(error) if isinstance(error, Exception) else cause
        now = time.monotonic()
        if cause not in self._logged_at or now - self._logged_at[cause] >= REMINDER_SECONDS:
            self._logged_at[cause] = now
            self._log.error("library_error", library=record.name.partition(".")[0], error=cause)
