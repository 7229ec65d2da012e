"""A plan as commands to paste into a shell."""

import json
import shlex
from collections.abc import Iterator

from ti_watchdog.vanished.evidence import RecoveryStep
from ti_watchdog.vanished.plan.requests import Request, request_of, row_path, run_path
from ti_watchdog.vanished.plan.steps import (
    AwaitEnd,
    AwaitRows,
    ChangeDag,
    Clear,
    Plan,
    Step,
)

CURL = 'curl --fail-with-body -sS -X {method} "$AIRFLOW_URL"{path} -H "{authorization}"'
# Only with a body: Airflow 2 refuses an empty request that claims to be JSON.
CURL_BODY = " -H 'Content-Type: application/json' -d {body}"
BY_COMMAND = (
    "The command `ti-watchdog recover --apply` takes these steps for you, "
    "from a fresh look at the run, and checks each of them."
)
BY_HAND_3 = (
    "To take them by hand, set AIRFLOW_URL to the API server's address "
    "and AIRFLOW_TOKEN to an access token."
)
BY_HAND_2 = (
    "To take them by hand, set AIRFLOW_URL to the web server's address "
    "and AIRFLOW_TOKEN to base64 of USER:PASSWORD."
)
NEEDS_BASIC_AUTH = (
    "Airflow 2 answers 403 unless [api] auth_backends lists airflow.api.auth.backend.basic_auth, "
    "which by default it does not."
)
BY_ITSELF = "Nothing needs to be cleared: the scheduler is about to create the missing rows."
MAY_CHANGE_CODE = "If the DAG has changed since this was written, the run moves to that newer code."
UNTIL_FOUND = "--retry 150 --retry-delay 2 --retry-all-errors"
WHILE_ACTIVE = (
    '(while answer=$({get}) || exit; printf %s "$answer" | '
    """grep -Eq '"state": ?"(queued|running)"'; do sleep 5; done)"""
)
# The executor's late report on a try would fail the next one, were that cleared sooner.
EXECUTOR_LAG_SECONDS = 10


def shell_steps(plan: Plan) -> list[RecoveryStep]:
    if not plan.steps:
        text = plan.refused or (BY_ITSELF if plan.lost else None)
        return [{"text": text, "command": None}] if text else []
    by_hand = f"{BY_HAND_2} {NEEDS_BASIC_AUTH}" if plan.is_airflow_2 else BY_HAND_3
    steps: list[RecoveryStep] = [
        {"text": text, "command": None} for text in (f"{BY_COMMAND} {by_hand}", *plan.cautions)
    ]
    is_on_latest = any(isinstance(each, Clear) and each.on_latest_version for each in plan.steps)
    if is_on_latest and not plan.changes_code:
        steps.append({"text": MAY_CHANGE_CODE, "command": None})
    for group in _inseparable(plan.steps):
        commands = [command for step in group for command in _commands(plan, step)]
        text = " ".join(step.text for step in group)
        steps.append({"text": text, "command": " && ".join(commands) or None})
    return steps


def _inseparable(steps: tuple[Step, ...]) -> Iterator[list[Step]]:
    """A wait or a mark shares one command with the step that it prepares."""
    group: list[Step] = []
    for step in steps:
        group.append(step)
        if isinstance(step, Clear | ChangeDag):
            yield group
            group = []
    if group:
        yield group


def _commands(plan: Plan, step: Step) -> list[str]:
    match step:
        case ChangeDag():
            return []
        case AwaitEnd():
            get = _curl(plan, Request("GET", run_path(plan)))
            return [WHILE_ACTIVE.format(get=get), f"sleep {EXECUTOR_LAG_SECONDS}"]
        case AwaitRows(keys):
            # The scheduler creates all of a task's indexes at once.
            one_of_each = {key.task_id: key for key in keys}.values()
            paths = [row_path(plan, key) for key in one_of_each]
            return [f"{_curl(plan, Request('GET', path))} {UNTIL_FOUND}" for path in paths]
    return [_curl(plan, request_of(plan, step))]


def _curl(plan: Plan, request: Request) -> str:
    scheme = "Basic" if plan.is_airflow_2 else "Bearer"
    command = CURL.format(
        method=request.method,
        path=shlex.quote(request.path),
        authorization=f"Authorization: {scheme} $AIRFLOW_TOKEN",
    )
    if request.body is None:
        return command
    return command + CURL_BODY.format(body=shlex.quote(json.dumps(request.body)))
