"""An Airflow plugin that keeps the trigger clean-up from losing task instances on MySQL.

It replaces two of Airflow's functions, in memory: `Trigger.clean_unused` in the triggerer, and
`SchedulerJobRunner._remove_unreferenced_triggers` in the scheduler. Airflow's own can delete the
trigger of a task that is just deferring, and the task's row goes with it. They can also deadlock.

To turn it off, set AIRFLOW_TI_GUARD=off or remove this file, and restart both processes.
"""

from __future__ import annotations

import hashlib
import inspect
import logging
import os
import re
import sys
import time
from typing import Any, Callable

import airflow
from airflow import settings
from airflow.plugins_manager import AirflowPlugin

__version__ = "0.2.0"

log = logging.getLogger("airflow.ti_guard")

# First release, last release, and a hash of the source of their clean-up functions.
KNOWN = (
    ((2, 7, 0), (2, 7, 0), "24c35a3f0f29c429"),
    ((2, 7, 1), (2, 8, 4), "9e4bb2a0b00ceecf"),
    ((2, 9, 0), (2, 9, 3), "9224ef6c17a7aa58"),
    ((2, 10, 0), (2, 11, 2), "53ed8bd41705a985"),
    ((3, 0, 0), (3, 0, 6), "de705ba87b3bea23"),
    ((3, 1, 0), (3, 1, 8), "f9cb42de39753d99"),
    ((3, 2, 0), (3, 2, 1), "b0b93367dadf9f61"),
    ((3, 2, 2), (3, 2, 2), "09d6a21cbe37d5b1"),
    ((3, 3, 0), (3, 3, 0), "233f81adfbfedb37"),
    ((3, 3, 1), (3, 3, 2), "e6ac11d3f3d50ad4"),
    ((3, 4, 0), (3, 4, 0), "b2f70a72a8f2e260"),
    ((3, 4, 1), (3, 4, 1), "b403a6b28f87f2fd"),
)
# Where those functions and their decorators are defined. Any other layer is somebody's patch.
AIRFLOW_MODULES = (
    "airflow.models.trigger",
    "airflow.jobs.scheduler_job_runner",
    "airflow.utils.session",
    "airflow.api_internal.internal_api_call",
)

BATCH = 500
# A call leaves the rest of a backlog to the next, so that the process keeps its heartbeat.
SECONDS_PER_STEP = 10

# Each step finds a batch with no lock, locks what is free, and changes only what it has locked.
# Without FORCE INDEX the server may scan a table instead, and wait for each locked row in it.
FIND_STALE = """
SELECT DISTINCT trigger_id FROM {task_instance} AS ti_guard FORCE INDEX (ti_trigger_id)
WHERE trigger_id > {after} AND ({stale}) ORDER BY trigger_id LIMIT {batch}"""
LOCK_STALE = """
SELECT {key} FROM {task_instance} AS ti_guard FORCE INDEX (ti_trigger_id)
WHERE trigger_id IN ({ids}) AND ({stale}) LIMIT {batch} FOR UPDATE SKIP LOCKED"""
CLEAR_STALE = """
UPDATE {task_instance} AS ti_guard FORCE INDEX (PRIMARY)
SET trigger_id = NULL, updated_at = NOW(6) WHERE {rows}"""

# ti-watchdog looks for this column name in the server's statement digests.
FIND_UNUSED = """
SELECT id AS ti_guard_{process} FROM {trigger} AS ti_guard FORCE INDEX (PRIMARY)
WHERE id > {after} AND {unused} ORDER BY id LIMIT {batch}"""
LOCK_TRIGGERS = """
SELECT id FROM {trigger} AS ti_guard FORCE INDEX (PRIMARY)
WHERE id IN ({ids}) FOR UPDATE SKIP LOCKED"""
# Nothing can come to refer to a locked trigger, and a new statement sees all that does already.
STILL_UNUSED = """
SELECT id FROM {trigger} AS ti_guard FORCE INDEX (PRIMARY) WHERE id IN ({ids}) AND {unused}"""
# A DELETE does not obey FORCE INDEX. The first comment holds MariaDB to the key, the second MySQL.
DELETE_TRIGGERS = """
/*M! SET STATEMENT sql_safe_updates = 1 FOR */
DELETE /*+ INDEX(`trigger` PRIMARY) */ FROM {trigger} WHERE id IN ({ids})"""
NO_REFERENCE = "(SELECT 1 FROM {table} {index} WHERE {column} = ti_guard.id LIMIT 1) IS NULL"

