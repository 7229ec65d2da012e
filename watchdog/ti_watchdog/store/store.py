"""Saves what the checks find, and gives it back to them."""

import json
import sqlite3
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ti_watchdog.checks import Findings, Labels
from ti_watchdog.incident import Confidence, Incident, Kind, Status
from ti_watchdog.store import lifecycle, plans, work
from ti_watchdog.store.file import Access, StateFile
from ti_watchdog.store.lifecycle import AcknowledgedList, ChangeType, entry_for
from ti_watchdog.store.outbox import Outbox
from ti_watchdog.timestamps import as_utc, iso, utc_now

if TYPE_CHECKING:  # Commands import this module too, and need not load the library.
    from structlog.typing import FilteringBoundLogger

SAVE_INCIDENT = """
INSERT INTO incidents (id, kind, status, confidence, cause, outcome, dag_id, run_id, group_key,
                       detected_at, opened_at, updated_at, body, shares_plan, work,
                       is_work_acknowledged)
VALUES (:id, :kind, :status, :confidence, :cause, :outcome, :dag_id, :run_id, :group,
        :detected_at, :opened_at, :updated_at, :body, :shares_plan, :work, :is_work_acknowledged)
ON CONFLICT (id) DO UPDATE SET
    status = :status, confidence = :confidence, cause = :cause, outcome = :outcome,
    group_key = :group, opened_at = :opened_at, updated_at = :updated_at, body = :body,
    shares_plan = :shares_plan, work = :work, is_work_acknowledged = :is_work_acknowledged
"""
QUEUE_CHANGE = """
INSERT INTO changes (incident_id, change, changed_at, body, plan)
VALUES (?, ?, ?, json_set(?, '$.delivery', json(?)), ?)
"""
ADD_TO_COUNTER = """
INSERT INTO counters VALUES (?, ?, ?)
ON CONFLICT (metric, labels) DO UPDATE SET value = value + excluded.value
"""
SAVE_VALUE = """
INSERT INTO memory VALUES (?, ?, ?)
ON CONFLICT (check_name, key) DO UPDATE SET value = excluded.value
"""
SAVED_PAGE = """
SELECT key, value FROM memory WHERE check_name = ? AND key > ? AND key < ? ORDER BY key LIMIT 500
"""
INCIDENT = f"SELECT body, {plans.OF_INCIDENT} FROM incidents WHERE id = ?"
UNSETTLED_IN_GROUP = f"""
SELECT id FROM incidents INDEXED BY incidents_by_work WHERE {work.IS_UNSETTLED} AND group_key = ?
"""
GROUP_PAGE = """
SELECT seq, id FROM incidents INDEXED BY incidents_by_group
WHERE group_key = ? AND status = ? AND seq > ? ORDER BY seq LIMIT 500
"""
UNRESOLVED = "status IN ('open', 'acknowledged')"
DEPLOYMENT = ("settings", "airflow.name")
IDENTITY = ("settings", "identity")
LAST_POLL = "last_poll"


