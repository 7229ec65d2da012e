"""The daemon's checks, and the one wrapper that stores, times and reports each of their polls."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from structlog.typing import FilteringBoundLogger

from ti_watchdog.checks import Check, CheckState, CheckStatus, StatusBoard
from ti_watchdog.config.settings import Settings
from ti_watchdog.daemon.continuity import renew_identity, require_same_database
from ti_watchdog.daemon.exposure import ExposureWatch
from ti_watchdog.deadlocks.check import DeadlockCheck
from ti_watchdog.delivery.sender import REMINDER_SECONDS
from ti_watchdog.errors import (
    UnpermittedError,
    UnsupportedError,
    WatchdogError,
    describe_bug,
)
from ti_watchdog.incomplete.check import IncompleteCheck
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.store.directory import StateDirectory
from ti_watchdog.store.store import Store
from ti_watchdog.timestamps import utc_now
from ti_watchdog.triggers.check import TriggerCheck
from ti_watchdog.vanished.audit import AuditCheck
from ti_watchdog.vanished.check import CatchUp, VanishedCheck
from ti_watchdog.vanished.metrics import LAST_AUDIT
from ti_watchdog.vanished.read.cases import CaseReader


class CheckKind(NamedTuple):
    name: str
    """Public, as a label. The check's saved values are stored under it."""
    is_enabled: bool
    build: Callable[[MetadataDatabase], Check]
    reads_airflow: bool = True
    """Its tables, and not only the server's."""
    exposure: ExposureWatch | None = None
    """Read after its own findings, on its connection."""


class CheckRunner:
    def __init__(
        self,
        kind: CheckKind,
        database: MetadataDatabase,
        state: StateDirectory,
        board: StatusBoard,
        log: FilteringBoundLogger,
        on_change: Callable[[], None],
    ) -> None:
        self.name = name = kind.name
        self._kind = kind
        self._database = database
        self._state = state
        self._board = board
        self._log = log.bind(check=name)
        self._on_change = on_change
        self._check: tuple[Store, Check] | None = None
        self._has_identity = False
        self._busy = threading.Lock()
        self._stopping = False
        self._last_report: tuple[CheckState, type] = (CheckState.OK, type(None))
        self._reported_at = 0.0
        board.add(CheckStatus(name))

    def run(self) -> Exception | None:
        """Poll once. Returns what it failed with, which has been reported already."""
        with self._busy:
            if self._stopping:
                return None
            started = time.monotonic()
            failure = None
            try:
                self._poll()
            except Exception as error:
                failure = error
            state, detail = _verdict(failure)
            if state is not CheckState.UNSUPPORTED:  # Such a check has read nothing.
                self._board.record_answer(self.name, self._database.is_up)
            self._board.record(self.name, state, detail, time.monotonic() - started)
            self._report(state, detail, failure)
            return failure

    def stop(self) -> None:
        self._stopping = True

    def join(self, seconds: float) -> bool:
        """Wait for a poll in progress, then close the connection. False if it did not end."""
        if not self._busy.acquire(timeout=max(seconds, 0)):
            return False
        self._database.close()
        self._busy.release()
        return True

    def _poll(self) -> None:
        store, kind, database = self._state.store(), self._kind, self._database
        if self._check is None or self._check[0] is not store:
            # A check's caches mirror one store, so a replaced store needs a new check.
            self._check, self._has_identity = (store, kind.build(database)), False
        if kind.reads_airflow:
            require_same_database(database, store, self.name)
        may_renew_identity = kind.reads_airflow
        for findings in self._check[1].poll(store):
            if findings.rests_on_absence:  # The swap can come between any two reads.
                require_same_database(database, store, self.name)
            # Read anew, because the database may have been reset, and its ids with it.
            if may_renew_identity and (findings.incidents or not self._has_identity):
                renew_identity(database, store)
                may_renew_identity, self._has_identity = False, True
            if store.commit(self.name, findings):
                self._on_change()
            if self._state.store() is not store:
                return  # What it goes on to find would be stored nowhere.
            self._board.publish(findings.readings)
            for event, fields in findings.events:
                self._log.warning(event, **fields)
            if self._stopping:
                return
        if kind.exposure:
            self._board.publish(kind.exposure.read_if_due(database))
        store.note_poll(self.name, utc_now())

    def _report(self, state: CheckState, detail: str | None, failure: Exception | None) -> None:
        report = (state, type(failure))
        is_due = time.monotonic() - self._reported_at > REMINDER_SECONDS
        if report == self._last_report and not (state is CheckState.FAILING and is_due):
            return
        self._last_report, self._reported_at = report, time.monotonic()
        if state is CheckState.OK:
            self._log.info("check_recovered")
        elif state is CheckState.FAILING:
            self._log.error("check_failing", error=detail)
        elif state is CheckState.UNPERMITTED:
            self._log.warning("check_unpermitted", error=detail, hint="see ti-watchdog doctor")
        else:
            self._log.info("check_unsupported", reason=detail)


def _verdict(failure: Exception | None) -> tuple[CheckState, str | None]:
    if failure is None:
        return CheckState.OK, None
    if isinstance(failure, UnpermittedError):
        return CheckState.UNPERMITTED, str(failure)
    if isinstance(failure, UnsupportedError):
        return CheckState.UNSUPPORTED, str(failure)
    if isinstance(failure, WatchdogError):
        return CheckState.FAILING, str(failure)
    return CheckState.FAILING, describe_bug(failure)


def build_runners(
    settings: Settings,
    new_database: Callable[[], MetadataDatabase],
    state: StateDirectory,
    board: StatusBoard,
    log: FilteringBoundLogger,
    on_change: Callable[[], None],
) -> list[CheckRunner]:
    """One for each check that is switched on. The board gets all."""
    reader, exposure = CaseReader(settings), ExposureWatch(settings)
    has_audit = settings.vanished.enabled and bool(settings.vanished.audit_window)
    catch_up = CatchUp(has_audit)
    board.has_caught_up = lambda: catch_up.is_done

    def start_over() -> None:
        """A store that has replaced a lost one lacks what was found before."""
        catch_up.start_over()
        board.publish({LAST_AUDIT: {}})
        on_change()

    state.on_open = start_over

    lost_rows = partial(VanishedCheck, settings=settings, reader=reader, catch_up=catch_up)
    audit = partial(AuditCheck, settings=settings, reader=reader, catch_up=catch_up)
    orphans = partial(TriggerCheck, settings=settings)
    incomplete_runs = partial(IncompleteCheck, settings=settings, structures=reader.structures)
    kinds = (
        CheckKind("vanished", settings.vanished.enabled, lost_rows, exposure=exposure),
        CheckKind("triggers", settings.triggers.enabled, orphans, exposure=exposure),
        CheckKind(
            "deadlocks",
            settings.deadlocks.enabled,
            lambda database: DeadlockCheck(database, settings),
            reads_airflow=False,
        ),
        CheckKind("incomplete", settings.incomplete.enabled, incomplete_runs),
        CheckKind("audit", has_audit, audit),
    )
    runners = []
    for kind in kinds:
        database = new_database()
        if kind.is_enabled:
            runners.append(CheckRunner(kind, database, state, board, log, on_change))
        else:
            board.add(CheckStatus(kind.name, CheckState.DISABLED, "switched off"))
    return runners
