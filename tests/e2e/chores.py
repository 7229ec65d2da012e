"""What people do to an Airflow from day to day, so that its statements can be recorded."""

import re
import shutil
import urllib.parse
import urllib.request
from datetime import UTC, datetime

from tests.e2e.stack import DAGS, PASSWORD, USER, Run

WAIT = [("wait", -1)]
PATIENCE_SECONDS = 90
PARSED = """
SELECT dag_id FROM dag JOIN serialized_dag USING (dag_id) WHERE dag.fileloc LIKE '%mishaps.py'
"""
IMPORT_ERRORS = "SELECT id FROM import_error WHERE filename LIKE '%unreadable%'"
GONE = "SELECT dag_id FROM dag WHERE dag_id = 'sleeper' AND {}"
EDITED = "SELECT name FROM dag_tag WHERE name = 'edition2'"
WATCHED = "SELECT id FROM dag_run WHERE dag_id = 'watching'"
AN_ASSET = "SELECT id, uri FROM {} WHERE uri = 's3://dag1/output_1.txt'"


def _until(airflow, condition, what):
    return airflow.wait(condition, what, PATIENCE_SECONDS)


def _waiting(airflow, run_id, dag_id="waiting"):
    run = airflow.trigger(dag_id, run_id, hold=WAIT)
    _until(airflow, lambda: run.rows().get(WAIT[0]) == "deferred", "the deferral")
    return run


def deploy(airflow):
    shutil.copy(DAGS / "mishaps.py", airflow.home / "dags")
    (airflow.home / "dags" / "unreadable.py").write_text("from airflow import DAG, nothing\n")
    _until(airflow, lambda: airflow.query(PARSED) and airflow.query(IMPORT_ERRORS), "the DAGs")
    for (dag_id,) in airflow.query(PARSED):
        airflow.api("PATCH", f"dags/{dag_id}", is_paused=False)


def let_things_go_wrong(airflow):
    runs = [
        airflow.trigger("mishaps", "first", hold=[("impatient", -1)]),
        airflow.trigger("overdue", "first", hold=WAIT),
        airflow.trigger("resizing", "first"),
    ]
    for run in runs:
        run.ended(PATIENCE_SECONDS)
    for length in (4, 1, 0):
        airflow.set_knob("length", length)
        runs[-1].clear("items", include_downstream=True)
        runs[-1].ended(PATIENCE_SECONDS)


def mark_and_clear(airflow):
    for state in ("success", "failed"):
        by_task, whole = _waiting(airflow, f"task_{state}"), _waiting(airflow, f"run_{state}")
        by_task.mark_task("wait", state)
        whole.mark(state)
        by_task.ended(PATIENCE_SECONDS)
    by_task.mark_task("wait", "success")
    whole.mark("queued")
    airflow.api("POST", f"{whole.path}/clear", dry_run=False)
    _waiting(airflow, "cleared").clear("wait", include_downstream=True)


def write_notes(airflow):
    run = Run(airflow, "waiting", "task_success")
    route = "/setNote" if airflow.is_airflow_2 else ""
    for text in ("seen", "mended"):
        run.write_note(text)
        airflow.api("PATCH", f"{run.path}/taskInstances/wait{route}", note=text)


def keep_variables_pools_and_connections(airflow):
    pool = {"name": "reports", "include_deferred": False}
    named = pool if airflow.is_airflow_2 else {"pool": "reports", "include_deferred": False}
    connection = {"connection_id": "warehouse", "conn_type": "generic"}
    for kind, name, first, second in (
        ("variables", "colour", {"key": "colour", "value": "a"}, {"key": "colour", "value": "b"}),
        ("pools", "reports", pool | {"slots": 1}, named | {"slots": 2}),
        ("connections", "warehouse", connection, connection | {"host": "b"}),
    ):
        airflow.api("POST", kind, **first)
        airflow.api("PATCH", f"{kind}/{name}", **second)
        airflow.api("DELETE", f"{kind}/{name}")


def announce_an_asset(airflow):
    if airflow.is_airflow_2:
        [asset] = airflow.query(AN_ASSET.format("dataset"))
        airflow.api("POST", "datasets/events", dataset_uri=asset.uri)
        airflow.api("DELETE", f"datasets/queuedEvent/{urllib.parse.quote(asset.uri, safe='')}")
    else:
        [asset] = airflow.query(AN_ASSET.format("asset"))
        airflow.api("POST", "assets/events", asset_id=asset.id)
        (airflow.home / "inbox").touch()
        _until(airflow, lambda: airflow.query(WATCHED), "the watcher's run")
        airflow.api("DELETE", f"assets/{asset.id}/queuedEvents")


