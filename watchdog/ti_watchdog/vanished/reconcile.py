"""From an inspected run to what must be stored: new incidents, changed ones and resolved ones."""

import hashlib
import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from ti_watchdog.checks import Findings, StoredState, batched
from ti_watchdog.incident import Confidence, Incident, Status
from ti_watchdog.timestamps import as_utc, iso
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.judge import Loss, judge, lacks_row
from ti_watchdog.vanished.metrics import EXPLAINED, LAST_LOSS_KEY, VANISHED
from ti_watchdog.vanished.model import Key, RunRef, indexes_of
from ti_watchdog.vanished.report.aftermath import Aftermath
from ti_watchdog.vanished.report.incidents import (
    Reporter,
    had_succeeded,
    key_of,
    loss_id,
    resolved,
)
from ti_watchdog.vanished.terms import Removal, Resolution
from ti_watchdog.vanished.watch.watchlist import Followed, Missing

# Only memory can tie these to a row, so the verdict has to be kept for later audits.
FLEETING = (Removal.UI_DELETE, Removal.TASK_REMOVED, Removal.SUBDAG_DELETED)


class Casework:
    def __init__(
        self,
        store: StoredState,
        case: Case,
        before: Followed,
        excused: Collection[Key],
        suspected_expiry: timedelta,
        now: datetime,
    ) -> None:
        self._store = store
        self._case = case
        self._now = now
        self._indexes = indexes = indexes_of(case.rows)
        still_excused = {key for key in excused if lacks_row(key, indexes)}
        self._verdict = verdict = judge(case, {*before.missing, *still_excused})
        self.excused = still_excused | {
            k for k, why in verdict.explained.items() if why in FLEETING
        }

        missing = dict(before.missing)
        self._ended: dict[Key, Resolution] = {}
        self._new = [
            loss
            for loss in verdict.losses
            if loss.key not in still_excused and self._is_news(loss, missing.get(loss.key))
        ]
        for loss in self._new:
            since = None if loss.confidence is Confidence.CONFIRMED else iso(now)
            missing[loss.key] = Missing(since, had_succeeded(case, loss.key))
        for key, (since, _) in missing.items():
            if not lacks_row(key, indexes):
                self._ended[key] = Resolution.ROW_BACK
            elif since and key in verdict.explained:
                self._ended[key] = Resolution.EXPLAINED
            elif since and now - as_utc(since) >= suspected_expiry:
                self._ended[key] = Resolution.EXPIRED
        remaining = {key: each for key, each in missing.items() if key not in self._ended}
        undone = {key.task_id for key, each in missing.items() if not each.had_succeeded}
        undone |= {loss.key.task_id for loss in verdict.made_anew}
        self._aftermath = Aftermath(case, remaining, undone)
        self._reporter = Reporter(self._aftermath, now)
        self.followed = Followed(remaining, self._digest(remaining))
        self._has_moved = self.followed.progress != before.progress or bool(self._ended)
        self._was_followed = bool(before.progress)

    @property
    def has_news(self) -> bool:
        return bool(self._new or self._verdict.made_anew)

    def batches(self) -> Iterator[Findings]:
        """Repeating a batch changes nothing, so a crash between two is harmless."""
        new_keys = {loss.key for loss in self._new}
        if self._was_followed and self._has_moved:
            stored = self._store.unresolved_in_group(self._case.run.ref.group)
            for batch in batched(each for each in stored if key_of(each) not in new_keys):
                yield Findings(list(map(self._moved_on, batch)))
        for losses in batched(self._new):
            findings = Findings()
            for loss in losses:
                self._open(findings, loss)
            yield findings

    def closing(self) -> Findings:
        """To be stored together with the run's new memory, and so exactly once."""
        findings = Findings()
        for key, removal in self._verdict.explained.items():
            if self._case.remembered(key):
                findings.counts[EXPLAINED, (removal.value,)] += 1
        for loss in self._verdict.made_anew:
            incident = self._reporter.opened(loss)
            findings.incidents += [incident, self._reporter.row_back(incident)]
            self._count(findings, incident)
        if self.has_news or self._has_moved:
            findings.graphs[self._case.run.ref.group] = self._aftermath.graph()
        return findings

    def _moved_on(self, stored: Incident) -> Incident:
        key = key_of(stored)
        if not lacks_row(key, self._indexes):
            return self._reporter.row_back(stored)
        if resolution := self._ended.get(key):
            return resolved(stored, resolution)
        return self._reporter.updated(stored)

    def _open(self, findings: Findings, loss: Loss) -> None:
        incident = self._reporter.opened(loss)
        stored = self._store.get(incident.id)
        if stored and stored.status is not Status.RESOLVED:
            if stored.confidence in (Confidence.CONFIRMED, loss.confidence):
                findings.incidents.append(self._reporter.updated(stored))
                return
            last_seen = incident.evidence["last_seen"] or stored.evidence["last_seen"]
            incident = replace(incident, evidence=incident.evidence | {"last_seen": last_seen})
        findings.incidents.append(incident)
        self._count(findings, incident)

    def _count(self, findings: Findings, incident: Incident) -> None:
        if incident.confidence is Confidence.CONFIRMED and incident.cause:
            findings.counts[VANISHED, (incident.cause,)] += 1
            findings.save[LAST_LOSS_KEY] = self._now.timestamp()

    def _is_news(self, loss: Loss, known: Missing | None) -> bool:
        if loss.confidence is Confidence.CONFIRMED:
            return known is None or known.suspected_since is not None
        if known:
            return False
        stored = self._store.get(loss_id(self._case.run.ref, loss.key))
        return not stored or stored.resolution != Resolution.EXPIRED

    def _digest(self, missing: Collection[Key]) -> str:
        if not missing:
            return ""
        one_of_each = {(key.task_id, bool(key.iteration)): key for key in sorted(missing)}
        progress = [self._reporter.progress(key) for key in one_of_each.values()]
        return hashlib.sha256(json.dumps([self._aftermath.outcome, progress]).encode()).hexdigest()


def close_deleted_run(store: StoredState, run: RunRef) -> Iterator[Findings]:
    for batch in batched(store.unresolved_in_group(run.group)):
        yield Findings([resolved(each, Resolution.RUN_DELETED) for each in batch])
