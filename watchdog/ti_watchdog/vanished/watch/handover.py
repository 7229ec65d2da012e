"""A job's last step: hands a run's changes to the store, as incidents, counters and a plan."""

import hashlib
import json
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from ti_watchdog.checks import INCIDENTS_PER_BATCH, Findings, StoredState, batched
from ti_watchdog.incident import Confidence, Incident, Status
from ti_watchdog.timestamps import iso
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.judge import Loss, lacks_row
from ti_watchdog.vanished.evidence import LossIncident, Removal, Resolution, as_loss, key_of
from ti_watchdog.vanished.metrics import (
    CHECK_NAME,
    EXPLAINED,
    LAST_LOSS_KEY,
    UNSTORED_PREFIX,
    VANISHED,
    UnstoredLosses,
)
from ti_watchdog.vanished.model import TaskName, pack_rows
from ti_watchdog.vanished.reconcile import Changes, Reported
from ti_watchdog.vanished.report.aftermath import Aftermath
from ti_watchdog.vanished.report.incidents import IncidentWriter, closed, loss_id
from ti_watchdog.vanished.watch.run import (
    Seen,
    discard_run,
    save_excused,
    save_reported,
    save_run,
    save_run_with_rows,
)
from ti_watchdog.vanished.watch.turns import Signal

UNFINISHED = "unfinished"