def use_the_pages(airflow):
    token = airflow.api("GET", "dags/waiting")["file_token"]
    airflow.api("PUT", f"parseDagFile/{token}")
    if not airflow.is_airflow_2:
        for action in ("favorite", "unfavorite"):
            airflow.api("POST", f"dags/waiting/{action}")
        return
    no_proxy, cookies = urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
    browser = urllib.request.build_opener(no_proxy, cookies)
    form = browser.open(f"{airflow.url}/login/").read().decode()
    token = re.search(r'name="csrf_token"[^>]* value="([^"]+)', form)[1]
    login = {"csrf_token": token, "username": USER, "password": PASSWORD}
    browser.open(f"{airflow.url}/login/", urllib.parse.urlencode(login).encode()).close()


def backfill(airflow):
    if airflow.is_airflow_2:
        airflow.cli("dags", "backfill", "dormant", "-s", "2024-01-01", "-e", "2024-01-02")
        return
    dates = {"from_date": "2024-01-01T00:00:00Z", "to_date": "2024-01-02T00:00:00Z"}
    first = airflow.api("POST", "backfills", dag_id="dormant", **dates)
    path = f"backfills/{first['id']}"
    _until(airflow, lambda: airflow.api("GET", path)["completed_at"], "the backfill")
    again = airflow.api(
        "POST", "backfills", dag_id="dormant", reprocess_behavior="completed", **dates
    )
    for action in ("pause", "unpause", "cancel"):
        airflow.api("PUT", f"backfills/{again['id']}/{action}")


def edit_a_dag(airflow):
    run = _waiting(airflow, "edited")
    source = airflow.home / "dags" / "mishaps.py"
    source.write_text(source.read_text().replace("EDITION = 1", "EDITION = 2"))
    (airflow.home / "dags" / "unreadable.py").unlink()
    _until(airflow, lambda: airflow.query(EDITED), "the new edition")
    run.let_go()
    run.clear("wait")
    run.ended(PATIENCE_SECONDS)
    if not airflow.is_airflow_2:
        Run(airflow, "waiting", "task_success").clear(run_on_latest_version=True)


def restart_with_a_task_running(airflow):
    run = airflow.trigger("sleeper", "first")
    _until(airflow, lambda: run.rows().get(("sleep", -1)) == "running", "the task")
    airflow.redeploy()
    _waiting(airflow, "after_the_restart")
    run.mark("failed")


def use_the_command_line(airflow):
    airflow.cli("dags", "trigger", "waiting")
    airflow.cli("dags", "pause", "dormant")
    airflow.cli("variables", "set", "colour", "c")
    airflow.cli("variables", "delete", "colour")
    airflow.cli("connections", "delete", "fs_default")
    airflow.cli("pools", "set", "reports", "1", "for reports")
    airflow.cli("tasks", "clear", "--yes", "resizing")
    airflow.cli("dags", "test", "dormant", "2024-02-01")


def delete_things(airflow):
    run = _waiting(airflow, "deleted", "doomed")
    run.mark("failed")
    airflow.api("DELETE", run.path)
    airflow.api("DELETE", Run(airflow, "mishaps", "first").path)
    airflow.api("DELETE", "dags/doomed")
    (airflow.home / "dags" / "mishaps.py").unlink()
    airflow.cli("dags", "delete", "--yes", "overdue")
    is_gone = GONE.format("NOT is_active" if airflow.is_airflow_2 else "is_stale")
    _until(airflow, lambda: airflow.query(is_gone), "the DAGs to be retired")


def clean_the_database(airflow):
    airflow.cli("db", "clean", "--yes", "--clean-before-timestamp", datetime.now(UTC).isoformat())
    airflow.cli("db", "drop-archived", "--yes")


CHORES = (
    deploy,
    let_things_go_wrong,
    mark_and_clear,
    write_notes,
    keep_variables_pools_and_connections,
    announce_an_asset,
    use_the_pages,
    backfill,
    edit_a_dag,
    restart_with_a_task_running,
    use_the_command_line,
    delete_things,
    clean_the_database,
)
