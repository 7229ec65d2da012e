"""What a lost task instance shows to a person."""

from collections.abc import Iterator, Mapping, Sequence

from ti_watchdog import words
from ti_watchdog.incident import Incident, Status
from ti_watchdog.vanished.evidence import LossEvidence
from ti_watchdog.vanished.terms import OUTCOME_WORDS, Cause, Outcome, Resolution
from ti_watchdog.view import Fact, IncidentView, Moment, Step, job_facts, known

NAMES_IN_A_MESSAGE = 6
TERMS: dict[str, str] = {
    Cause.TRIGGER_CASCADE: "deleted along with its trigger",
    Cause.DB_CLEAN_CASCADE: "deleted along with its trigger by db clean",
    **{outcome.value: text for outcome, text in OUTCOME_WORDS.items()},
    Resolution.ROW_BACK: OUTCOME_WORDS[Outcome.RECREATED],
    Resolution.RUN_DELETED: "the run was deleted",
}


class LossView(IncidentView[LossEvidence]):
    title = "Lost task instance"
    evidence_type = LossEvidence
    causes = tuple(Cause)
    outcomes = tuple(Outcome)
    resolutions = tuple(Resolution)
    terms = TERMS
    detection = "The row was found missing"
    others_in_group = "of this run"
    has_task_page = False

    def facts(self) -> list[Fact]:
        found = self.evidence
        trigger, run, counts = found["trigger"], found["run"], found["task_counts"]
        fate = "gone too" if trigger and trigger["gone"] else "still there"
        return known(
            ("Witnesses", ", ".join(found["witnesses"])),
            *(("Reason", reason) for reason in found["reasons"]),
            ("Trigger", trigger and f"{trigger['id']}, {fate}"),
            ("Run state", words.joined(run["state"], run["run_type"])),
            ("Rows before", _rows(counts["before_total"], counts["before"])),
            ("Rows after", _rows(counts["after_total"], counts["after"])),
            *job_facts(found["jobs"]),
            ("Airflow", self.airflow_release()),
        )

    def group_summary(self, count: int) -> str:
        what = words.counted(count, self.title.lower())
        return f"{what} in {self.incident.dag_id}, run {self.incident.run_id}."

    def group_facts(self, some: Sequence[Incident], count: int) -> list[Fact]:
        if self.incident.status is not Status.OPEN:
            return []
        tasks = [words.task_name(each.task_id, each.map_index) for each in some]
        return [("Tasks", words.listed(tasks, count)), *self.impact(NAMES_IN_A_MESSAGE)]

    def identity(self) -> list[Fact]:
        return super().identity() + known(("Loop pass", self.evidence.get("iteration")))

    def impact(self, most_names: int | None = None) -> list[Fact]:
        impact = self.evidence["impact"]
        ran, stranded = impact["ran_without_upstream"], impact["stranded"]
        return super().impact() + known(
            ("Warning", self.evidence.get("warning")),
            (
                "Ran without it",
                words.listed(ran[:most_names], impact["ran_without_upstream_total"]),
            ),
            ("Left waiting", words.listed(stranded[:most_names], impact["stranded_total"])),
            ("The run", impact["can_never_end"] and "can never end by itself"),
            ("Later runs", impact["holds_max_active_runs_slot"] and "lose a max_active_runs slot"),
        )

    def moments(self) -> Iterator[Moment]:
        run = self.evidence["run"]
        yield run["start_date"], "The run started"
        for entry in self.evidence["log_events"]:
            yield entry["at"], f"Airflow logged {entry['event']}{_try(entry['try_number'])}"
        if seen := self.evidence["last_seen"]:
            state = f", {words.state(seen['state'])}" if seen["state"] else ""
            yield seen["at"], f"The row was last seen{state}{_try(seen['try_number'])}"
        yield run["end_date"], f"The run ended: {run['state']}"

    def steps(self) -> list[Step]:
        return [Step(step["text"], step["command"]) for step in self.evidence["recovery"]["steps"]]

    def reruns(self) -> list[Fact]:
        recovery = self.evidence["recovery"]
        return known(("Runs again", words.listed(recovery["reruns"], recovery["reruns_total"])))

    def airflow_release(self) -> str:
        return self.evidence["recovery"]["airflow_release"]


def _rows(total: object, by_state: Mapping[str, int] | None) -> str | None:
    states = words.state_counts(by_state or {})
    return None if total is None else f"{total or 0:,}" + (f" ({states})" if states else "")


def _try(number: int | None) -> str:
    return f" (try {number})" if number else ""