class Store:
    """Every method raises `StateError` when the file cannot be used."""

    def __init__(
        self,
        directory: Path,
        *,
        create: bool = False,
        read_only: bool = False,
        acknowledged: Collection[str] = (),
        deployment: str | None = None,
        log: "FilteringBoundLogger | None" = None,
    ) -> None:
        """Only the daemon may `create`. Without a `deployment`, others take the one it last had."""
        access = Access.OWN if create else Access.READ if read_only else Access.WRITE
        self.file = StateFile(directory, access)
        saved: str | None = self.saved(*DEPLOYMENT)
        self.deployment = deployment if create else deployment or saved
        """Put into each incident as it is read, so that older incidents have it too."""
        if create and deployment != saved:
            self.commit(DEPLOYMENT[0], Findings(save={DEPLOYMENT[1]: deployment}))
        self.outbox = Outbox(self.file, self.deployment)
        self._listed = AcknowledgedList(acknowledged)
        self._log = log
        self._entries_advised: set[str] = set()

    @property
    def identity(self) -> str | None:
        """Of the database that the checks last read. Each change is queued with it."""
        identity: str | None = self.saved(*IDENTITY)
        return identity

    def keep_identity(self, identity: str) -> None:
        self.commit(IDENTITY[0], Findings(save={IDENTITY[1]: identity}))

    def last_poll(self, check: str) -> datetime | None:
        """When that check last finished a poll, and so last saw the database."""
        finished_at: str | None = self.saved(LAST_POLL, check)
        return as_utc(finished_at)

    def note_poll(self, check: str, now: datetime) -> None:
        self.commit(LAST_POLL, Findings(save={check: iso(now)}))

    def commit(self, check: str, findings: Findings, now: datetime | None = None) -> int:
        """Save a batch, all or nothing. Returns how many incidents changed."""
        now = now or utc_now()
        changed = 0
        if not findings.has_any_to_store:
            return changed
        with self.file.transaction() as connection:
            for group, plan in findings.plans.items():
                plans.save(connection, group, _encode(plan))
            for reported in findings.refreshed:
                stored = self.get(reported.id)
                if stored and (step := lifecycle.advance(stored, reported, now)):
                    _save(connection, replace(step[1], updated_at=stored.updated_at))
            for reported in findings.incidents:
                stored = self.get(reported.id)
                if step := lifecycle.advance(stored, reported, now):
                    change, incident = step
                    incident = self._by_list(incident, now) or incident
                    self._save_and_queue(connection, change, stored, incident)
                    changed += 1
            connection.executemany(
                "DELETE FROM memory WHERE check_name = ? AND key = ?",
                ((check, key) for key in findings.discard),
            )
            connection.executemany(
                SAVE_VALUE,
                ((check, key, _encode(value)) for key, value in findings.save.items()),
            )
            connection.executemany(
                ADD_TO_COUNTER,
                (
                    (metric.name, _encode(labels), amount)
                    for (metric, labels), amount in findings.counts.items()
                ),
            )
            connection.executemany(
                "INSERT OR REPLACE INTO graphs VALUES (?, ?)",
                ((group, _encode(graph)) for group, graph in findings.graphs.items()),
            )
        return changed

    def acknowledge(self, incident_id: str, by: str, note: str | None = None) -> Incident | None:
        """Returns the incident as it now is, or None for an unknown id."""
        with self.file.transaction() as connection:
            stored = self.get(incident_id)
            if not stored or not lifecycle.can_be_acknowledged(stored):
                return stored
            incident = lifecycle.acknowledge(stored, utc_now(), by, note)
            self._save_and_queue(connection, ChangeType.ACKNOWLEDGED, stored, incident)
            return incident

    def apply_acknowledged_list(self) -> None:
        with self.file.transaction() as connection:
            for stored in filter(None, map(self.get, sorted(self._listed.ids))):
                if incident := self._by_list(stored, utc_now()):
                    self._save_and_queue(connection, ChangeType.ACKNOWLEDGED, stored, incident)

    def get(self, incident_id: str) -> Incident | None:
        rows = self.file.query(INCIDENT, (incident_id,))
        if not rows:
            return None
        return Incident.from_json(plans.join(*rows[0]) | {"deployment": self.deployment})

    def unresolved(self, kind: Kind) -> dict[str, Confidence]:
        """By id."""
        sql = f"SELECT id, confidence FROM incidents WHERE kind = ? AND {UNRESOLVED}"
        return {row[0]: Confidence(row[1]) for row in self.file.query(sql, (kind.value,))}

    def unsettled_in_group(self, group: str) -> set[str]:
        """The ids of the resolved incidents whose work is not done."""
        return {row[0] for row in self.file.query(UNSETTLED_IN_GROUP, (group,))}

    def followed_in_group(self, group: str) -> Iterator[Incident]:
        """Those that can still change: the unsettled, and then the unresolved."""
        yield from filter(None, map(self.get, sorted(self.unsettled_in_group(group))))
        for status in (Status.OPEN, Status.ACKNOWLEDGED):
            after = 0
            while page := self.file.query(GROUP_PAGE, (group, status.value, after)):
                after = page[-1][0]
                yield from filter(None, (self.get(incident_id) for _, incident_id in page))

    def saved(self, check: str, key: str) -> Any:
        """What a check saved under `key`, or None."""
        sql = "SELECT value FROM memory WHERE check_name = ? AND key = ?"
        rows = self.file.query(sql, (check, key))
        return json.loads(rows[0][0]) if rows else None

    def saved_under(self, check: str, prefix: str) -> Iterator[tuple[str, Any]]:
        after = prefix
        while page := self.file.query(SAVED_PAGE, (check, after, prefix + "\U0010ffff")):
            after = page[-1][0]
            yield from ((key, json.loads(value)) for key, value in page)

    def counters(self) -> dict[str, dict[Labels, float]]:
        """By metric name, oldest series first, so that a cap on labels keeps the same ones."""
        series: dict[str, dict[Labels, float]] = {}
        for metric, labels, value in self.file.query("SELECT * FROM counters ORDER BY rowid"):
            series.setdefault(metric, {})[tuple(json.loads(labels))] = value
        return series

    def graph(self, group: str) -> Any:
        """The task graph that was stored with a group's incidents, or None."""
        rows = self.file.query("SELECT body FROM graphs WHERE group_key = ?", (group,))
        return json.loads(rows[0][0]) if rows else None

    def _save_and_queue(
        self,
        connection: sqlite3.Connection,
        change: ChangeType,
        before: Incident | None,
        incident: Incident,
    ) -> None:
        body, plan = _save(connection, incident)
        delivery = {
            # A deadlock's id is made of the server's own numbers, and is found without Airflow's
            # tables. So it needs no identity, and a copy might not know it yet.
            "database": None if incident.kind is Kind.DEADLOCK else self.identity,
            "turn": lifecycle.next_turn(connection, change, before, incident),
        }
        header = incident.id, change.value, iso(incident.updated_at)
        connection.execute(QUEUE_CHANGE, (*header, body, _encode(delivery), plan))

    def _by_list(self, incident: Incident, now: datetime) -> Incident | None:
        """The incident as the settings acknowledge it, if they do and nobody has yet."""
        if not self._listed.covers(incident):
            self._advise_entry(incident)
        elif lifecycle.can_be_acknowledged(incident):
            return lifecycle.acknowledge(incident, now, by="config")
        return None

    def _advise_entry(self, incident: Incident) -> None:
        """Also for one that is acknowledged here: another copy, or a new state, would page."""
        is_over = incident.status is Status.RESOLVED and not incident.has_unsettled_work
        if self._log and self._listed.names(incident) and not is_over:
            if (entry := entry_for(incident)) not in self._entries_advised:
                hint = "if it is dealt with, write this entry in incidents.acknowledged"
                self._log.warning("acknowledgement_too_low", id=incident.id, entry=entry, hint=hint)
            self._entries_advised.add(entry)


def _save(connection: sqlite3.Connection, incident: Incident) -> tuple[str, int | None]:
    """Returns its stored text, and the plan that was taken out of it."""
    document, plan = plans.split(connection, incident.to_json())
    del document["deployment"]
    body, its_work = _encode(document), incident.evidence.get("work")
    columns = {
        "body": body,
        "shares_plan": plan is not None,
        "work": its_work,
        "is_work_acknowledged": its_work and incident.acknowledgement is not None,
    }
    connection.execute(SAVE_INCIDENT, document | columns)
    return body, plan


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
