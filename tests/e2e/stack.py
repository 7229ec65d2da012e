"""A real Airflow's components, driven through its API and its command line."""

import base64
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
MODULES_FOR_DAGS = ("steps.py", "effects.py", "shapes.py", "editions.py", "gates.py")
PATIENCE_SECONDS = 300
USER = "operator"
PASSWORD = "CANARY-api-password"
FAB = "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"
BASIC_AUTH = "airflow.api.auth.backend.basic_auth,airflow.api.auth.backend.session"

ROWS = """
SELECT task_id, {index} AS map_index, state, try_number, trigger_id FROM task_instance
WHERE dag_id = :dag AND run_id = :run AND {is_live}
"""
RUN_STATE = "SELECT state FROM dag_run WHERE dag_id = :dag AND run_id = :run"
SUCCEED = """
UPDATE dag_run SET state = 'success', end_date = NOW() WHERE dag_id = :dag AND run_id = :run
"""
PARSED_FILES = "SELECT DISTINCT dag.fileloc FROM dag JOIN serialized_dag USING (dag_id)"
# A version that no task has used is changed in place.
WITH_ONE_VERSION = """
SELECT dag_id FROM dag_version WHERE dag_id IN (SELECT dag_id FROM task_instance)
GROUP BY dag_id HAVING COUNT(*) = 1
"""
TRIGGERS = sa.table("trigger", sa.column("id"))


