"""What an incomplete run shows to a person, and what to do about each cause.

Its evidence may be looked at days later, so each sentence about the run is in the past.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ti_watchdog import words
from ti_watchdog.incident import Incident, Status
from ti_watchdog.incomplete.evidence import (
    Cause,
    IncompleteEvidence,
    Obstacle,
    Resolution,
    UndoneTask,
)
from ti_watchdog.view import Fact, IncidentView, Moment, Remedy, known

TERMS: dict[str, str] = {
    Cause.TASK_REMOVED_UNFINISHED: "green, but a task was removed before it had finished",
    Cause.TASK_NEVER_RAN: "green, but a task never ran",
    Cause.TASK_NEVER_CREATED: "green, but a task never got a row",
    Cause.FAILED_WITHOUT_FAILED_TASK: "failed because a task could never start",
    Cause.DAG_VERSION_GONE: "held up because its DAG version is gone",
    Cause.DAG_GONE: "held up because its DAG is no longer parsed",
    Resolution.MENDED: "the run no longer shows it",
    Resolution.RUN_DELETED: "the run was deleted",
}
BEFORE_REMOVAL: dict[str | None, str] = {
    "up_for_retry": "while it was waiting for a retry",
    "failed": "after it had failed",
}
OBSTACLES: dict[str, str] = {
    Obstacle.REMOVED: "was marked removed",
    Obstacle.OUTSIDE_ITS_DATES: "got no row, as the run is outside its start and end dates",
    Obstacle.NEVER_CREATED: "never got a row",
}
SEQUELS: dict[str | None, str] = {
    Resolution.MENDED: " The run no longer shows this.",
    Resolution.RUN_DELETED: " The run has since been deleted.",
}
OVER = "Take no step for this incident: it is over."
NAMED_IN_A_SENTENCE = 3

TRIED_ON = ("2.11.2", "3.1.7", "3.3.1", "3.4.1")

ADVICE: dict[str, tuple[str | Remedy, ...]] = {}


class IncompleteView(IncidentView[IncompleteEvidence]):
    title = "Incomplete run"
    check = "incomplete"
    evidence_type = IncompleteEvidence
    causes = tuple(Cause)
    resolutions = tuple(Resolution)
    terms = TERMS
    has_task_page = False  # The task may have no row, or have left the DAG.

    def facts(self) -> list[Fact]:
        found = self.evidence
        dag, unnamed = found["dag"], found["tasks_total"] - len(found["tasks"])
        return known(
            ("Run state", found["run"]["state"]),
            ("Its rows", words.state_counts(found["states"]) or "none"),
            *(("Not done", _described(task)) for task in found["tasks"]),
            ("Not done", unnamed and f"and {words.counted(unnamed, 'more task')}"),
            *self._deadlock_facts(),
            (
                "DAG last parsed",
                dag and (words.moment_in_utc(dag["last_parsed_at"]) or "not known"),
            ),
            ("Import error", dag and ("yes" if dag["has_import_errors"] else "no")),
            ("Airflow", found["airflow_release"]),
        )

    def reworded(self) -> Incident:
        evidence = {**self.evidence, "advice": self.advice()}
        return replace(self.incident, summary=self.summary(), evidence=evidence)

    def summary(self) -> str:
        incident = self.incident
        sequel = SEQUELS.get(incident.resolution, "")
        return f"Run {incident.run_id} of {incident.dag_id} {self._finding()}.{sequel}"

    def is_warning(self) -> bool:
        return self.incident.status is Status.OPEN

    def group_summary(self, count: int) -> str:
        cause = self.incident.cause
        return f"{words.counted(count, self.title.lower())}: {self.term(cause).lower()} ({cause})."

    def group_facts(self, some: Sequence[Incident], count: int) -> list[Fact]:
        names = [f"{each.dag_id} / {each.run_id}" for each in some[:NAMED_IN_A_SENTENCE]]
        return [("Runs", words.listed(names, count))] if count > 1 else []

    def advice(self) -> list[str]:
        """Made anew, so that it follows what is known of Airflow today."""
        if self.incident.status is Status.RESOLVED:
            return [OVER]
        blocker = (deadlocked := self.evidence["deadlocked"]) and deadlocked["blocker"]
        return list(
            map(str, ADVICE.get(blocker["obstacle"] if blocker else str(self.incident.cause), ()))
        )

    def moments(self) -> Iterator[Moment]:
        run, dag = self.evidence["run"], self.evidence["dag"]
        yield run["queued_at"], "The run was queued"
        yield run["start_date"], "The run started"
        for task in self.evidence["tasks"][:NAMED_IN_A_SENTENCE]:
            yield task["started_at"], f"Task {_name(task)} last started"
        yield dag and dag["last_parsed_at"], "The DAG was last parsed"
        yield (
            run["end_date"],
            "The run succeeded" if run["state"] == "success" else "The run failed",
        )

    def airflow_release(self) -> str:
        return self.evidence["airflow_release"]

    def _finding(self) -> str:
        found = self.evidence
        tasks, total = found["tasks"], found["tasks_total"]
        names = list(map(_name, tasks[:NAMED_IN_A_SENTENCE]))
        which = f"{words.plural(total, 'task')} {words.listed(names, total)}"
        was, never = "was" if total == 1 else "were", "could never"
        never += " start" if found["run"]["state"] == "queued" else " end"
        match self.incident.cause:
            case Cause.TASK_REMOVED_UNFINISHED:
                when = BEFORE_REMOVAL.get(tasks[0]["state"], "after it had begun")
                when = when if total == 1 else "before they had finished"
                return f"succeeded although {which} {was} marked removed {when}"
            case Cause.TASK_NEVER_RAN if all(task["started_at"] for task in tasks):
                return f"is green although {which} {was} left waiting to run again"
            case Cause.TASK_NEVER_RAN:
                return f"succeeded although {which} never ran and {was} not skipped"
            case Cause.TASK_NEVER_CREATED:
                return f"succeeded without {which} of its DAG version, for which no row was made"
            case Cause.FAILED_WITHOUT_FAILED_TASK:
                return f"failed with no failed task, because {which} could never start{self._why()}"
            case Cause.DAG_VERSION_GONE:
                return f"{never}, because it was pinned to a DAG version that is gone"
        why = (
            ": its file had an import error"
            if found["dag"] and found["dag"]["has_import_errors"]
            else ""
        )
        return f"{never}, because its DAG was no longer parsed{why}"

    def _why(self) -> str:
        if not ((deadlocked := self.evidence["deadlocked"]) and (blocker := deadlocked["blocker"])):
            return ""
        name = words.task_name(blocker["task_id"], blocker["map_index"])
        waiter = "it" if self.evidence["tasks_total"] == 1 else _name(self.evidence["tasks"][0])
        return f": {waiter} waited for {name}, which {OBSTACLES[blocker['obstacle']]}"

    def _deadlock_facts(self) -> Iterator[Fact]:
        if deadlocked := self.evidence["deadlocked"]:
            name = self.evidence["tasks"][0]["task_id"]
            yield "Trigger rule", f"{name} has {deadlocked['trigger_rule']}"
            yield "Upstream of it", words.state_counts(deadlocked["upstream_states"]) or "no row"


def _name(task: UndoneTask) -> str:
    """With its index, if only one row is concerned."""
    return words.task_name(task["task_id"], task["map_index"] if task["rows"] == 1 else None)


def _described(task: UndoneTask) -> str:
    rows = f"{task['rows']:,} rows" if task["rows"] > 1 else None
    state = words.state(task["state"]) if task["rows"] else "no row"
    return f"{_name(task)} ({words.joined(rows, state)})"
