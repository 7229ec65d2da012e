"""Writes a run's losses as incidents, and brings stored ones up to date."""

from collections import Counter
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from ti_watchdog.incident import Confidence, Incident, Kind, Status, incident_id
from ti_watchdog.metadb.jobs import as_evidence
from ti_watchdog.timestamps import iso
from ti_watchdog.vanished.detect.judge import Loss
from ti_watchdog.vanished.evidence import (
    Impact,
    LastSeen,
    LossEvidence,
    LossIncident,
    Progress,
    RunFacts,
    TaskCounts,
)
from ti_watchdog.vanished.model import IN_FLIGHT, Key, Row, RunRef
from ti_watchdog.vanished.report.aftermath import HAS_RUN, Aftermath
from ti_watchdog.vanished.report.recovery import recovery_for
from ti_watchdog.vanished.terms import OUTCOME_WORDS, Outcome, Resolution
from ti_watchdog.words import counted

MOST_TASKS_NAMED = 50
MOST_EVENTS_SHOWN = 20
# A summary stands alone in a log or a message, so it says more of these two.
OUTCOME_IN_SUMMARY = OUTCOME_WORDS | {
    Outcome.STRANDED: f"{OUTCOME_WORDS[Outcome.STRANDED]} and holds a max_active_runs slot",
    Outcome.RECREATED: "its row has been created again",
}


def loss_id(run: RunRef, key: Key) -> str:
    iteration = (key.iteration,) if key.iteration else ()
    return incident_id(
        Kind.VANISHED, run.id, run.dag_id, run.run_id, key.task_id, key.map_index, *iteration
    )


def key_of(incident: LossIncident) -> Key:
    assert incident.task_id is not None
    assert incident.map_index is not None
    return Key(incident.task_id, incident.map_index, incident.evidence.get("iteration", 0))


def resolved(incident: LossIncident, resolution: Resolution) -> LossIncident:
    return replace(incident, status=Status.RESOLVED, resolution=resolution.value)


