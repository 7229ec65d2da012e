"""Writes a run's losses as incidents, and brings stored ones up to date."""

from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property

from ti_watchdog.incident import (
    WORK_GONE_WRONG,
    Confidence,
    Incident,
    Kind,
    Status,
    Work,
    incident_id,
)
from ti_watchdog.metadb.dag_runs import IN_FLIGHT, RunRef
from ti_watchdog.metadb.jobs import as_evidence
from ti_watchdog.timestamps import iso
from ti_watchdog.vanished.detect.judge import Loss
from ti_watchdog.vanished.evidence import (
    OUTCOME_WORDS,
    WORK_WORDS,
    Impact,
    LastSeen,
    LossEvidence,
    LossIncident,
    Outcome,
    Recovery,
    Resolution,
    RunFacts,
    Stall,
    TaskCounts,
    key_of,
)
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.curl import shell_steps
from ti_watchdog.vanished.plan.planner import plan_run
from ti_watchdog.vanished.plan.steps import Decision, Decisions, Plan, ToMend
from ti_watchdog.vanished.report.aftermath import (
    MOST_NAMED,
    Aftermath,
    impact_of,
    no_impact,
    once_back,
    with_runs_started_earlier,
)
from ti_watchdog.vanished.report.work import Idleness, Works, WorkState, all_to_redo
from ti_watchdog.words import counted, listed

MOST_EVENTS_SHOWN = 20

MOST_RERUNS_NAMED = 50

ENDINGS: dict[str | None, str] = {
    Resolution.RUN_DELETED: "and the run was later deleted",
    Resolution.EXPIRED: "but nothing confirmed it",
    Resolution.EXPLAINED: "but an ordinary removal explained it",
}


def loss_id(run: RunRef, key: Key) -> str:
    iteration = (key.iteration,) if key.iteration else ()
    return incident_id(
        Kind.VANISHED, run.id, run.dag_id, run.run_id, key.task_id, key.map_index, *iteration
    )


def closed(incident: LossIncident, resolution: Resolution) -> LossIncident:
    """Resolved, with nothing left to follow or to do."""
    evidence = incident.evidence.copy()
    evidence.pop("work", None)
    evidence.pop("had_gone_wrong", None)
    evidence.pop("stall", None)
    evidence.pop("warning", None)
    evidence.pop("not_rerun", None)
    evidence.pop("not_rerun_total", None)
    evidence["recovery"] = _nothing_to_do(evidence["recovery"]["airflow_release"])
    return worded(
        replace(incident, status=Status.RESOLVED, resolution=resolution.value, evidence=evidence)
    )


