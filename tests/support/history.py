"""A large, busy metadata database in Airflow's real schema, on MySQL or PostgreSQL."""

import copy
import random
from datetime import timedelta

from tests.support.airflow_db import operators, with_task

PLAIN_TASKS, MAPPED_ROWS = 80, 20
ROWS_PER_RUN = PLAIN_TASKS + MAPPED_ROWS
RUNS_PER_BATCH = 200
# An active run's rows, in task order.
ACTIVE_STATES = ["success"] * 40 + ["running"] * 7 + ["queued"] * 3 + ["deferred"] * 5 + [None] * 45

RUNS = "dag_run dr WHERE dr.id BETWEEN :first AND :last"
ROWS = "dag_run dr CROSS JOIN bench_task t WHERE dr.id BETWEEN :first AND :last"
IS_DEFERRED = "dr.state = 'running' AND t.state = 'deferred'"
ROW_NUMBER = "dr.id * 100 + t.place"
# Airflow's ids begin with the time, so a run's rows lie side by side.
# They are of version 7, and MariaDB refuses some that are of none.
ROW_ID = {
    "mysql": "CONCAT(LPAD(HEX({}), 12, '0'), '70008', LEFT(MD5(RAND()), 15))",
    "postgresql": "CAST(lpad(to_hex(CAST({} AS bigint)), 12, '0')"
    " || '70008' || left(md5(random() || ''), 15) AS uuid)",
}
REGION_ID = {
    "mysql": "UNHEX(LPAD(HEX({}), 32, '0'))",
    "postgresql": "CAST(lpad(to_hex({}), 32, '0') AS uuid)",
}
OF_RUN = {"dag_id": "dr.dag_id", "run_id": "dr.run_id"}
OF_ROW = "dag_id = :dag_id AND run_id = :run_id AND task_id = :task_id AND {index} = :map_index"
SET_STATE = "UPDATE task_instance SET state = :state, updated_at = :now WHERE {row}"
RETRY = "UPDATE task_instance SET {id} try_number = try_number + 1, updated_at = :now WHERE {row}"
FINISH = """
UPDATE task_instance SET state = 'success', trigger_id = NULL
WHERE dag_id = :dag_id AND run_id = :run_id
"""


