"""Airflow's API and scheduler, as far as `recover` uses them, over the model's real database.

It is for what a real Airflow does not do on request: be slow, refuse, or clear too much.
That the plans work on each release is shown by tests/e2e.
"""

import base64
import json
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.airflow_db import FINAL, operators
from ti_watchdog.timestamps import iso

USER, PASSWORD, PREFIX = "on-call", "SECRET pass:word", "/team/airflow"
DATES = "SELECT start_date, end_date FROM dag_run WHERE id = :id"
IS_PAUSED = "SELECT is_paused FROM dag WHERE dag_id = :dag_id"
PAUSE = "UPDATE dag SET is_paused = :is_paused WHERE dag_id = :dag_id"
FORGET = "DELETE FROM task_state_store WHERE dag_run_id = :id AND task_id = :task"


def is_step(method, path, body):
    """Whether a request is one of a plan, and no dry run, note or check of a permission."""
    is_aside = any(word in path for word in ("token", "permission-check", "=nothing"))
    return method != "GET" and not is_aside and not ({"note"} & {*(body or ())} or is_dry(body))


def is_dry(body):
    return bool(body and body.get("dry_run"))


def results(runs):
    return {run_id: each["result"] for run_id, each in runs.items()}


def at_write(site, number, act):
    """Call `act` when that write arrives. What it returns is the answer, unless that is None."""

    def intercept(*request):
        is_due = sum(is_step(*each) for each in site.api.requests) == number
        return act() if is_step(*request) and is_due else None

    site.api.intercept = intercept