class Stack:
    """A context manager. A component that exits is started again, as deadlocks do end them.

    A setting of None is left at Airflow's default.
    """

    def __init__(self, release, home, database, dag_files, base_path="", **settings):
        self.release = release
        self.is_airflow_2 = release.startswith("2.")
        self.home = home
        self.database = database
        self.restarts = Counter()
        self._port = free_port()
        self.url = f"http://{HOST}:{self._port}{base_path}"
        self._api_url = f"{self.url}/api/{'v1' if self.is_airflow_2 else 'v2'}"
        self._dag_files = dag_files
        self._stopping = threading.Event()
        self._changing = threading.Lock()
        self.turning_knobs = threading.Lock()
        self._left_stopped = set()
        settings = {
            "core__dags_are_paused_at_creation": False,
            "core__min_serialized_dag_update_interval": 0,
            "core__parallelism": 4,
            "scheduler__allowed_run_id_pattern": ".+",
            **(self._settings_of_2() if self.is_airflow_2 else self._settings_of_3()),
            **settings,
        }
        self.has_roles = self.is_airflow_2 or settings.get("core__auth_manager") == FAB
        chosen = {name: value for name, value in settings.items() if value is not None}
        self._airflow = airflow_release.configure(release, home, database, **chosen)
        self.env = self._airflow.env
        self.env["PYTHONPATH"] = str(home / "dags")

    def _settings_of_2(self):
        return {
            "api__auth_backends": BASIC_AUTH,
            "core__executor": "LocalExecutor",
            "scheduler__parsing_processes": 1,
            "webserver__base_url": self.url,
            "webserver__worker_refresh_batch_size": 0,
        }

    def _settings_of_3(self):
        return {
            "api__base_url": self.url,
            "api_auth__jwt_secret": secrets.token_hex(64),
            "core__execution_api_server_url": f"{self.url}/execution/",
            "core__simple_auth_manager_passwords_file": self.home / "passwords.json",
            "core__simple_auth_manager_users": f"{USER}:admin",
            "dag_processor__parsing_processes": 1,
            "dag_processor__refresh_interval": 3,
        }

    def __enter__(self):
        for folder in ("dags", "knobs"):
            (self.home / folder).mkdir()
        for name in ("journal", "effects"):
            (self.home / name).touch()
        for name in (*MODULES_FOR_DAGS, *self._dag_files):
            shutil.copy(DAGS / name, self.home / "dags")
        (self.home / "dags" / ".airflowignore").write_text("\n".join(MODULES_FOR_DAGS))
        self.cli("db", "migrate")
        if self.has_roles and not self.is_airflow_2:
            self.cli("fab-db", "migrate")
        self._add_user()
        with contextlib.ExitStack() as stack:
            self._components = {
                arguments[0]: stack.enter_context(self._start(*arguments))
                for arguments in self._command_lines()
            }
            supervisor = threading.Thread(target=self._supervise)
            supervisor.start()
            stack.callback(supervisor.join)
            stack.callback(self._stopping.set)
            self._wait_for_api()
            self.token = self._sign_in()
            self.wait(lambda: len(self.query(PARSED_FILES)) >= len(self._dag_files), "the DAGs")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _add_user(self):
        if self.has_roles:
            self.add_user(USER, "Admin")
        else:
            (self.home / "passwords.json").write_text(json.dumps({USER: PASSWORD}))

    def add_user(self, name, role):
        names = ("--firstname=On", "--lastname=Call", f"--email={name}@example.com")
        self.cli("users", "create", f"--role={role}", "-u", name, "-p", PASSWORD, *names)

    def _sign_in(self):
        """What follows the scheme in an `Authorization` header."""
        if self.is_airflow_2:
            return base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        login = {"username": USER, "password": PASSWORD}
        return json.loads(request(f"{self.url}/auth/token", "POST", login)[1])["access_token"]

    def _command_lines(self):
        listen = (HOST, "--port", self._port, "--workers", 1)
        if self.is_airflow_2:
            yield ("webserver", "--hostname", *listen)
        else:
            yield ("api-server", "--host", *listen)
            yield ("dag-processor",)
        yield ("scheduler", "--skip-serve-logs")
        yield ("triggerer", "--skip-serve-logs")

    def _start(self, component, *options):
        command = self._airflow.command("airflow", component, *options)
        log = self.home / f"{component}.log"
        return Process(command, log, env=self.env, cwd=self.home)

    def _supervise(self):
        while not self._stopping.wait(1):
            with self._changing:
                for name, process in self._components.items():
                    if not process.is_running and name not in self._left_stopped:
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

    @contextlib.contextmanager
    def without(self, component):
        """Stop it on purpose, and start it again afterwards."""
        with self._changing:
            self._left_stopped.add(component)
            self._components[component].stop()
        try:
            yield
        finally:
            with self._changing:
                self._components[component].start()
                self._left_stopped.remove(component)

    def _wait_for_api(self):
        self.wait(lambda: request(f"{self._api_url}/version")[0] == 200, "the API")

    def publish(self, dag_file, old, new):
        """Change every DAG of a file, and wait for their new versions."""
        source = self.home / "dags" / dag_file
        source.write_text(source.read_text().replace(old, new))
        self.wait(lambda: not self.query(WITH_ONE_VERSION), "the new versions")

    def cli(self, *arguments):
        return self._airflow.run("airflow", *arguments)

    def api(self, method, path, **body):
        scheme = "Basic" if self.is_airflow_2 else "Bearer"
        url = f"{self._api_url}/{path}"
        status, text = request(url, method, body or None, self.token, scheme=scheme)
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
        draft = self.home / f"draft-{threading.get_ident()}"
        draft.write_text(json.dumps(value))
        draft.replace(self.home / "knobs" / name)

    def trigger(self, dag_id, run_id, logical_date=None, hold=(), fail=()):
        """A new run, in which each `(task_id, map_index)` of `hold` defers and stays so."""
        run = Run(self, dag_id, run_id)
        run.hold(hold)
        run.fail(fail)
        date = {} if self.is_airflow_2 and not logical_date else {"logical_date": logical_date}
        self.api("POST", f"dags/{dag_id}/dagRuns", dag_run_id=run_id, **date)
        return run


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
        return {(row.task_id, row.map_index): row.state for row in self.records()}

    def records(self):
        # 3.4 names the index otherwise, and keeps earlier tries in the same table.
        if self._stack.release.startswith("3.4"):
            sql = ROWS.format(index="region_index", is_live="working_set")
        else:
            sql = ROWS.format(index="map_index", is_live="TRUE")
        return self._stack.query(sql, dag=self.dag_id, run=self.run_id)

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

    def lose(self, key, and_succeed=False):
        """Do what the trigger clean-up does in the race. The foreign key takes the row too."""
        [row] = [row for row in self.records() if (row.task_id, row.map_index) == key]
        with self._stack.database.engine.begin() as connection:
            if and_succeed:
                connection.execute(sa.text(SUCCEED), {"dag": self.dag_id, "run": self.run_id})
            deleted = connection.execute(TRIGGERS.delete().where(TRIGGERS.c.id == row.trigger_id))
        assert deleted.rowcount == 1

    def hold(self, keys):
        """From now on just these of the run's tasks defer."""
        self._list_as("held", keys)

    def fail(self, keys):
        """From now on just these of the run's tasks fail."""
        self._list_as("failing", keys)

    def _list_as(self, knob, keys):
        run = [self.dag_id, self.run_id]
        with self._stack.turning_knobs:
            others = [key for key in self._stack.knob(knob) or [] if key[:2] != run]
            self._stack.set_knob(knob, others + [[*run, *key] for key in keys])

    def let_go(self):
        self.hold([])

    def clear(self, *task_ids, **options):
        body = {"dry_run": False, "only_failed": False, "dag_run_id": self.run_id, **options}
        tasks = {"task_ids": task_ids} if task_ids else {}
        self._stack.api("POST", f"dags/{self.dag_id}/clearTaskInstances", **tasks, **body)

    def mark(self, state):
        self._stack.api("PATCH", self.path, state=state)

    def mark_task(self, task_id, state):
        body = {"new_state": state} | ({"dry_run": False} if self._stack.is_airflow_2 else {})
        self._stack.api("PATCH", f"{self.path}/taskInstances/{task_id}", **body)

    def note(self):
        return self._stack.api("GET", self.path)["note"] or ""

    def write_note(self, text):
        route = "/setNote" if self._stack.is_airflow_2 else ""
        self._stack.api("PATCH", self.path + route, note=text)
