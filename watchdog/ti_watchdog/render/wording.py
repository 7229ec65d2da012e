"""How the terms and the evidence of an incident are put to a person, in any format."""

import sys
from datetime import datetime
from typing import NamedTuple

from ti_watchdog.incident import Incident, Json, Kind
from ti_watchdog.timestamps import as_utc

KINDS = {
    Kind.VANISHED: "Lost task instance",
    Kind.ORPHANED: "Orphaned trigger",
    Kind.DEADLOCK: "Deadlock",
}
TERMS = {
    "trigger_cascade": "Deleted along with its trigger",
    "db_clean_cascade": "Deleted along with its trigger by db clean",
    "run_active": "The run is still active",
    "silent_success": "The run succeeded without it",
    "failed_without_failed_task": "The run failed with no failed task",
    "failed": "The run failed",
    "stranded": "The run can never end",
    "recreated": "The row is back",
    "dangling_trigger_id": "The task names a trigger that does not exist",
    "deferred_without_trigger": "Deferred with no trigger",
    "stale_trigger_id": "No longer deferred, but still holds a trigger",
    "unreferenced_trigger": "Nothing uses the trigger",
    "unowned_trigger": "No live triggerer runs the trigger",
    "overdue_timeout": "Deferred past its time-out",
    "row_back": "The row is back",
    "run_deleted": "The run was deleted",
}
MODES = {"X": "exclusive", "S": "shared", "IX": "intention exclusive", "IS": "intention shared"}
SCOPES = {
    "record": "row lock",
    "next_key": "row and gap lock",
    "gap": "gap lock",
    "insert_intention": "insert intention",
    "table": "table lock",
}


class Row(NamedTuple):
    """An incident in a list."""

    id: str
    opened: str
    kind: str
    status: str
    confidence: str
    subject: str
    run_id: str
    verdict: str


def row(incident: Incident) -> Row:
    # A mass loss repeats all but the id and the task, and a report holds every row at once.
    return Row(
        incident.id,
        sys.intern(moment(incident.opened_at or incident.detected_at)),
        KINDS[incident.kind],
        incident.status.value,
        incident.confidence.value,
        subject(incident),
        sys.intern(incident.run_id or ""),
        verdict(incident),
    )


def term(word: str | None) -> str:
    return TERMS.get(word or "") or sentence((word or "").replace("_", " "))


def state(name: str | None) -> str:
    return "not started" if name in (None, "none") else str(name).replace("_", " ")


def state_counts(counts: Json) -> str:
    return ", ".join(f"{count:,} {state(name)}" for name, count in counts.items())


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def moment(value: datetime | str | None) -> str:
    """To the second, in UTC."""
    return f"{as_utc(value):%Y-%m-%d %H:%M:%S}" if value else ""


def task_name(task_id: str | None, map_index: int | None) -> str:
    is_mapped = map_index is not None and map_index >= 0
    return f"{task_id or ''}[{map_index}]" if is_mapped else task_id or ""


def subject(incident: Incident) -> str:
    """What the incident is about, in a few words."""
    if incident.task_id:
        return f"{incident.dag_id} / {task_name(incident.task_id, incident.map_index)}"
    if incident.kind is Kind.DEADLOCK:
        return incident.evidence.get("table") or "unknown table"
    trigger_id = incident.evidence.get("trigger_id")
    return f"trigger {trigger_id}" if trigger_id else incident.dag_id or ""


def verdict(incident: Incident) -> str:
    """What matters most about it: a loss's outcome, an orphan's cause, a deadlock's signature."""
    if incident.kind is Kind.DEADLOCK:
        return incident.group or ""
    return term(incident.outcome or incident.cause)


def lock_place(lock: Json) -> str:
    return f"{lock['table']}.{lock['index']}" if lock.get("index") else str(lock["table"])


def lock_kind(lock: Json) -> str:
    return f"{MODES.get(lock['mode'], lock['mode'])} {SCOPES.get(lock.get('scope', ''), 'lock')}"


def locked_row(row: Json) -> str:
    task = task_name(row.get("task_id"), row.get("map_index"))
    names = " / ".join(filter(None, (row.get("dag_id"), row.get("run_id"), task)))
    others = {"trigger_id": "trigger", "dag_run_id": "run", "state": "state"}
    details = [f"{label} {row[key]}" for key, label in others.items() if row.get(key) is not None]
    if "id" in row and not task:
        details.append(f"task instance {row['id']}")
    return ", ".join(filter(None, (names, *details)))


def lock_text(lock: Json) -> str:
    rows = "; ".join(map(locked_row, lock.get("rows", ())))
    return f"{lock_kind(lock)} on {lock_place(lock)}" + (f" ({rows})" if rows else "")


def issuer(party: Json) -> str:
    """Who runs a statement."""
    if party.get("component", "unknown") == "unknown":
        return "unknown"
    return f"{party['component']}: {party['operation']}"


def listed(names: list[str], total: int | None = None) -> str:
    more = (total or 0) - len(names)
    return ", ".join(names) + (f" and {more:,} more" if more > 0 else "")