# A write cannot skip another session's lock on a gap in an index. It gives up on one instead.
LIMIT_WAITS = "SET @ti_guard_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = 1"
RESTORE_WAITS = "SET innodb_lock_wait_timeout = @ti_guard_wait"


class CleanUp:
    """The two steps. They use a connection of their own, never the caller's transaction."""

    def __init__(self, release: tuple[int, ...], trigger: Any, task_instance: Any) -> None:
        name_of = settings.engine.dialect.identifier_preparer.format_table
        self._key = [column.name for column in task_instance.primary_key]
        stale = ["state != 'deferred'"]
        if release >= (3, 4, 0):
            stale.append("working_set IS NULL")  # An archived try, which holds no trigger.
        if release >= (3, 4, 1):
            stale.append("state IS NULL")  # Earlier releases leave a cleared task its trigger.
        # Task instances, and whichever of assets, callbacks and deadlines this release has.
        unused = [
            NO_REFERENCE.format(
                table=name_of(table),
                index="FORCE INDEX (ti_trigger_id)" if table is task_instance else "",
                column=key.parent.name,
            )
            for table in trigger.metadata.tables.values()
            for key in table.foreign_keys
            if key.target_fullname.split(".")[-2:] == ["trigger", "id"]
        ]
        self._parts = {
            "trigger": name_of(trigger),
            "task_instance": name_of(task_instance),
            "key": ", ".join(self._key),
            "stale": " OR ".join(stale),
            "unused": " AND ".join(sorted(unused, reverse=True)),  # task_instance comes first.
            "batch": BATCH,
        }

    def clear_stale_ids(self) -> None:
        self._in_batches(FIND_STALE, self._clear, "triggerer")

    def delete_unused_triggers(self, process: str) -> None:
        self._in_batches(FIND_UNUSED, self._delete, process)

    def _clear(self, db: Any, ids: str) -> None:
        if keys := self._run(db, LOCK_STALE, ids=ids).all():
            one_row = " AND ".join(f"{column} = %s" for column in self._key)
            values = tuple(value for key in keys for value in key)
            self._run(db, CLEAR_STALE, values, rows=" OR ".join([one_row] * len(keys)))

    def _delete(self, db: Any, ids: str) -> None:
        for narrowing in (LOCK_TRIGGERS, STILL_UNUSED):
            if not (ids := ", ".join(map(str, self._run(db, narrowing, ids=ids).scalars()))):
                return
        self._run(db, DELETE_TRIGGERS, ids=ids)

    def _in_batches(self, find: str, change: Callable[[Any, str], None], process: str) -> None:
        from sqlalchemy.exc import SQLAlchemyError

        after, deadline = 0, time.monotonic() + SECONDS_PER_STEP
        try:
            with settings.engine.connect() as connection:
                # Under a site's stricter level, the second look would repeat the first.
                db = connection.execution_options(isolation_level="READ COMMITTED")
                while time.monotonic() < deadline:
                    with db.begin():
                        if ids := self._run(db, find, after=after, process=process).scalars().all():
                            self._run(db, LIMIT_WAITS)
                            try:
                                change(db, ", ".join(map(str, ids)))
                            finally:
                                if not db.invalidated:
                                    self._run(db, RESTORE_WAITS)
                    if len(ids) < BATCH:
                        return
                    after = ids[-1]
        except SQLAlchemyError as error:
            log.warning("ti-guard will try its clean-up again: %s", getattr(error, "orig", error))

    def _run(self, db: Any, sql: str, values: tuple[Any, ...] = (), **parts: object) -> Any:
        return db.exec_driver_sql(sql.format(**self._parts, **parts).strip(), values)


