"""Which of the permissions that recovery takes an API account lacks, by their names in FAB.

Airflow has no route that lists them. But it refuses a caller before it looks at what is asked, so
each is tried with a request that changes nothing: it names no run that exists, or no field.
"""

from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple

from ti_watchdog.recovery.api import NOT_SIGNED_IN, AirflowApi, RequestRefusedError
from ti_watchdog.vanished.plan.requests import Request, dag_path
from ti_watchdog.words import enumerated

NO_RUN = "/dagRuns/ti-watchdog-permission-check"
NO_ROW = f"{NO_RUN}/taskInstances/ti-watchdog-permission-check"


class Permission(NamedTuple):
    name: str
    request: Request
    """Below the DAG's path."""


# In each series a request also takes the permissions before it.
TO_READ = (
    Permission("can_read on DAGs", Request("GET", "")),
    Permission("can_read on DAG Runs", Request("GET", NO_RUN)),
    Permission("can_read on Task Instances", Request("GET", NO_ROW)),
)
TO_EDIT = (
    Permission("can_edit on DAGs", Request("PATCH", "?update_mask=nothing", {"is_paused": False})),
    Permission("can_edit on DAG Runs", Request("PATCH", NO_RUN, {"state": "queued"})),
    Permission("can_edit on Task Instances", Request("PATCH", NO_ROW, {"new_state": "success"})),
)
TO_FORGET_STATE = (
    Permission(
        "can_delete on DAG Runs and on Task Instances", Request("DELETE", f"{NO_ROW}/state-store")
    ),
)


def lacking(api: AirflowApi, dag_id: str, forgets_state: bool = False) -> str | None:
    """A sentence that names them, if there are any."""
    series = (TO_READ, TO_EDIT, *([TO_FORGET_STATE] if forgets_state else []))
    refused = list(_first_refused(api, dag_id, series))
    if not refused:
        return None
    names = enumerated([permission.name for permission, _ in refused])
    untried = [permission.name for _, later in refused for permission in later]
    also = f" It also needs {enumerated(untried)}, which cannot be tried before." if untried else ""
    return f"For {dag_id}, the API account lacks {names}.{also}"


def _first_refused(
    api: AirflowApi, dag_id: str, series: tuple[tuple[Permission, ...], ...]
) -> Iterator[tuple[Permission, tuple[Permission, ...]]]:
    for permissions in series:
        for place, permission in enumerate(permissions):
            request = permission.request
            try:
                api.call(request._replace(path=dag_path(api.is_airflow_2, dag_id) + request.path))
            except RequestRefusedError as error:
                if error.status in NOT_SIGNED_IN:
                    yield permission, permissions[place + 1 :]
                    break
                if error.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
                    raise
