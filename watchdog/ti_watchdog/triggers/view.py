"""What an orphaned trigger shows to a person."""

from collections.abc import Iterator

from ti_watchdog import words
from ti_watchdog.triggers.evidence import OrphanEvidence
from ti_watchdog.triggers.terms import CLEARED, OrphanCause
from ti_watchdog.view import Fact, IncidentView, Moment, job_facts, known

TERMS: dict[str, str] = {
    OrphanCause.DANGLING_TRIGGER_ID: "the task names a trigger that does not exist",
    OrphanCause.DEFERRED_WITHOUT_TRIGGER: "deferred with no trigger",
    OrphanCause.STALE_TRIGGER_ID: "no longer deferred, but still holds a trigger",
    OrphanCause.UNREFERENCED_TRIGGER: "nothing uses the trigger",
    OrphanCause.UNOWNED_TRIGGER: "no live triggerer runs the trigger",
    OrphanCause.OVERDUE_TIMEOUT: "deferred past its time-out",
}


class OrphanView(IncidentView[OrphanEvidence]):
    title = "Orphaned trigger"
    evidence_type = OrphanEvidence
    causes = tuple(OrphanCause)
    resolutions = (CLEARED,)
    terms = TERMS

    def facts(self) -> list[Fact]:
        found = self.evidence
        trigger, task = found["trigger"], found["task_instance"]
        return known(
            ("Trigger", found["trigger_id"]),
            ("Class", trigger and trigger["classpath"]),
            ("Triggerer", trigger and (trigger["triggerer_id"] or "none")),
            ("Queue", trigger and trigger["queue"]),
            ("Team", trigger and trigger["team_name"]),
            ("Task state", task and words.state(task["state"])),
            ("Reason", self.term(found["reason"])),
            ("Grace period", f"{found['grace_seconds']:g} s"),
            *job_facts(found["jobs"]),
        )

    def thing(self) -> str:
        trigger_id = self.evidence["trigger_id"]
        return f"trigger {trigger_id}" if trigger_id else super().thing()

    def moments(self) -> Iterator[Moment]:
        trigger, task = self.evidence["trigger"], self.evidence["task_instance"]
        yield trigger and trigger["created_at"], "The trigger was created"
        yield task and task["trigger_timeout"], "The time-out is due"
        yield self.evidence["first_seen_at"], "First seen in this condition"
