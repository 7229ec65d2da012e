"""Sends the steps of a plan, and nothing beyond what a person was shown.

It asks Airflow first what a step would do, and reads the state back afterwards.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from http import HTTPStatus

from ti_watchdog.incident import Json
from ti_watchdog.metadb.dag_runs import ACTIVE_RUN, FINISHED, IN_FLIGHT, UNMAPPED, Run, RunRef
from ti_watchdog.recovery.api import AirflowApi, ApiUnusableError, RequestRefusedError
from ti_watchdog.recovery.damaged_run import Look
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.curl import Request, clear_request, request_of, row_path, run_path
from ti_watchdog.vanished.plan.steps import (
    Clear,
    ForgetState,
    MarkRow,
    MarkRun,
    Pause,
    Plan,
    Step,
    StepAside,
    Unpause,
    Why,
    Write,
    is_covered,
    named,
)
from ti_watchdog.words import moment

# The API and the database may round a time differently.
SAME_TIME_SECONDS = 0.01
LONGEST_NOTE = 1000
SHORTEST_ADDITION = 60


class StepError(Exception):
    """Airflow would do, or has done, something other than the step says."""


class Sender:
    def __init__(self, api: AirflowApi, plan: Plan) -> None:
        self._api, self._plan = api, plan

    def sees(self, run: Run) -> bool:
        """False if the database is a replica that lags, or belongs to another Airflow."""
        answer = self._run()
        return answer["state"] == run.state and _is_same(answer.get("start_date"), run.start_date)

    def rehearse(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Clear):
                request = clear_request(self._plan, step, dry_run=True)
                answer = self._answer(request, "task_instances")
                if more := _beyond_the_clear(self._plan, step, answer):
                    raise StepError(f"Airflow's dry run would also clear {more}")

    def send(self, step: Write) -> None:
        # Queueing an active run would only take its place among the active ones away.
        if step == MarkRun("queued") and self._run()["state"] in ACTIVE_RUN:
            return
        try:
            self._api.call(request_of(self._plan, step))
        except RequestRefusedError as error:
            match step, error.status:
                # Airflow 3 refuses to give a row the state that it has.
                case MarkRow() as mark, HTTPStatus.CONFLICT if self._has_taken(mark):
                    return
                case Unpause(), HTTPStatus.NOT_FOUND:
                    return  # The DAG has been deleted.
            raise

    def add_to_note(self, text: str, other: RunRef | None = None) -> bool:
        """False if the run's note has no room left. What it holds is kept, and never shown."""
        path = run_path(self._plan, other)
        existing = self._answer(Request("GET", path), "state").get("note") or ""
        start = f"{existing}\n\n" if existing else ""
        room = LONGEST_NOTE - len(start)
        if room < SHORTEST_ADDITION:
            return False
        note = start + (text if len(text) <= room else f"{text[: room - 3]}...")
        route = "/setNote" if self._plan.is_airflow_2 else "?update_mask=note"
        self._api.call(Request("PATCH", path + route, {"note": note}))
        return True

    def read_back(self, step: Write, before: Run) -> None:
        match step:
            case Clear(requeues=True) | MarkRun("queued"):
                now = self._run()
                if now["state"] not in ACTIVE_RUN and _is_same(
                    now.get("end_date"), before.end_date
                ):
                    raise StepError("Airflow did not start the run again")
            case MarkRun(state) if self._run()["state"] != state:
                raise StepError(f"Airflow did not mark the run {state}")
            case MarkRow(key, state) if not self._has_taken(step):
                raise StepError(f"Airflow did not mark {key} {state}")

    def _has_taken(self, step: MarkRow) -> bool:
        answer = self._answer(Request("GET", row_path(self._plan, step.key)), "state")
        return bool(answer["state"] == step.state)

    def _run(self) -> Json:
        return self._answer(Request("GET", run_path(self._plan)), "state")

    def _answer(self, request: Request, field: str) -> Json:
        answer = self._api.call(request)
        if field not in answer:
            raise ApiUnusableError(f"the answer to {request.method} {request.path} has no {field}")
        return answer


