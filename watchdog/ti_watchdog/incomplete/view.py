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
    Obstacle.NO_RESULT: "was skipped, and so gave no result to expand over",
}
SEQUELS: dict[str | None, str] = {
    Resolution.MENDED: " The run no longer shows this.",
    Resolution.RUN_DELETED: " The run has since been deleted.",
}
OVER = "Take no step for this incident: it is over."
NAMED_IN_A_SENTENCE = 3

TRIED_ON = ("2.7.3", "2.11.2", "3.1.7", "3.3.1", "3.4.1")

NOT_NEEDED = "If the work is not needed, acknowledge this incident."
RAN_WITHOUT_IT = (
    "Tasks downstream, and other DAGs, may have gone ahead without this work. "
    "Run those again afterwards if they depend on it."
)
RUN_ANEW = (
    "delete the run, and trigger the DAG again for the same logical date. That runs every task "
    "again on today's code, so make sure first that this is safe, and copy the run's configuration."
)
CLEAR_DOWNSTREAM = "Wait until that is parsed, and clear the task and those downstream of it."
CLEAR_ON_LATEST = Remedy(
    "Clear one task of the run that is safe to repeat, with run_on_latest_version, now that the "
    "run has ended. Airflow then makes the missing row and runs it, all on the latest code. "
    "A plain clear does not.",
    ("3.3.1",),
)

# By the obstacle if there is one, and else by the cause. `tests/e2e/test_incomplete_runs.py`
# follows these steps. None names anything of the site's own, so an anonymized export keeps them.
ADVICE: dict[str, tuple[str | Remedy, ...]] = {
    Cause.TASK_REMOVED_UNFINISHED: (
        "The task, or this index of it, left the DAG while the run was active. If it had started "
        "work elsewhere, such as a job or a query, look at what became of that.",
        NOT_NEEDED,
        Remedy(
            "Otherwise put the task back into the DAG, wait until that is parsed, and clear the "
            "task. It starts from the beginning, and so does every other task that you put back, "
            "even one that had succeeded.",
            TRIED_ON,
        ),
        Remedy(
            "If the run is pinned to a bundle version, clear it with run_on_latest_version.", ()
        ),
        RAN_WITHOUT_IT,
    ),
    Cause.TASK_NEVER_RAN: (
        "The scheduler does not look at a run that has ended. This happens when a task is cleared "
        "without its run, when the run's state is set in SQL or in Python, and when a task becomes "
        "mapped during the run.",
        NOT_NEEDED,
        Remedy(
            "Otherwise clear the task, which queues the run again and repeats no other task. "
            "In the REST API, set reset_dag_runs to true and only_failed to false.",
            TRIED_ON,
        ),
        RAN_WITHOUT_IT,
    ),
    Cause.TASK_NEVER_CREATED: (
        "This happens when an active run is cleared onto a newer version of its DAG.",
        NOT_NEEDED,
        CLEAR_ON_LATEST,
        RAN_WITHOUT_IT,
    ),
    Cause.FAILED_WITHOUT_FAILED_TASK: (
        "The scheduler's log may call this a task deadlock. It is no deadlock of the database.",
        "Compare the task's trigger rule with the states upstream of it, and its start and end "
        "dates with the run's logical date.",
        Remedy(f"Mend the DAG. {CLEAR_DOWNSTREAM}", ()),
    ),
    Obstacle.OUTSIDE_ITS_DATES: (
        "Airflow makes no row for a task whose dates leave the run out, but has the tasks "
        "downstream wait for it.",
        Remedy(
            "If that task may run for this date, change its start_date or end_date to cover it. "
            "Wait until that is parsed, and clear the task that waited. Both then run.",
            TRIED_ON,
        ),
        Remedy(
            "If the run is pinned to a bundle version, clear it with run_on_latest_version.", ()
        ),
    ),
    Obstacle.NEVER_CREATED: (Remedy(CLEAR_ON_LATEST.text, ()),),
    Obstacle.NO_RESULT: (
        "The task's trigger rule lets it run after a skip, but Airflow cannot expand it then.",
        Remedy(
            f"Give it the trigger rule all_success, so that it is skipped too. {CLEAR_DOWNSTREAM}",
            ("2.7.3",),
        ),
    ),
    Obstacle.REMOVED: (
        "A mapped task has fewer indexes than at an earlier try, and some releases of Airflow "
        "count a removed one as not successful.",
        "Do not mark the removed index as successful: the task that waited would then read the "
        "result of its earlier try.",
        Remedy(f"Instead, {RUN_ANEW}", ("2.7.3", "2.11.2", "3.1.7")),
    ),
    Cause.DAG_VERSION_GONE: (
        "The scheduler passes the run by, and Airflow's API refuses to mark or clear it.",
        Remedy(
            f"If its work is needed, {RUN_ANEW} If Airflow refuses because the run is running, "
            "first set this one run's state to failed in the dag_run table.",
            ("3.1.7", "3.3.1"),
        ),
    ),
    Cause.DAG_GONE: (
        "Look at Airflow's import errors, and at whether the DAG's file is still deployed.",
        Remedy(
            "Mend the file or put it back. The run goes on by itself, and no task needs clearing.",
            TRIED_ON,
        ),
        Remedy(
            "If the DAG was taken away on purpose, mark the run as failed. Airflow 2 may pass over "
            "that request without an error, so there delete the run.",
            TRIED_ON,
        ),
    ),
}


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
            *self._obstruction_facts(),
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
        blocker = (obstruction := self.evidence["obstruction"]) and obstruction["blocker"]
        return list(map(str, ADVICE[blocker["obstacle"] if blocker else str(self.incident.cause)]))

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
            case Cause.TASK_NEVER_RAN if all(task["had_begun"] for task in tasks):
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
        if not (
            (obstruction := self.evidence["obstruction"]) and (blocker := obstruction["blocker"])
        ):
            return ""
        name = words.task_name(blocker["task_id"], blocker["map_index"])
        waiter = "it" if self.evidence["tasks_total"] == 1 else _name(self.evidence["tasks"][0])
        return f": {waiter} waited for {name}, which {OBSTACLES[blocker['obstacle']]}"

    def _obstruction_facts(self) -> Iterator[Fact]:
        if obstruction := self.evidence["obstruction"]:
            name = self.evidence["tasks"][0]["task_id"]
            yield "Trigger rule", f"{name} has {obstruction['trigger_rule']}"
            yield "Upstream of it", words.state_counts(obstruction["upstream_states"]) or "no row"


def _name(task: UndoneTask) -> str:
    """With its index, if only one row is concerned."""
    return words.task_name(task["task_id"], task["map_index"] if task["rows"] == 1 else None)


def _described(task: UndoneTask) -> str:
    rows = f"{task['rows']:,} rows" if task["rows"] > 1 else None
    state = words.state(task["state"]) if task["rows"] else "no row"
    return f"{_name(task)} ({words.joined(rows, state)})"
