"""The steps that bring a lost row's work back. The watchdog shows them and runs none."""

import json
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from ti_watchdog.incident import Json
from ti_watchdog.vanished.model import FINISHED, UNMAPPED, Key
from ti_watchdog.vanished.report.aftermath import HAS_RUN, Aftermath
from ti_watchdog.vanished.terms import Outcome

CURL = (
    'curl --fail-with-body -sS -X {method} "$AIRFLOW_URL"{path} '
    "-H \"{authorization}\" -H 'Content-Type: application/json'"
)
SETUP_3 = "Set AIRFLOW_URL to the API server's address and AIRFLOW_TOKEN to an access token."
SETUP_2 = (
    "Set AIRFLOW_URL to the web server's address and AIRFLOW_TOKEN to base64 of USER:PASSWORD."
)
MOST_RERUNS_NAMED = 50


@dataclass(slots=True)
class Plan:
    steps: list[Json] = field(default_factory=list)
    reruns: set[str] = field(default_factory=set)

    def add(self, text: str, *commands: str) -> None:
        """Commands that must not be run apart share one step, and stop at the first failure."""
        self.steps.append({"text": text, "command": " && ".join(commands) or None})


def recovery_for(aftermath: Aftermath, key: Key) -> Json:
    """The same for every lost index of one task."""
    planner = _Planner(aftermath, key)
    plan = planner.plan()
    return {
        "airflow_release": str(aftermath.case.release),
        "steps": plan.steps,
        "reruns": sorted(plan.reruns)[:MOST_RERUNS_NAMED],
        "reruns_total": len(plan.reruns),
    }