class StandIn(HTTPServer):
    def __init__(self, airflow, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}{PREFIX}"
        self.airflow = airflow
        self.runs = {}
        self.tokens = {"SECRET-ready"}
        self.has_basic_auth = True
        self.requests = []
        self.writes = []
        """`(run_id, what)` of each request that changed something."""
        self.work = []
        """`(run_id, task_id, map_index)` of each task that the scheduler ran."""
        self.failing = set()
        self.is_scheduling = True
        self.most_active = 0
        self.also_clears = []
        self.notes = {}
        self.lacks = set()
        """Permissions of FAB, such as `can_edit on DAGs`."""
        self.intercept = lambda method, path, body: None
        """May answer in Airflow's place with `(status, body)`."""
        self._lengths = {}
        self._started = set()
        self.lock = threading.RLock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that gave up is no error here."""

    def knows(self, run, **lengths):
        """From now on things happen in the present."""
        self.runs[run.dag_id, run.run_id] = run
        self._lengths[run.id] = lengths
        self.airflow.behind = timedelta(0)
        return run

    def service_actions(self):
        with self.lock:
            active = [run for run in self.runs.values() if run.id in self._started]
            self.most_active = max(self.most_active, len(active))
            for run in active if self.is_scheduling else ():
                if not self.is_paused(run.dag_id):
                    self._schedule(run)

    def is_paused(self, dag_id):
        with self.lock:
            return bool(self.airflow.sql(IS_PAUSED, dag_id=dag_id)[0][0])

    def answer(self, method, path, body, authorization):
        self.requests.append((method, path, body))
        if answer := self.intercept(method, path, body):
            return answer
        if path == f"{PREFIX}/auth/token" and not self.airflow.is_2:
            if body != {"username": USER, "password": PASSWORD}:
                return 401, {"detail": f"Invalid credentials: {body}"}
            self.tokens.add(token := f"SECRET-token-{len(self.requests)}")
            return 201, {"access_token": token}
        root = f"{PREFIX}/api/v{1 if self.airflow.is_2 else 2}/dags"
        if not path.startswith(root):
            return 404, {"detail": "Not found"}
        if not self._accepts(authorization):
            return (403 if self.airflow.is_2 else 401), {"detail": authorization}
        address = urlsplit(path[len(root) :])
        parts = list(map(unquote, address.path.split("/")[1:]))
        action = {"GET": "can_read", "DELETE": "can_delete"}.get(method, "can_edit")
        resources = ("DAGs", "DAG Runs", "Task Instances")[: (len(parts) + 1) // 2]
        if self.lacks & {f"{action} on {resource}" for resource in resources}:
            return 403, {"detail": "Forbidden"}
        if address.query == "update_mask=nothing":
            return 400, {"detail": "Only is_paused can be updated"}
        with self.lock:
            return self._route(method, parts, body)

    def clear(self, run, body):
        keys = [
            (task, index)
            for (task, index), row in run.rows.items()
            if task in (*body["task_ids"], *self.also_clears) or [task, index] in body["task_ids"]
            if not body["only_failed"] or row.state == "failed"
        ]
        if not body["dry_run"]:
            self.writes.append((run.run_id, body["task_ids"]))
            has_ended = run.state != "running"
            for task, index in keys:
                run.clear(task, index, requeue=body["reset_dag_runs"])
            if keys and body["reset_dag_runs"]:
                self._started.add(run.id)
            is_checked = self.airflow.has_regions or (has_ended and body["reset_dag_runs"])
            if keys and body.get("run_on_latest_version") and is_checked:
                run.adopt_latest_version()
        name = {"dag_id": run.dag_id, "dag_run_id": run.run_id}
        return [
            name | {"task_id": task} | ({} if self.airflow.is_2 else {"map_index": index})
            for task, index in keys
        ]

    def finish(self, run, state):
        self._started.discard(run.id)
        run.finish(state)

    def _accepts(self, authorization):
        basic = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        is_basic = self.airflow.is_2 and self.has_basic_auth and authorization == basic
        return is_basic or authorization.removeprefix("Bearer ") in self.tokens

    def _route(self, method, parts, body):
        match method, parts:
            case "GET", []:
                return 200, {"dags": [{"dag_id": dag_id} for dag_id in self.airflow.versions]}
            case "PATCH", [dag_id]:
                self.writes.append((dag_id, "pause" if body["is_paused"] else "unpause"))
                self.airflow.sql(PAUSE, dag_id=dag_id, is_paused=body["is_paused"])
                return 200, body
            case "GET", [dag_id]:
                return 200, {"dag_id": dag_id}
            case "POST", [dag_id, "clearTaskInstances"]:
                run = self.runs[dag_id, body["dag_run_id"]]
                return 200, {"task_instances": self.clear(run, body)}
            case "POST", [dag_id, "updateTaskInstancesState"]:
                self.writes.append((body["dag_run_id"], "create"))
                self.runs[dag_id, body["dag_run_id"]].adopt_latest_version()
                return 200, {"task_instances": []}
            case _, [dag_id, "dagRuns", run_id, *rest] if (dag_id, run_id) in self.runs:
                run = self.runs[dag_id, run_id]
                if method == "DELETE":
                    self.writes.append((run_id, f"forget {rest[1]}"))
                    self.airflow.sql(FORGET, id=run.id, task=rest[1])
                    return 204, b""
                if body and "note" in body:
                    self.notes[run_id] = body["note"]
                elif rest:
                    return 200, self._row(run, rest[1], int([*rest, -1][2]), body)
                elif method == "PATCH":
                    self._mark(run, body["state"])
                start, end = self.airflow.sql(DATES, id=run.id)[0]
                note = {"note": self.notes.get(run_id)}
                dates = {"start_date": iso(start), "end_date": iso(end)}
                return 200, {"state": run.state, "conf": {"token": "SECRET-conf"}} | dates | note
        return 404, {"detail": "No such run"}

    def _row(self, run, task, index, body):
        if body:
            self.writes.append((run.run_id, f"{task}[{index}] {body['new_state']}"))
            run.mark(task, body["new_state"], index)
        return {"state": run.rows[task, index].state}

    def _mark(self, run, state):
        self.writes.append((run.run_id, state))
        if state == "queued":
            run.requeue()
            self._started.add(run.id)
            if not (run.rows or self.airflow.is_2):
                run.adopt_latest_version()
            return
        if state == "success":
            run.adopt_latest_version()
        for (task, index), row in run.rows.items():
            if row.state is None:
                run.mark(task, "skipped" if state == "failed" else state, index)
        run.finish(state)

    def _schedule(self, run):
        """One task a turn, and only with the rule all_success."""
        tasks = operators(run.version.document)
        for (task, index), row in sorted(run.rows.items()):
            parents = [
                n for n, each in tasks.items() if task in each.get("downstream_task_ids", ())
            ]
            above = {each.state for (name, _), each in run.rows.items() if name in parents}
            if row.state is None and above <= set(FINAL):
                if above - {"success"}:
                    run.set(task, "upstream_failed", index)
                    return
                if task in self._lengths[run.id]:
                    run.expand(task, self._lengths[run.id][task])
                self.work.append((run.run_id, task, index))
                run.set(task, "running", index)
                run.set(task, "failed" if task in self.failing else "success", index)
                return
        is_green = {row.state for row in run.rows.values()} <= {"success"}
        self.finish(run, "success" if is_green else "failed")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        authorization = self.headers["Authorization"] or ""
        status, answer = self.server.answer(self.command, self.path, body, authorization)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    do_POST = do_PATCH = do_DELETE = do_GET  # noqa: N815

    def log_message(self, *_):
        pass
