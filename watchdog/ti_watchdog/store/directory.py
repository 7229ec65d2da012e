"""The daemon's hold on its state directory, and how it keeps the directory small."""

import contextlib
import threading
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from ti_watchdog.config.outputs import RetentionSettings
from ti_watchdog.errors import DamagedStateError, StateError
from ti_watchdog.store import lifecycle, plans, work
from ti_watchdog.store.file import FILE_NAME, lock_directory
from ti_watchdog.store.store import Store
from ti_watchdog.timestamps import iso, utc_now

if TYPE_CHECKING:  # Commands import this module too, and need not load the library.
    from structlog.typing import FilteringBoundLogger

# Small transactions, so that a check never waits long to save its findings.
# Neither age nor a full file may end an alert.
DROP_RESOLVED = f"""
DELETE FROM incidents WHERE seq IN (
    SELECT seq FROM incidents INDEXED BY incidents_by_time
    WHERE opened_at <= ?1 AND updated_at <= ?1 AND status = 'resolved'
      AND NOT {work.IS_BACK_WITH_DAMAGE}
    ORDER BY opened_at LIMIT ?2)
"""
DROP_UNUSED_GRAPHS = """
DELETE FROM graphs
WHERE NOT EXISTS (SELECT 1 FROM incidents WHERE incidents.group_key = graphs.group_key)
"""
DROP_UNDELIVERABLE = """
DELETE FROM changes
WHERE seq IN (SELECT seq FROM changes ORDER BY seq LIMIT 500) AND changed_at < ?
"""
USED_BYTES = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
QUEUED_BYTES = "SELECT TOTAL(LENGTH(body)) FROM changes"
BATCH_BY_AGE = 500
BATCH_BY_SIZE = 50
PAGES_A_TRANSACTION = 1000
# However short the retention, a sink that is down gets this long to come back.
SHORTEST_QUEUE_LIFE = timedelta(days=7)


class StateDirectory:
    """After a fault it keeps trying to get the directory back."""

    def __init__(
        self,
        path: Path,
        log: "FilteringBoundLogger",
        acknowledged: Collection[str] = (),
        sinks: Collection[str] = (),
        deployment: str | None = None,
    ) -> None:
        self.path = path.absolute()
        self._log = log
        self._acknowledged = acknowledged
        self._sinks = sinks
        self._deployment = deployment
        self._opening = threading.Lock()
        self._lock_file: BinaryIO | None = None
        self._store: Store | None = None
        self._inode = 0
        self.on_open: Callable[[], None] = lambda: None
        """Called before anyone is given a store that was not open before."""

    def store(self) -> Store:
        """The open store, or `StateError`. After a fault it is another object."""
        with self._opening:
            if self._store and (self._store.file.is_damaged or self._file_inode() != self._inode):
                self._store = None
            if self._store is None:
                try:
                    self._lock()
                    self._store = self._open_or_replace()
                except OSError as error:
                    raise StateError(
                        f"cannot use the state directory {self.path}: {error.strerror}"
                    ) from None
                self._inode = self._file_inode()
                self.on_open()
            return self._store

    def close(self) -> None:
        with self._opening:
            if self._store:
                # So that the one file is whole, for whoever copies it. This waits for no reader.
                with contextlib.suppress(StateError):
                    self._store.file.query("PRAGMA wal_checkpoint(PASSIVE)")
                self._store.file.close()
            self._store = None
            self._unlock()

    def _lock(self) -> None:
        self._unlock()  # The directory may have been deleted, and the lock file with it.
        self.path.resolve().mkdir(mode=0o750, parents=True, exist_ok=True)
        self._lock_file = lock_directory(self.path)
        if self._lock_file is None:
            raise StateError(
                f"another ti-watchdog is using the state directory {self.path}: "
                "this one takes over when it stops"
            )

    def _unlock(self) -> None:
        if self._lock_file:
            self._lock_file.close()
            self._lock_file = None

    def _open_or_replace(self) -> Store:
        try:
            return self._open()
        except DamagedStateError as error:
            kept = self.path / f"{FILE_NAME}.damaged-{utc_now():%Y%m%dT%H%M%S%f}"
            for suffix in ("-wal", "-shm", ""):
                if (part := self.path / f"{FILE_NAME}{suffix}").exists():
                    part.rename(f"{kept}{suffix}")
            self._log.error("state_damaged", error=str(error), kept_as=str(kept))
            return self._open()

    def _open(self) -> Store:
        store = Store(
            self.path,
            create=True,
            acknowledged=self._acknowledged,
            deployment=self._deployment,
            log=self._log,
        )
        store.file.verify()
        store.outbox.register(self._sinks)
        store.apply_acknowledged_list()
        return store

    def _file_inode(self) -> int:
        try:
            return (self.path / FILE_NAME).stat().st_ino
        except OSError:
            return -1


def apply_retention(store: Store, settings: RetentionSettings, now: datetime | None = None) -> None:
    """Drops old resolved incidents, and the graphs, plans and histories that only they used."""
    now = now or utc_now()
    while _write(store, DROP_RESOLVED, iso(now - settings.max_age), BATCH_BY_AGE):
        pass
    queued_before = iso(now - max(settings.max_age, SHORTEST_QUEUE_LIFE))
    while _write(store, DROP_UNDELIVERABLE, queued_before):
        pass
    _drop_unused(store)
    if _value(store, USED_BYTES) > settings.max_size:
        # A sink that is down must not cost us the history.
        limit = settings.max_size + _value(store, QUEUED_BYTES)
        while _value(store, USED_BYTES) > limit and _write(
            store, DROP_RESOLVED, iso(now), BATCH_BY_SIZE
        ):
            _drop_unused(store)
    _give_space_back(store)


def _drop_unused(store: Store) -> None:
    _write(store, DROP_UNUSED_GRAPHS)
    _write(store, plans.DROP_UNUSED)
    _write(store, lifecycle.DROP_UNUSED)


def _give_space_back(store: Store) -> None:
    for done in range(0, free := _value(store, "PRAGMA freelist_count"), PAGES_A_TRANSACTION):
        with store.file.transaction() as connection:
            # Python's driver runs the pragma for one step, which frees one page.
            for _ in range(min(free - done, PAGES_A_TRANSACTION)):
                connection.execute("PRAGMA incremental_vacuum(1)").close()


def _write(store: Store, sql: str, *parameters: object) -> int:
    with store.file.transaction() as connection:
        return connection.execute(sql, parameters).rowcount


def _value(store: Store, sql: str) -> int:
    return int(store.file.query(sql)[0][0])
