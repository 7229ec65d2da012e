"""Sends one step of a plan: asks Airflow first what it would do, and reads the state back."""

from collections.abc import Iterable
from datetime import datetime
from http import HTTPStatus

from ti_watchdog.incident import Json
from ti_watchdog.recovery.api import AirflowApi, ApiUnusableError, RequestRefusedError
from ti_watchdog.recovery.consent import beyond_the_clear
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.model import ACTIVE_RUN, Run, RunRef
from ti_watchdog.vanished.plan.requests import (
    Request,
    clear_request,
    request_of,
    row_path,
    run_path,
)
from ti_watchdog.vanished.plan.steps import Clear, MarkRow, MarkRun, Plan, Step, Unpause, Write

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
                if more := beyond_the_clear(self._plan, step, answer):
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


def _is_same(theirs: str | None, ours: datetime | None) -> bool:
    if theirs is None or ours is None:
        return theirs is None and ours is None
    return abs(as_utc(theirs) - ours).total_seconds() <= SAME_TIME_SECONDS
