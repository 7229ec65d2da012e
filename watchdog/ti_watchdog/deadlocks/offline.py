"""Explains the deadlocks in a text, with no database at hand."""

from ti_watchdog.deadlocks.evidence import DeadlockEvidence
from ti_watchdog.deadlocks.explain.incidents import explain, occurred_at, report_id
from ti_watchdog.deadlocks.innodb.parser import parse_reports
from ti_watchdog.deadlocks.innodb.report import Report
from ti_watchdog.deadlocks.sources.saved_text import pasted_lines
from ti_watchdog.incident import Incident
from ti_watchdog.timestamps import utc_now


def explain_text(text: str) -> list[Incident[DeadlockEvidence]]:
    """One incident for each deadlock, from the fullest of its reports."""
    reports: dict[str, Report] = {}
    for report in parse_reports(pasted_lines(text)):
        identity = report_id(report)
        reports[identity] = max(reports.get(identity, report), report, key=_fullness)
    now = utc_now()
    return [explain(each, occurred_at(each, None) or now, "text") for each in reports.values()]


def _fullness(report: Report) -> tuple[bool, bool, int]:
    return report.victim is not None, report.occurred_at is not None, len(report.locks)