class IncidentWriter:
    def __init__(
        self,
        aftermath: Aftermath,
        now: datetime,
        missing: Mapping[Key, bool],
        back: Mapping[Key, bool],
        stalled_after: timedelta = timedelta.max,
    ) -> None:
        """`missing` and `back` say of each row whether it lost only its record."""
        self._aftermath = aftermath
        self._case = aftermath.case
        self._now = now
        self._missing = missing
        self._back = back
        self._work_of = Works(self._case).of
        self._works = {key: self._work(key) for key in sorted(back)}
        self._impact_by_task: dict[str, Impact] = {}
        self._no_steps = _nothing_to_do(str(self._case.release))
        self.unsettled = sorted(key for key in back if self._works[key].work is not Work.DONE)
        idle = self._idle_since()
        left = {key: stalled_after - (self._case.now - since) for key, since in idle.items()}
        self._stalls = {key: self._stall(idle[key]) for key in idle if left[key] <= timedelta(0)}
        self.next_stall_in = min((left[key] for key in idle.keys() - self._stalls), default=None)
        """How long until more work has stalled, if nothing moves."""

    @cached_property
    def plan(self) -> Recovery:
        return recovery_for(self._aftermath, self._missing, self._works)

    def outcome(self, key: Key) -> Outcome:
        return Outcome.RECORD_ONLY if self._missing.get(key) else self._aftermath.outcome

    def progress(self) -> list[object]:
        """All that moves on with the run, as JSON values."""
        return [
            self._aftermath.outcome,
            self._run,
            self.plan,
            sorted(key for key, is_record_only in self._missing.items() if is_record_only),
            {name: self._impact(name) for name in sorted({key.task_id for key in self._missing})},
            [(key, self._works[key][:2]) for key in self.unsettled],
            self._aftermath.started_by({t for w in self._works.values() for t in w.not_rerun}),
            *self._stalls.items(),
        ]

    def opened(self, loss: Loss) -> LossIncident:
        incident = self._as_found(loss)
        if self._case.had_succeeded(loss.key):
            incident.evidence["had_finished"] = True
        elif self._case.may_have_succeeded(loss.key):
            incident.evidence["had_finished"] = None
        return self.updated(incident)

    def made_anew(self, loss: Loss) -> LossIncident:
        """No poll saw the run without this row, so the run's outcome says nothing about it."""
        return self.row_back(self._as_found(loss))

    def updated(self, incident: LossIncident) -> LossIncident:
        """What was seen at the time stays; the run, the impact and the recovery move on."""
        key = key_of(incident)
        outcome, evidence = self.outcome(key), incident.evidence.copy()
        evidence["run"] = self._run
        if outcome is Outcome.RECORD_ONLY:
            evidence["had_finished"] = True
            evidence["impact"], evidence["recovery"] = no_impact(self._case), self._no_steps
        else:
            impact = with_runs_started_earlier(self._impact(key.task_id), evidence["impact"])
            evidence["impact"], evidence["recovery"] = impact, self.plan
        return worded(replace(incident, outcome=outcome.value, evidence=evidence))

    def row_back(self, incident: LossIncident) -> LossIncident:
        key, was_undone = key_of(incident), incident.has_undone_work
        incident = replace(closed(incident, Resolution.ROW_BACK), outcome=Outcome.RECREATED.value)
        evidence = incident.evidence
        work, not_rerun, _ = self._works.get(key) or self._work(key)
        evidence["run"], evidence["work"] = self._run, work.value
        if key in self._stalls:
            evidence["work"], evidence["stall"] = Work.STALLED.value, self._stalls[key]
        elif was_undone and work is Work.RUNNING:
            evidence["had_gone_wrong"] = True
        evidence["impact"] = once_back(self._aftermath, evidence["impact"], not_rerun)
        if not_rerun:
            evidence["not_rerun"] = list(not_rerun[:MOST_NAMED])
            evidence["not_rerun_total"] = len(not_rerun)
        if self._has_gone_wrong(key):
            evidence["recovery"] = self.plan
        return worded(incident)

    def _work(self, key: Key) -> WorkState:
        return self._work_of(key, self._back.get(key, False))

    def _idle_since(self) -> dict[Key, datetime]:
        idleness = Idleness(self._case)
        return {
            key: since
            for key, state in self._works.items()
            if state.work is Work.RUNNING and (since := idleness.since(key, self._back[key]))
        }

    def _stall(self, since: datetime) -> Stall:
        return {"since": iso(since), "is_dag_paused": self._case.dag.is_paused}

    def _has_gone_wrong(self, key: Key) -> bool:
        return key in self._works and self._works[key].work in WORK_GONE_WRONG

    def _as_found(self, loss: Loss) -> LossIncident:
        run, key = self._case.run.ref, loss.key
        return Incident(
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

    def _evidence(self, loss: Loss) -> LossEvidence:
        case, key = self._case, loss.key
        row = case.remembered(key)
        trigger_id = row.trigger_id if row else None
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
            "run": self._run,
            "impact": no_impact(case),
            "recovery": self._no_steps,
        }
        if loss.possible_clean_up:
            seen["possible_db_clean"] = iso(loss.possible_clean_up)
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

    def _impact(self, task_id: str) -> Impact:
        if task_id not in self._impact_by_task:
            self._impact_by_task[task_id] = impact_of(self._aftermath, task_id)
        return self._impact_by_task[task_id]

    def _last_seen(self, key: Key) -> LastSeen | None:
        recollection, row = self._case.recollection, self._case.remembered(key)
        if not recollection or not row:
            return None
        read_at = recollection.read_at(key)
        is_outdated = key not in recollection.in_flight and (
            row.state in IN_FLIGHT
            or any(
                read_at < event.at <= recollection.seen_at for event in self._case.events_of(key)
            )
        )
        return {
            "at": iso(recollection.last_seen(key)),
            "state": None if is_outdated else row.state,
            "state_read_at": None if is_outdated else iso(read_at),
            "try_number": row.try_number,
        }


