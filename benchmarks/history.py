"""A large, busy metadata database in Airflow 3.3.1's real schema."""

import copy
import random
from datetime import timedelta

from tests.support.airflow_db import Airflow, operators, with_task

DAGS = 100
PLAIN_TASKS, MAPPED_ROWS = 80, 20
ROWS_PER_RUN = PLAIN_TASKS + MAPPED_ROWS
RUNS_PER_BATCH = 200
# An active run's rows, in task order.
ACTIVE_STATES = ["success"] * 40 + ["running"] * 7 + ["queued"] * 3 + ["deferred"] * 5 + [None] * 45

ADD_ROWS = """
INSERT INTO task_instance (id, dag_id, run_id, task_id, map_index, state, try_number, start_date,
    end_date, updated_at, dag_version_id, pool, pool_slots, queue, hostname, operator, trigger_id)
SELECT CONCAT(LPAD(HEX(dr.id * 100 + t.place), 16, '0'), LEFT(MD5(RAND()), 16)), dr.dag_id,
    dr.run_id, t.task_id, t.map_index, IF(dr.state = 'running', t.state, 'success'),
    dr.state <> 'running' OR t.state IS NOT NULL, dr.start_date, dr.end_date, dr.updated_at,
    dr.created_dag_version_id, 'default_pool', 1, 'default', 'airflow-worker-0.airflow-worker',
    '_PythonDecoratedOperator',
    IF(dr.state = 'running' AND t.state = 'deferred', dr.id * 100 + t.place, NULL)
FROM dag_run dr JOIN bench_task t WHERE dr.id BETWEEN :first AND :last
"""
ADD_TRIGGERS = """
INSERT INTO "trigger" (id, classpath, kwargs, created_date, triggerer_id)
SELECT dr.id * 100 + t.place, 'triggers.DateTimeTrigger', '{}', NOW(6), :triggerer
FROM dag_run dr JOIN bench_task t
WHERE dr.id BETWEEN :first AND :last AND dr.state = 'running' AND t.state = 'deferred'
"""
ADD_SIZES = f"""
INSERT INTO task_map (dag_id, task_id, run_id, map_index, length)
SELECT dag_id, 'make', run_id, -1, {MAPPED_ROWS} FROM dag_run WHERE id BETWEEN :first AND :last
"""
ADD_EVENTS = """
INSERT INTO log (dttm, event, dag_id, run_id, task_id, map_index, try_number)
SELECT dr.start_date, 'success', dr.dag_id, dr.run_id, t.task_id, t.map_index, 1
FROM dag_run dr JOIN bench_task t
WHERE dr.id BETWEEN :first AND :last AND (dr.state <> 'running' OR t.state = 'success')
"""
OF_ROW = "dag_id = :dag_id AND run_id = :run_id AND task_id = :task_id AND map_index = :map_index"
SET_STATE = f"UPDATE task_instance SET state = :state, updated_at = NOW(6) WHERE {OF_ROW}"
RETRY = f"""
UPDATE task_instance SET id = CONCAT(LEFT(id, 16), LEFT(MD5(RAND()), 16)),
    try_number = try_number + 1, updated_at = NOW(6) WHERE {OF_ROW}
"""
FINISH = """
UPDATE task_instance SET state = 'success', trigger_id = NULL
WHERE dag_id = :dag_id AND run_id = :run_id
"""


class History:
    def __init__(self, database):
        self.airflow = airflow = Airflow(database)
        self.jobs = [airflow.add_job(kind) for kind in ("SchedulerJob", "TriggererJob")]
        self.active = {}
        """By run id, the states of its rows."""
        self.random = random.Random(1)
        self._last_run = self._steps = 0
        document = airflow.sample("mapped")
        for number in range(PLAIN_TASKS - 2):
            document = with_task(document, f"transform_step_{number:02}", after="make")
        plain = [(task, -1) for task in operators(document) if task != "wait"]
        self.keys = plain + [("wait", index) for index in range(MAPPED_ROWS)]
        for number in range(DAGS):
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
            for sql in (ADD_TRIGGERS, ADD_ROWS, ADD_SIZES, ADD_EVENTS):
                self.airflow.tables.execute(
                    sql, first=batch[0], last=batch[-1], triggerer=self.jobs[1]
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
        events = []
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
                tables.execute(SET_STATE, state=states[place], **self.key(run, place))
                events.append(self.key(run, place))
        for run in self.random.choices(runs, k=changes // 10):
            events.append(self.key(run, self.active[run].index("running")))
            tables.execute(RETRY, **events[-1])
        now = self.airflow.now()
        tables.insert_many("log", [{"event": "running", "dttm": now, **key} for key in events])
        self._steps += len(runs)
        while self._steps >= 1000:  # A run lasts 1,000 steps.
            self._steps -= 1000
            self._replace(next(iter(self.active)))
        for job in self.jobs:
            self.airflow.heartbeat(job)

    def delete_and_replace(self, run):
        self._replace(run)
        self.airflow.sql("DELETE FROM dag_run WHERE id = :id", id=run)

    def key(self, run, place):
        return self._name(run) | dict(zip(("task_id", "map_index"), self.keys[place], strict=True))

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
            "dag_id": f"team_pipeline_{run % DAGS:03}",
            "run_id": f"scheduled__2026-01-05T10:00:00+{run:06}",
        }

    def _run(self, run, state, days_old):
        name = self._name(run)
        date = self.airflow.now() - timedelta(days=days_old, microseconds=run % 10**6)
        dates = ("logical_date", "run_after", "queued_at", "start_date", "created_at", "updated_at")
        return (
            name
            | dict.fromkeys(dates, date)
            | {
                "id": run,
                "state": state,
                "run_type": "scheduled",
                "end_date": None if state == "running" else date,
                "created_dag_version_id": self.airflow.versions[name["dag_id"]].id,
            }
        )
