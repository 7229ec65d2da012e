"""A pretend Airflow: its writes to an embedded database that the demo made."""

import json
import sqlite3
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from ti_watchdog.timestamps import utc_now

SCHEDULER, TRIGGERER = 1, 2
OF_ROW = "dag_id = :dag_id AND run_id = :run_id AND task_id = :task_id AND map_index = :map_index"
SET_STATE = f"""
UPDATE task_instance
SET state = :state, trigger_id = :trigger_id, try_number = 1, updated_at = :now,
    start_date = COALESCE(start_date, :now), end_date = CASE :state WHEN 'success' THEN :now END
WHERE {OF_ROW}
"""
LOG_EVENT = "INSERT INTO log VALUES (NULL, :now, :state, :dag_id, :run_id, :task_id, :map_index, 1)"
ADD_ROW = """
INSERT INTO task_instance (id, dag_id, run_id, task_id, map_index, dag_version_id, updated_at)
VALUES (:id, :dag_id, :run_id, :task_id, :map_index, :dag_id, :now)
"""
ADD_RUN = """
INSERT INTO dag_run (dag_id, run_id, state, run_type, logical_date, queued_at, start_date, end_date,
    created_at, updated_at, created_dag_version_id, triggering_user_name, data_interval_end)
VALUES (:dag_id, :run_id, 'running', 'scheduled',
                            :now, :now, :now, NULL, :now, :now, :dag_id, NULL, :now)
"""
SET_RUN_STATE = """
UPDATE dag_run
SET state = :state, updated_at = :now, end_date = CASE WHEN :state <> 'running' THEN :now END
WHERE dag_id = :dag_id AND run_id = :run_id
"""
ADD_TRIGGER = """
INSERT INTO "trigger" (classpath, created_date, triggerer_id)
VALUES ('airflow.providers.standard.triggers.file.FileTrigger', :now, :job)
"""
DELETE_UNUSED_TRIGGERS = """
DELETE FROM "trigger"
WHERE id NOT IN (SELECT trigger_id FROM task_instance WHERE trigger_id IS NOT NULL)
"""


@dataclass(frozen=True, slots=True)
class Dag:
    dag_id: str
    downstream: Mapping[str, tuple[str, ...]]
    mapped: Mapping[str, int] = field(default_factory=dict)
    limited: tuple[str, ...] = ()

    def serialized(self) -> str:
        tasks = []
        for task_id, children in self.downstream.items():
            task: dict[str, object] = {"task_id": task_id, "downstream_task_ids": children}
            task["task_type"] = "PretendOperator"
            if task_id in self.limited:
                task["max_active_tis_per_dag"] = 1
            if size := self.mapped.get(task_id):
                items = {"type": "list-of-dicts", "value": [{}] * size}
                task |= {"_is_mapped": True, "expand_input": items}
            tasks.append({"__type": "operator", "__var": task})
        return json.dumps({"__version": 3, "dag": {"tasks": tasks}})


class PretendAirflow:
    """What happens between two calls of `commit` is one transaction."""

    def __init__(self, path: Path) -> None:
        self._connection = sqlite3.connect(path)
        self._connection.executescript(files(__package__).joinpath("schema.sql").read_text())
        self._connection.execute("PRAGMA foreign_keys = ON")
        self.is_triggerer_up = True
        for job, name in ((SCHEDULER, "Scheduler"), (TRIGGERER, "Triggerer")):
            sql = "INSERT INTO job VALUES (:job, :type, :host, :now, NULL, :now, 'running')"
            self.execute(sql, job=job, type=f"{name}Job", host=f"{name.lower()}-0")

    def execute(self, sql: str, **parameters: object) -> sqlite3.Cursor:
        now = utc_now().replace(tzinfo=None).isoformat(" ", "microseconds")
        return self._connection.execute(sql, {"now": now, **parameters})

    def commit(self) -> None:
        for job in (SCHEDULER, TRIGGERER) if self.is_triggerer_up else (SCHEDULER,):
            self.execute("UPDATE job SET latest_heartbeat = :now WHERE id = :job", job=job)
        if self.is_triggerer_up:
            self.execute(DELETE_UNUSED_TRIGGERS)
        self._connection.commit()

    def start_run(self, dag: Dag) -> "PretendRun":
        self.execute(
            "INSERT OR IGNORE INTO dag VALUES (:id, 1, FALSE, FALSE, FALSE, :now)", id=dag.dag_id
        )
        self.execute("INSERT OR IGNORE INTO dag_version VALUES (:id, :id, 1)", id=dag.dag_id)
        self.execute(
            "INSERT OR IGNORE INTO serialized_dag VALUES (:id, :id, :id, :data, NULL, :now, :now)",
            id=dag.dag_id,
            data=dag.serialized(),
        )
        run = PretendRun(self, dag.dag_id, f"scheduled__{utc_now().isoformat(timespec='seconds')}")
        run.execute(ADD_RUN)
        for task_id in dag.downstream:
            for index in range(dag.mapped.get(task_id, 0)) or (-1,):
                run.add_row(task_id, index)
        return run


@dataclass(frozen=True, slots=True)
class PretendRun:
    airflow: PretendAirflow
    dag_id: str
    run_id: str

    def execute(self, sql: str, **parameters: object) -> sqlite3.Cursor:
        return self.airflow.execute(sql, dag_id=self.dag_id, run_id=self.run_id, **parameters)

    def add_row(self, task_id: str, index: int = -1) -> None:
        self.execute(ADD_ROW, id=uuid.uuid4().hex, task_id=task_id, map_index=index)

    def set(self, task_id: str, state: str, index: int = -1, trigger_id: int | None = None) -> None:
        for sql in (SET_STATE, LOG_EVENT):
            self.execute(sql, task_id=task_id, map_index=index, state=state, trigger_id=trigger_id)

    def defer(self, task_id: str, index: int = -1) -> int | None:
        trigger_id = self.execute(ADD_TRIGGER, job=TRIGGERER).lastrowid
        self.set(task_id, "deferred", index, trigger_id)
        return trigger_id

    def lose(self, task_id: str, index: int = -1) -> None:
        """The upstream race: only the trigger is deleted, and the foreign key does the rest."""
        self.execute('DELETE FROM "trigger" WHERE id = :id', id=self.defer(task_id, index))

    def set_state(self, state: str) -> None:
        self.execute(SET_RUN_STATE, state=state)

    def delete(self) -> None:
        for table in ("dag_run", "log"):
            self.execute(f"DELETE FROM {table} WHERE dag_id = :dag_id AND run_id = :run_id")
