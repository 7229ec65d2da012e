"""The request to Airflow's REST API that each step makes."""

from typing import NamedTuple, assert_never
from urllib.parse import quote

from ti_watchdog.incident import Json
from ti_watchdog.vanished.model import UNMAPPED, Key
from ti_watchdog.vanished.plan.steps import Clear, CreateRows, MarkRow, MarkRun, Plan, Write


class Request(NamedTuple):
    method: str
    path: str
    body: Json | None = None


def api_root(is_airflow_2: bool) -> str:
    return "/api/v1" if is_airflow_2 else "/api/v2"


def run_path(plan: Plan) -> str:
    return f"{_dag_path(plan)}/dagRuns/{quote(plan.run.run_id, safe='')}"


def row_path(plan: Plan, key: Key) -> str:
    return f"{run_path(plan)}/taskInstances/{quote(key.task_id, safe='')}/{key.map_index}"


def request_of(plan: Plan, step: Write) -> Request:
    match step:
        case MarkRun(state):
            return Request("PATCH", run_path(plan), {"state": state})
        case MarkRow(key, state):
            return Request("PATCH", row_path(plan, key), {"dry_run": False, "new_state": state})
        case CreateRows(through):
            sides = ("upstream", "downstream", "future", "past")
            body = {
                "dry_run": True,
                "dag_run_id": plan.run.run_id,
                "task_id": through.task_id,
                "new_state": "success",
                **{f"include_{side}": False for side in sides},
            }
            return Request("POST", f"{_dag_path(plan)}/updateTaskInstancesState", body)
        case Clear():
            return clear_request(plan, step, dry_run=False)
    assert_never(step)


def clear_request(plan: Plan, clear: Clear, *, dry_run: bool) -> Request:
    selected = (
        key.task_id if key.map_index == UNMAPPED or clear.only_failed else key[:2]
        for key in clear.targets
    )
    body: Json = {
        "dry_run": dry_run,
        "dag_run_id": plan.run.run_id,
        "task_ids": list(dict.fromkeys(selected)),
        "only_failed": clear.only_failed,
        "reset_dag_runs": clear.requeues,
    }
    # Airflow 3 refuses a field that it does not know.
    if plan.release.first >= (3, 1, 0):
        # Always said, because from 3.3 a setting of the DAG or the site decides otherwise.
        body["run_on_latest_version"] = clear.on_latest_version
    if plan.release.first >= (3, 2, 0) and clear.nothing_runs:
        body["prevent_running_task"] = True
    return Request("POST", f"{_dag_path(plan)}/clearTaskInstances", body)


def _dag_path(plan: Plan) -> str:
    return f"{api_root(plan.is_airflow_2)}/dags/{quote(plan.run.dag_id, safe='')}"