def _nothing_to_do(release: str) -> Recovery:
    return {"airflow_release": release, "steps": [], "reruns": [], "reruns_total": 0}


def damage_of(
    aftermath: Aftermath, lost: Set[Key], records: Set[Key], back: Mapping[Key, WorkState]
) -> ToMend:
    """`lost` rows are missing with their work undone, and `records` with their work done."""
    return ToMend(
        aftermath.case,
        lost,
        records,
        back={key for key, state in back.items() if state.work is not Work.DONE},
        to_redo=all_to_redo(back.values()),
        blocked=set(aftermath.stranded_by(*{key.task_id for key in lost})),
        is_stranded=aftermath.outcome is Outcome.STRANDED,
    )


def recovery_for(
    aftermath: Aftermath, missing: Mapping[Key, bool], back: Mapping[Key, WorkState]
) -> Recovery:
    """`missing` says of each row whether it lost only its record."""
    records = {key for key, is_record_only in missing.items() if is_record_only}
    damage = damage_of(aftermath, missing.keys() - records, records, back)
    plan = plan_run(damage)

    def plan_if(decision: Decision) -> Plan:
        answers = {(plan.run.dag_id, each.key.task_id): decision for each in plan.needs_choice}
        return plan_run(replace(damage, decisions=Decisions(answers=answers)))

    recovery: Recovery = {
        "airflow_release": str(plan.release),
        "steps": shell_steps(plan, plan_if),
        "reruns": [str(key) for key in plan.reruns[:MOST_RERUNS_NAMED]],
        "reruns_total": len(plan.reruns),
    }
    if plan.needs_choice:
        asked = plan.needs_choice[:MOST_RERUNS_NAMED]
        recovery["needs_choice"] = [str(each.key) for each in asked]
        recovery["needs_choice_total"] = len(plan.needs_choice)
    return recovery


def worded(incident: LossIncident) -> LossIncident:
    """With its sentences, each made from its other fields."""
    evidence = incident.evidence.copy()
    evidence.pop("warning", None)
    if "not_rerun" in evidence:
        names = listed(evidence["not_rerun"], evidence["not_rerun_total"])
        evidence["warning"] = f"The row is back, but {names} ran without it and did not run again."
    return replace(incident, summary=_summary(incident), evidence=evidence)


def _summary(incident: LossIncident) -> str:
    if incident.confidence is Confidence.CONFIRMED:
        verb = "vanished"
    else:
        verb = "seemed to have vanished" if incident.resolution else "may have vanished"
    where = f"run {incident.run_id} of {incident.dag_id}"
    if "possible_db_clean" in incident.evidence:
        where += " (perhaps through db clean)"
    return f"Task {key_of(incident)} {verb} from {where}{_sequel(incident)}."


def _sequel(incident: LossIncident) -> str:
    evidence, outcome = incident.evidence, Outcome(incident.outcome or Outcome.RUN_ACTIVE)
    if incident.resolution in ENDINGS:
        return f", {ENDINGS[incident.resolution]}"
    if outcome is Outcome.RECREATED:
        work = f"; {WORK_WORDS[Work(evidence['work'])]}" if "work" in evidence else ""
        return f", and its row was created again{work}"
    if outcome is Outcome.RECORD_ONLY:
        return f" after it had finished, so {OUTCOME_WORDS[outcome]}"
    if outcome is Outcome.SILENT_SUCCESS and evidence.get("had_finished", False) is None:
        return ", and the run succeeded; nothing shows whether the task had finished first"
    tasks_ran = evidence["impact"]["ran_without_upstream_total"]
    ran = f", {counted(tasks_ran, 'downstream task')} ran anyway" if tasks_ran else ""
    slot = " and holds a max_active_runs slot" if outcome is Outcome.STRANDED else ""
    return f"{ran}, and {OUTCOME_WORDS[outcome]}{slot}"
