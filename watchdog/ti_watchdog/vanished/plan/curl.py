"""A plan's steps as requests to Airflow's REST API, and as commands to paste into a shell."""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple, assert_never
from urllib.parse import quote

from ti_watchdog.incident import Json
from ti_watchdog.metadb.dag_runs import UNMAPPED, RunRef
from ti_watchdog.vanished.evidence import RecoveryStep
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.steps import (
    AwaitEnd,
    AwaitRows,
    AwaitScheduler,
    Choice,
    Clear,
    CreateRows,
    Decision,
    ForgetState,
    MarkRow,
    MarkRun,
    Pause,
    Plan,
    Step,
    StepAside,
    Unpause,
    Write,
    named,
)

CURL = 'curl --fail-with-body -sS -X {method} "$AIRFLOW_URL"{path} -H "{authorization}"'
# Only with a body: Airflow 2 refuses an empty request that claims to be JSON.
CURL_BODY = " -H 'Content-Type: application/json' -d {body}"
GUARD_FIRST = (
    "If Airflow is exposed, install the guard first, or a task that defers can be lost again."
)
BY_HAND = "To take this run's steps by hand, and not with `ti-watchdog recover`, set AIRFLOW_URL to"
BY_HAND_3 = f"{BY_HAND} the API server's address and AIRFLOW_TOKEN to an access token."
BY_HAND_2 = f"{BY_HAND} the web server's address and AIRFLOW_TOKEN to base64 of USER:PASSWORD."
NEEDS_BASIC_AUTH = (
    "Airflow 2 answers 403 unless [api] auth_backends lists airflow.api.auth.backend.basic_auth, "
    "which by default it does not."
)
BY_ITSELF = (
    "Nothing needs to be cleared: the scheduler is about to create the missing rows. "
    "It starts them without asking, so one that had begun will do its work again."
)
CHOOSE = (
    "Look up what has become of the lost work, and choose. `ti-watchdog recover` takes "
    "--rerun TASK to let a task start again, or --done TASK to mark it successful without running."
)
CHOOSE_BY_HAND = (
    "For the commands below, set CHOICE=rerun or CHOICE=done in the shell. "
    "It holds for every task named above, and each command does nothing under the other choice."
)
TOO_MANY_CHOICES = "No one choice holds for all these tasks, so there are no commands to paste."
TOO_MANY_MARKS = "It takes a request for each row, which `ti-watchdog recover` sends for you."
MOST_MARKS_TO_PASTE = 10
ONLY_IF = (
    'case "${{CHOICE-}}" in {choice}) {command};; rerun|done) ;; '
    "*) echo 'Set CHOICE=rerun or CHOICE=done first.' >&2; false;; esac"
)
MAY_CHANGE_CODE = "If the DAG has changed since this was written, the run moves to that newer code."
UNTIL_FOUND = "--retry 150 --retry-delay 2 --retry-all-errors"
WHILE_ACTIVE = (
    '(while answer=$({get}) || exit; printf %s "$answer" | '
    """grep -Eq '"state": ?"(queued|running)"'; do sleep 5; done)"""
)
# The executor's late report on a try would fail the next one, were that cleared sooner.
EXECUTOR_LAG_SECONDS = 10
# By hand there is only the clock to go by. `recover` watches the schedulers' heartbeats.
SCHEDULER_LOOP_SECONDS = 15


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


def shell_steps(plan: Plan, plan_if: Callable[[Decision], Plan]) -> list[RecoveryStep]:
    """`plan_if` gives the plan for one answer to every choice that is open."""
    if not plan.steps:
        text = plan.refused or (BY_ITSELF if plan.lost else None)
        return [_caution(text)] if text else []
    by_hand = _said(f"{BY_HAND_2} {NEEDS_BASIC_AUTH}" if plan.is_airflow_2 else BY_HAND_3)
    steps = [_caution(GUARD_FIRST)]
    if not plan.needs_choice:
        steps += map(_caution, _cautions(plan))
        if obstacle := _why_no_commands(plan):
            return [*steps, _said(f"There are no commands to paste. {obstacle}")]
        return [*steps, by_hand, *_commands_of(plan)]
    steps += [_caution(f"{names}: {reason}") for names, reason in grouped(plan.needs_choice)]
    steps.append(_caution(CHOOSE))
    if any(each.must_be_named for each in plan.needs_choice):
        return [*steps, _said(TOO_MANY_CHOICES)]
    branches = {each: plan_if(each) for each in Decision}
    possible = [_cautions(each) for each in branches.values() if each.steps]
    shared = [text for text in next(iter(possible), ()) if all(text in each for each in possible)]
    steps += [*map(_caution, shared), by_hand, _said(CHOOSE_BY_HAND)]
    for decision, branch in branches.items():
        lead = f"With CHOICE={decision}"
        if obstacle := _why_no_commands(branch):
            steps.append(_said(f"{lead} there are no commands. {obstacle}"))
            continue
        its_own = (text for text in _cautions(branch) if text not in shared)
        steps += [_caution(f"If you choose {decision}: {text}") for text in its_own]
        for step in _commands_of(branch):
            command = ONLY_IF.format(choice=decision, command=step["command"])
            steps.append({"text": f"{lead}: {step['text']}", "command": command})
    return steps


def grouped(choices: Iterable[Choice]) -> list[tuple[str, str]]:
    """The rows, with their operator, that are asked about for one reason."""
    groups: dict[tuple[str, str], list[Key]] = {}
    for choice in choices:
        groups.setdefault((choice.operator, choice.reason), []).append(choice.key)
    return [(f"{named(keys)} ({operator})", why) for (operator, why), keys in groups.items()]


def _why_no_commands(plan: Plan) -> str | None:
    if not plan.steps or plan.needs_choice:
        return plan.refused or CHOOSE
    return TOO_MANY_MARKS if len(plan.owed_marks) > MOST_MARKS_TO_PASTE else None


def _said(text: str) -> RecoveryStep:
    return {"text": text, "command": None}


def _caution(text: str) -> RecoveryStep:
    return {**_said(text), "is_caution": True}


def _cautions(plan: Plan) -> list[str]:
    is_on_latest = any(isinstance(each, Clear) and each.on_latest_version for each in plan.steps)
    return [*plan.cautions, *([MAY_CHANGE_CODE] if is_on_latest and not plan.changes_code else [])]


def _commands_of(plan: Plan) -> Iterator[RecoveryStep]:
    for group in _inseparable(plan.steps):
        commands = [command for step in group for command in _commands(plan, step)]
        yield {"text": " ".join(step.text for step in group), "command": " && ".join(commands)}


def _inseparable(steps: tuple[Step, ...]) -> Iterator[list[Step]]:
    """A command ends after a clear, unless that clear leaves a row to be marked back at once."""
    group: list[Step] = []
    for step, after in zip_longest(steps, steps[1:]):
        group.append(step)
        is_followed_up = isinstance(after, Unpause | CreateRows) or (
            isinstance(after, MarkRow) and after.is_owed
        )
        if after is None or (isinstance(step, Clear | Unpause) and not is_followed_up):
            yield group
            group = []


def _commands(plan: Plan, step: Step) -> list[str]:
    match step:
        case AwaitScheduler():
            return [f"sleep {SCHEDULER_LOOP_SECONDS}"]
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
