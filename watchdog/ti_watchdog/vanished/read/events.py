"""The events that Airflow's `log` table holds of a run's rows, and that outlive them."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from ti_watchdog.metadb.packed import FIELD, pack, read_packed
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.model import Key, Run
from ti_watchdog.vanished.residue import Event

LIFECYCLE = [
    "running",
    "deferred",
    "success",
    "failed",
    "skipped",
    "up_for_retry",
    "up_for_reschedule",
    "awaiting_input",
]
# Events only ever add evidence, so a run that has more is still judged soundly on these.
MOST_EVENTS = 60_000
ENTRIES_SAMPLED = 200
# A task can outlive its run, and Airflow's clock can be ahead of the server's.
LATE_EVENTS = timedelta(hours=6)

# A request's audit row has no map index, even where its event is called `success`.
TASK_EVENTS = """
SELECT COUNT(*), {packed} FROM (
    SELECT dttm, event, {try_number} AS try_number, map_index, task_id FROM log {index}
    WHERE dag_id = :dag_id AND task_id IN :tasks AND {run_column} = :run
      AND dttm BETWEEN :since AND :until AND event IN :events AND map_index IS NOT NULL
    LIMIT :most) e
"""
"""For a run that may have lost a row: the logged events of the tasks in question."""

LOGGED_KEYS = """
SELECT DISTINCT {run_column}, task_id, map_index FROM log {index}
WHERE dag_id = :dag_id AND task_id IN :tasks AND {run_column} IN :runs
  AND dttm BETWEEN :since AND :until AND event IN :events AND map_index IS NOT NULL
"""
"""Where a DAG's structure cannot say which rows a run had: those that the log names."""

LOGGED_TASKS = "SELECT DISTINCT task_id FROM log {index} WHERE dag_id = :dag_id {period}"
"""For runs whose tasks no structure names in full: every task of their DAG that the log names."""

# Only MySQL skips through an index by itself.
LOGGED_TASKS_BY_SKIPPING = """
WITH RECURSIVE tasks (task_id) AS (
    SELECT MIN(task_id) FROM log WHERE dag_id = :dag_id
    UNION ALL
    SELECT (SELECT MIN(task_id) FROM log WHERE dag_id = :dag_id AND task_id > tasks.task_id)
    FROM tasks WHERE tasks.task_id IS NOT NULL)
SELECT task_id FROM tasks
"""
"""For such runs: the same tasks, with one look into the index for each."""

EVENTS_WITHOUT_RUN_ID = """
SELECT COUNT(*) FROM (
    SELECT event, run_id, map_index FROM log {index} WHERE dttm >= :since ORDER BY dttm LIMIT :most
) e WHERE event IN :events AND map_index IS NOT NULL AND run_id IS NULL
"""
"""For such runs: whether they began before Airflow 2.9, whose log gave only a run's date."""


class EventSearch:
    """Of some runs of one DAG. `since` leaves out a deleted run that had the same name."""

    def __init__(
        self, snapshot: Snapshot, runs: Sequence[Run], since: datetime, may_be_old: bool
    ) -> None:
        """If the runs `may_be_old`, an earlier release of Airflow may have logged their events."""
        schema = snapshot.schema
        self._snapshot = snapshot
        self._runs = runs
        self._since = since
        self._is_by_date = not schema.has("log", "run_id") or (may_be_old and self._lack_run_ids())
        # Before Airflow 2.10 the log has no index by run, and only its dates can bound a search.
        self._has_index = schema.has("log", "try_number") and not self._is_by_date
        date = "logical_date" if schema.has("log", "logical_date") else "execution_date"
        self._parts = {
            "run_column": date if self._is_by_date else "run_id",
            "index": schema.using("idx_log_task_instance") if self._has_index else "",
        }
        ends = (snapshot.now if self._has_index else run.ended_at or snapshot.now for run in runs)
        self._bounds = {
            "dag_id": runs[0].ref.dag_id,
            "since": since,
            "until": max(ends) + LATE_EVENTS,
        }

    def tasks(self) -> set[str]:
        """Those that may have events."""
        sql = LOGGED_TASKS_BY_SKIPPING
        if self._snapshot.dialect == "mysql" or not self._has_index:
            period = "" if self._has_index else "AND dttm BETWEEN :since AND :until"
            sql = LOGGED_TASKS.format(index=self._parts["index"], period=period)
        return {task_id for (task_id,) in self._snapshot.rows(sql, **self._bounds) if task_id}

    def events(self, tasks: Collection[str]) -> dict[Key, list[Event]]:
        """Of the first run, oldest first."""
        if not tasks:
            return {}
        has_tries = self._snapshot.schema.has("log", "try_number")
        sql = TASK_EVENTS.format(
            packed=pack(self._snapshot, "dttm", "event", "try_number", "map_index", "task_id"),
            try_number="COALESCE(try_number, -1)" if has_tries else "-1",
            **self._parts,
        )
        found = read_packed(
            self._snapshot,
            sql,
            tasks=sorted(tasks),
            run=self._name(self._runs[0]),
            events=LIFECYCLE,
            most=MOST_EVENTS,
            **self._bounds,
        )
        events: dict[Key, list[Event]] = {}
        for record in found:
            at, name, tries, index, task_id = record.split(FIELD)
            event = Event(as_utc(at), name, int(tries) if tries != "-1" else None)
            events.setdefault(Key(task_id, int(index)), []).append(event)
        return {key: sorted(each, key=lambda event: event.at) for key, each in events.items()}

    def keys(self, tasks: Collection[str]) -> dict[int, set[Key]]:
        """The rows that have events, by `dag_run.id`."""
        if not tasks:
            return {}
        by_name = {self._name(run): run.ref.id for run in self._runs}
        rows = self._snapshot.rows(
            LOGGED_KEYS.format(**self._parts),
            tasks=sorted(tasks),
            runs=list(by_name),
            events=LIFECYCLE,
            **self._bounds,
        )
        keys: dict[int, set[Key]] = {}
        for name, task_id, index in rows:
            if run := by_name.get(as_utc(name) if self._is_by_date else name):
                keys.setdefault(run, set()).add(Key(task_id, index))
        return keys

    def _name(self, run: Run) -> str | datetime | None:
        return run.logical_date if self._is_by_date else run.ref.run_id

    def _lack_run_ids(self) -> bool:
        if not all(run.began_on_airflow_2 for run in self._runs):
            return False
        sql = EVENTS_WITHOUT_RUN_ID.format(index=self._snapshot.schema.using("idx_log_dttm"))
        return bool(
            self._snapshot.value(sql, since=self._since, most=ENTRIES_SAMPLED, events=LIFECYCLE)
        )