def is_recognised(release: tuple[int, ...], functions: list[Any]) -> bool:
    for layer in functions:
        while layer is not None:
            if getattr(layer, "__globals__", {}).get("__name__") not in AIRFLOW_MODULES:
                return False
            layer = getattr(layer, "__wrapped__", None)
    found = hashlib.sha256("".join(map(inspect.getsource, functions)).encode()).hexdigest()[:16]
    return any(first <= release <= last and found == known for first, last, known in KNOWN)


def reason_to_stay_out(release: tuple[int, ...]) -> str | None:
    switch = os.environ.get("AIRFLOW_TI_GUARD", "").strip()
    if switch.lower() not in ("", "on", "true", "yes", "1"):
        return f"AIRFLOW_TI_GUARD is {switch!r}"
    dialect = settings.engine.dialect
    if dialect.name not in ("mysql", "mariadb"):
        return f"the database is {dialect.name}, not MySQL or MariaDB"
    if not any(first <= release <= last for first, last, _ in KNOWN):
        return f"it does not know Airflow {airflow.__version__}"
    if dialect.server_version_info is None:
        settings.engine.connect().close()
    if dialect.server_version_info < ((10, 6) if dialect.is_mariadb else (8, 0, 1)):
        return "the server has no SKIP LOCKED, which came with MySQL 8.0 and MariaDB 10.6"
    return None


def install(release: tuple[int, ...]) -> str | None:
    """Replace the functions, or change nothing and return the reason."""
    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
    from airflow.models import import_all_models
    from airflow.models.taskinstance import TaskInstance
    from airflow.models.trigger import Trigger

    if Trigger.clean_unused.__module__ == __name__:
        return None  # Airflow and its Task SDK each load plugins.
    sweep = getattr(SchedulerJobRunner, "_remove_unreferenced_triggers", None)  # From 3.1
    batch = getattr(Trigger, "_delete_unused_batch", None)  # From 3.4
    if not is_recognised(release, [each for each in (Trigger.clean_unused, batch, sweep) if each]):
        return f"the trigger clean-up of Airflow {airflow.__version__} is not the published one"

    import_all_models()
    clean_up = CleanUp(release, Trigger.__table__, TaskInstance.__table__)

    def clean_unused(cls: Any, session: Any = None) -> None:
        clean_up.clear_stale_ids()
        clean_up.delete_unused_triggers("triggerer")

    def remove_unreferenced_triggers(self: Any, *, session: Any = None) -> None:
        clean_up.delete_unused_triggers("scheduler")

    Trigger.clean_unused = classmethod(clean_unused)
    if sweep:
        SchedulerJobRunner._remove_unreferenced_triggers = remove_unreferenced_triggers
    log.info("ti-guard %s has replaced Airflow's trigger clean-up.", __version__)
    return None


def may_clean_up() -> bool:
    """Plugins also load in every task and command, which should not pay for the imports above."""
    return getattr(settings, "engine", None) is not None and any(
        # With `lazy_load_plugins` off, plugins load before the command imports its job.
        f"airflow.jobs.{process}_job_runner" in sys.modules or sys.argv[1:2] == [process]
        for process in ("scheduler", "triggerer")
    )


class TiGuard(AirflowPlugin):  # type: ignore[misc]
    # Not a listener: with any listener, Airflow refuses DAGs that use `end_from_trigger`.
    name = "ti_guard"

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        if not may_clean_up():
            return
        try:
            release = tuple(map(int, re.findall(r"\d+", airflow.__version__)[:3]))
            reason = reason_to_stay_out(release) or install(release)
        except Exception as error:
            reason = f"it failed with {type(error).__name__}"  # The message could hold a URL.
        if reason:
            log.warning("ti-guard %s changes nothing: %s.", __version__, reason)
