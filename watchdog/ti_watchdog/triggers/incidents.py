"""Writes orphans as incidents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from ti_watchdog.config.settings import TriggerSettings
from ti_watchdog.incident import Confidence, Incident, Kind, Status, incident_id
from ti_watchdog.metadb.jobs import USUAL_HEARTBEAT_LIMIT, as_evidence
from ti_watchdog.metadb.source import Snapshot
from ti_watchdog.timestamps import iso, utc_now
from ti_watchdog.triggers.detector import Orphan
from ti_watchdog.triggers.evidence import OrphanEvidence, StallFacts, TriggererFacts, TriggerFacts
from ti_watchdog.triggers.model import (
    CLEARED,
    OrphanCause,
    Stall,
    Survey,
    TaskRow,
    TriggerDetails,
    Triggerer,
)
from ti_watchdog.triggers.queries import last_triggerers, rows_holding, trigger_details
from ti_watchdog.triggers.view import OrphanView

LATE_TASKS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class DetailedOrphan:
    orphan: Orphan
    row: TaskRow | None
    details: TriggerDetails | None
    last_triggerer: Triggerer | None

    @property
    def owner(self) -> Triggerer | None:
        if self.orphan.stall:
            return self.orphan.stall.triggerer
        return self.details.owner if self.details else None

    def since(self, heartbeat_limit: timedelta | None) -> datetime | None:
        """A moment since which the database shows it to have been so."""
        cause, details = self.orphan.cause, self.details
        if self.orphan.watcher:
            return self.orphan.watcher.missing_since
        if self.orphan.row:
            row = self.orphan.row
            return row.trigger_timeout if cause is OrphanCause.OVERDUE_TIMEOUT else row.updated_at
        if cause is OrphanCause.UNREFERENCED_TRIGGER or details is None:
            return None  # However old it is, it may have fired a moment ago.
        if (owner := details.owner) is None:
            return details.created_at
        silent_at = owner.heartbeat and owner.heartbeat + (heartbeat_limit or USUAL_HEARTBEAT_LIMIT)
        owner_gone_at = min(filter(None, (silent_at, owner.ended_at)), default=None)
        return max(details.created_at, owner_gone_at or details.created_at)


def orphan_id(orphan: Orphan) -> str:
    return incident_id(Kind.ORPHANED, *orphan.identity)


def grace_of(orphan: Orphan, settings: TriggerSettings) -> timedelta:
    grace: timedelta = getattr(settings.grace, orphan.cause.value)
    return grace


def with_details(snapshot: Snapshot, orphans: Sequence[Orphan]) -> list[DetailedOrphan]:
    ids = {orphan.trigger_id for orphan in orphans if orphan.trigger_id}
    details = trigger_details(snapshot, ids) if ids else {}
    holders = rows_holding(snapshot, ids) if ids else {}
    last = next(iter(last_triggerers(snapshot, 1)), None)
    return [
        DetailedOrphan(
            each, each.row or holders.get(each.trigger_id), details.get(each.trigger_id or 0), last
        )
        for each in orphans
    ]


def orphan_incident(
    detailed: DetailedOrphan,
    survey: Survey,
    settings: TriggerSettings,
    first_seen_at: datetime,
    has_outlasted_grace: bool = True,
) -> Incident:
    orphan, row = detailed.orphan, detailed.row
    reason = orphan.reason.value if orphan.reason else None
    evidence: OrphanEvidence = {
        "trigger_id": orphan.trigger_id,
        "trigger": _trigger_facts(detailed, survey),
        "task_instance": row and {"state": row.state, "trigger_timeout": iso(row.trigger_timeout)},
        "first_seen_at": iso(first_seen_at),
        "seen_at": iso(survey.now),
        "grace_seconds": grace_of(orphan, settings).total_seconds(),
        "reason": reason,
        "jobs": as_evidence(survey.jobs),
        "triggerer": _triggerer_facts(detailed),
    }
    if orphan.stall:
        evidence["stall"] = _stall_facts(orphan.stall)
    if watcher := orphan.watcher:
        evidence["watcher"] = {
            "asset": watcher.asset,
            "names": list(watcher.names),
            "classpath": watcher.classpath,
            "dag_parsed_at": iso(watcher.parsed_at),
        }
    is_confirmed = has_outlasted_grace and not orphan.is_only_suspected
    incident = Incident(
        id=orphan_id(orphan),
        kind=Kind.ORPHANED,
        confidence=Confidence.CONFIRMED if is_confirmed else Confidence.SUSPECTED,
        detected_at=utc_now(),
        summary="",
        dag_id=about.dag_id if (about := row or watcher) else None,
        run_id=row.run_id if row else None,
        task_id=row.task_id if row else None,
        map_index=row.map_index if row else None,
        cause=orphan.cause.value,
        group=orphan.cause.value,
        evidence=evidence,
    )
    return OrphanView(incident).reworded()


def cleared(stored: Incident) -> Incident:
    return OrphanView(replace(stored, status=Status.RESOLVED, resolution=CLEARED)).reworded()


def _triggerer_facts(detailed: DetailedOrphan) -> TriggererFacts | None:
    if (triggerer := detailed.owner or detailed.last_triggerer) is None:
        return None
    return {
        "id": triggerer.id,
        "hostname": triggerer.hostname,
        "last_heartbeat_at": iso(triggerer.heartbeat),
        "ended_at": iso(triggerer.ended_at),
        "is_owner": detailed.owner is not None,
    }


def _stall_facts(stall: Stall) -> StallFacts:
    return {
        "deferrals": stall.deferrals,
        "late": len(stall.late),
        "oldest_late": [
            {
                "dag_id": deferral.dag_id,
                "run_id": deferral.run_id,
                "task_id": deferral.task_id,
                "deferred_at": iso(deferral.since),
                "usual_seconds": round(usual.total_seconds(), 1),
            }
            for deferral, usual in sorted(stall.late)[:LATE_TASKS_SHOWN]
        ],
    }


def _trigger_facts(detailed: DetailedOrphan, survey: Survey) -> TriggerFacts | None:
    trigger_id, details = detailed.orphan.trigger_id or 0, detailed.details
    if (trigger := survey.triggers.get(trigger_id)) is None:
        return None
    return {
        "id": trigger_id,
        "classpath": details and details.classpath,
        "created_at": details and iso(details.created_at),
        "triggerer_id": trigger.owner or None,
        "queue": trigger.queue or None,
        "team_name": trigger.team or None,
    }
