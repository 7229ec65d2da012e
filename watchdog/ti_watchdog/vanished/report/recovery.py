"""The steps that bring a lost row's work back. The watchdog shows them and runs none."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from ti_watchdog.incident import Json
from ti_watchdog.vanished.evidence import Recovery, RecoveryStep
from ti_watchdog.vanished.model import FINISHED, NO_STATE, UNMAPPED, Key
from ti_watchdog.vanished.report.aftermath import HAS_RUN, Aftermath
from ti_watchdog.vanished.structure import descendants
from ti_watchdog.vanished.terms import Outcome

CURL = 'curl --fail-with-body -sS -X {method} "$AIRFLOW_URL"{path} -H "{authorization}"'
# Only with a body: Airflow 2 refuses an empty request that claims to be JSON.
CURL_BODY = " -H 'Content-Type: application/json' -d {body}"
SETUP_3 = "Set AIRFLOW_URL to the API server's address and AIRFLOW_TOKEN to an access token."
SETUP_2 = (
    "Set AIRFLOW_URL to the web server's address and AIRFLOW_TOKEN to base64 of USER:PASSWORD."
)
UNTIL_FOUND = "--retry 60 --retry-delay 2 --retry-all-errors"
ENDED = frozenset(FINISHED) - {"removed"}
MOST_RERUNS_NAMED = 50


@dataclass(slots=True)
class Plan:
    steps: list[RecoveryStep] = field(default_factory=list)
    reruns: set[str] = field(default_factory=set)

    def add(self, text: str, *commands: str) -> None:
        """Commands that must not be run apart share one step, and stop at the first failure."""
        self.steps.append({"text": text, "command": " && ".join(commands) or None})


def recovery_for(aftermath: Aftermath, key: Key) -> Recovery:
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
        self._rows = aftermath.rows_by_task
        self._tasks = self._case.structure.current.tasks if self._case.structure.current else {}
        self._key = key
        self._stranded = set(aftermath.affected_by(key.task_id).stranded)
        self._plan = Plan()

    def plan(self) -> Plan:
        siblings = self._rows.get(self._key.task_id)
        release = self._case.release.first
        self._plan.add(SETUP_2 if self._case.is_airflow_2 else SETUP_3)
        if self._key.iteration or not self._case.rows:
            self._start_a_new_run()
        elif siblings and self._key.map_index != UNMAPPED:
            self._clear_a_sibling(min(siblings, key=lambda k: (siblings[k].state not in ENDED, k)))
        elif release >= (3, 1, 0):
            self._clear_on_latest_version()
        elif release >= (3, 0, 0):
            self._change_the_dag()
        else:
            self._mark_a_task_again()
        return self._plan

    def _clear_a_sibling(self, sibling: Key) -> None:
        dependants = self._to_clear_below([sibling.task_id])
        self._plan.reruns = {str(sibling), *filter(self._repeats, dependants)}
        text = f"Clear {sibling}, which makes the scheduler create the missing indexes."
        if self._case.is_airflow_2:
            # This API clears no single index, but it can fail one and then clear what has failed.
            commands = [
                self._request(
                    "PATCH", self._row_path(sibling), {"dry_run": False, "new_state": "failed"}
                ),
                self._clear([sibling.task_id], only_failed=True),
            ]
        elif any(self._tasks[task_id].is_mapped for task_id in dependants):
            # In a mapped group a child would not wait for its own index while that is gone.
            commands = [self._clear([(sibling.task_id, sibling.map_index)])]
        else:
            also = " Clear the tasks downstream with it." if dependants else ""
            targets = [(sibling.task_id, sibling.map_index), *dependants]
            self._plan.add(text + also, self._clear(targets))
            return
        if dependants:
            text += " Once they are there, clear the tasks downstream."
            wait = f"{self._request('GET', self._row_path(self._key))} {UNTIL_FOUND}"
            commands += [wait, self._clear(dependants)]
        self._plan.add(text, *commands)

    def _clear_on_latest_version(self) -> None:
        dependants = self._to_clear_below(self._holes())
        targets = dependants or [self._cheapest_to_rerun()]
        self._plan.reruns = set(filter(self._repeats, targets))
        what = "the tasks downstream" if dependants else targets[0]
        text, first = f"Clear {what}", []
        # Only the clear of a finished run makes Airflow look for missing rows.
        if self._run.is_active and self._case.release.first < (3, 4, 1):
            if self._aftermath.outcome is Outcome.STRANDED:
                text = "The run cannot end, so mark it failed. Then clear its waiting tasks"
                first = [self._set_run_state("failed")]
                # Marking it skips them all.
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
            "Publish a changed DAG, and wait until Airflow shows its new version. "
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
        dependants = self._to_clear_below(self._holes())
        self._plan.reruns = set(filter(self._repeats, dependants))
        if dependants:
            self._plan.add("Clear the tasks downstream.", self._clear(dependants))
        else:
            self._plan.add("Queue the run again.", self._set_run_state("queued"))

    def _start_a_new_run(self) -> None:
        self._plan.reruns = {*self._tasks, *self._rows}
        self._plan.add(
            "Note the run's logical date and configuration, then delete it.",
            self._request("DELETE", self._run_path()),
        )
        self._plan.add("Trigger the DAG with that date and configuration. Every task runs again.")

    def _holes(self) -> list[str]:
        """Airflow creates a row for every task that has none, not only for this one."""
        return [
            task_id
            for task_id, task in self._tasks.items()
            if task_id not in self._rows and task.runs_on(self._run.logical_date)
        ]

    def _to_clear_below(self, task_ids: list[str]) -> list[str]:
        """The tasks downstream that ran or were skipped. Those that wait go on by themselves."""
        below = descendants(self._tasks, task_ids)
        return sorted(task for task in below if task in self._rows and not self._waits(task))

    def _may_yet_run(self, task_id: str) -> bool:
        """Between now and the moment that someone runs the commands."""
        return self._aftermath.outcome is Outcome.RUN_ACTIVE and task_id not in self._stranded

    def _states(self, task_id: str) -> set[str]:
        return {row.state for row in self._rows[task_id].values()}

    def _waits(self, task_id: str) -> bool:
        return self._states(task_id) == {NO_STATE} and not self._may_yet_run(task_id)

    def _repeats(self, task_id: str) -> bool:
        return bool(self._states(task_id) & HAS_RUN) or self._may_yet_run(task_id)

    def _cheapest_to_rerun(self) -> str:
        """A task that never ran, else one that has ended and has few rows, a parent for choice."""
        lost = self._tasks.get(self._key.task_id)
        parents = set(lost.upstream if lost else ())

        def cost(task_id: str) -> tuple[bool, bool, bool, int, bool, str]:
            return (
                task_id not in self._tasks,
                not self._waits(task_id),
                not self._states(task_id).issubset(ENDED),
                len(self._rows[task_id]),
                task_id not in parents,
                task_id,
            )

        return min(self._rows, key=cost)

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

    def _row_path(self, key: Key) -> str:
        return f"{self._run_path()}/taskInstances/{quote(key.task_id, safe='')}/{key.map_index}"

    def _request(self, method: str, resource: str, body: Json | None = None) -> str:
        api, scheme = ("v1", "Basic") if self._case.is_airflow_2 else ("v2", "Bearer")
        path = f"/api/{api}/dags/{quote(self._run.ref.dag_id, safe='')}/{resource}"
        command = CURL.format(
            method=method,
            path=shlex.quote(path),
            authorization=f"Authorization: {scheme} $AIRFLOW_TOKEN",
        )
        return command + (CURL_BODY.format(body=shlex.quote(json.dumps(body))) if body else "")