class _Planner:
    def __init__(self, aftermath: Aftermath, key: Key) -> None:
        self._aftermath = aftermath
        self._case = aftermath.case
        self._run = aftermath.case.run
        self._key = key
        self._plan = Plan()
        ran_without, stranded = aftermath.impact(key.task_id)
        self._stranded = set(stranded)
        self._dependants = self._find_dependants(set(ran_without))

    def plan(self) -> Plan:
        siblings = self._aftermath.rows_by_task.get(self._key.task_id)
        release = self._case.release.first
        self._plan.add(SETUP_2 if self._case.is_airflow_2 else SETUP_3)
        if self._key.iteration or not self._case.rows:
            self._start_a_new_run()
        elif siblings and self._key.map_index != UNMAPPED:
            self._clear_a_sibling(
                min(siblings, key=lambda k: (siblings[k].state not in FINISHED, k))
            )
        elif release >= (3, 1, 0):
            self._clear_on_latest_version()
        elif release >= (3, 0, 0):
            self._change_the_dag()
        else:
            self._mark_a_task_again()
        return self._plan

    def _clear_a_sibling(self, sibling: Key) -> None:
        self._plan.reruns = {str(sibling), *self._that_repeat(self._dependants)}
        also = " and the tasks downstream" if self._dependants else ""
        text = f"Clear {sibling}{also}. The scheduler then creates the missing indexes."
        if not self._case.is_airflow_2:
            targets = [(sibling.task_id, sibling.map_index), *self._dependants]
            self._plan.add(text, self._clear(targets))
            return
        # This API clears no single index, but it can fail one and then clear what has failed.
        row = f"taskInstances/{quote(sibling.task_id, safe='')}/{sibling.map_index}"
        fail = {"dry_run": False, "new_state": "failed"}
        self._plan.add(
            text,
            *([self._clear(self._dependants, reset_dag_runs=False)] if self._dependants else []),
            self._request("PATCH", f"{self._run_path()}/{row}", fail),
            self._clear([sibling.task_id], only_failed=True),
        )

    def _clear_on_latest_version(self) -> None:
        targets = self._dependants or [self._cheapest_to_rerun()]
        self._plan.reruns = self._that_repeat(targets)
        what = "the tasks downstream" if self._dependants else targets[0]
        text = f"Clear {what}"
        first = []
        # Only the clear of a finished run makes Airflow look for missing rows.
        if self._run.is_active and self._case.release.first < (3, 4, 1):
            if self._aftermath.outcome is Outcome.STRANDED:
                text = "The run cannot end, so mark it failed. Then clear its waiting tasks"
                first = [self._set_run_state("failed")]
                # Marking it skips them all, also those that wait for another lost row.
                targets = sorted({*targets, *self._unfinished_tasks()})
            else:
                text = f"Wait for the run to end, which the command does. Then clear {what}"
                wait = self._request("GET", f"{self._run_path()}/wait?interval=5")
                first = [f"{wait} -o /dev/null"]
        self._plan.add(
            f"{text} on the DAG's latest version, which creates the missing row. "
            "The run moves to the latest code.",
            *first,
            self._clear(targets, run_on_latest_version=True),
        )

    def _change_the_dag(self) -> None:
        self._plan.add(
            "Publish a changed DAG, so that Airflow makes a new version. "
            "With a versioned bundle this does not help: start a new run instead."
        )
        self._requeue()

    def _mark_a_task_again(self) -> None:
        done = [key for key, row in self._case.rows.items() if row.state == "success"]
        unmapped = sorted(key.task_id for key in done if key.map_index == UNMAPPED)
        if not unmapped:
            self._start_a_new_run()
            return
        body = {
            "dry_run": False,
            "dag_run_id": self._run.ref.run_id,
            "task_id": unmapped[0],
            "new_state": "success",
            **{f"include_{side}": False for side in ("upstream", "downstream", "future", "past")},
        }
        self._plan.add(
            f"Mark {unmapped[0]} as successful once more. That creates the missing row.",
            self._request("POST", "updateTaskInstancesState", body),
        )
        self._requeue()

    def _requeue(self) -> None:
        self._plan.reruns = self._that_repeat(self._dependants)
        if self._dependants:
            self._plan.add("Clear the tasks downstream.", self._clear(self._dependants))
        else:
            self._plan.add("Queue the run again.", self._set_run_state("queued"))

    def _start_a_new_run(self) -> None:
        structure = self._case.structure.current
        self._plan.reruns = {*(structure.tasks if structure else ()), *self._aftermath.rows_by_task}
        self._plan.add(
            "Note the run's logical date and configuration, then delete it.",
            self._request("DELETE", self._run_path()),
        )
        self._plan.add("Trigger the DAG with that date and configuration. Every task runs again.")

    def _find_dependants(self, ran_without: set[str]) -> list[str]:
        """The tasks downstream, whether they wait, were skipped or ran without the lost row."""
        reached: set[str] = set()
        pending = [self._key.task_id]
        while pending:
            task = self._case.task(pending.pop())
            children = set(task.downstream if task else ()) - reached
            reached |= children
            pending += children
        return sorted(
            task_id
            for task_id in reached & self._aftermath.rows_by_task.keys()
            if task_id in ran_without or not self._has_run(task_id)
        )

    def _that_repeat(self, task_ids: Iterable[str]) -> set[str]:
        """Those that have run, or in an active run may have by the time they are cleared."""
        is_moving = self._aftermath.outcome is Outcome.RUN_ACTIVE
        return {t for t in task_ids if self._has_run(t) or (is_moving and t not in self._stranded)}

    def _has_run(self, task_id: str) -> bool:
        return any(row.state in HAS_RUN for row in self._aftermath.rows_by_task[task_id].values())

    def _cheapest_to_rerun(self) -> str:
        """A task that never ran, else the one with the fewest rows, a parent for choice."""
        lost = self._case.task(self._key.task_id)

        def cost(task_id: str) -> tuple[bool, bool, int, bool, str]:
            task, rows = self._case.task(task_id), self._aftermath.rows_by_task[task_id]
            is_parent = bool(lost and task_id in lost.upstream)
            return (
                task is None,
                bool(self._that_repeat([task_id])),
                len(rows),
                not is_parent,
                task_id,
            )

        return min(self._aftermath.rows_by_task, key=cost)

    def _unfinished_tasks(self) -> set[str]:
        return {key.task_id for key, row in self._case.rows.items() if row.state not in FINISHED}

    def _clear(self, targets: Sequence[object], **options: bool) -> str:
        body = {
            "dry_run": False,
            "dag_run_id": self._run.ref.run_id,
            "task_ids": targets,
            "only_failed": False,
            "reset_dag_runs": True,
            **options,
        }
        return self._request("POST", "clearTaskInstances", body)

    def _set_run_state(self, state: str) -> str:
        return self._request("PATCH", self._run_path(), {"state": state})

    def _run_path(self) -> str:
        return f"dagRuns/{quote(self._run.ref.run_id, safe='')}"

    def _request(self, method: str, resource: str, body: Json | None = None) -> str:
        api, scheme = ("v1", "Basic") if self._case.is_airflow_2 else ("v2", "Bearer")
        path = f"/api/{api}/dags/{quote(self._run.ref.dag_id, safe='')}/{resource}"
        command = CURL.format(
            method=method,
            path=shlex.quote(path),
            authorization=f"Authorization: {scheme} $AIRFLOW_TOKEN",
        )
        return command if body is None else f"{command} -d {shlex.quote(json.dumps(body))}"
