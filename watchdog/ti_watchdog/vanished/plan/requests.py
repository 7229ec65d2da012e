"""The request to Airflow's REST API that each step makes."""

from typing import NamedTuple, assert_never
from urllib.parse import quote

from ti_watchdog.incident import Json
from ti_watchdog.vanished.model import UNMAPPED, Key, RunRef
from ti_watchdog.vanished.plan.steps import (
    Clear,
    CreateRows,
    ForgetState,
    MarkRow,
    MarkRun,
    Pause,
    Plan,
    StepAside,
    Unpause,
    Write,
)


class Request(NamedTuple):
    method: str
    path: str
    body: Json | None = None


def api_root(is_airflow_2: bool) -> str:
    return "/api/v1" if is_airflow_2 else "/api/v2"


def dag_path(is_airflow_2: bool, dag_id: str) -> str:
    return f"{api_root(is_airflow_2)}/dags/{quote(dag_id, safe='')}"


def run_path(plan: Plan, other: RunRef | None = None) -> str:
    return f"{_dag_path(plan)}/dagRuns/{quote((other or plan.run).run_id, safe='')}"


def row_path(plan: Plan, key: Key) -> str:
    # Airflow 2 has no route for an index of -1.
    index = "" if key.map_index == UNMAPPED else f"/{key.map_index}"
    return f"{run_path(plan)}/taskInstances/{quote(key.task_id, safe='')}{index}"


def request_of(plan: Plan, step: Write) -> Request:
    match step:
        case MarkRun(state):
            return Request("PATCH", run_path(plan), {"state": state})
        case Pause() | Unpause():
            path = f"{_dag_path(plan)}?update_mask=is_paused"
            return Request("PATCH", path, {"is_paused": isinstance(step, Pause)})
        case StepAside(run):
            return Request("PATCH", run_path(plan, run), {"state": "queued"})
        case ForgetState(key):
            is_whole = key.map_index == UNMAPPED
            rows = "all_map_indices=true" if is_whole else f"map_index={key.map_index}"
            return Request("DELETE", f"{row_path(plan, Key(key.task_id))}/state-store?{rows}")
        case MarkRow(key, state):
            for_real = {"dry_run": False} if plan.is_airflow_2 else {}
            return Request("PATCH", row_path(plan, key), {**for_real, "new_state": state})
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
    if plan.release.first >= (3, 2, 0):
        body["prevent_running_task"] = True
    if plan.release.first >= (3, 4, 0):
        # As 3.3 does. What is to be forgotten has a step of its own.
        body["keep_task_state"] = True
    return Request("POST", f"{_dag_path(plan)}/clearTaskInstances", body)


def _dag_path(plan: Plan) -> str:
    return dag_path(plan.is_airflow_2, plan.run.dag_id)
