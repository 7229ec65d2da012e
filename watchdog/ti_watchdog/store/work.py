"""Incidents that resolved because the row is back, while its work is not yet settled."""

from ti_watchdog.incident import Incident

# The values of `evidence.work`.
GONE_WRONG = ("failed", "children_not_rerun", "stalled")
UNSETTLED = ("running", *GONE_WRONG)
EVERY = (*UNSETTLED, "done")

IS_UNSETTLED = f"work IN {UNSETTLED}"
IS_UNHEEDED = "confidence = 'confirmed' AND NOT is_work_acknowledged"
NEEDS_A_PERSON = f"work IN {GONE_WRONG} AND {IS_UNHEEDED}"


def is_unsettled(incident: Incident) -> bool:
    return incident.evidence.get("work") in UNSETTLED
