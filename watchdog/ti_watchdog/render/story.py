"""An incident as labelled facts and a timeline: what pages, text and Markdown all show."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from ti_watchdog.incident import Incident, Json, Kind
from ti_watchdog.render import wording
from ti_watchdog.timestamps import as_utc

Fact = tuple[str, str]

SOURCES = {
    "status": "SHOW ENGINE INNODB STATUS",
    "error_log_file": "the server's error log",
    "error_log_table": "performance_schema.error_log",
    "text": "a saved text",
}
PARSED = {
    "partial": "The report is incomplete",
    "headings": "The server logged only the report's headings",
    "failed": "The report could not be parsed",
}


class Event(NamedTuple):
    at: datetime
    text: str
    is_finding: bool = False


def identity(incident: Incident) -> list[Fact]:
    return _known(
        ("DAG", incident.dag_id),
        ("Run", incident.run_id),
        ("Task", wording.task_name(incident.task_id, incident.map_index)),
        ("Loop pass", incident.evidence.get("iteration")),
    )


def evidence(incident: Incident) -> list[Fact]:
    of_kind = {Kind.VANISHED: _loss, Kind.ORPHANED: _orphan, Kind.DEADLOCK: _deadlock}
    return of_kind[incident.kind](incident.evidence)


def impact(incident: Incident, most_names: int | None = None) -> list[Fact]:
    found = incident.evidence.get("impact") or {}

    def tasks(key: str) -> str:
        names = found.get(key) or []
        return wording.listed(names[:most_names], found.get(f"{key}_total", len(names)))

    return _known(
        ("Cause", wording.term(incident.cause)),
        ("Outcome", wording.term(incident.outcome)),
        ("Warning", incident.evidence.get("warning")),
        ("Ran without it", tasks("ran_without_upstream")),
        ("Left waiting", tasks("stranded")),
        ("The run", found.get("can_never_end") and "can never end by itself"),
        ("Later runs", found.get("holds_max_active_runs_slot") and "lose a max_active_runs slot"),
    )


def transaction(party: Json) -> list[Fact]:
    """Of a deadlock's transaction, or of either side of a lock wait."""
    seconds, waits_for = party.get("active_seconds"), party.get("waits_for")
    session = _joined(
        party.get("trx_id") and f"transaction {party['trx_id']}",
        party.get("thread_id") and f"thread {party['thread_id']}",
        party.get("user") and f"{party['user']}@{party.get('host')}",
        seconds is not None and f"active for {seconds} s",
    )
    return _known(
        ("Issued by", wording.issuer(party)),
        ("Session", session),
        *(("Holds", wording.lock_text(lock)) for lock in party.get("holds", ())),
        ("Waits for", waits_for and wording.lock_text(waits_for)),
    )


def timeline(incident: Incident) -> list[Event]:
    events = (Event(as_utc(at), text, marked) for at, text, marked in _moments(incident) if at)
    return sorted(events, key=lambda event: event.at)


def _moments(incident: Incident) -> Iterator[tuple[datetime | str | None, str, bool]]:
    found = incident.evidence
    run = found.get("run") or {}
    yield run.get("start_date"), "The run started", False
    for entry in found.get("log_events") or ():
        yield entry.get("at"), f"Airflow logged {entry['event']}{_try(entry)}", False
    if seen := found.get("last_seen"):
        state = f", {wording.state(seen['state'])}" if seen.get("state") else ""
        yield seen.get("at"), f"The row was last seen{state}{_try(seen)}", False
    yield run.get("end_date"), f"The run ended: {run.get('state')}", False
    yield (found.get("trigger") or {}).get("created_at"), "The trigger was created", False
    yield (found.get("task_instance") or {}).get("trigger_timeout"), "The time-out is due", False
    yield found.get("first_seen_at"), "First seen in this condition", False
    if incident.kind is Kind.DEADLOCK:
        return
    is_loss = incident.kind is Kind.VANISHED
    yield incident.detected_at, "The row was found missing" if is_loss else "Reported", True
    if incident.occurrence > 1:
        yield incident.opened_at, f"It happened again (occurrence {incident.occurrence})", True
    if acknowledged := incident.acknowledgement:
        note = f": {acknowledged['note']}" if acknowledged.get("note") else ""
        yield acknowledged["at"], f"Acknowledged by {acknowledged['by']}{note}", False
    resolution = wording.term(incident.resolution).lower()
    yield incident.resolved_at, f"Resolved: {resolution}" if resolution else "Resolved", False


def _loss(found: Json) -> list[Fact]:
    trigger, run = found.get("trigger"), found.get("run") or {}
    counts = found.get("task_counts") or {}
    fate = "gone too" if trigger and trigger.get("gone") else "still there"
    return _known(
        ("Witnesses", ", ".join(found.get("witnesses") or ())),
        *(("Reason", reason) for reason in found.get("reasons") or ()),
        ("Trigger", trigger and f"{trigger['id']}, {fate}"),
        ("Run state", _joined(run.get("state"), run.get("run_type"))),
        ("Rows before", _rows(counts.get("before_total"), counts.get("before"))),
        ("Rows after", _rows(counts.get("after_total"), counts.get("after"))),
        *_jobs(found),
        ("Airflow", (found.get("recovery") or {}).get("airflow_release")),
    )


def _orphan(found: Json) -> list[Fact]:
    trigger, task = found.get("trigger") or {}, found.get("task_instance")
    grace = found.get("grace_seconds")
    return _known(
        ("Trigger", trigger.get("id") or found.get("trigger_id")),
        ("Class", trigger.get("classpath")),
        ("Triggerer", trigger and (trigger.get("triggerer_id") or "none")),
        ("Queue", trigger.get("queue")),
        ("Team", trigger.get("team")),
        ("Task state", task and wording.state(task.get("state"))),
        ("Reason", wording.term(found.get("reason"))),
        ("Grace period", grace is not None and f"{grace:g} s"),
        *_jobs(found),
    )


def _deadlock(found: Json) -> list[Fact]:
    zone = "(the text names no time zone)" if found.get("time_zone_assumed") else "UTC"
    occurred_at = found.get("occurred_at")
    return _known(
        ("Signature", found.get("signature")),
        ("Occurred", occurred_at and f"{wording.moment(occurred_at)} {zone}"),
        ("Victim", f"transaction {found['victim']}" if found.get("victim") else "not named"),
        ("Read from", SOURCES.get(found.get("source", ""))),
        ("Note", PARSED.get(found.get("parsed", ""))),
        ("Note", found.get("before_start") and "It happened before the watchdog started"),
        *(("Also held", wording.lock_text(lock)) for lock in found.get("other_locks", ())),
    )


def _jobs(found: Json) -> Iterator[tuple[str, str]]:
    for job in found.get("jobs") or ():
        age = job.get("heartbeat_age_seconds")
        yield (
            wording.sentence(job.get("component") or "job"),
            _joined(job.get("hostname"), age is not None and f"heartbeat {age:.0f} s old"),
        )


def _rows(total: int | None, by_state: Json | None) -> str | None:
    states = wording.state_counts(by_state or {})
    return None if total is None else f"{total:,}" + (f" ({states})" if states else "")


def _try(entry: Json) -> str:
    return f" (try {entry['try_number']})" if entry.get("try_number") else ""


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _known(*facts: tuple[str, object]) -> list[Fact]:
    return [(label, str(value)) for label, value in facts if value]
