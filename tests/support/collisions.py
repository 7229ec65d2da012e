"""Makes Airflow's own statements deadlock, on a real server and Airflow's real schema."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pymysql
import sqlalchemy as sa

from tests.support.servers import ADMIN_PASSWORD, HOST, execute

SECRET = "s3cret-argument"
DEADLOCK = 1213
FINISHED_TASKS = 300

CLEANUP = (
    "UPDATE task_instance SET updated_at='2026-01-05 10:00:00.000001', trigger_id=NULL "
    "WHERE task_instance.state != 'deferred' AND task_instance.trigger_id IS NOT NULL"
)
SWEEP = (
    "UPDATE task_instance SET state='scheduled', updated_at='2026-01-05 10:00:00.000002', "
    "trigger_id=NULL, next_method='__fail__', "
    f"""next_kwargs='{{\\"error\\": \\"{SECRET}\\"}}' """
    "WHERE task_instance.state = 'deferred' "
    "AND task_instance.trigger_timeout < '2026-01-05 10:00:00.000002'"
)
THE_ROW = "dag_id = 'etl' AND task_id = 'wait' AND run_id = 'nightly'"
LOCK_THE_ROW = f"UPDATE task_instance SET pid = COALESCE(pid, 0) + 1 WHERE {THE_ROW}"


def add_overdue_deferred_task(database):
    """One such task among finished ones, so that the server plans as it does in production."""
    past = "2020-01-01 00:00:00"
    run = {"dag_id": "etl", "run_id": "nightly"}
    task = {**run, "try_number": 1, "pool": "default_pool", "pool_slots": 1}
    deferral = {"trigger_id": 7, "trigger_timeout": past, "next_kwargs": f'{{"key": "{SECRET}"}}'}
    rows = {
        "dag_run": [{**run, "run_type": "manual", "run_after": past, "execution_date": past}],
        "trigger": [{"id": 7, "classpath": "a.B", "kwargs": f'"{SECRET}"', "created_date": past}],
        "task_instance": [
            {**task, **deferral, "id": "a" * 32, "task_id": "wait", "state": "deferred"},
            *(
                {**task, **dict.fromkeys(deferral), "state": "success"}
                | {"id": f"{number:032x}", "task_id": f"done_{number}"}
                for number in range(FINISHED_TASKS)
            ),
        ],
    }
    with database.engine.begin() as connection:
        for name, values in rows.items():
            existing = {column["name"] for column in sa.inspect(connection).get_columns(name)}
            table = sa.table(name, *(sa.column(key) for key in values[0] if key in existing))
            kept = [{key: row[key] for key in table.columns.keys()} for row in values]  # noqa: SIM118
            connection.execute(table.insert(), kept)
    execute(database.engine, ["ANALYZE TABLE task_instance"])


class Collider:
    """Sessions set up as Airflow's are. Every collision is rolled back, so it can be repeated."""

    def __init__(self, database):
        self._database = database
        self._threads = ThreadPoolExecutor(4)
        self._sessions = []
        self.triggerer, self.scheduler, self.worker = (self.session() for _ in range(3))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for session in self._sessions:
            with contextlib.suppress(pymysql.Error):
                session.close()
        self._threads.shutdown()

    def session(self):
        session = pymysql.connect(
            host=HOST,
            port=self._database.server.port,
            user="admin",
            password=ADMIN_PASSWORD,
            database=self._database.name,
            init_command="SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        )
        self._sessions.append(session)
        return session

    def run(self, session, statement):
        """The error number that the statement ends with, or None."""
        try:
            session.query(statement)
        except pymysql.OperationalError as error:
            return error.args[0]
        return None

    def start_blocked(self, session, statement):
        """Start a statement, and return its future once the server has it waiting for a lock."""
        before = self._database.server.row_lock_waits()
        future = self._threads.submit(self._run_and_roll_back, session, statement)
        deadline = time.monotonic() + 20
        while self._database.server.row_lock_waits() == before:
            assert not future.done(), f"it did not wait: {statement}"
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return future

    def upstream_deadlock(self, rival=SWEEP):
        """Only the two statements take part: a third session merely holds both at the start."""
        self.run(self.worker, LOCK_THE_ROW)
        futures = {"scheduler": self.start_blocked(self.scheduler, rival)}
        futures["triggerer"] = self.start_blocked(self.triggerer, CLEANUP)
        self.worker.rollback()
        (victim,) = (name for name, future in futures.items() if future.result() == DEADLOCK)
        return victim

    def ring(self, statements):
        """Each session runs one statement and then the next one's, which closes a cycle."""
        sessions = [self.session() for _ in statements]
        for session, statement in zip(sessions, statements, strict=True):
            self.run(session, statement)
        futures = [
            self.start_blocked(*pair) for pair in zip(sessions, statements[1:], strict=False)
        ]
        last = self._run_and_roll_back(sessions[-1], statements[0])
        assert [last, *(future.result() for future in futures)].count(DEADLOCK) == 1

    def _run_and_roll_back(self, session, statement):
        error = self.run(session, statement)
        session.rollback()
        return error
