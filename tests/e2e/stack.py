"""A real Airflow's four components, driven through its API and its command line."""

import contextlib
import json
import secrets
import shutil
import threading
from collections import Counter
from pathlib import Path
from urllib.parse import quote

import sqlalchemy as sa

from tests.support import airflow_release
from tests.support.processes import Process, request, wait_for
from tests.support.servers import HOST, free_port

DAGS = Path(__file__).with_name("dags")
PATIENCE_SECONDS = 300

ROWS = "SELECT task_id, map_index, state FROM task_instance WHERE dag_id = :dag AND run_id = :run"
RUN_STATE = "SELECT state FROM dag_run WHERE dag_id = :dag AND run_id = :run"
PARSED_FILES = "SELECT DISTINCT relative_fileloc FROM dag JOIN serialized_dag USING (dag_id)"


class Stack:
    """A context manager. A component that exits is started again, as deadlocks do end them."""

    def __init__(self, release, home, database, dag_files, **settings):
        self.home = home
        self.database = database
        self.restarts = Counter()
        self._port = free_port()
        self.url = f"http://{HOST}:{self._port}"
        self._dag_files = dag_files
        self._stopping = threading.Event()
        self._changing = threading.Lock()
        self._airflow = airflow_release.configure(
            release,
            home,
            database,
            api__base_url=self.url,
            api_auth__jwt_secret=secrets.token_hex(64),
            core__dags_are_paused_at_creation=False,
            core__execution_api_server_url=f"{self.url}/execution/",
            core__min_serialized_dag_update_interval=0,
            core__parallelism=4,
            core__simple_auth_manager_all_admins=True,
            dag_processor__parsing_processes=1,
            dag_processor__refresh_interval=3,
            scheduler__allowed_run_id_pattern=".+",
            **settings,
        )
        self._airflow.env["PYTHONPATH"] = str(home / "dags")

    def __enter__(self):
        for folder in ("dags", "knobs"):
            (self.home / folder).mkdir()
        (self.home / "journal").touch()
        for name in ("steps.py", *self._dag_files):
            shutil.copy(DAGS / name, self.home / "dags")
        self.cli("db", "migrate")
        with contextlib.ExitStack() as stack:
            self._components = {
                arguments[0]: stack.enter_context(self._start(*arguments))
                for arguments in (
                    ("api-server", "--host", HOST, "--port", self._port, "--workers", 1),
                    ("dag-processor",),
                    ("scheduler", "--skip-serve-logs"),
                    ("triggerer", "--skip-serve-logs"),
                )
            }
            supervisor = threading.Thread(target=self._supervise)
            supervisor.start()
            stack.callback(supervisor.join)
            stack.callback(self._stopping.set)
            self._wait_for_api()
            self.token = json.loads(request(f"{self.url}/auth/token")[1])["access_token"]
            self.wait(lambda: len(self.query(PARSED_FILES)) == len(self._dag_files), "the DAGs")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _start(self, component, *options):
        command = self._airflow.command("airflow", component, *options)
        log = self.home / f"{component}.log"
        return Process(command, log, env=self._airflow.env, cwd=self.home)

    def _supervise(self):
        while not self._stopping.wait(1):
            with self._changing:
                for name, process in self._components.items():
                    if not process.is_running:
                        self.restarts[name] += 1
                        process.stop()
                        process.start()

    def redeploy(self):
        """Restart every component on purpose, which `restarts` does not count."""
        with self._changing:
            for process in self._components.values():
                process.stop()
            for process in self._components.values():
                process.start()
        self._wait_for_api()

    def _wait_for_api(self):
        self.wait(lambda: request(f"{self.url}/auth/token")[0] in (200, 201), "the API")

    def cli(self, *arguments):
        return self._airflow.run("airflow", *arguments)

    def api(self, method, path, **body):
        status, text = request(f"{self.url}/api/v2/{path}", method, body or None, self.token)
        assert status in (200, 201, 204), f"{method} {path}: {status} {text}"
        return json.loads(text or "null")

    def query(self, sql, **parameters):
        with self.database.engine.begin() as connection:
            result = connection.execute(sa.text(sql), parameters)
            return result.all() if result.returns_rows else result.rowcount

    def wait(self, condition, what, seconds=PATIENCE_SECONDS):
        return wait_for(condition, what, seconds, pause=0.5)

    def knob(self, name):
        path = self.home / "knobs" / name
        return json.loads(path.read_text()) if path.exists() else None

    def set_knob(self, name, value):
        draft = self.home / "draft"
        draft.write_text(json.dumps(value))
        draft.replace(self.home / "knobs" / name)

    def trigger(self, dag_id, run_id, logical_date=None, hold=()):
        """A new run, in which each `(task_id, map_index)` of `hold` defers and stays so."""
        held = [[dag_id, run_id, *key] for key in hold]
        self.set_knob("held", (self.knob("held") or []) + held)
        self.api("POST", f"dags/{dag_id}/dagRuns", dag_run_id=run_id, logical_date=logical_date)
        return Run(self, dag_id, run_id)


class Run:
    def __init__(self, stack, dag_id, run_id):
        self._stack = stack
        self.dag_id = dag_id
        self.run_id = run_id
        self.path = f"dags/{dag_id}/dagRuns/{quote(run_id, safe='')}"

    def state(self):
        found = self._stack.query(RUN_STATE, dag=self.dag_id, run=self.run_id)
        return found[0].state if found else None

    def rows(self):
        """`{(task_id, map_index): state}`"""
        found = self._stack.query(ROWS, dag=self.dag_id, run=self.run_id)
        return {(row.task_id, row.map_index): row.state for row in found}

    def journal(self):
        """Each `(task_id, map_index)` that did its work, in order."""
        keys = map(json.loads, (self._stack.home / "journal").read_text().splitlines())
        return [tuple(key[2:]) for key in keys if key[:2] == [self.dag_id, self.run_id]]

    def work_done(self):
        return Counter(self.journal())

    def ended(self, seconds=PATIENCE_SECONDS):
        """Wait for the end, and return the state."""
        what = f"the end of {self.path}"
        self._stack.wait(lambda: self.state() in ("success", "failed"), what, seconds)
        return self.state()

    def reaches(self, state, task_id, map_index=-1):
        self._stack.wait(
            lambda: self.rows().get((task_id, map_index)) == state, f"{task_id} to be {state}"
        )
        return self

    def let_go(self):
        """From now on this run's tasks do not defer."""
        others = [key for key in self._stack.knob("held") if key[:2] != [self.dag_id, self.run_id]]
        self._stack.set_knob("held", others)

    def clear(self, *task_ids, **options):
        body = {"dry_run": False, "only_failed": False, "dag_run_id": self.run_id, **options}
        self._stack.api(
            "POST", f"dags/{self.dag_id}/clearTaskInstances", task_ids=task_ids or None, **body
        )

    def mark(self, state):
        self._stack.api("PATCH", self.path, state=state)

    def mark_task(self, task_id, state):
        self._stack.api("PATCH", f"{self.path}/taskInstances/{task_id}", new_state=state)