class History:
    def __init__(self, airflow, dags=100):
        self.airflow, self._dags = airflow, dags
        self.jobs = [airflow.add_job(kind) for kind in ("SchedulerJob", "TriggererJob")]
        self.active = {}
        """By run id, the states of its rows."""
        self.random = random.Random(1)
        self._last_run = self._steps = 0
        self._row_id = ROW_ID[airflow.tables.dialect].format
        row = OF_ROW.format(index="region_index" if airflow.has_regions else "map_index")
        new_id = "" if airflow.is_2 else f"id = {self._row_id(':number')},"
        self._set_state, self._retry = SET_STATE.format(row=row), RETRY.format(id=new_id, row=row)
        document = airflow.sample("mapped")
        for number in range(PLAIN_TASKS - 2):
            document = with_task(document, f"transform_step_{number:02}", after="make")
        plain = [(task, -1) for task in operators(document) if task != "wait"]
        self.keys = plain + [("wait", index) for index in range(MAPPED_ROWS)]
        for number in range(dags):
            document = copy.deepcopy(document)
            document["dag"]["dag_id"] = dag_id = f"team_pipeline_{number:03}"
            airflow.publish(dag_id, document)
        airflow.sql(
            "CREATE TABLE bench_task (place INT, task_id VARCHAR(250), map_index INT, state TEXT)"
        )
        rows = [
            {"place": place, "task_id": task, "map_index": index, "state": ACTIVE_STATES[place]}
            for place, (task, index) in enumerate(self.keys)
        ]
        airflow.tables.insert_many("bench_task", rows)
        airflow.tables.commit()

    def add_runs(self, rows, state, days_old=0):
        """In batches, and by the server, which is many times faster than sending each row."""
        last = self._last_run + rows // ROWS_PER_RUN
        while self._last_run < last:
            batch = range(self._last_run + 1, min(self._last_run + RUNS_PER_BATCH, last) + 1)
            self.airflow.tables.insert_many(
                "dag_run", [self._run(n, state, days_old) for n in batch]
            )
            for table, source, expressions in self._contents():
                if self.airflow.tables.columns(table):
                    self.airflow.tables.insert_select(
                        table, source, expressions, first=batch[0], last=batch[-1]
                    )
            self.airflow.tables.commit()
            self._last_run = batch[-1]
            if state == "running":
                self.active |= {run: list(ACTIVE_STATES) for run in batch}

    def step(self):
        """Change 1% of the active rows; a tenth of those are retries, which replace the row's id.

        Rows swap states within a run, so that the mix stays the same for any number of steps.
        """
        tables, runs = self.airflow.tables, list(self.active)
        changes = len(runs) * ROWS_PER_RUN // 100
        events, now = [], self.airflow.now()
        for run in self.random.choices(runs, k=changes * 9 // 20):
            states = self.active[run]
            busy = self.random.choice(
                [n for n, s in enumerate(states) if s in ("running", "queued")]
            )
            idle = self.random.choice(
                [n for n, s in enumerate(states) if n and s in ("success", None)]
            )
            states[busy], states[idle] = states[idle], states[busy]
            for place in (busy, idle):
                tables.execute(
                    self._set_state, state=states[place], now=now, **self.key(run, place)
                )
                events.append(self.key(run, place))
        for run in self.random.choices(runs, k=changes // 10):
            place = self.active[run].index("running")
            events.append(self.key(run, place))
            tables.execute(self._retry, number=run * 100 + place, now=now, **events[-1])
        tables.insert_many("log", [{"event": "running", "dttm": now, **key} for key in events])
        self._steps += len(runs)
        while self._steps >= 1000:  # A run lasts 1,000 steps.
            self._steps -= 1000
            self._replace(next(iter(self.active)))
        for job in self.jobs:
            self.airflow.heartbeat(job)

    def analyse(self):
        """A server does this by itself, but not as promptly as rows are loaded here."""
        if self.airflow.tables.dialect == "postgresql":
            with self.airflow.database.engine.connect() as connection:
                connection.execution_options(isolation_level="AUTOCOMMIT")
                # Otherwise a large table keeps the index entries of its few updated rows.
                connection.exec_driver_sql("VACUUM (ANALYZE, INDEX_CLEANUP ON)")

    def lose_a_row(self, run):
        trigger = run * 100 + self.active[run].index("deferred")
        self.airflow.sql('DELETE FROM "trigger" WHERE id = :id', id=trigger)

    def delete_and_replace(self, run):
        self._replace(run)
        self.airflow.sql("DELETE FROM dag_run WHERE id = :id", id=run)

    def key(self, run, place):
        return self._name(run) | dict(zip(("task_id", "map_index"), self.keys[place], strict=True))

    def _contents(self):
        """For each table that a run has rows in: where they come from, and their columns."""
        region_id = REGION_ID[self.airflow.tables.dialect].format
        key = OF_RUN | {"task_id": "t.task_id", "map_index": "t.map_index"}
        trigger = {"id": ROW_NUMBER, "created_date": "NOW()", "triggerer_id": str(self.jobs[1])}
        yield "trigger", f"{ROWS} AND {IS_DEFERRED}", trigger | {"kwargs": "'{}'"}
        region = dict.fromkeys(("id", "family_root_id"), region_id("dr.id"))
        yield "dynamic_region", RUNS, OF_RUN | region | {"node_id": "'wait'", "path": "''"}
        row = {
            "id": self._row_id(ROW_NUMBER),
            "region_id": region_id("CASE WHEN t.map_index < 0 THEN 0 ELSE dr.id END"),
            "region_index": "t.map_index",
            "working_set": "TRUE",
            "state": "CASE WHEN dr.state = 'running' THEN t.state ELSE 'success' END",
            "try_number": "CASE WHEN dr.state = 'running' AND t.state IS NULL THEN 0 ELSE 1 END",
            **{name: f"dr.{name}" for name in ("start_date", "end_date", "updated_at")},
            "dag_version_id": "dr.created_dag_version_id",
            "pool": "'default_pool'",
            "queue": "'default'",
            "hostname": "'airflow-worker-0.airflow-worker'",
            "operator": "'_PythonDecoratedOperator'",
            "trigger_id": f"CASE WHEN {IS_DEFERRED} THEN {ROW_NUMBER} END",
        }
        yield "task_instance", ROWS, key | row
        size = dict.fromkeys(("length", "mapped_length"), str(MAPPED_ROWS))
        if self.airflow.has_regions:
            maker = "task_instance ti ON ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id"
            source = RUNS.replace("WHERE", f"JOIN {maker} WHERE ti.task_id = 'make' AND")
            result = {"id": "ti.id", "task_instance_id": "ti.id", "key": "'return_value'"}
            yield "xcom_v2", source, result | size | {"timestamp": "NOW()"}
        else:
            yield "task_map", RUNS, OF_RUN | size | {"task_id": "'make'", "map_index": "-1"}
        event = {"dttm": "dr.start_date", "event": "'success'", "try_number": "1"}
        yield "log", f"{ROWS} AND (dr.state <> 'running' OR t.state = 'success')", key | event

    def _replace(self, run):
        tables = self.airflow.tables
        del self.active[run]
        tables.execute(FINISH, **self._name(run))
        tables.execute(
            'DELETE FROM "trigger" WHERE id BETWEEN :id * 100 AND :id * 100 + 99', id=run
        )
        tables.update("dag_run", {"id": run}, state="success", end_date=self.airflow.now())
        self.add_runs(ROWS_PER_RUN, "running")

    def _name(self, run):
        return {
            "dag_id": f"team_pipeline_{run % self._dags:03}",
            "run_id": f"scheduled__2026-01-05T10:00:00+{run:06}",
        }

    def _run(self, run, state, days_old):
        name = self._name(run)
        # A DAG's dates must differ, which the clock's own microseconds could undo.
        second = self.airflow.now().replace(microsecond=0)
        date = second - timedelta(days=days_old, microseconds=run % 10**6)
        dates = ("logical_date", "execution_date", "run_after", "queued_at", "start_date")
        dates += ("created_at", "updated_at")
        version = self.airflow.versions[name["dag_id"]]
        return (
            name
            | dict.fromkeys(dates, date)
            | {
                "id": run,
                "state": state,
                "run_type": "scheduled",
                "end_date": None if state == "running" else date,
                "created_dag_version_id": version.id,
                "dag_hash": version.hash,
            }
        )
