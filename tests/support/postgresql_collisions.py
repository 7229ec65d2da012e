"""Makes Airflow's own statements wait and deadlock on a real PostgreSQL."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg

from tests.support.airflow_db import Airflow
from tests.support.collisions import SECRET

DEADLOCK = "40P01"
TASK = "task_instance.dag_id = 'chain' AND task_instance.run_id = '{run}' AND task_instance.task_id"
START_TASK = (
    f"UPDATE task_instance SET state='running', hostname=E'{SECRET}\\'s', "
    f"unixname=$x${SECRET}$x$ WHERE {TASK} = 'wait'"
)
SCHEDULE = f"UPDATE task_instance SET state='scheduled'\nWHERE {TASK} IN ('wait')"
UPDATE_RUN = (
    """UPDATE "dag_run" SET last_scheduling_decision='2026-01-05T10:00:00+00:00'::timestamptz """
    f"/* {SECRET} */ WHERE dag_run.id = {{id}}"
)
SIGNATURE = "scheduling_vs_run_update"


class PostgreSQLCollider:
    """Every collision is rolled back, so it can be repeated. Those in different runs can overlap.

    Unless `patience` is None, only the side that closes a cycle looks for it, and so is the victim.
    """

    def __init__(self, database, runs=1, patience="10ms"):
        self.sign_in_with(database.admin_url)
        self._patience = patience
        self._threads = ThreadPoolExecutor(4 * runs)
        self._sessions = []
        airflow = Airflow(database)
        self.runs = [airflow.start_run("chain", f"run_{number}") for number in range(runs)]
        airflow.tables.close()
        self._observer = self.session(autocommit=True)
        self._pairs = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close_sessions()
        self._threads.shutdown()

    def sign_in_with(self, url):
        self._url = url.replace("+psycopg", "")

    def close_sessions(self):
        """A session reports its statistics as it ends."""
        for session in self._sessions:
            with contextlib.suppress(psycopg.Error):
                session.cancel_safe()
        for session in self._sessions:
            session.close()
        self._pairs, self._sessions = {}, []

    def session(self, autocommit=False, patience="1h"):
        options = f"-c deadlock_timeout={patience}" if self._patience else ""
        self._sessions.append(psycopg.connect(self._url, autocommit=autocommit, options=options))
        return self._sessions[-1]

    def pair(self, run=0):
        """The sessions of a worker and of a scheduler."""
        if run not in self._pairs:
            self._pairs[run] = self.session(), self.session(patience=self._patience)
        return self._pairs[run]

    def sql(self, template, run=0):
        return template.format(run=self.runs[run].run_id, id=self.runs[run].id)

    def start_blocked(self, session, statement):
        """Start a statement, and return its future once the server has it waiting for a lock."""
        if self._observer.closed:
            self._observer = self.session(autocommit=True)
        future = self._threads.submit(self._run_and_roll_back, session, statement)
        deadline, pid = time.monotonic() + 20, session.info.backend_pid
        while not self._observer.execute(f"SELECT pg_blocking_pids({pid})").fetchone()[0]:
            assert not future.done(), f"it did not wait: {statement}"
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return future

    def half_a_cycle(self, run=0):
        """The worker holds a task and waits for its run, which the scheduler holds."""
        worker, scheduler = self.pair(run)
        scheduler.execute(self.sql(UPDATE_RUN, run))
        worker.execute(self.sql(START_TASK, run))
        return self.start_blocked(worker, self.sql(UPDATE_RUN, run))

    def deadlock(self, run=0, closing=SCHEDULE, after=0):
        """The scheduler closes the cycle `after` so many seconds."""
        waiting = self.half_a_cycle(run)
        time.sleep(after)
        last = self._run_and_roll_back(self.pair(run)[1], self.sql(closing, run))
        assert {last, waiting.result()} == {DEADLOCK, None}

    def three_in_a_cycle(self):
        """Another session is first in the queue for the run. Returns it, and what is waiting."""
        worker, scheduler = self.pair()
        scheduler.execute(self.sql(UPDATE_RUN))
        futures = [self.start_blocked(first := self.session(), self.sql(UPDATE_RUN))]
        worker.execute(self.sql(START_TASK))
        futures.append(self.start_blocked(worker, self.sql(UPDATE_RUN)))
        closing = self._threads.submit(self._run_and_roll_back, scheduler, self.sql(SCHEDULE))
        return first, [*futures, closing]

    def _run_and_roll_back(self, session, statement):
        """The SQLSTATE that the statement ends with, or None."""
        try:
            session.execute(statement)
        except psycopg.OperationalError as error:
            return error.sqlstate
        finally:
            with contextlib.suppress(psycopg.Error):
                session.rollback()
        return None