class Handover:
    def __init__(
        self,
        case: Case,
        before: Reported,
        changes: Changes,
        now: datetime,
        stalled_after: timedelta,
        trigger_classes: Mapping[TaskName, str],
    ) -> None:
        self.case, self.now = case, now
        self._ref, self._before, self._changes = case.run.ref, before, changes
        self._trigger_classes = trigger_classes
        self._aftermath = Aftermath(case, changes.missing, changes.undone)
        missing = {key: each.is_record_only for key, each in changes.missing.items()}
        self._writer = IncidentWriter(self._aftermath, now, missing, changes.back, stalled_after)
        self.next_stall_in = self._writer.next_stall_in
        self._new_keys = {loss.key for loss in (*changes.new, *changes.made_anew)}
        back = {key: changes.back[key] for key in self._writer.unsettled}
        digest = self._digest() if missing or back else ""
        self.after = Reported(changes.missing, changes.excused, digest, back)
        self._has_moved = digest != before.digest or bool(changes.ended)
        self._unstored_key = f"{UNSTORED_PREFIX}{self._ref.id}"
        self._unstored: UnstoredLosses | None = None

    def transactions(
        self, store: StoredState, seen: Seen, meanwhile: Seen
    ) -> Generator[Findings | Signal, None, Findings]:
        """Returns the last, which several runs can share. Most runs need no other.

        Between two, the run stays saved as it is `meanwhile`.
        """
        # If a crash comes between two, this much makes the next poll finish the work.
        findings = Findings()
        save_run(findings, meanwhile._replace(is_followed=True))
        save_reported(findings, self._ref, replace(self._before, digest=UNFINISHED))
        self._unstored = store.saved(CHECK_NAME, self._unstored_key)
        if len(self._changes.new) > INCIDENTS_PER_BATCH:
            # After a crash some are stored and counted already, and the rest are unstored.
            if self._before.digest != UNFINISHED:
                self._count_in_advance(findings)
            yield findings
            yield Signal.JUDGED
            findings = Findings()
        for batch in self._incidents(store):
            if findings.incidents or findings.refreshed:
                yield findings
                findings = Findings()
            findings.absorb(batch)
        findings.absorb(self._only_once())
        self._save_conclusions(findings, seen)
        return findings

    def _incidents(self, store: StoredState) -> Iterator[Findings]:
        """To store one of these batches twice changes nothing."""
        if self._before.digest and self._has_moved:
            yield from map(self._updates, batched(store.followed_in_group(self._ref.group)))
        for losses in batched(self._changes.new):
            findings = self._with_plan()
            stored = [store.get(loss_id(self._ref, loss.key)) for loss in losses]
            for loss, earlier in zip(losses, stored, strict=True):
                self._open(findings, loss, as_loss(earlier) if earlier else None)
            self._deduct_from_unstored(findings, filter(None, stored))
            yield findings

    def _updates(self, stored: Iterable[Incident]) -> Findings:
        findings = self._with_plan()
        for earlier in map(as_loss, stored):
            if key_of(earlier) not in self._new_keys:
                later = self._moved_on(earlier)
                is_news = self._is_news(earlier, later)
                (findings.incidents if is_news else findings.refreshed).append(later)
        return findings

    def _only_once(self) -> Findings:
        """What is stored together with the conclusions, and so exactly once."""
        findings = self._with_plan() if self._changes.made_anew else Findings()
        for removal, count in self._changes.removals.items():
            findings.counts[EXPLAINED, (removal.value,)] += count
        for loss in self._changes.made_anew:
            incident = self._with_trigger_class(self._writer.made_anew(loss))
            # It opens first, which counts the occurrence.
            findings.incidents += [replace(incident, status=Status.OPEN, resolution=None), incident]
            self._count(findings, incident)
        if self._changes.new or self._changes.made_anew or self._has_moved:
            findings.graphs[self._ref.group] = self._aftermath.graph()
        return findings

    def _save_conclusions(self, findings: Findings, seen: Seen) -> None:
        case, after = self.case, self.after
        if self._unstored:
            findings.forget(self._unstored_key)
        save_reported(findings, self._ref, after)
        if after.excused != self._before.excused:
            save_excused(findings, self._ref, after.excused)
        seen = seen._replace(
            state=case.run.state,
            fingerprint=case.fingerprint,
            seen_at=iso(case.now),
            is_followed=bool(after.missing or after.back),
            has_suspicion=any(each.suspected_since for each in after.missing.values()),
        )
        save_run_with_rows(findings, seen, pack_rows(case.rows.items()), case.newest_update)

    def _count_in_advance(self, findings: Findings) -> None:
        """Many incidents take a while to store, and the metrics must not wait for that."""
        confirmed = [each for each in self._changes.new if each.confidence is Confidence.CONFIRMED]
        if not confirmed:
            return
        self._unstored = UnstoredLosses(
            dag_id=self._ref.dag_id,
            found_at=self.now.timestamp(),
            counted=len(confirmed),
            by_outcome=Counter(self._writer.outcome(loss.key).value for loss in confirmed),
        )
        findings.save |= {self._unstored_key: self._unstored, LAST_LOSS_KEY: self.now.timestamp()}
        findings.counts.update((VANISHED, (loss.cause.value,)) for loss in confirmed)

    def _deduct_from_unstored(self, batch: Findings, earlier: Iterable[Incident]) -> None:
        """Saved with the batch, so that a crash counts nothing twice.

        After a crash, the `earlier` incidents include some that are deducted already.
        """
        if (losses := self._unstored) is None:
            return
        counted = losses["counted"]
        for series, count in batch.counts.items():
            batch.counts[series] -= min(count, counted)
            counted -= min(count, counted)
        known = {each.id for each in earlier if _is_counted(each)}
        stored = Counter(
            each.outcome for each in batch.incidents if _is_counted(each) and each.id not in known
        )
        left = {name: count - stored[name] for name, count in losses["by_outcome"].items()}
        by_outcome = {name: count for name, count in left.items() if count > 0}
        self._unstored = {**losses, "counted": counted, "by_outcome": by_outcome}
        batch.save[self._unstored_key] = self._unstored

    def _with_plan(self) -> Findings:
        plan = self._writer.plan
        return Findings(plans={self._ref.group: plan} if plan["steps"] else {})

    def _moved_on(self, stored: LossIncident) -> LossIncident:
        key = key_of(stored)
        if not lacks_row(key, self.case.indexes):
            return self._writer.row_back(stored)
        if stored.status is Status.RESOLVED:  # It was back, and has been removed on purpose.
            return closed(stored, Resolution.ROW_BACK)
        if resolution := self._changes.ended.get(key):
            return closed(stored, resolution)
        return self._writer.updated(stored)

    def _is_news(self, earlier: LossIncident, later: LossIncident) -> bool:
        """Each step of an active run changes the impact and the plan, of all its losses."""
        if _stage(earlier) != _stage(later):
            return True
        return not self.case.run.is_active and _beside_the_plan(later) != _beside_the_plan(earlier)

    def _open(self, findings: Findings, loss: Loss, stored: LossIncident | None) -> None:
        incident = self._with_trigger_class(self._writer.opened(loss))
        if stored and stored.status is not Status.RESOLVED:
            if stored.confidence in (Confidence.CONFIRMED, loss.confidence):
                findings.incidents.append(self._writer.updated(stored))
                return
            last_seen = incident.evidence["last_seen"] or stored.evidence["last_seen"]
            incident = replace(incident, evidence={**incident.evidence, "last_seen": last_seen})
            if earlier := stored.evidence.get("trigger_class"):
                incident.evidence["trigger_class"] = earlier
        findings.incidents.append(incident)
        self._count(findings, incident)

    def _with_trigger_class(self, incident: LossIncident) -> LossIncident:
        task = self._ref.dag_id, key_of(incident).task_id
        if known := self._trigger_classes.get(task):
            incident.evidence["trigger_class"] = known
        return incident

    def _count(self, findings: Findings, incident: Incident) -> None:
        if incident.confidence is Confidence.CONFIRMED and incident.cause:
            findings.counts[VANISHED, (incident.cause,)] += 1
            findings.save[LAST_LOSS_KEY] = self.now.timestamp()

    def _digest(self) -> str:
        return hashlib.sha256(json.dumps(self._writer.progress()).encode()).hexdigest()


def close_deleted_run(store: StoredState, seen: Seen, removal: Removal) -> Iterator[Findings]:
    for stored in batched(store.followed_in_group(seen.ref.group)):
        yield Findings([closed(as_loss(each), Resolution.RUN_DELETED) for each in stored])
    yield forgotten(seen, removal)


def forgotten(seen: Seen, removal: Removal) -> Findings:
    """Of a deleted run."""
    findings = Findings()
    findings.counts[EXPLAINED, (removal.value,)] += seen.row_count
    discard_run(findings, seen.ref)
    save_excused(findings, seen.ref, set())
    return findings


def _beside_the_plan(incident: LossIncident) -> dict[str, object]:
    return {**incident.evidence, "recovery": None}


def _stage(incident: LossIncident) -> tuple[object, ...]:
    return incident.status, incident.outcome, incident.evidence.get("work")


def _is_counted(incident: Incident) -> bool:
    return incident.confidence is Confidence.CONFIRMED and incident.status is not Status.RESOLVED