class IncidentWriter:
    def __init__(self, aftermath: Aftermath, now: datetime) -> None:
        self._aftermath = aftermath
        self._case = aftermath.case
        self._now = now
        self._progress_by_task: dict[tuple[str, bool], Progress] = {}

    def opened(self, loss: Loss) -> LossIncident:
        run, key = self._case.run.ref, loss.key
        incident: LossIncident = Incident(
            id=loss_id(run, key),
            kind=Kind.VANISHED,
            confidence=loss.confidence,
            detected_at=self._now,
            summary="",
            dag_id=run.dag_id,
            run_id=run.run_id,
            task_id=key.task_id,
            map_index=key.map_index,
            cause=loss.cause.value,
            group=run.group,
            evidence=self._evidence(loss),
        )
        return self.updated(incident)

    def updated(self, incident: LossIncident) -> LossIncident:
        """What was seen at the time stays; the run, the impact and the recovery move on."""
        key, outcome = key_of(incident), self._aftermath.outcome
        ran = self._aftermath.affected_by(key.task_id).ran_without_upstream
        return replace(
            incident,
            outcome=outcome.value,
            summary=_summary(incident, outcome, len(ran)),
            evidence={**incident.evidence, **self.progress(key)},
        )

    def row_back(self, incident: LossIncident) -> LossIncident:
        evidence: LossEvidence = {**incident.evidence, "run": self._run}
        if ran := self._ran_before_it(incident):
            evidence["warning"] = (
                f"The row is back, but {', '.join(ran)} ran without it and did not run again."
            )
        outcome = Outcome.RECREATED
        return replace(
            resolved(incident, Resolution.ROW_BACK),
            outcome=outcome.value,
            summary=_summary(incident, outcome),
            evidence=evidence,
        )

    def progress(self, key: Key) -> Progress:
        task = key.task_id, bool(key.iteration)
        if task not in self._progress_by_task:
            self._progress_by_task[task] = {
                "run": self._run,
                "impact": self._impact(key),
                "recovery": recovery_for(self._aftermath, self._aftermath._missing),
            }
        return self._progress_by_task[task]

    def _evidence(self, loss: Loss) -> LossEvidence:
        case, key = self._case, loss.key
        row = case.remembered(key)
        trigger_id = row.trigger_id if row else None
        progress = self.progress(key)
        seen: LossEvidence = {
            "witnesses": [witness.value for witness in loss.witnesses],
            "reasons": list(loss.reasons),
            "last_seen": self._last_seen(key),
            "trigger": {"id": trigger_id, "gone": trigger_id not in case.traces.surviving_triggers}
            if trigger_id
            else None,
            "task_counts": self._task_counts,
            "log_events": [
                {"at": iso(event.at), "event": event.name, "try_number": event.try_number}
                for event in case.events_of(key)[-MOST_EVENTS_SHOWN:]
            ],
            "jobs": as_evidence(case.jobs),
            "run": progress["run"],
            "impact": progress["impact"],
            "recovery": progress["recovery"],
        }
        return {"iteration": key.iteration, **seen} if key.iteration else seen

    @cached_property
    def _run(self) -> RunFacts:
        run = self._case.run
        return {
            "id": run.ref.id,
            "state": run.state,
            "run_type": run.run_type,
            "logical_date": iso(run.logical_date),
            "start_date": iso(run.start_date),
            "end_date": iso(run.end_date),
        }

    @cached_property
    def _task_counts(self) -> TaskCounts:
        before = None
        if recollection := self._case.recollection:
            before = Counter(
                row.state if key in recollection.in_flight else "not_in_flight"
                for key, row in recollection.rows.items()
            )
        return {
            "before": None if before is None else dict(sorted(before.items())),
            "before_total": None if before is None else before.total(),
            "after": self._aftermath.state_counts,
            "after_total": len(self._case.rows),
        }

    def _impact(self, key: Key) -> Impact:
        ran, stranded = self._aftermath.affected_by(key.task_id)
        can_never_end = self._aftermath.outcome is Outcome.STRANDED
        return {
            "ran_without_upstream": list(ran[:MOST_TASKS_NAMED]),
            "ran_without_upstream_total": len(ran),
            "stranded": list(stranded[:MOST_TASKS_NAMED]),
            "stranded_total": len(stranded),
            "can_never_end": can_never_end,
            "holds_max_active_runs_slot": can_never_end,
            "max_active_runs": self._case.dag.max_active_runs,
        }

    def _last_seen(self, key: Key) -> LastSeen | None:
        recollection, row = self._case.recollection, self._case.remembered(key)
        if not recollection or not row:
            return None
        # A row that is not in flight is read only with the keys, and may have run since.
        read_at = (
            recollection.seen_at if key in recollection.in_flight else recollection.keys_read_at
        )
        is_outdated = key not in recollection.in_flight and (
            row.state in IN_FLIGHT
            or any(
                read_at < event.at <= recollection.seen_at for event in self._case.events_of(key)
            )
        )
        return {
            "at": iso(recollection.seen_at),
            "state": None if is_outdated else row.state,
            "state_read_at": None if is_outdated else iso(read_at),
            "try_number": row.try_number,
        }

    def _ran_before_it(self, incident: LossIncident) -> list[str]:
        key = key_of(incident)
        row = self._case.rows.get(key)
        done_at = row and row.end_date
        earlier = incident.evidence["impact"]["ran_without_upstream"]

        def ran_too_early(child: Row) -> bool:
            if done_at is None:
                return child.state in HAS_RUN
            # A cleared row keeps its old start date until it runs again.
            has_started = child.state in HAS_RUN - {"scheduled", "queued"}
            return has_started and (child.start_date or done_at) < done_at

        return [
            task_id
            for task_id in sorted(
                {*earlier, *self._aftermath.affected_by(key.task_id).ran_without_upstream}
            )
            if any(map(ran_too_early, self._aftermath.rows_by_task.get(task_id, {}).values()))
        ][:MOST_TASKS_NAMED]


def _summary(incident: LossIncident, outcome: Outcome, tasks_ran: int = 0) -> str:
    verb = "vanished" if incident.confidence is Confidence.CONFIRMED else "may have vanished"
    ran = f", {counted(tasks_ran, 'downstream task')} ran anyway" if tasks_ran else ""
    return (
        f"Task {key_of(incident)} {verb} from run {incident.run_id} of {incident.dag_id}{ran}, "
        f"and {OUTCOME_IN_SUMMARY[outcome]}."
    )