def beyond_what_was_shown(plan: Plan, shown: Plan) -> str | None:
    """How a plan from a later look does more, if it does."""
    announced = shown.announced
    repeats = {*shown.reruns, *shown.lost}
    more = {key for key in plan.announced if not is_covered(key, announced)}
    more |= {key for key in plan.reruns if not is_covered(key, repeats)}
    if more:
        return f"it would now run {named(more)} too"
    if plan.needs_choice:
        return f"it now needs a choice about {named([each.key for each in plan.needs_choice])}"
    for step in plan.steps:
        if isinstance(step, StepAside) and step not in shown.steps:
            return f"the run {step.run.run_id} would now have to make room for it"
    if plan.changes_code and not shown.changes_code:
        return "it would now move to a newer version of its DAG"
    for mark in (MarkRun("failed"), MarkRun("success")):
        if mark in plan.steps and mark not in shown.steps:
            return f"it would now have to be marked {mark.state}"
    return None


def _beyond_the_clear(plan: Plan, clear: Clear, dry_run: Json) -> str | None:
    """The rows that Airflow would clear and the step does not name, if there are any."""
    targets = set(clear.targets)
    unnamed = Counter(key.task_id for key in targets)
    more: set[str] = set()
    for row in dry_run["task_instances"]:
        key = Key(row["task_id"], row.get("map_index", UNMAPPED))
        if (row["dag_id"], row["dag_run_id"]) != plan.run.name:
            more.add(f"{key} in {row['dag_id']}, run {row['dag_run_id']}")
        elif is_covered(key, targets):
            continue
        elif "map_index" not in row and unnamed[key.task_id]:
            unnamed[key.task_id] -= 1  # Airflow 2 gives no index, so its rows can only be counted.
        elif "map_index" not in row and key.task_id in unnamed:
            more.add(f"more indexes of {key}")
        else:
            more.add(str(key))
    return named(more) if more else None


def was_overtaken(step: Write, planned: Look, now: Look, sent: Sequence[Write]) -> bool:
    """Whether someone else has acted since the plan was made, so the step could repeat work."""
    before, after = planned.case, now.case
    marked = {each.key for each in sent if isinstance(each, MarkRow)}
    is_first = all(isinstance(each, Pause | ForgetState) for each in sent)
    is_held = (before.dag.is_paused or Pause() in sent) and Unpause() not in sent
    is_elsewhere = (before.run.state, before.run.end_date) != (after.run.state, after.run.end_date)
    if is_first and (is_elsewhere or planned.lost != now.lost):
        return True
    match step:
        case Pause():
            return after.dag.is_paused
        case Unpause():
            return bool(now.damage.owed)
        case StepAside(run):
            rivals = after.surroundings.rivals or ()
            return not any(r.ref == run and r.is_running and not r.is_at_work for r in rivals)
        case MarkRow() if step.is_owed:
            return False
        case _ if is_held and not after.dag.is_paused:
            return True
        case Clear(nothing_runs=True) if after.run.is_active:
            return True
        case Clear(targets):
            changing = set(targets)
        case MarkRow(key):
            changing = {key}
        case _:
            return False
    is_at_work = any(
        row.state in IN_FLIGHT and is_covered(key, changing) for key, row in after.rows.items()
    )
    return is_at_work or any(
        key not in after.rows or after.rows[key][:3] != row[:3]
        for key, row in before.rows.items()
        if row.state in FINISHED and is_covered(key, changing) and key not in marked
    )


def _is_same(theirs: str | None, ours: datetime | None) -> bool:
    if theirs is None or ours is None:
        return theirs is None and ours is None
    return abs(as_utc(theirs) - ours).total_seconds() <= SAME_TIME_SECONDS


def recovery_note(plan: Plan, now: datetime) -> str:
    """For the run's note in Airflow, and whoever comes across it later."""
    marked = {why: [mark.key for mark in plan.owed_marks if mark.why is why] for why in Why}
    why = f"Airflow had lost the task instance of {named(plan.lost)}, which is being restored."
    parts = [
        f"ti-watchdog recover, {moment(now)} UTC:",
        why if plan.lost else "A task instance was lost, and its work is being finished.",
        MarkRun("failed") in plan.steps and "The run was marked failed only to start it again.",
        *(
            f"{label}: {named(keys)}."
            for label, keys in (
                ("Runs again", plan.reruns),
                ("Marked successful without running, by choice", marked[Why.IT_IS_DONE]),
                ("Cleared and marked back, and must not run", marked[Why.TO_PUT_IT_BACK]),
            )
            if keys
        ),
        Pause() in plan.steps
        and "If the DAG is still paused, run `ti-watchdog recover` again and let it unpause.",
    ]
    return " ".join(part for part in parts if part)


def step_aside_note(plan: Plan, now: datetime) -> str:
    return (
        f"ti-watchdog recover, {moment(now)} UTC: Queued again with its tasks untouched, so that "
        f"the run {plan.run.run_id}, which it waits for, can redo the work of a lost task instance."
    )
